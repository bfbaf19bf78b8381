"""The `export` command."""

from argparse import Namespace

from lightning_models import catalog
from lightning_models.reporting import say
from lightning_models.storage.checkpoint import RECORD, read_checkpoint


def run(options: Namespace) -> None:
    kind = catalog.model_class(read_checkpoint(options.ckpt_path)[RECORD]["model"])
    kind.load_from_checkpoint(options.ckpt_path).export(options.output, options.format)
    say(f"Wrote {options.output}.")
