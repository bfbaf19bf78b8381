"""Taking possession of a run folder."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from lightning_models.callbacks.logs.loggers import RunCSVLogger, RunTensorBoardLogger
from lightning_models.core.framework import Callback, LightningModule, Trainer
from lightning_models.core.loops import is_dry_run, logged_step, resumed_from
from lightning_models.errors import InputError, LightningModelsError
from lightning_models.files.atomic import PARTIAL_PATTERN
from lightning_models.files.lease import Lease
from lightning_models.files.remote import Location, names_in

_LOCK_WAIT_SECONDS = 10  # The loader workers of a killed run hold the lock for up to five more.


def saved_checkpoints(folder: Location) -> list[Location]:
    """A run folder's checkpoints, the one to resume from first."""
    names = [name for name in names_in(folder / "checkpoints") if name.endswith(".ckpt") and name[0] != "."]
    paths = [folder / "checkpoints" / name for name in names]
    return sorted(paths, key=lambda path: (path.name == "last.ckpt", path.stat().st_mtime), reverse=True)


class RunFolder(Callback):
    """Keeps a second run out of the folder, and takes the logs back to where a resumed run starts."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._lock: BaseFileLock | Lease | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        problem = self._claim() if stage == "fit" and trainer.is_global_zero else None
        if problem := trainer.strategy.broadcast(problem):
            raise InputError(problem)
        for logger in trainer.loggers:
            if isinstance(logger, RunTensorBoardLogger):
                logger.may_write = True

    def _claim(self) -> str | None:
        try:
            if isinstance(self.folder, Path):
                self.folder.mkdir(parents=True, exist_ok=True)
                self._lock = FileLock(self.folder / ".lock", timeout=_LOCK_WAIT_SECONDS, thread_local=False)
                self._lock.acquire()
                for leftover in (self.folder / "checkpoints").glob(PARTIAL_PATTERN):
                    leftover.unlink()
            else:
                self._lock = Lease(self.folder)
                self._lock.acquire()
        except Timeout:
            return f"Another run is training in {self.folder}. Stop it, or give another --trainer.default_root_dir."
        except OSError as error:
            return f"Cannot write to {self.folder} ({error.strerror}). Give another --trainer.default_root_dir."
        return None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_new = resumed_from(trainer) is None and trainer.global_step == 0 and not is_dry_run(trainer)
        if saved := trainer.strategy.broadcast(list(map(str, saved_checkpoints(self.folder))) if is_new else []):
            raise InputError(
                f'{self.folder} already holds a run. Continue it with fit(..., ckpt_path="{saved[0]}"), '
                "or use a new folder."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for logger in trainer.loggers:
            if isinstance(logger, RunCSVLogger | RunTensorBoardLogger):
                logger.rewind(logged_step(trainer))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        with suppress(OSError):  # The upload will meet the same trouble, and tries again.
            if isinstance(self._lock, Lease) and not self._lock.is_held():
                raise LightningModelsError(
                    f"Another run has taken over {self.folder} while this one was out of touch, so this one stops."
                )
        for logger in trainer.loggers:  # The logs must reach at least as far as any checkpoint.
            if isinstance(logger, RunCSVLogger | RunTensorBoardLogger):
                logger.upload()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        for logger in trainer.loggers:  # Lightning closes them next, when the folder is no longer ours.
            if isinstance(logger, RunCSVLogger | RunTensorBoardLogger):
                logger.abandon()
        self._release()

    def _release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}
