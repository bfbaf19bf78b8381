import json
import zlib

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from safetensors.torch import load_file, save_file
from torchmetrics.image.fid import FrechetInceptionDistance

from lightning_models import BigGAN, InputError
from lightning_models.biggan import Extractor
from lightning_models.biggan.extractors import ResNet18
from lightning_models.biggan.inception import Inception
from lightning_models.biggan.scores import FeatureSums, diversity, frechet_distance
from lightning_models.datamodules import BigGANDataModule
from tests.biggan.conftest import QUIET, TINY, tiny
from tests.biggan.parity import close
from tests.commands import run, snapshot
from tests.kits import kit_for


def moments(features, labels=None):
    sums = FeatureSums(2)
    sums.add(features, torch.zeros(len(features), dtype=torch.long) if labels is None else labels)
    return sums.moments()


@pytest.mark.parametrize("count", [5, 300])
def test_the_distance_is_that_of_torchmetrics(count):
    torch.manual_seed(0)
    real, fake, extractor = (
        torch.randn(count, 12) @ torch.rand(12, 12),
        torch.randn(count, 12) + 0.3,
        torch.nn.Identity(),
    )
    extractor.num_features = 12
    theirs = FrechetInceptionDistance(extractor)
    theirs.update(real, real=True)
    theirs.update(fake, real=False)
    assert frechet_distance(moments(real), moments(fake)) == pytest.approx(float(theirs.compute()), rel=1e-4)


def test_the_inception_score_is_the_mean_over_tenths():
    torch.manual_seed(0)
    logits, sums = 3 * torch.randn(200, 7), FeatureSums(1)
    for first in (70, 0, 140):
        sums.add_logits(logits[first : first + 70], first, 200)
    shares = logits.softmax(1).view(10, 20, 7)
    expected = (shares * (shares / shares.mean(1, keepdim=True)).log()).sum(2).mean(1).exp().mean()
    assert sums.inception_score() == pytest.approx(float(expected), rel=1e-5)


def test_diversity_looks_within_classes():
    labels, scatter = torch.arange(100) % 2, torch.randn(100, 4)
    real = moments(scatter + 9 * labels[:, None], labels)
    assert diversity(moments(scatter / 2, labels), real) == pytest.approx(0.5, rel=1e-4)
    assert diversity(moments(torch.ones(100, 4) * labels[:, None], labels), real) == 0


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


def test_resnet18_puts_two_halves_of_the_real_pictures_at_their_recorded_distance(reference, tmp_path):
    network = ResNet18().eval().requires_grad_(False)
    try:
        network.load(None, tmp_path)
    except InputError as error:
        pytest.skip(str(error))
    records = np.fromfile(reference / "data/cifar10/data_batch_1.bin", np.uint8).reshape(-1, 3073)
    features = torch.cat([network(part)[0] for part in torch.from_numpy(records[:, 1:]).view(-1, 3, 32, 32).split(50)])
    assert frechet_distance(*map(moments, features.chunk(2))) == pytest.approx(13.8, abs=0.1)


class _Means(Extractor):
    seen = 0

    def forward(self, pixels):
        _Means.seen += len(pixels)
        return pixels.float().mean((1, 2)), pixels.float().mean((2, 3))


class _WithOwnExtractor(BigGAN):
    def make_extractor(self):
        return _Means()


def test_another_extractor_names_its_scores_and_real_moments_are_cached(tmp_path, messages):
    model = _WithOwnExtractor(classes=10, extractor="means", **TINY)
    data, counts = BigGANDataModule(dataset="digits", val_samples=30, cache_dir=tmp_path), []
    for _ in range(2):
        _Means.seen = 0
        scores = Trainer(**QUIET).validate(model, data, verbose=False)[0]
        counts.append(_Means.seen)
    assert scores.keys() == {"val/fid_means", "val/diversity_means", "val/inception_score_means"}
    assert counts == [1797 + 30, 30]
    assert not any("collapsed" in message for message in messages)
    model.averaged.output_norm.gain.data[:] = 0
    Trainer(**QUIET).validate(model, data, verbose=False)
    assert any("collapsed" in message for message in messages)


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
    with pytest.raises(InputError, match=r"extractor for scoring is missing.*--model\.extractor pixels"):
        Trainer(**QUIET).fit(tiny(classes=None, extractor="inception"), data)
