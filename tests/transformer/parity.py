import torch
from safetensors.torch import load_file

from lightning_models import Transformer
from lightning_models.transformer.loss import projected_cross_entropy


def check_forward_and_backward(folder):
    model = Transformer.from_original(folder / "checkpoint.pt").eval()
    network, case = model.network, load_file(folder / "case.safetensors")
    source, previous, target = case["src_tokens"], case["prev_output_tokens"], case["target"]

    def close(ours, theirs, atol=2e-5):
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=atol)

    close(network.encoder(source)[source != 1], case["encoder_out"][source != 1])
    close(model(source, previous)[target != 1], case["logits"][target != 1])
    states = network.features(source, previous)
    close(projected_cross_entropy(states, network.output.weight, target, 0.1).total, case["loss_uniform"])
    losses = projected_cross_entropy(states, network.output.weight, target, model.label_smoothing)
    close(losses.total, case["loss"])
    close(losses.nll.sum(), case["nll_loss"])

    (losses.total / case["ntokens"]).backward()
    close(torch.stack([parameter.grad.norm() for parameter in model.parameters()]).norm(), case["grad_norm"])
    close(network.decoder.layers[1].feed_forward.contract.weight.grad, case["grad.decoder.layers.1.fc2.weight"], 1e-6)
    queries = network.encoder.layers[0].self_attention.query_key_value.weight.grad.chunk(3)[0]
    transposed = case.get("grad.encoder.layers.0.self_attn.in_proj_weight_q")
    close(queries, case["grad.encoder.layers.0.self_attn.q_proj.weight"] if transposed is None else transposed.T, 1e-6)
