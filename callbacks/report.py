"""What a run says as it starts, validates and ends."""

import json
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from lightning_models.callbacks.stopping import Stopping
from lightning_models.evaluation import samples_of
from lightning_models.loops import accumulation, is_dry_run
from lightning_models.reporting import say, warn
from lightning_models.storage.atomic import write_text


def as_table(results: Mapping[str, object]) -> str:
    width = max(map(len, results), default=0)
    return "\n".join(
        f"{name:<{width}}  {f'{value:.4f}' if isinstance(value, float) else value}" for name, value in results.items()
    )


class _Report(Callback):
    """Finds what an evaluation has logged: Lightning keeps that together with all that came before."""

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._earlier = dict(trainer.callback_metrics)

    on_test_start = on_validation_start

    def _results(self, trainer: Trainer, module: LightningModule) -> dict[str, float | str]:
        earlier, self._earlier = self._earlier, {}
        scores = {name: float(x) for name, x in trainer.callback_metrics.items() if x is not earlier.get(name)}
        samples = samples_of(module).items()
        return scores | {f"{prefix}/{name}": note for prefix, some in samples for name, note in some.notes.items()}


class ScoreReport(_Report):
    """Prints the results of `validate` or `test` and, given a folder, writes them to `<stage>.json`."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        results = self._results(trainer, pl_module)
        if trainer.is_global_zero:
            print(as_table(results), flush=True)
            if self.folder is not None:
                name = "test.json" if trainer.testing else "validate.json"
                write_text(self.folder / name, json.dumps(results, indent=2) + "\n")

    on_test_end = on_validation_end


class RunReport(_Report):
    """Prints the run's start, each validation and a closing summary, which also goes to `summary.json`."""

    def __init__(self, folder: Path, stopping: Stopping, original_batch: int | None) -> None:
        self.folder, self._stopping, self._original_batch = folder, stopping, original_batch
        self._latest: dict[str, Any] = {}
        self._best: dict[str, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        window, per_loader = (
            accumulation(trainer, trainer.current_epoch),
            getattr(trainer.train_dataloader, "batch_size", None),
        )
        batches, usual = trainer.world_size * window, (per_loader, "items") if per_loader else (1, "batches")
        size, unit = getattr(getattr(trainer, "datamodule", None), "batch_budget", usual)
        trained = sum(parameter.numel() for parameter in pl_module.parameters() if parameter.requires_grad)
        say(
            f"{'Resuming' if trainer.global_step else 'Starting'} at step {trainer.global_step} on "
            f"{trainer.world_size} x {pl_module.device.type}, precision {trainer.precision}, total batch "
            f"{size * batches:,} {unit}, {trained:,} trainable parameters. Run folder: {self.folder}"
        )
        if self._original_batch not in (None, size * batches):
            warn(
                f"This recipe was tuned for a total batch of {self._original_batch:,} {unit}, and this run has "
                f"{size * batches:,}: {size:,} on each of {trainer.world_size} devices, accumulated "
                f"{window} times. Change one of them to match."
            )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            return
        results = self._results(trainer, pl_module)
        scores = ", ".join(f"{name} {value:.4g}" for name, value in results.items() if isinstance(value, float))
        if trainer.sanity_checking:
            say(f"Before training, on {sum(trainer.num_sanity_val_batches):,} batches: {scores}")
            return
        preview = next((samples.preview for samples in samples_of(pl_module).values()), "")
        monitor, sign = self._stopping.monitor, 1 if self._stopping.mode == "max" else -1
        if monitor in trainer.callback_metrics:  # It may be a training score.
            results[monitor] = float(trainer.callback_metrics[monitor])
        self._latest = {"step": trainer.global_step, "scores": results, "preview": preview}
        score, best = results.get(monitor), self._best.get("scores", {}).get(monitor)
        if best is None or (score is not None and sign * float(score) >= sign * best):
            self._best = self._latest
        say(f"Step {trainer.global_step}: {scores}")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero or is_dry_run(trainer):
            return
        best = self.folder / "checkpoints" / "best.ckpt"
        files = {"run_folder": self.folder, "best_checkpoint": best, "last_checkpoint": best.with_name("last.ckpt")}
        summary = {
            "step": trainer.global_step,
            "stopped_because": self._stopping.reason or "the Trainer's limit was reached",
            "best_step": self._best.get("step"),
            "best_scores": self._best.get("scores", {}),
            "last_scores": self._latest.get("scores", {}),
            "files": {name: str(path) for name, path in files.items() if path.exists()},
        }
        lines = [f"Finished at step {trainer.global_step}: {summary['stopped_because']}."]
        if self._best:
            lines += ["", textwrap.indent(self._best["preview"], "  ")] if self._best["preview"] else []
            lines += ["", f"Best model, step {self._best['step']}:"]
            lines.append(textwrap.indent(as_table(self._best["scores"]), "  "))
        lines.append(f"Checkpoints, metrics.csv, TensorBoard events and samples are in {self.folder}")
        if best.exists() and (predict_command := getattr(pl_module, "predict_command", None)):
            summary["command"] = predict_command(best)
            lines.append(f"To use the model:\n  {summary['command']}")
        write_text(self.folder / "summary.json", json.dumps(summary, indent=2) + "\n")
        say("\n".join(lines))

    def state_dict(self) -> dict[str, Any]:
        return {"latest": self._latest, "best": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._latest = state_dict["latest"]
        self._best = state_dict["best"] if (self.folder / "checkpoints" / "best.ckpt").exists() else {}
