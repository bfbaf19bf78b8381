"""The output of `predict`. It replaces nothing unasked, and keeps a stopped command's results for its next run."""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_models.core.reporting import say
from lightning_models.core.settings import local_path
from lightning_models.errors import InputError
from lightning_models.files.cache import digest
from lightning_models.files.journal import Journal
from lightning_models.files.remote import AnyPath

_LOCK_WAIT_SECONDS = 10  # The loader workers of a killed command hold its lock for up to five more.


class Output:
    """The journal of a file is `<file>.partial`, and that of a folder is hidden inside it."""

    def __init__(self, path: AnyPath, overwrite: bool, job: object, reads: Iterable[Path]) -> None:
        """`job` is all that decides the results, besides the files that are read. With None, nothing is resumed."""
        self.path = None if path == "-" else local_path(path).absolute()
        self.journal: Journal | None = None
        self._overwrite, self._job, self._reads = overwrite, job, list(reads)
        self._held = ExitStack()

    @property
    def is_stream(self) -> bool:
        """Whether it is standard output, a pipe or a device."""
        return self.path is None or (self.path.exists() and not (self.path.is_file() or self.path.is_dir()))

    def check(self, targets: Iterable[Path], *, may_exist: bool = False) -> None:
        """Refuse to replace a file that is read or, unless that was asked for, any that holds something."""
        read = {(status.st_dev, status.st_ino) for status in map(Path.stat, filter(Path.is_file, self._reads))}
        for target in filter(Path.is_file, targets):
            if ((status := target.stat()).st_dev, status.st_ino) in read:
                raise InputError(f"--output would replace {target}, which this command reads. Give another path.")
            if status.st_size and not (self._overwrite or may_exist):
                raise InputError(f"{target} exists already. Give another --output, or add --overwrite to replace it.")

    def claim(self, reads: Iterable[Path] | None, files: Iterable[Path] | None) -> int:
        """Check the output and open its journal. It gives the number of batches that an earlier run has made.

        `reads` are the input's files, or None for a stream. `files` are those of an output that is a folder.
        """
        if self.path is None or self.is_stream:
            folder = self._held.enter_context(tempfile.TemporaryDirectory())
            self.journal = Journal(Path(folder, "results"), None)
            self.journal.start()
            return 0
        if files is None and self.path.is_dir():
            raise InputError(f"--output {self.path} is a folder. Give a file.")
        self._reads += reads or ()
        stamps = [(str(path), (x := path.stat()).st_size, x.st_mtime_ns) for path in self._reads if path.is_file()]
        stem = self.path.resolve() if files is None else self.path / ".predict"
        self._lock(stem.with_name(f".{stem.name.lstrip('.')}.lock"))
        job = None if self._job is None or reads is None else digest(self._job, stamps)
        journal = Journal(stem.with_name(f"{stem.name}.partial"), job)
        self.check([self.path] if files is None else files, may_exist=journal.is_resumed and files is not None)
        self.check([journal.path], may_exist=journal.is_resumed)
        self.journal = journal
        journal.start()
        if journal.items:
            say(f"Going on after the {journal.items:,} results that this command has made before.")
        return journal.batches

    def _lock(self, path: Path) -> None:
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
            self._held.callback(_remove, path.parent.rmdir)
        try:
            self._held.enter_context(FileLock(path, timeout=_LOCK_WAIT_SECONDS, thread_local=False))
        except Timeout:
            raise InputError(f"Another command is writing {self.path}. Stop it, or give another --output.") from None
        self._held.callback(_remove, path.unlink)

    def close(self, *, is_whole: bool) -> None:
        with self._held:
            journal, self.journal = self.journal, None
            if journal is not None and (is_whole or self.is_stream or not journal.items):
                journal.remove()
            elif journal is not None:
                place = self.path if self.path in journal.path.parents else journal.path
                advice = " Run the same command to go on." * (journal.job is not None)
                say(f"The {journal.items:,} results so far are kept in {place}.{advice}")


def _remove(remove: Callable[[], None]) -> None:
    with suppress(OSError):  # The folder holds results, or Windows keeps the lock's file while it is open.
        remove()
