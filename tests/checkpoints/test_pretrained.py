"""The trained models in the package."""

import shutil
from pathlib import Path

import pytest
import torch

from lightning_models import BigGAN, InputError, PostNet, RawNet2, Transformer
from lightning_models.audio.files import read_audio
from lightning_models.checkpoints.format import RECORD
from lightning_models.checkpoints.pretrained import FOLDER, pretrained_names
from lightning_models.core.catalog import recipe_names
from lightning_models.datamodules.rawnet2.synthetic import utterance
from tests.commands import load, run
from tests.kits import kit_for
from tests.rawnet2.test_real_recordings import CLIPS


def test_each_is_a_recipe_s_with_a_card_and_together_they_are_small():
    names = pretrained_names()
    assert len(names) == 3 and {*names} <= {*recipe_names()}
    assert all((FOLDER / name / "README.md").is_file() for name in names)
    assert sum(path.stat().st_size for path in FOLDER.rglob("*") if path.is_file()) < 8e6


def test_the_vocoder_gives_back_its_mel():
    model = PostNet.from_pretrained("postnet/ljspeech_small")
    mel = model.mel(CLIPS[0])
    again = model.mel(model.vocode(mel))
    assert (again - mel).abs().mean() < mel.std() / 10


def test_the_speaker_model_knows_a_reader_again_and_not_another_voice():
    model, clips = RawNet2.from_pretrained("rawnet2/small"), [read_audio(path, 16_000) for path in CLIPS]
    assert model.verify(clips[0], clips[-1]) and not model.verify(clips[0], utterance(0, 0, syllables=15))


def test_a_recipe_s_name_is_the_user_s_folder_or_the_shipped_model_and_never_a_repository():
    assert "pants" in BigGAN.from_pretrained("biggan/photos_small").class_names
    BigGAN(classes=["mine"], resolution=32, g_channels=1, d_channels=1).export("own", "safetensors")
    shutil.copytree("own", "biggan/photos_small")
    assert BigGAN.from_pretrained("biggan/photos_small").class_names == ["mine"]
    with pytest.raises(InputError, match="rawnet2/small"):
        Transformer.from_pretrained("transformer/multi30k")


@pytest.mark.slow
def test_the_command_line_predicts_and_fine_tunes_by_name():
    name = "biggan/photos_small"
    run("predict", "--ckpt_path", name, "--output", "drawn").succeeded()
    assert len([*Path("drawn").glob("[0-9]*.png")]) == 100
    kit_for("biggan").write_data(Path("data"))
    fit = ["fit", "--config=biggan/finetune", "--model.init_from", name, "--data.data_dir=data"]
    fit += ["--model.extractor=pixels", "--data.val_samples=20", "--trainer.default_root_dir=run"]
    for steps in (1, 2):
        run(*fit, "--trainer.max_steps", steps).succeeded()
    tuned, start = load("run"), BigGAN.from_pretrained(name).generator.input.weight
    assert tuned[RECORD]["fine_tuned_from"] == name and tuned["global_step"] == 2
    torch.testing.assert_close(tuned["state_dict"]["generator.input.weight"], start, atol=0.01, rtol=0)
