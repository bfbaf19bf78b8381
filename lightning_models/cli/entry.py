"""Dispatching commands, and turning errors into plain messages. Torch is imported only once a command needs it."""

import argparse
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.metadata import version

from lightning_models.cli.commands import SUMMARIES, TRAINER_COMMANDS, command_parser
from lightning_models.cli.process import exiting_at_signals, stand_in_for_closed_streams
from lightning_models.core import catalog
from lightning_models.core.allocator import keep_freed_memory
from lightning_models.core.settings import without_credentials
from lightning_models.errors import LightningModelsError, is_out_of_memory

_EXAMPLE = "Try: lightning-models fit --config transformer/demo. Add --help to a command for its options."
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
    parser = argparse.ArgumentParser("lightning-models", description="Train and use classic networks.", epilog=_EXAMPLE)
    parser.add_argument("--version", action="version", version=version("lightning-models"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in SUMMARIES.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(args[:1]).command
    stand_in_for_closed_streams()
    try:
        _run(command, args[1:])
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


def _run(command: str, args: list[str]) -> None:
    parser = command_parser(command)
    if command in TRAINER_COMMANDS:
        options, rest = parser.parse_args(args) if args in (["-h"], ["--help"]) else argparse.Namespace(), args
    elif command in ("import", "mels"):
        options, rest = parser.parse_known_args(args)
    else:
        options, rest = parser.parse_args(args), []
    if command == "configs":
        _show_recipes(options.name)
        return
    # Without CANN, torch-npu's automatic loading would break `import torch`. We import it when an NPU is wanted.
    if importlib.util.find_spec("torch_npu") is not None:
        os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    from lightning_models.cli import CLI, comparing, doctor, exporting, importing, info, mels, scoring
    from lightning_models.cli.quiet import without_chatter

    keep_freed_memory()
    # Under a Trainer, callbacks see to the signals.
    with without_chatter(), nullcontext() if command in TRAINER_COMMANDS else exiting_at_signals():
        if command == "import":
            importing.run(options, rest)
        elif command == "export":
            exporting.run(options)
        elif command == "mels":
            mels.run(options, rest)
        elif command == "score":
            scoring.run(options)
        elif command == "info":
            info.run(options.checkpoint)
        elif command == "compare":
            comparing.run(options.runs)
        elif command == "doctor":
            doctor.run(options.accelerator)
        else:
            CLI(args=[command, *args], parser_kwargs={"exit_on_error": False, "prog": "lightning-models"})


def _show_recipes(name: str | None) -> None:
    if name is not None:
        print(catalog.recipe_path(name).read_text(encoding="utf-8"), end="")
        return
    names = catalog.recipe_names()
    for recipe in names:
        title = catalog.recipe_path(recipe).read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{recipe:<{max(map(len, names))}}  {title}")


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
