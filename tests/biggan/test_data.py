import hashlib
import pickle
import struct
import sys
import tarfile
import zlib

import h5py
import numpy as np
import pytest
from PIL import Image
from pytorch_lightning import Trainer

from lightning_models import InputError
from lightning_models.datamodules import BigGANDataModule
from lightning_models.datamodules.biggan.batches import labels_like
from lightning_models.datamodules.readers import survey
from lightning_models.datamodules.readers.images import packed
from lightning_models.datamodules.readers.images.decoding import read_image
from tests.biggan.conftest import QUIET, tiny
from tests.kits.biggan import drawing, save

PLANES = np.random.default_rng(0).integers(256, size=(6, 3, 32, 32), dtype=np.uint8)
LABELS = [0, 0, 1, 1, 1, 2]


def prepared(path, **settings):
    data = BigGANDataModule(path, **{"batch_size": 2} | settings)
    data.setup("fit")
    return data


def contents(data, split="val"):
    images = pickle.loads(pickle.dumps(data.reference(split)))
    return images.read(np.arange(len(images))).transpose(0, 3, 1, 2), images.labels.tolist(), images.names


def write_cifar(path, labels=LABELS):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"".join(bytes([label]) + planes.tobytes() for label, planes in zip(labels, PLANES, strict=True)))


def write_folders(folder, names):
    for number, (planes, label) in enumerate(zip(PLANES, LABELS, strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(planes.transpose(1, 2, 0)).save(folder / names[label] / f"{number}.png")
    return folder


def test_all_three_formats_give_the_same_images(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_CHUNK", 4)
    write_folders(tmp_path / "folders", ["car", "ship", "train"])
    write_cifar(tmp_path / "cifar/data_batch_1.bin")
    (tmp_path / "cifar/batches.meta.txt").write_bytes(b"\xef\xbb\xbfcar\r\nship \r\ntrain\r\n\r\n")
    with h5py.File("all.HDF5", "w") as file:
        file["imgs"], file["labels"] = PLANES, LABELS
    for place in ("folders", "cifar", "cifar/data_batch_1.bin", "all.HDF5"):
        planes, labels, names = contents(prepared(place))
        assert np.array_equal(planes, PLANES) and labels == LABELS
        assert names == (["0", "1", "2"] if place == "all.HDF5" else ["car", "ship", "train"])
        assert np.array_equal(*(contents(prepared(name, resolution=64))[0] for name in (place, "folders")))


def test_a_flat_folder_is_one_class_in_every_split(tmp_path):
    for split in ("Train", "valid"):
        write_folders(tmp_path / "data" / split, ["."] * 3)
    data = prepared("data")
    assert data.class_names() == (["pictures"], True) and data.reference("val").kind == "validation"
    assert Trainer(**QUIET, max_steps=1, limit_val_batches=1).fit(tiny(classes=None), data) is None


@pytest.mark.parametrize("style", range(8))
def test_an_image_is_the_same_however_it_was_saved(tmp_path, style):
    save(tmp_path / "image", levels := drawing(3, 0), style)
    assert np.array_equal(read_image(next(tmp_path.iterdir()), 32), np.stack([levels] * 3, 2))


@pytest.mark.parametrize("white", [255, 65_535])
def test_a_tiff_of_32_bits_has_levels_of_8_bits_or_16(tmp_path, white):
    levels = PLANES[0, 0]
    Image.fromarray(levels.astype(np.int32) * (white // 255)).save("deep.tif")
    assert np.array_equal(read_image(tmp_path / "deep.tif", 32)[..., 0], levels)


def test_wide_images_are_cut_with_a_word_or_padded_or_stretched(tmp_path, messages):
    stripes = np.full((48, 96, 3), 100, np.uint8)
    stripes[:, :12] = 0
    (tmp_path / "data").mkdir()
    for number in range(3):
        Image.fromarray(stripes[:, : 96 if number else 48]).save(f"data/{number}.png")
    found = {resize: contents(prepared("data", resize=resize))[0][1, 0] for resize in ("crop", "pad", "stretch")}
    (said,) = [message for message in messages if "--data.resize" in message]
    assert "2 images" in said and "50%" in said
    assert (found["crop"] == 100).all() and (found["stretch"][:, :3] == 0).all()
    assert (found["pad"][:8] == 255).all() and np.array_equal(found["pad"][8:24], found["stretch"][:16])


def test_transparency_is_white_and_sizes_are_free(tmp_path):
    Image.new("RGBA", (1, 77), (255, 0, 0, 128)).save("half.png")
    Image.new("LA", (301, 5), (9, 0)).save("clear.png")
    Image.new("P", (40, 40), 0).save("palette.png", transparency=0)
    Image.new("CMYK", (3000, 2001), (0, 255, 255, 0)).save("print.jpg")
    expected = {"half.png": [255, 127, 127], "clear.png": [255] * 3, "palette.png": [255] * 3, "print.jpg": [255, 0, 0]}
    for name, colour in expected.items():
        assert np.abs(read_image(tmp_path / name, 32) - np.array(colour)).max() <= 1


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_500, 100_000])
def test_an_image_past_the_limit_is_refused_unread(tmp_path, side):
    Image.new("L", (1, 1)).save(path := tmp_path / "huge.png")
    header = b"IHDR" + struct.pack(">II", side, side) + (small := path.read_bytes())[24:29]
    path.write_bytes(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:])
    with pytest.raises(InputError, match=r"huge\.png.*150,000,000"):
        read_image(path, 32)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".gif", ".tif", ".bmp"])
@pytest.mark.filterwarnings("ignore")
def test_any_damage_gives_an_image_or_our_error(tmp_path, suffix):
    Image.fromarray(drawing(1, 1)).save(path := tmp_path / f"image{suffix}")
    whole, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(40):
        damaged = bytearray(whole[: random.integers(1, 2 * len(whole))])
        damaged[random.integers(len(damaged))] = random.integers(256)
        path.write_bytes(damaged)
        try:
            assert read_image(path, 32).shape == (32, 32, 3)
        except InputError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / "d").mkdir(), "/d "),
        (lambda folder: save(folder / "loose", drawing(0, 0)), r"loose\.png"),
        (lambda folder: (folder / "a/9.jpg").touch(), r"9\.jpg"),
        (lambda folder: write_folders(folder / "val", "abz"), "val.*'z'"),
        (lambda folder: (folder / "c/5.png").rename(folder / "c/5.txt"), "/c "),
        (lambda folder: (folder / "b/2.png").unlink(), "5.*6.*batch_size"),
        (lambda folder: (folder / "data_batch_1.bin").write_bytes(bytes(4000)), r"data_batch_1\.bin"),
        (lambda folder: write_cifar(folder / "data_batch_1.bin", [0, 10, 0, 0, 0, 0]), "record 2.*10"),
        (lambda folder: (folder / "all.h5").write_text("No."), r"all\.h5"),
        (lambda folder: h5py.File(folder / "all.h5", "w").close(), "imgs"),
    ],
)
def test_bad_data_is_refused_before_training(tmp_path, damage, words):
    damage(write_folders(tmp_path / "data", "abc"))
    trainer = Trainer(**QUIET, max_steps=1, num_sanity_val_steps=0)
    with pytest.raises(InputError, match=words):
        trainer.fit(tiny(classes=None, d_steps=3), BigGANDataModule("data", batch_size=2))
    assert trainer.global_step == 0


def test_hdf5_without_the_extra_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    (tmp_path / "all.h5").touch()
    with pytest.raises(InputError, match=r"\[hdf5\]"):
        prepared("all.h5")


def test_a_models_classes_win_over_the_datas_order(tmp_path):
    images = prepared(write_folders(tmp_path / "data", "abc")).reference("val")
    assert images.labels_for(list("xcba"), named=True).tolist() == [3, 3, 2, 2, 2, 1]
    assert images.labels_for(list("012"), named=False).tolist() == LABELS


def test_cifar_downloads_once_and_has_its_test_set(tmp_path, monkeypatch):
    for name in ("data_batch_1.bin", "test_batch.bin"):
        write_cifar(tmp_path / packed.CIFAR_FOLDER / name)
    with tarfile.open(archive := tmp_path / "cifar.tar.gz", "w:gz") as tar:
        tar.add(packed.CIFAR_FOLDER)
    settings = {"dataset": "cifar10", "download": True, "download_url": archive.as_uri()}
    with pytest.raises(InputError, match="checksum"):
        prepared("data", **settings)
    monkeypatch.setattr(packed, "CIFAR_MD5", hashlib.md5(archive.read_bytes()).hexdigest())
    assert prepared("data", **settings).class_names()[0][3] == "cat"
    archive.unlink()
    (data := prepared("data", **settings)).setup("test")
    assert data.reference("test").kind == "test" and np.array_equal(contents(data, "test")[0], PLANES)


def test_flips_and_crops_are_of_the_image_and_vary(tmp_path):
    data = prepared(write_folders(tmp_path / "data", "abc"), flips=True, crop_padding=1, batch_size=6)
    padded, loader, used = np.pad(PLANES, [(0, 0), (0, 0), (1, 1), (1, 1)], "reflect"), data.train_dataloader(), set()
    options = {
        padded[number, :, :, ::step][:, top : top + 32, left : left + 32].tobytes(): (LABELS[number], step, top, left)
        for number, top, left in np.ndindex(6, 3, 3)
        for step in (1, -1)
    }
    for _ in range(25):
        for image, label in zip(*next(iter(loader)), strict=True):
            assert (option := options[image.numpy().tobytes()])[0] == label
            used.add(option[1:])
    assert len(used) == 18


def test_scored_labels_are_even_or_in_the_datas_proportions():
    real = np.array([5, 2, 2, 2])
    assert np.bincount(labels_like(real, 100, False))[[2, 5]].tolist() == [50, 50]
    assert np.bincount(labels_like(real, 100, True))[[2, 5]].tolist() == [75, 25]


def test_with_no_validation_set_images_are_held_out_with_their_copies(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(150, 3, 32, 32), dtype=np.uint8)
    np.savez("a.npz", x=np.concatenate([images, images]), y=[*range(10), *[10] * 140] * 2)
    data = prepared("a.npz")
    held, trained = data.scored_contents()["val"]["images"], data.training_contents()["images"]
    assert len(held) >= 20 and len(held) + len(trained) == 300 and not {*held} & {*trained}
    assert {*data.training_images()[1]} == {*range(11)}
    for stage, split in (("validate", "val"), ("test", "test")):
        (later := BigGANDataModule("a.npz", batch_size=2)).setup(stage)
        assert np.array_equal(later.reference(split).keys(), held)
    assert len(prepared("a.npz", val_fraction=0).training_contents()["images"]) == 300


def test_balance_repeats_small_classes_by_the_root_of_their_share():
    images = np.random.default_rng(0).integers(256, size=(40, 3, 32, 32), dtype=np.uint8)
    np.savez("a.npz", x=images, y=[0] * 36 + [1] * 4)
    epoch = [*prepared("a.npz", balance=True, val_fraction=0).train_dataloader()]
    assert np.bincount(np.concatenate([batch.labels for batch in epoch])).tolist() == [36, 12]
    assert all(
        (batch.pixels.numpy()[batch.labels == 1, None] == images[36:]).all((2, 3, 4)).any(1).all() for batch in epoch
    )
