"""Broken items, damaged caches and logs, closed terminals, and run folders that lie among the data."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from lightning_models.cli import main
from lightning_models.core import catalog
from tests.commands import assert_same_weights, call, load, run
from tests.faults import FAULT_FLAGS, fault
from tests.kits import on, on_each_datamodule

_TEXT = "transformer"


def _break_three(kit, place):
    """It gives what the message must name. Text loses lines, and the others get three more files."""
    if kit.name == _TEXT:
        path = place / "train.de" if place.is_dir() else place
        lines = path.read_bytes().split(b"\n")
        lines[0] = lines[2] = lines[3] = "fünf".encode("cp1252")
        path.write_bytes(b"\n".join(lines))
        return ["line 1:", "line 3:", "line 4:"]
    sound = min(path for path in place.rglob("*") if path.is_file())
    broken = [sound.with_name(f"{name}{sound.suffix}") for name in ("0 bad", "bad", "worse")]
    for path, size in zip(broken, (0, 30, 60), strict=True):
        path.write_bytes(sound.read_bytes()[:size])
    return broken


@pytest.mark.slow
@on_each_datamodule
def test_broken_items_are_named_all_at_once_or_skipped(kit, fit, data):
    copy = shutil.copytree(data, Path("data").absolute())
    words = _break_three(kit, copy if kit.name == _TEXT else copy / "train")
    for _ in range(2):  # The second finds the cache.
        fit("run", data_dir=copy).refused("3 items", *words, "--data.skip_broken")
    said = fit("run", "--data.skip_broken=true", data_dir=copy).succeeded().err
    assert said.count("3 broken") == 1 and all(said.count(str(word)) == 1 for word in words)
    if kit.name != _TEXT:
        fit("clean").succeeded()
        assert_same_weights(load("run"), load("clean"))


@pytest.mark.slow
@on_each_datamodule
def test_predict_skips_broken_items_on_request(kit, best, data):
    flags = ["predict", "--ckpt_path", best, "--input", given := Path("input").absolute(), "--output"]
    if kit.name == "biggan":
        given.mkdir()
        shutil.copy(min((data / "train").rglob("*.png")), given)
        flags[1:1] = ["--data.task=project"]
    else:
        kit.write_inputs(given, range(5))
    run(*flags, "clean").succeeded()
    words = _break_three(kit, given)
    run(*flags, "out").refused("3 items", *words)
    assert "3 broken" in run(*flags, "out", "--data.skip_broken=true").succeeded().err
    clean = kit.read_outputs(Path("clean"))
    assert kit.read_outputs(Path("out")) == (["", clean[1], "", "", clean[4]] if kit.name == _TEXT else clean)


@pytest.mark.slow
@on_each_datamodule
def test_a_damaged_cache_changes_nothing(fit):
    fit("first", "--data.cache_dir=cache").succeeded()
    for path in filter(Path.is_file, Path("cache").rglob("[!.]*")):
        path.write_bytes(bytes(path.stat().st_size))
    fit("second", "--data.cache_dir=cache").succeeded()
    assert_same_weights(load("first"), load("second"))
    assert load("first")["callbacks"]["Scores"] == load("second")["callbacks"]["Scores"]


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["runs/first", "."])
@on_each_datamodule
def test_no_run_folder_is_ever_data(kit, fit, folder):
    kit.write_data(Path.cwd(), items=24)
    fit(folder, steps=2, data_dir=".").succeeded()
    key = catalog.datamodule_class(kit.name).__name__
    fingerprints = load(folder)[key]
    run("validate", "--ckpt_path", f"{folder}/checkpoints/best.ckpt", "--trainer.default_root_dir=scored").succeeded()
    for again in (folder, "runs/second"):
        fit(again, steps=3, data_dir=".").succeeded()
        assert load(again)[key] == fingerprints and not Path(again, "checkpoints/best.1.ckpt").exists()


@on("toy")
def test_a_full_disk_is_told_in_a_line_that_names_a_path(fit, tmp_path):
    result = fit("run", *FAULT_FLAGS, **fault("no-room", 3)).refused(tmp_path / "run")
    assert "Exception" not in result.err


@pytest.mark.slow
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGHUP", 129)])
@on("transformer")
def test_a_signal_ends_predict_with_its_status_and_no_partial_file(kit, best, name, status):
    kit.write_inputs(Path("input"), range(3))
    result = run("predict", "--ckpt_path", best, "--input=input", "--output=out", *FAULT_FLAGS, **fault(name, 1))
    assert result.codes == [status] and "Traceback" not in result.err and not list(Path().rglob("*.partial"))
    assert ("Interrupted" in result.err) == (name == "SIGINT")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fit", "test"])
@on("postnet")
def test_ctrl_c_in_the_preparation_ends_it_plainly(kit, fit, best, command):
    options = fault("SIGINT-preparing", 0)
    result = (
        fit("run", *FAULT_FLAGS, **options)
        if command == "fit"
        else run("test", "--ckpt_path", best, *FAULT_FLAGS, **options)
    )
    assert result.codes == [130] and "Interrupted" in result.err and "Traceback" not in result.err


def _with_closed(name, args):
    os.close(["stdin", "stdout", "stderr"].index(name))
    setattr(sys, name, None)  # As Python does at its start.
    main([*map(str, args), "--trainer.accelerator=cpu"])


@pytest.mark.slow
@on("postnet")
def test_closed_streams_matter_only_to_who_asks_for_them(kit, best):
    kit.write_inputs(Path("input"), range(2))
    flags = ["predict", "--ckpt_path", best]
    call(_with_closed, "stdout", [*flags, "--input=input", "--output=-"]).refused("--output")
    for name in ("stdout", "stderr"):
        call(_with_closed, name, [*flags, "--input=input", f"--output={name}"]).succeeded()
    assert kit.read_outputs(Path("stdout")) == kit.read_outputs(Path("stderr"))


def _with_a_latin_1_name(folder):
    for path in [*filter(Path.is_file, folder.rglob("*"))]:
        path.rename(path.with_stem(path.stem + os.fsdecode(b"\xe9")))


@pytest.mark.slow
@on_each_datamodule
def test_a_name_that_is_not_utf_8_serves_like_any_other(kit, fit):
    kit.write_data(Path("data"), items=24)
    data = Path("data").rename(os.fsdecode(b"donn\xe9es"))
    kit.write_inputs(given := data.with_name("input"), range(2))
    best = data.with_suffix(".run") / "checkpoints" / "best.ckpt"
    for folder in [] if kit.name == _TEXT else [data, given]:
        _with_a_latin_1_name(folder)
    for steps in (2, 3):
        said = fit(best.parents[1], steps=steps, data_dir=data).succeeded().err
    assert "trainer.max_steps" in said and "data_dir" not in said  # The settings that have changed.
    run("predict", "--ckpt_path", best, "--input", given, "--output=out").succeeded()
    if kit.name in ("postnet", "waveglow"):
        assert {path.name for path in Path("out").iterdir()} == {path.name for path in given.iterdir()}
    else:
        assert len(kit.read_outputs(Path("out"))) == 2
