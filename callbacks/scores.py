"""A run's validation scores: the first, the best and the latest."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from lightning_models.callbacks.logs.tracking import log_results, log_settings, trainer_settings
from lightning_models.checkpoints.format import record_in
from lightning_models.checkpoints.seen import overlap, with_contents
from lightning_models.core.evaluation import samples_of, start_evaluations
from lightning_models.core.framework import Callback, LightningModule, Trainer
from lightning_models.core.loops import callbacks_of, is_dry_run
from lightning_models.errors import InputError, TrainingDivergedError

_STATE_KEY = "Scores"


def monitor_of(module: LightningModule) -> tuple[str | None, Literal["min", "max"]]:
    """The score that steers a run, if one does, and the way in which it is better."""
    monitor, mode = getattr(module, "monitor", None), getattr(module, "monitor_mode", None)
    if monitor is None:
        return None, "min"
    if mode not in ("min", "max"):
        raise InputError(f'Set monitor_mode to "min" or "max", to say whether less or more {monitor} is better.')
    if (known := getattr(module, "score_modes", {}).get(monitor, mode)) != mode:
        raise InputError(f"monitor_mode {mode} would pick the worst model by {monitor}. Set it to {known}.")
    return monitor, mode


def stored_scores(checkpoint: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The state of the `Scores` in a checkpoint."""
    return {"start": {}, "best": {}, "latest": {}} | (checkpoint.get("callbacks") or {}).get(_STATE_KEY, {})  # type: ignore[no-any-return]


def is_tuning(trainer: Trainer) -> bool:
    """Whether one of the Tuner's trials is running, for which it takes away all callbacks."""
    return not callbacks_of(trainer, Scores)


def _lineage_and_data(trainer: Trainer, module: LightningModule) -> tuple[Any, Any] | None:
    """If the model remembers its training data, and the datamodule tells what it holds."""
    lineage, data = getattr(module, "lineage", None), getattr(trainer, "datamodule", None)
    return (lineage, data) if hasattr(lineage, "seen") and hasattr(data, "scored_contents") else None


def _overlaps(trainer: Trainer, module: LightningModule) -> dict[str, str]:
    """A note for each set that training has seen some of. That of the test set goes with `fit`'s, for the card."""
    if (found := _lineage_and_data(trainer, module)) is None:
        return {}
    stages = ("val", "test") if trainer.state.fn == "fit" else "test" if trainer.testing else "val"
    sets = {prefix: own for prefix, own in found[1].scored_contents().items() if prefix.startswith(stages)}
    return {f"{prefix}/seen_in_training": text for prefix, own in sets.items() if (text := overlap(found[0].seen, own))}


class Scores(Callback):
    """Keeps three validations, each with its `step` and `scores`. Only a fine-tune has a `start`.

    Every logger gets the run's settings, its samples, and its best score as `best/<monitor>` and `hp_metric`.
    """

    def __init__(self) -> None:
        self.start: dict[str, Any] = {}
        self.best: dict[str, Any] = {}
        self.latest: dict[str, Any] = {}
        self.best_preview = ""  # It quotes the data, so no checkpoint gets it.
        self._earlier: dict[str, Any] = {}

    @property
    def state_key(self) -> str:
        return _STATE_KEY

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        log_settings(trainer, pl_module, self._best_score(pl_module))
        if found := _lineage_and_data(trainer, pl_module):
            found[0].seen = with_contents(found[0].seen, found[1].training_contents())

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._earlier = dict(trainer.callback_metrics)  # Lightning keeps new scores together with these.
        start_evaluations(pl_module)

    on_test_start = on_predict_start = on_validation_start

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        earlier, self._earlier, is_fitting = self._earlier, {}, trainer.state.fn == "fit"
        scores = {name: float(x) for name, x in trainer.callback_metrics.items() if x is not earlier.get(name)}
        notes = {f"{key}/{name}": x for key, some in samples_of(pl_module).items() for name, x in some.notes.items()}
        results: dict[str, Any] = scores | notes | _overlaps(trainer, pl_module)
        if is_fitting and not trainer.sanity_checking:
            self._keep(trainer, pl_module, results)
        if trainer.is_global_zero and not (trainer.sanity_checking or is_dry_run(trainer)):
            log_results(trainer, pl_module, self._best_score(pl_module) if is_fitting else {})
        if trainer.is_global_zero:
            self.report(trainer, pl_module, results)

    on_test_end = on_validation_end

    def report(self, trainer: Trainer, module: LightningModule, results: dict[str, Any]) -> None:
        """A subclass shows them."""

    def _keep(self, trainer: Trainer, module: LightningModule, results: dict[str, Any]) -> None:
        if not math.isfinite(loss := results.get(loss_name := getattr(module, "loss_name", ""), 0)):
            raise TrainingDivergedError(
                f"{loss_name} is {loss} at step {trainer.global_step}. Lower the learning rate."
            )
        monitor, mode = monitor_of(module)
        if monitor is not None and monitor in trainer.callback_metrics:  # It may be a training score.
            results[monitor] = float(trainer.callback_metrics[monitor])
        self.latest = {"step": trainer.global_step, "scores": results}
        self.start = self.start if trainer.global_step else self.latest
        sign = 1 if mode == "max" else -1
        score, best = results.get(monitor or ""), self.best.get("scores", {}).get(monitor)
        if best is None or (score is not None and sign * float(score) >= sign * best):
            self.best = self.latest
            self.best_preview = next((samples.preview for samples in samples_of(module).values()), "")

    def _best_score(self, module: LightningModule) -> dict[str, float]:
        if (monitor := getattr(module, "monitor", None)) is None:
            return {}
        return dict.fromkeys(("hp_metric", f"best/{monitor}"), float(self.best.get("scores", {}).get(monitor, "nan")))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        record_in(checkpoint, pl_module)["trainer"] = trainer_settings(trainer)

    def forget(self, trainer: Trainer) -> None:
        self.start, self.best, self.latest, self.best_preview = {}, {}, {}, ""

    def state_dict(self) -> dict[str, Any]:
        return {"start": self.start, "best": self.best, "latest": self.latest}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.start, self.best, self.latest = state_dict["start"], state_dict["best"], state_dict["latest"]
