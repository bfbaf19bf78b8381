import torch
from safetensors.torch import load_file

from lightning_models import PostNet


def check_forward_and_backward(folder):
    model, case = PostNet.from_original(folder / "weights.safetensors").eval(), load_file(folder / "case.safetensors")
    output = model(case["mel"])
    torch.testing.assert_close(output, case["output"], atol=1e-5, rtol=1e-5)
    loss = (output - case["mag"]).abs().mean()
    torch.testing.assert_close(loss, case["loss"])
    loss.backward()
    recorded = case["grad.pre_projection.conv.weight"].squeeze(2)
    torch.testing.assert_close(model.network.input.weight.grad, recorded, atol=1e-6, rtol=1e-4)
    torch.testing.assert_close((model.train()(case["mel"]) - case["mag"]).abs().mean(), case["train.loss"])
