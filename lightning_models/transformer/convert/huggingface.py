"""Reading a Marian, M2M-100, NLLB or FSMT model as Hugging Face Transformers saves it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_models.checkpoints.importing import named_tensors, settle
from lightning_models.checkpoints.pickles import read_inert
from lightning_models.core.reporting import first_few, say, warn
from lightning_models.errors import InputError
from lightning_models.files.hub import ModelFiles, is_repository_name
from lightning_models.files.kinds import kind_of
from lightning_models.transformer.convert import fairseq_weights as layout
from lightning_models.transformer.convert.huggingface_vocabulary import READERS, Tokenizer
from lightning_models.transformer.convert.imported import Imported
from lightning_models.transformer.network.layers import position_table
from lightning_models.transformer.text.directions import Direction, Directions

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_OTHER_ENDINGS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
_ACTIVATIONS = {"relu": "relu", "swish": "swish", "silu": "swish", "gelu": "gelu", "gelu_python": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate"), "gelu_tanh")
_COMMON = {"encoder_attention_heads": 16, "decoder_attention_heads": 16, "max_position_embeddings": 1024}
_COMMON |= {"decoder_start_token_id": 2, "scale_embedding": True}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "marian": {"activation_function": "gelu", "scale_embedding": False, "decoder_start_token_id": 58100},
    "m2m_100": {"activation_function": "relu", "attention_dropout": 0.1},
    "fsmt": {"activation_function": "relu", "num_beams": 5, "max_length": 200, "forced_eos_token_id": 2},
}
"""What Transformers takes where `config.json` is silent."""
_DEFAULTS["marian"]["forced_eos_token_id"] = 0
_NOT_APPLIED = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "typical_p", "num_beam_groups"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "min_p"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "sequence_bias", "exponential_decay_length_penalty")),
}
"""Generation settings that we lack, with the values at which they do nothing."""


def locate(source: str | os.PathLike[str], given: Mapping[str, Any]) -> ModelFiles | None:
    """The files of a folder or a repository. None if `source` is some other program's file."""
    path, name = Path(source), Path(source).as_posix()
    if path.is_dir():
        return ModelFiles(path)
    if path.is_file():
        is_theirs = path.name.startswith(("model.", "model-0", "pytorch_model", "config.json"))
        files = ModelFiles(path.parent)
        return files if is_theirs and "model_type" in files.json("config.json", optional=True) else None
    is_local = "/" not in name or path.suffix.lower() in _OTHER_ENDINGS or not is_repository_name(name)
    return None if is_local else ModelFiles(name, **{key: given[key] for key in _HUB_OPTIONS if key in given})


def read(files: ModelFiles, given: Mapping[str, Any]) -> Imported:
    if isinstance(files.source, Path) and (file := files.find("model.bin")) and (other := kind_of(file)):
        raise InputError(f"{file} is {other}, which we do not read. Give the model that it was converted from.")
    if isinstance(files.source, Path) and files.find("config.json") is None:
        raise InputError(
            f"{files.source} has no config.json. Give a folder of Transformers, or a fairseq checkpoint's file."
        )
    config = files.json("config.json")
    if (kind := str(config.get("model_type"))) not in READERS:
        raise InputError(f"{files.source} holds a model of type {kind}. Give one of Marian, M2M-100, NLLB or FSMT.")
    config = _COMMON | _DEFAULTS[kind] | config
    if config["activation_function"] not in _ACTIVATIONS:
        raise InputError(
            f"{files.source} has activation_function {config['activation_function']}. We compute "
            f"{', '.join(_ACTIVATIONS)}."
        )
    generation = files.json("generation_config.json", optional=True) or config
    generation = {name: value for name, value in generation.items() if value is not None}

    weights = _weights(files, kind, config)
    tokenizer = READERS[kind](files, config, (len(weights[layout.SOURCE_TABLE]), len(weights[layout.TARGET_TABLE])))
    _reorder_rows(weights, tokenizer)
    determined = _architecture(weights, config, kind)
    start = tokenizer.target_symbol(generation.get("decoder_start_token_id", config["decoder_start_token_id"]))
    if start not in (starts := {"</s>": "eos", "<s>": "bos", "<pad>": "pad"}):
        raise InputError(f"{files.source} starts decoding from {start!r}, and we only from </s>, <s> or <pad>.")
    determined["variant.start_token"] = starts[start]
    if given.get("tie_embeddings") == "none":  # Equal tables may go their own ways.
        del determined["tie_embeddings"]

    languages = _languages(tokenizer, generation, given)
    recorded: dict[str, Any] = {
        name: config[name] for name in ("dropout", "attention_dropout", "activation_dropout") if name in config
    }
    recorded |= _search(files, generation, tokenizer)
    if determined["positions"] != "learned":
        recorded["max_positions"] = config["max_position_embeddings"]
    given = {name: x for name, x in given.items() if name not in (*_HUB_OPTIONS, "source_lang", "target_lang")}
    settings = settle(files.source, determined=determined, assumed={}, given=given, recorded=recorded)
    return Imported(settings, weights, tokenizer.vocabulary, languages)


def _stored_tensors(files: ModelFiles) -> dict[str, Tensor]:
    for name in _WEIGHT_FILES:
        index = {} if files.find(name) else files.json(f"{name}.index.json", optional=True)
        if index or files.find(name):
            tensors: dict[str, Tensor] = {}
            for shard in sorted({*index["weight_map"].values()}) if index else [name]:
                with (path := files.get(shard)).open("rb") as stream:
                    if stream.read(23) == b"version https://git-lfs":
                        raise InputError(f"{path} is only a pointer to the weights. Fetch them with `git lfs pull`.")
                tensors |= named_tensors(read_inert(path, "a file of weights"))
            return tensors
    raise InputError(
        f"{files.source} has neither {' nor '.join(_WEIGHT_FILES)}, nor an index of shards. Add the weights."
    )


def _weights(files: ModelFiles, kind: str, config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Their names are nearly fairseq's. Of tied tables, a file may hold any one, and stale copies of the others."""
    stored = {name.removeprefix("model."): tensor for name, tensor in _stored_tensors(files).items()}
    names = ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head", "decoder.output_projection")
    shared, source, target, head, projection = (stored.pop(f"{name}.weight", None) for name in names)
    bias, weights = stored.pop("final_logits_bias", None), layout.convert(layout.without_markers(stored))
    choices = {
        layout.SOURCE_TABLE: (source, shared, target, head, projection),
        layout.TARGET_TABLE: (target, shared, head, projection, source),
        layout.OUTPUT_TABLE: (head, projection, target, shared, source),
    }
    if config.get("tie_word_embeddings", kind != "fsmt"):
        if config.get("share_encoder_decoder_embeddings", kind != "fsmt"):
            choices = dict.fromkeys(choices, (shared, source, target, head, projection))
        choices[layout.OUTPUT_TABLE] = choices[layout.TARGET_TABLE]
    weights |= {name: x for name, tables in choices.items() for x in reversed(tables) if x is not None}
    if not {*choices, layout.FIRST_FEED_FORWARD} <= weights.keys():
        raise InputError(f"The weights in {files.source} are not those of a {kind} model. Copy or download it again.")
    if kind == "marian":
        weights[layout.OUTPUT_BIAS] = torch.zeros(len(weights[layout.OUTPUT_TABLE])) if bias is None else bias.flatten()
    return weights


def _reorder_rows(weights: dict[str, Tensor], tokenizer: Tokenizer) -> None:
    sides = {layout.SOURCE_TABLE: 0, layout.TARGET_TABLE: 1, layout.OUTPUT_TABLE: 1, layout.OUTPUT_BIAS: 1}
    for name in weights.keys() & sides.keys():
        if (rows := tokenizer.rows[sides[name]]) != sorted(rows):
            weights[name] = weights[name][rows]


def _architecture(weights: dict[str, Tensor], config: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """Tables of positions are taken out of `weights`, unless training has changed them."""
    layout_name, dim = "marian" if kind == "marian" else "sinusoidal", weights[layout.SOURCE_TABLE].shape[1]
    names = [f"network.{stack}.embedding.positions.weight" for stack in ("encoder", "decoder")]
    tables = {name: F.pad(weights.pop(name), (0, 0, 2 * (kind == "marian"), 0)) for name in names if name in weights}
    is_fixed = all(
        torch.allclose(table[2:], position_table(layout_name, len(table) - 2, dim)[2:], rtol=0, atol=4e-3)
        for table in tables.values()
    )
    weights |= {} if is_fixed else tables
    heads, decoder_heads = config["encoder_attention_heads"], config["decoder_attention_heads"]
    return layout.architecture_settings(weights, norms_first=False) | {
        "positions": layout_name if is_fixed else "learned",
        "heads": heads,
        "variant.decoder_heads": None if decoder_heads == heads else decoder_heads,
        "variant.activation": _ACTIVATIONS[config["activation_function"]],
        "variant.scale_embedding": config["scale_embedding"],
        "variant.output_bias": kind == "marian",
    }


def _languages(tokenizer: Tokenizer, generation: Mapping[str, Any], given: Mapping[str, Any]) -> list[str] | None:
    tokens, (source, target) = tokenizer.vocabulary.language_symbols, tokenizer.languages
    if "target" in tokens and "forced_bos_token_id" in generation:
        forced = tokenizer.target_symbol(generation["forced_bos_token_id"])
        target = next((code for code, symbol in tokens["target"].items() if symbol == forced), target)
    asked = Direction(given.get("source_lang"), given.get("target_lang"))
    if "target" in tokens and not (asked.target_lang or target):
        raise InputError("This model has many languages. Give source_lang and target_lang; both can be changed later.")
    directions = Directions(tokenizer.vocabulary, [Direction(source, target)])
    chosen = directions.choose(asked)
    if not directions.vocabulary_for(chosen).starts["source"] and tokens:
        listed = first_few([*tokens["source"].values()])
        say(f"This model has several targets. Choose one with target_lang, or start lines with its token: {listed}.")
    return [chosen.source_lang, chosen.target_lang] if chosen.source_lang and chosen.target_lang else None


def _search(files: ModelFiles, generation: Mapping[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """Their lengths count the start token, and ours neither that nor `</s>`."""
    get, is_forced = generation.get, "forced_eos_token_id" in generation
    settings = {
        "beam": get("num_beams", 1),
        "lenpen": float(get("length_penalty", 1)),
        "min_len": get("min_new_tokens", max(get("min_length", 0) - 1, 0)),
        "no_repeat_ngram_size": get("no_repeat_ngram_size", 0),
        "beam_rules.stop": "early" if get("early_stopping") is True else "heuristic",
        "beam_rules.at_limit": "forced" if is_forced else "cut",
        "beam_rules.renormalize": bool(get("renormalize_logits")),
        "no_early_stop": get("early_stopping") == "never" and get("num_beams", 1) > 1 and not get("do_sample"),
    }
    # With no length given, Transformers stops after 20 tokens, which no translator is meant to. Our limit stays.
    if (longest := get("max_new_tokens", get("max_length", 0) - 1)) > 0:
        settings |= {"max_len_a": 0.0, "max_len_b": longest - is_forced}
    if get("do_sample"):
        settings |= {"sampling": True, "sampling_topk": get("top_k", 50) or None}
        settings |= {"sampling_topp": float(get("top_p", 1)), "sampling_temperature": float(get("temperature", 1))}
    lacking = [name for name, idle in _NOT_APPLIED.items() if (get(name) or idle) != idle]
    if any([*map(tokenizer.target_symbol, ids)] != ["<pad>"] for ids in get("bad_words_ids", ())):
        lacking.append("bad_words_ids")
    if "forced_bos_token_id" in generation and "target" not in tokenizer.vocabulary.language_symbols:
        raise InputError(
            f"{files.source} forces a first token that is no language's, which we cannot do. Remove "
            "forced_bos_token_id from its settings, and give that token to `translate` in `prefixes`."
        )
    if lacking:
        warn(f"These generation settings of {files.source} are not applied: {', '.join(lacking)}.")
    return settings
