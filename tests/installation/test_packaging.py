import subprocess
import sys
import zipfile

import grimp
import pytest

from lightning_models.core import catalog
from tests.commands import ROOT

LINKED = ("accelerators", "callbacks", "configs", "datamodules")


def _python(code, **options):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True, **options).stdout


@pytest.mark.slow
def test_the_wheel_built_from_the_sdist_is_complete_and_spares_a_hosts_own_folders(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(tmp_path / "site")
    files = [path for folder in ("lightning_models", *LINKED) for path in (ROOT / folder).rglob("*")]
    names = {
        path.resolve().relative_to(ROOT)
        for path in files
        if path.suffix in (".py", ".yaml", ".typed", ".flac", ".npz", ".txt", ".safetensors", ".md")
    }
    assert shipped == {str(name) if name.parts[0] not in LINKED else f"lightning_models/{name}" for name in names}

    (tmp_path / "datamodules.py").write_text("MINE = True")
    code = "import sys; sys.path.insert(1, 'site'); import datamodules, lightning_models.datamodules as ours"
    printed = _python(f"{code}; print(datamodules.MINE, ours.__file__, ours.catalog.recipe_names())")
    assert printed.startswith("True") and "site/lightning_models" in printed and str(catalog.recipe_names()) in printed


def test_the_import_linter_sees_the_linked_folders():
    modules = grimp.build_graph("lightning_models", cache_dir=None).modules
    assert {
        f"lightning_models.{name}" for name in ("accelerators", "callbacks.logs.loggers", "datamodules.loader")
    } <= modules


@pytest.mark.slow
def test_importing_and_listing_recipes_need_no_torch():
    code = "import sys, lightning_models.cli, lightning_models.datamodules; lightning_models.cli.main(['configs'])"
    assert _python(f"{code}; print('torch' in sys.modules)").endswith("False\n")


@pytest.mark.slow
def test_help_needs_no_torch():
    code = """
import contextlib, sys, lightning_models.cli
names = "fit validate test predict mels score import export info compare doctor configs".split()
for command in ([], *([name] for name in names)):
    with contextlib.suppress(SystemExit):
        lightning_models.cli.main([*command, "--help"])
print("torch" in sys.modules)
"""
    assert (printed := _python(code)).count("usage:") == 13 and printed.endswith("False\n")


@pytest.mark.slow
def test_importing_everything_changes_no_global_state():
    code = """
import logging, os, signal, torch, pytorch_lightning
def state():
    return (
        dict(os.environ), torch.get_rng_state().tolist(), torch.get_num_threads(), torch.cuda.is_initialized(),
        torch.get_float32_matmul_precision(), set(map(str, torch.serialization.get_safe_globals())),
        signal.getsignal(signal.SIGTERM), list(logging.root.handlers),
    )
before = state()
import lightning_models.callbacks
from lightning_models.core import catalog
for name in catalog.model_names():
    catalog.model_class(name), catalog.datamodule_class(name)
print(state() == before)
"""
    assert _python(code) == "True\n"
