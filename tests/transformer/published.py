"""Small models with random weights, written by Transformers itself."""

import json
from dataclasses import dataclass
from pathlib import Path

import sentencepiece
import torch
from safetensors.torch import save_file

ENGLISH = [
    "A man rides a bike down the street.",
    "Two dogs play in the snow, and a child laughs.",
    "The woman's well-known café isn't open today!",
    'A girl says "hello" to her old friend',
    "Some people are sitting on a long bench in the park.",
]
GERMAN = [
    "Ein Mann fährt mit dem Rad die Straße entlang.",
    "Zwei Hunde spielen im Schnee, und ein Kind lacht.",
    "Das bekannte Café der Frau ist heute nicht geöffnet!",
    'Ein Mädchen sagt "hallo" zu ihrer alten Freundin',
    "Einige Leute sitzen auf einer langen Bank im Park.",
]
_SIZES = {"d_model": 24, "encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 40, "decoder_ffn_dim": 32}
_SIZES |= {"encoder_attention_heads": 4, "decoder_attention_heads": 2, "max_position_embeddings": 128}
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]


@dataclass
class Published:
    folder: Path
    model: object
    tokenizer: object
    languages: dict
    generation: dict


def _sentencepiece(path, lines, kind, size=70):
    with path.open("wb") as stream:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines * 5),
            model_writer=stream,
            model_type=kind,
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            minloglevel=2,
        )
    model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    return [model.id_to_piece(index) for index in range(3, len(model))]


def _write_ids(path, symbols):
    path.write_text(json.dumps({symbol: index for index, symbol in enumerate(dict.fromkeys(symbols))}))
    return str(path)


def _marian(library, raw, kind):
    source = _sentencepiece(raw / "source.spm", ENGLISH, "unigram")
    target = _sentencepiece(raw / "target.spm", GERMAN, "unigram")
    tokens, is_apart = [">>deu<<", ">>nld<<"] * (kind == "marian_targets"), kind == "marian_apart"
    # The larger OPUS-MT models have their special symbols in no particular places.
    first = [*source[:7], "</s>", *source[7:20], "<unk>"] if tokens else ["</s>", "<unk>"]
    vocabulary = _write_ids(raw / "vocab.json", [*first, *source, *tokens, *target[: 0 if is_apart else None], "<pad>"])
    options = {"source_lang": "en", "target_lang": "gem" if tokens else "de"}
    size = len(json.loads(Path(vocabulary).read_text()))
    if is_apart:
        padded = [*target, *(f"filler{number}" for number in range(size))][: size - 3]
        own = _write_ids(raw / "target_vocab.json", [*first, *padded, "<pad>"])
        options |= {"separate_vocabs": True, "target_vocab_file": own}
    tokenizer = library.MarianTokenizer(str(raw / "source.spm"), str(raw / "target.spm"), vocabulary, **options)
    end, pad = tokenizer.eos_token_id, tokenizer.pad_token_id
    ids = {"pad_token_id": pad, "decoder_start_token_id": pad, "eos_token_id": end, "forced_eos_token_id": end}
    variant = {"activation_function": "swish", "scale_embedding": True}
    variant = {"share_encoder_decoder_embeddings": False} if is_apart else variant
    model = library.MarianMTModel(library.MarianConfig(vocab_size=size, **_SIZES, **ids, **variant))
    model.final_logits_bias.normal_(std=0.5)
    model.generation_config.update(bad_words_ids=[[pad]], renormalize_logits=not is_apart)
    return model, tokenizer, {"target_lang": "nl"} if tokens else {}, {}


def _m2m(library, raw, kind):
    pieces = _sentencepiece(raw / "sentencepiece.bpe.model", ENGLISH + GERMAN, "bpe", 200)
    if kind == "m2m":
        vocabulary = _write_ids(raw / "vocab.json", [*_SPECIAL, *reversed(pieces)])
        tokenizer = library.M2M100Tokenizer(vocabulary, str(raw / "sentencepiece.bpe.model"), "en", "de")
        languages, size, forced = ("en", "de"), len(pieces) + 4 + 108, tokenizer.get_lang_id("de")
    else:
        languages = "eng_Latn", "deu_Latn"
        tokenizer = library.NllbTokenizer.from_pretrained(
            raw, extra_special_tokens=["eng_Latn", "fra_Latn", "deu_Latn"], src_lang=languages[0], tgt_lang=languages[1]
        )
        size, forced = len(tokenizer) + 2, tokenizer.convert_tokens_to_ids(languages[1])
    model = library.M2M100ForConditionalGeneration(library.M2M100Config(vocab_size=size, **_SIZES))
    return model, tokenizer, {"source_lang": languages[0], "target_lang": languages[1]}, {"forced_bos_token_id": forced}


def _fsmt(library, raw, kind):
    merges = ["t h", "th e</w>", "i n</w>", "e n</w>", "a n", "e r</w>", "i n", "in g</w>", "c h", "e i"]
    (raw / "merges.txt").write_text("".join(f"{merge} 9\n" for merge in merges))
    letters = sorted({*"".join(ENGLISH + GERMAN), *"&;@"} - {" "})
    symbols = [*(merge.replace(" ", "") for merge in merges), *letters, *(f"{letter}</w>" for letter in letters)]
    is_tied = kind == "fsmt_tied"
    target = symbols if is_tied else [*reversed(symbols), "Hund</w>"]
    files = [_write_ids(raw / f"{name}.json", _SPECIAL + own) for name, own in (("src", symbols), ("tgt", target))]
    tokenizer = library.FSMTTokenizer(["en", "de"], *files, str(raw / "merges.txt"), do_lower_case=is_tied)
    sizes = {"src_vocab_size": len(symbols) + 4, "tgt_vocab_size": len(target) + 4}
    config = library.FSMTConfig(**sizes, **_SIZES, tie_word_embeddings=is_tied)
    return library.FSMTForConditionalGeneration(config), tokenizer, {}, {}


KINDS = {
    **dict.fromkeys(["marian", "marian_targets", "marian_apart"], _marian),
    **dict.fromkeys(["m2m", "nllb", "nllb_sentencepiece"], _m2m),
    **dict.fromkeys(["fsmt", "fsmt_tied"], _fsmt),
}


def write(kind, folder):
    import transformers

    (raw := folder / "raw").mkdir()
    torch.manual_seed(0)
    model, tokenizer, languages, generation = KINDS[kind](transformers, raw, kind)
    with torch.no_grad():  # The library's own initial weights are too small for the source to matter.
        for name, weight in model.named_parameters():
            if "embed_positions" not in name:
                weight.normal_(mean=float(name.endswith("norm.weight")), std=0.25)
        output = model.get_output_embeddings().weight
        output[model.config.eos_token_id] *= 1.5
    model.generation_config.update(num_beams=4, max_length=14)
    model.save_pretrained(folder / kind)
    tokenizer.save_pretrained(folder / kind)
    if kind == "nllb_sentencepiece":
        (raw / "sentencepiece.bpe.model").rename(folder / kind / "sentencepiece.bpe.model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / kind)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder / kind)
    return Published(folder / kind, model.eval(), tokenizer, languages, generation)


def nllb_by_hand(folder):
    """The fewest files that make an NLLB folder, with a tokenizer that is set to pad and to truncate."""
    symbols = [*_SPECIAL, *"▁ab</s>", "▁a", "▁ab", "eng_Latn", "deu_Latn"]
    ids = {symbol: index for index, symbol in enumerate(symbols)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    runs = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
    padding = {"direction": "Right", "pad_to_multiple_of": None, "pad_id": 1, "pad_type_id": 0, "pad_token": "<pad>"}
    tokenizer = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "padding": padding | {"strategy": {"Fixed": 20}},
        "added_tokens": [{"id": ids[x], "content": x, **flags} for x in (*_SPECIAL, *symbols[-2:])],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}, runs]},
        "pre_tokenizer": spaces,
        "decoder": spaces,
        "model": {"type": "BPE", "unk_token": "<unk>", "fuse_unk": True, "vocab": ids, "merges": ["▁ a", "▁a b"]},
    }
    config = {"model_type": "m2m_100", "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    for name, contents in (("tokenizer", tokenizer), ("config", config)):
        (folder / f"{name}.json").write_text(json.dumps(contents))
    weights = {"shared.weight": torch.randn(len(ids), 8)}
    for stack, kinds in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        linear = ["fc1", "fc2", *(f"{kind}.{part}_proj" for kind in kinds for part in ("q", "k", "v", "out"))]
        norms = ["final_layer_norm", *(f"{kind}_layer_norm" for kind in kinds)]
        shapes = {f"layers.0.{name}": (8, 8) if name in linear else (8,) for name in linear + norms}
        for name, shape in (shapes | {"layer_norm": (8,)}).items():
            weights |= {f"{stack}.{name}.weight": torch.randn(shape), f"{stack}.{name}.bias": torch.randn(8)}
    save_file(weights, folder / "model.safetensors")
