"""What a run says as it starts, validates and ends."""

import itertools
import json
import textwrap
from collections.abc import Mapping
from typing import Any

from lightning_models.callbacks.logs.samples import write_outputs
from lightning_models.callbacks.scores import Scores
from lightning_models.callbacks.stopping import Stopping
from lightning_models.core.framework import LightningModule, Trainer
from lightning_models.core.loops import accumulation, is_dry_run
from lightning_models.core.reporting import say, warn
from lightning_models.core.settings import storable
from lightning_models.files.atomic import atomic_write, write_text
from lightning_models.files.remote import Location, full_name, is_stored
from lightning_models.files.tables.writing import table_text

_ROWS_AT_ONCE = 10_000


def as_table(results: Mapping[str, object]) -> str:
    width = max(map(len, results), default=0)
    return "\n".join(
        f"{name:<{width}}  {f'{value:.4f}' if isinstance(value, float) else value}" for name, value in results.items()
    )


class ScoreReport(Scores):
    """Prints the results of `validate` or `test`. Given a folder, it writes `<stage>.json` and the samples there."""

    def __init__(self, folder: Location | None, save_predictions: bool) -> None:
        super().__init__()
        self.folder, self.save_predictions = folder, save_predictions

    def report(self, trainer: Trainer, module: LightningModule, results: dict[str, Any]) -> None:
        print(as_table(results), flush=True)
        if self.folder is not None:
            write_outputs(trainer, module, self.folder, self.save_predictions)
            name = "test.json" if trainer.testing else "validate.json"
            write_text(self.folder / name, json.dumps(results, indent=2) + "\n")


class RunReport(Scores):
    """Prints the run's start, each validation and a closing summary. It writes the samples and `summary.json`."""

    def __init__(
        self, folder: Location, save_predictions: bool, stopping: Stopping, original_batch: int | None
    ) -> None:
        super().__init__()
        self.folder, self.save_predictions = folder, save_predictions
        self._stopping, self._original_batch, self._has_trained = stopping, original_batch, False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_trained = False

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._has_trained = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if trainer.is_global_zero and not is_dry_run(trainer):
            self._write_left_out(getattr(trainer, "datamodule", None))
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

    def _write_left_out(self, datamodule: Any) -> None:
        rows, path = (
            datamodule.left_out() if hasattr(datamodule, "left_out") else iter(()),
            self.folder / "left_out.tsv",
        )
        if len(some := list(itertools.islice(rows, _ROWS_AT_ONCE))) < 2 and not (some and is_stored(path)):
            return
        with atomic_write(path) as stream:
            while some:
                stream.write(table_text(some, path.suffix).encode(errors="surrogateescape"))
                some = list(itertools.islice(rows, _ROWS_AT_ONCE))
        say(f"What is left out of training is listed in {path}, with the reasons.")

    def report(self, trainer: Trainer, module: LightningModule, results: dict[str, Any]) -> None:
        write_outputs(trainer, module, self.folder, self.save_predictions)
        if trainer.state.fn != "fit":
            return
        when = f"Step {trainer.global_step}" if trainer.global_step else "Before training"
        when += f", on {sum(trainer.num_sanity_val_batches):,} batches" if trainer.sanity_checking else ""
        say(f"{when}: " + ", ".join(f"{name} {x:.4g}" for name, x in results.items() if isinstance(x, float)))

    def _against_start(self, module: LightningModule) -> list[str]:
        """What a fine-tune has gained or lost."""
        monitor = self._stopping.monitor
        start, best, last = (one.get("scores", {}).get(monitor) for one in (self.start, self.best, self.latest))
        if start is None or best is None or last is None or not self.latest["step"]:
            return []
        if self.best["step"]:
            return [f"Training took {monitor} from {start:.4g} to {best:.4g}."]
        recipe = f"the recipe {module.name}/finetune, " if hasattr(module, "predict_command") else ""
        return [
            f"Training made the model worse: {monitor} went from {start:.4g} to {last:.4g}, and was never better. "
            f"best.ckpt holds the starting weights. Try {recipe}a lower learning rate, or more data."
        ]

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero or is_dry_run(trainer):
            return
        best = self.folder / "checkpoints" / "best.ckpt"
        files = {"run_folder": self.folder, "best_checkpoint": best, "last_checkpoint": best.with_name("last.ckpt")}
        reason, next_step = self._stopping.ending(trainer)
        summary = {
            "step": trainer.global_step,
            "stopped_because": reason,
            "best_step": self.best.get("step"),
            "best_scores": self.best.get("scores", {}),
            "last_scores": self.latest.get("scores", {}),
            **({"start_scores": self.start["scores"]} if self.start else {}),
            "files": storable({name: str(path) for name, path in files.items() if path.exists()}),
        }
        lines = [f"{'Ended' if self._has_trained else 'Nothing to train'} at step {trainer.global_step}: {reason}."]
        if self.best:
            lines += ["", textwrap.indent(self.best_preview, "  ")] if self.best_preview else []
            lines += ["", f"Best model, step {self.best['step']}:"]
            lines.append(textwrap.indent(as_table(self.best["scores"]), "  "))
        lines += self._against_start(pl_module)
        lines.append(f"To train on, {next_step}.")
        lines.append(f"Checkpoints, metrics.csv, TensorBoard events and samples are in {self.folder}")
        if best.exists() and (predict_command := getattr(pl_module, "predict_command", None)):
            summary["command"] = predict_command(full_name(best))
            lines.append(f"To use the model:\n  {summary['command']}")
        write_text(self.folder / "summary.json", json.dumps(summary, indent=2) + "\n")
        say("\n".join(lines))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if not is_stored(self.folder / "checkpoints" / "best.ckpt"):  # The run goes on in a new folder.
            self.best = {}
