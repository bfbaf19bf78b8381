"""Recordings in tables and in memory, for the vocoders and for RawNet2."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from pytorch_lightning import Trainer

from lightning_models import InputError
from lightning_models.callbacks import trainer_arguments
from lightning_models.datamodules import RawNet2DataModule, WaveGlowDataModule
from tests.commands import assert_same_weights, load, run
from tests.forms import as_csv, as_json_lines, as_parquet
from tests.kits import kit_for
from tests.kits.sound import hum, save
from tests.rawnet2.test_data import write_speakers, write_trials
from tests.transformer.test_formats import write

SPEAKERS = {"train": range(3), "val": (3, 4)}


@pytest.fixture
def files(tmp_path):
    """By split, each recording's path and speaker."""
    names = {split: write_speakers(tmp_path / "data" / split, own) for split, own in SPEAKERS.items()}
    return {split: [(Path("data", split, name), name[:3]) for name in own] for split, own in names.items()}


def first_batch(kind, *args, **settings):
    data = kind(*args, batch_size=4, **settings)
    data.setup("fit")
    batch = next(iter(data.train_dataloader()))
    return data.fingerprint, data.validation_fingerprint, [part.tolist() for part in batch[:2]]


def samples(path, dtype="float32"):
    return soundfile.read(path, dtype=dtype)[0]


ROWS = {
    "paths": lambda path, speaker: (path, speaker),
    "bytes": lambda path, speaker: {"speaker": speaker, "audio": path.read_bytes(), "text": "Hello"},
    "decoded": lambda path, speaker: {
        "audio": {"array": samples(path), "sampling_rate": 16_000},
        "speaker_id": speaker,
    },
    "undecoded": lambda path, speaker: {
        "path": "gone.wav",
        "audio": {"bytes": None, "path": str(path)},
        "spk": speaker,
    },
    "integers": lambda path, speaker: {"audio": samples(path, "int16"), "sample_rate": 16_000, "speaker": speaker},
    "tensors": lambda path, speaker: ((torch.tensor(samples(path))[None], 16_000), speaker),
    "mixed": lambda path, speaker: (path.read_bytes() if speaker == "id2" else str(path), speaker),
}
TABLES = {
    "csv": lambda rows: as_csv([["Clips"], ["Speaker", "File name"], *((x, f"../{p}") for p, x in rows)], ";"),
    "tsv": lambda rows: as_csv([(f"..\\{path}", speaker) for path, speaker in rows], "\t").encode("utf-16"),
    "jsonl.gz": lambda rows: as_json_lines({"audio_filepath": str(p.absolute()), "speaker": x} for p, x in rows),
    "parquet": lambda rows: as_parquet(
        [{"audio": {"bytes": p.read_bytes(), "path": p.name}, "speaker": x} for p, x in rows]
    ),
}


@pytest.mark.parametrize("kind", [WaveGlowDataModule, RawNet2DataModule])
def test_every_form_gives_the_batches_of_the_files(files, kind):
    expected = first_batch(kind, "data")
    for name, row in ROWS.items():
        given = {f"{split}_rows": [row(*one) for one in own] for split, own in files.items()}
        assert first_batch(kind, **given) == expected, name
    for suffix, table in TABLES.items():
        for split, own in files.items():
            write(f"{suffix}/{split}.{suffix}", table(own))
        assert first_batch(kind, suffix) == expected, suffix


def test_an_array_without_a_rate_has_the_models():
    for number in range(3):
        save(Path(f"data/{number}"), hum(number, 3000), 22_050)
    arrays = np.stack([samples(f"data/{number}.wav") for number in range(3)])
    expected = first_batch(WaveGlowDataModule, "data", val_path="data/0.wav")
    assert first_batch(WaveGlowDataModule, train_rows=arrays, val_rows=[(arrays[0], 22_050)]) == expected


def test_a_flat_folder_takes_its_speakers_from_its_table():
    for number in range(8):
        save(Path(f"data/{number}"), hum(number, 1500), 16_000)
    write(
        "data/metadata.csv",
        as_csv([("file_name", "wer"), *((f"{n}.wav", f"Jürg {n // 2}") for n in range(8))]).encode("cp1252"),
    )
    (data := RawNet2DataModule("data", columns={"speaker": "wer"}, encoding="cp1252")).setup("fit")
    assert len(data.class_names()) == 2 and data.class_names()[0].startswith("Jürg")


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ((b"No audio.", "a"), r"train_rows\[6\]"),
        ((np.zeros((80, 90)), "a"), r"train_rows\[6\]"),
        ((np.full(9, np.nan), "a"), r"train_rows\[6\].*NaN"),
        (("gone.wav", "a"), r"train_rows\[6\].*gone.wav"),
        ((hum(99, 900), None), r"train_rows\[6\].*speaker"),
    ],
)
def test_a_broken_row_is_named_each_time_or_skipped(files, row, words):
    given = {"train_rows": [*((path.read_bytes(), x) for path, x in files["train"]), row], "val_path": "data/val"}
    for _ in range(2):
        with pytest.raises(InputError, match=words):
            first_batch(RawNet2DataModule, **given)
    assert first_batch(RawNet2DataModule, **given, skip_broken=True) == first_batch(RawNet2DataModule, "data")


def test_a_table_must_give_each_recording_one_speaker(files):
    rows = files["train"]
    for table, words in (([*rows, (rows[0][0], "id2")], "line 7.*id2.*id0"), ([row[:1] for row in rows], "columns")):
        with pytest.raises(InputError, match=words):
            RawNet2DataModule(write("all.csv", as_csv(table))).setup("fit")


def test_trials_may_be_json_lines_over_a_table(files):
    write("val.csv", as_csv([("path", "speaker"), *files["val"]]))
    (a, _), (b, _), (c, _), _ = files["val"]
    trials = [{"test": str(x), "enrol": str(a), "label": x == b} for x in (b, c)]
    data = RawNet2DataModule(
        train_path="data/train", val_path="val.csv", val_trials=write("t.jsonl", as_json_lines(trials))
    )
    data.setup("fit")
    assert data.trials("val").names == [str(a), str(b), str(c)] and data.trials("val").is_target.tolist() == [
        True,
        False,
    ]


@pytest.mark.slow
def test_speakers_that_training_has_seen_are_named_beside_the_score_and_on_the_card(tmp_path):
    write_speakers(tmp_path / "data/train", range(4), each=3)
    write_speakers(tmp_path / "data/val", [7, 8])
    names = write_speakers(tmp_path / "data/test", [9])
    for number in range(2):
        save(tmp_path / f"data/test/id1/other/{number}", hum(200 + number, 1500), 16_000)
    write_trials(tmp_path / "data/trials.txt", [*names, "id1/other/0.wav", "id1/other/1.wav"])
    run("fit", *kit_for("rawnet2").flags("data"), "--trainer.max_steps=1", "--trainer.default_root_dir=run").succeeded()
    best = "run/checkpoints/best.ckpt"
    assert "1 of 2" in run("test", "--ckpt_path", best, "--trainer.default_root_dir=run").succeeded().out
    assert "1 of 2" in json.loads(Path("run/test.json").read_text())["test/seen_in_training"]
    assert (
        "seen_in"
        not in run(
            "test",
            "--ckpt_path",
            best,
            "--data.test_trials=null",
            "--data.data_dir=data/val",
            "--data.test_path=data/val",
        )
        .succeeded()
        .out
    )
    run("export", "--ckpt_path", best, "--output=shared", "--format=safetensors").succeeded()
    assert "1 of 2" in (card := Path("shared/README.md").read_text()) and "id1" not in card


@pytest.mark.slow
def test_a_run_on_arrays_resumes_exactly_and_its_checkpoint_holds_none(files):
    rows = {f"{split}_rows": [(samples(path), speaker) for path, speaker in own] for split, own in files.items()}
    for folder, steps in (("whole", 5), ("parts", 2), ("parts", 5)):
        torch.manual_seed(0)
        model, data = kit_for("rawnet2").build(None)[0], RawNet2DataModule(**rows, batch_size=2, augment={"noise": 0.5})
        arguments = trainer_arguments(model, folder, max_steps=steps, limit_val_batches=0, accelerator="cpu")
        Trainer(**arguments).fit(model, data, ckpt_path="last")
    assert_same_weights(load("whole"), load("parts"))
    assert "train_rows" not in load("whole")["datamodule_hyper_parameters"]
