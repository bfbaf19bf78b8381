"""Lists, trials and Kaldi's tables as people and spreadsheets write them."""

import unicodedata
from pathlib import Path

import pytest

from lightning_models import InputError
from lightning_models.datamodules.rawnet2.prediction import Inputs
from lightning_models.datamodules.rawnet2.splits import find_places
from lightning_models.datamodules.readers.recordings.lists import read_list
from lightning_models.datamodules.readers.speakers.layout import TrialFiles, speaker_set
from lightning_models.datamodules.vocoding.layout import find_split
from lightning_models.files.tables import open_table
from tests.kits.sound import hum, save

ON_DISK = unicodedata.normalize("NFD", "é") + "/ü"
NAMES = ["a, b.wav", f"{ON_DISK}.wav", "c.wav"]


@pytest.fixture(autouse=True)
def _recordings(tmp_path):
    for number, name in enumerate(["a, b", ON_DISK, "c", "b", "wavs/x1", "wavs/x2"]):
        save(tmp_path / name, hum(number, 400), 16_000)


def _written(text, name="list.tsv"):
    Path(name).write_text(text, encoding="utf-8")
    return Path(name).absolute()


def _listed(path):
    return read_list(open_table(path, has_comments=True), Path("cache"), 16_000)[:2]


def _rows(form, above=""):
    names = ["a, b.wav", "é/ü.wav", "c.wav"]
    return above + "".join(form.format(name=name, number=number) + "\n" for number, name in enumerate(names))


@pytest.mark.parametrize(
    "above", ["", "My recordings\n", "Exported 01/02/2024,,\n\nfile1,file2\n", "Clips\ndatei;text\n"]
)
@pytest.mark.parametrize(
    "form",
    [
        "{name}",
        '"{name}",hello',
        "{name}|a, b|c",
        "{name}\t3.5\tyes",
        '{number},"{name}",hi',
        "s{number};{name}",
        '"{name}" 1.0',
    ],
)
def test_a_list_gives_its_files(tmp_path, form, above):
    path = _written(_rows(form, above))
    assert _listed(path) == (tmp_path, NAMES)
    assert Inputs(path, None, tmp_path / "cache", 16_000).names == NAMES


@pytest.mark.parametrize("above", ["", "LJ Speech\n", "Clips\n", "id|text\n"])
def test_a_list_of_clips_may_have_a_title(tmp_path, above):
    assert _listed(_written(f"{above}x1|One.\nx2|Two.\n")) == (
        tmp_path / "wavs",
        ["x1.wav", "x2.wav"],
    )


@pytest.mark.parametrize(
    "text", ["x0|Zero.\nx1|One.\n", "x0\nx1\n", "gone.wav\nc.wav\n", "z, b.wav\nc.wav\n", "z b.wav\nc.wav\n"]
)
def test_a_first_line_without_its_file_is_no_title(text):
    with pytest.raises(InputError, match="line 1"):
        _listed(_written(text))


def test_a_cell_may_hold_a_line_break():
    assert _listed(_written('b.wav,"One,\ntwo."\nc.wav,Three.\n'))[1] == ["b.wav", "c.wav"]


def test_all_missing_files_are_named_at_once():
    with pytest.raises(InputError, match=r"(?s)2 items.*line 2.*y\.wav.*line 4.*z\.wav"):
        _listed(_written("c.wav\ny.wav\nb.wav\nz.wav\n"))


TRIALS = [("a, b.wav", "é/ü.wav", 1), ("c.wav", "a, b.wav", 0), ("c.wav", "é/ü.wav", 0), ("b.wav", "c.wav", 1)]


@pytest.mark.parametrize("title", ["", "Speaker trials 2024\n\n"])
@pytest.mark.parametrize(
    ("header", "form"),
    [
        ("", '{label}.0 "{a}" "{b}"'),
        ("file1,file2,same\n", '"{a}","{b}",{truth}'),
        ("", '"{a}" "{b}" 0.{number}3 {word}'),
        ("", "{label}\t{a}\t{b}\t{number}.5\ta note"),
        ("", "{a};{b};{label},0;1"),
        (",one,other,label,male\n", '{number},"{a}","{b}",{label},{odd}'),
    ],
)
def test_trials_give_their_pairs_and_labels(tmp_path, title, header, form):
    lines = [
        form.format(a=a, b=b, label=x, truth=bool(x), word=["nontarget", "target"][x], number=n, odd=n % 2)
        for n, (a, b, x) in enumerate(TRIALS)
    ]
    path = _written(title + header + "\n".join(lines), "trials.tsv")
    for trials in (
        TrialFiles.read(path, None, labelled=True).trials,
        Inputs(path, None, tmp_path / "cache", 16_000).trials,
    ):
        found = [
            (trials.names[a], trials.names[b], x) for (a, b), x in zip(trials.pairs, trials.is_target, strict=True)
        ]
        assert found == TRIALS
    assert find_places(tmp_path)["test"].trials == path


def test_pairs_need_no_label_under_any_header(tmp_path):
    trials = Inputs(_written("file1,file2\nb.wav,c.wav\n"), None, tmp_path / "cache", 16_000).trials
    assert trials.names == ["b.wav", "c.wav"] and trials.is_target is None


def test_two_columns_that_could_be_the_labels_are_refused():
    with pytest.raises(InputError, match="columns 1 and 4"):
        TrialFiles.read(_written("1 b.wav c.wav 0\n0 c.wav b.wav 1\n"), None, labelled=True)


def test_a_table_is_a_split_only_if_it_lists_recordings(tmp_path):
    _written("id,label\n17,dog\n", "train.csv")
    assert find_split(tmp_path, "train") == find_split(tmp_path, "val") == []
    assert [_written("path\tsentence\nc.wav\tHello\n", "dev.tsv")] == find_split(tmp_path, "val")


def _speakers(*texts):
    _written("u0 b.wav\nu1 c.wav\nu2 é/ü.wav\n", "wav.scp")
    _written("".join(f"u{number} {text}\n" for number, text in enumerate(texts)), "utt2spk")
    people = speaker_set(Path.cwd())
    assert people.files[2] == NAMES[1]
    return [people.speakers[label] for label in people.labels]


def test_utt2spk_has_names_with_spaces_or_further_columns():
    assert _speakers("s0 1.00", "s0 2.50", "s1 3,25") == _speakers("s0\ta", "s0\tb", "s1\tc") == ["s0", "s0", "s1"]
    assert _speakers("Ann Lee", "Ann Lee", "Bo Li") == ["Ann Lee", "Ann Lee", "Bo Li"]
    assert _speakers("Speaker 1", "Speaker 1", "Speaker 2") == ["Speaker 1", "Speaker 1", "Speaker 2"]
    assert _speakers('"Ann Lee"', '"Ann Li" 3', "Bo") == ["Ann Lee", "Ann Li", "Bo"]
    with pytest.raises(InputError, match=r"utt2spk, line 1.*column"):
        _speakers("s0 16000", "s0 24000", "s1 8000")
