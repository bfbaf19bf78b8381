"""Each export runs in its own runtime, at other shapes than it was traced with, and gives what we give."""

import json
import sys
from pathlib import Path

import ctranslate2
import numpy as np
import onnxruntime
import pytest
import sentencepiece
import torch

from lightning_models import BigGAN, InputError, PostNet, RawNet2, Transformer, WaveGlow, kernels
from lightning_models.checkpoints.loading import with_weights
from lightning_models.datamodules.transformer.builtin import number_words
from lightning_models.rawnet2 import RawNet2Network
from lightning_models.transformer import TransformerNetwork, Vocabulary
from lightning_models.transformer.text.subwords import learn_subwords
from lightning_models.waveglow.synthesis import seeded_noise
from tests.commands import call, run


@torch.no_grad()
def _shaken(model):
    """New layers are often zero or the identity, which any export would match."""
    torch.manual_seed(0)
    for name, value in model.state_dict().items():
        if value.is_floating_point() and "filters" not in name:
            value.add_(torch.rand_like(value) / 2 if "running_var" in name else torch.randn_like(value) / 20)
    return model.eval()


def _in_onnx_runtime(model):
    model.export("model.onnx", "onnx")
    assert str(Path(__file__).parents[2]).encode() not in Path("model.onnx").read_bytes()
    session = onnxruntime.InferenceSession("model.onnx")
    facts = {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}
    return lambda **inputs: torch.from_numpy(session.run(None, {k: v.numpy() for k, v in inputs.items()})[0]), facts


def _assert_close(found, expected):
    torch.testing.assert_close(found, expected.detach(), rtol=0, atol=2e-4 * float(expected.detach().abs().max()))


@pytest.mark.slow
@pytest.mark.parametrize("encoder_channels", [None, 8])
def test_waveglow_in_onnx_runtime(encoder_channels):
    model = _shaken(WaveGlow(flows=2, early_every=1, layers=2, channels=8, encoder_channels=encoder_channels))
    vocode, facts = _in_onnx_runtime(model)
    for batch, frames in ((1, 1), (3, 14)):
        mel = torch.empty(batch, 80, frames).uniform_(-9, -1)
        noise = seeded_noise(5, 0.7, 8)(32 * frames).view(1, frames, 256).repeat(batch, 1, 1)
        _assert_close(vocode(mel=mel, noise=noise), model.vocode(mel, sigma=0.7, seed=5))
    assert facts["features"]["sample_rate"] == 22_050


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"gru_cell": "parakeet", "skip_channels": 8}], ids=str)
def test_the_postnet_in_onnx_runtime(options, caplog):
    model = _shaken(PostNet(channels=8, bank_size=2, highway_layers=1, **options))
    magnitudes, _ = _in_onnx_runtime(model)
    assert not [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    for mel in (torch.rand(1, 1, 80), torch.rand(3, 37, 80)):
        _assert_close(magnitudes(mel=mel), model(mel))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"energy_hop": 40, "pooling": "statistics"}], ids=str)
def test_rawnet2_in_onnx_runtime(options):
    settings = {"window": 800, "overlap": 0, "sinc_filters": 8, "sinc_taps": 65, "channels": [8, 12], "gru_size": 8}
    weights = RawNet2Network(RawNet2(**settings | options).architecture).state_dict(prefix="network.")
    model = _shaken(with_weights(RawNet2, settings | options, {"speakers": [], "named": False}, weights, ""))
    embed, facts = _in_onnx_runtime(model)
    for windows in (torch.randn(1, 800), torch.randn(5, 800)):
        _assert_close(embed(waveform=windows), model.embed(list(windows)))
    if options:
        longer = torch.randn(3, 2111)
        _assert_close(embed(waveform=longer), model.network(longer))
    assert facts == {"sample_rate": 16_000, "window": 800, "overlap": 0, "threshold": None}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"g_attention": [16]}, {"deep": True, "g_depth": 1}], ids=str)
def test_biggans_generator_in_onnx_runtime(options):
    model = _shaken(BigGAN(classes=["cat", "dog", "ship"], resolution=32, g_channels=4, d_channels=4, **options))
    generate, facts = _in_onnx_runtime(model)
    for labels in (torch.tensor([2]), torch.arange(5) % 3):
        z = torch.randn(len(labels), model.architecture.latent_size)
        _assert_close(generate(z=z, labels=labels), model.sample(labels, z=z))
    assert facts == {"classes": ["cat", "dog", "ship"]}


@pytest.mark.parametrize(
    "options",
    [
        {"tie_embeddings": "all"},
        {"norm": "pre", "attention_bias": False, "tie_embeddings": "none"},
        {"norm": "pre", "final_norm": "encoder", "positions": "learned"},
    ],
    ids=str,
)
def test_the_transformer_in_ctranslate2_with_its_tokenizer(options, tmp_path):
    pairs = number_words("test")[:200]
    vocabulary = Vocabulary.from_sentencepiece(learn_subwords([text for pair in pairs for text in pair], 90))
    settings = {"dim": 16, "ffn_dim": 32, "heads": 2, "encoder_layers": 2, "decoder_layers": 2, "beam": 1, **options}
    network = TransformerNetwork(Transformer(**settings).architecture, *[len(vocabulary.source_symbols)] * 2)
    assets = {"vocabulary": vocabulary.to_plain(), "languages": None}
    model = _shaken(with_weights(Transformer, settings, assets, network.state_dict(prefix="network."), ""))
    model.export("exported", "ctranslate2")

    translator = ctranslate2.Translator("exported")
    tokenizer = sentencepiece.SentencePieceProcessor("exported/sentencepiece.model")
    sources, targets = zip(*pairs[:5], strict=True)
    scored = translator.score_batch(*(tokenizer.encode(list(side), out_type=str) for side in (sources, targets)))
    encoded = vocabulary.encode(sources, "source"), vocabulary.encode(targets, "target")
    for theirs, source, target in zip(scored, *encoded, strict=True):
        logits = model(torch.tensor([source]), torch.tensor([target[-1:] + target[:-1]]))[0]
        _assert_close(torch.tensor(theirs.log_probs), logits.log_softmax(1)[np.arange(len(target)), target])
    assert json.loads((tmp_path / "exported/settings.json").read_text())["translate_batch"]["beam_size"] == 1


@pytest.mark.slow
def test_a_format_that_a_model_lacks_a_missing_extra_and_a_taken_name_are_explained(monkeypatch, tmp_path):
    model = PostNet(channels=8, bank_size=2)
    model.save_checkpoint("model.ckpt")
    export = "export", "--ckpt_path", "model.ckpt", "--format"
    run(*export, "ctranslate2", "--output", "out").refused("onnx", "safetensors")
    run(*export, "safetensors", "--output", "out.bin").refused("out.bin", ".safetensors")
    run(*export, "onnx", "--output", "model.ckpt").refused("model.ckpt")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match=r"pip install '\.\[onnx\]'"):
        model.export("out.onnx", "onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model.ckpt"]


def _export_under_the_newer_tf32_flags():
    holders = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    torch.backends.fp32_precision, holders[1].fp32_precision = "tf32", "ieee"
    with kernels.exact_convolutions(torch.device("cuda")):  # As for a model on a GPU.
        _in_onnx_runtime(WaveGlow(flows=1, layers=1, channels=2, encoder_channels=2))
        assert [holder.fp32_precision for holder in holders] == ["tf32", "ieee", "ieee"]
    assert [holder.fp32_precision for holder in holders] == ["tf32", "ieee", "tf32"]


@pytest.mark.slow
def test_onnx_export_works_under_the_newer_tf32_flags_and_leaves_them():
    call(_export_under_the_newer_tf32_flags).succeeded()
