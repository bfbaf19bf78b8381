import itertools
import shutil

import numpy as np
import pytest

from lightning_models import InputError
from lightning_models.datamodules import RawNet2DataModule
from lightning_models.datamodules.rawnet2 import AugmentationSettings, augmentation
from lightning_models.datamodules.rawnet2.acoustics import PendingBatch
from lightning_models.datamodules.rawnet2.augmentation import Augmenter
from lightning_models.datamodules.readers.recordings.index import Recordings
from lightning_models.datamodules.readers.speakers.trials import read_trials
from lightning_models.files.tables import open_table
from tests.audio.test_files import write_m4a
from tests.kits.sound import hum, save


def write_speakers(folder, speakers, each=2):
    names = [f"id{speaker}/video/{number}" for speaker in speakers for number in range(each)]
    for name, (speaker, number) in zip(names, itertools.product(speakers, range(each)), strict=True):
        save(folder / name, hum(10 * speaker + number, 1500), 16_000)
    return [f"{name}.wav" for name in names]


def write_trials(path, names, form="{same:d} {a} {b}"):
    pairs = [(a, b, a[:3] == b[:3]) for a, b in itertools.combinations(names, 2)]
    lines = [form.format(a=a, b=b, same=same, word="target" if same else "nontarget") for a, b, same in pairs]
    path.write_text("\r\n".join(lines))


def write_kaldi(folder, audio, names):
    ids = [name.removesuffix(".wav").replace("/", "-") for name in names]
    folder.mkdir(parents=True)
    (folder / "wav.scp").write_text("".join(f"{one} {audio}/{name}\n" for one, name in zip(ids, names, strict=True)))
    (folder / "utt2spk").write_text("".join(f"{one}\t{one[:3]}\n" for one in ids))
    return ids


def described(data_dir, **settings):
    datamodule = RawNet2DataModule(data_dir, **settings)
    datamodule.setup("fit")
    sets = {
        split: (one.recordings.facts["checksum"][one.trials.pairs].tolist(), one.trials.is_target.tolist())
        for split, one in datamodule._sets.items()
    }
    return sets | {"classes": datamodule.class_names(), "train": datamodule.fingerprint}


def test_our_layout_the_originals_and_kaldis_give_the_same_data(tmp_path):
    speakers = {"train": [0, 1, 2], "val": [3, 4], "test": [5, 6]}
    originals = {"train": "VoxCeleb2/wav", "val": "VoxCeleb1/dev_wav", "test": "VoxCeleb1/eval_wav"}
    for split, numbers in speakers.items():
        names = write_speakers(tmp_path / "our data" / split, numbers)
        shutil.copytree(tmp_path / "our data" / split, tmp_path / "jung" / originals[split])
        ids = write_kaldi(tmp_path / "kaldi" / split, f"our data/{split}", names)
        if split != "train":
            write_trials(tmp_path / "our data" / {"val": "val_trials.txt", "test": "trials.txt"}[split], names)
            write_trials(tmp_path / "jung/VoxCeleb1" / {"val": "val_trial.txt", "test": "veri_test.txt"}[split], names)
            write_trials(tmp_path / "kaldi" / split / "trials", ids, "{a} {b} {word}")
    ours = described("our data")
    assert ours["classes"] == ["id0", "id1", "id2"] and sum(ours["test"][1]) == 2 and len(ours["val"][1]) == 6
    assert described("jung") == described("kaldi") == ours
    places = {"train_path": "kaldi/train", "val_trials": "jung/VoxCeleb1/val_trial.txt"}
    assert described(None, **places, test_path="our data/test", test_trials="jung/VoxCeleb1/veri_test.txt") == ours


def test_voxcelebs_m4a_files_train(tmp_path):
    for speaker, number in itertools.product(range(4), range(2)):
        (folder := tmp_path / f"vox/dev/aac/id{speaker}/video").mkdir(parents=True, exist_ok=True)
        write_m4a(folder / f"{number}.m4a", hum(10 * speaker + number, 3000), 16_000)
    datamodule = RawNet2DataModule("vox")
    datamodule.setup("fit")
    batch = next(iter(datamodule.train_dataloader()))
    assert sorted(batch.labels.tolist()) == [0, 0, 1, 1] and (batch.waveform.abs().amax(1) == 1).all()


def test_held_out_speakers_are_unseen_and_their_trials_are_labelled_rightly(tmp_path):
    write_speakers(tmp_path / "data/region", range(20), each=3)
    datamodule = RawNet2DataModule("data", speaker_depth=2, augment={"speeds": [1.0, 0.9]})
    datamodule.setup("fit")
    trials, classes = datamodule.trials("val"), datamodule.class_names()
    owners = np.array([name.split("/")[1] for name in trials.names])
    assert len(set(owners)) == 4 and len(classes) == 32 and not set(owners) & set(classes)
    assert np.array_equal(owners[trials.pairs[:, 0]] == owners[trials.pairs[:, 1]], trials.is_target)
    assert trials.is_target.sum() == 12 and len({tuple(pair) for pair in trials.pairs}) == len(trials.pairs) == 66
    assert sorted(next(iter(datamodule.train_dataloader())).labels.tolist()) == sorted([*range(32)] * 3)


def test_speakers_shared_with_the_test_set_get_a_warning(tmp_path, messages):
    write_speakers(tmp_path / "data/train", range(6), each=3)
    write_trials(tmp_path / "data/trials.txt", write_speakers(tmp_path / "data/test", [5, 9]))
    described("data")
    assert any("Warning" in message and "id5" in message for message in messages)
    assert any(" 2 " in message for message in messages)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("trials.txt", "1 id8/video/0.wav id8/video/1.wav\n\n0 id8/video/0.wav gone.wav", "line 3.*gone.wav"),
        ("trials.txt", "1 id8/video/0.wav id8/video/1.wav\nyes id8/video/0.wav id9/video/0.wav", "line 2"),
        ("trials.txt", "id8/video/0.wav id8/video/1.wav", "line 1"),
        ("trials.txt", "1 id8/video/0.wav id8/video/1.wav", "same-speaker"),
        ("trials.txt", "\n", "trials"),
        ("train/wav.scp", "a touch ran |", "line 1"),
        ("train/wav.scp", "a gone.wav", "line 1.*gone.wav"),
        ("train/wav.scp", "a id0/video/0.wav\na id0/video/1.wav", "line 2"),
        ("train/wav.scp", "a", "line 1"),
        ("train/id0/video/1.wav", "Not audio.", ""),
        ("train/loose.wav", "", "speaker"),
    ],
)
def test_bad_data_is_refused_with_its_place(tmp_path, name, text, words):
    write_speakers(tmp_path / "data/train", range(4))
    write_speakers(tmp_path / "data/test", [8, 9])
    (tmp_path / "data" / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*{words}"):
        described("data")
    assert not list(tmp_path.rglob("ran"))


@pytest.mark.parametrize(("speakers", "each", "words"), [(1, 5, "1 speaker.* 4 "), (6, 1, "two recordings")])
def test_too_little_data_names_the_minimum(tmp_path, speakers, each, words):
    write_speakers(tmp_path / "data", range(speakers), each)
    with pytest.raises(InputError, match=words):
        described("data")


def test_any_trial_list_is_read_back_in_every_form(tmp_path):
    random, names = np.random.default_rng(0), ["a/1.wav", "b b/é.wav", "target.wav", "0-1", "#2.wav"]
    forms = ['{n} "{a}" "{b}"', "{n}\t{a}\t{b}", ' "{a}"  "{b}" {word} ', "{a}\t{b}\t{n}"]
    for form in [*forms, "{n:.18e}\t{a}\t{b}"] * 5:  # As NumPy writes numbers.
        rows = [(*random.choice(names, 2), n) for n in [0, 1, *random.integers(2, size=6)]]
        lines = [form.format(a=a, b=b, n=n, word=["NonTarget", "target"][n]) for a, b, n in rows]
        (tmp_path / "list").write_text(random.choice(["\n", "\r\n", "\n\n"]).join(lines), "utf-8-sig")
        trials, files = read_trials(open_table(tmp_path / "list"), str.upper, "here", labelled=True)
        assert [
            (*(trials.names[i] for i in pair), n) for pair, n in zip(trials.pairs, trials.is_target, strict=True)
        ] == rows
        assert files == [name.upper() for name in trials.names] and len(set(files)) == len(files)


def augmented(augmenter, crop, seed):
    random = np.random.default_rng(seed)
    return PendingBatch.of([augmenter.draw(crop, 16_000, random)], random).applied(16_000)[0].numpy()


def test_a_noise_that_ends_in_silence_has_its_level_where_it_sounds(tmp_path):
    save(tmp_path / "noise/a", np.pad(np.resize([0.5, -0.5], 1000), (0, 3000)), 16_000)
    augmenter = Augmenter(AugmentationSettings(noise=1, snr_db=(20, 20), noise_dir="noise"), tmp_path / "cache")
    added = [augmented(augmenter, np.ones(4000, np.float32), seed) - 1 for seed in range(12)]
    recorded = [one for one in added if not one[1000:].any()]
    assert 0 < len(recorded) < 12 and all(np.abs(one[:1000]) == pytest.approx(0.1, rel=1e-3) for one in recorded)


@pytest.mark.parametrize("rate", [16_000, 17_800])
def test_crops_are_the_same_from_memory_and_from_the_file(tmp_path, monkeypatch, rate):
    save(tmp_path / "a", hum(1, 9000), 16_000)
    held = augmentation.Cropper(recordings := Recordings.checked(tmp_path, ["a.wav"], tmp_path / "cache"))
    monkeypatch.setattr(augmentation, "_MOST_HELD", 0)
    for length in (2000, 20_000):
        crops = [
            one.crop(0, rate, length, np.random.default_rng(0)) for one in (held, augmentation.Cropper(recordings))
        ]
        assert len(crops[0]) == length and np.array_equal(*crops)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_noise_has_its_level_and_an_echo_keeps_the_timing(tmp_path, is_recorded):
    save(tmp_path / "noise/a", hum(1, 300), 8000)
    save(tmp_path / "rooms/a", [0, 0, 0.8, 0, 0.4], 16_000)
    crop = np.zeros(4000, np.float32)
    crop[100] = 1

    def changed(**settings):
        augment = Augmenter(AugmentationSettings(**settings), tmp_path / "cache")
        first, second = (augmented(augment, crop, 0) for _ in range(2))
        assert np.array_equal(first, second) and first.dtype == np.float32
        return first

    noisy = changed(noise=1, snr_db=(20, 20), noise_dir="noise" if is_recorded else None)
    assert np.linalg.norm(noisy - crop) == pytest.approx(0.1, rel=1e-3)
    echoed = changed(reverb=1, reverb_dir="rooms" if is_recorded else None)
    assert echoed.argmax() == 100 and np.abs(echoed[:100]).max() < 1e-6 < np.abs(echoed[101:]).max()
    assert not is_recorded or echoed[102] == pytest.approx(echoed[100] / 2, rel=1e-3)
