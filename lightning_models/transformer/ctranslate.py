"""Writing a model for CTranslate2."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lightning_models.extras import require
from lightning_models.transformer.decoding import Search
from lightning_models.transformer.network import Decoder, Encoder, TransformerNetwork
from lightning_models.transformer.vocabulary import EOS, PAD, SPECIAL_SYMBOLS, Vocabulary


def _array(tensor: Tensor) -> Any:
    return tensor.detach().float().cpu().numpy()


def _fill_linears(specs: list[Any], *layers: nn.Linear) -> None:
    for spec, layer in zip(specs, layers, strict=True):
        spec.weight = _array(layer.weight)
        if layer.bias is not None:
            spec.bias = _array(layer.bias)


def _fill_norm(spec: Any, norm: nn.LayerNorm) -> None:
    spec.gamma, spec.beta = _array(norm.weight), _array(norm.bias)


def _stack(kind: Any, stack: Encoder | Decoder, network: TransformerNetwork) -> Any:
    sizes, has_norm = network.architecture, isinstance(stack.norm, nn.LayerNorm)
    spec = kind(len(stack.layers), sizes.heads, pre_norm=sizes.norm == "pre", no_final_norm=not has_norm)
    embeddings = spec.embeddings[0] if isinstance(stack, Encoder) else spec.embeddings
    embeddings.weight = _array(stack.embedding.tokens.weight)
    spec.position_encodings.encodings = _array(stack.embedding.positions[PAD + 1 :])
    if isinstance(stack.norm, nn.LayerNorm):
        _fill_norm(spec.layer_norm, stack.norm)
    layer: Any
    for theirs, layer in zip(spec.layer, stack.layers, strict=True):
        _fill_linears(theirs.self_attention.linear, layer.self_attention.query_key_value, layer.self_attention.out)
        _fill_norm(theirs.self_attention.layer_norm, layer.self_attention_norm)
        _fill_linears(
            [theirs.ffn.linear_0, theirs.ffn.linear_1], layer.feed_forward.expand, layer.feed_forward.contract
        )
        _fill_norm(theirs.ffn.layer_norm, layer.feed_forward_norm)
        if isinstance(stack, Decoder):
            cross = layer.cross_attention
            _fill_linears(theirs.attention.linear, cross.query, cross.key_value, cross.out)
            _fill_norm(theirs.attention.layer_norm, layer.cross_attention_norm)
    return spec


def write_ctranslate2(network: TransformerNetwork, vocabulary: Vocabulary, search: Search, folder: Path) -> None:
    """Fill `folder` with the model, its tokenizer's files, and `settings.json` with how to use both."""
    specs = require("ctranslate2.specs", "ctranslate2")
    decoder = _stack(specs.TransformerDecoderSpec, network.decoder, network)
    _fill_linears([decoder.projection], network.output)
    spec = specs.TransformerSpec(_stack(specs.TransformerEncoderSpec, network.encoder, network), decoder)
    spec.register_source_vocabulary(vocabulary.source_symbols)
    spec.register_target_vocabulary(vocabulary.target_symbols)
    spec.config.add_source_eos, spec.config.decoder_start_token = True, SPECIAL_SYMBOLS[EOS]
    spec.validate()
    spec.optimize()
    spec.save(str(folder))
    if vocabulary.sentencepiece is not None:
        (folder / "sentencepiece.model").write_bytes(vocabulary.sentencepiece)
    if vocabulary.bpe_codes is not None:
        (folder / "bpe.codes").write_text(vocabulary.bpe_codes + "\n", encoding="utf-8")
    options = {"beam_size": search.beam, "length_penalty": 0 if search.unnormalized else search.lenpen}
    settings = {"translate_batch": options, "moses": vocabulary.moses and asdict(vocabulary.moses)}
    (folder / "settings.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
