"""The tokenizers of Marian, M2M-100, NLLB and FSMT, from the files that Transformers keeps them in."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_models.errors import InputError
from lightning_models.files.hub import ModelFiles
from lightning_models.transformer.text.tokenizers import (
    Moses,
    json_splitter,
    read_bpe_codes,
    read_sentencepiece,
    with_continuation_mark,
)
from lightning_models.transformer.text.vocabulary import SIDES, SPECIAL_SYMBOLS, UNK, Vocabulary

_M2M_LANGUAGES = {
    "m2m100": "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi hr "
    "ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps "
    "pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu",
    "wmt21": "en ha is ja cs ru zh de",
}
"""In the order of their ids, which follow the subwords'. The files need not list them."""
_SENTENCEPIECE = "sentencepiece.bpe.model"
_UNUSED = "<unused {}>"
_Sizes = tuple[int, int]


@dataclass
class Tokenizer:
    vocabulary: Vocabulary
    rows: tuple[list[int], list[int]]
    """For each side, their id for each of ours."""
    languages: tuple[str | None, str | None]

    def target_symbol(self, their_id: int) -> str | None:
        return self.vocabulary.target_symbols[self.rows[1].index(their_id)] if their_id in self.rows[1] else None


def _in_our_order(ids: Mapping[str, int], size: int, origin: object) -> tuple[list[str], list[int]]:
    """Our special symbols have fixed ids, so they change places with whatever has those."""
    if (largest := max(ids.values())) >= size or min(ids.values()) < 0:
        raise InputError(
            f"The tokenizer in {origin} has ids up to {largest:,}, but the model has {size:,} rows. Use the files that "
            "were saved with these weights."
        )
    named = {index: symbol for symbol, index in ids.items()}
    symbols, rows = [named.get(index, _UNUSED.format(index)) for index in range(size)], list(range(size))
    for place, special in enumerate(SPECIAL_SYMBOLS):
        if special in ids:
            other = symbols.index(special)
            for column in (symbols, rows):
                column[place], column[other] = column[other], column[place]  # type: ignore[assignment]
        elif place:  # Marian does without `<s>`.
            raise InputError(f"The tokenizer in {origin} has no {special}. Use the files that came with the model.")
    return symbols, rows


def _tokenizer(
    files: ModelFiles,
    ids: tuple[Mapping[str, int], Mapping[str, int]],
    sizes: _Sizes,
    languages: tuple[str | None, str | None],
    controls: Iterable[str] = (),
    **parts: Any,
) -> Tokenizer:
    (source, source_rows), (target, target_rows) = (
        _in_our_order(own, size, files.source) for own, size in zip(ids, sizes, strict=True)
    )
    unused = (
        symbol for own, symbols in zip(ids, (source, target), strict=True) for symbol in symbols if symbol not in own
    )
    hidden = list(dict.fromkeys([SPECIAL_SYMBOLS[UNK], *controls, *unused]))  # Transformers does not write `<unk>`.
    return Tokenizer(Vocabulary(source, target, control_symbols=hidden, **parts), (source_rows, target_rows), languages)


def _added_tokens(files: ModelFiles, options: Mapping[str, Any]) -> dict[str, int]:
    listed = {token["content"]: int(index) for index, token in options.get("added_tokens_decoder", {}).items()}
    return listed or files.json("added_tokens.json", optional=True)


def _marian(files: ModelFiles, config: Mapping[str, Any], sizes: _Sizes) -> Tokenizer:
    options = files.json("tokenizer_config.json", optional=True)
    source = files.json("vocab.json")
    added = {symbol: index for symbol, index in _added_tokens(files, options).items() if symbol not in source}
    source |= added
    target = files.json("target_vocab.json") if options.get("separate_vocabs") else source
    tokens = {match[1]: symbol for symbol in source if (match := re.fullmatch(r">>(\S+)<<", symbol))}
    models = [read_sentencepiece(files.get(f"{side}.spm"))[0] for side in SIDES]
    return _tokenizer(
        files,
        (source, target),
        sizes,
        (options.get("source_lang"), options.get("target_lang")),
        [*tokens.values(), *added],
        sentencepiece=models[0],
        target_sentencepiece=models[1],
        language_symbols={"source": tokens} if tokens else {},
    )


def _m2m_100(files: ModelFiles, config: Mapping[str, Any], sizes: _Sizes) -> Tokenizer:
    """NLLB has the same network, and another tokenizer."""
    options = files.json("tokenizer_config.json", optional=True)
    named = options.get("tokenizer_class") or config.get("tokenizer_class") or ""
    if named.startswith("Nllb") or files.find("vocab.json") is None:
        return _nllb(files, options, sizes)
    # SMaLL-100's files name M2M-100's tokenizer, and a fine-tuned copy lacks its own one, but has its depths.
    depths = config.get("encoder_layers"), config.get("decoder_layers")
    if named not in ("", "M2M100Tokenizer") or depths == (12, 3) or files.find("tokenization_small100.py"):
        raise InputError(
            f"{files.source} is SMaLL-100, or another model that places its language tokens otherwise than M2M-100, "
            "so it would write the wrong language. Import M2M-100 itself, or NLLB."
        )
    ids, codes = files.json("vocab.json"), _M2M_LANGUAGES[options.get("language_codes", "m2m100")].split()
    more = {f"__{code}__": len(ids) + place for place, code in enumerate(codes)}
    added = _added_tokens(files, options).items()
    more |= {x: index for x, index in added if x not in ids and x not in more and index not in more.values()}
    tokens = {symbol[2:-2]: symbol for symbol in more if re.fullmatch(r"__\w+__", symbol)}
    return _tokenizer(
        files,
        (ids | more, ids | more),
        sizes,
        (options.get("src_lang") or "en", options.get("tgt_lang")),
        more,
        sentencepiece=read_sentencepiece(files.get(_SENTENCEPIECE))[0],
        language_symbols=dict.fromkeys(SIDES, tokens),
    )


def _nllb(files: ModelFiles, options: Mapping[str, Any], sizes: _Sizes) -> Tokenizer:
    if options.get("legacy_behaviour"):
        raise InputError(
            f"The tokenizer in {files.source} puts the language last (legacy_behaviour), which is not how NLLB was "
            "trained. Set that to false in tokenizer_config.json, unless the model was fine-tuned so."
        )
    described = files.json("tokenizer.json", optional=True)
    ids, parts = dict(described["model"]["vocab"]) if described else {}, dict[str, Any]()
    added = {token["content"]: token["id"] for token in described.get("added_tokens", ())}
    if path := files.find(_SENTENCEPIECE) if described else files.get(_SENTENCEPIECE):
        model, pieces = read_sentencepiece(path)
        own = {symbol: index for index, symbol in enumerate([*SPECIAL_SYMBOLS, *pieces[3:]])}
        if not described or own | added == ids | added:  # The model that it was trained with, and no further package.
            ids, parts = own, {"sentencepiece": model}
    if not parts:
        json_splitter(text := json.dumps(described | {"post_processor": None}, ensure_ascii=False))
        parts = {"tokenizer_json": text}
    added = added or _added_tokens(files, options) or _listed_special_tokens(files, options, len(ids))
    tokens = {symbol: symbol for symbol in added if re.fullmatch(r"[a-z]{3}_[A-Z][a-z]{3}\w*", symbol)}
    if not tokens:
        raise InputError(f"The tokenizer in {files.source} lists no languages. Add the model's tokenizer.json.")
    languages = options.get("src_lang") or "eng_Latn", options.get("tgt_lang")
    symbols = dict.fromkeys(SIDES, tokens)
    return _tokenizer(files, (ids | added, ids | added), sizes, languages, added, language_symbols=symbols, **parts)


def _listed_special_tokens(files: ModelFiles, options: Mapping[str, Any], first_id: int) -> dict[str, int]:
    """The oldest folders give the languages in order, without their ids."""
    listed = files.json("special_tokens_map.json", optional=True) | {name: x for name, x in options.items() if x}
    codes = listed.get("additional_special_tokens") or listed.get("extra_special_tokens") or ()
    return {x if isinstance(x, str) else x["content"]: first_id + place for place, x in enumerate(codes)}


def _fsmt(files: ModelFiles, config: Mapping[str, Any], sizes: _Sizes) -> Tokenizer:
    options = files.json("tokenizer_config.json", optional=True)
    source_lang, target_lang = options.get("langs") or config["langs"]
    source, target = (
        {x if x in SPECIAL_SYMBOLS else with_continuation_mark(x): index for x, index in files.json(name).items()}
        for name in ("vocab-src.json", "vocab-tgt.json")
    )
    lowercase = bool(options.get("do_lower_case"))
    moses = Moses(source_lang, target_lang, True, escape=True, lowercase=lowercase, normalize_punctuation=True)
    codes = read_bpe_codes(files.get("merges.txt"))
    return _tokenizer(files, (source, target), sizes, (source_lang, target_lang), bpe_codes=codes, moses=moses)


READERS: dict[str, Callable[[ModelFiles, Mapping[str, Any], _Sizes], Tokenizer]] = {
    "marian": _marian,
    "m2m_100": _m2m_100,
    "fsmt": _fsmt,
}
"""By the `model_type` in `config.json`."""
