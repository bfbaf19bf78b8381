"""The filters round the flows, the energy distance, and how a stream gathers its chunks."""

import numpy as np
import pytest
import torch

from lightning_models import WaveGlow, kernels
from lightning_models.kernels import fourier
from lightning_models.waveglow import synthesis
from lightning_models.waveglow.loss import energy_distance
from lightning_models.waveglow.network import shaping
from tests.commands import assert_same_weights, load, run
from tests.kits import kit_for
from tests.kits.sound import hum

FEATURES = {"n_fft": 64, "win_length": 50, "hop_length": 20, "n_mels": 3}
SHAPED = ["--model.shaping", "true", "--model.objective", "energy"]


@pytest.fixture(params=[None, 4], ids=["upsampler", "encoder"])
def model(request):
    torch.manual_seed(0)
    model = WaveGlow(
        features=FEATURES,
        mel_format="raw",
        flows=2,
        layers=3,
        channels=6,
        group=4,
        encoder_channels=request.param,
        shaping=True,
    )
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def test_products_give_what_the_fourier_transform_gives(monkeypatch):
    frames, gains = torch.randn(2, 3, 20), torch.rand(2, 3, 11)
    expected = kernels.power_spectrum(frames), kernels.filter_frames(frames, gains)
    monkeypatch.setattr(fourier, "has_fft", lambda _: False)
    torch.testing.assert_close((kernels.power_spectrum(frames), kernels.filter_frames(frames, gains)), expected)


def test_a_filter_is_a_gain_on_the_short_time_spectrum():
    signal, log_gains, window = torch.randn(1, 400), torch.randn(1, 21, 41), torch.hann_window(80)
    spectrum = torch.stft(signal, 80, 20, window=window, pad_mode="constant", return_complex=True)
    expected = torch.istft(spectrum * log_gains.mT.exp(), 80, 20, window=window)
    found = shaping.filtered(signal.view(1, -1, 4), log_gains).flatten(1)
    torch.testing.assert_close(found[:, 40:-40], expected[:, 40:-40])


def test_an_untrained_network_has_the_mels_spectrum():
    model, audio = WaveGlow(flows=2, layers=1, channels=2, encoder_channels=2, shaping=True), hum(0, 9000, 22_050)
    mel = model.mel(audio)
    result = model.vocode(mel, seed=3)
    assert (model.mel(result[:9000]) - mel).abs().mean() < 0.6


def test_encoding_undoes_filters_that_change_slowly():
    model, z = WaveGlow(flows=2, layers=1, channels=2, encoder_channels=2, shaping=True), torch.randn(1, 8, 1280)
    mel = torch.linspace(-3, -6, 80)[None, :, None] + torch.linspace(0, 1, 40)
    found = model(model.network.inverse(z, mel), mel).z
    assert (found - z)[..., 200:-200].std() < 0.15


def test_training_export_and_any_chunks_give_the_same_audio(model):
    random = np.random.default_rng(0)
    for frames in (1, 2, 4, 7, 40, 71):
        mel, z = torch.randn(1, 3, frames) - 4, synthesis.seeded_noise(0, 1.0, 4)(5 * frames)
        whole, cuts = model.vocode(mel), np.sort(random.integers(frames + 1, size=frames // 2)).tolist()
        torch.testing.assert_close(model.network.inverse(z.mT, mel), whole)
        torch.testing.assert_close(synthesis.FoldedNetwork(model.network).at_once(mel, z.view(1, frames, 20)), whole)
        for gather in (1, 9):
            torch.testing.assert_close(
                torch.cat(list(model.stream(mel.tensor_split(cuts, -1), gather=gather)), -1), whole
            )


@pytest.mark.parametrize(
    "settings", [{}, {"encoder_channels": 2}, {"shaping": True}, {"shaping": True, "encoder_channels": 2}]
)
def test_gathering_takes_few_passes_and_does_not_delay_the_first_sound(settings):
    model = WaveGlow(features=FEATURES, mel_format="raw", flows=3, layers=3, channels=2, group=4, **settings)
    mel, read = torch.randn(3, 200) - 4, []
    one_pass = synthesis.Synthesis(synthesis.FoldedNetwork(model.network), synthesis.seeded_noise(0, 1.0, 4))
    needed = next(count for count in range(1, 200) if one_pass.push(mel[None, :, :1], False).numel())
    stream = model.stream(read.append(chunk) or chunk for chunk in mel.split(1, 1))
    assert len(next(stream)) and len(read) == needed
    assert len(list(stream)) < 9 and len(list(model.stream(mel.split(1, 1), gather=1))) > 150


def test_the_energy_distance_prefers_the_right_spectrum_and_draws_that_differ():
    torch.manual_seed(0)
    features, (target, *draws) = WaveGlow(flows=1, channels=2, layers=1).features, torch.randn(3, 1, 8000) / 10
    right = energy_distance(torch.stack(draws), target, features)
    for wrong in (
        torch.stack(draws) * 2,
        torch.stack(draws).diff(prepend=torch.zeros(2, 1, 1)),
        torch.stack(draws[:1] * 2),
    ):
        assert energy_distance(wrong, target, features) > right
    silence = torch.zeros(2, 1, 300, requires_grad=True)
    energy_distance(silence, torch.zeros(1, 300), features).backward()
    assert silence.grad.isfinite().all()


@pytest.fixture
def flags(tmp_path):
    kit = kit_for("waveglow")
    kit.write_data(tmp_path / "data")
    return [*kit.flags(tmp_path / "data"), *SHAPED, "--trainer.default_root_dir"]


@pytest.mark.slow
def test_the_energy_objective_learns_and_resumes_exactly(flags):
    run("fit", *flags, "whole", "--trainer.max_steps", 30).succeeded()
    losses = []
    for steps in (1, 30):
        run("fit", *flags, "parts", "--trainer.max_steps", steps).succeeded()
        losses.append(load("parts")["callbacks"]["Scores"]["latest"]["scores"]["val/loss"])
    assert_same_weights(load("whole"), load("parts"))
    assert losses[1] < 0.96 * losses[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "more"),
    [
        ("simulated", []),
        ("cpu", ["--trainer.precision=bf16-true"]),
        ("cpu", ["--trainer.precision=bf16-mixed", "--model.recompute=true"]),
    ],
)
def test_it_trains_on_other_devices_and_precisions(flags, device, more):
    run("fit", *flags, "plain", "--trainer.max_steps", 2).succeeded()
    run("fit", *flags, "other", "--trainer.max_steps", 2, *more, device=device).succeeded()
    plain, other = (load(name)["callbacks"]["Scores"]["latest"]["scores"]["val/loss"] for name in ("plain", "other"))
    assert other == pytest.approx(plain, rel=0.1)


@pytest.mark.slow
def test_the_onnx_graph_has_the_filters(model):
    import onnxruntime

    model.export("model.onnx", "onnx")
    for frames in (2, 30):
        mel, z = torch.randn(1, 3, frames) - 4, synthesis.seeded_noise(0, 1.0, 4)(5 * frames).view(1, frames, 20)
        (audio,) = onnxruntime.InferenceSession("model.onnx").run(None, {"mel": mel.numpy(), "noise": z.numpy()})
        torch.testing.assert_close(torch.from_numpy(audio), model.vocode(mel), atol=1e-4, rtol=1e-3)
