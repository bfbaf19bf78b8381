import argparse
import collections
import re
import shutil

import ctranslate2
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from lightning_models import InputError, Transformer
from lightning_models.checkpoints.loading import import_original
from lightning_models.optim.schedules import Plateau, learning_rate
from lightning_models.transformer import Variant
from tests.commands import load, run

SOURCE = [[7, 155, 43, 139, 2]]


def _read(path):
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(path)


@pytest.fixture
def copy(fairseq_folder, tmp_path):
    (tmp_path / "original").mkdir()
    for name in ("checkpoint.pt", "dict.en.txt", "dict.de.txt", "sentencepiece.model"):
        shutil.copyfile(fairseq_folder / name, tmp_path / "original" / name)
    return tmp_path / "original"


@pytest.fixture
def text(fairseq_folder, tmp_path):
    (tmp_path / "text").mkdir()
    for language in ("en", "de"):
        shutil.copyfile(fairseq_folder / "text" / f"valid.raw.{language}", tmp_path / "text" / f"train.{language}")
    return tmp_path / "text"


def test_text_gets_the_dictionarys_ids(fairseq_folder, fairseq_model):
    vocabulary = fairseq_model.vocabulary
    raw, split = ((fairseq_folder / "text" / f"valid.{kind}.de").read_text().splitlines() for kind in ("raw", "sub"))
    known = vocabulary.target_symbols
    expected = [[*(known.index(piece) if piece in known else 3 for piece in line.split()), 2] for line in split]
    assert vocabulary.encode(raw, "target") == expected


@pytest.mark.parametrize("missing", ["sentencepiece.model", "dict.*"])
def test_without_a_tokenizer_generate_still_works(copy, fairseq_model, missing):
    for path in copy.glob(missing):
        path.unlink()
    model = Transformer.from_original(copy / "checkpoint.pt")
    assert model.generate(SOURCE) == fairseq_model.generate(SOURCE)
    with pytest.raises(InputError, match="tokenizer"):
        model.translate(["A dog."])


def test_an_unusable_tokenizer_is_passed_over_unless_it_was_asked_for(copy, messages):
    (copy / "sentencepiece.model").write_text("version https://git-lfs")
    assert Transformer.from_original(copy / "checkpoint.pt").generate(SOURCE)
    assert "sentencepiece.model" in messages[-1]
    with pytest.raises(InputError, match=r"sentencepiece.model"):
        Transformer.from_original(copy / "checkpoint.pt", tokenizer=copy / "sentencepiece.model")


def test_a_dictionary_saved_on_windows_reads_the_same(copy, fairseq_model):
    path = copy / "dict.de.txt"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert Transformer.from_original(copy / "checkpoint.pt").vocabulary == fairseq_model.vocabulary


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "words"), [("more 1\n", ["705", "704"]), ("no count\n", ["line 701"]), (". 5\n", ["line 701", "already"])]
)
def test_a_dictionary_that_does_not_fit_is_refused(copy, tmp_path, extra, words):
    with (copy / "dict.de.txt").open("a") as stream:
        stream.write(extra)
    run("import", "transformer", copy / "checkpoint.pt", "new.ckpt").refused("dict.de.txt", *words)
    assert not (tmp_path / "new.ckpt").exists()


def test_safetensors_take_the_settings_that_they_lack_by_name(copy, fairseq_model, messages):
    save_file(
        {name: value.clone() for name, value in _read(copy / "checkpoint.pt")["model"].items()}, copy / "w.safetensors"
    )
    Transformer.from_original(copy / "w.safetensors")
    assert "heads=8" in messages[-1]
    model = Transformer.from_original(copy / "w.safetensors", heads=4)
    assert model.translate(["A dog runs."]) == fairseq_model.translate(["A dog runs."])


def test_untied_pre_norm_weights_with_learned_positions_are_recognised(copy):
    checkpoint = _read(copy / "checkpoint.pt")
    weights = checkpoint["model"]
    for stack in ("encoder", "decoder"):
        weights[f"{stack}.embed_positions.weight"] = torch.randn(52, 48)
        weights |= {f"{stack}.layer_norm.{part}": torch.randn(48) for part in ("weight", "bias")}
    weights["decoder.output_projection.weight"] = torch.randn(704, 48)
    torch.save(checkpoint, copy / "checkpoint.pt")
    model = Transformer.from_original(copy / "checkpoint.pt")
    found = model.architecture
    assert (found.norm, found.tie_embeddings, found.positions, found.max_positions) == ("pre", "none", "learned", 50)
    assert torch.equal(model.network.decoder.embedding.positions.weight, weights["decoder.embed_positions.weight"])


@pytest.mark.slow
def test_what_we_would_compute_wrongly_is_refused(copy):
    with pytest.raises(InputError, match=r"heads.*4.*8"):
        Transformer.from_original(copy / "checkpoint.pt", heads=8)
    run("import", "transformer", copy / "checkpoint.pt", "new.ckpt", "--haeds", 4).refused("haeds", "heads")
    checkpoint = _read(copy / "checkpoint.pt")
    checkpoint["model"]["encoder.layernorm_embedding.weight"] = torch.ones(48)
    torch.save(checkpoint, copy / "extra.pt")
    with pytest.raises(InputError, match="layernorm_embedding"):
        Transformer.from_original(copy / "extra.pt")
    checkpoint["cfg"]["model"].activation_fn = "tanh"
    torch.save(checkpoint, copy / "tanh.pt")
    with pytest.raises(InputError, match="activation_fn=tanh"):
        Transformer.from_original(copy / "tanh.pt")


@pytest.mark.slow
def test_an_imported_run_predicts_and_goes_on_with_its_rate_and_moments(copy, text, fairseq_model, tmp_path):
    run("test", "--ckpt_path", copy / "checkpoint.pt").refused("lightning-models import")
    run("import", "transformer", copy / "checkpoint.pt", "new.ckpt").succeeded()
    run("import", "transformer", copy / "checkpoint.pt", "new.ckpt").refused("new.ckpt")
    result = run("predict", "--ckpt_path", "new.ckpt", "--input", "-", "--output", "-", stdin=b"A dog runs.\n")
    assert result.succeeded().out == fairseq_model.translate(["A dog runs."])[0] + "\n"

    for steps in (1301, 1302):  # The same command goes on from the folder, and does not start over.
        flags = ["--data.data_dir", text, "--trainer.max_steps", steps, "--trainer.default_root_dir", "run"]
        assert str(steps - 1) in run("fit", "--ckpt_path", "new.ckpt", *flags).succeeded().err
    theirs, ours = _read(copy / "checkpoint.pt")["last_optimizer_state"], load(tmp_path / "run")["optimizer_states"][0]
    (group,) = ours["param_groups"]
    assert group["lr"] == pytest.approx(theirs["param_groups"][0]["lr"] * (1300 / 1302) ** 0.5)  # The next update's.
    state = ours["state"][group["param_names"].index("network.encoder.layers.0.self_attention.query_key_value.weight")]
    before = torch.cat([theirs["state"][index]["exp_avg_sq"] for index in (5, 1, 3)])  # fairseq's order is k, v, q.
    assert state["step"] == 1302
    assert (state["exp_avg_sq"] >= before * 0.98**2 * 0.9999).all()


@pytest.mark.slow
def test_fine_tuning_an_imported_model_takes_its_architecture_and_tokenizer(copy, text, fairseq_model, tmp_path):
    run("import", "transformer", copy / "checkpoint.pt", "new.ckpt").succeeded()
    for steps in (1, 2):
        flags = ["--data.data_dir", text, "--trainer.max_steps", steps, "--trainer.default_root_dir", "run"]
        run("fit", "--config", "transformer/multi30k", "--model.init_from", "new.ckpt", *flags).succeeded()
    tuned = Transformer.load_from_checkpoint(tmp_path / "run/checkpoints/last.ckpt")
    assert (tuned.architecture.dim, tuned.architecture.norm) == (48, "post")
    assert tuned.vocabulary == fairseq_model.vocabulary


def _edited(folder, change, name="edited.pt"):
    checkpoint = _read(folder / "checkpoint.pt")
    change(checkpoint)
    torch.save(checkpoint, folder / name, _use_new_zipfile_serialization=False)
    return folder / name


def _to_old_layout(checkpoint):
    weights, renames = (
        checkpoint["model"],
        {"self_attn_layer_norm": "layer_norms.0", "final_layer_norm": "layer_norms.1"},
    )
    del weights["decoder.output_projection.weight"]
    for name in [name for name in weights if ".q_proj." in name]:
        parts = [weights.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        weights[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    for old, new in renames.items():
        for name in [name for name in weights if name.startswith("encoder") and old in name]:
            weights[name.replace(old, new)] = weights.pop(name)
    checkpoint["args"] = checkpoint.pop("cfg")["model"]
    checkpoint["extra_state"]["meters"] = collections.defaultdict(list, loss=[np.float64(1)])


def test_older_key_layouts_give_the_same_model(copy, fairseq_model):
    model = Transformer.from_original(_edited(copy, _to_old_layout))
    torch.testing.assert_close(model.state_dict(), fairseq_model.state_dict(), rtol=0, atol=0)


def test_an_old_pre_norm_model_has_no_final_norms(copy):
    def change(checkpoint):
        vars(checkpoint["cfg"]["model"]).update(encoder_normalize_before=True, decoder_normalize_before=True)

    model = Transformer.from_original(_edited(copy, change))
    assert (model.architecture.norm, model.architecture.final_norm) == ("pre", "none")
    assert model.network.encoder.layers[0].pre_norm and not list(model.network.decoder.norm.parameters())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("no_token_positional_embeddings", True),
        ("adaptive_softmax_cutoff", "100,200"),
        ("decoder_normalize_before", True),
        ("decoder_output_dim", 24),
    ],
)
def test_a_setting_that_we_do_not_compute_is_refused_by_name(copy, name, value):
    with pytest.raises(InputError, match=f"{name}={value}"):
        Transformer.from_original(_edited(copy, lambda checkpoint: setattr(checkpoint["cfg"]["model"], name, value)))


def test_stored_sinusoids_are_left_aside(copy, fairseq_model):
    tables = {f"{stack}.embed_positions.weights": torch.zeros(1026, 48) for stack in ("encoder", "decoder")}
    model, checkpoint = import_original(Transformer, _edited(copy, lambda old: old["model"].update(tables)))
    assert model.translate(["A dog runs."]) == fairseq_model.translate(["A dog runs."])
    assert checkpoint["optimizer_states"][0]["state"]


def test_a_wider_encoder_block_opens_and_computes_the_same(copy, fairseq_model):
    def widen(checkpoint):
        vars(checkpoint["cfg"]["model"]).update(encoder_ffn_embed_dim=192)
        for name, weight in checkpoint["model"].items():
            if name.startswith("encoder") and (".fc1." in name or name.endswith("fc2.weight")):
                checkpoint["model"][name] = (
                    torch.cat([weight] * 2) if ".fc1." in name else torch.cat([weight / 2] * 2, 1)
                )

    model = Transformer.from_original(_edited(copy, widen))
    assert (model.architecture.ffn_dim, model.architecture.variant.decoder_ffn_dim) == (192, 96)
    pair = ["A dog runs."], ["Ein Hund rennt."]
    assert model.score_pairs(*pair) == pytest.approx(fairseq_model.score_pairs(*pair), abs=1e-5)


def test_a_narrower_decoder_with_its_own_heads_opens_trains_and_exports(copy):
    def narrow(checkpoint):
        sizes = dict.fromkeys(("decoder_embed_dim", "decoder_input_dim", "decoder_output_dim"), 24)
        options = {"decoder_attention_heads": 2, "activation_fn": "gelu", "no_scale_embedding": True}
        vars(checkpoint["cfg"]["model"]).update(sizes | options)
        for name, weight in checkpoint["model"].items():
            if name.startswith("decoder"):
                shape = [24 if size == 48 else size for size in weight.shape]
                shape[1:] = [48] if re.search("encoder_attn.[kv]_proj.weight", name) else shape[1:]
                checkpoint["model"][name] = weight[tuple(map(slice, shape))].clone()

    model = Transformer.from_original(_edited(copy, narrow))
    assert model.architecture.variant == Variant("gelu", False, decoder_dim=24, decoder_heads=2)
    model.training_step(model.collate_fn([("A dog.", "Ein Hund.")]), 0).backward()
    assert model.network.encoder.embedding.tokens.weight.grad.any()
    model.export("exported", "ctranslate2")
    pieces = [["▁A", "▁dog", "."]], [["▁Ein", "▁Hund", "."]]
    (theirs,) = ctranslate2.Translator("exported").score_batch(*pieces)
    assert model.score_pairs(["A dog."], ["Ein Hund."]) == pytest.approx([sum(theirs.log_probs) / 4], abs=1e-4)


def _states(path):
    (optimizer,) = import_original(Transformer, path)[1]["optimizer_states"]
    return dict(zip(optimizer["param_groups"][0]["param_names"], optimizer["state"].values(), strict=True))


def test_the_flat_state_of_an_fp16_run_is_taken_apart(copy):
    def flatten(checkpoint):
        saved = checkpoint["last_optimizer_state"]
        moments = ("exp_avg", "exp_avg_sq")
        flat = {kind: torch.cat([state[kind].flatten() for state in saved["state"].values()]) for kind in moments}
        saved["state"], saved["param_groups"][0]["params"] = {0: flat}, [0]

    states = _states(copy / "checkpoint.pt")
    assert len(states) > 30
    torch.testing.assert_close(_states(_edited(copy, flatten)), states, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "moment", "factor"),
    [("nag", "momentum_buffer", -40), ("sgd", "momentum_buffer", 1), ("adagrad", "sum", 1)],
)
def test_the_other_optimisers_and_a_plateau_go_on(copy, text, tmp_path, kind, moment, factor):
    def change(checkpoint):
        config, saved = checkpoint["cfg"], checkpoint["last_optimizer_state"]
        config["optimizer"] = {"_name": kind, "momentum": 0.9}
        config["lr_scheduler"] = {"_name": "reduce_lr_on_plateau", "lr_shrink": 0.1, "warmup_updates": 0}
        config["optimization"] |= {"lr": [0.25], "max_update": 1301, "clip_norm": 0.1, "update_freq": [1, 2]}
        saved["param_groups"][0]["lr"] = 0.025
        saved["state"] = {number: {moment: state["exp_avg_sq"]} for number, state in saved["state"].items()}

    path, name = _edited(copy, change), "network.decoder.layers.1.feed_forward.expand.weight"
    torch.testing.assert_close(
        _states(path)[name][moment], factor * _states(copy / "checkpoint.pt")[name]["exp_avg_sq"]
    )
    run("import", "transformer", path, "new.ckpt").succeeded()
    flags = ["--data.data_dir", text, "--trainer.default_root_dir", "run"]
    assert "2,048" in run("fit", "--ckpt_path", "new.ckpt", *flags).succeeded().err
    last = load(tmp_path / "run")
    (group,) = last["optimizer_states"][0]["param_groups"]
    assert (last["global_step"], group["lr"], group.get("nesterov", False)) == (1301, 0.025, kind == "nag")
    assert last["lightning_models"]["settings"]["trainer"]["gradient_clip_val"] == 0.1


def test_dictionaries_are_found_in_the_runs_data_folder(copy, fairseq_model):
    (copy / "checkpoints").mkdir()
    (copy / "data-bin").mkdir()
    path = _edited(copy, lambda checkpoint: checkpoint["cfg"]["task"].update(data="data-bin"), "checkpoints/best.pt")
    for file in copy.glob("dict.*"):
        file.rename(copy / "data-bin" / file.name)
    (copy / "sentencepiece.model").rename(copy / "data-bin/sentencepiece.bpe.model")
    assert Transformer.from_original(path).vocabulary == fairseq_model.vocabulary
    (copy / "data-bin").rename(copy / "moved")
    assert Transformer.from_original(path, data_dir=copy / "moved").vocabulary == fairseq_model.vocabulary


class _Node:
    """Is pickled as OmegaConf's containers and values are."""

    def __init__(self, value, parent=None):
        self._parent = parent
        if isinstance(value, dict):
            self._content = {name: _Node(item, self) for name, item in value.items()}
        elif isinstance(value, list):
            self._content = [_Node(item, self) for item in value]
        else:
            self._val = value


def test_a_config_of_omegaconf_nodes_is_read(copy, fairseq_model):
    path = _edited(copy, lambda checkpoint: checkpoint.update(cfg=_Node(checkpoint["cfg"])))
    assert Transformer.from_original(path).hparams == fairseq_model.hparams


@pytest.mark.parametrize(("has_cfg", "rates"), [(True, [0.4, 0.2, 0.1, 0.05]), (False, [0.4, 0.2, 0.2, 0.1])])
def test_a_fixed_schedule_anneals_from_the_epoch_that_its_writer_meant(copy, has_cfg, rates):
    def change(checkpoint):
        config = checkpoint.pop("cfg")
        vars(config["model"]).update(lr_scheduler="fixed", lr=[0.4, 0.2], force_anneal=3, lr_shrink=0.5)
        config["model"].warmup_updates = 0
        checkpoint.update({"cfg": {"model": config["model"]}} if has_cfg else {"args": config["model"]})

    schedule = Transformer.from_original(_edited(copy, change)).schedule_settings
    place = {"step": 9, "total_steps": 99, "plateau": Plateau()}
    assert [learning_rate(schedule, 0.4, epoch=epoch, **place) for epoch in range(4)] == pytest.approx(rates)
