"""The shipped models and recipes, found by listing.

A folder `configs/<name>` stands for a model: the package `lightning_models.<name>` exports the class whose
lower-cased name is `<name>`, and `lightning_models.datamodules.<name>` holds its datamodule.
"""

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from lightning_models.checkpoints.migrations import migrate_settings
from lightning_models.core.settings import local_path, suggest
from lightning_models.errors import InputError
from lightning_models.files.yaml_loader import load_yaml

if TYPE_CHECKING:
    from lightning_models.core.shipped import ShippedModule

_RECIPES = Path(__file__).parents[1] / "configs"
_NESTED = ("init_args", "dict_kwargs")
_MAX_CONFIG_BYTES = 1 << 20


def recipe_names() -> list[str]:
    return sorted(f"{path.parent.name}/{path.stem}" for path in _RECIPES.glob("*/[!.]*.yaml"))


def model_names() -> list[str]:
    return sorted({name.split("/")[0] for name in recipe_names()})


def is_shipped(kind: Any) -> bool:
    return str(getattr(kind, "__module__", "")).startswith("lightning_models.")


def _find_class(module_name: str, lower_name: str) -> Any:
    members = vars(importlib.import_module(module_name))
    return next(value for name, value in members.items() if name.lower() == lower_name and isinstance(value, type))


def model_class(name: str) -> "type[ShippedModule[Any]]":
    if name not in model_names():
        raise InputError(f"There is no model {name!r}. {suggest(name, model_names())}")
    found: type[ShippedModule[Any]] = _find_class(f"lightning_models.{name}", name)
    return found


def datamodule_class(name: str) -> Any:
    return _find_class(f"lightning_models.datamodules.{name}", f"{name}datamodule")


def recipe_path(name: str | os.PathLike[str]) -> Path:
    """The file of a shipped recipe, or `name` itself if it is a file."""
    if local_path(name).is_file():
        return local_path(name)
    short = os.fspath(name).removesuffix(".yaml")
    if short not in recipe_names():
        raise InputError(f"{name} is neither a file nor a shipped recipe. {suggest(short, recipe_names())}")
    return _RECIPES / f"{short}.yaml"


def _check_values(recipe: dict[Any, Any], path: object) -> None:
    values: list[Any] = [recipe]
    for value in values:
        if isinstance(value, dict) and (strays := [name for name in value if not isinstance(name, str)]):
            raise InputError(f"In {path}, {strays[0]} is no setting's name. Remove it, or put it in quotes.")
        values += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def read_yaml(source: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a shipped recipe, in a file, or in text that starts with a brace."""
    path = None if os.fspath(source).startswith("{") else recipe_path(source)
    if path is not None and path.stat().st_size > _MAX_CONFIG_BYTES:
        raise InputError(f"{path} is larger than 1 MiB, so it is no config. Give a YAML file or a recipe's name.")
    try:
        recipe = load_yaml(os.fspath(source) if path is None else path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML in UTF-8. {error}") from None
    if not isinstance(recipe, dict):
        raise InputError(
            f"{source} must hold sections such as 'model:' and 'trainer:'. See `lightning-models configs`."
        )
    _check_values(recipe, source)
    return recipe


def load_recipe(name: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings of a shipped recipe or a YAML file, by section.

    `model` and `data` are each flattened to keyword arguments; their classes are under `classes`.
    """
    return in_sections(read_yaml(name), name)


def in_sections(recipe: dict[str, Any], path: object) -> dict[str, Any]:
    recipe = {section: settings for section, settings in recipe.items() if settings is not None}
    classes = {}
    for section in ("model", "data", "trainer"):
        settings = recipe.setdefault(section, {})
        if isinstance(settings, str) and section != "trainer":
            settings = recipe[section] = {"class_path": settings}
        if not isinstance(settings, dict) or not all(isinstance(settings.get(key) or {}, dict) for key in _NESTED):
            raise InputError(f"In {path}, '{section}:' must be followed by indented 'name: value' lines.")
        settings = recipe[section] = dict(settings)
        for key in _NESTED:
            settings |= settings.pop(key, None) or {}
        if "class_path" in settings:
            classes[section] = str(settings.pop("class_path"))
    package, _, name = classes.get("model", "").rpartition(".")
    if package.partition(".")[0] == "lightning_models":
        migrate_settings(name.lower(), recipe["model"])
    return recipe | {"classes": classes}
