"""Layouts, splits, the user's own mels and `predict`, which both vocoders share."""

import hashlib
import io
import shutil
import tarfile

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_models import InputError
from lightning_models.core import catalog
from lightning_models.datamodules import PostNetDataModule, WaveGlowDataModule
from lightning_models.datamodules.vocoding import builtin, clips
from tests.commands import load, run, snapshot
from tests.kits import kit_for
from tests.kits.sound import hum, save


def write_clips(folder, count, rate=22_050):
    for number in range(count):
        save(folder / f"c{number:03d}", hum(number, 900 + 211 * (number % 9)), rate)


def split_names(data_dir=None, **settings):
    datamodule = WaveGlowDataModule(data_dir, **settings)
    for stage in ("fit", "test") if settings.get("test_fraction") else ("fit",):
        datamodule.setup(stage)
    return {split: [name.decode() for name in one.recordings.names] for split, one in datamodule._clips.items()}


def test_a_folder_an_lj_folder_and_a_list_give_the_same_splits(tmp_path):
    write_clips(tmp_path / "lj/wavs", 20)
    rows = [f'c{n:03d}{separator}"Say, or|say\r\n' for n, separator in enumerate("|\t;," * 5)]
    (tmp_path / "lj/metadata.csv").write_text("".join(rows) + "||\r\n", "utf-8-sig")
    lines = ["# My clips", "", '".\\wavs\\c000.wav"', *(f" wavs/c{n:03d}.wav|Text. " for n in range(20))]
    (tmp_path / "lj/list.txt").write_text("\n".join(lines))
    found = [
        split_names(tmp_path / name, test_fraction=0.1, val_fraction=0.2) for name in ("lj/wavs", "lj", "lj/list.txt")
    ]
    assert found[0] == found[1] == found[2]
    assert found[0]["test"] == ["c018.wav", "c019.wav"]
    assert sorted(name for names in found[0].values() for name in names) == [f"c{n:03d}.wav" for n in range(20)]


def test_more_files_move_none_between_training_and_validation(tmp_path):
    write_clips(tmp_path / "data", 30)
    before = split_names("data", val_fraction=0.2)
    write_clips(tmp_path / "data", 60)
    after = split_names("data", val_fraction=0.2)
    assert all(set(before[split]) < set(after[split]) for split in before)


def test_a_copy_of_a_validation_clip_is_not_trained_on(tmp_path, messages):
    write_clips(tmp_path / "data", 5)
    save(tmp_path / "data/val/other name", hum(3, 900 + 211 * 3), 22_050, messy=2)
    assert split_names("data") == {
        "train": ["c000.wav", "c001.wav", "c002.wav", "c004.wav"],
        "val": ["other name.flac"],
    }
    assert any(" 1 " in message for message in messages)


def test_a_missing_listed_file_and_a_lone_recording_are_refused(tmp_path):
    write_clips(tmp_path / "data", 1)
    (tmp_path / "list.txt").write_text("data/c000.wav\n\ndata/gone.wav\n")
    with pytest.raises(InputError, match=r"list\.txt, line 3.*gone\.wav"):
        split_names("list.txt")
    with pytest.raises(InputError, match="data"):
        split_names("data")


def test_a_file_that_changes_is_checked_again(tmp_path):
    write_clips(tmp_path / "data", 4)
    split_names("data")
    (tmp_path / "data/c002.wav").write_text("Not audio.")
    with pytest.raises(InputError, match=r"c002\.wav"):
        split_names("data")


def test_a_long_recording_becomes_clips_that_join_to_it(tmp_path, monkeypatch):
    monkeypatch.setattr(clips, "MAX_CLIP_SECONDS", 1)
    write_clips(tmp_path / "data", 2)
    save(tmp_path / "data/val/long", hum(9, 80_001), 22_050)
    datamodule = PostNetDataModule("data")
    datamodule.setup("validate")
    pieces = [clip.audio for clip in datamodule.val_dataloader()]
    assert len(pieces) == 4
    np.testing.assert_array_equal(np.concatenate(pieces), soundfile.read("data/val/long.wav", dtype="float32")[0])


def test_buckets_hold_each_clip_once_with_little_padding(tmp_path):
    write_clips(tmp_path / "data", 91)
    datamodule = PostNetDataModule("data", batch_size=5, val_fraction=0)
    datamodule.setup("fit")
    batches = datamodule.training_batches()
    for seed in range(5):
        plan = batches.plan(np.random.default_rng(seed))
        lengths = batches.clips.lengths[plan]
        assert sorted(plan.flatten()) == list(range(90)) and lengths.sum() > 0.97 * lengths.max(1).sum() * 5


def test_lj_speech_is_downloaded_once_and_unpacked_only_into_its_folder(tmp_path, monkeypatch):
    write_clips(tmp_path / "source/wavs", 3)
    (tmp_path / "source/metadata.csv").write_text("c000|a|a\nc001|b|b\nc002|c|c\n")
    for name in ("bad", "good"):
        with tarfile.open(f"{name}.tar.bz2", "w:bz2") as archive:
            archive.add("source", "LJSpeech-1.1")
            if name == "bad":
                archive.addfile(tarfile.TarInfo("LJSpeech-1.1/../../escaped"), io.BytesIO())

    def fetch(name):
        monkeypatch.setattr(builtin, "_LJSPEECH_URL", (tmp_path / name).as_uri())
        monkeypatch.setattr(builtin, "_LJSPEECH_SHA256", hashlib.sha256((tmp_path / name).read_bytes()).hexdigest())
        return split_names(tmp_path / "data", dataset="ljspeech", download=True)

    with pytest.raises(InputError, match="escaped"):
        fetch("bad.tar.bz2")
    assert not list(tmp_path.rglob("escaped")) and not (tmp_path / "data/LJSpeech-1.1").exists()
    assert len(fetch("good.tar.bz2")["train"]) == 2
    assert len(fetch("bad.tar.bz2")["train"]) == 2


@pytest.fixture(scope="module", params=["waveglow", "postnet"])
def trained(request, tmp_path_factory):
    """A kit, and a folder with its `data`, its `mels` and a `run` on them, with a short and a silent clip a set."""
    kit, folder = kit_for(request.param), tmp_path_factory.mktemp(request.param)
    kit.write_data(folder / "data")
    for offset, split in enumerate(("train", "val")):
        save(folder / "data" / split / "short", hum(offset, 5), 16_000)
        save(folder / "data" / split / "silent", np.zeros(900 + offset), 16_000)
    run("mels", "--config", f"{kit.name}/demo", "--input", folder / "data", "--output", folder / "mels").succeeded()
    flags = ["--data.mel_dir", folder / "mels", "--trainer.default_root_dir", folder / "run", "--trainer.max_steps", 9]
    run("fit", *kit.flags(folder / "data"), *flags).succeeded()
    return kit, folder


@pytest.mark.slow
def test_sounds_and_images_reach_the_run_folder_and_tensorboard(trained):
    samples = trained[1] / "run/samples"
    assert (
        soundfile.info(samples / "val-00000009-0-resynthesis.wav").frames
        == soundfile.info(samples / "val-0-recording.wav").frames
    )
    assert np.asarray(Image.open(samples / "val-00000009-0-mels.png")).std() > 10
    tags = EventAccumulator(str(trained[1] / "run/tensorboard")).Reload().Tags()
    assert (
        "val/0-resynthesis" in tags["audio"]
        and tags["images"] == ["val/0-mels"]
        and "val/mel_distance" in tags["scalars"]
    )


@pytest.mark.parametrize("kind", [WaveGlowDataModule, PostNetDataModule])
def test_a_crop_of_the_users_mel_lines_up_with_its_target(tmp_path, kind):
    features = kind.default_features
    for number in range(4):
        save(tmp_path / f"data/{number}", np.random.default_rng(number).normal(0, 0.1, 9000), 22_050)
        mel = features.mel(torch.from_numpy(soundfile.read(f"data/{number}.wav", dtype="float32")[0]))
        (tmp_path / "mels").mkdir(exist_ok=True)
        torch.save(mel.T[:-1] + 0.125, f"mels/{number}.wav.pt")  # Transposed, a frame short, and recognisable.
    size = {"segment_samples": 3000} if kind is WaveGlowDataModule else {"segment_frames": 12}
    datamodule = kind("data", mel_dir="mels", **size)
    datamodule.setup("fit")
    batch = next(iter(datamodule.train_dataloader()))
    if kind is WaveGlowDataModule:
        expected = features.mel(batch.target)
    else:
        expected = features.scale(features.filters() @ 10 ** (5 * batch.target.mT - 4))
    torch.testing.assert_close(batch.mel[..., 3:-3], expected[..., 3:-3] + 0.125, atol=2e-2, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.unlink(), ["clip 0003.wav"]),
        (lambda path: torch.save(torch.load(path).repeat(1, 2), path), ["clip 0003.pt", "frames", "hop"]),
        (lambda path: torch.save(torch.load(path)[:40], path), ["clip 0003.pt", "80 bands"]),
        (lambda path: shutil.copy(path, path.with_suffix(".wav.pt")), ["clip 0003.pt", "clip 0003.wav.pt"]),
    ],
)
def test_own_mels_that_do_not_fit_are_refused_before_training(trained, tmp_path, damage, words):
    kit, folder = trained
    shutil.copytree(folder / "mels/train", "mels/train")
    damage(tmp_path / "mels/train/clip 0003.pt")
    run("fit", *kit.flags(folder / "data"), "--data.mel_dir", "mels").refused(*words)
    assert not snapshot("runs")


@pytest.mark.slow
def test_predict_takes_audio_and_mels_and_keeps_their_paths(trained, tmp_path):
    _kit, folder = trained
    checkpoint = ["--ckpt_path", folder / "run/checkpoints/best.ckpt"]
    save(tmp_path / "in/deep/é.1", hum(0, 4410, 44_100), 44_100, messy=2)
    run("mels", *checkpoint, "--input", "in/deep/é.1.flac", "--output", "in/same.npy").succeeded()
    torch.save(torch.from_numpy(np.load("in/same.npy")).T + 9, "in/odd.pt")
    shutil.copy(folder / "data/val/short.wav", "in")
    predict = "predict", *checkpoint, "--input", "in", "--output", "in/out", "--overwrite"
    run(*predict).refused("odd.pt", "mel_format")
    for _ in range(2):  # The second time, the results lie among the inputs, and are replaced.
        run(*predict, "--data.skip_broken=true").succeeded()
    results = {str(path.relative_to("in/out")): soundfile.read(path) for path in snapshot("in/out")}
    assert results.keys() == {"deep/é.1.wav", "same.wav", "short.wav"}
    audio, rate = results["deep/é.1.wav"]
    assert (len(audio), rate, len(results["short.wav"][0])) == (1600, 16_000, 5)
    np.testing.assert_array_equal(results["same.wav"][0][:1600], audio)
    run("predict", *checkpoint, "--input", "in/same.npy", "--output", "one.wav").succeeded()
    np.testing.assert_array_equal(soundfile.read("one.wav")[0], results["same.wav"][0])


@pytest.mark.slow
def test_no_result_replaces_a_recording_another_result_or_another_mel(trained, tmp_path):
    _kit, folder = trained
    checkpoint = ["--ckpt_path", folder / "run/checkpoints/best.ckpt"]
    for name in ("mels", "data"):
        shutil.copytree(folder / name / "test", name)
    torch.save(torch.load("mels/clip 0000.pt") / 2, "mels/clip 0000.pt")
    before = snapshot(tmp_path)
    run("predict", *checkpoint, "--input", "mels", "--output", "data").refused("--output", "clip 0000.wav")
    run("predict", *checkpoint, "--input", ".", "--output", "data/x.wav").refused("--output", "x.wav")
    run("mels", *checkpoint, "--input", "data", "--output", "mels").refused("clip 0000.pt")
    assert snapshot(tmp_path) == before
    shutil.copy("mels/clip 0001.pt", "data")
    run("predict", *checkpoint, "--input", "data", "--output", "out").refused("clip 0001.pt")


@pytest.mark.slow
def test_features_travel_in_the_checkpoint_and_win_over_a_recipes(trained, tmp_path):
    kit, folder = trained
    best = folder / "run/checkpoints/best.ckpt"
    assert catalog.model_class(kit.name).load_from_checkpoint(best).sample_rate == 16_000
    (tmp_path / "own.yaml").write_text("model: {features: {sample_rate: 24000}}")
    flags = [word for word in kit.flags(folder / "data") if not str(word).startswith("--model.features")]
    flags += ["--config", "own.yaml", "--trainer.default_root_dir", "run"]
    for steps in (1, 2):
        run("fit", *flags, "--model.init_from", best, "--trainer.max_steps", steps).succeeded()
    assert load("run")["hyper_parameters"]["features"]["sample_rate"] == 16_000
    run("fit", *flags).refused("model.features.sample_rate", 16000, 24000)
