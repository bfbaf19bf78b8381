"""Images in a table, which names their files or holds them."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lightning_models.core.reporting import say
from lightning_models.datamodules.readers.images.classes import Classes, classes_from, one_class
from lightning_models.datamodules.readers.images.decoding import FACTS, IMAGE_SUFFIXES, Square
from lightning_models.datamodules.readers.images.folders import read_files
from lightning_models.datamodules.readers.images.sets import ImageSet
from lightning_models.datamodules.readers.images.streams import write_images
from lightning_models.datamodules.readers.listed import PATH_NAMES, FileTable, Item, Media
from lightning_models.datamodules.readers.survey import cached_with_broken
from lightning_models.files.broken import gathering_broken
from lightning_models.files.cache import digest
from lightning_models.files.tables import Role, Table, named

IMAGES = Media("image", ("image", "img", "image_path", "jpg", "png", "image_id", *PATH_NAMES), IMAGE_SUFFIXES)
_LABEL = Role(
    named("label", "class", "class_name", "category", "cls", "fine_label", "labels", "target", "y"), is_required=False
)
_CONTENTS = "contents.json"


def image_table(table: Table) -> FileTable:
    return FileTable(table, IMAGES, {"label": _LABEL})


def _labelled(listed: FileTable) -> Iterator[tuple[Item, str]]:
    for item in listed:
        if (label := item.others.get("label")) == "":
            listed.table.report(item.number, "it has no label. Add one, or remove it.")
        else:
            yield item, label or ""


def read_table(table: Table, square: Square, cache: Path) -> ImageSet | None:
    """Without a column of labels, there is one class."""
    listed = image_table(table)

    def classes(labels: list[str]) -> Classes:
        if "label" not in listed.layout.columns:
            if len(listed.layout.header) > 1:
                say(f"No column of {table.name} is headed `label`, so it has one class. --data.columns can name one.")
            return one_class(len(labels))
        return classes_from(labels, table.name, table.class_names(listed.layout.columns["label"]))

    def build(folder: Path) -> None:
        images = ((label, f"The image in {table.place(x.number)}", x.content) for x, label in _labelled(listed))
        (folder / _CONTENTS).write_text(json.dumps(write_images(folder, images, square, Path(table.name).name)))

    with gathering_broken():
        if not listed.holds_contents:
            labels = listed.distinct([(x.number, x.content, label) for x, label in _labelled(listed)], "label")
            found = classes([*labels.values()]) if labels else None
            return found and read_files(*listed.from_root([*labels]), found, square, cache, table.name)
        entry = cached_with_broken(cache / digest(_CONTENTS, listed.digest(), *square), build)
    if not (rows := json.loads((entry / _CONTENTS).read_bytes())):
        return None
    facts = np.array([tuple(facts) for _, facts in rows], FACTS)
    return ImageSet(table.name, square.side, [entry], *classes([label for label, _ in rows]), facts=facts)
