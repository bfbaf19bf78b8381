"""The `export` command."""

from argparse import Namespace

from lightning_models.checkpoints.format import RECORD, read_checkpoint
from lightning_models.cli.sources import check_class, find_class, model_for
from lightning_models.core.reporting import say
from lightning_models.core.shipped import ShippedModule
from lightning_models.errors import InputError


def run(options: Namespace) -> None:
    checkpoint = read_checkpoint(options.ckpt_path)
    kind = model_for(checkpoint, options.ckpt_path, find_class(options.model, "model"))
    if options.model is None:
        check_class(checkpoint[RECORD], options.ckpt_path)
    if not issubclass(kind, ShippedModule):
        raise InputError(f"`export` takes the shipped models and their subclasses, and {options.model} is neither.")
    kind.load_from_checkpoint(options.ckpt_path).export(options.output, options.format)
    say(f"Wrote {options.output}.")
