"""The tuned networks compute what the benchmarks compare them with."""

import pytest
import torch

from benchmarks.plain import biggan, postnet, rawnet2, waveglow
from lightning_models import BigGAN, PostNet, WaveGlow
from lightning_models.rawnet2 import Architecture, RawNet2Network

FEATURES = {"n_fft": 64, "win_length": 50, "hop_length": 20, "n_mels": 3}


def shaken(network):
    torch.manual_seed(0)
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return network


def assert_same_values_and_gradients(network, tuned, plain):
    results = [(x, torch.autograd.grad(x.sin().sum(), list(network.parameters()))) for x in (tuned, plain)]
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


def test_waveglow():
    network = shaken(WaveGlow(features=FEATURES, flows=3, early_every=2, group=4, layers=3, channels=6).network)
    audio, mel, z = torch.randn(2, 100), torch.randn(2, 3, 5), torch.randn(2, 4, 25)
    assert_same_values_and_gradients(network, network(audio, mel).loss(), waveglow.loss(network, audio, mel))
    torch.testing.assert_close(network.inverse(z, mel), waveglow.vocoder(network)(z, mel), atol=1e-4, rtol=1e-4)


def test_postnet():
    network, mel = shaken(PostNet(features=FEATURES, channels=6, bank_size=4).network), torch.rand(2, 9, 3)
    assert_same_values_and_gradients(network, network(mel), postnet.magnitudes(network, mel))
    with torch.no_grad():
        torch.testing.assert_close(network.eval()(mel), postnet.magnitudes(network, mel))


def test_rawnet2():
    sizes = Architecture(window=400, sinc_filters=4, sinc_taps=33, channels=(4, 6), gru_size=5, embedding_size=5)
    network, waveform = shaken(RawNet2Network(sizes)), torch.randn(3, 400)
    assert_same_values_and_gradients(network, network(waveform), rawnet2.embeddings(network, waveform))
    with torch.no_grad():
        torch.testing.assert_close(network.eval()(waveform), rawnet2.embeddings(network, waveform))


@pytest.mark.parametrize("conditioning", ["per_layer", "shared", "hierarchical"])
@pytest.mark.parametrize("training", [True, False])
def test_biggan(conditioning, training):
    sizes = {"resolution": 32, "g_channels": 2, "d_channels": 2, "g_attention": [16], "d_attention": [16], "z_size": 8}
    model = shaken(BigGAN(classes=3, conditioning=conditioning, **sizes)).double().train(training)
    z, images, labels = torch.randn(4, 8).double(), torch.randn(4, 3, 32, 32).double(), torch.tensor([0, 2, 1, 2])
    for network, plain, given in (
        (model.generator, biggan.generate, z),
        (model.discriminator, biggan.discriminate, images),
    ):
        before = {name: tensor.clone() for name, tensor in network.named_buffers()}
        expected = plain(network, given, labels)
        for name, tensor in network.named_buffers():
            tensor.data = before[name]
        assert_same_values_and_gradients(network, network(given, labels), expected)
