"""A run's validation scores: the first, the best and the latest."""

from collections.abc import Mapping
from typing import Any

from lightning_models.evaluation import samples_of
from lightning_models.framework import Callback, LightningModule, Trainer
from lightning_models.loops import validate_now

_STATE_KEY = "RunReport"  # Its name in every stored checkpoint.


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
        results, monitor = self._results(trainer, pl_module), getattr(pl_module, "monitor", None) or ""
        if monitor in trainer.callback_metrics:  # It may be a training score.
            results[monitor] = float(trainer.callback_metrics[monitor])
        self.latest = {"step": trainer.global_step, "scores": results}
        self.start = self.start if trainer.global_step else self.latest
        sign = 1 if getattr(pl_module, "monitor_mode", "min") == "max" else -1
        score, best = results.get(monitor), self.best.get("scores", {}).get(monitor)
        if best is None or (score is not None and sign * float(score) >= sign * best):
            self.best = self.latest
            self.best_preview = next((samples.preview for samples in samples_of(pl_module).values()), "")

    def state_dict(self) -> dict[str, Any]:
        return {"start": self.start, "best": self.best, "latest": self.latest}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.start, self.best, self.latest = state_dict.get("start", {}), state_dict["best"], state_dict["latest"]


class StartingScore(Callback):
    """Validates a module that `is_fine_tuned` before its first step, so that its starting weights can stay the best."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0 and getattr(pl_module, "is_fine_tuned", False):
            validate_now(trainer)


class FinalScore(Callback):
    """Validates once more as training ends, when `StochasticWeightAveraging` has put its average in place."""

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        validate_now(trainer)
