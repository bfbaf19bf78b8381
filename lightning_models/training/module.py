"""The base of every model's LightningModule. What it does works with any Trainer."""

import math
import os
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, ClassVar, Literal, Self, TypeVar

import torch
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models import loops as loop
from lightning_models.distributed import copy_from_first_rank_, from_all_ranks
from lightning_models.errors import InputError, LightningModelsError, TrainingDivergedError
from lightning_models.loops import Position
from lightning_models.optim.optimizers import OptimizerSettings, build_optimizer
from lightning_models.optim.schedules import Plateau, ScheduleSettings, learning_rate
from lightning_models.randomness import derive_seed, seed_generators, seeded_cpu
from lightning_models.reporting import say, warn
from lightning_models.settings import check_names, plain, suggest
from lightning_models.storage.checkpoint import RECORD
from lightning_models.training.accumulation import AccumulationByEpoch, CountWeighting
from lightning_models.training.evaluation import Evaluation, merge_in_order
from lightning_models.training.forking import rest_threads_at_forks
from lightning_models.training.persistent import FINE_TUNE_HINT, Assets, PersistentModule
from lightning_models.training.weights import all_finite, check_fit, sized_for

_Architecture = TypeVar("_Architecture", bound=Any)
TRAINING_WEIGHTS = "training_state_dict"
"""Where a checkpoint keeps the weights being trained, when `state_dict` holds their average."""
AVERAGED_WEIGHTS = "averaged_state_dict"
"""Where that average is while a run is being resumed."""


class BaseModule(PersistentModule[_Architecture]):
    """Seeds each batch, follows the schedule, resumes exactly, and scores each evaluated item once.

    A model adds `training_step`, `evaluate_batch`, `score` and `predict_step`.
    """

    needs_input: ClassVar[bool] = True
    """Whether `predict` has nothing to do without `--input`."""
    tables: ClassVar[tuple[str, ...]] = ()
    """Parts of the names of embeddings and output layers, which Muon leaves to AdamW."""
    has_fixed_shapes: ClassVar[bool] = True
    """Whether all training batches have one shape, for which the compiler may specialise."""
    loss_unit: ClassVar[float] = 1.0
    """What the training loss is divided by when it is logged."""
    nominal_count: ClassVar[float] = 4096
    """Stands in for an update's count until that is known. A usual batch's keeps fp16 gradients in their range."""

    def __init__(
        self,
        architecture: _Architecture,
        *,
        optimizer: OptimizerSettings,
        schedule: ScheduleSettings,
        scores: Mapping[str, Literal["min", "max"]],
        monitor: str,
        init_from: str | os.PathLike[str] | None,
        keep_assets: bool,
        freeze: Sequence[str],
    ) -> None:
        """`scores` are those that `score` gives, each with the way that is better.

        `loss`, or else the first of them, tells that training has diverged or reached a plateau.
        """
        super().__init__(architecture, init_from=init_from, keep_assets=keep_assets, freeze=freeze)
        if monitor not in (names := [f"val/{name}" for name in scores]):
            raise InputError(f"monitor must be a validation score, not {monitor!r}. {suggest(monitor, names)}")
        self.loss_name = "loss" if "loss" in scores else next(iter(scores))
        self.hparams.update(optimizer=plain(optimizer), schedule=plain(schedule))
        self.optimizer_settings, self.schedule_settings = optimizer, schedule
        self.monitor, self.monitor_mode = monitor, scores[monitor.removeprefix("val/")]
        self.position = Position()
        self.evaluations: dict[str, Evaluation] = {}
        """The latest validation or test, by the prefix of its scores."""
        self.accumulation = AccumulationByEpoch()
        self._plateau = Plateau()
        self._resuming = False
        self._weighting = CountWeighting()
        self._records: defaultdict[int, dict[int, Any]] = defaultdict(dict)
        rest_threads_at_forks()

    @classmethod
    def with_weights(
        cls, settings: Mapping[str, Any], assets: Assets, weights: Mapping[str, Tensor], origin: object
    ) -> Self:
        """For `_import_original`: a model that has exactly these `weights`, which came from the file `origin`."""
        check_names(cls, settings)
        with seeded_cpu(0), sized_for(weights, origin):
            model = cls(**settings)
            if model.assets != assets:
                model._adopt(assets, fresh=False)
        check_fit(model, weights, origin)
        if not all_finite(weights):
            raise InputError(f"{origin} has weights that are NaN or infinite. Use an earlier checkpoint.")
        model.load_state_dict(weights)
        return model

    @classmethod
    def from_original(cls, path: str | os.PathLike[str], **settings: Any) -> Self:
        """Read the original's files, running no code from them. `settings` give what the files leave open."""
        return cls.import_original(path, **settings)[0]

    @classmethod
    def import_original(cls, path: str | os.PathLike[str], **settings: Any) -> tuple[Self, dict[str, Any]]:
        """Like `from_original`; also gives a checkpoint from which `fit` continues the original's run."""
        try:
            return cls._import_original(path, **settings)
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, LightningModelsError):
                raise
            raise InputError(  # A pickle can hold any value in any place.
                f"{path} cannot be read as the original's {cls.__name__} ({type(error).__name__}: {str(error)[:200]}). "
                "Check the file and the settings."
            ) from error

    @classmethod
    def _import_original(cls, path: str | os.PathLike[str], **settings: Any) -> tuple[Self, dict[str, Any]]:
        raise InputError(f"{cls.__name__} has no original to import from.")

    @classmethod
    def predict_command(cls, checkpoint: object) -> str:
        source = " --input IN" if cls.needs_input else ""
        return f"lightning-models predict --ckpt_path {shlex.quote(str(checkpoint))}{source} --output OUT"

    def evaluate_batch(self, batch: Any) -> Mapping[int, Any]:
        """A picklable record for each item in the batch, under the item's number in its set."""
        raise NotImplementedError

    def score(self, records: list[Any]) -> Evaluation:
        """Score a whole set from its items' records, which come once each and in order."""
        raise NotImplementedError

    def batch_counts(self, batch: Any) -> dict[str, int]:
        """How much a training batch holds, by unit: `items`, and perhaps others."""
        raise NotImplementedError

    def compiled_parts(self) -> list[nn.Module]:
        """The modules that the run option `compile` compiles. Like ones share their compiled code."""
        return list(self.children())

    def log_loss(self, loss: Tensor) -> None:
        # For a stock progress bar, Lightning waits for the device at every step. Ours fetches the loss now and then.
        bar = self.trainer.progress_bar_callback
        self.log("train/loss", loss, prog_bar=bar is not None and not hasattr(bar, "fetch_loss"), batch_size=1)

    def weigh_by_count(self, summed_loss: Tensor, count: Tensor | int) -> Tensor:
        """Return this from `training_step` to train on the mean over the whole update, and to log it."""
        return self._weighting.add(self.trainer, summed_loss, count, self.nominal_count)

    def current_learning_rate(self) -> float:
        """The rate of the next update."""
        return learning_rate(
            self.schedule_settings,
            self.optimizer_settings.lr,
            step=self.position.step,
            epoch=self.position.epoch,
            total_steps=self.accumulation.total_steps(self.trainer),
            plateau=self._plateau,
        )

    def setup(self, stage: str) -> None:
        self.seed = from_all_ranks(self.seed)[0]
        device = self.trainer.strategy.root_device
        if "bf16" in self.trainer.precision and not kernels.has_bfloat16(device):
            warn(
                f"This {device.type} only emulates bfloat16, which is slower than float32. Use --trainer.precision 32."
            )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer_for("", self.optimizer_settings)

    def optimizer_for(self, prefix: str, settings: OptimizerSettings) -> torch.optim.Optimizer:
        """An optimiser of the parameters whose names start with `prefix`."""
        self.require_network()
        # A fused optimiser unscales fp16 gradients itself, after clipping would need them.
        scaled = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        fused = kernels.has_fused_optimizers(self.device) and not scaled
        return build_optimizer(self, settings, prefix=prefix, tables=self.tables, fused=fused)

    def on_fit_start(self) -> None:
        # Nodes with disks of their own could otherwise start from different states, and hang or train wrongly.
        starts = from_all_ranks((self.position.step if self._resuming else None, self.seed))
        if len(set(starts)) > 1:
            found = ", ".join("none" if step is None else f"step {step}" for step, _ in starts)
            raise InputError(
                f"The ranks found different checkpoints to resume from ({found}). The run folder must be shared by all "
                "nodes, or rank 0's checkpoints/last.ckpt be copied into each node's run folder."
            )
        datamodule: Any = getattr(self.trainer, "datamodule", None)
        if hasattr(datamodule, "training_batches"):
            datamodule.train_dataloader()  # Encode now: a moment later, Lightning makes the process deaf to SIGTERM.
        self.accumulation.apply(self.trainer, self.position.epoch if self._resuming else self.trainer.current_epoch)
        if self._resuming and not self.position.ranks:  # An imported run: it resumes, but this is its first start.
            loop.run_sanity_check(self.trainer)

    def on_train_epoch_start(self) -> None:
        self.accumulation.apply(self.trainer, self.trainer.current_epoch)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self.accumulation.withdraw(self.trainer)

    def on_train_start(self) -> None:
        trainer = self.trainer
        self.hold_frozen_statistics()
        if self._resuming:
            loop.move_to(trainer, self.position)
            if self.position.ranks not in (0, trainer.world_size):
                say(
                    f"This run had {self.position.ranks} ranks and now has {trainer.world_size}. It goes on at the "
                    "same point of its epoch, with another total batch and other random numbers."
                )
        else:
            self.position = Position(trainer.global_step, trainer.current_epoch)
            self._plateau = self._plateau if trainer.global_step else Plateau()
        self._resuming = False

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        trainer = self.trainer
        seed_generators(derive_seed(self.seed, trainer.global_rank, trainer.current_epoch, batch_idx), self.device)
        if loop.starts_update(trainer, batch_idx):
            loop.align_logged_step(trainer)
            self._weighting.reset()
        if loop.ends_update(trainer, batch_idx):
            self._apply_schedule()
            self.position = Position.after_update(trainer, batch_idx)

    def _apply_schedule(self) -> None:
        rate, peak = self.current_learning_rate(), self.optimizer_settings.lr
        for optimizer in self.trainer.optimizers:
            for group in optimizer.param_groups:
                if "peak_lr" in group:  # A subclass's own optimiser keeps its own rates.
                    group["lr"] = rate if group["peak_lr"] == peak or not peak else rate * group["peak_lr"] / peak

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if (loss := self._weighting.finish(self.trainer, optimizer)) is not None:
            self.log_loss(loss / self.loss_unit)
        # Lightning would copy a float to the device, and wait for that.
        self.log("train/lr", torch.full((), optimizer.param_groups[0]["lr"], device=self.device), batch_size=1)

    def on_validation_epoch_start(self) -> None:
        # Each rank has batch-norm statistics of its own, and the checkpoint will hold the first rank's.
        if self._is_fitting:
            copy_from_first_rank_([buffer for buffer in self.buffers() if buffer.is_floating_point()])
        self._records.clear()

    def on_test_epoch_start(self) -> None:
        self._records.clear()

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.require_network()
        self._records[dataloader_idx].update(self.evaluate_batch(batch))

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        self._score_sets("val", self.trainer.val_dataloaders)
        if not self._is_fitting or self.trainer.sanity_checking:
            return
        loss = self.evaluations["val"].scores[self.loss_name]
        if not math.isfinite(loss):
            raise TrainingDivergedError(
                f"The validation {self.loss_name} is {loss} at step {self.global_step}. Lower --model.optimizer.lr."
            )
        if self.schedule_settings.name == "plateau":
            self._plateau.observe(loss, self.schedule_settings)

    def on_test_epoch_end(self) -> None:
        self._score_sets("test", self.trainer.test_dataloaders)

    def _score_sets(self, stage: str, loaders: Any) -> None:
        """Log the first set's scores as `<stage>/<score>`, and the others' as `<stage>/<set>/<score>`."""
        names = list(loaders) if isinstance(loaders, Mapping) else None
        shares = from_all_ranks(dict(self._records))
        self._records.clear()
        self.evaluations = {}
        for index in sorted({index for share in shares for index in share}):
            prefix = f"{stage}/{names[index] if names else index}" if index else stage
            evaluation = self.evaluations[prefix] = self.score(merge_in_order([s.get(index, {}) for s in shares]))
            # Every rank holds the same value, and the maximum of equal numbers is exact where their mean is not.
            scores = {f"{prefix}/{name}": value for name, value in evaluation.scores.items()}
            self.log_dict(scores, sync_dist=True, reduce_fx="max")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[RECORD].update(position=asdict(self.position), plateau=asdict(self._plateau))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if not self._is_fitting:
            return
        if "optimizer_states" not in checkpoint:
            raise InputError(f"{self.trainer.ckpt_path} holds weights only, so it cannot be resumed. {FINE_TUNE_HINT}")
        before, now = checkpoint["hyper_parameters"]["optimizer"], plain(self.optimizer_settings)
        for name in ("name", "amsgrad"):  # These decide what the optimiser's state is.
            if (before[name] or None) != (now[name] or None):
                raise InputError(
                    f"The run in {self.trainer.ckpt_path} has model.optimizer.{name} {before[name]}, "
                    f"which cannot become {now[name]}. Leave that as it was. {FINE_TUNE_HINT}"
                )
        self.position = Position(**checkpoint[RECORD]["position"])
        self._plateau = Plateau(**checkpoint[RECORD]["plateau"])
        self._resuming = True
        loop.rebuild_loop_state(checkpoint, self.trainer, self.position)
        if TRAINING_WEIGHTS in checkpoint:
            checkpoint[AVERAGED_WEIGHTS] = checkpoint["state_dict"]
            checkpoint["state_dict"] = checkpoint[TRAINING_WEIGHTS]

    def continuation_checkpoint(self, position: Position, *optimizers: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
        """A checkpoint that resumes at `position`, with each optimiser's states by parameter name."""
        checkpoint = self.to_checkpoint()
        checkpoint[RECORD]["position"] = asdict(position)
        saved = []
        for states in optimizers:
            group = {"params": list(range(len(states))), "param_names": list(states)}
            saved.append({"state": dict(enumerate(states.values())), "param_groups": [group]})
        progress = {"global_step": position.step, "epoch": position.epoch}
        return checkpoint | progress | {"optimizer_states": saved, "lr_schedulers": []}
