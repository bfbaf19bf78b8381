import numpy as np
import pytest
import torch

from lightning_models import PostNet
from lightning_models.audio import spectra
from lightning_models.audio.files import read_audio
from lightning_models.datamodules.vocoding.builtin import LIBRIVOX
from lightning_models.metrics import STOI
from lightning_models.postnet import inference
from lightning_models.postnet.loss import summed_error

SPEECH = read_audio(LIBRIVOX / "sense_and_sensibility_0880.flac", 16_000)
SMALL = {"channels": 4, "bank_size": 2, "skip_channels": 4}


def speaking(**settings):
    torch.manual_seed(0)
    features = {"sample_rate": 16_000, "n_fft": 1024, "hop_length": 200, "win_length": 800}
    return PostNet(features=features, **SMALL, **{"power": 1, "griffin_lim_iterations": 30} | settings)


@pytest.fixture
def model():
    torch.manual_seed(0)
    features = {"sample_rate": 400, "n_fft": 64, "win_length": 50, "hop_length": 20, "n_mels": 6}
    return PostNet(features=features, griffin_lim_iterations=2, **SMALL)


def test_any_chunks_join_to_the_same_audio(model):
    random = np.random.default_rng(0)
    for frames in (2, 33, 34, 65, 66, 97, 98, 300):
        mel, cuts = torch.rand(2, 6, frames), np.sort(random.integers(frames + 1, size=frames // 3)).tolist()
        whole = torch.cat(list(model.stream(mel)), -1)
        assert whole.shape == (2, 20 * (frames - 1))
        assert torch.equal(torch.cat(list(model.stream(iter(mel[1].tensor_split(cuts, -1))))), whole[1])
    assert not list(model.stream([])) and not list(model.stream(torch.rand(6, 1)))


def test_a_long_mel_is_vocoded_as_it_is_streamed_and_never_held_by_the_network(model):
    mel, seen = torch.rand(6, 2000), []
    model.network.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[1]))
    assert torch.equal(model.vocode(mel), torch.cat(list(model.stream(mel))))
    assert max(seen) < 330


def test_a_short_mel_is_vocoded_at_once(model):
    mel = torch.rand(6, 600)
    magnitude = model.eval()(mel.T.contiguous()[None])[0].T.detach()
    assert torch.equal(model.vocode(mel), model.features.griffin_lim(magnitude, 2, 1.2))


def test_a_stream_answers_before_its_input_ends_and_leaves_the_model_as_it_was(model):
    assert len(next(model.stream(iter(lambda: torch.rand(6, 4), None)))) and torch.is_grad_enabled() and model.training


@pytest.mark.parametrize("settings", [{}, {"match_mel": True, "griffin_lim_momentum": 0.99}], ids=["plain", "fast"])
def test_pieces_have_no_seams(settings, monkeypatch):
    monkeypatch.setattr(inference, "_MOST_FRAMES", 32)
    model = speaking(**settings)
    mel = model.mel(SPEECH)
    apart = torch.cat([model.vocode(mel[:, start : start + 33]) for start in range(0, mel.shape[1] - 1, 32)])
    results = model.vocode(mel), torch.cat(list(model.stream(mel))), apart
    whole, joined, cut = ((model.mel(audio) - mel)[:, 32::32].abs().mean() for audio in results)
    assert joined - whole < 0.2 * (cut - whole)


def test_momentum_and_matching_the_mel_each_sound_better():
    scores = []
    for settings in ({}, {"griffin_lim_momentum": 0.99}, {"griffin_lim_momentum": 0.99, "match_mel": True}):
        model = speaking(**settings)
        audio = model.vocode(model.mel(SPEECH)).numpy()
        scores.append(STOI(16_000).of_clip(audio, SPEECH[: len(audio)]))
    assert scores[0] < scores[1] < scores[2]


def test_a_power_sharpens_matched_amplitudes_too():
    plain, matched = (speaking(power=1.3, match_mel=match_mel) for match_mel in (False, True))
    mel = plain.mel(SPEECH[:20_000])
    one, other = (model.mel(model.vocode(mel)) for model in (plain, matched))
    assert (other - one).abs().mean() < 0.3 * (other - mel).abs().mean()


def test_the_loss_exponent_weighs_peaks_and_low_bins():
    features, target = speaking().features, torch.full((1, 513), 0.5)

    def error(level, place):
        return summed_error(target * level + 0.01 * (torch.arange(513) == place), target * level, features, 0.3)

    assert error(1.5, 9) > error(1, 9) > error(1, 400) > 0
    assert summed_error(target + 0.01, target, features, 0.3) == pytest.approx(0.01, rel=0.03)


def test_a_recording_in_blocks_gives_its_mel(model, monkeypatch):
    monkeypatch.setattr(spectra, "_BLOCK_FRAMES", 9)
    random = np.random.default_rng(0)
    for samples in (1, 19, 340, 341, 2000, 2019):
        audio = torch.randn(samples)
        blocks = audio.tensor_split(np.sort(random.integers(samples + 1, size=9)).tolist())
        torch.testing.assert_close(model.features.mel_of_blocks(blocks), (model.features.mel(audio), samples))
