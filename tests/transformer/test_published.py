"""Marian, M2M-100, NLLB and FSMT against Transformers."""

import json
import re
import shutil
from pathlib import Path

import ctranslate2
import pytest
import torch
from safetensors.torch import load_file

from lightning_models import Transformer
from lightning_models.errors import InputError
from lightning_models.transformer.batch import Pairs
from tests.commands import ROOT, assert_same_weights, load, run
from tests.hub import serving_hub
from tests.transformer import published
from tests.transformer.published import ENGLISH, GERMAN

pytestmark = pytest.mark.heavy
_ODD = ["Ünknown ☃ signs… and “quotes” – in 1,250 places", "two  spaces\u00a0and a ﬁne ＷＩＤＥ word"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    made = {}
    return lambda kind: made.get(kind) or made.setdefault(kind, published.write(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(params=published.KINDS)
def theirs(request, written):
    return written(request.param)


def _ours(theirs, folder=None):
    return Transformer.from_original(folder or theirs.folder, **theirs.languages)


def _typed(theirs, lines):
    return [f">>nld<< {line}" for line in lines] if theirs.folder.name == "marian_targets" else lines


def _their_ids(theirs, model, side):
    """For each of our ids. Only Marian's differ."""
    if not theirs.folder.name.startswith("marian"):
        return list(range(len(model.vocabulary.symbols(side))))
    is_own = side == "target" and theirs.tokenizer.separate_vocabs
    ids = theirs.tokenizer.target_encoder if is_own else theirs.tokenizer.encoder
    return [ids[symbol] for symbol in model.vocabulary.symbols(side)]


def test_token_ids_and_logits_are_theirs(theirs):
    model = _ours(theirs).eval()
    source_ids, target_ids = (torch.tensor(_their_ids(theirs, model, side)) for side in ("source", "target"))
    expected = theirs.tokenizer(_typed(theirs, ENGLISH + _ODD)).input_ids
    assert [source_ids[ids].tolist() for ids in model.vocabulary.encode(ENGLISH + _ODD, "source")] == expected
    sources, targets = model.vocabulary.encode(ENGLISH, "source"), model.vocabulary.encode(GERMAN, "target")
    if not theirs.folder.name.startswith("fsmt"):  # Its tokenizer has no target side.
        assert [target_ids[ids].tolist() for ids in targets] == theirs.tokenizer(text_target=GERMAN).input_ids

    pairs = Pairs.of(sources, targets)
    previous = target_ids[pairs.previous]
    previous[:, 0] = theirs.model.config.decoder_start_token_id
    with torch.no_grad():
        inputs = {"attention_mask": pairs.source != 1, "decoder_input_ids": previous, "use_cache": False}
        logits, real = theirs.model(source_ids[pairs.source], **inputs).logits, pairs.target != 1
        torch.testing.assert_close(
            model(pairs.source, pairs.previous)[real], logits[real][:, target_ids], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 1},
        {},
        {"early_stopping": True, "length_penalty": 0.5, "min_length": 5},
        {"early_stopping": "never", "no_repeat_ngram_size": 2, "num_beams": 3},
        {"max_new_tokens": 30, "num_beams": 5, "length_penalty": 1.3, "no_repeat_ngram_size": 3},
    ],
    ids=str,
)
def test_the_folder_s_generation_settings_give_their_output(theirs, settings, tmp_path):
    folder = shutil.copytree(theirs.folder, tmp_path / "model")
    stored = json.loads((folder / "generation_config.json").read_text()) | settings
    (folder / "generation_config.json").write_text(json.dumps(stored))
    model, count = _ours(theirs, folder), stored["num_beams"]
    their_ids = _their_ids(theirs, model, "target")
    lists = model.generate(model.vocabulary.encode(ENGLISH, "source"), nbest=count)
    texts = model.translate(ENGLISH, protect_spans=False)  # Untrained, it invents what looks like a user's name.
    for line, found, text in zip(_typed(theirs, ENGLISH), lists, texts, strict=True):
        options = {"num_return_sequences": count, "return_dict_in_generate": True, "output_scores": True}
        options["suppress_tokens"] = [theirs.tokenizer.pad_token_id]  # We never write it, and no trained model does.
        result = theirs.model.generate(
            **theirs.tokenizer([line], return_tensors="pt"), **settings, **options, **theirs.generation
        )
        ends = (theirs.model.config.eos_token_id, theirs.tokenizer.pad_token_id)
        expected = [[token for token in ids[1:] if token not in ends] for ids in result.sequences.tolist()]
        assert [[their_ids[token] for token in one.tokens[:-1]] for one in found] == expected
        if count > 1:
            assert [one.score for one in found] == pytest.approx(result.sequences_scores.tolist(), abs=1e-4)
        # Untrained, it may write languages' tokens and ids past the tokenizer's, which stand for no text.
        symbols, hidden = model.vocabulary.target_symbols, model.vocabulary.control_symbols
        spoken = [their_ids[token] for token in found[0].tokens if symbols[token] not in hidden]
        assert text.split() == theirs.tokenizer.decode(spoken, skip_special_tokens=True).split()


@pytest.mark.parametrize("form", ["shards", "bin", "bin shards"])
@pytest.mark.parametrize("kind", ["marian", "m2m", "fsmt_tied"])
def test_every_form_of_weights_gives_the_same_model(written, kind, form, tmp_path):
    theirs = written(kind)
    folder = shutil.copytree(theirs.folder, tmp_path / "model")
    (folder / "model.safetensors").unlink()
    if form == "bin":  # As the first releases wrote it: tied tables, positions and all.
        torch.save(theirs.model.state_dict(), folder / "pytorch_model.bin")
    else:
        theirs.model.save_pretrained(folder, max_shard_size="10KB")
    if form == "bin shards":
        index = folder / "model.safetensors.index.json"
        (folder / "pytorch_model.bin.index.json").write_text(index.read_text().replace(".safetensors", ".bin"))
        index.unlink()
        for shard in folder.glob("*.safetensors"):
            torch.save(load_file(shard), shard.with_suffix(".bin"))
    found, expected = _ours(theirs, folder), _ours(theirs)
    assert found.architecture == expected.architecture
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_an_old_folder_has_its_settings_in_the_config_and_its_languages_in_a_list(written, tmp_path):
    theirs = written("nllb_sentencepiece")
    folder = shutil.copytree(theirs.folder, tmp_path / "model")
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    codes = [token["content"] for token in added if token["id"] > 3]
    (folder / "special_tokens_map.json").write_text(json.dumps({"additional_special_tokens": codes}))
    config = json.loads((folder / "config.json").read_text()) | {"num_beams": 4, "max_length": 14}
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (folder / name).unlink()
    assert _ours(theirs, folder).translate(ENGLISH) == _ours(theirs).translate(ENGLISH)


def test_positions_that_training_has_changed_are_kept(written, tmp_path):
    theirs = written("marian")
    folder, weights = shutil.copytree(theirs.folder, tmp_path / "model"), dict(theirs.model.state_dict())
    (folder / "model.safetensors").unlink()
    weights["model.encoder.embed_positions.weight"] = changed = weights["model.encoder.embed_positions.weight"] + 0.1
    torch.save(weights, folder / "pytorch_model.bin")
    assert torch.equal(_ours(theirs, folder).network.encoder.embedding.positions.weight[2:], changed)


def test_the_export_for_ctranslate2_translates_alike(theirs):
    model = _ours(theirs)
    model.export("exported", "ctranslate2")
    settings, vocabulary = json.loads(Path("exported/settings.json").read_text()), model.vocabulary
    sources, targets = vocabulary.encode(ENGLISH, "source"), vocabulary.encode(GERMAN, "target")
    pieces = [
        [[vocabulary.symbols(side)[x] for x in ids[:-1]] for ids in own]
        for side, own in (("source", sources), ("target", targets))
    ]
    assert pieces[0][0][: len(settings.get("source_prefix", []))] == settings.get("source_prefix", [])
    translator, prefix = ctranslate2.Translator("exported"), settings.get("target_prefix", [])
    found = translator.translate_batch(
        pieces[0], [prefix] * 5, beam_size=1, max_decoding_length=8, min_decoding_length=8
    )
    greedy = model.generate(sources, beam=1, min_len=8, max_len_b=8)
    assert [one.hypotheses[0] for one in found] == [
        [vocabulary.target_symbols[x] for x in one[0].tokens[:8]] for one in greedy
    ]


@pytest.mark.parametrize("kind", ["marian", "marian_targets", "nllb", "fsmt"])
def test_an_import_translates_fine_tunes_and_resumes(written, kind):
    theirs = written(kind)
    flags = [f"--{name}={code}" for name, code in theirs.languages.items()]
    run("import", "transformer", theirs.folder, "new.ckpt", *flags).succeeded()
    said = run("predict", "--ckpt_path", "new.ckpt", "--input", "-", "--output", "-", stdin=ENGLISH[0].encode())
    assert said.succeeded().out == _ours(theirs).translate(ENGLISH[:1])[0] + "\n"

    Path("pairs.tsv").write_text("".join(f"{one}\t{other}\n" for one, other in zip(ENGLISH, GERMAN, strict=True)))
    Path("val.tsv").write_text(f"{ENGLISH[0]} {ENGLISH[1]}\t{GERMAN[0]} {GERMAN[1]}\n")
    fit = ["fit", "--config", "transformer/finetune", "--model.init_from", "new.ckpt", "--model.monitor", "val/loss"]
    fit += ["--data.corpora", "[{path: pairs.tsv, tag: mine}]", "--data.val_path", "val.tsv"]
    fit += ["--model.optimizer.lr", 0.01, "--model.schedule.name", "fixed", "--trainer.val_check_interval", 10]
    for folder, steps in (("whole", 20), ("parts", 10), ("parts", 20)):
        run(*fit, "--trainer.default_root_dir", folder, "--trainer.max_steps", steps).succeeded()
    assert_same_weights(load(Path("whole")), load(Path("parts")))
    before, after = _ours(theirs), Transformer.load_from_checkpoint("whole/checkpoints/last.ckpt")
    assert after.search == before.search
    assert sum(after.score_pairs(ENGLISH, GERMAN)) > sum(before.score_pairs(ENGLISH, GERMAN)) + 2


@pytest.mark.parametrize("kind", ["m2m", "nllb"])
def test_languages_can_be_changed_later(written, kind):
    theirs = written(kind)
    other = Transformer.from_original(theirs.folder, source_lang="de", target_lang="fr").translate(GERMAN)
    (model := _ours(theirs)).save_checkpoint("new.ckpt")
    assert model.translate(GERMAN, source_lang="de", target_lang="fr") == other != model.translate(GERMAN)
    flags = ["--input", "-", "--output", "-", "--data.source_lang", "de", "--data.target_lang"]
    said = run("predict", "--ckpt_path", "new.ckpt", *flags, "fra_Latn", stdin="\n".join(GERMAN).encode())
    assert said.succeeded().out.splitlines() == other
    run("predict", "--ckpt_path", "new.ckpt", *flags, "klingon").refused("target_lang", "klingon")


def test_a_marian_target_can_be_typed_or_chosen(written, messages):
    model = Transformer.from_original(written("marian_targets").folder)
    assert ">>deu<<" in "".join(messages)
    chosen = [model.translate(ENGLISH[:1], target_lang=code)[0] for code in ("de", "nld")]
    assert model.translate([f">>deu<< {ENGLISH[0]}", f">>nld<< {ENGLISH[0]}"]) == chosen
    with pytest.raises(InputError, match="deu, nld"):
        model.translate(ENGLISH, target_lang="fr")


@pytest.mark.parametrize("kind", ["marian", "marian_apart", "m2m", "fsmt_tied"])
def test_a_stale_copy_of_a_tied_table_is_passed_over(written, kind, tmp_path):
    theirs = written(kind)
    folder, weights = shutil.copytree(theirs.folder, tmp_path / "model"), dict(theirs.model.state_dict())
    (folder / "model.safetensors").unlink()
    head = "model.decoder.output_projection.weight" if kind == "fsmt_tied" else "lm_head.weight"
    torch.save(weights | {head: -weights[head]}, folder / "pytorch_model.bin")
    torch.testing.assert_close(_ours(theirs, folder).state_dict(), _ours(theirs).state_dict(), rtol=0, atol=0)
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(_ours(theirs, folder).network.output.weight, -_ours(theirs).network.output.weight)


@pytest.mark.parametrize(
    ("kind", "name", "changes", "word"),
    [
        ("m2m", "tokenization_small100.py", {}, "SMaLL-100"),
        ("m2m", "tokenizer_config.json", {"tokenizer_class": "SMALL100Tokenizer"}, "SMaLL-100"),
        ("m2m", "config.json", {"encoder_layers": 12, "decoder_layers": 3}, "SMaLL-100"),
        ("marian", "generation_config.json", {"forced_bos_token_id": 9}, "forced_bos_token_id"),
    ],
)
def test_a_model_that_we_would_start_wrongly_is_refused(written, kind, name, changes, word, tmp_path):
    path = shutil.copytree(written(kind).folder, tmp_path / "model") / name
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    with pytest.raises(InputError, match=word):
        _ours(written(kind), path.parent)


def test_the_manual_s_commands_run(written):
    names = {"Helsinki-NLP/opus-mt-en-de": written("marian").folder, "NLLB_FOLDER": written("nllb").folder}
    Path("my.en").write_text(ENGLISH[0])
    Path("pairs.tsv").write_text("".join(f"{one}\t{other}\n" for one, other in zip(ENGLISH, GERMAN, strict=True)))
    page = (ROOT / "docs/published-translators.md").read_text()
    assert len(commands := re.findall("^lightning-models (.*)", page, re.MULTILINE)) > 3
    for command in commands:
        run(
            *(names.get(word, word) for word in command.split()), *["--trainer.max_steps=2"] * command.startswith("fit")
        ).succeeded()


def test_a_hub_id_downloads_only_what_is_needed(written, tmp_path, monkeypatch):
    theirs = written("marian")
    (theirs.folder / "tf_model.h5").touch()
    options = {"cache_dir": tmp_path / "cache", "token": False, "revision": "v1"}
    with serving_hub("someone/opus-mt", theirs.folder, monkeypatch) as asked:
        model = Transformer.from_original("someone/opus-mt", **options)
        with pytest.raises(InputError, match="someone/else"):
            Transformer.from_original("someone/else", **options)
    assert model.translate(ENGLISH) == _ours(theirs).translate(ENGLISH)
    assert "/someone/opus-mt/resolve/v1/model.safetensors" in asked and not any(".h5" in path for path in asked)
    assert Transformer.from_original("someone/opus-mt", local_files_only=True, **options).search == model.search


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("config.json", None, ["config.json"]),
        ("config.json", '{"model_type": "t5"}', ["t5", "Marian"]),
        ("vocab.json", "{cut", ["vocab.json", "JSON"]),
        ("vocab.json", '{"</s>": 0, "<unk>": 1, "<pad>": 9999}', ["9,999", "rows"]),
        ("source.spm", None, ["source.spm"]),
        ("target.spm", "", ["target.spm"]),
        ("model.safetensors", None, ["pytorch_model.bin"]),
        ("model.safetensors", "", ["model.safetensors", "damaged"]),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", ["git lfs pull"]),
    ],
)
def test_a_broken_folder_is_refused_by_name(written, name, contents, words, tmp_path):
    path = shutil.copytree(written("marian").folder, tmp_path / "model") / name
    path.unlink() if contents is None else path.write_text(contents)
    run("import", "transformer", "model", "new.ckpt").refused(*words)
