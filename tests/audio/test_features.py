import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from lightning_models import InputError
from lightning_models.audio import spectra
from lightning_models.audio.arrays import read_mel
from lightning_models.audio.files import read_audio
from lightning_models.postnet import PostNetFeatures
from lightning_models.waveglow import WaveGlowFeatures


def test_waveglows_mel_is_the_originals(reference):
    case = load_file(reference / "parity/waveglow/case.safetensors")
    torch.testing.assert_close(WaveGlowFeatures().mel(case["frontend.audio"]), case["frontend.mel"], atol=2e-4, rtol=0)


def test_the_post_nets_features_and_griffin_lim_are_the_originals(reference):
    case, features = load_file(reference / "parity/postnet/case.safetensors"), PostNetFeatures()
    mel, magnitude = features.mel_and_magnitude(case["frontend.audio"])
    torch.testing.assert_close([mel.T, magnitude.T], [case["frontend.mel"], case["frontend.mag"]], atol=1e-4, rtol=0)
    audio = features.griffin_lim(case["frontend.mag"].T, iterations=3, power=1.2)
    torch.testing.assert_close(audio, case["griffin_lim.audio"], atol=2e-5, rtol=0)


@pytest.mark.parametrize("features", [WaveGlowFeatures(), PostNetFeatures()], ids=["waveglow", "postnet"])
def test_any_length_gives_the_same_mel_in_blocks_and_under_autocast(features, monkeypatch):
    monkeypatch.setattr(spectra, "_BLOCK_FRAMES", 3)
    hop = features.hop_length
    for length in [1, 2, 3 * hop - 1, 3 * hop, 6 * hop, *np.random.default_rng(0).integers(1, 5000, 10)]:
        audio = torch.randn(2, length) / 10
        with torch.autocast("cpu"):
            mel = features.mel(audio)
        assert mel.shape == (2, 80, 1 + length // hop)
        torch.testing.assert_close(mel, features.mel_and_magnitude(audio)[0], atol=1e-4, rtol=0)


def test_mels_of_other_settings_are_told_from_ours(reference):
    audio = torch.from_numpy(read_audio(reference / "data/ljspeech/wavs/LJ001-0002.wav", 22_050))
    glow, post = WaveGlowFeatures(), PostNetFeatures()
    for features in (glow, post):
        assert not any(features.range_problem(features.mel(audio * gain)) for gain in (0, 0.05, 1, 2))
    mel = glow.mel(audio)
    others = [post.mel(audio), mel / np.log(10), mel * 20 / np.log(10), mel.exp(), (mel - mel.mean()) / mel.std()]
    assert all(map(glow.range_problem, others)) and post.range_problem(mel)


@pytest.mark.parametrize("change", [{"fmax": 12_000}, {"win_length": 2000}, {"hop_length": 0}, {"n_fft": 1025}])
def test_settings_that_do_not_fit_are_refused(change):
    with pytest.raises(InputError, match=next(iter(change))):
        WaveGlowFeatures(**change)


def test_a_mel_file_may_be_transposed_batched_or_of_another_type(tmp_path):
    mel = torch.arange(12.0).view(3, 4)
    torch.save(mel.T.half(), "a.pt")
    torch.save(mel[None].requires_grad_(), "b.pt", _use_new_zipfile_serialization=False)
    np.save("c.npy", mel.T[None].double().numpy())
    assert all(torch.equal(read_mel(tmp_path / name, 3), mel) for name in ("a.pt", "b.pt", "c.npy"))


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (np.zeros((5, 9)), r"\[5, 9\].*3"),
        (np.zeros((2, 3, 9)), "2"),
        (np.zeros((3, 0)), "frames"),
        (np.full((3, 9), np.nan), "NaN"),
        (np.array([{}]), "damaged"),
    ],
)
def test_a_bad_mel_file_is_refused(tmp_path, contents, words):
    np.save("a.npy", contents)
    with pytest.raises(InputError, match=f"a.npy.*{words}"):
        read_mel(tmp_path / "a.npy", 3)
