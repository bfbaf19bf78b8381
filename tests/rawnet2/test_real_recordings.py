"""Silence, pauses, odd channels and rates; thresholds, grouping and gradients."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file

from lightning_models import InputError, PostNet, RawNet2
from lightning_models.audio import degradations, speech
from lightning_models.audio.files import mixed, read_audio, read_crop, resample
from lightning_models.checkpoints.importing import only_parameters
from lightning_models.checkpoints.loading import import_original
from lightning_models.datamodules import RawNet2DataModule
from lightning_models.datamodules.rawnet2.augmentation import AugmentationSettings, Augmenter
from lightning_models.datamodules.rawnet2.synthetic import utterance
from lightning_models.datamodules.readers.speakers.layout import speaker_set
from lightning_models.rawnet2 import Enrolments, NoSpeechError
from lightning_models.rawnet2.scoring.clustering import cluster
from lightning_models.rawnet2.scoring.scorer import Scorer, Scoring, describe_speakers
from tests.commands import ROOT, assert_same_weights, load, run
from tests.frozen.test_frozen import FORMAT_1
from tests.rawnet2.parity import UNRECORDED
from tests.rawnet2.test_data import augmented

RATE = 16_000
CLIPS = sorted((ROOT / "datamodules/vocoding/librivox").glob("*.flac"))
SPEECH = read_audio(CLIPS[0], RATE)[: 3 * RATE]
_TIME = np.arange(3 * RATE) / RATE
NO_SPEECH = {
    "silence": 0 * _TIME,
    "offset": 0 * _TIME + 0.1,
    "hiss": np.random.default_rng(0).normal(0, 0.1, len(_TIME)),
    "hum": sum(np.sin(2 * np.pi * 50 * order * _TIME) / order for order in range(1, 8)) / 4,
    "tone": np.sin(2 * np.pi * 440 * _TIME) / 2,
}
SMALL = {"window": 4000, "sinc_filters": 16, "energy_hop": 160, "channels": [8], "pooling": "statistics"}


def _model(**settings):
    model = RawNet2(speakers=["a", "b"], **SMALL | {"embedding_size": 12} | settings)
    model.threshold = 0.5
    return model


def _write(path, samples, rate=RATE):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate)


@pytest.mark.parametrize("kind", NO_SPEECH)
def test_no_speech_is_nobody(kind):
    released = RawNet2.load_from_checkpoint(FORMAT_1 / "rawnet2/checkpoints/last.ckpt")
    _write("nothing.wav", NO_SPEECH[kind])
    for model in (_model(trim_silence=True), released):
        (known := Enrolments(model)).enrol("reader", SPEECH)
        for refused in (lambda: model.verify(SPEECH, "nothing.wav"), lambda: known.identify("nothing.wav")):  # noqa: B023
            with pytest.raises(NoSpeechError, match=r"nothing\.wav"):
                refused()
        with pytest.raises(NoSpeechError):
            known.enrol("nobody", [SPEECH, NO_SPEECH[kind]])
        assert known.names == ["reader"]
    assert np.isfinite(_model(min_speech=0).verify(SPEECH, "nothing.wav").score)


@pytest.mark.slow
def test_predict_marks_what_has_no_speech():
    _model(trim_silence=True).save_checkpoint("model.ckpt")
    for name, samples in (("a", SPEECH), ("b", SPEECH[::-1] * 0), ("c", SPEECH / 2)):
        _write(f"in/{name}.wav", samples)
    Path("in/trials.txt").write_text("a.wav b.wav\na.wav c.wav\n")
    predict = ["predict", "--ckpt_path", "model.ckpt", "--input"]
    assert "b.wav" in run(*predict, "in", "--output", "out.npz").succeeded().err
    assert np.load("out.npz")["has_speech"].tolist() == [True, False, True]
    first, second = (line.split() for line in run(*predict, "in/trials.txt", "--output", "-").out.splitlines())
    assert first[2:] == ["-inf", "no-speech"] and float(second[-1]) > 0.99
    grouped = run(*predict, "in", "--output", "-", "--data.task", "cluster").succeeded().out
    assert grouped == "a.wav speaker0\nb.wav no-speech\nc.wav speaker0\n"
    assert RawNet2.load_from_checkpoint("model.ckpt").cluster("in", 2) == {"a.wav": 0, "b.wav": -1, "c.wav": 1}


def test_trimming_takes_pauses_out_and_is_part_of_the_model(messages):
    paused = np.concatenate([np.zeros(2 * RATE), SPEECH, np.zeros(4 * RATE)])
    trimming, plain = _model(trim_silence=True), _model()
    moved = [(model.embed(paused) - model.embed(SPEECH)).norm() for model in (trimming, plain)]
    assert moved[0] < moved[1] / 5
    assert len(messages) == 1
    plain.embed(resample(SPEECH, RATE, 8000), 8000)
    assert len(set(messages)) == 2
    (known := Enrolments(plain)).enrol("reader", SPEECH)
    known.save("known.safetensors")
    with pytest.raises(InputError, match=r"known\.safetensors"):
        Enrolments.load("known.safetensors", trimming)
    plain.trim_silence = True
    assert plain.threshold is None


@pytest.mark.parametrize("block", [700, 1 << 20])
def test_the_detector_gives_what_it_does_frame_by_frame(block):
    samples = np.concatenate([SPEECH, NO_SPEECH["hiss"], SPEECH, SPEECH[:100]], dtype=np.float32)
    frames, found = map(
        np.concatenate, zip(*speech.chances(np.split(samples, range(block, len(samples), block))), strict=True)
    )
    detector = torch.jit.load(speech.detector_file())
    np.testing.assert_allclose(found, [detector(torch.from_numpy(one)[None], RATE).item() for one in frames], atol=1e-4)


def test_channels_in_opposite_phase_do_not_cancel():
    for name, signs in (("same.wav", [1, 1]), ("opposite.wav", [1, -1]), ("four.wav", [1, -1, -1, 1])):
        _write(name, SPEECH[:, None] * signs)
        np.testing.assert_allclose(read_audio(Path(name), RATE), SPEECH, atol=1e-4)
    model, vocoder = _model(), PostNet(channels=8, bank_size=2)
    torch.testing.assert_close(model.embed(np.stack([SPEECH, -SPEECH])), model.embed(SPEECH))
    torch.testing.assert_close(vocoder.mel("opposite.wav"), vocoder.mel("same.wav"), atol=0.02, rtol=0)
    unrelated = np.stack([SPEECH, SPEECH[::-1]], axis=1)
    assert np.array_equal(mixed(unrelated), unrelated.mean(axis=1))


@pytest.mark.parametrize("kind", ["microphone", "pauses", "telephone", "codec", "resample"])
def test_each_augmentation_changes_crops_by_its_generator_alone(kind, tmp_path):
    augmenter, crop = Augmenter(AugmentationSettings(**{kind: 1.0}), tmp_path), SPEECH[RATE : 2 * RATE]
    for seed in range(8):
        one, again = (augmented(augmenter, crop, seed) for _ in range(2))
        assert np.array_equal(one, again) and not np.array_equal(one, crop)
        assert one.shape == crop.shape and 0.3 < degradations.rms(one) / degradations.rms(crop) < 1.5


@pytest.mark.parametrize("length", [RATE, 12_345])
def test_a_codecs_error_is_10_to_20_db_below_the_sound_and_silence_stays(length, tmp_path):
    crop = np.pad(np.random.default_rng(0).normal(0, 0.1, length).astype(np.float32), (2000, 0))
    for seed in range(8):
        coded = augmented(Augmenter(AugmentationSettings(codec=1), tmp_path), crop, seed)
        assert 0.095 < degradations.rms(coded - crop) / degradations.rms(crop) < 0.33 and not coded[:1000].any()


@pytest.mark.parametrize("in_training", [False, True])
def test_a_telephone_keeps_its_band_alone(in_training, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, RATE).astype(np.float32)
    augmenter = Augmenter(AugmentationSettings(telephone=1), tmp_path)
    narrow = augmented(augmenter, noise, 0) if in_training else degradations.through_telephone(noise, RATE)
    before, after = (np.abs(np.fft.rfft(x)) for x in (noise, narrow))
    shares = [after[band].mean() / before[band].mean() for band in (slice(80), slice(500, 3000), slice(4200, 8000))]
    assert shares == pytest.approx([0, 1, 0], abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_under_conditions_resumes_and_reports_a_table(ranks):
    for speaker in range(5):
        for number in range(2):
            _write(f"data/s{speaker}/{number}.wav", utterance(speaker, number, syllables=5))
    fit = ["fit", "--config=rawnet2/small", "--data.data_dir=data", "--data.batch_size=4", "--model.previews=0"]
    fit += [f"--model.{name}={value}" for name, value in SMALL.items()] + [
        "--model.overlap=0",
        "--data.val_seconds=0.5",
    ]
    for folder, steps in (("whole", 4), ("parts", 2), ("parts", 4)):
        flags = ["--trainer.default_root_dir", folder, "--trainer.max_steps", steps, "--model.schedule.name=fixed"]
        said = run(*fit, *flags, ranks=ranks).succeeded()
    assert_same_weights(load("parts"), load("whole"))
    assert load("whole")["callbacks"]["Scores"]["best"]["scores"]["val/trials"].startswith("8 ")
    assert "Warning" in said.err and "false-accept" in said.err
    test = ["test", "--ckpt_path", "whole/checkpoints/last.ckpt", "--data.test_path", "data"]
    table, alone = run(*test, ranks=ranks).succeeded().out, run(*test, "--data.conditions=false").succeeded().out
    assert table.count("false accepts") == 19 and "telephone_both_sides" in table and "false accepts" not in alone
    assert table.split()[:6] == alone.split()[:6]
    assert 0 < RawNet2.load_from_checkpoint("whole/checkpoints/last.ckpt").verify(SPEECH, SPEECH).probability <= 1


def test_groups_follow_the_count_or_the_threshold():
    random, scorer = np.random.default_rng(0), Scorer(Scoring(), {})
    owners = [0, 1, 0, 2, 1, 2, 2, 3]
    embeddings, heard = np.eye(9)[owners] + random.normal(0, 0.05, (8, 9)), np.ones(8, bool)

    def groups(rows, count, kinds=(0,) * 8):
        return cluster(rows, heard, scorer, count, np.array(kinds), np.array([0.5, 2]))

    assert groups(embeddings, None) == groups(embeddings, 4) == owners
    assert groups(embeddings, None, [1, 0, 0, 0, 0, 0, 0, 0]) == [0, 1, 2, 3, 1, 3, 3, 4]
    for count in range(1, 9):
        assert len(set(groups(np.ones((8, 9)), count))) == count
    with pytest.raises(InputError, match="num_speakers"):
        groups(embeddings, 9)


@pytest.mark.parametrize(
    "settings",
    [
        {"trim_silence": True, "whitening": 0.5},
        {"energy_hop": None, "pooling": "gru"},
        {"across_bands": True, "channels": [4, 4, 8]},
    ],
)
def test_the_differentiable_embedding_is_embeds(settings):
    model = _model(gru_size=8, **settings)
    model.calibration.measured |= describe_speakers(
        np.random.default_rng(0).normal(size=(30, 1, 12)), np.arange(30) % 3
    )
    lengths = [len(SPEECH), 20_000, 1500]
    batch = torch.from_numpy(np.stack([SPEECH * (np.arange(len(SPEECH)) > 6000), SPEECH / 3, SPEECH])).requires_grad_()
    found = model.embed_differentiable(batch, lengths)
    expected = model.embed([row[:length] for row, length in zip(batch, lengths, strict=True)])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    found.square().sum().backward()
    assert batch.grad.isfinite().all() and batch.grad.any(1).all() and not batch.grad[1, 20_000:].any()
    assert model.training


@pytest.mark.slow
def test_kaldi_s_segments_are_the_utterances():
    whole = np.concatenate([utterance(speaker, 0) for speaker in range(4)])
    _write("kaldi/talk.flac", whole)
    Path("kaldi/wav.scp").write_text("talk talk.flac\n")
    Path("kaldi/utt2spk").write_text("".join(f"u{n} s{n // 2}\n" for n in range(8)))
    lines = [f"u{n} talk {0.8 * n:.2f} {0.8 * (n + 1) if n < 7 else -1:.2f}\r\n" for n in range(8)]
    Path("kaldi/segments").write_text("".join(lines))
    people = speaker_set(Path("kaldi"))
    for name, expected in zip(people.files, np.split(whole, 8), strict=True):
        np.testing.assert_allclose(read_audio(people.root / name, RATE), expected, atol=1e-4)
        np.testing.assert_allclose(
            read_crop(people.root / name, RATE, RATE, 12_000, 900), np.pad(expected[12_000:], (0, 100)), atol=1e-4
        )
    run("fit", "--config=rawnet2/demo", "--data.data_dir=kaldi", "--trainer.max_steps=1").succeeded()
    for line, words in (
        ("u0 talk 2 1", "line 1"),
        ("u0 talk 0,5 1", "line 1"),
        ("u0 other 0 1", "other"),
        ("u0 talk 90 91", "90"),
    ):
        Path("kaldi/segments").write_text("\n".join([line, *lines[1:]]))
        with pytest.raises(InputError, match=words):
            RawNet2DataModule("kaldi").setup("fit")


def test_the_optimiser_beside_the_latest_weights_is_read(reference, messages):
    weights = load_file(reference / "parity/rawnet2/weights.safetensors")
    groups = [
        [x for name, x in only_parameters(weights).items() if ("bn" in name) == is_norm] for is_norm in (False, True)
    ]
    optimizer = torch.optim.Adam([{"params": group} for group in groups], amsgrad=True)
    for weight in (*groups[0], *groups[1]):
        weight.grad = torch.full_like(weight, 2.0)
    optimizer.step()
    torch.save(optimizer.state_dict(), "best_opt_eval.pt")
    for name in ("TA_9_0.0400.pt", "TA_10_0.0300.pt"):
        torch.save(weights, name)
    earlier, latest = (
        import_original(RawNet2, name, **UNRECORDED)[1] for name in ("TA_9_0.0400.pt", "TA_10_0.0300.pt")
    )
    assert not earlier["optimizer_states"][0]["state"] and any("best_opt_eval.pt" in message for message in messages)
    assert (latest["global_step"], latest["epoch"]) == (1, 11)
    assert all(
        state["exp_avg"].allclose(torch.tensor(0.2)) for state in latest["optimizer_states"][0]["state"].values()
    )
    with pytest.raises(InputError, match=r"best_opt_eval\.pt"):
        RawNet2.from_original("best_opt_eval.pt")
