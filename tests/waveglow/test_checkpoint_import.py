import os
import zipfile

import pytest
import torch
from pytorch_lightning import Trainer
from safetensors.torch import load_file

from lightning_models import InputError, WaveGlow
from lightning_models.vocoding.batch import Segments
from tests.commands import load, run
from tests.faults import FAULT_FLAGS, never_again
from tests.kits import kit_for
from tests.rawnet2.parity import QUIET, Losses


@pytest.fixture
def folder(reference):
    return reference / "parity/waveglow"


@pytest.mark.parametrize("name", ["checkpoint.pt", "layouts/unfused.pt", "layouts/hub.pt"])
def test_every_layout_holds_the_same_network(folder, name):
    state = torch.get_rng_state()
    ours, expected = (WaveGlow.from_original(folder / file) for file in (name, "weights.safetensors"))
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_half_weights_without_weight_norm_under_apexs_prefix_load(folder, tmp_path):
    weights, case = load_file(folder / "weights.safetensors"), load_file(folder / "case.safetensors")
    for name in [name[:-2] for name in weights if name.endswith("weight_v")]:
        weights[name] = torch._weight_norm(weights.pop(f"{name}_v"), weights.pop(f"{name}_g"), 0)
    torch.save({"state_dict": {f"module.1.{name}": x.half() for name, x in weights.items()}}, "a.pt")
    torch.testing.assert_close(
        WaveGlow.from_original("a.pt")(case["audio"], case["mel"]).z, case["z"], atol=0.03, rtol=0
    )


@pytest.mark.slow
def test_an_imported_run_takes_the_originals_next_step(folder):
    said = run("import", "waveglow", folder / "checkpoint.pt", "new.ckpt", "--training_sigma", 0.9).succeeded().err
    assert "features.sample_rate=22050" in said
    model, case, losses = WaveGlow.load_from_checkpoint("new.ckpt"), load_file(folder / "case.safetensors"), Losses()
    batches = iter([Segments(case["mel"], case["audio"], None, 4000)])
    Trainer(max_steps=4, callbacks=losses, **QUIET).fit(model, batches, ckpt_path="new.ckpt")
    torch.testing.assert_close(model(case["audio"], case["mel"]).loss(0.9), case["resume.loss"])
    torch.testing.assert_close(losses.values, [case["loss"]])
    expected = case["resume.convinv.0.conv.weight"].squeeze(2)
    torch.testing.assert_close(model.network.flows[0].mix.data, expected, atol=2e-7, rtol=0)


@pytest.mark.slow
def test_the_command_line_continues_an_import_with_other_features(folder, tmp_path):
    kit_for("waveglow").write_data(tmp_path / "data")
    run("import", "waveglow", folder / "checkpoint.pt", "new.ckpt", "--features.sample_rate", 16_000).succeeded()
    flags = ["--data.data_dir", "data", "--data.segment_samples", 512, "--trainer.default_root_dir", "run"]
    run("fit", "--ckpt_path", "new.ckpt", *flags, "--trainer.max_steps", 4, *FAULT_FLAGS, **never_again(2)).succeeded()
    assert load("run")["hyper_parameters"]["features"]["sample_rate"] == 16_000


def test_glow_old_is_refused_by_name(folder):
    with zipfile.ZipFile(folder / "checkpoint.pt") as source, zipfile.ZipFile("old.pt", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"cglow\nWaveGlow\n", b"cglow_old\nWaveGlow\n"))
    with pytest.raises(InputError, match="glow_old"):
        WaveGlow.from_original("old.pt")


def test_settings_that_contradict_the_file_and_foreign_files_are_refused(folder, reference):
    with pytest.raises(InputError, match=r"hop_length.*256.*128"):
        WaveGlow.from_original(folder / "checkpoint.pt", features={"hop_length": 128})
    with pytest.raises(InputError, match="WaveGlow"):
        WaveGlow.from_original(reference / "parity/postnet/checkpoint.pth.tar")


class _RunsCode:
    def __reduce__(self):
        return os.mkdir, ("code-ran",)


@pytest.mark.parametrize("is_zip", [True, False])
def test_no_code_in_a_file_is_run(folder, tmp_path, is_zip):
    contents = {"state_dict": load_file(folder / "weights.safetensors"), "extra": _RunsCode()}
    torch.save(contents, "a.pt", _use_new_zipfile_serialization=is_zip)
    assert WaveGlow.from_original("a.pt").architecture.flows == 5
    assert not (tmp_path / "code-ran").exists()


@pytest.mark.parametrize("name", ["checkpoint.pt", "layouts/unfused.pt"])
def test_a_file_cut_anywhere_is_refused(folder, tmp_path, name):
    contents = (folder / name).read_bytes()
    for length in (0, 10, 3000, len(contents) // 2, len(contents) - 30):
        (tmp_path / "a.pt").write_bytes(contents[:length])
        with pytest.raises(InputError, match=r"a\.pt"):
            WaveGlow.from_original("a.pt")
