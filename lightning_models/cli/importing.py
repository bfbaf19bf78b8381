"""The `import` command."""

import json
import shlex
from pathlib import Path
from typing import Any

from lightning_models.checkpoints.format import write_checkpoint
from lightning_models.checkpoints.loading import import_original
from lightning_models.core import catalog
from lightning_models.core.reporting import say
from lightning_models.errors import InputError
from lightning_models.files.remote import is_stored, locate


def run(model: str, original: Path, output: str, settings: list[str]) -> None:
    if is_stored(locate(output)):
        raise InputError(f"{output} exists already. Give another name, or move it away.")
    imported, checkpoint = import_original(catalog.model_class(model), original, **_parsed(settings))
    write_checkpoint(checkpoint, output)
    has_state = any(optimizer["state"] for optimizer in checkpoint["optimizer_states"])
    state = "with its optimiser's state" if has_state else "without optimiser state: the file has none that we can use"
    say(f"Wrote {output} at step {checkpoint['global_step']}, {state}. To use it:")
    say(f"  {imported.predict_command(output)}")


def _parsed(args: list[str]) -> dict[str, Any]:
    words = [word for arg in args for word in (arg.split("=", 1) if arg.startswith("--") else [arg])]
    names, values = words[::2], words[1::2]
    if len(names) != len(values) or not all(name.startswith("--") for name in names):
        raise InputError(f"Cannot read {shlex.join(args)}. After the two files, give settings as --NAME VALUE.")
    return {name[2:].removeprefix("model."): _value(value) for name, value in zip(names, values, strict=True)}


def _value(text: str) -> Any:
    """JSON, or else the text itself. YAML would read the language code `no` as false."""
    try:
        return json.loads(text)
    except ValueError:
        return text
