"""Errors whose message is all that a user needs; the command line prints them without a traceback."""


class LightningModelsError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(LightningModelsError, ValueError):
    """A file or a setting cannot be used. The message names it and gives the cure."""


class TrainingDivergedError(LightningModelsError, RuntimeError):
    """Training stopped because its numbers are no longer finite."""


class RankLostError(LightningModelsError, RuntimeError):
    """Another rank has failed, has stopped answering, or cannot be reached."""


class RunInterrupted(SystemExit):
    """A signal stopped training, after `last.ckpt` was saved. The exit status is 128 plus the signal's number."""


def is_out_of_memory(error: BaseException) -> bool:
    """Torch has a class for this on a GPU, but only words on a CPU or an NPU."""
    return isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error)
