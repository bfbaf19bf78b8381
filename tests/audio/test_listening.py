"""STOI and PESQ, the baseline without training, and how a run reports them."""

import json
import math
import re
import shutil
import sys

import numpy as np
import pytest
import soundfile
import torch
from torchmetrics.functional.audio.stoi import short_time_objective_intelligibility

from lightning_models import InputError
from lightning_models.audio.files import read_audio
from lightning_models.datamodules.vocoding.builtin import LIBRIVOX
from lightning_models.metrics import PESQ, STOI
from lightning_models.postnet import PostNetFeatures
from lightning_models.vocoding import listening
from lightning_models.vocoding.griffin_lim import untrained_audio
from lightning_models.waveglow import WaveGlowFeatures
from tests.commands import run
from tests.kits import kit_for
from tests.kits.sound import save

CLIP = LIBRIVOX / "sense_and_sensibility_0880.flac"
SPEECH = read_audio(CLIP, 16_000)
KINDS = [STOI, pytest.param(PESQ, marks=pytest.mark.heavy)]


def noisy(audio, level):
    return audio + np.random.default_rng(0).normal(0, level, audio.shape).astype(np.float32)


def test_stoi_is_the_mean_of_torchmetrics_over_clips_without_their_padding():
    clips, metric = [SPEECH, SPEECH[:30_000]], STOI(16_000)
    target = np.stack([SPEECH, SPEECH])
    metric.update(preds := noisy(target, 0.02), target, ids=[0, 1], lengths=list(map(len, clips)))
    metric.update(preds[0], target[0], ids=[0])
    pairs = [(torch.tensor(row[: len(clip)]), torch.tensor(clip)) for row, clip in zip(preds, clips, strict=True)]
    assert metric.compute() == pytest.approx(np.mean([short_time_objective_intelligibility(*x, 16_000) for x in pairs]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_score_falls_with_noise_at_any_rate_and_passes_over_clips_without_speech(kind):
    speech, metric = read_audio(CLIP, 44_100), kind(44_100)
    scores = [metric.of_clip(audio, speech) for audio in (speech, noisy(speech, 0.005), 0 * speech)]
    assert scores[0] > scores[1] > scores[2] >= 0
    click = np.eye(1, 44_100, 9000, dtype=np.float32)[0]
    for target in (0 * speech, *[click] * (kind is STOI)):
        metric.update(noisy(target, 0.01), target)
    assert math.isnan(metric.compute())
    metric.update(speech, speech)
    assert metric.compute() == pytest.approx(scores[0])
    word = speech[44_100:55_000]
    assert metric.of_clip(word, word) > metric.of_clip(noisy(word, 0.01), word)


@pytest.mark.heavy
def test_pesq_takes_more_utterances_than_its_reference_code():
    bursts = np.tile(np.pad(SPEECH[16_000:21_000], 2500), 80)
    assert 1.1 < PESQ(16_000).of_clip(noisy(bursts, 1e-3), bursts) < 4.6


@pytest.mark.parametrize("features", [WaveGlowFeatures(), PostNetFeatures()], ids=["waveglow", "postnet"])
def test_the_baseline_is_intelligible(features):
    speech = read_audio(CLIP, 22_050)
    audio = untrained_audio(features, features.mel(torch.from_numpy(speech))).numpy()
    assert STOI(22_050).of_clip(audio, speech[: len(audio)]) > 0.96


def test_a_clips_baseline_is_computed_once(monkeypatch):
    features, calls = WaveGlowFeatures(sample_rate=16_000), []
    monkeypatch.setattr(listening, "untrained_audio", lambda *given: calls.append(1) or untrained_audio(*given))
    listener, clips = listening.Listener(features, needs_pesq=False), [SPEECH[:20_000], SPEECH[20_000:40_000]]
    scores = [listener.baseline(features.mel(torch.from_numpy(clip)), clip, False).scores for clip in clips * 2]
    assert len(calls) == 2 and scores[0] == scores[2] != scores[1]


@pytest.mark.parametrize(
    ("stoi", "pesq", "words"),
    [(0.9, 3, "beats .* STOI and PESQ"), (0.7, 3, "in PESQ alone"), (0.8, 1, "does not beat")],
)
def test_the_verdict_says_who_wins(stoi, pesq, words):
    scores = {"stoi": stoi, "pesq": pesq, "baseline_stoi": 0.8, "baseline_pesq": 2.0}
    assert re.search(words, listening.verdict(scores))


@pytest.fixture(params=["waveglow", "postnet"])
def flags(request, tmp_path):
    kit = kit_for(request.param)
    kit.write_data(tmp_path / "data")
    shutil.rmtree("data/val")
    for name, speech in {"a": SPEECH[8000:32_000], "b": SPEECH[32_000:], "c": SPEECH[9000:12_000]}.items():
        save(tmp_path / "data/val" / name, speech, 16_000)
    return [*kit.flags(tmp_path / "data"), "--trainer.default_root_dir", "run", "--trainer.val_check_interval", 1]


@pytest.mark.slow
@pytest.mark.parametrize("score", ["stoi", pytest.param("pesq", marks=pytest.mark.heavy)])
def test_a_run_is_steered_by_a_score_and_reports_it_beside_the_baseline(flags, score, tmp_path):
    said = run("fit", *flags, "--model.monitor", f"val/{score}", "--trainer.max_steps", 3).succeeded().err
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    best, last = summary["best_scores"], summary["last_scores"]
    assert best[f"val/baseline_{score}"] > best[f"val/{score}"] >= last[f"val/{score}"]
    assert best["val/verdict"] in said
    baseline = soundfile.read("run/samples/val-0-baseline.wav", dtype="float32")[0]
    assert STOI(16_000).of_clip(baseline, SPEECH[8000:32_000][: len(baseline)]) > 0.9
    shutil.copy("data/val/a.wav", "data/test")
    tested = run("test", "--ckpt_path", "run/checkpoints/best.ckpt").succeeded().out
    assert f"test/{score}" in tested and f"test/baseline_{score}" in tested


@pytest.mark.slow
def test_ranks_report_the_scores_of_one(flags, tmp_path):
    run("fit", *flags, "--trainer.max_steps", 1).succeeded()
    scores = []
    for ranks in (1, 2):
        run(
            "validate", "--ckpt_path", "run/checkpoints/best.ckpt", "--trainer.default_root_dir", ranks, ranks=ranks
        ).succeeded()
        scores.append(json.loads((tmp_path / f"{ranks}/validate.json").read_text()))
    for name in ("val/stoi", "val/baseline_stoi"):
        assert scores[0][name] == pytest.approx(scores[1][name], abs=1e-3)


def test_without_its_extra_pesq_is_left_out_unless_it_steers(monkeypatch):
    monkeypatch.setitem(sys.modules, "pesq", None)
    assert list(listening.Listener(WaveGlowFeatures(), needs_pesq=False).judges) == ["stoi"]
    with pytest.raises(InputError, match=r"\[pesq\]"):
        listening.Listener(WaveGlowFeatures(), needs_pesq=True)


@pytest.mark.slow
def test_a_score_that_no_clip_has_cannot_steer(flags, tmp_path):
    shutil.rmtree("data/val")
    save(tmp_path / "data/val/silence", np.zeros(9000), 16_000)
    run("fit", *flags, "--model.monitor", "val/stoi").refused("val/stoi", "speech")
