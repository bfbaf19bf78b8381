"""Runs each page's commands and snippets in order, on tiny data under the names that the page uses."""

import importlib
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import soundfile
import torch

from lightning_models import load_recipe
from lightning_models.core import catalog
from lightning_models.core.settings import flatten
from lightning_models.datamodules.rawnet2.synthetic import utterance
from tests.commands import ROOT, assert_same_weights, call, load, parser_of, run
from tests.kits import kit_for
from tests.kits.biggan import drawing
from tests.kits.biggan import save as save_image
from tests.kits.sound import hum, save
from tests.npu import rig
from tests.originals import write_original
from tests.rawnet2.test_real_recordings import CLIPS
from tests.transformer.binary import write_binary_splits

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
_MODELS = {  # Other pages use the Transformer.
    "audio": "waveglow",
    "pretrained": "biggan",
    "tutorial": "postnet",
    **{name: name for name in catalog.model_names()},
}
_RUN_ELSEWHERE = ("adding-a-model", "devices", "npu", "published-translators")
_START_TRAINED = ("adaptation", "audio", "changing", "export", "inside", "runs", "transformer", "translating")
_SHORT = ["--trainer.max_steps=2", "--trainer.val_check_interval=2", "--data.num_workers=0"]
_SHORT += ["--trainer.check_val_every_n_epoch=null"]
_SMALLER = {
    "transformer": ["--model.max_len_a=0", "--model.max_len_b=3"],
    "postnet": ["--model.griffin_lim_iterations=1"],
    "biggan": ["--model.vision_aid_start=1", "--model.previews=0", "--data.val_samples=20", "--data.test_samples=20"],
}
_ORIGINALS = {
    "fairseq": [("transformer", "checkpoints/checkpoint_last.pt")],
    "waveglow": [("waveglow", "waveglow_256channels.pt")],
    "postnet": [("postnet", "checkpoint_postnet_100000.pth.tar"), ("postnet_parakeet", "100000.pdparams")],
    "rawnet2": [("rawnet2", "OLD.pt")],
    "biggan": [("biggan", "WEIGHTS_FOLDER")],
}


def _blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def _title(page):
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


def _commands(text):
    """What follows our program's name on each line, whatever launches it."""
    lines = re.findall(r"^(?:srun |torchrun .* -m )?lightning[-_]models (.*)", text.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def _write_inputs(name, kit):
    if name == "biggan":
        for number in range(64):
            save_image(Path("DIR", ["cat", "dog", "ship", "truck"][number % 4], str(number)), drawing(0, number))
        return
    kit.write_data(Path("DIR"))
    if name == "transformer":
        for folder in ("my_corpus", "OTHER", "corpora/fr-en"):
            shutil.copytree("DIR", folder)
        for file in ("my.en", "raw.en"):
            kit.write_inputs(Path(file), range(3))
        for folder in ("dogs", "rest"):
            shutil.copytree("DIR", folder)
        Path("README.md").write_text("# One\n\nTwo `code`.\n")
        Path("terms.csv").write_text("dog,Hund\n")
        return
    if name == "rawnet2":
        kit.lengthen(Path("DIR/val"))
    for folder in ("recordings", "mels_or_recordings"):
        kit.write_inputs(Path(folder), range(4))
    for number, file in enumerate(("speech", "speech", "a", "b", "c")):
        samples = utterance(number, 0, syllables=12) if name == "rawnet2" else hum(number, 40_000)
        save(Path(file), samples, 16_000, messy=2 * (number % 2))
    for number in range(2) if name == "rawnet2" else ():
        save(Path("recordings", f"spoken{number}"), utterance(number, 1, syllables=12), 16_000)
    Path("trials.txt").write_text("1 a.wav b.flac\n0 a.wav c.wav\n")


def _write_originals(page, reference):
    """Gives the settings that the recorded networks need, since they are smaller than the published ones."""
    flags = []
    for kind, name in _ORIGINALS[page]:
        path, settings = write_original(kind, reference, Path(name).parent if "/" in name else Path(kind))
        path.rename(name)
        flags += [f"--{key}={value}" for key, value in settings.items()]
    if page == "fairseq":
        write_binary_splits(reference / "parity/transformer/mmap")
    if page == "biggan":
        classes = len(torch.load("WEIGHTS_FOLDER/G.pth")["shared.weight"])
        Path("names.txt").write_text("".join(f"class {number}\n" for number in range(classes)))
        for file in list(Path("WEIGHTS_FOLDER").iterdir()):
            file.rename(file.with_stem(f"{file.stem}_best0"))
    return flags


def _run_snippets(snippets, name):
    names = {"play": len}
    if Path("CKPT").exists():
        names["model"] = catalog.model_class(name).load_from_checkpoint("CKPT")
    for snippet in snippets:
        exec(snippet, names)


def _run_command(args, name, import_flags):
    if args[0] == "import":
        Path("NEW.ckpt").unlink(missing_ok=True)
        args += import_flags
    elif args[0] == "fit":
        args += _SMALLER.get(name, []) + _SHORT
        if "--ckpt_path" in args:  # An imported run, of the recorded network's sizes.
            step = torch.load(args[args.index("--ckpt_path") + 1])["global_step"]
            args += [f"--trainer.max_steps={step + 1}", "--trainer.default_root_dir=continued"]
            args = ["1" if word == "N" else word for word in args]
    result = run(*args).succeeded()
    return result.out + result.err


def _assert_looks_like(shown, printed):
    """Each line that a page shows is printed, with any numbers for its numbers and anything for its `…`."""
    number = r"-?\d[\d,]*(?:\.\d+)?"
    for line in shown.splitlines():
        parts = (map(re.escape, re.split(rf"(?<![\w.]){number}", part)) for part in line.split("…"))
        pattern = re.sub(r"(\\ )+", " +", ".*".join(map(f"(?:{number}|nan)".join, parts)))
        assert re.search(f"^ *{pattern}$", printed, re.MULTILINE), (line, printed)


@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in PAGES if _blocks(x) and x.stem not in _RUN_ELSEWHERE], ids=_title)
def test_a_page_runs(page, request):
    name, blocks = _MODELS.get(page.stem, "transformer"), _blocks(page)
    _write_inputs(name, kit := kit_for(name))
    flags = _write_originals(page.stem, request.getfixturevalue("reference")) if page.stem in _ORIGINALS else []
    if page.stem in _START_TRAINED:
        features = ["--model.features.sample_rate=22050"] * (name == "waveglow")
        run("fit", *kit.flags("DIR"), *features, *_SHORT, "--trainer.default_root_dir=before").succeeded()
        shutil.copy("before/checkpoints/best.ckpt", "CKPT")
    if page.stem in ("README", "inside", "pretrained"):
        for file, clip in zip(("a.wav", "b.flac", "recordings/a.wav", "speech.wav"), CLIPS, strict=False):
            Path(file).parent.mkdir(exist_ok=True)
            soundfile.write(file, *soundfile.read(clip))
    if page.stem == "tutorial":
        Path("datamodules").symlink_to(ROOT / "datamodules")
    if page.stem == "audio":
        Path("predicted_mels").symlink_to("mels")
    if page.stem == "export":
        catalog.model_class("postnet")(channels=8, bank_size=2).save_checkpoint("postnet.ckpt")
    printed = ""
    for language, text in blocks:
        if language == "text":
            _assert_looks_like(text, printed)
        if language == "yaml":
            Path("mine.yaml").write_text(text)
            assert "dropout: 0.2" in run(*shlex.split(text.splitlines()[0])[4:], "--print_config").succeeded().out
        for args in _commands(text.replace("RECIPE", f"{name}/demo")) if not language else ():
            printed = _run_command(args, name, flags)
    call(_run_snippets, [text for language, text in blocks if language == "python"], name).succeeded()


@pytest.mark.slow
def test_the_commands_for_clusters_parse_and_the_npu_snippet_runs():
    commands = [args for _, text in _blocks(ROOT / "docs/devices.md") for args in _commands(text)]
    assert len(commands) == 3
    for args in commands:
        printed = run(*[word.replace("RECIPE", "biggan/demo") for word in args], "--print_config").succeeded().out
        assert "devices: 8" in printed or "devices: '8'" in printed
    snippets = [text.replace("devices=8", "devices=2") for _, text in _blocks(ROOT / "docs/npu.md")]
    call(_run_snippets, snippets, "", env=rig.simulated()).succeeded()


@pytest.mark.parametrize("page", PAGES, ids=_title)
def test_the_links_options_and_recipes_that_a_page_names_exist(page):
    text, known = page.read_text(encoding="utf-8"), set()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        assert (linked := page.parent / target if target else page).exists(), target
        if anchor:
            headings = re.findall(r"^(?:#+|:::) (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in headings + [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
    for name in [page.stem] if page.stem in catalog.model_names() else catalog.model_names():
        known |= {
            *parser_of("fit", "--model", name).get_defaults().keys(branches=True),
            *dir(catalog.model_class(name)),
        }
    known |= {"network", "generator", "discriminator", "averaged", "safetensors"}
    for option in re.findall(r"`(?:--)?((?:model|data|trainer|checkpoint|averaging|stopping)\.[\w.]*\w)[` ]", text):
        assert option in known or option.removeprefix("model.") in known, option
    for recipe in re.findall(rf"`((?:{'|'.join(catalog.model_names())})/\w+)`", text):
        assert flatten(load_recipe(recipe))


def _imported(path):
    package, _, name = path.rpartition(".")
    return getattr(importlib.import_module(package), name)


def test_the_reference_has_all_that_is_exported_or_shown():
    texts = [
        path.read_text(encoding="utf-8") for path in (*PAGES, *ROOT.glob("examples/**/*.*py*")) if path.suffix != ".pyc"
    ]
    paths = re.findall(r"^::: (\S+)", "\n".join(texts), re.MULTILINE)
    listed = [_imported(path) for path in paths if "ShippedModule" not in path]
    shown = re.findall(r"from (lightning_models[\w.]*) import ([\w, ]+)", "\n".join(texts))
    exported = [(package, ", ".join(importlib.import_module(package).__all__)) for package, _ in shown]
    for package, names in {*shown, *exported}:
        for name in names.split(", "):
            assert _imported(f"{package}.{name}") in listed, (package, name)


@pytest.mark.slow
def test_the_guides_toy_gets_everything_in_its_own_project():
    *files, (_, commands) = _blocks(ROOT / "docs" / "adding-a-model.md")
    for _, text in files:
        Path(text.split()[1]).write_text(text)
    _, scored = (run(*args).succeeded() for args in _commands(commands))
    assert float(scored.out.split()[1]) > 0.9
    assert json.loads(Path("runs/toy/summary.json").read_text())["best_scores"]["val/accuracy"] > 0.9

    for folder, steps in (("whole", 20), ("parts", 9), ("parts", 20)):
        run(
            "fit", "--config=toy.yaml", "--trainer.default_root_dir", folder, "--trainer.max_steps", steps, ranks=2
        ).succeeded()
    assert_same_weights(load("parts"), load("whole"))
    call(
        _run_snippets,
        ["from toy import Toy; Toy.load_from_checkpoint('whole/checkpoints/best.ckpt')"],
        "",
        env={"PYTHONPATH": "."},
    ).succeeded()
