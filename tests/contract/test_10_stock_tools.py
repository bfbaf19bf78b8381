"""Promise 10: Lightning's Tuner, callbacks and loggers do what their manuals say."""

import io
import json

import pytest
import torch
import yaml
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import (
    BaseFinetuning,
    EarlyStopping,
    EMAWeightAveraging,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from lightning_models import InputError, load_recipe
from lightning_models.callbacks import trainer_arguments
from lightning_models.core import catalog
from tests.commands import assert_same_weights, load, run
from tests.faults import FAULT_FLAGS, fault
from tests.kits import on

_QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "limit_val_batches": 1}
_FIXED = {
    "optimizer": {"name": "adam", "lr": 0.001, "weight_decay": 0},
    "schedule": {"name": "fixed", "warmup_steps": 0},
}


def _build(kit, data, **changes):
    torch.manual_seed(0)
    return kit.build(data, **changes)


def _trainer(model, folder, **options):
    return Trainer(**trainer_arguments(model, folder, **_QUIET | options))


def _has_two_optimizers(kit):
    return kit.batches_per_update == 1


class _Watch(Callback):
    """The rate of each update, and the first parameter at the start of each epoch and after each update."""

    def __init__(self):
        self.rates, self.epochs, self.updates = [], [], []

    def on_train_batch_start(self, trainer, *_):
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_epoch_start(self, trainer, pl_module):
        self.epochs.append(next(pl_module.parameters()).detach().clone())

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.updates.append(next(pl_module.parameters()).detach().clone())


@on("transformer", "rawnet2", "biggan")
def test_lr_find_sets_the_rate_and_leaves_the_run_untouched(kit, data, tmp_path):
    model, datamodule = _build(kit, data, **_FIXED)
    trainer = _trainer(model, tmp_path / "tuned", max_steps=3, callbacks=(watch := _Watch()))
    if _has_two_optimizers(kit):
        with pytest.raises(InputError, match="d_lr"):
            Tuner(trainer).lr_find(model, datamodule=datamodule)
        return
    found = Tuner(trainer).lr_find(model, datamodule=datamodule, num_training=16, max_lr=100, early_stop_threshold=None)
    assert not [path for path in (tmp_path / "tuned").rglob("*") if path.name != ".lock"]
    trainer.fit(model, datamodule)
    rate = found.suggestion()
    assert watch.rates == [rate] * 3 and load(tmp_path / "tuned")["hyper_parameters"]["optimizer"]["lr"] == rate

    model, datamodule = _build(kit, data, **_FIXED | {"optimizer": _FIXED["optimizer"] | {"lr": rate}})
    _trainer(model, tmp_path / "straight", max_steps=3).fit(model, datamodule)
    assert_same_weights(load(tmp_path / "tuned"), load(tmp_path / "straight"))


@on("postnet")
def test_the_finder_as_a_callback_sets_the_schedules_peak_and_overwrites_no_run(kit, data, tmp_path):
    def fit():
        model, datamodule = _build(kit, data, **_FIXED | {"schedule": {"name": "linear", "warmup_steps": 0}})
        finder, watch = LearningRateFinder(1e-6, 1e-3, 14, early_stop_threshold=None), _Watch()
        _trainer(model, tmp_path, max_steps=2, callbacks=[finder, watch]).fit(model, datamodule)
        return finder.optimal_lr.suggestion(), watch.rates

    rate, rates = fit()
    assert rates == pytest.approx([rate, rate / 2])
    with pytest.raises(InputError, match="ckpt_path"):
        fit()


@pytest.mark.slow
def test_scale_batch_size_finds_what_fits_and_trains_with_it(kit, data, tmp_path):
    name, first = ("max_tokens", 64) if kit.name == "transformer" else ("batch_size", 2)

    class Small(catalog.model_class(kit.name)):
        def training_step(self, batch, batch_idx):
            self.size = batch[0].numel() if name == "max_tokens" else len(batch[0]) // getattr(self, "parts", 1)
            if self.size > 2 * first:
                raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
            return super().training_step(batch, batch_idx)

    model, datamodule = kit.build(data, Small)
    model.parts = model.iteration_settings.real_batches if _has_two_optimizers(kit) else 1
    trainer = _trainer(model, tmp_path, max_steps=2)
    if name == "max_tokens":
        with pytest.raises(InputError, match='batch_arg_name="max_tokens"'):
            Tuner(_trainer(model, tmp_path)).scale_batch_size(model, datamodule=datamodule)
    found = Tuner(trainer).scale_batch_size(model, datamodule=datamodule, init_val=first, batch_arg_name=name)
    trainer.fit(model, datamodule)
    assert found == 2 * first == load(tmp_path)["datamodule_hyper_parameters"][name]
    assert first < model.size <= 2 * first and trainer.global_step == 2


@pytest.mark.slow
@on("postnet", "rawnet2", "biggan")
def test_scale_batch_size_stops_at_the_size_of_the_data(kit, data, tmp_path):
    model, datamodule = _build(kit, data)
    trainer = _trainer(model, tmp_path, max_steps=1, limit_val_batches=0)
    found = Tuner(trainer).scale_batch_size(model, datamodule=datamodule, steps_per_trial=1)
    trainer.fit(model, datamodule)
    assert len(trainer.train_dataloader) == 1 and found <= trainer.train_dataloader.batches.items


@pytest.mark.parametrize("has_folder", [True, False])
def test_stochastic_weight_averaging_sets_its_rate_and_leaves_the_mean(kit, data, tmp_path, has_folder):
    model, datamodule = _build(kit, data, **_FIXED)
    callbacks = [watch := _Watch(), StochasticWeightAveraging(0.0123, swa_epoch_start=2, annealing_epochs=1)]
    options = {"max_epochs": 4, "limit_train_batches": 2, "callbacks": callbacks}
    trainer = _trainer(model, tmp_path, **options) if has_folder else Trainer(**_QUIET, **options, logger=False)
    if _has_two_optimizers(kit):
        with pytest.raises(InputError, match="ema_decay"):
            trainer.fit(model, datamodule)
        return
    trainer.fit(model, datamodule)
    assert watch.rates[:2] == [0.001] * 2 and watch.rates[4:8] == pytest.approx([0.0123] * 4)
    torch.testing.assert_close(next(model.parameters()), torch.stack(watch.epochs[1:4]).mean(0))
    if has_folder:
        torch.testing.assert_close(load(tmp_path)["state_dict"], model.state_dict())
        scored = Trainer(**_QUIET, logger=False).validate(model, datamodule, verbose=False)[0]
        reported = json.loads((tmp_path / "summary.json").read_text())["last_scores"]
        assert reported[model.loss_name] == pytest.approx(scored[model.loss_name])


@on("transformer", "biggan")
def test_ema_weight_averaging_is_saved_and_resumes_exactly(kit, data, tmp_path):
    for folder, steps in (("parts", 2), ("parts", 4), ("whole", 4)):
        model, datamodule = _build(kit, data, **_FIXED)
        callbacks = [watch := _Watch(), EMAWeightAveraging(decay=0.5)]
        _trainer(model, tmp_path / folder, max_steps=steps, callbacks=callbacks).fit(
            model, datamodule, ckpt_path="last"
        )
    expected = sum(share * weight for share, weight in zip((1, 1, 2, 4), watch.updates, strict=True)) / 8
    saved = type(model).load_from_checkpoint(tmp_path / "whole/checkpoints/best.ckpt")
    for averaged in (model, saved):
        torch.testing.assert_close(next(averaged.parameters()), expected)
    assert_same_weights(load(tmp_path / "parts"), load(tmp_path / "whole"))


def test_early_stopping_and_model_checkpoint_follow_a_score(kit, data, tmp_path):
    model, datamodule = _build(kit, data)
    watched = {"monitor": model.monitor, "mode": model.monitor_mode}
    keeper = ModelCheckpoint(tmp_path / "kept", "{step}", save_top_k=2, **watched)
    callbacks = [EarlyStopping(min_delta=1e6, patience=2, **watched), keeper]
    trainer = _trainer(model, tmp_path, max_steps=50, val_check_interval=2, callbacks=callbacks)
    trainer.fit(model, datamodule)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["step"] == 6 and model.monitor in summary["stopped_because"]
    assert len(list((tmp_path / "kept").iterdir())) == 2
    assert float(keeper.best_model_score) == pytest.approx(summary["best_scores"][model.monitor])
    assert kit.infer(type(model).load_from_checkpoint(keeper.best_model_path), [1])


class _Thaw(BaseFinetuning):
    """Trains the last matrix of the first network from the second epoch on."""

    @staticmethod
    def layer(module):
        network = getattr(module, "network", None) or module.generator
        network = getattr(network, "encoder", network)  # The Transformer's output layer is tied to others.
        return [one for one in network.modules() if type(one).__name__ in ("Linear", "Convolution")][-1]

    def freeze_before_training(self, pl_module):
        self.freeze(self.layer(pl_module))

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1 and optimizer is pl_module.trainer.optimizers[0]:
            self.unfreeze_and_add_param_group(self.layer(pl_module), optimizer)

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.seen = [*getattr(self, "seen", ()), self.layer(pl_module).weight.detach().clone()]


@on("transformer", "biggan")
def test_base_finetuning_freezes_thaws_and_resumes_exactly(kit, data, tmp_path):
    for folder, steps in (("parts", 3), ("parts", 5), ("whole", 5)):
        model, datamodule = _build(kit, data, **_FIXED)
        trainer = _trainer(
            model, tmp_path / folder, max_steps=steps, limit_train_batches=2, callbacks=(thaw := _Thaw())
        )
        trainer.fit(model, datamodule, ckpt_path="last")
    assert torch.equal(*thaw.seen[:2]) and not torch.equal(thaw.seen[1], thaw.seen[4])
    assert trainer.optimizers[0].param_groups[-1]["lr"] == pytest.approx(0.0001)
    assert_same_weights(load(tmp_path / "parts"), load(tmp_path / "whole"))


@pytest.mark.parametrize("has_folder", [True, False])
@on("transformer", "biggan")
def test_hyperparameters_and_the_best_score_reach_tensorboards_hparams(kit, data, tmp_path, has_folder):
    model, datamodule = _build(kit, data, **_FIXED)
    options = {"max_steps": 2, "val_check_interval": 1}
    stock = TensorBoardLogger(tmp_path, "", "tensorboard")
    trainer = _trainer(model, tmp_path, **options) if has_folder else Trainer(**_QUIET, **options, logger=stock)
    trainer.fit(model, datamodule)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    contents = events.PluginTagToContent("hparams")
    settings = metadata.parse_session_start_info_plugin_data(contents[metadata.SESSION_START_INFO_TAG]).hparams
    assert settings["optimizer/lr"].number_value == 0.001 and settings["data_dir"].string_value == str(data)
    shown = metadata.parse_experiment_plugin_data(contents[metadata.EXPERIMENT_TAG]).metric_infos
    assert {info.name.tag for info in shown} == {"hp_metric", f"best/{model.monitor}"}
    if not has_folder:
        trainer.save_checkpoint("model.ckpt")
        assert (
            type(model).load_from_checkpoint("model.ckpt", hparams_file="tensorboard/hparams.yaml").hparams
            == model.hparams
        )
    scores = [event.value for event in events.Scalars(model.monitor)]
    assert events.Scalars("hp_metric")[-1].value == (max if model.monitor_mode == "max" else min)(scores)


@pytest.mark.slow
@on("postnet")
def test_a_fine_tune_that_does_harm_says_so_and_keeps_its_starting_weights(kit, fit, best, tmp_path):
    wreck = ["--model", f"tests.subclasses.{catalog.model_class(kit.name).__name__}WithOwnHarm"]
    said = fit(
        tmp_path, *wreck, "--model.init_from", best, "--model.monitor=val/harm", "--model.monitor_mode=min", steps=2
    )
    assert f"{kit.name}/finetune" in said.succeeded().err
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["best_step"] == 0 and summary["start_scores"] == summary["best_scores"] != summary["last_scores"]
    torch.testing.assert_close(load(tmp_path, "best")["state_dict"], torch.load(best)["state_dict"], rtol=0, atol=0)


def test_a_loaded_model_that_is_fitted_is_a_fine_tune_too(kit, best, data, tmp_path):
    model = catalog.model_class(kit.name).load_from_checkpoint(best)
    _trainer(model, tmp_path, max_steps=1).fit(model, kit.build(data)[1])
    before = torch.load(best)["callbacks"]["Scores"]["latest"]["scores"][model.monitor]
    assert json.loads((tmp_path / "summary.json").read_text())["start_scores"][model.monitor] == pytest.approx(before)
    assert load(tmp_path)["lightning_models"]["fine_tuned_from"] == str(best)


@pytest.mark.slow
def test_the_finetune_recipe_needs_a_model_and_trains_it_gently(kit, best, data, tmp_path):
    command = ["fit", "--config", f"{kit.name}/finetune", "--data.data_dir", data, "--trainer.default_root_dir=run"]
    command += ["--trainer.max_steps=2", "--trainer.limit_val_batches=1"]
    run(*command).refused("--model.init_from")
    run(*command, "--model.init_from", best).succeeded()
    assert load_recipe(f"{kit.name}/finetune")["model"]["optimizer"]["lr"] <= 2e-4
    assert "start_scores" in json.loads((tmp_path / "run/summary.json").read_text())
    before, after = torch.load(best)["hyper_parameters"], load("run")["hyper_parameters"]
    assert all(after[name] == before[name] for name in catalog.model_class(kit.name).usage_settings)


@pytest.mark.slow
@on("transformer")
def test_info_and_compare_say_what_a_run_is(kit, fit, trained, best, tmp_path):
    fit(tmp_path / "tuned", "--model.init_from", best, "--model.optimizer.lr=0.000123", steps=1).succeeded()
    summary = json.loads((trained / "summary.json").read_text())
    name, score = next(iter(summary["best_scores"].items()))
    said = run("info", best).succeeded().out
    assert all(
        str(word) in said for word in (catalog.model_class(kit.name).__name__, summary["command"], f"{score:.4f}")
    )
    assert str(best) in run("info", tmp_path / "tuned").succeeded().out

    rows = {line.split()[0]: line.split()[1:] for line in run("compare", trained, "tuned").out.splitlines() if line}
    assert float(rows[name][0]) == pytest.approx(score, rel=1e-4) and rows["model.optimizer.lr"][1] == "0.000123"
    assert rows["trainer.max_steps"] == ["120", "1"] and "data.data_dir" not in rows


def test_load_from_checkpoint_keeps_lightnings_contract(kit, best, tmp_path):
    kind = catalog.model_class(kit.name)
    expected = kind.load_from_checkpoint(best)
    url = f"memory://models/{kit.name}.safetensors"
    expected.export(url, "safetensors")
    expected.export("model.safetensors", "safetensors")
    with best.open("rb") as stream:
        streams = [stream, io.BytesIO(best.read_bytes()), io.BytesIO((tmp_path / "model.safetensors").read_bytes())]
        for source in (*streams, best.as_uri(), url):
            found, wanted = kind.load_from_checkpoint(source).state_dict(), expected.state_dict()
            if source in (streams[-1], url):  # An export leaves out the rows of RawNet2's speakers.
                wanted |= {name: x for name, x in found.items() if name.startswith("network.classifier.")}
            torch.testing.assert_close(found, wanted)
    for device, place in (("cpu", None), ("meta", "meta"), ("meta", {"cpu": "meta"}), ("cpu", {"cuda:0": "meta"})):
        assert kind.load_from_checkpoint(best, map_location=place).device.type == device
    assert kind.load_from_checkpoint(best, lambda storage, _: storage).device.type == "cpu"
    assert kind.load_from_checkpoint(best, lambda *_: torch.UntypedStorage(1, device="meta")).device.type == "meta"
    (tmp_path / "hparams.yaml").write_text("previews: 17")
    assert kind.load_from_checkpoint(best, hparams_file="hparams.yaml").previews == 17
    with pytest.raises(InputError, match="memory://models/none"):
        kind.load_from_checkpoint("memory://models/none.ckpt")


@pytest.mark.slow
def test_a_folder_for_sharing_has_a_card_and_no_paths_or_speakers(kit, trained, best, data, tmp_path):
    run("export", "--ckpt_path", best, "--format", "safetensors", "--output", "shared").succeeded()
    kind, card = catalog.model_class(kit.name), (tmp_path / "shared/README.md").read_text()
    original = kind.load_from_checkpoint(best)
    assert kit.infer(kind.from_pretrained("shared"), [1, 2]) == kit.infer(original, [1, 2])
    score = json.loads((trained / "summary.json").read_text())["best_scores"][original.monitor]
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "lightning-models"
    assert all(
        word in card
        for word in (f"`{original.monitor}` | `{score:.4g}`", "data_dir", "optimizer.lr", "from_pretrained")
    )
    contents = b"".join(path.read_bytes() for path in (tmp_path / "shared").iterdir())
    for private in (str(data.parent), str(trained), *(f'"{name}' for name in original.assets.get("speakers", ()))):
        assert private.encode() not in contents and private.replace('"', '\\"').encode() not in contents
    assert f"{score:.4f}" in run("info", "shared").succeeded().out


@pytest.mark.slow
@on("rawnet2")
def test_a_fine_tune_on_two_ranks_resumes_exactly_and_keeps_its_starting_score(kit, fit, best, tmp_path):
    flags = [*FAULT_FLAGS, "--model.init_from", best]
    fit(tmp_path / "whole", *flags, steps=3, ranks=2).succeeded()
    assert fit(tmp_path / "parts", *flags, steps=3, ranks=2, **fault("SIGKILL", 1)).codes != [0, 0]
    fit(tmp_path / "parts", *flags, steps=3, ranks=2).succeeded()
    for name in ("last", "best"):
        assert_same_weights(load(tmp_path / "parts", name), load(tmp_path / "whole", name))
    parts, whole = (json.loads((tmp_path / name / "summary.json").read_text()) for name in ("parts", "whole"))
    assert parts["start_scores"] == whole["start_scores"]
