import copy
import pickle
import re
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Trainer
from safetensors.torch import load_file

from lightning_models import InputError, PostNet
from lightning_models.checkpoints.importing import only_parameters
from lightning_models.datamodules import PostNetDataModule
from lightning_models.optim.schedules import Plateau, learning_rate
from lightning_models.postnet.convert import original as converter
from lightning_models.vocoding.batch import Segments
from tests.commands import run
from tests.kits.sound import save
from tests.originals import write_original
from tests.rawnet2.parity import QUIET, Losses

FEATURES = {"n_fft": 64, "win_length": 50, "hop_length": 20, "n_mels": 6}
LENGTHS = torch.tensor([9, 4, 1])


@pytest.fixture(params=[{}, {"gru_cell": "parakeet"}, {"skip_channels": 5}], ids=str)
def model(request):
    torch.manual_seed(0)
    model = PostNet(features=FEATURES, channels=7, bank_size=4, griffin_lim_iterations=2, **request.param)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def padded(frames, channels, filling):
    values = torch.full((3, frames, channels), filling)
    for row, length in enumerate(LENGTHS):
        values[row, :length] = torch.rand(length, channels, generator=torch.Generator().manual_seed(row))
    return values


def test_a_padded_batch_gives_what_its_clips_give_alone(model):
    mel = padded(9, 6, torch.nan)
    magnitudes, audio = model.eval()(mel, LENGTHS), model.vocode(mel.mT.numpy(), LENGTHS)
    for row, length in enumerate(LENGTHS):
        torch.testing.assert_close(magnitudes[row, :length], model(mel[None, row, :length])[0])
        assert torch.equal(audio[row, : 20 * (length - 1)], model.vocode(mel[row, :length].T))
        assert not magnitudes[row, length:].any() and not audio[row, 20 * (length - 1) :].any()


def test_padding_reaches_neither_the_loss_nor_the_statistics_nor_the_gradients(model):
    results = []
    for frames, filling in ((9, 0.0), (20, 7.0)):
        trained, losses = copy.deepcopy(model), Losses()
        batch = Segments(padded(frames, 6, filling).mT, padded(frames, 33, 0.0), LENGTHS, 1)
        Trainer(max_steps=1, callbacks=losses, **QUIET).fit(trained, iter([batch]))
        results.append([losses.values, list(trained.buffers()), [x.grad for x in trained.parameters()]])
    torch.testing.assert_close(*results)
    errors = (model(batch.mel.mT, LENGTHS) - batch.target).abs()
    torch.testing.assert_close(losses.values[0], errors.sum() / 14 / 33)


def test_a_frozen_batch_norm_keeps_its_statistics():
    model = PostNet(features=FEATURES, channels=4, bank_size=2, freeze=["bank"])
    Trainer(max_steps=1, **QUIET).fit(model, iter([Segments(torch.rand(2, 6, 9), torch.rand(2, 9, 33), None, 1)]))
    assert not model.network.bank[0].norm.running_mean.any() and model.network.merge.norm.running_mean.any()


def test_the_skip_path_starts_near_a_flat_spectrums_level():
    model, audio = PostNet(channels=4, bank_size=1, skip_channels=4).eval(), torch.randn(9000) / 20
    mel, magnitude = model.features.mel_and_magnitude(audio)
    assert (model(mel.T[None])[0].T - magnitude).mean().abs() < 0.02


def test_a_changed_speed_moves_the_pitch_and_leaves_the_top_bins_out(tmp_path):
    for number in range(2):
        save(tmp_path / f"data/{number}", torch.sin(torch.arange(90_000 + number) * torch.pi / 4) / 50, 22_050)
    datamodule = PostNetDataModule("data", segment_frames=8, speed_change=0.2)
    datamodule.setup("fit")
    batch = next(iter(datamodule.train_dataloader()))
    speeds = batch.target[:, 4].argmax(1) / 256
    assert 0.79 < speeds.min() < 0.95 and 1.05 < speeds.max() < 1.21
    assert torch.equal(batch.bins == 1025, speeds == 1) and (batch.bins <= 1025 * speeds).all()


def test_the_defaults_are_the_originals():
    model = PostNet()
    assert sum(parameter.numel() for parameter in model.parameters()) == 13_672_449
    for n in (1, 2, 3999, 4000, 4001, 90_000):
        rate = learning_rate(model.schedule_settings, 1e-3, step=n - 1, epoch=0, total_steps=0, plateau=Plateau())
        assert rate == pytest.approx(1e-3 * min(n / 4000, (4000 / n) ** 0.5))


@pytest.mark.slow
@pytest.mark.parametrize("protocol", [None, 2, 4])
def test_parakeets_weights_give_its_output(reference, tmp_path, protocol):
    folder = reference / "parity/postnet"
    path, case = folder / "parakeet/weights.safetensors", load_file(folder / "case.safetensors")
    if protocol:
        arrays = {name: x.numpy() for name, x in load_file(path).items()} | {"StructuredToParameterName@@": {"a": "b"}}
        (path := tmp_path / "500.pdparams").write_bytes(pickle.dumps(arrays, protocol))
        run("import", "postnet", path, "new.ckpt").succeeded()
        assert torch.load("new.ckpt")["global_step"] == 500
    model = PostNet.load_from_checkpoint("new.ckpt") if protocol else PostNet.from_original(path)
    output, expected = model.eval()(case["mel"]), load_file(folder / "parakeet/case.safetensors")
    torch.testing.assert_close({"output": output, "loss": (output - case["mag"]).abs().mean()}, expected)


@pytest.mark.slow
def test_parakeets_first_release_has_plainer_names_for_the_same_weights(reference, tmp_path):
    path = reference / "parity/postnet/parakeet/weights.safetensors"
    arrays = {re.sub(r"\.(conv|linear)\b", "", name): x.numpy() for name, x in load_file(path).items()}
    assert {"pre_proj.weight", "cbhg.fc_forward1.bias", "cbhg.gru_forward1.gru_unit.weight"} < arrays.keys()
    (tmp_path / "step-70.pdparams").write_bytes(pickle.dumps(arrays, 2))
    run("import", "postnet", "step-70.pdparams", "new.ckpt").succeeded()
    assert torch.load("new.ckpt")["global_step"] == 70
    expected = PostNet.from_original(path).state_dict()
    torch.testing.assert_close(PostNet.load_from_checkpoint("new.ckpt").state_dict(), expected)


def test_transformer_tts_files_bring_their_weights_and_adams_state(reference, tmp_path):
    folder = reference / "parity/postnet"
    contents = torch.load(folder / "checkpoint.pth.tar")
    expected = PostNet.from_original(folder / "weights.safetensors").state_dict()
    torch.testing.assert_close(PostNet.from_original(folder / "checkpoint.pth.tar").state_dict(), expected)
    parameters = only_parameters(contents["model"]).values()
    states = {index: {"step": 7, "exp_avg": x, "exp_avg_sq": x**2} for index, x in enumerate(parameters)}
    torch.save(contents | {"optimizer": contents["optimizer"] | {"state": states}}, "a.pth.tar")
    original = converter.read(tmp_path / "a.pth.tar", {})
    assert original.position.step == 7 and len(original.optimizer_states) == len(states)
    assert all(torch.equal(state["exp_avg"], expected[name]) for name, state in original.optimizer_states.items())
    with pytest.raises(InputError, match="post-net"):
        PostNet.from_original(reference / "parity/waveglow/weights.safetensors")


def test_weights_with_few_bins_say_how_to_give_the_window(reference):
    path, _ = write_original("postnet", reference, Path("original"))
    weights = torch.load(path)["model"]
    torch.save({name: x[:257] if "post_projection" in name else x for name, x in weights.items()}, path)
    with pytest.raises(InputError, match=r"features=.*win_length.*--model.features.win_length"):
        PostNet.from_original(path)
    with pytest.raises(InputError, match=r"features=.*win_length"):
        PostNet.from_original(path, win_length=40)
    with pytest.raises(InputError, match=r"features=.*hop_length"):
        PostNet.from_original(path, features={"win_length": 4, "hop_length": 2}, hop_length=2)
    assert PostNet.from_original(path, features={"win_length": 400, "hop_length": 100}).features.n_fft == 512
