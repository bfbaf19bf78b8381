"""YAML as people type it, and advice that fits the command."""

from pathlib import Path

import pytest
import yaml

from lightning_models import InputError, load_recipe
from lightning_models.cli import entry, main
from tests.commands import run


def _printed(text):
    Path("own.yaml").write_text(text)
    return run("fit", "--config=transformer/demo", "--config=own.yaml", "--print_config")


@pytest.mark.slow
def test_times_dates_and_zeros_are_taken_as_typed():
    text = "trainer: {max_time: 1:00:00:00, max_steps: 010}\ndata: {data_dir: 2024-01-05, tag: 007}"
    config = yaml.safe_load(_printed(text).succeeded().out)
    assert (config["trainer"]["max_time"], config["trainer"]["max_steps"]) == ("1:00:00:00", 10)
    assert (config["data"]["init_args"]["data_dir"], config["data"]["init_args"]["tag"]) == ("2024-01-05", "007")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "value"), [("data_dir", "2024"), ("data_dir", "1.10"), ("target_lang", "no")])
def test_text_that_looks_like_another_value_needs_quotes(name, value):
    _printed(f"data:\n  {name}: {value}").refused(f"data.{name}", "quotes")


@pytest.mark.parametrize("text", ["model:\n  dim: 8\nmodel:\n  heads: 2", "model:\n  dim: 8\n  dim: 16"])
def test_a_key_that_comes_twice_is_refused(text):
    Path("own.yaml").write_text(text)
    with pytest.raises(InputError, match=r"own.yaml.*twice.*and 3"):
        load_recipe("own.yaml")


def test_a_merged_key_may_be_overridden():
    assert load_recipe("{data: &d {x: 1, y: 1e-3}, model: {<<: *d, x: 2}}")["model"] == {"x": 2, "y": 0.001}


@pytest.mark.parametrize("command", ["fit", "predict", "test", "export"])
def test_only_fit_gets_advice_on_training_when_memory_runs_out(command, monkeypatch, capsys):
    monkeypatch.setattr(entry, "_run", lambda *_: bytes(1 << 60))
    with pytest.raises(SystemExit):
        main([command, "--ckpt_path=a", "--format=onnx", "--output=b"])
    said = capsys.readouterr().err
    assert "memory" in said and ("accumulate" in said) == (command == "fit")
