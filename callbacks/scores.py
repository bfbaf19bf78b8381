"""A run's validation scores: the first, the best and the latest."""

from collections.abc import Mapping
from typing import Any, Literal

from lightning_models.core.evaluation import samples_of
from lightning_models.core.framework import Callback, LightningModule, Trainer
from lightning_models.core.loops import validate_now
from lightning_models.errors import InputError

_STATE_KEY = "RunReport"  # Its name in every stored checkpoint.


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
    """The state of the `ScoreHistory` in a checkpoint."""
    return {"start": {}, "best": {}, "latest": {}} | (checkpoint.get("callbacks") or {}).get(_STATE_KEY, {})  # type: ignore[no-any-return]


class EvaluationResults(Callback):
    """Finds what an evaluation has logged: Lightning keeps that together with all that came before."""

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._earlier = dict(trainer.callback_metrics)

    on_test_start = on_validation_start

    def _results(self, trainer: Trainer, module: LightningModule) -> dict[str, float | str]:
        earlier, self._earlier = self._earlier, {}
        scores = {name: float(x) for name, x in trainer.callback_metrics.items() if x is not earlier.get(name)}
        samples = samples_of(module).items()
        return scores | {f"{prefix}/{name}": note for prefix, some in samples for name, note in some.notes.items()}


class ScoreHistory(EvaluationResults):
    """Keeps three validations, each with its `step` and `scores`. Only a fine-tune has a `start`."""

    def __init__(self) -> None:
        self.start: dict[str, Any] = {}
        self.best: dict[str, Any] = {}
        self.latest: dict[str, Any] = {}
        self.best_preview = ""  # It quotes the data, so no checkpoint gets it.

    @property
    def state_key(self) -> str:
        return _STATE_KEY

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        results, (monitor, mode) = self._results(trainer, pl_module), monitor_of(pl_module)
        if monitor is not None and monitor in trainer.callback_metrics:  # It may be a training score.
            results[monitor] = float(trainer.callback_metrics[monitor])
        self.latest = {"step": trainer.global_step, "scores": results}
        self.start = self.start if trainer.global_step else self.latest
        sign = 1 if mode == "max" else -1
        score, best = results.get(monitor or ""), self.best.get("scores", {}).get(monitor)
        if best is None or (score is not None and sign * float(score) >= sign * best):
            self.best = self.latest
            self.best_preview = next((samples.preview for samples in samples_of(pl_module).values()), "")

    def forget(self, trainer: Trainer) -> None:
        self.start, self.best, self.latest, self.best_preview = {}, {}, {}, ""

    def state_dict(self) -> dict[str, Any]:
        return {"start": self.start, "best": self.best, "latest": self.latest}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.start, self.best, self.latest = state_dict["start"], state_dict["best"], state_dict["latest"]


class FinalScore(Callback):
    """Validates once more as training ends, when `StochasticWeightAveraging` has put its average in place."""

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        validate_now(trainer)
