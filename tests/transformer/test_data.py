import gzip
import random
from pathlib import Path

import numpy as np
import pytest

from lightning_models import InputError
from lightning_models.datamodules import TransformerDataModule
from lightning_models.datamodules.transformer import preparation
from lightning_models.datamodules.transformer.batching import EvaluationBatches, TokenBatches
from lightning_models.datamodules.transformer.builtin import number_words, spell
from lightning_models.datamodules.transformer.corpora import InMemory, OneFile, Place, TwoFiles
from lightning_models.datamodules.transformer.evaluation import EvaluationSet
from lightning_models.datamodules.transformer.prediction import PredictionBatches
from lightning_models.datamodules.transformer.preparation import TrainingText
from lightning_models.transformer import Vocabulary
from lightning_models.transformer.text.directions import Direction
from lightning_models.transformer.text.subwords import learn_subwords

PAIRS = [spell(number) for number in range(1, 81)]


def write_pair(prefix, pairs=PAIRS, languages=("en", "de")):
    for language, lines in zip(languages, zip(*pairs, strict=True), strict=True):
        prefix.with_name(f"{prefix.name}.{language}").write_text("".join(f"{line}\n" for line in lines))


def trained_pairs(datamodule):
    datamodule.setup("fit")
    decode = datamodule.learn_vocabulary().decode
    rows = (zip(batch.source.tolist(), batch.target.tolist(), strict=True) for batch in datamodule.train_dataloader())
    return sorted((decode(source), decode(target)) for batch in rows for source, target in batch)


def validation_pairs(datamodule, name="valid"):
    batches = datamodule.val_dataloader()[name]
    return sorted(pair for batch in batches for pair in zip(batch.sources, batch.references, strict=True))


def test_number_words():
    assert spell(21_301) == ("twenty one thousand three hundred one", "ein und zwanzig tausend drei hundert eins")
    splits = [set(number_words(split)) for split in ("train", "valid", "test")]
    assert len(set.union(*splits)) == sum(map(len, splits)) == 20_400


def test_every_form_of_a_corpus_gives_the_same_split(tmp_path):
    table = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
    for folder in ("files", "table", "french"):
        (tmp_path / folder).mkdir()
    write_pair(tmp_path / "files/train")
    write_pair(tmp_path / "french/train", languages=("fr", "pt-BR"))
    (tmp_path / "table/all.TSV.gz").write_bytes(gzip.compress(table.encode()))
    (tmp_path / "one.txt").write_text(table)
    forms = [
        TransformerDataModule(train_pairs=PAIRS),
        TransformerDataModule(tmp_path / "files"),
        TransformerDataModule(tmp_path / "table"),
        TransformerDataModule(tmp_path / "one.txt"),
        TransformerDataModule(tmp_path / "french", source_lang="fr", target_lang="pt-BR"),
        TransformerDataModule(train_path=tmp_path / "files/train"),
        TransformerDataModule(train_path=tmp_path / "files/train.en"),
    ]
    splits = [(trained_pairs(form), validation_pairs(form)) for form in forms]
    assert all(split == splits[0] for split in splits)
    assert len(splits[0][1]) == 4
    assert sorted(splits[0][0] + splits[0][1]) == sorted(PAIRS)


def test_no_copy_of_a_held_out_source_is_trained_on():
    datamodule = TransformerDataModule(train_pairs=PAIRS * 3, clean=False)
    trained = trained_pairs(datamodule)
    assert len(trained) == 76 * 3
    assert not set(trained) & set(validation_pairs(datamodule))


def test_skipped_training_pairs_are_counted_and_validation_keeps_every_line(messages):
    pairs = [*PAIRS, ("", "eins"), ("one", " "), ("one " * 50, "eins")]
    others = [(source and f"{source} more", target) for source, target in pairs]
    datamodule = TransformerDataModule(train_pairs=pairs, val_pairs=others, max_length=20, clean=False)
    assert trained_pairs(datamodule) == sorted(PAIRS)
    assert validation_pairs(datamodule) == sorted(others)
    assert any("81, 82" in message for message in messages)
    assert any(message.startswith("Skipping 1 training pairs that are longer than 20") for message in messages)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("EN\tDE\na\tb\n", [("a", "b")]),
        ("de\ten\nb\ta\nd\tc", [("a", "b"), ("c", "d")]),
        ("German\tEnglish\nb\ta\n", [("a", "b")]),
        ("de-DE\ten-US\nb\ta\n", [("a", "b")]),
        ("A title\t\nde\ten\nb\ta\n", [("a", "b")]),
        ("a\tb\t\n\t\t\nc\td\n\t\n", [("a", "b"), ("", ""), ("c", "d")]),
        ('"Hi"\t"Hallo"\nhe said "no"\ter\n', [('"Hi"', '"Hallo"'), ('he said "no"', "er")]),
        ('"say ""no"""\tnein\n"a, b"\tc\n', [('say "no"', "nein"), ("a, b", "c")]),
        ('"a"\t"b"\n', [("a", "b")]),
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, text, expected):
    (tmp_path / "a.tsv").write_text(text)
    assert list(OneFile([tmp_path / "a.tsv"], ("en", "de"))) == expected


def test_surplus_blank_lines_at_the_end_misalign_nothing(tmp_path):
    (tmp_path / "a").write_text("x\ny")
    (tmp_path / "b").write_text("1\n2\n\n \n")
    assert list(TwoFiles(tmp_path / "a", tmp_path / "b")) == [("x", "1"), ("y", "2")]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"train.en": "a\nb\nc\n", "train.de": "a\nb\n"}, r"train.en.* 3 .*train.de.* 2.*line 3"),
        ({"train.en": "a\nb\n", "train.fr": "a\nb\n"}, r"train.de.*target_lang.*train.fr"),
        ({"train.fr": "a\n", "train.it": "a\n"}, r"source_lang.*train.fr, train.it"),
        ({"train.en": "", "train.de": ""}, "train.en"),
        ({"train.en": "a\n", "train.de": "b\n"}, "at least 2"),
        ({"train.tsv": "a\tb\nc,d\n"}, "train.tsv, line 2"),
        ({"train.tsv": "a\tb\tc\n"}, "train.tsv.*line 1.*columns"),
        ({"train.tsv": "a\tb\n", "valid.tsv": "\n"}, "valid.tsv"),
        ({"train.tsv": "a\tb\nc\td\n", "test.en": "a\nb\n", "test.de": "a\n"}, "test.en.* 2 "),
        ({"train.tsv.gz": "a\tb\n"}, "train.tsv.gz"),
    ],
)
def test_broken_corpora_are_refused_while_setting_up(tmp_path, files, words):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=words):
        TransformerDataModule(tmp_path).setup("fit")


def test_two_lists_in_place_of_pairs_are_refused():
    with pytest.raises(InputError, match="zip"):
        TransformerDataModule(train_pairs=(["a", "b", "c"], ["x", "y", "z"])).setup("fit")


@pytest.mark.parametrize("size", [200, 600, 32_000])
def test_the_targets_characters_survive_in_any_script(size):
    sentences = [
        "你好，世界！（１２３）",
        "ज़रूर ड़",
        "Ｈｅｌｌｏ… m² ﬁn ½",
        "a\u00a0b\u2028c",
        "می\u200cخواهم 👩\u200d🔬",
        "<s> </s> <unk> @@",
        "a\tb",
    ]
    vocabulary = Vocabulary.from_sentencepiece(learn_subwords(sentences, size))
    assert len(vocabulary.target_symbols) <= size
    assert [vocabulary.decode(ids) for ids in vocabulary.encode(sentences, "target")] == sentences


def test_more_characters_than_pieces_are_spelt_in_bytes_or_the_minimum_is_named():
    sentences = ["".join(map(chr, range(start, start + 20))) for start in range(0x4E00, 0x5E00, 20)]
    vocabulary = Vocabulary.from_sentencepiece(learn_subwords(sentences, 512))
    assert len(vocabulary.target_symbols) <= 512
    assert [vocabulary.decode(ids) for ids in vocabulary.encode([*sentences, "ü"], "target")] == [*sentences, "ü"]
    with pytest.raises(InputError, match=r"vocab_size.*512"):
        learn_subwords(sentences, 300)
    with pytest.raises(InputError, match=r"vocab_size.*25"):
        learn_subwords(sentences[:1], 10)
    assert learn_subwords(sentences[:1], 25)


def test_a_translation_never_holds_a_line_break():
    vocabulary = Vocabulary.from_sentencepiece(learn_subwords(["a b"], 600))
    assert vocabulary.decode([vocabulary.target_symbols.index(piece) for piece in ("a", "<0x0A>", "b")]) == "a b"


@pytest.mark.parametrize("seed", range(8))
def test_token_batches_hold_every_pair_once_within_their_limits(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "_CHUNK", 7)
    draw = random.Random(seed)
    pairs = [("a " * draw.randint(1, 30), "b " * draw.randint(1, 30)) for _ in range(draw.randint(20, 300))]
    text = TrainingText(InMemory(pairs, "pairs"), ("en", "de"), tmp_path, hold_out=False, cleans=False)
    sources, targets, _ = text.encode(text.learn_vocabulary(20))
    budget, cap = draw.randint(25, 300), draw.choice([None, 3])
    batches = TokenBatches(
        sources, targets, max_tokens=budget, max_pairs=cap, max_length=28, multiple=(multiple := draw.choice([1, 8]))
    )
    fitting = [index for index, pair in enumerate(pairs) if max(map(len, pair)) // 2 + 1 <= min(budget, 28)]
    plans = [batches.plan(np.random.default_rng(epoch)) for epoch in range(2)]
    assert np.concatenate(plans[0]).tolist() != np.concatenate(plans[1]).tolist()
    for plan in plans:
        assert len(plan) == len(batches)
        assert sorted(np.concatenate(plan)) == fitting
        assert sum(len(entry) > multiple and len(entry) % multiple > 0 for entry in plan) <= 1
        for entry in plan:
            batch = batches.load(entry, None)
            assert batch.target.numel() <= max(pairs.target.numel() for pairs in batches.largest())
            assert max(batch.source.numel(), batch.target.numel()) <= budget and len(entry) <= (cap or budget)
            assert batch.target_tokens == sum(len(pairs[index][1]) // 2 + 1 for index in entry)


def test_real_text_is_padded_little(reference):
    datamodule = TransformerDataModule(train_path=reference / "data/multi30k/train", vocab_size=2000, max_tokens=2048)
    sides = [side for batch in datamodule.train_dataloader() for side in (batch.source, batch.target)]
    assert sum((side == 1).sum() for side in sides) / sum(side.numel() for side in sides) < 0.08


def test_evaluation_and_prediction_batches_number_every_line():
    lines = [f"{number} " * (number % 40) for number in range(2501)]
    for batches in (EvaluationBatches([(line, "x") for line in lines]), PredictionBatches(lines)):
        loaded = [batches.load(entry, None) for entry in batches.plan(None)]
        assert len(loaded) == len(batches) > 2
        assert sorted(item for b in loaded for item in zip(b.numbers, b.sources, strict=True)) == [*enumerate(lines)]


def _two_files(source, target):
    for name, text in (("a.en", source), ("a.de", target)):
        Path(name).write_bytes(text.encode())
    return TwoFiles(Path("a.en"), Path("a.de"), Place(Path(), "a"))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("a a\rb b\nc c\n", "A A\nB B\nC C\n"),
        ("a a\rb b\rc c\r", "A A\r\nB B\rC C\n\n"),
        ("a a\rb b\nc c", "A A\rB B\nC C"),
        ("a\ra\nb b\nc c\n", "A A\nB B\nC C\n"),
        ("a\ra\r\nb\rb\r\nc c\r\n", "A A\nB B\nC\rC\n"),
    ],
)
def test_a_carriage_return_is_a_line_end_or_a_stray_as_the_other_file_shows(source, target):
    assert list(_two_files(source, target)) == [("a a", "A A"), ("b b", "B B"), ("c c", "C C")]


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("a\ra\nb b\nc c\n", "A A\nB B\nC\rC\n"),
        ("a\ra\nb b\n\n", "A A\nB B\nC C\n"),
        ("a\ra\nb b\rc c\n", "A A\nB B\nC C\n"),
    ],
)
def test_carriage_returns_that_could_misalign_a_corpus_are_refused(source, target):
    with pytest.raises(InputError, match=r"a\.en, line 1"):
        list(_two_files(source, target))


@pytest.mark.parametrize("references", [b"X\rX\nY Y\n", b"X X\rY Y\n", b"X X\rY Y\r"])
def test_references_stay_with_their_pairs_whatever_their_carriage_returns(references):
    Path("a.raw.de").write_bytes(references)
    batches = EvaluationSet(_two_files("a\nb\n", "A\nB\n"), Direction("en", "de")).batches(None)
    assert batches.pairs == [("a", "X X"), ("b", "Y Y")]
