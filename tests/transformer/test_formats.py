"""Parallel text in each format, as Windows and spreadsheets save it."""

import csv
import gzip
import json
import random
from pathlib import Path

import numpy as np
import pytest

from lightning_models import InputError, Transformer
from lightning_models.datamodules import TransformerDataModule
from lightning_models.datamodules.transformer.corpora import OneFile
from lightning_models.files.tables import TableOptions
from lightning_models.transformer.documents.terms import read_glossary
from tests.commands import run
from tests.forms import as_csv, as_json_lines, as_opus, as_parquet, as_po, as_tmx, as_xliff, as_zip
from tests.transformer.test_data import PAIRS as NUMBERS
from tests.transformer.test_data import trained_pairs, validation_pairs

PAIRS = [("A dog runs, fast.", "Ein Hund läuft; schnell."), ('He said "no".', "Er sagte „nein“."), ("42", "42")]
WIDE = [["id", "de", "note", "en"], *([n, de, "", en] for n, (en, de) in enumerate(PAIRS))]
BROKEN = [[cell.replace(" ", "\r\n", 1) for cell in pair] for pair in PAIRS]
NESTED = [{"id": n, "translation": {"de": de, "en": en}} for n, (en, de) in enumerate(PAIRS)]
FORMS = {
    "wide.tsv": "".join("\t".join(map(str, row)) + "\n" for row in WIDE),
    "commas.csv": as_csv(WIDE),
    "semicolons.csv": as_csv([["sep=;"], *WIDE, [""] * 4], ";").encode("utf-8-sig"),
    "bare.csv": as_csv(PAIRS, ";"),
    "column b.csv": as_csv([["", *pair] for pair in PAIRS]),
    "titled.csv": as_csv([["English, German"], ["Exported", "2024"], [], ["English (US)", "Deutsch"], *PAIRS]),
    "joined.csv": as_csv(WIDE[:2]) + as_csv([WIDE[0], *WIDE[2:]]),
    "padded.csv": as_csv([["text_en", "text_de"], *PAIRS], quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "origin.csv": as_csv([["source", "eng_Latn", "deu_Latn"], *(["web", *pair] for pair in PAIRS)]),
    "breaks.csv": as_csv(BROKEN),
    "unicode text.txt": as_csv([["source", "target"], *BROKEN], "\t").encode("utf-16"),
    "big end.tsv": ("\ufeff" + as_csv(WIDE, "\t")).encode("utf-16-be"),
    "nested.jsonl": as_json_lines(NESTED),
    "flat.json": as_json_lines({"src": en, "tgt": de} for en, de in PAIRS).replace("\n", "\r\n").encode("utf-8-sig"),
    "lists.jsonl": as_json_lines(PAIRS),
    "nested.parquet": as_parquet(NESTED),
    "memory.tmx": as_tmx(PAIRS).encode("utf-16"),
    "one.xlf": as_xliff(PAIRS),
    "two.xliff": as_xliff([pair[::-1] for pair in PAIRS], ("de", "en-GB"), version=2),
    "de.po": as_po(PAIRS).replace("\n", "\r\n").encode("utf-8-sig"),
    "western.po": as_po(PAIRS, charset="CP1252").encode("cp1252"),
    "en.po": as_po([pair[::-1] for pair in PAIRS], "en_GB"),
    "de-en.txt.zip": as_opus(PAIRS),
}


def write(name, contents):
    contents = contents if isinstance(contents, bytes) else contents.encode()
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(gzip.compress(contents) if name.endswith(".gz") else contents)
    return Path(name).absolute()


def read(name, contents, languages=("en", "de"), encoding="utf-8", **columns):
    corpus = OneFile([write(name, contents)], languages)
    corpus.options = TableOptions(encoding, columns)
    return list(corpus)


@pytest.mark.parametrize("name", FORMS)
def test_every_format_gives_the_same_pairs_and_terms(name):
    assert read(name, FORMS[name]) == read_glossary(Path(name), ("en", "de")) == PAIRS
    assert name.endswith(".zip") or read(f"{name}.gz", FORMS[name]) == PAIRS


@pytest.mark.parametrize("seed", range(40))
def test_what_a_spreadsheet_writes_is_read_back(seed):
    draw = random.Random(seed)
    words = ["ab", "ü", "字", '"', '"x"', ",", ";", "|", "'", "\n", "=1", "#"]
    pairs = [tuple(f"w {' '.join(draw.choices(words, k=4))} w" for _ in range(2)) for _ in range(draw.randint(1, 300))]
    rows = [*[["A title"]] * draw.randint(0, 2), ["no", "en", "de"], *([n, *pair] for n, pair in enumerate(pairs))]
    text = as_csv(rows, draw.choice("\t;,"), quoting=draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC]))
    found = read("a.csv", text.encode(draw.choice(["utf-8", "utf-8-sig", "utf-16"])))
    assert found == [tuple(" ".join(side.split()) for side in pair) for pair in pairs]


@pytest.mark.parametrize("text", ['a\t"One\nb\tand two."\n', '"One\ttwo."\nc\td\n', 'a\t"b" c\n"d, e"\tf\n'])
def test_quotation_marks_in_a_raw_corpus_are_text(text):
    assert read("a.tsv", text) == [tuple(line.split("\t")) for line in text.splitlines()]


def test_columns_and_encodings_may_be_named():
    text = as_csv([["nr", "Frage", "Antwort"], *([n, *pair] for n, pair in enumerate(PAIRS))], ";")
    assert read("a.csv", text.encode("cp1252"), encoding="windows-1252", source="frage", target="Antwort") == PAIRS
    assert read("a.csv", text.partition("\n")[2], source=2, target=3) == PAIRS
    assert read("a.jsonl", as_json_lines(NESTED), source="translation.de", target="en") == [x[::-1] for x in PAIRS]
    for settings, words in (({"columns": {"sorce": "a"}}, "source"), ({"encoding": "klingon"}, "klingon")):
        with pytest.raises(InputError, match=words):
            TransformerDataModule(**settings)


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("a.csv", as_csv(PAIRS).encode("cp1252"), "line 1.*--data.encoding"),
        ("a.csv", "id,q,a\n1,b,c\n", "--data.columns"),
        ("a.csv", "en,fr\na,b\n", "fr.*target_lang"),
        ("a.csv", "en-US,en-GB,de\na,b,c\n", "en-US.*en-GB.*--data.columns"),
        ("a.csv", "en,de\na,b\nOne, two,Eins\n", "line 3"),
        ("a.csv", 'en,de\na,b\n"c,d\ne,f\n', "line 3"),
        ("a.txt", "One sentence.\nAnother.\nA third, too.\n", "--data.columns"),
        ("a.jsonl", as_json_lines([{"translation": {"fr": "a", "it": "b"}}]), "translation.fr"),
        ("a.jsonl", '{"en": "a", "de": "b"}\n{"en": ["a"], "de": "b"}\n', "line 2"),
        ("a.jsonl", '{"en": "a", "de": "b"}\n{"en": "\\ud83d", "de": "b"}\n', "line 2"),
        ("a.json", json.dumps(NESTED, indent=1), "JSON document"),
        ("a.tsv", as_opus(PAIRS), "zip archive"),
        ("a.tsv", as_parquet(NESTED), "Parquet"),
        ("a.tsv", as_tmx(PAIRS), "TMX"),
        ("a.tsv", gzip.compress(b"a\tb\n"), "gzip"),
        ("a.xlsx", as_zip({"xl/workbook.xml": ""}), "Excel"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.parquet", as_parquet(NESTED)[:-9], "cut short"),
        ("a.zip", as_zip({"b.fr": "a", "b.en": "b"}), "b.fr"),
        ("a.tmx", as_tmx(PAIRS, ("en", "fr")), "fr.*target_lang"),
        ("a.tmx", as_tmx(PAIRS)[:-30], "line 5"),
        ("a.xlf", as_xliff(PAIRS, ("en", "fr")), "fr.*target_lang"),
        ("a.po", as_po(PAIRS, "fr"), "fr.*target_lang"),
    ],
    ids=range(23),
)
def test_what_is_ambiguous_or_of_another_kind_is_named(name, contents, words):
    with pytest.raises(InputError, match=f"{name}.*{words}"):
        read(name, contents)


def test_a_model_of_another_runtime_is_named(fairseq_model):
    fairseq_model.export("exported", "ctranslate2")
    for path in ("exported", "exported/model.bin"):
        with pytest.raises(InputError, match="CTranslate2"):
            Transformer.from_original(path)
    with pytest.raises(InputError, match="CTranslate2"):
        Transformer.load_from_checkpoint("exported/model.bin")


def test_the_tmx_compliance_files(reference):
    def pairs(name, *languages):
        return list(OneFile([reference / f"data/tmx/ImportTest{name}.tmx"], languages))

    assert pairs("1B", "en", "fr") == [("Text of the segment", "Texte du segment")]
    assert pairs("1C", "ja", "en")[1] == ("Second entry in Japanese", "Second entry in US English")
    assert pairs("1C", "en-GB", "es")[2] == ("Third entry in UK English", "Third entry in Spanish")
    assert pairs("1D", "en-US", "en-GB") == pairs("1E", "en", "en-GB")
    assert all(source == target for source, target in pairs("1D", "en-US", "en-GB"))
    assert len(pairs("1J_many", "en-US", "en-GB")) == 2 and len(pairs("1K", "de", "en")) == 1
    coded = pairs("2A", "en", "fr")
    assert coded[0] == ("The big black cat sleeps.", "Le gros chat noir dors.")
    assert coded[1][0] == 'Test for special characters = <=lt, >=gt, &=amp, "=quot.'
    assert coded[6] == ("Some text with a part highlighted.", "Du texte avec une portion délimitée.")


def test_a_memory_reads_no_other_file():
    Path("secret").write_text("hidden")
    entity = f'<!DOCTYPE tmx [<!ENTITY x SYSTEM "{Path("secret").absolute()}">]>\n<tmx'
    with pytest.raises(InputError, match=r"a\.tmx"):
        read("a.tmx", as_tmx([("&x;", "b")]).replace("<tmx", entity))


def test_xliff_gives_only_translated_text():
    skipped = (
        '<trans-unit><source>c</source></trans-unit><group translate="no"><trans-unit><source>d</source>'
        '<target>d</target></trans-unit></group><trans-unit><source>e</source><target state="new">e</target>'
        "<alt-trans><source>f</source><target>g</target></alt-trans></trans-unit>"
    )
    pair = 'One<x id="1"/>two <g id="2">bold</g>.', '<mrk mtype="seg">Eins <bpt>&lt;b></bpt>fett</mrk>\n  hier'
    assert read("a.xlf", as_xliff([pair], more=skipped)) == [("One two bold.", "Eins fett hier")]


def test_a_catalogue_gives_its_plurals_and_nothing_fuzzy_or_obsolete():
    more = (
        '#, fuzzy\nmsgid "a"\nmsgstr "b"\n\nmsgid "c"\nmsgstr ""\n\n#~ msgid "d"\n#~ msgstr "e"\n\nmsgctxt "menu"\n'
        'msgid "file"\nmsgid_plural "files"\nmsgstr[0] "keine"\nmsgstr[1] "Datei"\nmsgstr[2] "Da"\n"teien\\n"\n'
    )
    text = as_po([], plural="n==0 ? 0 : n==1 ? 1 : 2", more=more)
    assert read("a.po", text) == [("file", "Datei"), ("files", "Dateien")]


class _Indexed:
    def __len__(self):
        return len(NUMBERS)

    def __getitem__(self, number):
        return dict(zip(("en", "de"), NUMBERS[number], strict=True))


def test_folders_and_rows_in_memory_give_the_same_split():
    records = [{"translation": {"en": en, "de": de}} for en, de in NUMBERS]
    for number in range(2):
        write(f"hub/data/train-0000{number}-of-00002.parquet", as_parquet(records[40 * number :][:40]))
    write("memory/Our memory.tmx", as_tmx(NUMBERS))
    write("opus/de-en.txt.zip", as_opus(NUMBERS))
    for language, lines in zip(("en", "de"), zip(*NUMBERS, strict=True), strict=True):
        write(f"unpacked/Books.de-en.{language}", "\n".join(lines))
    columns = dict(zip(("English", "German"), zip(*NUMBERS, strict=True), strict=True))
    forms = [
        *(TransformerDataModule(train_pairs=x) for x in (NUMBERS, records, columns, np.array(NUMBERS), _Indexed())),
        TransformerDataModule(train_pairs=iter(NUMBERS)),
        *map(TransformerDataModule, ("hub", "memory", "opus", "unpacked")),
        TransformerDataModule(train_path="unpacked/Books.de-en.en"),
    ]
    splits = [(trained_pairs(form), validation_pairs(form)) for form in forms]
    assert all(split == splits[0] for split in splits)
    Path("hub/data/train-00000-of-00002.parquet").unlink()
    with pytest.raises(InputError, match="2 shards"):
        TransformerDataModule("hub").setup("fit")


@pytest.mark.slow
def test_a_blank_row_gets_no_score(fairseq_model):
    fairseq_model.save_checkpoint("model.ckpt")
    text = "Title\r\nid;en;de\r\n1;A dog.;Ein Hund.\r\n;;\r\n3;A man.;Ein Mann.\r\n"
    command = "predict", "--ckpt_path=model.ckpt", "--data.task=score", "--output=-"
    scores = fairseq_model.score_pairs(["A dog.", "A man."], ["Ein Hund.", "Ein Mann."])
    for source in (write("pairs.csv", text.encode("utf-16")), "-"):
        first, blank, last = run(*command, "--input", source, stdin=text.encode()).succeeded().out.splitlines()
        assert not blank and [float(first), float(last)] == pytest.approx(scores, abs=1e-4)


@pytest.mark.slow
def test_a_runs_encoding_and_columns_hold_for_its_own_files_alone():
    for split, pairs in (("train", NUMBERS[:60]), ("test", NUMBERS[60:])):
        write(f"data/{split}.csv", as_csv([("q", "a"), *pairs], ";").encode("cp1252"))
    flags = "--data.encoding=cp1252", "--data.columns={source: q, target: a}", "--trainer.max_steps=1"
    run(
        "fit", "--config=transformer/demo", "--data.data_dir=data", *flags, "--trainer.default_root_dir=run"
    ).succeeded()
    run("test", "--ckpt_path=run/checkpoints/best.ckpt").succeeded()
    command = "--ckpt_path=run/checkpoints/best.ckpt", "--data.task=score", "--output=-"
    own = run("predict", *command, "--input=data/test.csv", *flags[:2]).succeeded().out
    assert run("predict", *command, "--input", write("new.csv", as_csv(NUMBERS[60:]))).succeeded().out == own
