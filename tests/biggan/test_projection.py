import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_lightning import Trainer

from lightning_models import BigGAN, InputError
from lightning_models.datamodules import BigGANDataModule
from lightning_models.datamodules.readers.images.levels import as_bytes
from tests.biggan.conftest import QUIET, tiny
from tests.biggan.test_data import write_folders
from tests.commands import run


@pytest.fixture
def model():
    model = tiny(conditioning="shared", g_channels=4, z_size=4)
    model.take_standing_statistics(1)
    return model


def test_the_averaged_generator_is_always_in_eval_mode(model, tmp_path, recwarn):
    Trainer(**QUIET, max_steps=1).fit(
        model, BigGANDataModule(write_folders(tmp_path / "data", ["cat", "dog", "1"]), batch_size=2, val_samples=4)
    )
    assert not [warning for warning in recwarn if "eval mode" in str(warning.message)]
    model.save_checkpoint("a.ckpt")
    for one in (model, BigGAN.load_from_checkpoint("a.ckpt"), BigGAN.load_from_checkpoint("a.ckpt").train()):
        before = one.sample(["cat"], seed=0)
        one.averaged(torch.randn(5, 4), torch.zeros(5, dtype=torch.long))
        assert one.generator.training and torch.equal(one.sample(["cat"], seed=0), before)


@pytest.mark.parametrize("is_told", [True, False])
def test_projection_finds_a_samples_latent_and_class(model, is_told):
    labels, state = [2, 0, 1], {name: x.clone() for name, x in model.state_dict().items()}
    images = model.sample(labels, seed=5)
    start, found = (model.project(images, labels if is_told else None, steps=steps) for steps in (0, 60))
    assert found.labels.tolist() == labels and (found.error < start.error / 4).all()
    torch.testing.assert_close((model.sample(found.labels, z=found.z) - images).square().mean((1, 2, 3)), found.error)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)


def test_an_images_result_depends_neither_on_its_form_nor_on_the_others(model):
    pixels = as_bytes(model.sample([0, 1], seed=5))
    expected = model.project(pixels, steps=3).z[1:]
    for image in (Image.fromarray(pixels[1].permute(1, 2, 0).numpy()), pixels[1] / 127.5 - 1, [pixels[1].numpy()]):
        torch.testing.assert_close(model.project(image, steps=3).z, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((torch.zeros(2, 3, 32, 32), [0, 1, 2]), "2 images and 3"),
        ((torch.zeros(3, 16, 16),), r"\[3, 32, 32\]"),
        ((torch.full((3, 32, 32), 200.0),), r"\[-1, 1\]"),
        (([],), "0 images"),
    ],
)
def test_bad_arguments_are_named(model, arguments, words):
    with pytest.raises(InputError, match=words):
        model.project(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "simulated"])
def test_predict_projects_a_folder(model, tmp_path, device):
    model.save_checkpoint("a.ckpt")
    write_folders(tmp_path / "in", ["dog", "other", "."])
    flags = [
        "predict",
        "--ckpt_path",
        "a.ckpt",
        "--data.task",
        "project",
        "--model.projection_steps",
        2,
        "--input",
        "in",
    ]
    for output in ("out.npz", "in/out", "in/out"):
        run(*flags, "--output", output, "--overwrite", device=device).succeeded()
    latents, packed = np.load("in/out/latents.npz"), np.load("out.npz")
    assert latents["files"].tolist() == ["5.png", "dog/0.png", "dog/1.png", "other/2.png", "other/3.png", "other/4.png"]
    assert (
        latents["y"][1:3].tolist() == [1, 1]
        and len(json.loads((tmp_path / "in/out/index.json").read_text())["pictures"]) == 6
    )
    drawn = as_bytes(model.sample(latents["y"], z=latents["z"])).int().numpy()
    assert np.abs(np.asarray(Image.open("in/out/000003.png")).transpose(2, 0, 1) - drawn[3]).max() <= 1
    assert np.abs(packed["x"] - drawn).max() <= 1
    run(*flags, "--output", "in").refused("--output")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_predict_projects_an_archive_as_it_does_the_folder(model, tmp_path, kind):
    model.save_checkpoint("a.ckpt")
    write_folders(tmp_path / "in" / "train", ["dog", "other", "more"])
    flags = "predict", "--ckpt_path", "a.ckpt", "--data.task", "project", "--model.projection_steps", 1
    for source, output in ("in", "a.npz"), (shutil.make_archive("packed", kind, "in"), "b.npz"):
        run(*flags, "--input", source, "--output", output).succeeded()
    folder, archive = np.load("a.npz"), np.load("b.npz")
    assert all(np.array_equal(folder[name], archive[name]) for name in folder)
    assert archive["files"][0] == "train/dog/0.png" and archive["y"][:2].tolist() == [1, 1]
