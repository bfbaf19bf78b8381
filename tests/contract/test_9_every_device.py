import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins import MixedPrecision

from lightning_models.callbacks import trainer_arguments
from tests.commands import load

_ACCELERATORS = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


@pytest.mark.parametrize("accelerator", _ACCELERATORS)
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_follows_float32(kit, data, tmp_path, accelerator, precision):
    def loss_after(steps, **options):
        torch.manual_seed(0)
        model, datamodule = kit.build(data)
        limits = {"max_steps": steps, "limit_val_batches": 1, "gradient_clip_val": 1.0, "devices": 1}
        folder = tmp_path / f"{steps} {len(options)}"
        Trainer(**trainer_arguments(model, folder, accelerator=accelerator, **limits, **options)).fit(model, datamodule)
        assert {tensor.device.type for tensor in load(folder)["state_dict"].values()} == {"cpu"}
        return model.evaluations["val"].scores["loss"]

    # As a plugin, since Lightning quietly turns `16-mixed` into bfloat16 on a CPU.
    start, exact, mixed = loss_after(1), loss_after(40), loss_after(40, plugins=MixedPrecision(precision, accelerator))
    assert mixed != exact
    assert abs(mixed - exact) < 0.25 * (start - exact)


def test_two_ranks_train_as_one_rank_does_on_both_batches(kit, fit, tmp_path):
    flags = [*kit.deterministic, "--model.optimizer.name", "sgd", "--model.optimizer.lr", 1]
    fit(tmp_path / "two", *flags, ranks=2, steps=3).succeeded()
    fit(tmp_path / "one", *flags, "--trainer.accumulate_grad_batches", 2, steps=3).succeeded()
    torch.testing.assert_close(
        load(tmp_path / "two")["state_dict"], load(tmp_path / "one")["state_dict"], rtol=0, atol=1e-6
    )


def test_a_run_goes_on_with_another_number_of_ranks(fit, tmp_path):
    for ranks, steps in ((2, 3), (1, 9), (2, 20)):
        fit(tmp_path, ranks=ranks, steps=steps).succeeded()
        assert load(tmp_path)["global_step"] == steps
