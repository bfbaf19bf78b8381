"""Other programs' mels.

`presets.npz` holds a synthetic chirp, and its mels from librosa 0.11.0, torchaudio 2.8.0 and ESPnet 202511. Those of
Tacotron 2 and HiFi-GAN are librosa's transform and filters, with the padding and floors that their sources have.
"""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from lightning_models import InputError, PostNet, WaveGlow
from lightning_models.checkpoints.format import RECORD
from lightning_models.core import catalog
from lightning_models.datamodules import WaveGlowDataModule
from lightning_models.vocoding.griffin_lim import untrained_audio
from lightning_models.waveglow import MelFormat
from tests.commands import load, run
from tests.kits import kit_for
from tests.kits.sound import hum, save

PRESETS = Path(__file__).with_name("presets.npz")
THEIRS = {name: torch.from_numpy(values) for name, values in np.load(PRESETS).items()}
FORMATS = {name: {"preset": name} for name in ("tacotron2", "hifigan", "librosa", "torchaudio")}
FORMATS["espnet"] = {"preset": "espnet", "stats": str(PRESETS)}
FORMATS["torchaudio_db"] = {"preset": "torchaudio", "encoding": "db"}
FORMATS["torchaudio_db"] |= {"sample_rate": 22_050, "n_fft": 1024, "hop_length": 256, "n_mels": 80}
TINY = {
    WaveGlow: {"flows": 2, "layers": 1, "channels": 4, "encoder_channels": 4, "shaping": True},
    PostNet: {"channels": 4, "bank_size": 1, "skip_channels": 4, "match_mel": True, "power": 1},
}


@pytest.mark.parametrize("kind", TINY)
@pytest.mark.parametrize("name", FORMATS)
def test_a_preset_gives_its_programs_mels_and_converts_them_to_ours(kind, name, messages):
    model, audio = kind(mel_format=FORMATS[name], **TINY[kind]), THEIRS["audio"]
    torch.testing.assert_close(model.mel(audio), THEIRS[name].float(), atol=5e-3, rtol=1e-3)
    audio = torch.tensor(hum(0, 9000), dtype=torch.float32)
    found, wanted = model.mel_input.converted(model.mel(audio)), model.features.mel(audio[model.mel_input.lead :])
    torch.testing.assert_close(found[:, 3:14], wanted[:, 3:14], atol=2e-3, rtol=0)
    for result in (model.vocode(model.mel(audio)), untrained_audio(model.features, found)):
        assert 0.4 < result.std() / audio.std() < 2.5
    assert not messages


def test_a_trained_vocoder_takes_any_scale_of_its_own_bands(tmp_path):
    model, audio = WaveGlow(**TINY[WaveGlow]), hum(0, 4000)
    model.save_checkpoint("a.ckpt")
    mel, mean = model.mel(audio), torch.linspace(-3, -1, 80)
    cases = [
        ("hifigan", mel),
        (MelFormat("tacotron2", encoding="db"), mel * 20 / np.log(10)),
        (MelFormat("espnet", fmin=0, fmax=8000, mean=mean.tolist(), std=[0.5]), (mel / np.log(10) - mean[:, None]) * 2),
    ]
    for mel_format, theirs in cases:
        loaded = WaveGlow.load_from_checkpoint("a.ckpt", mel_format=mel_format)
        for result in (loaded.vocode(theirs), torch.cat(list(loaded.stream(theirs.split(3, 1))))):
            torch.testing.assert_close(result, model.vocode(mel), atol=1e-4, rtol=0)
        torch.testing.assert_close(loaded.collate_fn([theirs]).mel[0], mel, atol=1e-4, rtol=0)


def test_a_mel_that_is_not_in_the_named_format_is_refused():
    with pytest.raises(InputError, match="mel_format"):
        WaveGlow(mel_format="espnet", **TINY[WaveGlow]).vocode(THEIRS["librosa"][:80])


def _speech_like():
    return np.concatenate([hum(0, 12_000), np.random.default_rng(0).normal(0, 1e-4, 3000)])


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (WaveGlow, lambda mel: mel / np.log(10)),
        (WaveGlow, lambda mel: mel * 20 / np.log(10)),
        (WaveGlow, lambda mel: (mel - mel.mean()) / mel.std()),
        (WaveGlow, torch.exp),
        (PostNet, lambda mel: mel * 8 - 4),
        (PostNet, lambda mel: mel * 100 - 100),
    ],
)
def test_a_mel_on_another_scale_is_refused_unless_it_is_called_raw(kind, change):
    model = kind(**TINY[kind])
    mel = change(model.mel(_speech_like()))
    for use in (model.vocode, lambda x: list(model.stream(x.split(7, 1))), lambda x: model.collate_fn([x])):
        with pytest.raises(InputError, match="mel_format"):
            use(mel)
    if mel.max() < 10:
        assert len(kind(mel_format="raw", **TINY[kind]).vocode(mel))


@pytest.mark.parametrize("kind", TINY)
@pytest.mark.parametrize("noise", [0, 1e-4, 0.01, 0.1, 0.5])
@pytest.mark.parametrize("level", [0, 0.01, 3])
def test_the_mel_of_any_recording_is_taken(kind, noise, level):
    audio = (level * hum(0, 9000) + np.random.default_rng(1).normal(0, noise, 9000)).clip(-1, 1)
    model = kind(**TINY[kind])
    assert model.vocode(model.mel(audio)).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", TINY)
def test_audio_that_was_scaled_down_twice_is_refused(kind):
    model, audio = kind(**TINY[kind]), (hum(0, 4000) / 32768).astype(np.float32)
    soundfile.write("twice.wav", audio, model.sample_rate, "FLOAT")
    for use in (model.mel, lambda x: model.collate_fn([x])):
        for given in (audio, "twice.wav"):
            with pytest.raises(InputError, match="32,768"):
                use(given)
    model.save_checkpoint("a.ckpt")
    run("predict", "--ckpt_path=a.ckpt", "--input=twice.wav", "--output=out.wav").refused("twice.wav", "32,768")


@pytest.mark.parametrize("kind", TINY)
@pytest.mark.parametrize("name", [None, "hifigan", "librosa"])
def test_a_mel_loss_has_a_gradient_even_beside_silence(kind, name):
    model = kind(**TINY[kind] | ({"mel_format": name} if name else {}))
    audio = torch.tensor(np.concatenate([hum(0, 6000), np.zeros(6000)]), dtype=torch.float32, requires_grad=True)
    (mel := model.mel(audio)).sum().backward()
    assert audio.grad.isfinite().all() and audio.grad[:6000].abs().min() > 0
    torch.testing.assert_close(mel, model.mel(audio.detach()), atol=1e-5, rtol=1e-5)
    with pytest.raises(InputError, match="gradient"):
        model.mel(audio, sample_rate=8000)


@pytest.mark.parametrize(
    ("mel_format", "words"),
    [
        ({"preset": "hifi-gan"}, "hifigan"),
        ({"hop_length": 300}, "hop_length.*preset"),
        ({"preset": "espnet", "stats": "gone.npz"}, "gone.npz"),
        ({"preset": "espnet", "stats": __file__}, "sum_square"),
        ({"preset": "librosa", "stats": str(PRESETS)}, "80 values.*128"),
        ({"preset": "espnet", "std": [0]}, "std"),
    ],
)
def test_a_bad_format_is_named(mel_format, words):
    with pytest.raises(InputError, match=words):
        WaveGlow(mel_format=mel_format, **TINY[WaveGlow])


def test_hifigans_frames_line_up_with_a_training_crop(tmp_path, monkeypatch):
    model = WaveGlow(mel_format="hifigan", **TINY[WaveGlow])
    for number in range(3):
        save(tmp_path / f"data/{number}", np.random.default_rng(number).normal(0, 0.1, 9000), 22_050)
        torch.save(model.mel(f"data/{number}.wav"), f"data/{number}.pt")
    monkeypatch.setattr(WaveGlowDataModule, "mel_input", model.mel_input)
    datamodule = WaveGlowDataModule("data", mel_dir="data", segment_samples=3000, dither=False)
    datamodule.setup("fit")
    batch = next(iter(datamodule.train_dataloader()))
    torch.testing.assert_close(batch.mel[..., 3:-3], model.features.mel(batch.target)[..., 3:-3], atol=1e-3, rtol=0)


@pytest.fixture(scope="module", params=["waveglow", "postnet"])
def trained(request, tmp_path_factory):
    kit, folder = kit_for(request.param), tmp_path_factory.mktemp(request.param)
    kit.write_data(folder / "data")
    run("fit", *kit.flags(folder / "data"), "--trainer.default_root_dir", folder, "--trainer.max_steps", 2).succeeded()
    return kit, folder / "data", folder / "checkpoints/best.ckpt"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["librosa", "espnet"])
def test_other_bands_are_refused_with_a_command_that_works(trained, name):
    _, data, checkpoint = trained
    np.save("theirs.npy", THEIRS[name])
    shutil.copy(PRESETS, "STATS")
    flags = ["--model.mel_format.preset", name, *["--model.mel_format.stats", "STATS"] * (name == "espnet")]
    files = ["--input", "theirs.npy", "--output", "out.wav"]
    refusal = run("predict", "--ckpt_path", checkpoint, *flags, *files)
    refusal.refused("sample_rate", 22050, 16000)
    command = shlex.split(re.search(r"lightning-models (fit .*)", refusal.err)[1].replace("DIR", str(data)))
    for steps in (1, 2):
        said = run(*command, "--trainer.max_steps", steps, "--data.batch_size", 2).succeeded().err
    assert "mel_format" not in said
    Path("STATS").unlink()
    run("predict", "--ckpt_path", "NEW/checkpoints/last.ckpt", *files).succeeded()
    assert soundfile.info("out.wav").samplerate == 22_050
    save(Path("chirp"), THEIRS["audio"], 22_050)
    run("mels", "--ckpt_path", "NEW/checkpoints/last.ckpt", "--input", "chirp.wav", "--output", "ours.npy").succeeded()
    assert np.abs(np.load("ours.npy") - np.load("theirs.npy")).mean() < 0.2


@pytest.mark.slow
def test_a_vocoder_fine_tuned_on_an_unknown_scale_takes_that_one(trained):
    kit, data, checkpoint = trained
    run("mels", "--ckpt_path", checkpoint, "--input", data, "--output", "mels").succeeded()
    for path in Path("mels").rglob("*.pt"):
        torch.save(torch.load(path) * 9 + torch.linspace(20, 30, 80)[:, None], path)
    flags = ["--config", f"{kit.name}/finetune", "--model.init_from", checkpoint, "--data.data_dir", data]
    flags += ["--data.mel_dir", "mels", "--trainer.default_root_dir", "run", "--model.optimizer.lr", 1e-9]
    results = [run("fit", *flags, "--data.batch_size", 2, "--trainer.max_steps", steps) for steps in (1, 2)]
    tuned = ["--ckpt_path", "run/checkpoints/best.ckpt"]
    results += [run("predict", *tuned, "--input", "mels/test", "--output", "out"), run("test", *tuned)]
    assert all(result.succeeded() for result in results)
    before, after = map(catalog.model_class(kit.name).load_from_checkpoint, (checkpoint, tuned[1]))
    clip, theirs = data / "test/clip 0001.wav", torch.load("mels/test/clip 0001.pt")
    torch.testing.assert_close(after.mel(clip), theirs, atol=0.02, rtol=0)
    torch.testing.assert_close(after.vocode(theirs), before.vocode(before.mel(clip)), atol=1e-2, rtol=0)
    with pytest.raises(InputError, match="mel_format"):
        after.vocode(theirs + 100)


def test_a_released_run_on_the_users_mels_takes_any_scale():
    checkpoint = load(Path(__file__).parents[1] / "frozen/format_1/waveglow")
    assert checkpoint[RECORD]["format_version"] == 1
    checkpoint["datamodule_hyper_parameters"]["mel_dir"] = "mels"
    torch.save(checkpoint, "old.ckpt")
    assert len(WaveGlow.load_from_checkpoint("old.ckpt").vocode(torch.full((80, 30), 5.0)))


@pytest.mark.parametrize(("hop", "wanted", "group"), [(256, 8, 8), (300, 8, 10), (275, 8, 11), (300, 32, 30)])
def test_the_group_follows_the_hop(hop, wanted, group):
    model = WaveGlow(features={"hop_length": hop}, group=wanted, layers=1, channels=2, encoder_channels=2)
    assert model.architecture.group == model.hparams["group"] == group
    assert len(model.vocode(torch.full((80, 3), -5.0))) == 3 * hop


@pytest.mark.slow
def test_bands_that_end_far_below_the_rate_get_a_word(tmp_path):
    kit = kit_for("waveglow")
    kit.write_data(tmp_path / "data")
    flags = [*kit.flags(tmp_path / "data"), "--model.features.sample_rate", 44_100, "--trainer.fast_dev_run", 1]
    assert "--model.features.fmax null" in run("fit", *flags).succeeded().err
    assert "fmax" not in run("fit", *flags, "--model.features.fmax", "null").succeeded().err
