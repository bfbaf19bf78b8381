"""No stranger is let in: kinds of audio, their thresholds, galleries and probabilities."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy.signal import butter, sosfilt

from lightning_models import InputError, RawNet2
from lightning_models.audio import degradations
from lightning_models.audio.files import read_audio, resample
from lightning_models.audio.quality import Kind
from lightning_models.datamodules.readers.speakers.trials import Trials
from lightning_models.rawnet2 import Enrolments, UncalibratedError
from lightning_models.rawnet2.calibration import under_conditions
from lightning_models.rawnet2.recording import Recording
from lightning_models.rawnet2.scoring.thresholds import OperatingPoint, Scored, fit_logistic, operating_points
from tests.commands import run
from tests.frozen.test_frozen import FORMAT_1
from tests.rawnet2.test_real_recordings import CLIPS, RATE, SMALL, SPEECH

PHONE = degradations.through_telephone(SPEECH, RATE)
_HISS = np.random.default_rng(0).standard_normal(len(SPEECH))


@pytest.mark.parametrize(
    ("samples", "kind"),
    [
        (SPEECH, Kind.CLEAN),
        (np.pad(SPEECH, 2 * RATE), Kind.CLEAN),
        (PHONE, Kind.NARROW),
        (degradations.through_gsm(SPEECH, RATE), Kind.NARROW),
        (sosfilt(butter(4, [300, 3400], "band", fs=RATE, output="sos"), SPEECH), Kind.NARROW),
        (np.pad(degradations.with_noise(SPEECH, _HISS, 5), 2 * RATE), Kind.NOISY),
        (degradations.through_telephone(degradations.with_noise(SPEECH, _HISS, 5), RATE), Kind.NOISY | Kind.NARROW),
        (degradations.through_rate(SPEECH, RATE, 4000), Kind.NARROW | Kind.BARELY_AUDIBLE),
    ],
    ids=lambda value: str(value) if isinstance(value, Kind) else "",
)
def test_the_kind_of_audio_is_that_of_the_speech(samples, kind):
    assert Recording(samples, RATE, RATE).kind(trim=True) == kind
    assert Recording(resample(samples, RATE, 44_100), 44_100, RATE).kind(trim=True) == kind


@pytest.fixture
def trials():
    """One reader's clips stand for speakers, and their halves for recordings."""
    names = []
    for speaker, clip in enumerate(CLIPS[:3]):
        for number, half in enumerate(np.array_split(read_audio(clip, RATE)[: 3 * RATE], 2)):
            names.append(f"{speaker}-{number}.wav")
            soundfile.write(names[-1], half, RATE)
    pairs = itertools.combinations(names, 2)
    Path("trials.txt").write_text("".join(f"{int(one[0] == other[0])} {one} {other}\n" for one, other in pairs))
    return "trials.txt"


def test_decisions_look_at_speech_alone_while_embed_keeps_the_silence():
    model, padded = RawNet2(speakers=["a", "b"], **SMALL), np.pad(SPEECH, 2 * RATE)
    trimming = RawNet2(speakers=["a", "b"], trim_silence=True, **SMALL)
    trimming.load_state_dict(model.state_dict())
    other = np.pad(read_audio(CLIPS[1], RATE), 2 * RATE)
    assert model.verify(padded, other, 0.5) == trimming.verify(padded, other, 0.5)
    assert not model.embed(padded).allclose(trimming.embed(padded), atol=0.1)
    (known := Enrolments(model)).enrol("reader", padded)
    assert known.identify(other, threshold=0).score == pytest.approx(model.verify(padded, other, 0.5).score, abs=1e-5)


def test_a_kind_that_was_not_calibrated_is_refused_and_one_that_was_has_its_own_threshold(trials):
    model = RawNet2(speakers=["a", "b"], **SMALL)
    model.calibrate(trials, conditions=False)
    (known := Enrolments(model)).enrol("caller", PHONE)
    known.save("known.safetensors")
    decisions = (
        lambda: model.verify(SPEECH, PHONE),
        lambda: Enrolments.load("known.safetensors", model).identify(SPEECH),
        lambda: model.cluster([SPEECH, PHONE]),
    )
    for decide in decisions:
        with pytest.raises(UncalibratedError, match="narrow-band"):
            decide()
    assert model.verify(SPEECH, SPEECH).threshold == model.threshold
    assert model.verify(PHONE, PHONE, threshold=0.5) and len(model.cluster([SPEECH, PHONE], 2)) == 2
    model.calibrate(trials)
    assert all(decide() is not None for decide in decisions)
    assert model.verify(PHONE, PHONE).threshold != model.threshold
    strangers = [degradations.through_telephone(read_audio(Path(f"{n}-0.wav"), RATE), RATE) for n in range(3)]
    assert not any(model.verify(*pair) for pair in itertools.combinations(strangers, 2))
    model.threshold = 0.125
    model.save_checkpoint("set.ckpt")
    assert RawNet2.load_from_checkpoint("set.ckpt").verify(PHONE, SPEECH).threshold == 0.125
    with pytest.raises(InputError, match="share"):
        model.calibrate(trials, false_accept_rate=5)


@pytest.mark.parametrize("version", ["format_1", "format_2"])
def test_an_earlier_threshold_decides_on_wide_band_audio_alone(version):
    model = RawNet2.load_from_checkpoint(FORMAT_1.with_name(version) / "rawnet2/checkpoints/last.ckpt", min_speech=0.5)
    assert model.verify(SPEECH, SPEECH).threshold == model.threshold
    with pytest.raises(UncalibratedError):
        model.verify(PHONE, PHONE)


@pytest.mark.slow
def test_fine_tuning_calibrates_under_the_conditions(trials):
    for name in Path().glob("*.wav"):
        for folder in (f"data/train/a{name.stem[0]}", f"data/val/b{name.stem[0]}"):
            Path(folder).mkdir(parents=True, exist_ok=True)
            soundfile.write(Path(folder, name), read_audio(name, RATE)[500 * ("val" in folder) :], RATE)
    RawNet2(speakers=["a", "b"], **SMALL).save_checkpoint("start.ckpt")
    flags = "--data.data_dir=data", "--data.batch_size=2", "--trainer.max_steps=2", "--trainer.default_root_dir=run"
    run("fit", "--config=rawnet2/finetune", "--model.init_from=start.ckpt", *flags).succeeded()
    points = RawNet2.load_from_checkpoint("run/checkpoints/best.ckpt").verifier.thresholds.points
    assert points.keys() >= {Kind.CLEAN, Kind.NOISY, Kind.NARROW}


@pytest.mark.parametrize("seed", range(10))
def test_a_threshold_is_the_lowest_that_holds_half_the_rate_in_each_condition_of_its_kind(seed, messages):
    random = np.random.default_rng(seed)
    is_target, rate = random.random(500) < 0.3, random.uniform(0.01, 0.3)
    conditions = {
        shift: Scored(
            (random.normal(shift, 1, 500) + 2 * is_target).round(seed % 3 + 1).astype("f"), np.full((500, 2), kind)
        )
        for shift, kind in ((0, Kind.CLEAN), (0.5, Kind.CLEAN), (3, Kind.NARROW))
    }
    points = operating_points(conditions, is_target, rate, 100)
    assert points.keys() == {Kind.CLEAN, Kind.NARROW} and not messages
    for kind, point in points.items():
        groups = [scores[~is_target] for scores, kinds in conditions.values() if kinds[0, 0] == kind]
        worst = [max((own >= at).mean() for own in groups) for at in (point.threshold, point.threshold - 1e-4)]
        assert worst[0] <= rate / 2 < worst[1]
    operating_points(conditions, is_target, 0.001, 100)
    assert "3,000" in messages[-1]


def test_trials_with_a_flaw_on_one_side_give_no_threshold_for_it():
    is_target, kinds = np.arange(1000) % 3 == 0, np.zeros((1000, 2), int)
    kinds[::2, 1] = Kind.NARROW
    assert [*operating_points({"clean": Scored(1.0 * is_target, kinds)}, is_target, 0.02, 50)] == [Kind.CLEAN]


@pytest.mark.parametrize("people", [1, 10, 300])
@pytest.mark.parametrize("spread", ["normal", "logistic"])
def test_the_rate_holds_for_a_whole_gallery(people, spread):
    draw, is_target = getattr(np.random.default_rng(0), spread), np.arange(40_000) % 10 == 0
    scored = Scored(draw(6 * is_target), np.zeros((len(is_target), 2), int))
    threshold = operating_points({"clean": scored}, is_target, 0.02, 100)[Kind.CLEAN].among(people)
    assert 0 < (draw(size=(20_000, people)).max(1) >= threshold).mean() < 0.015


def test_identify_is_stricter_with_more_people():
    model = RawNet2(speakers=["a", "b"], **SMALL)
    other = read_audio(CLIPS[1], RATE)
    score = model.verify(SPEECH, other, threshold=0).score
    model.verifier.thresholds.store({Kind.CLEAN: OperatingPoint(2 * score - 1, tail=1.5 * (1 - score))}, {})
    known, names = Enrolments(model), []
    for name in "abc":
        known.enrol(name, SPEECH)
        names.append(known.identify(other).name)
    assert names == ["a", "a", None] and known.identify(other, threshold=2 * score - 1).name == "a"
    assert known.identify(SPEECH).name == "a"


def test_probabilities_are_calibrated_and_no_surer_than_the_evidence():
    random = np.random.default_rng(0)
    line = fit_logistic(random.normal(2, 1, 4000), random.normal(0, 1, 36_000))
    assert line == pytest.approx([2, -2], abs=0.1)  # The log odds of these two normal distributions.
    point = OperatingPoint(0, 0, *line, evidence=8)
    assert [point.probability(score) for score in (-math.inf, 1, 1e9)] == pytest.approx([0.1, 0.5, 0.9], abs=0.02)
    assert OperatingPoint(0).probability(1) is None


def test_a_long_list_has_a_thousand_recordings_under_the_conditions_with_trials_of_both_kinds():
    pairs = np.arange(8000, dtype=np.int32).reshape(-1, 2)
    trials = Trials([*map(str, range(8000))], pairs, np.arange(4000) < 300)
    chosen = trials.among(under_conditions(trials))
    assert len(chosen.names) == 1000 and chosen.is_target.sum() == 250 == (~chosen.is_target).sum()
