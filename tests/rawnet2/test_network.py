import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning import Trainer
from safetensors.torch import load_file

from lightning_models import InputError, RawNet2
from lightning_models.checkpoints.importing import only_parameters
from lightning_models.rawnet2 import Architecture, RawNet2Network
from lightning_models.rawnet2.batch import Crops
from lightning_models.rawnet2.convert import original as converter
from lightning_models.rawnet2.network import peaks
from lightning_models.rawnet2.network.front import EnergyFront
from lightning_models.rawnet2.windows import cut_windows
from tests.commands import load, run
from tests.kits.sound import hum, save
from tests.rawnet2.parity import QUIET, UNRECORDED, close

TINY = {"window": 400, "sinc_filters": 4, "sinc_taps": 33, "channels": [4, 6], "gru_size": 5, "embedding_size": 5}


@pytest.fixture
def folder(reference):
    return reference / "parity/rawnet2"


def test_the_published_keys_select_the_published_forward_pass(folder):
    model = RawNet2.from_original(folder / "weights_published_layout.safetensors", **UNRECORDED).eval()
    case = load_file(folder / "case.safetensors")
    close(model(case["waveform"]), case["published_layout_embedding"])
    close(model.network.logits(model(case["waveform"])), case["published_layout_logits"])


def test_a_default_that_contradicts_the_weights_is_logged_and_refused_when_used(folder, messages):
    model = RawNet2.from_original(folder / "weights.safetensors")
    assert any("overlap=11810" in message and "sinc_taps=251" in message for message in messages)
    with pytest.raises(InputError, match=r"overlap.*11,810.*9,000"):
        model.embed(np.ones(100))


@pytest.mark.slow
def test_the_ports_file_continues_with_its_optimiser_and_speakers_in_order(folder, tmp_path):
    weights = load_file(folder / "weights.safetensors")
    parameters = only_parameters(weights)
    groups = [[name for name in parameters if ("bn" in name) == is_norm] for is_norm in (False, True)]
    states = {n: {"step": 5, "exp_avg": x, "exp_avg_sq": x**2, "max_exp_avg_sq": x**2} for n, x in parameters.items()}
    optimizer = {"state": states, "param_groups": [{"params": group} for group in groups]}
    torch.save({"epoch": 1, "model": {f"module.{n}": x for n, x in weights.items()}, "optimizer": optimizer}, "port.pt")
    original, _ = converter.read(tmp_path / "port.pt", {})
    assert len(original.optimizer_states) == len(parameters)
    assert all(
        torch.equal(state["exp_avg"], original.weights[name]) for name, state in original.optimizer_states.items()
    )

    said = run("import", "rawnet2", "port.pt", "new.ckpt", "--overlap", 1800, "--sinc_taps", 51).succeeded().err
    assert "trials" in said and torch.load("new.ckpt")["global_step"] == 5
    for number in range(16):
        save(tmp_path / f"data/s{number // 2}/{number}", hum(number, 2000), 16_000)
    fit = ["fit", "--ckpt_path", "new.ckpt", "--data.data_dir", "data", "--trainer.max_steps", 6, "--model.previews=0"]
    run(*fit).refused("7 speakers", "init_from")
    for path in (tmp_path / "data/s7").iterdir():
        path.unlink()
    run(*fit, "--trainer.default_root_dir", "run").succeeded()
    assert all(state["step"] == 6 for state in load("run")["optimizer_states"][0]["state"].values())


def test_windows_are_the_originals_however_the_recording_arrives():
    random = np.random.default_rng(0)
    for length in [*range(1, 40), *random.integers(40, 200, 20)]:
        window, overlap = 10, int(random.integers(0, 10))
        blocks = np.split(np.arange(length), np.sort(random.integers(length + 1, size=random.integers(6))))
        windows = list(cut_windows(blocks, window, overlap))
        count = (length - overlap) // (window - overlap) + 1 if length > window else 1
        starts = [index * (window - overlap) for index in range(count - 1)] + [max(length - window, 0)]
        assert np.array_equal(windows, (np.array(starts)[:, None] + np.arange(window)) % length)


def test_band_peaks_are_a_convolution_and_a_maximum(monkeypatch):
    monkeypatch.setattr(peaks, "_PEAKS_AT_ONCE", 16)
    torch.manual_seed(0)
    for length, half in np.random.default_rng(0).integers([80, 1], [200, 35], (12, 2)).tolist():
        waveform, left = torch.randn(3, length), torch.randn(4, 1, half + 1, requires_grad=True)
        waveform[1] = 0
        filters, weights = torch.cat([left, left[..., :-1].flip(2)], 2), torch.randn(3, (length - 2 * half) // 3, 4)
        ours = peaks.band_peaks(waveform.requires_grad_(), filters)
        plain = F.max_pool1d(F.conv1d(waveform[:, None], filters).abs(), 3).mT
        results = [(x, torch.autograd.grad(x, (waveform, left), weights, retain_graph=True)) for x in (ours, plain)]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_filters_are_designed_in_float32_under_autocast():
    filters = RawNet2Network(Architecture(**TINY)).front.filters
    with torch.autocast("cpu"):
        designed = filters()
    assert torch.equal(designed, filters())


def test_the_energy_front_sees_a_tone_steadily_and_only_in_its_band():
    front = EnergyFront(Architecture(sinc_filters=20, sinc_taps=401), hop=37)
    energy = front(torch.sin(torch.arange(4000.0) * 2 * math.pi * 1100 / 16_000)[None])[0]
    band = int((front.filters.low < 1100).sum()) - 1
    assert (energy.argmax(1) == band).all() and energy[:, band].std() < 1e-2
    assert energy[:, band].min() - energy[:, -1].max() > 15


def test_the_margin_widens_only_the_labels_angle_and_never_turns_back():
    network = RawNet2Network(Architecture(**TINY | {"embedding_size": 2, "loss": "aam"}), speakers=2)
    network.classifier.weight.data = 3 * torch.eye(2)
    angles = torch.linspace(0.1, math.pi, 50)
    embeddings = 5 * torch.stack([angles.cos(), angles.sin()], dim=1)
    logits = network.logits(embeddings, torch.zeros(50, dtype=torch.long), margin=0.3, scale=2)
    close(logits[:40, 0], 2 * (angles[:40] + 0.3).cos())
    close(logits[:, 1], 2 * angles.sin())
    assert (logits[:, 0].diff() < 0).all()


def test_the_margin_rises_between_its_steps(monkeypatch):
    model, margins, logits = RawNet2(**TINY, loss="aam", margin=0.4, margin_steps=(1, 3)), [], RawNet2Network.logits
    model.make_network({"speakers": ["a", "b"], "named": True})
    monkeypatch.setattr(RawNet2Network, "logits", lambda *args: margins.append(args[3]) or logits(*args))
    Trainer(max_steps=5, **QUIET).fit(model, iter([Crops(torch.randn(2, 400), torch.arange(2))] * 5))
    assert margins == [0, 0, 0.2, 0.4, 0.4]


def test_the_default_network_has_the_originals_size():
    assert sum(parameter.numel() for parameter in RawNet2Network(speakers=6112).parameters()) == 13_379_378
