import os
import shutil
from contextlib import suppress

import pytest
import safetensors.torch
import torch
from pytorch_lightning import Trainer

from lightning_models import InputError
from lightning_models.checkpoints.migrations import FORMAT_VERSION
from lightning_models.cli import main
from lightning_models.core import catalog
from tests.commands import call, load, run
from tests.faults import FAULT_FLAGS, never_again
from tests.kits import on, on_each_datamodule


class _RunsCode:
    def __reduce__(self):
        return os.mkdir, ("code-ran",)


@pytest.mark.slow
def test_a_checkpoint_has_a_format_version_and_needs_no_other_file(kit, fit, data, tmp_path):
    own_data = shutil.copytree(data, tmp_path / "data")
    fit(tmp_path / "run", "--data.cache_dir", "cache", data_dir=own_data).succeeded()
    assert load(tmp_path / "run")["lightning_models"]["format_version"] == FORMAT_VERSION
    shutil.move(tmp_path / "run/checkpoints/best.ckpt", tmp_path / "alone.ckpt")
    kit.remove_training_split(own_data)
    for folder in ("run", "cache"):
        shutil.rmtree(folder)
    assert "test/" in run("test", "--ckpt_path", "alone.ckpt").succeeded().out
    shutil.rmtree(own_data)
    kit.write_inputs(tmp_path / "in", [1])
    run("predict", "--ckpt_path", "alone.ckpt", "--input", "in", "--output", "out").succeeded()
    assert "test/" in run("test", "--ckpt_path", "alone.ckpt", "--data.data_dir", data).succeeded().out


@pytest.mark.slow
@on("transformer", "rawnet2")
def test_a_checkpoint_does_not_quote_what_validation_showed(fit, tmp_path):
    fit(tmp_path / "run", "--model.previews=2").succeeded()
    shown = [line for path in tmp_path.glob("run/samples/*.txt") for line in path.read_text().splitlines() if line]
    for name in ("best", "last"):
        stored = tmp_path.joinpath(f"run/checkpoints/{name}.ckpt").read_bytes()
        assert not [line for line in shown if len(line) > 20 and line.encode() in stored]


@pytest.mark.slow
@on("transformer", "biggan")
def test_python_and_the_command_line_read_each_others_checkpoints(kit, data, best, tmp_path):
    _, datamodule = kit.build(data)
    model = catalog.model_class(kit.name).load_from_checkpoint(best)
    trainer = Trainer(accelerator="cpu", max_steps=2, limit_val_batches=0, logger=False, enable_checkpointing=False)
    trainer.fit(model, datamodule)
    trainer.save_checkpoint(tmp_path / "python.ckpt")
    torch.load(tmp_path / "python.ckpt", weights_only=True)
    assert kit.infer(type(model).load_from_checkpoint("python.ckpt"), [1, 2]) == kit.infer(model, [1, 2])
    run("test", "--ckpt_path", "python.ckpt").succeeded()
    flags = "--trainer.max_steps=3", "--trainer.limit_val_batches=1", *FAULT_FLAGS
    run("fit", "--ckpt_path", "python.ckpt", *flags, **never_again(2)).succeeded()
    assert load("runs/python")["global_step"] == 3


def test_inference_leaves_the_mode_and_the_random_state_alone(kit, best):
    state = torch.get_rng_state()
    model = catalog.model_class(kit.name).load_from_checkpoint(best).train()
    modes = [module.training for module in model.modules()]
    assert kit.infer(model, [4]) == kit.infer(model, [4])
    assert model.training and [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda good, path: path.write_bytes(good.read_bytes()[:-200]), "damaged"),
        (lambda good, path: path.write_bytes(b""), "damaged"),
        (lambda good, path: path.write_text("Not a checkpoint."), "damaged"),
        (lambda good, path: torch.save({"state_dict": {}}, path), "lightning-models import"),
        (lambda good, path: torch.save(torch.load(good) | {"extra": _RunsCode()}, path), "code"),
        (lambda good, path: torch.save({"lightning_models": {"format_version": FORMAT_VERSION + 1}}, path), "Upgrade"),
        (lambda good, path: None, "path"),
    ],
)
@on("postnet")
def test_a_bad_checkpoint_is_refused_by_name(kit, best, tmp_path, damage, words):
    damage(best, tmp_path / "bad.ckpt")
    with pytest.raises(InputError, match=f"bad.ckpt.*{words}|{words}.*bad.ckpt"):
        catalog.model_class(kit.name).load_from_checkpoint(tmp_path / "bad.ckpt")
    run("test", "--ckpt_path", "bad.ckpt").refused("bad.ckpt", words)
    assert not (tmp_path / "code-ran").exists()


@on("postnet")
def test_a_flipped_byte_in_the_weights_is_noticed(kit, best, tmp_path):
    contents = bytearray(best.read_bytes())
    weights = max(torch.load(best)["state_dict"].values(), key=torch.numel).numpy().tobytes()
    contents[contents.index(weights) + len(weights) // 2] ^= 1
    (tmp_path / "bad.ckpt").write_bytes(contents)
    with pytest.raises(InputError, match="checksum"):
        catalog.model_class(kit.name).load_from_checkpoint(tmp_path / "bad.ckpt")


@pytest.mark.slow
@on("postnet")
def test_class_paths_in_a_checkpoint_are_never_followed(best, tmp_path):
    checkpoint = torch.load(best)
    checkpoint["lightning_models"]["settings"]["trainer"]["callbacks"] = [{"class_path": "no.such.Callback"}]
    torch.save(checkpoint, "edited.ckpt")
    assert "no.such" not in run("fit", "--ckpt_path", "edited.ckpt", "--print_config").succeeded().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kit", "planted"),
    [
        *((name, {"class_path": "planted.Thing", "init_args": {}}) for name in catalog.model_names()),
        ("transformer", "planted.Thing"),
        ("transformer", "planted.yaml"),
    ],
    indirect=["kit"],
)
def test_no_stored_setting_makes_us_import_a_module(kit, best, tmp_path, planted):
    (tmp_path / "planted.py").write_text("open('code-ran', 'w')")
    (tmp_path / "planted.yaml").write_text("class_path: planted.Thing")
    call(_plant_everywhere, kit.name, best, planted, env={"PYTHONPATH": str(tmp_path)}).succeeded()
    assert not (tmp_path / "code-ran").exists()


def _plant_everywhere(name, best, planted):
    """In each setting that takes more than a number, and under the keys that Lightning itself would follow."""
    checkpoint = torch.load(best)
    run_settings = checkpoint["lightning_models"]["settings"]
    sections = [checkpoint[f"{part}hyper_parameters"] for part in ("", "datamodule_")] + [run_settings]
    for section in sections:
        for key in ["_instantiator", "_class_path", *(key for key, x in section.items() if isinstance(x, dict))]:
            before = dict(section)
            section[key] = planted
            torch.save(checkpoint, "edited.ckpt")
            with suppress(SystemExit):
                main(["fit", "--ckpt_path", "edited.ckpt", "--print_config"])
            with suppress(Exception):
                catalog.model_class(name).load_from_checkpoint("edited.ckpt")
            section.clear()
            section.update(before)


@pytest.mark.slow
@on_each_datamodule
def test_an_output_never_replaces_an_input(kit, best, tmp_path):
    checkpoint = shutil.copy(best, tmp_path / "model.ckpt")
    kit.write_inputs(tmp_path / "in", [1])
    (tmp_path / "link").symlink_to("in")
    for output in ("in", "link", checkpoint):
        flags = "--input", "in", "--output", output, "--overwrite"
        run("predict", "--ckpt_path", checkpoint, *flags).refused("--output")


@pytest.mark.slow
@on("transformer")
def test_a_safetensors_export_serves_for_all_but_resuming(kit, fit, best, tmp_path):
    run("export", "--ckpt_path", best, "--format", "safetensors", "--output", "model.safetensors").succeeded()
    kind, exported = catalog.model_class(kit.name), tmp_path / "model.safetensors"
    assert kit.infer(kind.load_from_checkpoint(exported), [1, 2]) == kit.infer(kind.load_from_checkpoint(best), [1, 2])
    assert not any("optimizer" in name for name in safetensors.torch.load_file(exported))
    kit.write_inputs(tmp_path / "in", [1])
    run("predict", "--ckpt_path", exported, "--input", "in", "--output", "out").succeeded()
    fit(tmp_path / "tuned", "--model.init_from", exported, steps=1).succeeded()
    fit(tmp_path / "resumed", "--ckpt_path", exported).refused("model.safetensors", "init_from")
