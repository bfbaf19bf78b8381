"""The `export` command."""

from lightning_models.checkpoints.format import RECORD, read_checkpoint
from lightning_models.cli.classes import check_class, find_class, model_for
from lightning_models.core.reporting import say
from lightning_models.core.shipped import ShippedModule
from lightning_models.errors import InputError


def run(ckpt_path: str, model: str | None, format: str, output: str) -> None:
    checkpoint = read_checkpoint(ckpt_path)
    kind = model_for(checkpoint, ckpt_path, find_class(model, "model"))
    if model is None:
        check_class(checkpoint[RECORD], ckpt_path)
    if not issubclass(kind, ShippedModule):
        raise InputError(f"`export` takes the shipped models and their subclasses, and {model} is neither.")
    kind.load_from_checkpoint(ckpt_path).export(output, format)
    say(f"Wrote {output}.")
