"""Scoring any two sets of images."""

import json
import shutil
import urllib.request

import numpy as np
import pytest
import torch
from PIL import Image
from torchmetrics.image.kid import KernelInceptionDistance

from lightning_models import InputError
from lightning_models.biggan import score_images
from lightning_models.biggan.scores.extractors import Pixels
from lightning_models.metrics import KernelDistance, Precision, Recall
from tests.biggan.conftest import tiny
from tests.biggan.test_data import LABELS, PLANES, contents, prepared, write_folders
from tests.commands import run


def compared(metric, real, generated):
    for features, is_real in ((real[:3], True), (generated, False), (real[3:], True)):
        metric.update(features, real=is_real)
    return float(metric.compute())


def test_the_kernel_distance_is_torchmetrics():
    torch.manual_seed(0)
    real, generated = torch.randn(30, 6), torch.randn(30, 6) + 0.5
    theirs = KernelInceptionDistance(torch.nn.Identity(), subsets=1, subset_size=30)
    theirs.update(real, real=True)
    theirs.update(generated, real=False)
    assert compared(KernelDistance(), real, generated) == pytest.approx(float(theirs.compute()[0]), rel=1e-4)


def test_precision_falls_with_bad_images_and_recall_with_missing_modes():
    torch.manual_seed(0)
    near, again, far = torch.randn(3, 200, 2) + torch.tensor([0, 0, 50])[:, None, None]
    both = torch.cat([again, far])
    assert compared(Precision(), near, both) == compared(Recall(), both, near) == pytest.approx(0.5, abs=0.03)
    assert compared(Recall(), near, both) > 0.95
    assert np.isnan(compared(Precision(), near, far[:3]))


def test_every_form_of_a_set_gives_the_same_scores(tmp_path):
    other = np.random.default_rng(1).integers(200, size=(9, 3, 48, 64), dtype=np.uint8)
    folder = write_folders(tmp_path / "data", ["train", ".", "val"])
    Image.new("RGB", (300, 70)).save(folder / "sheet.png")
    np.savez("first.npz", x=PLANES, y=LABELS)
    np.savez_compressed("last.npz", PLANES.transpose(0, 2, 3, 1))
    expected = score_images(PLANES, other, extractor="pixels")
    assert expected.keys() == {f"{name}_pixels" for name in ("fid", "kid", "precision", "recall")}
    floats = torch.from_numpy(PLANES) / 127.5 - 1
    for given in (folder, shutil.make_archive("packed", "zip", folder), "first.npz", "last.npz", floats):
        assert score_images(given, other, extractor=Pixels()) == pytest.approx(expected, rel=1e-4)
    assert expected["fid_pixels"] > 1 > 1e-4 > score_images(PLANES, folder, extractor="pixels")["fid_pixels"]


def test_an_npz_is_training_data_too(tmp_path):
    np.savez("set.npz", x=PLANES, y=LABELS, classes=list("abc"))
    planes, *classes = contents(prepared("set.npz"))
    assert np.array_equal(planes, PLANES) and classes == [LABELS, list("abc")]


@pytest.mark.slow
def test_the_command_prints_what_the_model_gives_and_shows_a_mirrored_copy(tmp_path):
    model, real = tiny(), write_folders(tmp_path / "real", "abc")
    model.save_checkpoint("a.ckpt")
    run("predict", "--ckpt_path", "a.ckpt", "--data.samples_per_class", 3, "--output", "drawn").succeeded()
    printed = run("score", "drawn", real, "--extractor", "pixels", "--json").succeeded().out
    assert json.loads(printed) == pytest.approx(model.score(real, samples=9), rel=1e-3)

    np.savez("copies.npz", PLANES[::-1, :, :, ::-1])
    assert "kid_pixels" in run("score", "copies.npz", real, "--extractor=pixels", "--nearest=a.png").succeeded().out
    first_row = np.asarray(Image.open("a.png"))[2:34].transpose(2, 0, 1)
    assert np.array_equal(first_row[..., 70:102], PLANES[-1])
    run("score", "drawn", "gone", "--extractor", "pixels").refused("gone")


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ({"x": PLANES / 255}, "bytes"),
        ({"x": PLANES, "again": PLANES}, "one array"),
        ({"x": PLANES[:3]}, "3 generated.*4"),
        ({"x": PLANES, "y": [0]}, "label"),
        ({"x": np.array([{}])}, "plain arrays"),
    ],
)
def test_a_bad_npz_is_refused(contents, words):
    np.savez("bad.npz", **contents)
    with pytest.raises(InputError, match=words):
        score_images("bad.npz", PLANES, extractor="pixels")


def test_nothing_is_downloaded_offline_or_before_the_input_is_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(urllib.request, "urlopen", lambda *_, **__: pytest.fail("A download has begun."))
    with pytest.raises(InputError, match="gone"):
        score_images(PLANES, "gone", cache_dir=tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        score_images(PLANES, PLANES, cache_dir=tmp_path)


def test_the_sheet_replaces_no_file(tmp_path):
    (tmp_path / "photo.png").write_bytes(b"mine")
    with pytest.raises(InputError, match=r"photo\.png"):
        score_images(PLANES, PLANES, extractor="pixels", nearest="photo.png")
    assert (tmp_path / "photo.png").read_bytes() == b"mine"
