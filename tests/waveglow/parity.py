import pytest
import torch
from safetensors.torch import load_file

from lightning_models import WaveGlow
from lightning_models.waveglow.convert import original as converter

LOSS_SIGMA = 0.9


def check_forward_and_backward(folder, **settings):
    model, case = (
        WaveGlow.from_original(folder / "weights.safetensors", **settings),
        load_file(folder / "case.safetensors"),
    )
    encoded = model(case["audio"], case["mel"])
    torch.testing.assert_close(encoded.z, case["z"], atol=1e-5, rtol=1e-5)
    assert encoded.log_det.sum().item() == pytest.approx(
        (case["log_s_sums"] + case["log_det_w"]).sum().item(), rel=1e-5
    )
    loss = encoded.loss(LOSS_SIGMA)
    torch.testing.assert_close(loss, case["loss"])
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(torch.cat([x.flatten() for x in gradients.values()]).norm(), case["grad_norm"])
    # Recorded gradients take the place of their weights, and so go through the same renaming.
    weights = load_file(folder / "weights.safetensors")
    recorded = converter.convert({name: case.get(f"grad.{name}", x * torch.nan) for name, x in weights.items()})
    recorded = {name: gradient for name, gradient in recorded.items() if gradient.isfinite().all()}
    assert len(recorded) == 9
    torch.testing.assert_close({name: gradients[name] for name in recorded}, recorded, atol=1e-6, rtol=1e-4)
