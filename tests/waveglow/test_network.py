import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from lightning_models import InputError, WaveGlow, kernels
from lightning_models.waveglow import synthesis
from tests.waveglow import parity

FEATURES = {"n_fft": 64, "win_length": 50, "hop_length": 20, "n_mels": 3}
VARIANTS = {
    "upsampler": {"group": 4, "flows": 3, "early_every": 2},
    "encoder, odd widths": {"group": 5, "flows": 2, "early_every": 1, "encoder_channels": 4, "kernel_size": 5},
}


@pytest.fixture(params=VARIANTS)
def model(request):
    torch.manual_seed(0)
    model = WaveGlow(features=FEATURES, mel_format="raw", layers=3, channels=6, **VARIANTS[request.param])
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def mels(*shape):
    return torch.randn(*shape[:-1], 3, shape[-1]) - 4


def test_inference_and_the_denoiser_are_the_originals(reference):
    folder = reference / "parity/waveglow"
    model, case = WaveGlow.from_original(folder / "weights.safetensors"), load_file(folder / "case.safetensors")
    noise = [case[f"infer.noise.{index}"] for index in range(3)]
    for name, strength in (("infer", 0), ("denoise", 0.1)):
        audio = model.vocode(case["infer.mel"], sigma=0.6, denoise=strength, noise=noise)
        torch.testing.assert_close(audio, case[f"{name}.audio"], atol=2e-5, rtol=1e-5)


def test_recomputing_gives_the_originals_gradients_too(reference):
    parity.check_forward_and_backward(reference / "parity/waveglow", recompute=True)


def test_recomputing_keeps_far_fewer_activations(model):
    def kept():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            model(torch.randn(2, 2000), mels(2, 101))
        return sum(sizes)

    plain, model.network.recompute = kept(), True
    assert kept() < plain / 4


def test_the_upsampler_is_a_transposed_convolution():
    upsampler, mel = WaveGlow(features=FEATURES, flows=1, channels=2, group=4).network.conditioner, mels(2, 7)
    expected = F.conv_transpose1d(mel, upsampler.weight, upsampler.bias, 20)[..., :140]
    torch.testing.assert_close(upsampler(mel.mT), expected.unflatten(2, (-1, 4)).transpose(1, 2).flatten(2))


def test_the_log_determinant_is_the_jacobians_even_when_negative(model):
    model.network.flows[0].mix.data[0] *= -1
    audio, mel = torch.randn(1, 40) / 50, mels(1, 3)
    jacobian = torch.autograd.functional.jacobian(lambda x: model(x[None], mel).z.flatten(), audio[0])
    torch.testing.assert_close(model(audio, mel).log_det[0], jacobian.slogdet().logabsdet, atol=1e-3, rtol=1e-4)


def test_silence_has_a_finite_float32_loss_under_autocast(model):
    audio = torch.zeros(2, 200)
    with torch.autocast("cpu"):
        encoded = model(audio, model.mel(audio))
    encoded.loss().backward()
    assert encoded.log_det.dtype == encoded.z.dtype == torch.float32
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_vocoding_inverts_the_weights_as_they_are_now(model):
    mel, group = mels(1, 9), model.architecture.group
    z = synthesis.seeded_noise(3, 0.5, group)(180 // group).mT
    for _ in range(2):
        audio = model.vocode(mel, sigma=0.5, seed=3)
        torch.testing.assert_close(model.network.inverse(z, mel), audio)
        torch.testing.assert_close(model(audio, mel).z, z, atol=1e-3, rtol=0)
        model.network.flows[0].mix.data *= 1.5
    assert not torch.equal(model.vocode(mel, seed=3), model.vocode(mel, seed=4))


@pytest.mark.parametrize("denoise", [0, 0.5])
def test_any_chunks_join_to_one_call(model, denoise):
    random = np.random.default_rng(0)
    for frames in (1, 2, 5, 40, 41, 70):
        mel = mels(2, frames) if frames % 2 else mels(frames)
        whole, cuts = model.vocode(mel, denoise=denoise), np.sort(random.integers(frames + 1, size=frames // 2))
        for given in (mel.numpy(), iter(mel.tensor_split(cuts.tolist(), dim=-1)), mel.split(1, dim=-1)):
            torch.testing.assert_close(torch.cat(list(model.stream(given, denoise=denoise)), -1), whole)


def test_a_stream_answers_before_its_input_ends_and_leaves_gradients_on(model):
    def endless():
        while True:
            yield mels(4)

    assert len(next(model.stream(endless()))) and torch.is_grad_enabled()


def test_what_is_held_does_not_grow_with_the_length(model, monkeypatch):
    mel, longest, append = mels(400), [], synthesis._Queue.append
    whole = model.vocode(mel)
    monkeypatch.setattr(kernels, "scratch_elements", lambda _: 600)
    monkeypatch.setattr(synthesis._Queue, "append", lambda queue, x: append(queue, x) or longest.append(len(queue)))
    torch.testing.assert_close(model.vocode(mel), whole)
    assert max(longest) < 100


def test_a_padded_batch_gives_what_its_clips_give_alone(model):
    mel = mels(2, 9)
    mel[1, :, 4:] = torch.nan
    audio = model.vocode(mel, lengths=[9, 4], denoise=0.1)
    assert torch.equal(audio[0], model.vocode(mel[0].T, denoise=0.1))
    assert torch.equal(audio[1], F.pad(model.vocode(mel[1, :, :4], denoise=0.1), (0, 100)))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: model.vocode(torch.zeros(7, 9)), "3 bands"),
        (lambda model: model.vocode(mels(2, 9), lengths=[9, 10]), "lengths.*9"),
        (lambda model: model.vocode(mels(2, 9), lengths=[9]), "2.*1.*lengths"),
        (lambda model: model.vocode(mels(9), noise=[torch.zeros(1, 4, 3)]), "shapes"),
        (lambda model: model.vocode(mels(9), sigma=-1), "sigma"),
        (lambda model: list(model.stream([mels(9), mels(2, 9)])), "Chunk 1"),
        (lambda model: model.mel(np.zeros((500, 2))), "2 channels"),
        (lambda model: WaveGlow(features={"hop_length": 257}), "hop_length.*group"),
        (lambda model: WaveGlow(flows=20), "early_every"),
    ],
)
def test_bad_arguments_are_named(model, call, words):
    with pytest.raises(InputError, match=words):
        call(model)


def test_the_default_network_has_the_originals_size():
    assert sum(parameter.numel() for parameter in WaveGlow().parameters()) == 87_879_272
