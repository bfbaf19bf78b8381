"""How well a translator does on documents, spans and terms: `python -m benchmarks.documents CKPT DATA_DIR [SPLIT]`.

DATA_DIR holds `train` and SPLIT (by default `valid`) as two text files each. `benchmarks.catalogues` writes one of
software strings.
"""

import random
import re
import statistics
import sys
from collections import Counter
from pathlib import Path

from benchmarks.measure import seconds
from lightning_models import Transformer
from lightning_models.files.text import read_lines
from lightning_models.metrics import BLEU
from lightning_models.transformer.documents.spans import count_whole, find_spans, positional_placeholders

_WORD = re.compile(r"\w{4,}")
_BARE = {"split_sentences": False, "protect_spans": False, "normalize_case": False}
_SPANS = ["1,250", "https://example.com/a?b=1", "anna@example.org", "{count}", "%s", "😀", "A380", "10:30"]


def _bleu(translations: list[str], references: list[str], caseless: bool = False) -> float:
    metric = BLEU(lowercase=caseless)
    metric.update(translations, references)
    return float(metric.compute())


def _in_fours(lines: list[str]) -> list[str]:
    return [" ".join(lines[start : start + 4]) for start in range(0, len(lines), 4)]


def _drawn_terms(training: list[tuple[str, str]], pairs: list[tuple[str, str]]) -> list[dict[str, str]]:
    """For each pair one source word, with the reference's word that most often comes with it in training (Dice)."""
    words = [[{*_WORD.findall(side)} for side in pair] for pair in training]
    alone = [Counter(word for pair in words for word in pair[side]) for side in (0, 1)]
    together, draw = (
        Counter((one, other) for ours, theirs in words for one in ours for other in theirs),
        random.Random(0),
    )
    terms = []
    for source, reference in pairs:
        dice = {
            (one, other): 2 * together[one, other] / (alone[0][one] + alone[1][other] + 1)
            for one in _WORD.findall(source)
            for other in _WORD.findall(reference)
            if count_whole(one, source.lower()) == 1
        }
        mutual = [
            pair
            for pair, score in dice.items()
            if score > 0.02 and all(score >= x for key, x in dice.items() if key[0] == pair[0] or key[1] == pair[1])
        ]
        terms.append(dict(draw.sample(mutual, min(len(mutual), 2))))
    return terms


def _share_met(terms: list[dict[str, str]], translations: list[str]) -> float:
    met = [count_whole(term, text) > 0 for own, text in zip(terms, translations, strict=True) for term in own.values()]
    return sum(met) / len(met)


def _with_span(sentence: str, draw: random.Random) -> tuple[str, str]:
    words, span = sentence.split(), draw.choice(_SPANS)
    words.insert(draw.randrange(1, max(len(words), 2)), span)
    return " ".join(words), span


def _speed_against_bare(model: Transformer, sources: list[str]) -> float:
    ratios = []
    for _ in range(7):
        ids = seconds(lambda: model.translate(sources, **_BARE))
        ratios.append(ids / seconds(lambda: model.translate(sources)))
    return statistics.median(ratios)


def _own_spans(model: Transformer, sources: list[str], references: list[str]) -> None:
    """The sentences that have spans as they are."""
    pairs = [pair for pair in zip(sources, references, strict=True) if find_spans(pair[0])]
    sources, references = map(list, zip(*pairs, strict=True))
    for name, settings in (("protected", {}), ("by the network alone", _BARE)):
        found = [best for (best,) in model.translate_nbest(sources, **settings)]
        texts = [best.text for best in found]
        broken = sum(
            positional_placeholders(a) != positional_placeholders(b) for a, b in zip(sources, texts, strict=True)
        )
        print(
            f"The {len(pairs):,} with spans of their own, {name}: BLEU {_bleu(texts, references):.2f}, "
            f"{broken:,} with other printf arguments, {sum(best.mended for best in found):,} mended"
        )


def main(checkpoint: str, folder: str, split: str = "valid") -> None:
    model, draw = Transformer.load_from_checkpoint(checkpoint, documents={}), random.Random(0)
    training, pairs = (
        list(zip(*(read_lines(Path(folder, f"{name}.{language}")) for language in model.languages), strict=True))
        for name in ("train", split)
    )
    sources, references = map(list, zip(*pairs, strict=True))
    bare, plain = model.translate(sources, **_BARE), model.translate(sources)
    print(f"Sentences: BLEU {_bleu(plain, references):.2f}, and {_bleu(bare, references):.2f} by the network alone")

    at_once = [source for source, *both in zip(sources, bare, plain, strict=True) if both[0] == both[1]]
    for name, own in ((f"the {len(at_once):,} that need no second try", at_once), ("all", sources)):
        print(f"The speed of {name} is {_speed_against_bare(model, own):.3f} of the network's alone")
    _own_spans(model, sources, references)
    for name, change in (("Ordinary lines", str), ("Capitals", str.upper), ("Title case", str.title)):
        texts = (model.translate([*map(change, sources)], **settings) for settings in ({}, _BARE))
        print(
            "{}: caseless BLEU {:.2f}, and {:.2f} by the network alone".format(
                name, *(_bleu(x, references, True) for x in texts)
            )
        )

    lines, joined = _in_fours(sources), _in_fours(references)
    scores = [_bleu(model.translate(lines, split_sentences=mode), joined) for mode in (True, False)]
    print("Lines of four: BLEU {:.2f} split, {:.2f} whole;".format(*scores), end=" ")
    print(f"{_bleu(_in_fours(plain), joined):.2f} translated apart and joined")

    spanned, spans = zip(*(_with_span(source, draw) for source in sources), strict=True)
    for protect in (True, False):
        texts = model.translate(spanned, protect_spans=protect)
        kept = sum(span in text for span, text in zip(spans, texts, strict=True)) / len(spans)
        rest = [text.replace(span, "") for span, text in zip(spans, texts, strict=True)]
        print(
            f"A span in each, protect_spans={protect}: {kept:.1%} kept, BLEU {_bleu(rest, references):.2f} without it"
        )

    terms = _drawn_terms(training, pairs)
    for name, texts in (("Without", plain), ("With", model.translate(sources, terms=terms))):
        count = sum(map(len, terms))
        print(f"{name} {count:,} terms: {_share_met(terms, texts):.1%} met, BLEU {_bleu(texts, references):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
