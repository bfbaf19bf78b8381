import torch
from pytorch_lightning import Callback, Trainer

from lightning_models.kernels import matmul


def test_outputs_losses_and_gradients_are_the_originals(kit, reference):
    kit.check_against_original(reference)


def test_the_other_matrix_library_gives_the_same_training(kit, data, monkeypatch):
    weights = []
    monkeypatch.setattr(matmul, "_ONEDNN_MIN_MULTIPLIES", 0)
    for uses_onednn in (False, torch.backends.mkldnn.is_available()):
        monkeypatch.setattr(matmul, "is_mkl_slow", lambda uses_onednn=uses_onednn: uses_onednn)
        torch.manual_seed(0)
        model, datamodule = kit.build(data, optimizer={"name": "sgd", "lr": 3 * kit.sgd_rate})
        Trainer(accelerator="cpu", max_steps=4, limit_val_batches=0, logger=False, enable_checkpointing=False).fit(
            model, datamodule
        )
        weights.append(model.state_dict())
        torch.testing.assert_close(weights[-1], weights[0])


class _GradientPlaces(Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.places = [weight.grad.data_ptr() for weight in pl_module.parameters() if weight.grad is not None]


def test_no_two_gradients_share_memory(kit, data):
    """Clipping, accumulating and unscaling work in place, and would then be applied twice."""
    quiet, watch = {"logger": False, "enable_checkpointing": False}, _GradientPlaces()
    Trainer(accelerator="cpu", max_steps=1, limit_val_batches=0, callbacks=watch, **quiet).fit(*kit.build(data))
    assert len(set(watch.places)) == len(watch.places) > 0
