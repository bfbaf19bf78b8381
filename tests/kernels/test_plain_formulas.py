"""Each network computes a plain statement of its formula. None of this needs the reference data."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.plain import biggan, postnet, rawnet2, waveglow
from lightning_models import BigGAN, PostNet, WaveGlow
from lightning_models.rawnet2 import Architecture, RawNet2Network
from tests.transformer.conftest import tiny_network

FEATURES = {"n_fft": 64, "win_length": 50, "hop_length": 20, "n_mels": 3}


def shaken(network):
    torch.manual_seed(0)
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return network


def assert_same_values_and_gradients(network, tuned, plain):
    results = [(x, torch.autograd.grad(x.sin().sum(), list(network.parameters()))) for x in (tuned, plain)]
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


def plain_transformer(weights, source, previous, heads, pre_norm):
    """Vaswani et al., from the weights' names alone."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        standard = (x - x.mean(2, keepdim=True)) / (x.var(2, correction=0, keepdim=True) + 1e-5).sqrt()
        return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attend(name, x, memory, allowed):
        if memory is None:
            parts = linear(f"{name}.query_key_value", x).chunk(3, 2)
        else:
            parts = linear(f"{name}.query", x), *linear(f"{name}.key_value", memory).chunk(2, 2)
        query, key, value = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in parts)
        scores = (query @ key.mT / query.shape[3] ** 0.5).masked_fill(~allowed, -torch.inf)
        return linear(f"{name}.out", (scores.softmax(3) @ value).transpose(1, 2).flatten(2))

    def feed_forward(name, x):
        return linear(f"{name}.contract", linear(f"{name}.expand", x).relu())

    def stack(side, ids, blocks):
        x = weights[f"{side}.embedding.tokens.weight"][ids]
        half = x.shape[2] // 2
        angles = (2 + torch.arange(ids.shape[1]))[:, None] * 10_000 ** -(torch.arange(half) / (half - 1))
        x = x * x.shape[2] ** 0.5 + torch.cat([angles.sin(), angles.cos()], 1)
        for layer in range(2):
            for part, (block, *context) in blocks.items():
                name = f"{side}.layers.{layer}.{part}"
                x = x + block(name, norm(f"{name}_norm", x) if pre_norm else x, *context)
                x = x if pre_norm else norm(f"{name}_norm", x)
        return norm(f"{side}.norm", x) if pre_norm else x

    real, past = (source != 1)[:, None, None], torch.ones(previous.shape[1], previous.shape[1]).tril() > 0
    memory = stack("encoder", source, {"self_attention": (attend, None, real), "feed_forward": (feed_forward,)})
    blocks = {"self_attention": (attend, None, past), "cross_attention": (attend, memory, real)}
    return stack("decoder", previous, blocks | {"feed_forward": (feed_forward,)}) @ weights["output.weight"].T


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_transformer(norm):
    network, source, previous = (
        shaken(tiny_network(norm=norm)),
        torch.randint(4, 23, (3, 7)),
        torch.randint(4, 23, (3, 5)),
    )
    source[1, 4:] = 1
    expected = plain_transformer(dict(network.named_parameters()), source, previous, 2, norm == "pre")
    assert_same_values_and_gradients(network, network(source, previous), expected)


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


def test_rawnet2s_filters_and_classifier():
    sizes = Architecture(window=400, sinc_filters=4, sinc_taps=33, channels=(4, 6), gru_size=5, embedding_size=5)
    network, time = shaken(RawNet2Network(sizes, speakers=3)), torch.arange(-16, 17) / 16_000
    low = 50 + network.front.filters.low.abs()[:, None]
    high = (low + 50 + network.front.filters.band.abs()[:, None]).clamp(max=8000)
    band_pass = (high * torch.sinc(2 * high * time) - low * torch.sinc(2 * low * time)) / (high - low)
    rise = 0.54 - 0.46 * torch.cos(2 * torch.pi * torch.linspace(0, 33 / 2 - 1, 16) / 33)  # Half a Hamming window.
    torch.testing.assert_close(
        network.front.filters()[:, 0], band_pass * torch.cat([rise, torch.ones(1), rise.flip(0)])
    )
    embeddings = torch.randn(2, 5)
    expected = F.linear(10 * embeddings / embeddings.norm(dim=1, keepdim=True), *network.classifier.parameters())
    torch.testing.assert_close(network.logits(embeddings), expected)


@pytest.mark.parametrize("conditioning", ["per_layer", "shared", "hierarchical", "deep"])
@pytest.mark.parametrize("training", [True, False])
def test_biggan(conditioning, training):
    sizes = {"resolution": 32, "g_channels": 2, "d_channels": 2, "g_attention": [16], "d_attention": [16], "z_size": 8}
    sizes |= {"deep": True} if conditioning == "deep" else {"conditioning": conditioning}
    model = shaken(BigGAN(classes=3, **sizes)).double().train(training)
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
