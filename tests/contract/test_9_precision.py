"""Promise 9: every precision works with every optimiser, with clipping and with accumulation."""

import itertools

import pytest
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.plugins import MixedPrecision

from lightning_models.callbacks import trainer_arguments
from lightning_models.core import catalog
from tests.commands import assert_same_weights, load

_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed", "bf16-true")
_OPTIMIZERS = ("adam", "adamw", "sgd", "adagrad", "muon")
_CASES = [
    (precision, optimizer, (row + column) % 2 == 0, 1 + (row // 2 + column // 2) % 2)
    for (row, precision), (column, optimizer) in itertools.product(enumerate(_PRECISIONS), enumerate(_OPTIMIZERS))
] + [("bf16-mixed", "adam", True, 2)]  # The commonest on a GPU.


def _fit(kit, data, folder, precision, changes=None, kind=None, **options):
    torch.manual_seed(0)
    model, datamodule = kit.build(data, kind, **changes or {})
    if precision == "16-mixed":  # Lightning would put bf16 in its place on a CPU.
        options["plugins"] = MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu", init_scale=1))
    else:
        options["precision"] = precision
    options = {"accelerator": "cpu", "enable_progress_bar": False, "limit_val_batches": 1, "max_steps": 2} | options
    Trainer(**trainer_arguments(model, folder, **options)).fit(model, datamodule, ckpt_path="last")
    return model


class _Updates(Callback):
    """The norm of the gradient that each of the first optimiser's updates was given."""

    def on_train_start(self, trainer, pl_module):
        self.norms, self.before = [], [weight.detach().clone() for weight in pl_module.parameters()]
        trainer.optimizers[0].register_step_post_hook(self._note)

    def _note(self, optimizer, *_):
        gradients = [x.grad.float() for group in optimizer.param_groups for x in group["params"] if x.grad is not None]
        self.norms.append(float(torch.nn.utils.get_total_norm(gradients)))


def test_the_cases_hold_every_pair_of_settings():
    for first, second in itertools.combinations(zip(*_CASES, strict=True), 2):
        assert len(set(zip(first, second, strict=True))) == len(set(first)) * len(set(second))


@pytest.mark.parametrize(("precision", "optimizer", "clips", "window"), _CASES)
def test_a_combination_trains(kit, data, tmp_path, precision, optimizer, clips, window):
    changes = {"optimizer": {"name": optimizer, "lr": 0.01, "momentum": None}, "schedule": {"warmup_steps": 0}}
    clipping, options = {"gradient_clip_val": 0.01 if clips else None}, {"limit_val_batches": 0}
    if kit.clipping.startswith("--model"):
        changes |= clipping | {"d_accumulation": window, "g_accumulation": window}
    else:
        options |= clipping | {"accumulate_grad_batches": window}
    model = _fit(kit, data, tmp_path, precision, changes, callbacks=(updates := _Updates()), **options)
    assert len(updates.norms) == 2 and all(norm > 0 and (norm < 0.0103) == clips for norm in updates.norms)
    assert not all(map(torch.equal, updates.before, model.parameters()))
    assert all(weight.isfinite().all() for weight in load(tmp_path)["state_dict"].values())


def test_true_bfloat16_scores_like_float32_resumes_exactly_and_loads(kit, data, tmp_path):
    fixed = {"schedule": {"name": "fixed", "warmup_steps": 2}}
    for folder, steps in (("parts", 2), ("parts", 3), ("whole", 3)):
        model = _fit(kit, data, tmp_path / folder, "bf16-true", fixed, max_steps=steps)
    assert_same_weights(load(tmp_path / "parts"), load(tmp_path / "whole"))
    assert any(weight.dtype == torch.bfloat16 for weight in model.parameters()) and kit.infer(model, [1])
    full = _fit(kit, data, tmp_path / "full", "32-true", fixed, max_steps=3)
    half, wanted = (float(one.trainer.callback_metrics[model.loss_name]) for one in (model, full))
    assert half == pytest.approx(wanted, rel=0.1)
    assert type(model).load_from_checkpoint(tmp_path / "whole/checkpoints/best.ckpt").dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_in_16_bits_gives_nearly_the_same_outputs(kit, best, dtype):
    model = catalog.model_class(kit.name).load_from_checkpoint(best)
    expected = kit.raw_outputs(model)
    assert any(weight.dtype == dtype for weight in model.to(dtype).parameters())
    assert (kit.raw_outputs(model).float() - expected).norm() < 0.05 * expected.norm()
    assert len(kit.infer(model, [1, 2])) == 2


def test_a_model_can_be_made_under_the_trainers_init_module(kit):
    with Trainer(precision="bf16-true", accelerator="cpu").init_module():
        model = kit.build(None, **kit.sizes())[0]
    assert kit.raw_outputs(model).isfinite().all()


def test_one_fp16_step_that_overflows_is_skipped(kit, data, tmp_path):
    class Overflow(Callback):
        """In the second step, the activations are infinite."""

        def on_train_batch_start(self, trainer, pl_module, *_):
            if trainer.global_step == 1:
                self.before = [weight.detach().clone() for weight in pl_module.parameters()]
                self.hook = torch.nn.modules.module.register_module_forward_hook(self.spoil)

        def spoil(self, module, inputs, output):
            return output * float("inf") if torch.is_tensor(output) and output.requires_grad else None

        def on_train_batch_end(self, trainer, pl_module, outputs, *_):
            if trainer.global_step == 2:
                self.hook.remove()
                self.loss, self.after = outputs["loss"], [weight.detach().clone() for weight in pl_module.parameters()]

    model = _fit(kit, data, tmp_path, "16-mixed", callbacks=(overflow := Overflow()), max_steps=4)
    assert not overflow.loss.isfinite() and all(map(torch.equal, overflow.before, overflow.after))
    assert load(tmp_path)["global_step"] == 4 and not all(map(torch.equal, overflow.after, model.parameters()))
