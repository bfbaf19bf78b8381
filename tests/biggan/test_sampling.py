import json

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_models import InputError
from lightning_models.biggan.sampling import noise
from lightning_models.datamodules.readers.images.levels import as_bytes
from tests.biggan.conftest import tiny
from tests.commands import run, snapshot


def test_classes_go_by_name_or_number_and_a_seed_fixes_each_image(model):
    images = model.sample(["dog", "cat", "dog", "1"], seed=3)
    assert images.shape == (4, 3, 32, 32) and images.abs().max() <= 1 and not images.requires_grad
    for labels in ([1, 0, 1, 2], np.array([1, 0, 1, 2]), torch.tensor([1, 0, 1, 2]), ["dog", "0", np.int64(1), 2]):
        assert torch.equal(model.sample(labels, seed=3), images)
    torch.testing.assert_close(model.sample("cat", seed=3)[0], images[1])
    assert not torch.equal(images[0], images[2])
    assert not torch.equal(model.sample(0), model.sample(0))
    assert model.sample([]).shape == (0, 3, 32, 32)


@pytest.mark.parametrize(
    ("labels", "options", "words"),
    [
        ("dogs", {}, r"dogs.*\bdog\b"),
        ("horse", {}, "cat, dog, 1"),
        ([3], {}, "0 to 2"),
        ([-1], {}, "0 to 2"),
        ([0.5], {}, "0.5"),
        ([0, 1], {"z": np.zeros((2, 7))}, r"\[2, 8\]"),
        ([0], {"z": np.zeros(8), "truncation": 0.5}, "truncation"),
        ([0], {"truncation": -1}, "truncation"),
    ],
)
def test_a_bad_request_is_refused(model, labels, options, words):
    with pytest.raises(InputError, match=words):
        model.sample(labels, **options)


def test_truncation_gives_a_truncated_normal():
    labels, variants = np.zeros(200, int), np.arange(200)
    whole, cut = noise(labels, variants, 100, 0), noise(labels, variants, 100, 0, truncation=1.0)
    assert whole.std() == pytest.approx(1, abs=0.02) and whole.abs().max() > 3.5
    assert cut.std() == pytest.approx(0.5396, abs=0.01) and 0.99 < cut.abs().max() <= 1
    assert torch.equal(whole.sign(), cut.sign())
    assert not noise(labels, variants, 100, 0, truncation=0).any()


def test_samples_come_from_the_averaged_generator_and_follow_its_weights(model):
    before = model.sample(0, seed=0)
    model.generator.output.bias.data += 1
    assert torch.equal(model.sample(0, seed=0), before)
    model.averaged.output.weight.data *= -1
    assert not torch.equal(model.sample(0, seed=0), before)


@pytest.mark.parametrize("settings", [{}, {"conditioning": "per_layer"}, {"deep": True}], ids=str)
def test_an_interpolation_runs_smoothly_between_two_samples(settings):
    model = tiny(**settings)
    line = model.interpolate("cat", "dog", 30, seed=1)
    torch.testing.assert_close(line[[0, -1]], model.sample(["cat", "dog"], seed=1))
    assert line.diff(dim=0).flatten(1).norm(dim=1).max() < 0.2 * (line[-1] - line[0]).norm()
    z = np.ones(8)
    torch.testing.assert_close(model.interpolate(0, 2, z=z)[[0, -1]], model.sample([0, 2], z=z))


def test_standing_statistics_are_those_of_the_generators_own_batches_and_are_saved(model):
    model.take_standing_statistics(1)
    random = torch.Generator().manual_seed(0)
    z, labels = torch.randn(64, 8, generator=random), torch.randint(3, (64,), generator=random)
    torch.testing.assert_close(model.sample(labels, z=z), model.train()(z, labels), atol=1e-4, rtol=0)
    model.save_checkpoint("standing.ckpt")
    assert torch.equal(type(model).load_from_checkpoint("standing.ckpt").sample(0, seed=0), model.sample(0, seed=0))


def predict(*flags):
    return run("predict", "--ckpt_path", "model.ckpt", *flags)


@pytest.mark.slow
def test_predict_writes_numbered_files_whatever_the_classes_are_called(tmp_path):
    names = ["../../up", "/absolute", "a\nb", "猫"]
    (model := tiny(classes=names)).save_checkpoint("model.ckpt")
    predict("--output", "deep/out", "--data.samples_per_class", 3).succeeded()
    predict(
        "--overwrite",
        "--output",
        "deep/out",
        "--data.samples_per_class",
        2,
        "--model.truncation=0.5",
        "--model.sampling_seed=4",
    ).succeeded()
    files = [f"00000{number}.png" for number in range(8)]
    written = {str(path.relative_to(tmp_path)) for path in snapshot(tmp_path)}
    assert written == {"model.ckpt", *(f"deep/out/{name}" for name in [*files, "sheet.png", "index.json"])}
    assert json.loads((tmp_path / "deep/out/index.json").read_text())["pictures"] == dict(
        zip(files, names * 2, strict=True)
    )
    expected = as_bytes(model.sample(names * 2, truncation=0.5, seed=4)).permute(0, 2, 3, 1)
    assert np.array_equal([np.asarray(Image.open(f"deep/out/{name}")) for name in files], expected)


@pytest.mark.slow
def test_predict_writes_an_archive_with_standing_statistics_on_request(model):
    model.save_checkpoint("model.ckpt")
    predict("--output", "all.npz", "--data.samples_per_class", 21, "--model.standing_batches", 2).succeeded()
    archive = np.load("all.npz")
    assert archive["y"].tolist() == [0, 1, 2] * 21 and archive["classes"].tolist() == model.class_names
    model.take_standing_statistics(2)
    assert np.abs(archive["x"].astype(int) - as_bytes(model.sample(archive["y"], seed=0)).numpy()).max() <= 1


@pytest.mark.slow
def test_predict_refuses_an_unknown_class_and_spares_other_files(model, tmp_path):
    model.save_checkpoint("model.ckpt")
    (tmp_path / "list.txt").write_bytes(b"\xef\xbb\xbfcat \r\n\r\ndgo")
    predict("--input", "list.txt", "--output", "out").refused("list.txt, line 3", "'dgo'")
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/000003.png").write_text("Mine.")
    predict("--output", "photos").refused("--output", "000003.png")
    assert len(snapshot(tmp_path)) == 3
