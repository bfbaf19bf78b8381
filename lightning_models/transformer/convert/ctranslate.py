"""Writing a model for CTranslate2."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lightning_models.core.extras import require
from lightning_models.errors import InputError
from lightning_models.transformer.network.encoder_decoder import Decoder, Encoder, TransformerNetwork
from lightning_models.transformer.search.decoding import Search
from lightning_models.transformer.text.vocabulary import BOS, EOS, PAD, SPECIAL_SYMBOLS, Vocabulary

_ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu_tanh": "GELUTanh", "swish": "SWISH"}
_STARTS = {"eos": EOS, "bos": BOS, "pad": PAD}
_NEVER = -1e4


def _array(tensor: Tensor) -> Any:
    return tensor.detach().float().cpu().numpy()


def _fill_linears(specs: list[Any], *layers: nn.Linear) -> None:
    for spec, layer in zip(specs, layers, strict=True):
        spec.weight = _array(layer.weight)
        if layer.bias is not None:
            spec.bias = _array(layer.bias)


def _fill_norm(spec: Any, norm: nn.LayerNorm) -> None:
    spec.gamma, spec.beta = _array(norm.weight), _array(norm.bias)


def _stack(specs: Any, stack: Encoder | Decoder) -> Any:
    sizes, has_norm = stack.architecture, isinstance(stack.norm, nn.LayerNorm)
    activation = getattr(specs.Activation, _ACTIVATIONS[sizes.variant.activation])
    kind = specs.TransformerEncoderSpec if isinstance(stack, Encoder) else specs.TransformerDecoderSpec
    spec = kind(len(stack.layers), sizes.heads, sizes.norm == "pre", no_final_norm=not has_norm, activation=activation)
    spec.scale_embeddings = sizes.variant.scale_embedding
    embeddings = spec.embeddings[0] if isinstance(stack, Encoder) else spec.embeddings
    embeddings.weight = _array(stack.embedding.tokens.weight)
    spec.position_encodings.encodings = _array(stack.embedding.positions.weight[PAD + 1 :])  # type: ignore[index, union-attr]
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


def _tokenizer_files(vocabulary: Vocabulary) -> dict[str, bytes | str]:
    files = {
        "source.spm" if vocabulary.target_sentencepiece else "sentencepiece.model": vocabulary.sentencepiece,
        "target.spm": vocabulary.target_sentencepiece,
        "tokenizer.json": vocabulary.tokenizer_json,
        "bpe.codes": vocabulary.bpe_codes and vocabulary.bpe_codes + "\n",
    }
    return {name: contents for name, contents in files.items() if contents}


def write_ctranslate2(network: TransformerNetwork, vocabulary: Vocabulary, search: Search, folder: Path) -> None:
    """Fill `folder` with the model, its tokenizer's files, and `settings.json` with how to use both."""
    if not network.is_stock:
        raise InputError(
            "CTranslate2 runs the stock network, and this one has hooks or parts of its own. Merge its adapters, make "
            "its pruning permanent, or export it as safetensors."
        )
    specs = require("ctranslate2.specs", "ctranslate2")
    decoder, variant = _stack(specs, network.decoder), network.architecture.variant
    _fill_linears([decoder.projection], network.output)
    if variant.output_bias:  # Marian's `<pad>` starts every translation, and is not to come again.
        decoder.projection.bias = decoder.projection.bias.copy()
        decoder.projection.bias[PAD] = _NEVER
    spec = specs.TransformerSpec(_stack(specs, network.encoder), decoder)
    spec.register_source_vocabulary(vocabulary.source_symbols)
    spec.register_target_vocabulary(vocabulary.target_symbols)
    spec.config.add_source_eos, spec.config.decoder_start_token = True, SPECIAL_SYMBOLS[_STARTS[variant.start_token]]
    spec.validate()
    spec.optimize()
    spec.save(str(folder))
    for name, contents in _tokenizer_files(vocabulary).items():
        (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    options = {"beam_size": search.beam, "length_penalty": 0 if search.unnormalized else search.lenpen}
    options |= {"no_repeat_ngram_size": search.no_repeat_ngram_size} if search.no_repeat_ngram_size else {}
    settings: dict[str, Any] = {"translate_batch": options, "moses": vocabulary.moses and asdict(vocabulary.moses)}
    for side, ids in vocabulary.starts.items():
        settings |= {f"{side}_prefix": [vocabulary.symbols(side)[index] for index in ids]} if ids else {}
    (folder / "settings.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
