"""Finding a command's run folder, and the checkpoint that it starts from."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_models.callbacks.folder import saved_checkpoints
from lightning_models.checkpoints.format import RECORD, read_checkpoint, read_tensors
from lightning_models.checkpoints.pretrained import locate_checkpoint
from lightning_models.core import catalog
from lightning_models.errors import InputError
from lightning_models.files.remote import Location, full_name, is_url, locate


def same_path(one: object, other: object) -> bool:
    return one is not None and other is not None and full_name(str(one)) == full_name(str(other))


def default_run_dir(configs: list[str], ckpt_path: str | None, model: str | None) -> Location:
    if ckpt_path is not None and locate(ckpt_path).parent.name == "checkpoints":
        return locate(ckpt_path).absolute().parent.parent
    if configs and locate(configs[0]).name == "config.yaml" and saved_checkpoints(locate(configs[0]).parent):
        return locate(configs[0]).absolute().parent
    if configs and configs[0] in catalog.recipe_names():
        return Path("runs", configs[0]).absolute()
    return Path("runs", Path(configs[0] if configs else ckpt_path or model or "run").stem).absolute()


def find_checkpoint(
    command: str, args: list[str], given: str | None, run_dir: Location | None, is_foreign: bool
) -> tuple[Location | None, dict[str, Any]]:
    """The checkpoint to start from. A folder that holds a run is continued, and never started over.

    A module that `is_foreign` may bring a checkpoint that plain Lightning wrote.
    """
    if given in ("last", "best") and run_dir is not None:
        given = None if (command, given) == ("fit", "last") else str(run_dir / "checkpoints" / f"{given}.ckpt")
    saved = saved_checkpoints(run_dir) if command == "fit" and run_dir is not None else []
    if not saved:
        return (
            (None, {})
            if given is None
            else (locate_checkpoint(given), (read_tensors if is_foreign else read_checkpoint)(given))
        )
    path = saved[0] if saved[0].name == "last.ckpt" else _newest_whole(saved) or saved[0]
    try:
        checkpoint = read_checkpoint(path)
    except InputError as error:
        if (whole := _newest_whole(saved)) is None:
            raise
        if is_url(path):
            raise InputError(f"{error} The newest whole one is {whole}. To go on from it, delete {path}.") from None
        aside, again = shlex.join(["mv", str(path), f"{path}.damaged"]), shlex.join(["lightning-models", *args])
        raise InputError(f"{error} The newest whole one is {whole}. To go on from it:\n  {aside} && {again}") from None
    if given is None or same_path(given, path) or same_path(given, checkpoint[RECORD].get("started_from")):
        return path, checkpoint
    raise InputError(
        f"{run_dir} already holds a run, at step {checkpoint['global_step']}, which starting from {given} would "
        "overwrite. Leave out --ckpt_path to continue that run, or give a new --trainer.default_root_dir."
    )


def _newest_whole(paths: list[Location]) -> Location | None:
    """By step, since copying a folder changes its files' dates."""
    steps = {}
    for path in paths:
        with suppress(InputError):
            steps[path] = read_checkpoint(path)["global_step"]
    return max(steps, key=steps.__getitem__, default=None)
