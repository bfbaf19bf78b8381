import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from lightning_models import BigGAN, InputError, load_recipe
from lightning_models.biggan.convert.original_weights import parameters_of
from tests.biggan.parity import close
from tests.commands import load, run
from tests.kits import kit_for


@pytest.fixture(params=["biggan", "biggan-deep"])
def fixture(reference, request):
    return reference / "parity" / request.param


def write_run(fixture, folder, suffix="", **config):
    """As the original saves a run. Each weight's first moment is that weight, which shows where it ends up."""
    folder.mkdir(exist_ok=True)

    def save(contents, name):
        torch.save(contents, folder / f"{name}{suffix}.pth", _use_new_zipfile_serialization=False)

    for name in "GD":
        save(state := load_file(fixture / f"{name}.safetensors"), name)
        moments = {id(x): {"step": 40, "exp_avg": x, "exp_avg_sq": x**2 + 1} for x in parameters_of(state).values()}
        save({"state": moments, "param_groups": [{"params": list(moments)}]}, f"{name}_optim")
    averaged = load_file(fixture / "G.safetensors")
    save(averaged | {"output_layer.2.bias": averaged["output_layer.2.bias"] + 1}, "G_ema")
    config |= {"G_activation": torch.nn.ReLU(), "G_lr": 5e-5, "D_lr": 2e-4, "num_D_steps": 2, "G_B1": 0.0, "G_B2": 0.9}
    save({"itr": 40, "epoch": 3, "config": json.loads((fixture / "config.json").read_text()) | config}, "state_dict")
    return folder


def check_samples(model, fixture):
    case = load_file(fixture / "case.safetensors")
    close(model.sample(case["y"], z=case["z"]), case["g_eval"])


@pytest.mark.slow
def test_the_ascend_ports_generator_has_no_last_batch_norm(reference, tmp_path):
    fixture = reference / "parity/biggan"
    folder, case = write_run(fixture, tmp_path / "weights"), load_file(fixture / "case.safetensors")
    for name in ("G_ema", "G_optim"):
        (folder / f"{name}.pth").unlink()
    expected = BigGAN.from_original(folder)
    expected.averaged.output_norm = torch.nn.Identity()
    weights = {name: x for name, x in torch.load(folder / "G.pth").items() if not name.startswith("output_layer.0")}
    torch.save({name.replace("output_layer.2", "output_layer.1"): x for name, x in weights.items()}, folder / "G.pth")
    run("import", "biggan", folder, "port.ckpt").succeeded()
    model = BigGAN.load_from_checkpoint("port.ckpt")
    assert model.architecture.g_output_norm is load_recipe("biggan/imagenet128_8npu")["model"]["g_output_norm"] is False
    assert torch.equal(model.sample(case["y"], z=case["z"]), expected.sample(case["y"], z=case["z"]))


@pytest.mark.slow
def test_an_old_run_continues(fixture, tmp_path):
    folder = write_run(fixture, tmp_path / "weights", "_copy1")
    run("import", "biggan", folder, "old.ckpt").succeeded()
    checkpoint = torch.load("old.ckpt")
    weights, settings = checkpoint["state_dict"], checkpoint["hyper_parameters"]
    assert torch.equal(weights["averaged.output.bias"], weights["generator.output.bias"] + 1)
    assert (settings["optimizer"]["lr"], settings["d_lr"], settings["d_steps"]) == (5e-5, 2e-4, 2)
    for saved in checkpoint["optimizer_states"]:
        names = saved["param_groups"][0]["param_names"]
        assert names and all(torch.equal(saved["state"][i]["exp_avg"], weights[name]) for i, name in enumerate(names))

    kit_for("biggan").write_data(tmp_path / "all")
    for extra in sorted((tmp_path / "all/train").iterdir())[7:]:
        shutil.rmtree(extra)
    flags = [
        "--data.data_dir=all/train",
        "--data.batch_size=2",
        "--trainer.max_steps=42",
        "--trainer.limit_val_batches=0",
    ]
    run("fit", "--ckpt_path=old.ckpt", *flags).succeeded()
    steps = [
        {int(state["step"]) for state in saved["state"].values()} for saved in load("runs/old")["optimizer_states"]
    ]
    assert steps == [{42}, {44}]


@pytest.mark.slow
def test_a_generator_alone_samples_and_fine_tunes(fixture, tmp_path, messages):
    torch.save(load_file(fixture / "G.safetensors"), "mine.pth")
    (tmp_path / "names.txt").write_text("\n".join("abcdefg"))
    model = BigGAN.from_original("mine.pth", classes="names.txt")
    check_samples(model, fixture)
    assert model.class_names[6] == "g" and any("discriminator" in message for message in messages)
    model.save_checkpoint("start.ckpt")
    kit = kit_for("biggan")
    kit.write_data(tmp_path / "data")
    flags = ["--model.init_from=start.ckpt", "--trainer.max_steps=1", "--trainer.limit_val_batches=0"]
    flags += ["--config=biggan/demo", "--data.data_dir=data", "--data.batch_size=4"]
    run("fit", *flags).succeeded()
    assert len(load("runs/biggan/demo")["state_dict"]["generator.embedding.weight"]) == 12


@pytest.mark.parametrize("kind", ["mybn", "cross_replica"])
def test_the_other_batch_norms_and_further_singular_vectors_are_read(fixture, kind):
    state = {"linear.u1": torch.ones(1, 1024), "linear.sv1": torch.ones(1)}
    for name, tensor in load_file(fixture / "G.safetensors").items():
        if ".stored_" in name and kind == "mybn":
            name, tensor = name.replace(".stored_", ".bn.stored_"), tensor * 16
            state[re.sub("stored_.*", "accumulation_counter", name)] = torch.tensor([16.0])
        state[name.replace(".stored_", ".bn.running_") if kind == "cross_replica" else name] = tensor
    torch.save(state, "G_ema.pth")
    check_samples(BigGAN.from_original("."), fixture)


def test_per_layer_tables_are_recognised(reference):
    state = load_file(reference / "parity/biggan/G.safetensors")
    state = {name: x for name, x in state.items() if not re.search(r"^shared|\.(gain|bias)\.(u0|sv0)", name)}
    torch.save({name: x.T[:7] if re.search(r"\.(gain|bias)\.w", name) else x for name, x in state.items()}, "G.pth")
    model = BigGAN.from_original("G.pth")
    assert (model.architecture.conditioning, model.architecture.z_size, len(model.class_names)) == ("per_layer", 4, 7)


def test_what_is_ambiguous_or_not_computed_is_refused(fixture, tmp_path):
    folder = write_run(fixture, write_run(fixture, tmp_path / "weights", "_best0"), "_copy0", norm_style="in")
    torch.save({"weight": torch.ones(2)}, "other.pth")
    for path, settings, words in (
        (folder, {}, "best0.*copy0"),
        (folder, {"suffix": "copy0"}, "norm_style in"),
        (folder, {"suffix": "best0", "resolution": 128}, "resolution.*64"),
        (folder, {"suffix": "best0", "classes": ["a"]}, "7.*classes"),
        ("other.pth", {}, "other.pth"),
        (tmp_path, {}, "G.pth"),
    ):
        with pytest.raises(InputError, match=words):
            BigGAN.from_original(path, **settings)


def test_a_number_in_quotes_is_refused_and_not_passed_over(fixture, tmp_path):
    with pytest.raises(InputError, match="G_ortho"):
        BigGAN.from_original(write_run(fixture, tmp_path / "weights", G_ortho="1e-4"))
