import shutil
import sys

import pytest
import torch

from lightning_models import InputError, Transformer
from lightning_models.checkpoints.pickles import read_inert
from lightning_models.transformer import Vocabulary
from lightning_models.transformer.text.tokenizers import Moses, bpe_splitter, read_bpe_codes
from tests.commands import load, run
from tests.transformer.binary import write_binary_splits


def _lines(folder, name):
    return (folder / "text" / name).read_text().splitlines()


@pytest.fixture
def alone(nvidia_folder, tmp_path):
    return shutil.copyfile(nvidia_folder / "checkpoint.pt", tmp_path / "checkpoint.pt")


@pytest.mark.parametrize(("side", "language"), [("source", "en"), ("target", "de")])
def test_raw_text_goes_through_moses_and_the_codes_and_back(nvidia_folder, nvidia_model, side, language):
    vocabulary = nvidia_model.vocabulary
    raw, split = (_lines(nvidia_folder, f"valid.{kind}.{language}") for kind in ("raw", "sub"))
    assert vocabulary.encode(raw, side) == vocabulary.encode(split, side, pre_split=True)
    assert [vocabulary.join(line.split(), side) for line in split] == raw


def test_translate_takes_and_gives_raw_text(nvidia_folder, nvidia_model):
    assert nvidia_model.translate(_lines(nvidia_folder, "valid.raw.en")[:1]) == ["Ein Band spielt auf der Bühne."]


@pytest.mark.slow
def test_the_dictionaries_come_from_inside_and_split_text_needs_no_codes(nvidia_folder, nvidia_model, alone):
    model = Transformer.from_original(alone)
    assert model.vocabulary.target_symbols == nvidia_model.vocabulary.target_symbols
    expected = nvidia_model.translate(_lines(nvidia_folder, "valid.raw.en"), protect_spans=False)
    assert model.translate(_lines(nvidia_folder, "valid.sub.en"), pre_split=True) == expected
    run("test", "--ckpt_path", alone).refused("lightning-models import")
    run("import", "transformer", alone, "new.ckpt").succeeded()
    command = ["predict", "--ckpt_path", "new.ckpt", "--input", nvidia_folder / "text/valid.sub.en", "--output", "-"]
    run(*command).refused("pre_split")
    assert run(*command, "--data.pre_split_input", "true").succeeded().out.splitlines() == expected


@pytest.mark.parametrize("name", ["bpecodes", "code", "elsewhere"])
def test_fastbpes_codes_serve_under_the_usual_names_or_by_path(nvidia_folder, nvidia_model, alone, tmp_path, name):
    _, *merges = (nvidia_folder / "bpe.codes").read_text().splitlines()
    (tmp_path / name).write_bytes("".join(f"{merge} 7\r\n" for merge in merges).encode("utf-8-sig"))
    given = {"tokenizer": tmp_path / name} if name == "elsewhere" else {}
    assert Transformer.from_original(alone, **given).vocabulary == nvidia_model.vocabulary


@pytest.mark.parametrize(("text", "words"), [("a b\nc\n", "line 2"), ("", "mine"), ("ж ж\n", "mine")])
def test_wrong_codes_are_refused(alone, tmp_path, text, words):
    (tmp_path / "mine").write_text(text)
    with pytest.raises(InputError, match=words):
        Transformer.from_original(alone, tokenizer=tmp_path / "mine")


def test_the_first_version_of_the_codes_is_recognised(tmp_path):
    (tmp_path / "code").write_text("s t\nst </w>\ne st</w>\n")
    assert bpe_splitter(read_bpe_codes(tmp_path / "code")).segment("best esta") == "b@@ est e@@ st@@ a"


@pytest.mark.parametrize(
    ("symbols", "words"),
    [
        (["A", "@-@", "&quot;"], "&quot; A @-@ b &quot;"),
        (["A", '"'], '" A-b "'),
        (["a", "&quot;"], "&quot; a-b &quot;"),
    ],
)
def test_mosess_settings_follow_from_the_dictionary(symbols, words):
    assert Moses.behind(symbols, ["en", "de"]).tokenize('"A-b"', "source") == words


def test_moses_can_be_changed_or_turned_off(nvidia_folder):
    path = nvidia_folder / "checkpoint.pt"
    assert not Transformer.from_original(path, moses={"split_hyphens": False}).vocabulary.moses.split_hyphens
    model = Transformer.from_original(path, moses=False)
    assert model.translate(_lines(nvidia_folder, "valid.tok.en")[:1]) == ["Ein Band spielt auf der Bühne ."]


def test_a_missing_extra_gives_its_install_command(nvidia_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "sacremoses", None)
    with pytest.raises(InputError, match=r"\[moses\]"):
        Vocabulary.from_plain(nvidia_model.vocabulary.to_plain()).encode(["A dog."], "source")


@pytest.mark.slow
def test_the_run_goes_on_from_its_binary_folder_with_its_rate_and_moments(nvidia_folder, tmp_path):
    run("import", "transformer", nvidia_folder / "checkpoint.pt", "new.ckpt").succeeded()
    data = ["--data.data_dir", write_binary_splits(nvidia_folder / "legacy")]
    trainer = ["--trainer.max_steps", 1166, "--trainer.num_sanity_val_steps", -1, "--trainer.default_root_dir", "run"]
    said = run("fit", "--ckpt_path", "new.ckpt", *data, *trainer).succeeded().err
    assert said.index("Before training, on 1 batches: val/bleu") < said.index("Resuming at step 1165")
    theirs, last = read_inert(nvidia_folder / "checkpoint.pt")["last_optimizer_state"], load(tmp_path / "run")
    (group,) = last["optimizer_states"][0]["param_groups"]
    assert group["lr"] == pytest.approx(theirs["param_groups"][0]["lr"] * (1165 / 1166) ** 0.5)  # The next update's.
    assert (group["eps"], last["lightning_models"]["position"]["epoch"]) == (1e-9, 5)
    imported = torch.load("new.ckpt")["optimizer_states"][0]
    names = imported["param_groups"][0]["param_names"]
    assert sorted(names) == sorted(group["param_names"])
    state = imported["state"][names.index("network.encoder.layers.0.self_attention.query_key_value.weight")]
    assert torch.equal(state["exp_avg"], torch.cat([theirs["state"][index]["exp_avg"].T for index in (1, 2, 3)]))
    assert {int(state["step"]) for state in last["optimizer_states"][0]["state"].values()} == {1166}
