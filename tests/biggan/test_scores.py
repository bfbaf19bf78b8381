import json
import zlib

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from safetensors.torch import load_file, save_file

from lightning_models import BigGAN, InputError
from lightning_models.biggan import Extractor, score_images
from lightning_models.biggan.scores.dinov2 import DINOv2
from lightning_models.biggan.scores.extractors import ResNet18
from lightning_models.biggan.scores.inception import Inception
from lightning_models.datamodules import BigGANDataModule
from lightning_models.metrics import FrechetDistance
from tests.biggan.conftest import QUIET, TINY, tiny
from tests.biggan.parity import close
from tests.commands import run, snapshot
from tests.kits import kit_for


def test_inception_is_tensorflows(reference, tmp_path):
    weights = {}
    for name, shape in json.loads((reference / "parity/inception/shapes.json").read_text()).items():
        draws = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        is_scale = name.endswith(("bn.weight", "running_var"))
        values = (
            draws * (2 / draws[0].size) ** 0.5 if len(shape) > 1 else 1 + abs(draws) / 10 if is_scale else draws / 10
        )
        weights[name] = torch.from_numpy(values).float()
    torch.save(weights, "weights.pth")
    network, case = Inception().eval(), load_file(reference / "parity/inception/case.safetensors")
    network.load(tmp_path / "weights.pth", tmp_path)
    assert sum(map(torch.numel, network.parameters())) == 23_850_960
    for size, name in ((64, "pool_64"), (192, "pool_192"), (768, "Mixed_6e")):
        network.get_submodule(name).register_forward_hook(
            lambda _, x, y, size=size: close(y.mean((2, 3)), case[f"pool_{size}"])
        )
    features, logits = network(case["images"])
    close(features, case["pool_2048"])
    close(logits, case["logits_unbiased"])


@pytest.mark.slow
def test_resnet18_puts_two_halves_of_the_real_images_at_their_recorded_distance(reference, tmp_path):
    network = ResNet18().eval().requires_grad_(False)
    try:
        network.load(None, tmp_path)
    except InputError as error:
        pytest.skip(str(error))
    records = np.fromfile(reference / "data/cifar10/data_batch_1.bin", np.uint8).reshape(-1, 3073)
    features = torch.cat([network(part)[0] for part in torch.from_numpy(records[:, 1:]).view(-1, 3, 32, 32).split(50)])
    distance = FrechetDistance()
    for half, real in zip(features.chunk(2), (True, False), strict=True):
        distance.update(half, real)
    assert float(distance.compute()) == pytest.approx(13.8, abs=0.1)


@pytest.mark.slow
def test_the_default_extractor_is_dinov2_and_tells_photographs_from_their_mosaics(reference, tmp_path):
    transformers = pytest.importorskip("transformers")
    try:
        ours = BigGAN(classes=2, resolution=32, g_channels=1, d_channels=1).make_extractor().eval()
    except InputError as error:
        pytest.skip(str(error))
    records = np.fromfile(reference / "data/cifar10/data_batch_1.bin", np.uint8).reshape(-1, 3073)
    photos = records[:200, 1:].reshape(-1, 3, 32, 32)
    theirs = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    seen = []
    ours.embeddings.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.no_grad():
        found = ours(torch.from_numpy(photos[:4]))[0]
        torch.testing.assert_close(found, theirs(seen[0]).pooler_output, atol=1e-3, rtol=0)
    mosaics = photos[:100].reshape(-1, 3, 8, 4, 8, 4).mean((3, 5)).round().astype(np.uint8).repeat(4, 2).repeat(4, 3)
    sharp, coarse = (score_images(one, photos[100:], extractor=ours)["kid_dinov2"] for one in (photos[:100], mosaics))
    assert isinstance(ours, DINOv2) and coarse > 20 * abs(sharp)


def test_test_adds_kid_precision_and_recall_as_score_gives_them(tmp_path):
    model, data = tiny(classes=10), BigGANDataModule(dataset="digits", test_samples=60, cache_dir=tmp_path)
    drawn = []
    model.on_test_batch_end = lambda images, *_: drawn.append(images)
    scores = Trainer(**QUIET).test(model, data, verbose=False)[0]
    real = data.reference("test").read(np.arange(179))
    for name, value in score_images(torch.cat(drawn).numpy(), real, extractor="pixels", cache_dir=tmp_path).items():
        assert scores[f"test/{name}"] == pytest.approx(value, rel=1e-3)


class _Means(Extractor):
    seen = 0

    def forward(self, pixels):
        _Means.seen += len(pixels)
        return pixels.float().mean((1, 2)), pixels.float().mean((2, 3))


class _WithOwnExtractor(BigGAN):
    def make_extractor(self):
        return _Means()


def test_another_extractor_names_its_scores_and_real_moments_are_cached(tmp_path, messages):
    model = _WithOwnExtractor(classes=10, **TINY | {"extractor": "means"})
    data, counts = BigGANDataModule(dataset="digits", val_samples=30, cache_dir=tmp_path), []
    for _ in range(2):
        _Means.seen = 0
        scores = Trainer(**QUIET).validate(model, data, verbose=False)[0]
        counts.append(_Means.seen)
    assert scores.keys() == {"val/fid_means", "val/diversity_means", "val/inception_score_means"}
    assert counts == [179 + 30, 30]
    assert not any("collapsed" in message for message in messages)
    model.averaged.output_norm.gain.data[:] = 0
    Trainer(**QUIET).validate(model, data, verbose=False)
    assert any("collapsed" in message for message in messages)


@pytest.mark.slow
def test_an_extractor_stays_out_of_checkpoints_and_a_missing_one_is_reported_first(tmp_path, monkeypatch):
    kit = kit_for("biggan")
    kit.write_data(tmp_path / "data")
    flags = [*kit.flags("data"), "--model.extractor=resnet18", "--model.extractor_weights=weights.safetensors"]
    flags += ["--trainer.max_steps=1", "--trainer.default_root_dir=run"]
    run("fit", *flags).refused("weights.safetensors")
    assert not snapshot("run")
    save_file(ResNet18().state_dict(), "weights.safetensors")
    assert "val/inception_score_resnet18" in run("fit", *flags, device="simulated").succeeded().err
    assert (tmp_path / "run/checkpoints/last.ckpt").stat().st_size < 1e6

    monkeypatch.setattr(Inception, "url", (tmp_path / "absent.pth").as_uri())
    data = BigGANDataModule(dataset="digits", cache_dir=tmp_path)
    with pytest.raises(InputError, match=r"absent\.pth.*--model\.extractor"):
        Trainer(**QUIET).fit(tiny(classes=None, extractor="inception"), data)
