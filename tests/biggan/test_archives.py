"""Zips and tars, and StyleGAN's `dataset.json`."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from pytorch_lightning import Trainer

from lightning_models import InputError
from lightning_models.datamodules import BigGANDataModule
from tests.biggan.conftest import QUIET, tiny
from tests.biggan.test_data import LABELS, PLANES, contents, prepared, write_folders


def assert_same(one, other):
    assert np.array_equal(one[0], other[0]) and one[1:] == other[1:]


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("names", [["café", "ship", "train"], ["."] * 3], ids=["classes", "flat"])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_an_archive_gives_what_its_folder_gives(tmp_path, kind, names, is_wrapped):
    folder = write_folders(tmp_path / "data", names)
    for clutter in ("__MACOSX/ship/._2.png", "._0.png", "notes.txt"):
        (folder / clutter).parent.mkdir(parents=True, exist_ok=True)
        (folder / clutter).write_text("No image.")
    archive = shutil.make_archive("packed", kind, *((tmp_path, "data") if is_wrapped else (folder,)))
    assert_same(contents(prepared(archive)), contents(prepared(folder)))
    assert_same(contents(prepared(None, train_path=archive, val_path=archive)), contents(prepared(folder)))


@pytest.mark.parametrize("run", ["runs/first", "."])
def test_a_run_folder_in_an_archive_is_no_data(tmp_path, run):
    folder = write_folders(tmp_path / "data", "abc")
    expected, image = contents(prepared(folder)), next(folder.rglob("*.png"))
    for name in ("config.yaml", "checkpoints/last.ckpt", "samples/val-grid.png"):
        (folder / run / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, folder / run / name)
    assert_same(contents(prepared(shutil.make_archive("packed", "zip", tmp_path, "data"))), expected)


def test_splits_may_be_in_an_archive_or_be_archives(tmp_path):
    for split, names in {"Train": "abc", "valid": "cab"}.items():
        shutil.make_archive(f"each/{split}", "zip", write_folders(tmp_path / "data" / split, names))
    expected = prepared("data")
    for place in (shutil.make_archive("whole", "gztar", tmp_path, "data"), "each"):
        data = prepared(place)
        assert data.reference("val").kind == "validation"
        for split in ("train", "val"):
            assert_same(contents(data, split), contents(expected, split))


def write_stylegan(folder, labels):
    write_folders(folder, ["00000", "00000", "00001"])
    files = [f"0000{label // 2}/{number}.png" for number, label in enumerate(LABELS)]
    listed = labels and list(zip(files, labels, strict=False))[::-1]
    (folder / "dataset.json").write_text(json.dumps({"labels": listed}), "utf-8-sig")
    return folder, shutil.make_archive("packed", "zip", folder)


@pytest.mark.parametrize("labels", [[3, 0, 1, 1, 0, 3], None])
def test_stylegans_list_gives_the_classes(tmp_path, labels):
    for place in write_stylegan(tmp_path / "data", labels):
        assert_same(contents(prepared(place)), (PLANES, labels or [0] * 6, list("0123") if labels else ["pictures"]))


def test_a_model_that_has_the_folders_as_classes_keeps_them(tmp_path):
    data = BigGANDataModule(write_stylegan(tmp_path / "data", [3] * 6)[0], batch_size=2)
    Trainer(**QUIET, max_steps=1, limit_val_batches=0).fit(tiny(classes=["00000", "00001"]), data)
    assert contents(data, "train")[1] == [0, 0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("labels", "words"), [([0] * 5, "no label.*5.png"), ([[0.5]] * 6, r"\[0.5\]"), ([-1] * 6, "-1")]
)
def test_a_bad_list_is_refused(tmp_path, labels, words):
    for place in write_stylegan(tmp_path / "data", labels):
        with pytest.raises(InputError, match=f"dataset.json.*{words}"):
            prepared(place)


def test_a_bad_member_is_named_and_nothing_is_unpacked(tmp_path):
    archive = shutil.make_archive("packed", "zip", write_folders(tmp_path / "data", "abc"))
    with zipfile.ZipFile(archive, "a") as zipped:
        zipped.writestr("../escaped.png", "No image.")
        zipped.writestr("b\\bad.png", "No image.")
    with pytest.raises(InputError, match=r"packed\.zip/b/bad\.png"):
        prepared(archive)
    assert not list(tmp_path.parent.glob("escaped*"))


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_any_damage_gives_images_or_our_error(tmp_path, kind):
    path = Path(shutil.make_archive("packed", kind, write_folders(tmp_path / "data", "abc")))
    whole, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for number in range(30):
        damaged = bytearray(whole[: random.integers(1, 3 * len(whole))])
        damaged[-int(random.integers(min(len(damaged), 700 if number % 2 else 10**6)))] ^= 255
        (copy := path.with_name(f"{number}{path.name}")).write_bytes(damaged)
        try:
            assert contents(prepared(copy))[0].shape[1:] == (3, 32, 32)
        except InputError:
            refused += 1
    assert refused


def test_npz_files_are_splits_where_one_is_for_training(tmp_path):
    folder = write_folders(tmp_path / "data", "abc")
    np.savez(folder / "val.npz", x=PLANES[:2], y=LABELS[:2], classes=list("abc"))
    assert prepared(folder).reference("val").kind == "training"
    (arrays := Path("arrays")).mkdir()
    shutil.move(folder / "val.npz", arrays)
    np.savez(arrays / "train.npz", x=PLANES, y=LABELS, classes=list("abc"))
    assert [len(prepared(arrays).reference(split)) for split in ("train", "val")] == [len(PLANES) - 2, 2]
