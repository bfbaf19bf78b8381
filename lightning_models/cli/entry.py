"""Dispatching commands, and turning errors into plain messages. Torch is imported only once a command needs it."""

import argparse
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from lightning_models.cli.commands import TRAINER_COMMANDS, build_parser
from lightning_models.cli.process import exiting_at_signals, stand_in_for_closed_streams
from lightning_models.core.allocator import keep_freed_memory
from lightning_models.core.settings import without_credentials
from lightning_models.errors import LightningModelsError, is_out_of_memory

_NOT_TEXT = r"""key "([\w.]+)":.*Expected a <class 'str'>.*(?:Given|Got) value: (True|False|[-+.\d][-+.\de]*)\s*$"""
_MEMORY_CURE = "Close other programs, or use a machine with more memory."
_WITH_A_MODEL = "Split long inputs, or use a device with more memory: --trainer.accelerator cpu takes the host's."
_MEMORY_CURES = {
    "fit": "Make the batch smaller, and raise --trainer.accumulate_grad_batches to keep the total.",
    **dict.fromkeys(("validate", "test", "predict"), _WITH_A_MODEL),
}


def main(args: Sequence[str] | None = None) -> None:
    """Run one command. `args` is what follows `lightning-models`; an error ends in `SystemExit`."""
    args = list(sys.argv[1:] if args is None else args)
    parser = build_parser()
    if args and args[0] in TRAINER_COMMANDS and args[1:] not in (["-h"], ["--help"]):
        options: dict[str, Any] = {"command": args[0], "module": "lightning_cli", "args": args}
    elif args[:1] in (["import"], ["mels"]):
        known, settings = parser.parse_known_args(args)
        options = vars(known) | {"settings": settings}
    else:
        options = vars(parser.parse_args(args))
    command = options.pop("command")
    stand_in_for_closed_streams()
    try:
        _run(options.pop("module"), options)
    except BrokenPipeError:  # The reader of our output has had enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except KeyboardInterrupt:
        print("Interrupted. Files written earlier are whole.", file=sys.stderr)
        raise SystemExit(130) from None
    except (LightningModelsError, argparse.ArgumentError, OSError, MemoryError, RuntimeError) as error:
        if os.environ.get("LIGHTNING_MODELS_DEBUG") or (message := _plain_message(error, command)) is None:
            raise
        print(f"Error: {without_credentials(message)}", file=sys.stderr)
        raise SystemExit(1) from None


def _run(module: str, options: dict[str, Any]) -> None:
    # Without CANN, torch-npu's automatic loading would break `import torch`. We import it when an NPU is wanted.
    if importlib.util.find_spec("torch_npu") is not None:
        os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    run = importlib.import_module(f"lightning_models.cli.{module}").run
    if module == "recipes":  # It needs no torch.
        run(**options)
        return
    from lightning_models.cli.quiet import without_chatter

    keep_freed_memory()
    # Under a Trainer, callbacks see to the signals.
    with without_chatter(), nullcontext() if module == "lightning_cli" else exiting_at_signals():
        run(**options)


def _plain_message(error: Exception, command: str) -> str | None:
    """What to tell the user, or None for an error in code, which deserves its traceback."""
    if isinstance(error, argparse.ArgumentError) and "subclass" in str(error):
        from lightning_models.core.framework import mixing_advice

        return f"{error}\n{mixing_advice() or ''}".strip()
    if isinstance(error, argparse.ArgumentError) and (wanted := re.search(_NOT_TEXT, str(error), re.DOTALL)):
        return f"{wanted[1]} takes text, and YAML read its value as {wanted[2]}. Put the value in quotes."
    if isinstance(error, LightningModelsError | argparse.ArgumentError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror}. Files written earlier are whole. Mend this, and run the command again."
    if is_out_of_memory(error):
        return f"Out of memory. Files written earlier are whole. {_MEMORY_CURES.get(command, _MEMORY_CURE)}"
    return None
