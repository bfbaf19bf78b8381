"""Finding the model's and the data's class. A checkpoint never makes us import one."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from lightning_models.checkpoints.format import RECORD, check_record, stored_class
from lightning_models.core import catalog
from lightning_models.core.catalog import is_shipped
from lightning_models.core.framework import LightningDataModule, LightningModule, mixing_advice
from lightning_models.core.shipped import ShippedModule
from lightning_models.errors import InputError

BASES = {"model": LightningModule, "data": LightningDataModule}


def is_shipped_model(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, ShippedModule)


def check_class(record: dict[str, Any], origin: object) -> None:
    """A subclass may compute other things from the same weights."""
    if own := stored_class(record):
        raise InputError(
            f"{origin} was written by {own}, and a checkpoint never chooses code to run. Add --model {own} or, to use "
            f"its weights in the shipped class, --model {catalog.model_class(record['model']).__name__}."
        )


def model_for(checkpoint: dict[str, Any], path: object, named: Any) -> Any:
    """The class that the user has `named` or else, since importing one would run code, only a shipped one."""
    if RECORD not in checkpoint:
        return named
    if named is None and "model" not in checkpoint[RECORD]:
        own = stored_class(checkpoint[RECORD]) or "CLASS"
        raise InputError(f"{path} was written by {own}. Add the run's config.yaml as --config, or --model {own}.")
    named = named or catalog.model_class(checkpoint[RECORD]["model"])
    check_record(checkpoint, path, named.name if is_shipped_model(named) else None)
    return named


def find_class(name: str | None, section: str, preset: Any = None) -> Any:
    """A class by its import path, or a shipped or imported one by its name. A `preset` one beats its own ancestors."""
    if name is None:
        return preset
    base = BASES[section]
    if "." not in name and ":" not in name:
        kinds: list[Any] = [base]
        for kind in kinds:
            kinds += kind.__subclasses__()
        if own := [kind for kind in kinds if kind.__name__ == name and not is_shipped(kind)]:
            return own[-1]
        model = catalog.model_class(name.lower().removesuffix("datamodule"))
        found = model if section == "model" else catalog.datamodule_class(model.name)
    else:
        script = sys.modules["__main__"]
        module, _, last = name.rpartition(".")
        if module == Path(getattr(script, "__file__", None) or "").stem and hasattr(script, last):
            name = f"__main__.{last}"  # Importing the running script would run it again.
        if not name.startswith("lightning_models.") and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))  # As under `python -m`.
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"Cannot import {name} ({error}). Check the class path.") from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{name} is not a subclass of {base.__name__}. {mixing_advice() or 'Check the class path.'}")
    if isinstance(preset, type) and not issubclass(found, preset):
        if not issubclass(preset, found):
            raise InputError(f"This program's {section} is a {preset.__name__}, so it cannot be {name}.")
        return preset
    return found
