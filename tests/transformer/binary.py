"""A whole `data-bin`, from a fixture that has only validation pairs."""

import shutil
from pathlib import Path


def write_binary_splits(fixture):
    """The training pairs are the same ones the other way round, since those that are scored are not trained on."""
    (folder := Path("data-bin")).mkdir()
    for file in fixture.glob("valid.*"):
        _, pair, language, ending = file.name.split(".")
        other = "de" if language == "en" else "en"
        for split, side in (("train", other), ("valid", language), ("test", language)):
            shutil.copyfile(file, folder / f"{split}.{pair}.{side}.{ending}")
    return folder
