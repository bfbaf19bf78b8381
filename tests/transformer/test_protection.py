"""A translation has exactly its source's numbers, placeholders and marks, and no others."""

import random
import re
from collections import Counter
from pathlib import Path

import pytest
from pytorch_lightning import Trainer

from lightning_models import Transformer
from lightning_models.datamodules import TransformerDataModule
from lightning_models.transformer import Vocabulary, learn_vocabulary
from lightning_models.transformer.convert.fairseq_vocabulary import with_tokenizer
from lightning_models.transformer.documents.rule import Sentence, audit, mended
from lightning_models.transformer.documents.spans import find_spans
from lightning_models.transformer.search.searcher import Searcher, Translation
from lightning_models.transformer.text.vocabulary import SPECIAL_SYMBOLS
from tests.transformer.conftest import TINY
from tests.transformer.test_documents import SENTENCES

QUIET = {"logger": False, "enable_progress_bar": False}
PARTS = [
    *("12", "6", "1,250", "2 m", "20 €", "20 %", "≥", "+49 30 1234567", "%s", "%d", "%zu", "%.*s", "%2$s", "{}", "{x}"),
    *("src/main.c", "-f", "v1.4.0-rc2", "0.72.x", "東", "Иван", "😀", "<br>", "'%s'", "(7)"),
]
_TOKENS = re.compile(r"%[\d$.*z]*[sdu]|\{\w*\}|</?\w+>|\d+|[≥€%東😀]|Иван|src/main\.c|-f\b")
_ARGUMENTS = re.compile(r"%[.*z]*[sdu]|\{\}")


def sentence(text):
    return Sentence(text, find_spans(text))


def random_lines(seed, count):
    draw, lines = random.Random(seed), []
    for _ in range(count):
        words = " ".join(draw.sample(SENTENCES, draw.choice([1, 1, 2]))).split()
        words = [*map(draw.choice([str, str, str.upper, str.title]), words)]
        for place in sorted(draw.sample(range(len(words)), draw.randint(0, 4)), reverse=True):
            words.insert(place, draw.choice(PARTS))
        lines.append(" ".join(words))
    return lines


def assert_rule(line, text):
    """By patterns of its own, and not by the product's."""
    assert Counter(_TOKENS.findall(text)) == Counter(_TOKENS.findall(line)), (line, text)
    assert _ARGUMENTS.findall(text) == _ARGUMENTS.findall(line), (line, text)
    assert all(part in text for part in PARTS[2:-2] if f" {part} " in line), (line, text)


@pytest.mark.slow
def test_a_trained_model_keeps_the_rule(original):
    lines = random_lines(0, 40)
    for line, found in zip(lines, original[1].translate_nbest(lines, nbest=2, spell_numbers=False), strict=True):
        for translation in found:
            assert_rule(line, translation.text)


@pytest.mark.parametrize("seed", range(2))
def test_a_model_that_drops_repeats_swaps_and_invents_keeps_it_too(seed, monkeypatch):
    draw, lines = random.Random(seed), random_lines(seed, 100)
    model = Transformer(**TINY, vocabulary=learn_vocabulary([*SENTENCES, "0123456789 XYZ KQ %"] * 5, 600))

    def careless(searcher, sources, prefixes=None):
        lists = []
        for words in (searcher.vocabulary.decode(ids, "source").split() for ids in sources):
            for _ in range(draw.randint(1, 3)):
                place, glue = draw.randrange(len(words) + 1), draw.choice(["", " "])
                own = "".join(words[place : place + 1])
                words[place : place + 1] = [
                    glue.join(draw.sample([own, draw.choice([own, "", "Z6", "7", "%s", "<b>"])], 2))
                ]
            draw.choice([words.reverse, words.copy, words.copy])()
            lists.append([Translation(" ".join(" ".join(words).split()))])
        return lists

    monkeypatch.setattr(Searcher, "translate", careless)
    texts = model.translate(lines, spell_numbers=False)
    for line, text in zip(lines, texts, strict=True):
        assert_rule(line, text)
    assert sum(line == text for line, text in zip(lines, texts, strict=True)) < 25


@pytest.mark.parametrize(
    ("source", "text", "holds"),
    [
        ("A boy is 12.", "Ein Junge hat 122.", False),
        ("6 people eat.", "Z6 Personen essen.", False),
        ("6 people eat.", "6 Personen essen 6.", False),
        ("Two men sit.", "2 Männer sitzen.", False),
        ("A man sits.", "Ein <b>Mann sitzt 😀.", False),
        ("A man is 2 m tall.", "Ein Mann ist 2 groß.", False),
        ("got %s on line %d", "in Zeile %d kam %s", False),
        ("got %1$s on line %2$d", "in Zeile %2$d kam %1$s", True),
        ("The 3rd man of the 1990s.", "Der 3. Mann der 1990er.", True),
        ("It costs 20 dollars.", "Es kostet 20 $.", True),
        ("A way in and out.", "Ein Ein- und -ausgang.", True),
        ("Two men come in January.", "1月に2人の男性が来る。", True),
    ],
)
def test_the_audit_and_the_plain_mending(source, text, holds):
    assert audit(sentence(source), text).holds == holds
    assert audit(sentence(source), found := mended(sentence(source), text)).holds and (found == text) == holds


def test_a_stand_in_that_becomes_a_word_leaves_no_trace(monkeypatch):
    """The model writes 2 as "Zwei", and as itself too once there is a 3."""
    model = Transformer(
        **TINY, vocabulary=learn_vocabulary([*SENTENCES, "0 1 2 3 4 5 6 7 8 9 X Y Z Zwei men"] * 5, 600)
    )

    def translate(searcher, sources, prefixes=None):
        texts = (searcher.vocabulary.decode(ids, "source").replace("men", "Männer") for ids in sources)
        return [[Translation(re.sub("%d|2", "Zwei 2" if "3" in text else "Zwei", text))] for text in texts]

    def token_scores(searcher, sources, targets):
        words = [searcher.vocabulary.target_symbols[token] for token in targets[0]]
        return [[-9.0 * ("Zwei" in x and "2" not in searcher.vocabulary.decode(ids)) for x in words] for ids in sources]

    monkeypatch.setattr(Searcher, "translate", translate)
    monkeypatch.setattr(Searcher, "token_scores", token_scores)
    (plain,), (forced,) = model.translate_nbest(["%d men sit.", "%d men sit on %u."])
    assert (plain.text, plain.mended) == ("%d Männer sit.", False)
    assert "Zwei" not in forced.text and forced.text.startswith("%d Männer") and forced.mended


def test_a_mended_line_is_reported(fairseq_model, messages):
    lists = fairseq_model.translate_nbest(["A man sits.", "A man sits.", "%d men sit."])
    assert [best.mended for (best,) in lists] == [False, False, True] and messages[-1].endswith(" 3.")


def test_capitals_and_title_case_give_the_ordinary_translation(original):
    _, model = original
    plain = model.translate(SENTENCES)
    assert model.translate([line.title() for line in SENTENCES]) == plain
    found = model.translate([line.upper() for line in SENTENCES])
    assert all(map(str.isupper, found)) and [*map(str.lower, found)] == [*map(str.lower, plain)]
    assert model.translate(["A MAN rides a bike."]) == [plain[0].replace("Mann", "MANN")]
    assert "<b>MANN</b>" in model.translate(["A <b>MAN</b> RIDES A BIKE."])[0]
    assert model.translate([SENTENCES[0].upper()], normalize_case=False) != found[:1]


def test_a_line_keeps_its_indentation(fairseq_model):
    (plain,) = fairseq_model.translate(SENTENCES[:1])
    assert fairseq_model.translate([f"\t  {SENTENCES[0]} ", "  42", " "]) == [f"\t  {plain}", "  42", ""]


def test_scoring_follows_predict_except_in_an_import(fairseq_model):
    fairseq_model.save_checkpoint("model.ckpt")
    lines = [" ".join(SENTENCES), "A man with {name} sits on a bench."]

    def bleu(documents, **as_predicted):
        model = Transformer.load_from_checkpoint("model.ckpt", **documents)
        pairs = list(zip(lines, model.translate(lines, **as_predicted), strict=True))
        return round(
            Trainer(**QUIET).test(model, TransformerDataModule(test_pairs=pairs), verbose=False)[0]["test/bleu"]
        )

    assert bleu({"documents": {}}) == bleu({"documents": {"split_sentences": False}}) == 100 > bleu({})
    assert bleu({}, split_sentences=False, protect_spans=False) == 100


@pytest.mark.parametrize(
    ("words", "line", "symbols"),
    [
        ("1 2 3 17", "17 3 1", "17 3 1"),
        ("w1 w2 w3", "w3 w1", "w3 w1"),
        ("a dog, runs. it's", "it's a dog,", "it's a dog,"),
        ("a dog , runs . &apos;s it", "It's a dog.", "it &apos;s a dog ."),
    ],
)
def test_a_model_of_whole_words_translates_raw_text(words, line, symbols, monkeypatch):
    dictionary = [*SPECIAL_SYMBOLS, *words.split()]
    vocabulary = with_tokenizer(Vocabulary(dictionary, dictionary), [Path()], ["en", "en"])
    assert (vocabulary.moses is not None) == ("&" in words)
    seen = []
    monkeypatch.setattr(
        Searcher, "translate", lambda _, ids, prefixes: [[Translation(str(seen.append(x)))] for x in ids]
    )
    Transformer(**TINY, vocabulary=vocabulary).translate([line])
    assert [dictionary[token] for token in seen[0][:-1]] == symbols.split()
