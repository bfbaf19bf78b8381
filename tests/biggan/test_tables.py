"""Images in tables, in memory and in WebDataset's shards; their colours, their depth, and their leaks."""

import io
import json
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from lightning_models import InputError
from lightning_models.datamodules.readers.images.decoding import read_image
from tests.biggan.test_archives import assert_same
from tests.biggan.test_data import LABELS, PLANES, contents, prepared, write_folders
from tests.forms import as_csv, as_parquet
from tests.transformer.test_formats import write

NAMES = ["car", "ship", "van"]
IMAGES = [Image.fromarray(planes.transpose(1, 2, 0)) for planes in PLANES]
NAMED, NUMBERED = (PLANES, LABELS, NAMES), (PLANES, LABELS, ["0", "1", "2"])


def encoded(image, format="PNG", **options):
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


@pytest.mark.parametrize(
    "cell", [lambda x: x, np.asarray, encoded, lambda x: torch.tensor(np.asarray(x)).permute(2, 0, 1) / 127.5 - 1]
)
def test_rows_in_memory_give_the_images_of_the_files(cell):
    rows = list(zip(map(cell, IMAGES), LABELS, strict=True))
    assert_same(contents(prepared(None, train_rows=rows)), NUMBERED)
    assert_same(contents(prepared(None, train_rows=[{"label": NAMES[y], "image": x} for x, y in rows])), NAMED)
    assert_same(contents(prepared(None, train_rows=[x for x, _ in rows[::-1]])), (PLANES[::-1], [0] * 6, ["pictures"]))


def test_tables_name_or_hold_their_images():
    write_folders(Path("flat/train"), ["."] * 3)
    rows = [(f"{number}.png", NAMES[label]) for number, label in enumerate(LABELS)]
    assert_same(contents(prepared(write("flat/list.txt", as_csv([(f"train/{a}", b) for a, b in rows], " ")))), NAMED)
    write("flat/train.csv", as_csv([("id", "Class", "image"), *((n, b, a) for n, (a, b) in enumerate(rows))], ";"))
    assert_same(contents(prepared("flat")), NAMED)
    records = [{"img": {"bytes": encoded(x), "path": None}, "label": y} for x, y in zip(IMAGES, LABELS, strict=True)]
    for shard in range(2):
        table = as_parquet(records[3 * shard :][:3], {"label": {"names": NAMES}})
        write(f"hub/data/train-0000{shard}-of-00002.parquet", table)
    assert_same(contents(prepared("hub")), NAMED)


def test_numbers_with_gaps_make_no_empty_class():
    rows = list(zip(IMAGES, [2, 2, 10, 10, 10, 11], strict=True))
    assert_same(contents(prepared(None, train_rows=rows)), (PLANES, LABELS, ["2", "10", "11"]))


def write_shard(name, numbers, labelled=range(6)):
    Path(name).parent.mkdir(exist_ok=True)
    with tarfile.open(name, "w") as tar:
        for place, number in enumerate(numbers):
            files = {"cls": b"%d\n" % LABELS[number]} if number in labelled else {}
            for ending, data in (files | {"input.png": encoded(IMAGES[number])}).items():
                (member := tarfile.TarInfo(f"{place:04d}.{ending}")).size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return name


def test_webdataset_shards_take_their_labels():
    assert_same(contents(prepared(write_shard("all.tar", range(6)))), NUMBERED)
    for stem in ("split/train", "loose/part"):
        write_shard(f"{stem}-000000.tar", range(2))
        write_shard(f"{stem}-000001.tar", range(2, 6))
        assert_same(contents(prepared(stem.partition("/")[0])), NUMBERED)
    with pytest.raises(InputError, match=r"0005.*cls"):
        prepared(write_shard("some.tar", range(6), labelled=range(5)))


@pytest.mark.parametrize("form", ['[["0.png", 2], {}]', '{{"0.png": 2, {}}}'])
def test_an_image_with_two_labels_is_refused(form):
    write_folders(Path("data"), ["."] * 3)
    entries = json.dumps([[f"{n}.png", 0] for n in range(6)] if form[0] == "[" else {f"{n}.png": 0 for n in range(6)})
    write("data/dataset.json", f'{{"labels": {form.format(entries[1:-1])}}}')
    with pytest.raises(InputError, match=r"dataset.json.*0\.png"):
        prepared("data")


def _profile(*primaries):
    """That of sRGB, perhaps with other primaries."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, values in zip((b"rXYZ", b"gXYZ", b"bXYZ"), primaries, strict=False):
        (place,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, place + 8, *(round(value * 65536) for value in values))
    return bytes(profile)


@pytest.mark.parametrize(
    ("format", "mode"), [("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("JPEG", "RGB"), ("TIFF", "RGB")]
)
def test_display_p3_becomes_srgb(format, mode):
    p3 = _profile((0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841))
    image = Image.new("RGB", (8, 8), (82, 167, 76)).convert(mode, palette=Image.Palette.ADAPTIVE)
    colour = read_image(write("green", encoded(image, format, icc_profile=p3)), 8)[0, 0]
    assert np.abs(colour - np.array([30, 170, 60])).max() <= 5


@pytest.mark.parametrize("profile", [_profile(), b"Damaged."])
def test_srgb_and_a_damaged_profile_change_nothing(profile):
    assert np.array_equal(read_image(write("a", encoded(IMAGES[0], icc_profile=profile)), 32), IMAGES[0])


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_deep_greys_are_scaled_by_their_set(bits):
    levels = PLANES[:, 0] >> np.array([0, 0, 0, 0, 2, 5], np.uint8)[:, None, None]  # Two are dark, and stay so.
    deep = np.rint(levels * ((2**bits - 1) / 255)).astype(np.uint16)
    for number, image in enumerate(deep):
        write(f"data/{'val' if number > 3 else 'train'}/{number}.tif", encoded(Image.fromarray(image), "TIFF"))
    for data in (prepared("data"), prepared(None, train_rows=deep[:4], val_rows=deep[4:])):
        assert np.array_equal(np.concatenate([contents(data, x)[0] for x in ("train", "val")])[:, 0], levels)


def test_images_that_are_scored_are_not_trained_on():
    write("data/test/other name.bmp", encoded(IMAGES[1], "BMP"))
    data = prepared("data", train_rows=IMAGES, val_rows=[PLANES[4], PLANES[4, ::-1]])
    assert np.array_equal(contents(data, "train")[0], PLANES[[0, 2, 3, 5]])
