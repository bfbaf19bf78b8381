"""A trained model: scores, decisions, enrolments and `predict`."""

import csv
import itertools
import json
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F
from PIL import Image

from lightning_models import InputError, RawNet2
from lightning_models.core.modes import inference
from lightning_models.datamodules.rawnet2 import batches
from lightning_models.datamodules.rawnet2.prediction import Inputs
from lightning_models.datamodules.rawnet2.synthetic import utterance
from lightning_models.datamodules.readers.recordings.index import Recordings
from lightning_models.metrics.verification import ErrorCurve
from lightning_models.rawnet2 import Enrolments
from tests.commands import run
from tests.kits import kit_for
from tests.kits.sound import save
from tests.rawnet2.parity import UNRECORDED

pytestmark = pytest.mark.slow

KIT = kit_for("rawnet2")
MODERN = "energy_hop=40 pooling=statistics loss=aam whitening=0.5 as_norm=5 previews=3"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speakers")
    KIT.write_data(folder / "data")
    KIT.lengthen(folder / "data/val")
    flags = [*(f"--model.{one}" for one in MODERN.split()), "--data.augment.speeds=[1, 1.1]", "--averaging.mode=ema"]
    run(
        "fit", *KIT.flags(folder / "data"), *flags, "--trainer.default_root_dir", folder, "--trainer.max_steps=30"
    ).succeeded()
    return folder


@pytest.fixture
def best(folder):
    return folder / "checkpoints/best.ckpt"


@pytest.fixture
def model(best):
    return RawNet2.load_from_checkpoint(best)


def test_test_predict_and_verify_give_the_same_scores(folder, best, model, tmp_path):
    run("test", "--ckpt_path", best, "--trainer.default_root_dir", "out", ranks=2).succeeded()
    saved = (tmp_path / "out/predictions/test.txt").read_text()
    scored = run(
        "predict", "--ckpt_path", best, "--input", folder / "data/test_trials.txt", "--output", "-"
    ).succeeded()
    assert scored.out == saved and len(rows := [line.split() for line in saved.splitlines()]) == 36
    curve = ErrorCurve.of(np.array([float(row[2]) for row in rows]), np.array([row[3] == "target" for row in rows]))
    assert json.loads((tmp_path / "out/test.json").read_text())["test/eer"] == pytest.approx(
        100 * curve.equal_error()[0]
    )
    assert np.asarray(Image.open("out/samples/test-errors.png")).std() > 10
    for a, b, score, _ in rows[:4]:
        result = model.verify(folder / "data/test" / a, folder / "data/test" / b, threshold=model.threshold)
        assert result.score == pytest.approx(float(score), abs=1e-3)
        assert bool(result) == result.same_speaker == (result.score >= model.threshold)


def test_unlabelled_trials_are_scored_from_another_folder(folder, best, tmp_path):
    (tmp_path / "pairs.txt").write_text("s30/take/0.wav s31/take/0.wav\n")
    flags = ["--ckpt_path", best, "--input", "pairs.txt", "--output", "scores.txt"]
    run("predict", *flags).refused("pairs.txt, line 1")
    run("predict", *flags, "--data.trials_dir", folder / "data/test").succeeded()
    assert len((tmp_path / "scores.txt").read_text().split()) == 3


@pytest.mark.parametrize(("suffix", "dialect"), [("csv", "excel"), ("TSV", "excel-tab")])
def test_tables_hold_no_formula_and_can_be_read_back(model, tmp_path, suffix, dialect):
    names = ["+a, b.wav", "-c;=d.wav", "=1+1.wav", '@e "f".wav', "silent.wav"]
    for number, name in enumerate(names):
        soundfile.write(name, utterance(number % 3, 0) * (name != "silent.wav"), 16_000)
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([number % 2, *pair] for number, pair in enumerate(itertools.pairwise(names)))

    def table(source, name, groups):
        inputs, output = Inputs(source, None, tmp_path / "cache", 16_000, groups), tmp_path / f"{name}.{suffix}"
        embeddings = np.random.default_rng(0).normal(size=(len(names), 48)).astype(np.float32)
        inputs.write(output, embeddings, model.verifier, model.verifier.scorer())
        with output.open(newline="") as file:
            return list(csv.DictReader(file, dialect=dialect))

    groups, scores = table(tmp_path, "groups", True), table(tmp_path / "pairs.csv", "scores", False)
    files = [f"./{name}" for name in names[:-1]] + names[-1:]
    assert [row["file"] for row in groups] == files and groups[-1]["speaker"] == "no-speech"
    assert [(row["enrol"], row["test"]) for row in scores] == list(itertools.pairwise(files))
    assert [bool(row["score"]) for row in scores] == [True, True, True, False]
    assert table(tmp_path / f"groups.{suffix}", "again", True) == groups
    assert table(tmp_path / f"scores.{suffix}", "again", False) == scores
    with pytest.raises(InputError, match="--output"):
        Inputs(tmp_path, None, tmp_path / "cache", 16_000).check_output(tmp_path / f"embeddings.{suffix}")


def test_the_threshold_is_the_validations_and_belongs_to_its_scoring(folder, best, model):
    rows = [line.split() for line in (folder / "predictions/val.txt").read_text().splitlines()]
    strangers = sorted(float(row[2]) for row in rows if row[3] == "nontarget")
    assert model.threshold == pytest.approx(strangers[-1 - len(strangers) // 100], abs=1e-4)
    assert RawNet2.load_from_checkpoint(best, as_norm=None).threshold is None


def test_an_imported_model_decides_nothing_until_it_is_calibrated(reference, folder):
    path, voice = reference / "parity/rawnet2/weights.safetensors", utterance(0, 0)
    KIT.write_data((trials := Path("own/test_trials.txt")).parent)
    KIT.lengthen(Path("own/test"))
    model = RawNet2.from_original(path, **UNRECORDED)
    with pytest.raises(InputError, match=r"calibrate.*threshold"):
        model.verify(voice, voice)
    assert model.verify(voice, voice, threshold=0.99).same_speaker
    model.calibrate(trials)
    model.save_checkpoint("a.ckpt")
    assert RawNet2.load_from_checkpoint("a.ckpt").verify(voice, voice) == model.verify(voice, voice)
    with pytest.raises(InputError, match="cohort_dir"):
        RawNet2.from_original(path, **UNRECORDED, as_norm=5, trials=trials)
    flags = ["--overlap", 1800, "--as_norm", 3, "--trials", trials, "--cohort_dir", folder / "data/val"]
    run("import", "rawnet2", path, "b.ckpt", *flags).succeeded()
    assert RawNet2.load_from_checkpoint("b.ckpt").threshold not in (None, model.threshold)


def test_enrolled_speakers_are_identified_after_a_reload(model, tmp_path):
    names, enrolments = ["../ann", "Zoë 2", "__metadata__"], Enrolments(model)
    for speaker, name in enumerate(names):
        enrolments.enrol(name, [utterance(speaker, 0), utterance(speaker, 1)])
        enrolments.enrol(name, utterance(speaker, 2))
    enrolments.save("speakers")
    loaded = Enrolments.load("speakers", model)
    assert [loaded.identify(utterance(speaker, 3), threshold=-math.inf).name for speaker in range(3)] == names
    assert loaded.identify(utterance(0, 3)) == enrolments.identify(utterance(0, 3))
    assert loaded.identify(utterance(0, 3), threshold=math.inf).name is None
    loaded.remove(names[0])
    assert list(loaded.identify(utterance(1, 3)).scores) == names[1:]
    model.network.embedding.bias.data += 1
    with pytest.raises(InputError, match="speakers"):
        Enrolments.load("speakers", model)
    (tmp_path / "speakers").write_text("{}")
    with pytest.raises(InputError, match="damaged"):
        Enrolments.load("speakers", model)


def test_odd_recordings_give_finite_embeddings_that_agree_with_their_samples(model, tmp_path):
    voice = utterance(0, 0)
    cases = {"silent": (0 * voice, 16_000), "short": (voice[:1], 44_100), "phone": (voice, 8000), "cd": (voice, 44_100)}
    for name, (samples, rate) in cases.items():
        save(tmp_path / name, samples, rate, messy=2)
        from_file, stereo = model.embed(f"{name}.flac"), soundfile.read(f"{name}.flac", dtype="int16")[0]
        assert from_file.shape == (48,) and from_file.isfinite().all()
        for layout in (stereo, torch.from_numpy(stereo.T)) if len(stereo) > 2 else ():
            assert torch.cosine_similarity(model.embed(layout, sample_rate=rate), from_file, 0) > 0.99


def test_a_long_recording_is_never_held_whole(best, tmp_path):
    model = RawNet2.load_from_checkpoint(best, overlap=0)
    save(tmp_path / "long", np.tile(utterance(0, 0), 150), 16_000)
    recordings = Recordings.checked(tmp_path, ["long.wav"], tmp_path / "cache")
    tracemalloc.start()
    with inference(model):
        embedding = model.predict_step(batches.UtteranceBatches(recordings, model.windowing).load(range(1), None), 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.isfinite(embedding).all() and peak < 4 * recordings.facts["frames"][0] / 2


def _closest(rows, voiceprints):
    """The highest cosine between any two of them."""
    return float((F.normalize(rows.float()) @ F.normalize(voiceprints.float()).T).max())


def _voiceprints(model, folder):
    """Of the training speakers, before whitening."""
    verifier = model.verifier
    own = [
        np.mean([verifier.embed_versions(x, 0).embedding for x in verifier.open(one.rglob("*.wav"))], 0)
        for one in (folder / "data/train").iterdir()
    ]
    return torch.from_numpy(np.stack(own))


@pytest.mark.parametrize("name", ["shared", "one.safetensors"])
def test_an_export_scores_alike_and_holds_no_training_speaker(model, folder, name):
    model.export(name, "safetensors")
    exported, voices = RawNet2.load_from_checkpoint(name), (utterance(0, 0), utterance(1, 0))
    assert exported.verify(*voices) == model.verify(*voices) and exported.threshold is not None
    assert not set(exported.assets["speakers"]) & set(model.assets["speakers"])
    assert b"s11" not in Path(name, "model.safetensors" * (name == "shared")).read_bytes().partition(b"}}")[0]
    assert _closest(exported.network.classifier.weight.detach(), model.network.classifier.weight.detach()) < 0.8
    whiten = exported.verifier.scorer().finish
    rows = (
        torch.from_numpy(whiten(x.numpy()))
        for x in (exported.calibration.measured["cohort"], _voiceprints(model, folder))
    )
    assert _closest(*rows) < 0.9


def test_an_earlier_cohort_of_voiceprints_stays_out_of_an_export_with_its_threshold(model, folder):
    del model.calibration.measured["is_synthetic"]
    model.calibration.measured["cohort"] = own = _voiceprints(model, folder)
    model.export("old.safetensors", "safetensors")
    exported = RawNet2.load_from_checkpoint("old.safetensors")
    assert torch.cdist(exported.calibration.measured["cohort"], own).min() > 0 and exported.threshold is None
    assert model.calibration.measured["cohort"] is own and model.threshold is not None
    exported.calibrate(folder / "data/test_trials.txt")
    exported.export("new.safetensors", "safetensors")
    assert RawNet2.load_from_checkpoint("new.safetensors").threshold == exported.threshold is not None
