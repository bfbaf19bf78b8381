"""What a Lightning user tries first: a subclass, a scheduler, a score, and loaders of their own."""

import csv
import json
import shlex
import shutil

import pytest
import torch
import yaml
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import LearningRateMonitor
from torch.utils.data import DataLoader
from torchmetrics import Metric

from lightning_models import InputError
from lightning_models.callbacks import trainer_arguments
from lightning_models.cli import main
from lightning_models.core import catalog
from lightning_models.core.settings import flatten
from tests.commands import assert_same_weights, call, load, run
from tests.faults import Fault, fault
from tests.kits import on
from tests.subclasses import WithHead, WithObjects, WithOwnCallbacks, WithOwnScheduler, WithOwnScore, path_of, subclass

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def _column(folder, name):
    with (folder / "metrics.csv").open() as stream:
        return [float(row[name]) for row in csv.DictReader(stream) if row[name]]


def _summary(folder):
    return json.loads((folder / "summary.json").read_text())


def _fit(kit, data, folder, kind=None, changes=None, **options):
    torch.manual_seed(0)
    model, datamodule = kit.build(data, kind, **changes or {})
    limits = {"max_steps": 3, "limit_val_batches": 1, "log_every_n_steps": 1} | options
    Trainer(**trainer_arguments(model, folder, accelerator="cpu", **limits)).fit(model, datamodule)
    return model


@pytest.mark.parametrize("window", [1, 3])
def test_the_logged_loss_is_the_one_trained_on(kit, data, tmp_path, window):
    class Shifted(catalog.model_class(kit.name)):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + 1000

        def generator_loss(self, fake):  # A GAN has trained by the time that its step returns.
            return super().generator_loss(fake) + 1000

    options = {"accumulate_grad_batches": window if kit.batches_per_update == 2 else 1}
    model, _ = _fit(kit, data, tmp_path / "plain", **options), _fit(kit, data, tmp_path / "shifted", Shifted, **options)
    expected = [loss + 1000 / model.loss_unit for loss in _column(tmp_path / "plain", "train/loss")]
    assert _column(tmp_path / "shifted", "train/loss") == pytest.approx(expected, abs=0.01) and len(expected) == 3
    assert_same_weights(load(tmp_path / "shifted"), load(tmp_path / "plain"))


@on("transformer", "waveglow", "postnet", "rawnet2")  # BigGAN accumulates within its own step.
def test_a_term_that_a_subclass_adds_keeps_its_size_under_accumulation(kit, data, tmp_path):
    class Pushed(catalog.model_class(kit.name)):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.extra = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) - self.extra.sum()

    sgd = {
        "optimizer": {"name": "sgd", "lr": 0.001, "weight_decay": 0, "momentum": None},
        "schedule": {"name": "fixed", "warmup_steps": 0},
    }
    model = _fit(kit, data, tmp_path, Pushed, sgd, accumulate_grad_batches=3)
    assert model.extra.item() == pytest.approx(0.003, rel=1e-5)


def test_the_trainer_knows_the_schedule_and_lightnings_monitor_sees_the_rates_used(kit, data, tmp_path):
    changes = {
        "optimizer": {"name": "adam", "lr": 0.004, "weight_decay": 0},
        "schedule": {"name": "fixed", "warmup_steps": 4},
    }
    monitor = LearningRateMonitor("step")
    model = _fit(kit, data, tmp_path, None, changes, callbacks=monitor, max_steps=6)
    assert len(model.trainer.lr_scheduler_configs) == len(model.trainer.optimizers)
    expected = pytest.approx([0, 0.001, 0.002, 0.003, 0.004, 0.004])
    assert _column(tmp_path, "train/lr") == expected and next(iter(monitor.lrs.values())) == expected


@pytest.mark.slow
@on("postnet", "biggan")
def test_a_subclasss_scheduler_sets_the_rates_and_resumes_exactly(kit, fit, tmp_path):
    flags = ["--model", path_of(WithOwnScheduler, kit.name), "--model.optimizer.lr=0.008"]
    for folder, steps in (("whole", 4), ("parts", 2), ("parts", 4)):
        fit(tmp_path / folder, *flags, steps=steps).succeeded()
    assert _column(tmp_path / "parts", "train/lr") == pytest.approx([0.008, 0.004, 0.002, 0.001])
    assert_same_weights(load(tmp_path / "parts"), load(tmp_path / "whole"))
    fit(tmp_path / "parts", *flags, "--model.optimizer.lr=0.5").refused("model.optimizer.lr")


@pytest.mark.slow
@on("postnet", "biggan")
def test_lightnings_optimizer_and_scheduler_flags_apply_and_resume_exactly(kit, data, tmp_path):
    flags = [word for word in kit.flags(data) if not str(word).startswith(("--model.optimizer", "--model.schedule"))]
    flags += ["--trainer.limit_train_batches=2", "--trainer.limit_val_batches=1", "--trainer.log_every_n_steps=1"]
    chosen = [
        "--optimizer",
        "RAdam",
        "--optimizer.lr",
        1e-3,
        "--lr_scheduler",
        "ExponentialLR",
        "--lr_scheduler.gamma",
        0.5,
    ]

    def fit(folder, steps, *more):
        return run("fit", *flags, "--trainer.default_root_dir", folder, "--trainer.max_steps", steps, *more)

    for folder, steps in (("whole", 5), ("parts", 3), ("parts", 5)):
        fit(folder, steps, *chosen).succeeded()
    assert _column(tmp_path / "parts", "train/lr") == pytest.approx([1e-3, 1e-3, 5e-4, 5e-4, 2.5e-4])
    assert_same_weights(load("parts"), load("whole"))
    for state in load("parts")["optimizer_states"]:
        assert "decoupled_weight_decay" in state["param_groups"][0] and "amsgrad" not in state["param_groups"][0]
    fit("parts", 6).refused("--optimizer", "RAdam")
    fit("parts", 6, *chosen, "--optimizer.lr", 0.1).refused("optimizer.init_args.lr")
    fit("other", 1, *chosen, "--model.optimizer.lr", 0.1).refused("--model.optimizer.lr")
    run("validate", "--config", "parts/config.yaml", "--ckpt_path", "parts/checkpoints/best.ckpt").succeeded()


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "step", "score"), [("max", 4, 9), ("min", 6, 1)])
@on("postnet")
def test_any_logged_score_can_steer(kit, fit, tmp_path, mode, step, score):
    flags = ["--model", path_of(WithOwnScore, kit.name), "--model.monitor=val/cer", f"--model.monitor_mode={mode}"]
    fit(tmp_path, *flags, "--trainer.val_check_interval=2", "--stopping.patience=2", steps=20).succeeded()
    summary = _summary(tmp_path)
    assert (summary["best_step"], summary["best_scores"]["val/cer"], summary["step"]) == (step, score, step + 4)
    assert load(tmp_path, "best")["global_step"] == step


def test_validation_updates_metrics_and_hands_its_predictions_on(kit, data, tmp_path):
    class Watch(Callback):
        def on_validation_batch_end(self, trainer, pl_module, outputs, *_):
            self.outputs = outputs

    model = _fit(kit, data, tmp_path, callbacks=(watch := Watch()))
    assert len(watch.outputs) > 0
    names = [name for name, module in model.named_modules() if isinstance(module, Metric)]
    assert names and not any(key.startswith(tuple(names)) for key in load(tmp_path)["state_dict"])


@pytest.mark.parametrize("hook", ["validation_step", "on_validation_epoch_end"])
def test_a_validation_hook_may_be_replaced_outright(kit, data, tmp_path, hook):
    def own(self, *_):
        self.log("val/own", float(self.global_step), batch_size=1)

    kind = type("Replaced", (catalog.model_class(kit.name),), {hook: lambda self, batch=None, batch_idx=0: own(self)})
    steering = {"monitor": "val/own", "monitor_mode": "max"}
    _fit(kit, data, tmp_path, kind, steering, val_check_interval=2, check_val_every_n_epoch=None)
    assert _summary(tmp_path)["last_scores"]["val/own"] == 3
    assert kit.infer(kind.load_from_checkpoint(tmp_path / "checkpoints/best.ckpt"), [1])


def test_a_subclasss_own_callbacks_leave_it_ours(kit, data):
    weights = []
    for kind in (None, subclass(WithOwnCallbacks, kit.name)):
        torch.manual_seed(0)
        model, datamodule = kit.build(data, kind)
        Trainer(max_steps=3, limit_val_batches=0, accumulate_grad_batches=kit.batches_per_update, **QUIET).fit(
            model, datamodule
        )
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow
@on("transformer", "biggan")
def test_a_subclass_with_weights_of_its_own_predicts_exports_and_fine_tunes(kit, fit, best, tmp_path):
    name, own = path_of(WithHead, kit.name), tmp_path / "run/checkpoints/best.ckpt"
    fit(tmp_path / "run", "--model", name, "--model.init_from", best, "--model.freeze=[head]", steps=2).succeeded()
    kit.write_inputs(tmp_path / "IN", [1, 2])
    run(*shlex.split(_summary(tmp_path / "run")["command"])[1:]).succeeded()
    assert kit.read_outputs(tmp_path / "OUT")
    run("predict", "--ckpt_path", own, "--input", "IN", "--output", "other").refused(f"--model {name}")
    export = "export", "--ckpt_path", own, "--format", "safetensors", "--output", "own.safetensors"
    run(*export).refused(f"--model {name}")
    run(*export, "--model", name).succeeded()
    head = subclass(WithHead, kit.name).load_from_checkpoint("own.safetensors").head.weight

    fit(tmp_path / "again", "--model", name, "--model.init_from", own, "--seed_everything=2", steps=1).succeeded()
    assert torch.equal(load(tmp_path / "again")["state_dict"]["head.weight"], head)
    tune, shipped = (tmp_path / "shipped", "--model.init_from", own), catalog.model_class(kit.name).__name__
    fit(*tune, steps=1).refused(f"--model {name}")
    assert "head.weight" in fit(*tune, "--model", shipped, steps=1).succeeded().err


@pytest.mark.slow
@on("postnet")
def test_a_subclasss_checkpoint_runs_as_the_shipped_class_only_if_that_is_named(kit, fit):
    name, own = path_of(WithOwnCallbacks, kit.name), "run/checkpoints/best.ckpt"
    fit("run", "--model", name, steps=1).succeeded()
    fit("run", steps=2).refused(f"--model {name}")
    assert load("run")["lightning_models"]["class_path"] == name
    validate = "validate", "--ckpt_path", own, "--trainer.limit_val_batches=1"
    run(*validate).refused(f"--model {name}")
    run(*validate, "--model", catalog.model_class(kit.name).__name__).succeeded()


def test_an_object_that_a_checkpoint_cannot_hold_is_asked_for(kit):
    kind = subclass(WithObjects, kit.name)
    kit.build(None, kind, activation=torch.nn.GELU(), **kit.sizes())[0].save_checkpoint("own.ckpt")
    with pytest.raises(InputError, match="activation"):
        kind.load_from_checkpoint("own.ckpt")
    assert isinstance(kind.load_from_checkpoint("own.ckpt", activation=torch.nn.GELU()).activation, torch.nn.GELU)


_PLANTED = {"class_path": "planted.Thing", "init_args": {}}


def _plant_in_own_arguments(path, best):
    checkpoint = torch.load(best)
    for key in ("activation", "extra", "more"):
        for planted in (_PLANTED, [_PLANTED], {"x": _PLANTED}, json.dumps(_PLANTED), "planted.Thing", "planted.yaml"):
            torch.save(
                checkpoint | {"hyper_parameters": checkpoint["hyper_parameters"] | {key: planted}}, "edited.ckpt"
            )
            with pytest.raises(SystemExit):
                main(["predict", "--ckpt_path", "edited.ckpt", "--model", path])


@pytest.mark.slow
@on("postnet")
def test_a_checkpoint_chooses_no_code_through_a_subclasss_arguments(kit, fit, best, tmp_path):
    (tmp_path / "planted.py").write_text("open('code-ran', 'w')")
    (tmp_path / "planted.yaml").write_text("- class_path: planted.Thing")
    name = path_of(WithObjects, kit.name)
    call(_plant_in_own_arguments, name, best, env={"PYTHONPATH": str(tmp_path)}).succeeded()
    assert not (tmp_path / "code-ran").exists()

    fit(
        tmp_path / "run", "--model", name, "--model.activation=torch.nn.GELU", "--model.extra=[1, a]", steps=1
    ).succeeded()
    validate = "validate", "--ckpt_path", "run/checkpoints/best.ckpt", "--trainer.limit_val_batches=1"
    run(*validate, "--model", name).refused("--model.activation", "GELU")
    run(*validate, "--model", name, "--model.activation=torch.nn.GELU").succeeded()
    kit.write_inputs(tmp_path / "IN", [1])
    run(*shlex.split(_summary(tmp_path / "run")["command"])[1:]).succeeded()


def _with_own_loaders(kit):
    torch.manual_seed(0)
    model = kit.build(None, **kit.sizes())[0]
    train = DataLoader(kit.own_items(range(16)), 4, shuffle=True, collate_fn=model.collate_fn)
    val = DataLoader(kit.own_items(range(16, 27)), 3, collate_fn=model.collate_fn)
    return model, train, val


def test_own_loaders_train_validate_and_predict(kit):
    model, train, val = _with_own_loaders(kit)
    trainer = Trainer(max_epochs=2, **QUIET)
    trainer.fit(model, train, val)
    assert trainer.global_step == 8 and trainer.callback_metrics[model.monitor].isfinite()
    first, second = trainer.test(model, [val, train], verbose=False)
    assert model.monitor.replace("val/", "test/") in first and model.monitor.replace("val/", "test/1/") in second
    batches = trainer.predict(model, DataLoader(kit.own_inputs([5, 0, 3, 3, 1]), 3, collate_fn=model.collate_fn))
    assert [output for batch in batches for output in kit.as_outputs(batch)] == kit.infer(model, [5, 0, 3, 3, 1])


def _score_own_loader(kit, ranks):
    model, _, val = _with_own_loaders(kit)
    scores = Trainer(devices=ranks, **QUIET).validate(model, val, verbose=False)[0]
    if model.global_rank == 0:
        print(json.dumps(scores))


@pytest.mark.slow
def test_an_own_loaders_items_count_once_on_two_ranks(kit):
    one, two = (json.loads(call(_score_own_loader, kit, n, ranks=n).succeeded().out.splitlines()[-1]) for n in (1, 2))
    assert one and two == pytest.approx(one, rel=1e-5)


def _stop_a_stock_trainer(kit, ckpt_path):
    model, train, val = _with_own_loaders(kit)
    options = {"max_steps": 7, "logger": False, "callbacks": Fault(), "enable_progress_bar": False}
    (trainer := Trainer(accelerator="cpu", **options)).fit(model, train, val, ckpt_path=ckpt_path)
    trainer.save_checkpoint("resumed.ckpt" if ckpt_path else "whole.ckpt")


@pytest.mark.slow
@on("rawnet2", "biggan")
def test_a_stock_trainer_saves_at_a_signal_and_resumes_an_own_loader_exactly(kit, tmp_path):
    assert call(_stop_a_stock_trainer, kit, None, **fault("SIGTERM", 6)).codes == [143]
    assert torch.load(stopped := shutil.move("checkpoints/last.ckpt", "stopped.ckpt"))["global_step"] == 6
    for ckpt_path in (stopped, None):
        call(_stop_a_stock_trainer, kit, ckpt_path).succeeded()
    assert_same_weights(torch.load("resumed.ckpt"), torch.load("whole.ckpt"))


def test_a_batch_of_another_type_is_refused_with_the_cure(kit):
    model, _, _ = _with_own_loaders(kit)
    with pytest.raises(InputError, match="collate_fn"):
        Trainer(max_steps=1, **QUIET).fit(model, DataLoader([{"x": torch.zeros(3)}] * 4, 2))


@pytest.mark.slow
def test_a_flag_against_the_fine_tuned_weights_is_refused_and_a_recipe_gives_way(kit, best, data, tmp_path):
    name, value = kit.reshaping
    start = ["fit", "--config", f"{kit.name}/demo", "--data.data_dir", data, "--model.init_from", best]
    start += ["--trainer.default_root_dir=run", "--trainer.max_steps=1", "--trainer.limit_val_batches=1"]
    run(*start, f"--model.{name}", value).refused(f"model.{name}", value)
    run(*start, env={f"PL_FIT__MODEL__{name.upper().replace('.', '__')}": str(value)}).refused(f"model.{name}")
    run(*start).succeeded()
    saved = flatten(yaml.safe_load((tmp_path / "run/config.yaml").read_text())["model"]["init_args"])
    ran = flatten(load("run")["lightning_models"]["architecture"])
    adjustable = catalog.model_class(kit.name).adjustable
    assert {key: x for key, x in ran.items() if key not in adjustable}.items() <= saved.items()
    assert ran == flatten(torch.load(best)["lightning_models"]["architecture"])
