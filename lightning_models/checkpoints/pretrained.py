"""The trained models in the package, each under the name of the recipe that made it."""

from pathlib import Path

from lightning_models.files.remote import AnyLocation, Location, full_name, locate

FOLDER = Path(__file__).parents[1] / "pretrained"


def pretrained_names() -> list[str]:
    return sorted(path.parent.relative_to(FOLDER).as_posix() for path in FOLDER.glob("*/*/*.safetensors"))


def is_pretrained(place: object) -> bool:
    """A file or folder of the user's with that name comes first."""
    return isinstance(place, str | Path) and Path(place).as_posix() in pretrained_names() and not Path(place).exists()


def locate_checkpoint(place: AnyLocation) -> Location:
    return FOLDER / str(place) if is_pretrained(place) else locate(place)


def recorded_name(place: AnyLocation) -> str:
    return Path(str(place)).as_posix() if is_pretrained(place) else full_name(place)
