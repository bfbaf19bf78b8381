"""Reading a checkpoint of fairseq, or of NVIDIA's fork of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_models.checkpoints.format import RECORD
from lightning_models.checkpoints.importing import OptimizerStates, named_tensors, settle
from lightning_models.checkpoints.pickles import Inert, read_inert
from lightning_models.core.reporting import warn
from lightning_models.core.settings import local_path
from lightning_models.errors import InputError
from lightning_models.transformer.convert import fairseq_weights as layout
from lightning_models.transformer.convert.fairseq_training import OldRun
from lightning_models.transformer.convert.fairseq_vocabulary import (
    find_dictionary,
    placeholder_symbols,
    read_dictionary,
    with_tokenizer,
)
from lightning_models.transformer.convert.imported import Imported
from lightning_models.transformer.network.architecture import Architecture
from lightning_models.transformer.text.vocabulary import SIDES, SPECIAL_SYMBOLS, Vocabulary

_SECTIONS = ("distributed_training", "dataset", "task", "criterion", "optimization", "optimizer", "lr_scheduler")
_SWITCHES = (
    *("no_token_positional_embeddings", "layernorm_embedding", "cross_self_attention"),
    *("no_cross_attention", "adaptive_input", "adaptive_softmax_cutoff", "base_layers", "char_inputs"),
    *("scale_attn", "scale_heads", "scale_fc", "scale_resids", "prepend_bos", "append_source_id"),
)
"""Options that we compute only when they are off."""
_ALIKE = ("normalize_before", "learned_pos")
"""And those that must be the same in the encoder and the decoder."""
_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "swish": "swish",
}
_STORED_SETTINGS = {
    "max_positions": "max_target_positions",
    "dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "activation_dropout": "activation_dropout",
}
_TEXT_OPTIONS = ("source_lang", "target_lang", "source_dict", "target_dict", "data_dir", "tokenizer", "moses")


@dataclass
class Original(Imported):
    """With the state of its training."""

    run: OldRun
    optimizer_states: OptimizerStates


def read(path: Path, given: Mapping[str, Any]) -> Original:
    """Read a checkpoint, or safetensors under the originals' names, with the vocabulary's files beside it."""
    contents = read_inert(path)
    contents = contents if isinstance(contents, dict) else {}
    if RECORD in contents:
        raise InputError(f"{path} is already a lightning-models checkpoint. Use it as it is.")
    stored = layout.without_markers(named_tensors(contents.get("model", contents)))
    options, weights = _options(contents), layout.convert(stored)
    if not {layout.SOURCE_TABLE, layout.TARGET_TABLE, layout.FIRST_FEED_FORWARD} <= weights.keys():
        kind = f", but a {options['arch']}" if "arch" in options else ""
        raise InputError(f"{path} holds no fairseq Transformer{kind}. Give a checkpoint of fairseq or NVIDIA's fork.")
    _refuse_other_architectures(path, options)
    weights.setdefault(layout.OUTPUT_TABLE, weights[layout.TARGET_TABLE])

    text = {name: given.get(name) for name in _TEXT_OPTIONS}
    given = {name: value for name, value in given.items() if name not in text}
    codes = [text[name] or options.get(name) for name in ("source_lang", "target_lang")]
    languages = [str(code) for code in codes] if all(codes) else None
    rows = len(weights[layout.SOURCE_TABLE]), len(weights[layout.TARGET_TABLE])
    vocabulary = _vocabulary(_folders(path, text["data_dir"], options), contents, languages, rows, text)

    run = OldRun(contents, options, layout.is_nvidias(stored))
    norms_first = options.get("encoder_normalize_before", given.get("norm") == "pre")
    determined = layout.architecture_settings(weights, norms_first)
    optimizer_states = run.optimizer_states(stored, determined["tie_embeddings"])
    if "encoder_attention_heads" in options:
        determined["heads"] = heads = options["encoder_attention_heads"]
        if options.get("decoder_attention_heads", heads) != heads:
            determined["variant.decoder_heads"] = options["decoder_attention_heads"]
    if "activation_fn" in options:
        determined["variant.activation"] = _ACTIVATIONS[options["activation_fn"]]
    if options.get("no_scale_embedding"):
        determined["variant.scale_embedding"] = False
    if given.get("tie_embeddings") == "none":  # Equal tables may go their own ways.
        del determined["tie_embeddings"]
    recorded = {ours: options[theirs] for ours, theirs in _STORED_SETTINGS.items() if theirs in options}
    assumed = {name: getattr(Architecture, name) for name in ("heads", *_STORED_SETTINGS) if name not in recorded}
    recorded |= run.model_settings(rows[1])
    settings = settle(path, determined=determined, assumed=assumed, given=given, recorded=recorded)
    return Original(settings, weights, vocabulary, languages, run, optimizer_states)


def _as_plain(value: Any, depth: int = 10) -> Any:
    """An `argparse.Namespace`, or one of OmegaConf's nodes, as what it holds."""
    if depth and isinstance(value, Inert) and isinstance(state := value.state, dict):
        return _as_plain(next((state[key] for key in ("_content", "_val") if key in state), state), depth - 1)
    if depth and isinstance(value, dict):
        return {name: _as_plain(item, depth - 1) for name, item in value.items()}
    return [_as_plain(item, depth - 1) for item in value] if depth and isinstance(value, list) else value


def _options(contents: Mapping[str, Any]) -> dict[str, Any]:
    """The training command's options, which lie in `args` or in the sections of `cfg`."""
    config = _as_plain(contents.get("cfg")) or {}
    options: dict[str, Any] = {}
    # The model's section may be a copy of the whole command line, from before the other sections were settled.
    sections = [
        ("args", _as_plain(contents.get("args"))),
        *((name, config.get(name)) for name in ("model", *_SECTIONS)),
    ]
    for name, section in sections:
        values = dict(section) if isinstance(section, dict) else {}
        for stack in ("encoder", "decoder", "quant_noise"):  # Hydra configs nest these.
            if isinstance(nested := values.get(stack), dict):
                values |= {f"{stack}_{key}": value for key, value in nested.items()}
        # A Hydra config may still hold a reference to another section.
        options |= {key: value for key, value in values.items() if value is not None and "${" not in str(value)[:2]}
        if values.get("_name"):
            options[name] = values["_name"]
    if "relu_dropout" in options and not options.get("activation_dropout"):
        options["activation_dropout"] = options["relu_dropout"]
    return options


def _refuse_other_architectures(path: Path, options: Mapping[str, Any]) -> None:
    if (activation := options.get("activation_fn", "relu")) not in _ACTIVATIONS:
        raise InputError(f"{path} was trained with activation_fn={activation}. We compute {', '.join(_ACTIVATIONS)}.")
    computed: dict[str, Any] = {name: False for name in _SWITCHES if options.get(name)}
    computed |= {f"decoder_{name}": options[f"encoder_{name}"] for name in _ALIKE if f"encoder_{name}" in options}
    if "decoder_embed_dim" in options:
        computed |= dict.fromkeys(("decoder_input_dim", "decoder_output_dim"), options["decoder_embed_dim"])
    for name, value in computed.items():
        if options.get(name, value) != value:
            raise InputError(f"{path} was trained with {name}={options[name]}, and only {value} is computed here.")


def _folders(path: Path, given: str | Path | None, options: Mapping[str, Any]) -> list[Path]:
    """Where dictionaries and tokenizers are sought: beside the checkpoint, and in the run's data folder."""
    if given is not None:
        return [local_path(given), path.parent]
    data = options.get("data")
    name = str(data[0] if isinstance(data, list) and data else data).partition(":")[0]
    # The training command was usually run beside the folder of its checkpoints.
    return [path.parent, *(folder / name for folder in path.absolute().parents[:2] if data)]


def _vocabulary(
    folders: list[Path],
    contents: Mapping[str, Any],
    languages: list[str] | None,
    rows: tuple[int, int],
    text: Mapping[str, Any],
) -> Vocabulary:
    """From the files that `text` names, the checkpoint itself, or `folders`. Without, the model works on ids."""
    found: list[list[str] | None] = []
    for side, key, language, size in zip(SIDES, ("src_dict", "tgt_dict"), languages or (None, None), rows, strict=True):
        inside, given = getattr((contents.get("extra_state") or {}).get(key), "state", None), text[f"{side}_dict"]
        symbols, origin = None, local_path(given) if given else None if inside else find_dictionary(folders, language)
        if origin is not None:
            symbols = read_dictionary(origin)
        elif inside:
            symbols = [*SPECIAL_SYMBOLS, *map(str, inside["symbols"][len(SPECIAL_SYMBOLS) :])]
        if symbols is not None and len(symbols) != size:
            raise InputError(
                f"{origin or 'The stored dictionary'} gives {len(symbols):,} ids, the four special ones included, but "
                f"the model has {size:,}. Use the dictionary that the model was trained with: put it there, or name it "
                f"with {side}_dict."
            )
        found.append(symbols)
    source, target = found
    if source is None or target is None:
        names = " or ".join(f"dict.{language}.txt" for language in languages or ("<source>", "<target>"))
        hint = "data_dir" if languages else "data_dir, source_lang and target_lang"
        warn(f"{folders[0]} lacks {names}, so this model works on ids only, through `generate`. Give {hint}.")
        return Vocabulary(source or placeholder_symbols(rows[0]), target or placeholder_symbols(rows[1]))
    tokenizer = text["tokenizer"] and local_path(text["tokenizer"])
    return with_tokenizer(Vocabulary(source, target), folders, languages, tokenizer, text["moses"])
