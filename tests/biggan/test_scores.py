import json
import zlib

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from safetensors.torch import load_file, save_file

from lightning_models import BigGAN, InputError
from lightning_models.biggan import Extractor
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
