"""Text as people bring it: several sentences, spans, odd spaces, terms, and pipes."""

import csv
import io
import json
import os
import random
import re
import select
import signal
import subprocess
import sys
import unicodedata
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from lightning_models import Transformer
from lightning_models.datamodules.transformer.prediction import writing
from lightning_models.errors import InputError
from lightning_models.files.characters import as_it_looks
from lightning_models.files.outputs import Output
from lightning_models.metrics import BLEU, CHRF
from lightning_models.transformer.documents.sentences import joined, sentence_ranges
from lightning_models.transformer.documents.spans import count_whole, find_spans
from lightning_models.transformer.documents.terms import read_glossary
from lightning_models.transformer.search.searcher import Searcher
from tests.commands import run
from tests.frozen.test_frozen import FORMAT_1

SENTENCES = ["A man rides a bike.", "A woman sits on a bench.", "Two dogs play in the snow.", "A child is eating."]
SPANS = {
    "number": "1,250|3.14|$19.99|50%|10:30|2024-01-31|-5|1 000 000|+1 555 123-4567|21°C|{count}|%d|٣٤|42"
    "|2 m|20 €|20 %|€ 20|≥ 18|+49 30 1234567|+49 (0)30 123-45|030 123 45 67|5km|%zu|%-5.2f|%dx%d",
    "name": "https://example.com/a_(b)?c=1&d=2|www.example.org|anna.b+c@example.co.uk|{name}|{{ user.name }}|${HOME}"
    "|%(user)s|%1$s|#summer|@anna|`rm -rf`|A380|ISO-9001|v2.1|report_v2.pdf|C:\\Users\\anna|/usr/bin/env|&amp;|max_len"
    "|%x|%.*s|%s:%d|%Y-%m-%d|src/main.c|../a.conf|*.txt|-f|-O2|--color=auto|v1.4.0-rc2|0.72.x|1.0rc1|0xFF|open()",
    "mark": '😀|👨‍👩‍👧|👍🏽|🇩🇪|❤️|1️⃣|©|≥|<br/>|<img src="a>b.png">|<!-- a note -->|:-)',
}
ALL_SPANS = [(kind, span) for kind, spans in SPANS.items() for span in spans.split("|")]
PIPE = ["--input", "-", "--output", "-"]


@pytest.fixture(scope="module")
def checkpoint(fairseq_model, tmp_path_factory):
    fairseq_model.save_checkpoint(path := tmp_path_factory.mktemp("model") / "model.ckpt")
    return path


def _sentences(text, language="en"):
    return [text[start:end] for start, end in sentence_ranges(text, find_spans(text), language)]


@pytest.mark.parametrize(
    ("language", "expected"),
    [
        ("en", ["Dr. Smith paid $1.50 at 3 p.m. today.", "Really?", "See www.example.com/a.B?X=1.", "Yes!"]),
        ("deu_Latn", ["Am 3. Oktober kam z. B. Dr. Müller.", "Er ging."]),
        ("en", ['"A dog runs.', 'A cat sleeps."', "He left."]),
        ("en", ["<b>A dog runs.</b>", "<i>A cat sleeps.</i> 😀", "It rains."]),
        ("en", ["<h1>A title</h1>", "<p>Some text</p>"]),
    ],
)
def test_sentences_are_found_by_language(language, expected):
    assert _sentences(" ".join(expected), language) == expected


def test_chinese_is_cut_and_joined_without_spaces():
    assert _sentences("你好。我很好！", "zh") == ["你好。", "我很好！"]
    assert (
        joined(["你好。", "我很好！"], [True]) == "你好。我很好！" and joined(["Hi.", "Fine!"], [False]) == "Hi. Fine!"
    )


def test_a_line_is_translated_sentence_by_sentence(original):
    _, model = original
    line, apart = " ".join(SENTENCES), " ".join(model.translate(SENTENCES))
    (best,) = model.generate(model.vocabulary.encode([line], "source"))[0]
    assert model.translate([line]) == [apart]
    assert model.translate([line], split_sentences=False) == [model.vocabulary.decode(best.tokens)] != [apart]


@pytest.mark.slow
def test_predict_splits_and_an_imports_scoring_does_not(checkpoint, fairseq_model):
    line, flags = " ".join(SENTENCES), ["--ckpt_path", checkpoint]
    split, whole = (fairseq_model.translate([line], split_sentences=on)[0] + "\n" for on in (True, False))
    assert run("predict", *flags, *PIPE, stdin=line.encode()).succeeded().out == split
    assert run("predict", *flags, *PIPE, "--model.documents.split_sentences=false", stdin=line.encode()).out == whole
    Path("test.tsv").write_text(f"{line}\t{whole}")
    assert "test/bleu 100" in " ".join(run("test", *flags, "--data.test_path", "test.tsv").succeeded().out.split())


def test_a_checkpoint_of_format_1_goes_on_localizing_numbers():
    assert Transformer.load_from_checkpoint(FORMAT_1 / "transformer/checkpoints/last.ckpt").documents.localize_numbers


@pytest.mark.parametrize(("kind", "span"), ALL_SPANS)
def test_a_span_is_found_whole(kind, span):
    for line in (f"He saw {span} there.", f"He saw {span}.", f"He saw ({span}), too" if span != ":-)" else span):
        assert [(found.kind, found.text) for found in find_spans(line)] == [(kind, span)]


@pytest.mark.parametrize(
    "line", ["He/she is x-rayed, and/or so-so.", "At a.m. or p.m. - e.g. here", "Q&A: it's 'fine'."]
)
def test_ordinary_words_are_no_spans(line):
    assert find_spans(line) == []


def test_spans_come_through_and_lines_without_words_are_copied(original):
    _, model = original
    spans = [span for _, span in ALL_SPANS]
    for span, text in zip(
        spans, model.translate([f"A man with {span} is on the street." for span in spans]), strict=True
    ):
        assert count_whole(span, text) == 1 and "Mann" in text, text
    lines = [*spans, "12:30  –  14:00", "***", "😀 👍"]
    assert model.translate(lines) == lines
    assert model.translate(["1,250"], protect_spans=False) != ["1,250"]


def test_spans_stand_where_a_reader_expects_them(fairseq_model):
    (plain,) = fairseq_model.translate(["A man is sitting on a bench."])
    lines = [
        "A <b>man</b> is sitting on a bench.",
        "A man is sitting on a bench 😀.",
        "- <i>A man is sitting on a bench.</i>",
    ]
    expected = [plain.replace("Mann", "<b>Mann</b>"), f"{plain[:-1]} 😀.", f"- <i>{plain}</i>"]
    assert fairseq_model.translate(lines) == expected
    assert fairseq_model.translate(["1,250 dogs play in the snow."])[0].startswith("1,250 Hunde")


def test_a_small_number_may_be_a_word_only_if_it_is_the_right_one(fairseq_model, monkeypatch):
    line = "2 people are sitting on a bench."
    assert fairseq_model.translate([line.replace("2", "5")], protect_spans=False)[0].startswith("Zwei ")
    assert fairseq_model.translate([line.replace("2", "5")])[0].startswith("5 ")
    # This model reads every digit as <unk>. One that knows them finds "Zwei" likeliest for the source as it is.
    monkeypatch.setattr(Searcher, "token_scores", lambda _, sources, targets: [[-1]] + [[-9]] * (len(sources) - 1))
    assert [fairseq_model.translate([line], spell_numbers=on)[0].split()[0] for on in (True, False)] == ["Zwei", "2"]


def test_separators_may_change_only_where_that_is_allowed(fairseq_model, monkeypatch):
    monkeypatch.setattr(type(fairseq_model.vocabulary), "decode", lambda *_: "Es kostet 1.250,50 $.")
    local, kept = (fairseq_model.translate(["It costs $1,250.50."], localize_numbers=on)[0] for on in (True, False))
    assert local == "Es kostet 1.250,50 $." and "$1,250.50" in kept


def test_any_mixture_keeps_its_spans_and_its_markup_nested(original):
    (_, model), draw, lines, wanted = original, random.Random(0), [], []
    for _ in range(25):
        words = " ".join(draw.sample(SENTENCES, draw.randint(1, 2))).split()
        wanted.append(draw.choices(["1,250", "42", "{name}", "😀", "www.example.org", "A380"], k=draw.randint(0, 3)))
        for span in wanted[-1]:
            words.insert(draw.randint(0, len(words)), span)
        for tag in draw.sample("biu", draw.randint(0, 3)):
            start = draw.randrange(len(words))
            end = draw.randint(start + 1, min(start + 4, len(words)))
            words[start:end] = [f"<{tag}>{' '.join(words[start:end])}</{tag}>"]
        lines.append(" ".join(words))
    for line, spans, text in zip(lines, wanted, model.translate(lines), strict=True):
        assert all(count_whole(span, text) == spans.count(span) for span in spans), (line, text)
        tags = [sorted(node.tag for node in ElementTree.fromstring(f"<p>{one}</p>").iter()) for one in (line, text)]
        assert tags[0] == tags[1]


def test_no_text_breaks_the_cutting_or_loses_a_character():
    draw, parts = random.Random(0), [*'ab .!?"<>/{}*[]()1,@#:。好😀\\n|', " A", "<p>", "</b>", "http://", "<br>"]
    for _ in range(3000):
        text = as_it_looks("".join(draw.choices(parts, k=draw.randint(1, 25))))
        assert "".join(_sentences(text)).replace(" ", "") == text.replace(" ", "")


def test_odd_text_always_gives_a_line_with_its_spans(fairseq_model):
    draw, parts = (
        random.Random(1),
        [*' .!"*1好😀|', " A", " dog", " runs", "<p>", "<b>", "</b>", "{x}", "<br>", "](u)", "["],
    )
    lines = ["".join(draw.choices(parts, k=draw.randint(1, 12))) for _ in range(150)]
    for line, text in zip(lines, fairseq_model.translate(lines, max_len_b=4, terms={"dog": "Köter"}), strict=True):
        assert all(text.count(span) == line.count(span) for span in ("😀", "<b>", "</b>", "{x}", "<br>")), (line, text)


def test_text_that_looks_the_same_gives_the_same(original):
    (_, model), line = original, "A man's dog finds a café in the snow."
    spaced = [line.replace(" ", space) for space in "\u00a0\u202f\u2003\u3000\t\u2028"]
    hidden = [line.replace("og", f"o{mark}g") for mark in "\u00ad\u200b\u200d\u200e\u2060\ufeff"]
    typeset = [unicodedata.normalize("NFD", line), line.replace("fi", "ﬁ"), line.replace("'", "’"), f"{line}  "]
    lines = [line, *spaced, *hidden, *typeset]
    assert len(set(model.translate(lines))) == 1
    assert len({round(score, 4) for score in model.score_pairs(lines, ["Ein Hund."] * len(lines))}) == 1
    assert as_it_looks("می\u200cخواهم 👨\u200d👩") == "می\u200cخواهم 👨\u200d👩"


@pytest.mark.parametrize("metric", [BLEU, CHRF])
def test_references_that_look_the_same_score_the_same(metric):
    line = "Ein Mädchen läuft über die grüne Wiese."
    for other in (unicodedata.normalize("NFD", line), line.replace(" ", "\u00a0"), line.replace("Wie", "Wie\u00ad")):
        assert metric()([line], [other]) == metric()([other], [line]) == pytest.approx(100)


@pytest.mark.slow
def test_other_languages_are_refused(checkpoint, fairseq_model):
    flags = ["--ckpt_path", checkpoint, "--data.source_lang", "de", "--data.target_lang", "en"]
    run("predict", *flags, *PIPE, stdin=b"Ein Hund.\n").refused("en to de", "de to en")
    Path("test.tsv").write_text("Ein Hund.\tA dog.\n")
    run("test", *flags, "--data.test_path", "test.tsv").refused("en to de")
    for languages in ({"target_lang": "fr"}, {"source_lang": "deu"}, {"target_lang": "en-US"}):
        with pytest.raises(InputError, match="en to de"):
            fairseq_model.translate(SENTENCES, **languages)
    assert fairseq_model.translate(SENTENCES, source_lang="en-GB", target_lang="deu") == fairseq_model.translate(
        SENTENCES
    )


@pytest.mark.slow
def test_a_pipe_is_answered_line_by_line_and_a_signal_ends_the_wait(checkpoint, fairseq_model):
    command = [sys.executable, "-m", "lightning_models", "predict", "--ckpt_path", checkpoint, *PIPE]
    with subprocess.Popen(
        [*command, "--trainer.accelerator=cpu"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        try:
            for line in SENTENCES[:2]:
                os.write(process.stdin.fileno(), f"{line}\n".encode())
                assert select.select([process.stdout], [], [], 300)[0]
                assert process.stdout.readline().decode() == fairseq_model.translate([line])[0] + "\n"
            process.terminate()
            assert process.wait(300) == 128 + signal.SIGTERM
        finally:
            process.kill()


def test_terms_take_the_place_of_the_model_s_words(original):
    _, model = original
    lines = ["A dog runs in the snow.", "A man and a dog see another dog.", "Two dogs run.", "A boy holds a cat."]
    plain, found = model.translate(lines), model.translate(lines, terms={"dog": "Köter", "cat": "猫"})
    assert found[0] == plain[0].replace("Hund", "Köter") and count_whole("Köter", found[1]) == 2
    assert found[2] == plain[2] and "猫" in found[3]
    assert model.translate(lines[:2], terms=[{"dog": "Hund"}, {}]) == plain[:2]


def test_a_sentence_that_is_searched_again_is_counted_once(checkpoint):
    Path("terms.tsv").write_text("dog\tKöter\n")
    lines = b"A dog runs.\nA man with {user_name} is on the street.\nA child is eating."
    said = run("predict", "--ckpt_path", checkpoint, *PIPE, "--model.glossary=terms.tsv", stdin=lines).succeeded()
    assert re.findall(r"(\d+) sentences ", said.err) == ["3"]


def test_the_longest_term_wins_and_capitals_count(fairseq_model):
    terms = {"dog": "Köter", "hot dog": "Würstchen", "US": "USA", "Windows 11": "Win 11"}
    lines = ["A man eats a Hot Dog.", "A man looks at us.", "A man uses Windows 11."]
    first, second, third = fairseq_model.translate(lines, terms=terms)
    assert "Würstchen" in first and "Köter" not in first and "USA" not in second and third.count("11") == 1


@pytest.mark.parametrize(
    "text",
    [
        "Terms\tv2\nid\tDeutsch\tFrench\tEnglish\n1\tKöter\t\tdog\n2\tFlitzer, rot\tbolide\tred car\n",
        "dog\tKöter\nred car\tFlitzer, rot\n",
        '\ufeffGlossary;\r\n;\r\nEnglish;German\r\ndog;Köter;\r\n"red car";Flitzer, rot',
        'de-DE,en-US\n# Animals\nKöter, dog\n"Flitzer, rot",red\u00a0car\n',
    ],
)
def test_a_glossary_reads_as_people_save_it(text):
    Path("terms.csv").write_bytes(text.encode())
    assert read_glossary(Path("terms.csv"), ("en", "de")) == [("dog", "Köter"), ("red car", "Flitzer, rot")]


@pytest.mark.slow
def test_a_glossary_file_serves_predict_and_a_bad_one_is_named(checkpoint):
    command = ["predict", "--ckpt_path", checkpoint, *PIPE, "--model.glossary", "terms.tsv"]
    Path("terms.tsv").write_text("dog\tKöter\n")
    assert "Köter" in run(*command, stdin=b"A dog runs.").succeeded().out
    for text, words in (("dog\tKöter\ncat\n", "line 2"), ("dog\tKöter\ndog\tHund\n", "Keep one"), ("", "no terms")):
        Path("terms.tsv").write_text(text)
        run(*command).refused("terms.tsv", words)


@pytest.mark.slow
def test_nbest_lists_in_python_as_text_and_as_json(checkpoint, fairseq_model):
    lines = [SENTENCES[0], "", " ".join(SENTENCES[1:3])]
    lists = fairseq_model.translate_nbest(lines, nbest=3)
    assert [len(found) for found in lists] == [3, 1, 3] and [x[0].text for x in lists] == fairseq_model.translate(lines)
    hypotheses = fairseq_model.generate(fairseq_model.vocabulary.encode(lines[:1], "source"), nbest=3)[0]
    assert [one.score for one in lists[0]] == pytest.approx([one.score for one in hypotheses], abs=1e-5)
    assert lists[2] == sorted(lists[2], key=lambda one: -one.score)

    Path("in.txt").write_text("\n".join(lines))
    for name in ("out.txt", "out.jsonl"):
        run("predict", "--ckpt_path", checkpoint, "--model.nbest=3", "--input=in.txt", "--output", name).succeeded()
    expected = [(n, one.text, pytest.approx(one.score, abs=1e-5)) for n, found in enumerate(lists) for one in found]
    rows = [line.split(" ||| ") for line in Path("out.txt").read_text().splitlines()]
    assert [(int(row[0]), row[1], float(row[3])) for row in rows] == expected
    records = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [(line["id"], one["text"], one["score"]) for line in records for one in line["translations"]] == expected


@pytest.mark.parametrize(("name", "dialect"), [("out.csv", "excel"), ("out.tsv", "excel-tab")])
def test_a_table_of_translations_or_scores_holds_no_formula(name, dialect):
    def table(path, *rounds):
        (output := Output(path, False, None, ())).claim(None, None)
        with writing(output, output.journal, None) as write:
            [*map(write, rounds)]
        output.close(is_whole=True)
        return list(csv.reader(io.StringIO(Path(path).read_text()), dialect))

    texts = ['Ja, "gut";\tso', "=1+1", "- Wer?", " @anna"]
    rows = table(name, *([[SimpleNamespace(text=text, score=-0.5)]] for text in texts))
    guarded = [texts[0], *(f"'{text}" for text in texts[1:])]
    assert rows == [["id", "score", "text"], *([str(n), "-0.5", text] for n, text in enumerate(guarded))]
    assert table(f"scores-{name}", [-1.5, -2.0]) == [["id", "score"], ["0", "-1.5"], ["1", "-2.0"]]
    assert table(f"plain-{name}", texts[1:3]) == [["=1+1"], ["- Wer?"]]


@pytest.mark.slow
def test_pairs_are_scored_by_their_mean_log_probability(checkpoint, fairseq_model):
    model, vocabulary = fairseq_model, fairseq_model.vocabulary
    best = [found[0] for found in model.generate(vocabulary.encode(SENTENCES, "source"))]
    targets = [vocabulary.decode(one.tokens) for one in best]
    scores = model.score_pairs(SENTENCES, targets)
    assert scores == pytest.approx([one.score for one in best], abs=1e-4)
    assert max(model.score_pairs(SENTENCES, targets[::-1])) < min(scores)
    with pytest.raises(InputError, match="pairs"):
        model.score_pairs(SENTENCES, targets[:1])

    Path("corpus.en").write_text("\n".join(SENTENCES * 300))
    Path("corpus.de").write_text("\n".join(targets * 300))
    command, table = (
        ["predict", "--ckpt_path", checkpoint, "--data.task=score"],
        "\n".join(map("\t".join, zip(SENTENCES, targets, strict=True))),
    )
    run(*command, "--input=corpus", "--output=scores", ranks=2).succeeded()
    assert [*map(float, Path("scores").read_text().split())] == pytest.approx(scores * 300, abs=1e-4)
    assert [*map(float, run(*command, *PIPE, stdin=table.encode()).out.split())] == pytest.approx(scores, abs=1e-4)
