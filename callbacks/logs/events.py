"""TensorBoard's writer without its thread, which dies of a full disk with a traceback, and takes the run with it."""

import os
import socket
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.writer import FileWriter, SummaryWriter

from lightning_models.core.reporting import warn


class _EventFile:
    def __init__(self, folder: Path, second: int) -> None:
        self._path = folder / f"events.out.tfevents.{second:010d}.{socket.gethostname()}.{os.getpid()}.0"
        self._size, self._has_failed = 0, False

    def get_logdir(self) -> str:
        return str(self._path.parent)

    def add_event(self, event: Any) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as stream:
                if stream.tell() > self._size:  # Readers would stop at the half record that a failure has left.
                    stream.truncate(self._size)
                RecordWriter(stream).write(event.SerializeToString())
            self._size = self._path.stat().st_size
        except OSError as error:
            if not self._has_failed:
                warn(f"Cannot write to {self._path} ({error.strerror}). The run goes on, and this log may have gaps.")
            self._has_failed = True

    def flush(self) -> None:
        """Each event was written as it came."""

    close = flush


class _DirectFileWriter(FileWriter):
    def __init__(self, folder: Path, second: int) -> None:
        self.event_writer = _EventFile(folder, second)


class EventWriter(SummaryWriter):
    file_writer: Any
    all_writers: Any

    def __init__(self, folder: Path, second: int, purge_step: int | None) -> None:
        self._second = second
        super().__init__(str(folder), purge_step=purge_step)

    def _get_file_writer(self) -> Any:
        if self.file_writer is None:
            self.file_writer = writer = _DirectFileWriter(Path(self.log_dir), self._second)
            self.all_writers = {str(self.log_dir): writer}
            writer.add_event(Event(file_version="brain.Event:2"))
            if self.purge_step is not None:  # Readers drop what earlier files hold from this step on.
                writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), self.purge_step)
                self.purge_step = None
        return self.file_writer
