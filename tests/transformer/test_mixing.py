"""Several corpora, tags and directions."""

import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lightning_models import Transformer
from lightning_models.datamodules import TransformerDataModule
from lightning_models.datamodules.transformer.builtin import spell
from lightning_models.datamodules.transformer.mixing import MixedBatches
from lightning_models.errors import InputError
from tests.commands import assert_same_weights, load, run
from tests.transformer.conftest import TINY

_FIT = ["fit", "--model=Transformer", *(f"--model.{name}={size}" for name, size in TINY.items())]
_FIT += ["--model.max_len_a=0", "--model.max_len_b=6", "--data.max_tokens=200", "--data.vocab_size=90"]


def _table(name, numbers):
    Path(name).write_text("".join("\t".join(spell(number)) + "\n" for number in numbers))


def _mixed(random, sizes, weights=None, temperature=1.0):
    sides = [[SimpleNamespace(lengths=random.integers(2, 40, size, np.int32)) for _ in range(2)] for size in sizes]
    return MixedBatches(
        [(*pair, np.zeros(len(pair[0].lengths), bool)) for pair in sides],
        weights,
        temperature,
        max_tokens=120,
        max_pairs=None,
        max_length=99,
    )


@pytest.mark.parametrize("seed", range(20))
def test_every_epoch_has_the_shares_and_the_same_number_of_batches_within_the_budget(seed):
    random = np.random.default_rng(seed)
    sizes, weights = random.integers(1, 300, 3).tolist(), random.uniform(0.05, 2, 3).tolist()
    batches = _mixed(random, sizes, weights)
    longer = np.maximum(batches.sources.lengths, batches.targets.lengths)
    for _ in range(3):
        plan = batches.plan(random)
        assert len(plan) == len(batches) and all(0 < len(batch) * longer[batch].max() <= 120 for batch in plan)
        counts = np.bincount(np.cumsum(sizes).searchsorted(np.concatenate(plan), "right"))
        np.testing.assert_allclose(counts, np.array(weights) / sum(weights) * sum(sizes), atol=1)


def test_a_temperature_evens_out_the_shares_and_every_pair_is_as_likely():
    random = np.random.default_rng(0)
    assert sorted(np.concatenate(_mixed(random, [90, 10]).plan(random))) == list(range(100))
    assert (batches := _mixed(random, [90, 10], temperature=2)).counts == [75, 25]
    seen = Counter(int(pair) for _ in range(600) for batch in batches.plan(random) for pair in batch)
    np.testing.assert_allclose([seen[pair] / 600 for pair in range(100)], [75 / 90] * 90 + [2.5] * 10, atol=0.09)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_mixed_run_resumes_exactly_and_scores_each_corpus(ranks):
    _table("big.tsv", range(1, 120))
    _table("small.tsv", range(500, 520))
    _table("valid.tsv", range(700, 720))
    corpora = [{"path": "big.tsv", "val_path": "valid.tsv"}, {"path": "small.tsv", "weight": 2, "tag": "bt"}]
    corpora += [{"path": "big.tsv", "source_lang": "de", "target_lang": "en", "val_path": "valid.tsv"}]
    for folder, steps in (("whole", 16), ("parts", 7), ("parts", 16)):
        flags = ["--data.corpora", json.dumps(corpora), "--trainer.default_root_dir", folder]
        said = run(*_FIT, *flags, "--trainer.max_steps", steps, ranks=ranks).succeeded().err
    assert_same_weights(load("parts"), load("whole"))
    assert "20 pairs, 6.45 times" in said and "val/de-en/bleu" in said
    model = Transformer.load_from_checkpoint("whole/checkpoints/last.ckpt")
    assert model.languages == ("en", "de") and len(model.vocabulary.source_symbols) <= 90
    scores = [model.score_pairs(["one"], ["eins"], **asked) for asked in ({}, {"tag": "none"}, {"tag": "bt"})]
    assert scores[0] == scores[1] != scores[2]
    assert len(model.translate(["eins"], target_lang="en")) == 1
    for asked, words in (({"tag": "tb"}, "bt"), ({"target_lang": "fr"}, "de to en")):
        with pytest.raises(InputError, match=words):
            model.translate(["one"], **asked)


def _decoded(data):
    data.setup("fit")
    vocabulary = data.learn_vocabulary()
    rows = [
        pair
        for batch in data.train_dataloader()
        for pair in zip(batch.source.tolist(), batch.target.tolist(), strict=True)
    ]
    return [
        (vocabulary.source_symbols[source[0]], vocabulary.decode(source), vocabulary.decode(target))
        for source, target in rows
    ]


def test_a_tag_is_one_token_a_table_can_be_reversed_and_held_out_pairs_stay_out():
    _table("pairs.tsv", range(1, 41))
    data = TransformerDataModule(
        corpora=["pairs.tsv", {"path": "pairs.tsv", "tag": "2en", "source_lang": "de", "target_lang": "en"}]
    )
    rows = _decoded(data)
    held = {source for batch in data.val_dataloader()["valid"] for source in batch.sources}
    kept = {pair for pair in map(spell, range(1, 41)) if pair[0] not in held}
    assert held and {row[1:] for row in rows if row[0] != "<2en>"} == kept
    assert {row[:0:-1] for row in rows if row[0] == "<2en>"} == kept


@pytest.mark.slow
def test_a_list_of_paths_is_several_corpora():
    _table("a.tsv", range(1, 30))
    _table("b.tsv", range(30, 50))
    said = (
        run(*_FIT, "--data.train_path=[a.tsv, b.tsv]", "--data.temperature=5", "--trainer.max_steps=1").succeeded().err
    )
    assert "2 corpora" in said
    run("validate", "--ckpt_path", "runs/Transformer/checkpoints/last.ckpt").succeeded()
    _table("valid.tsv", range(48, 60))
    assert len(_decoded(TransformerDataModule(train_path=[Path("a.tsv"), "b.tsv"], val_path="valid.tsv"))) == 47


@pytest.mark.slow
def test_a_fine_tune_adds_a_tag_and_keeps_every_trained_row(fairseq_model, fairseq_folder):
    fairseq_model.save_checkpoint("start.ckpt")
    _table("a.tsv", range(1, 30))
    _table("valid.tsv", range(30, 40))
    corpora = [{"path": "a.tsv", "tag": "numbers"}, {"path": str(fairseq_folder / "mmap/valid"), "tag": "old"}]
    flags = ["--config=transformer/finetune", "--model.init_from=start.ckpt", "--model.freeze=[embedding]"]
    flags += ["--data.val_path=valid.tsv", "--trainer.default_root_dir=run", "--model.max_len_b=2"]
    run("fit", *flags, "--data.corpora", json.dumps(corpora), "--trainer.max_steps=2").succeeded()
    model = Transformer.load_from_checkpoint("run/checkpoints/last.ckpt")
    assert model.vocabulary.source_symbols[704:] == ["<numbers>", "<old>"]
    assert model.vocabulary.encode(["one"], "source")[0][0] == 704
    assert torch.equal(model.network.output.weight[:704], fairseq_model.network.output.weight)
    flags += ["--allow_new_data", "--trainer.max_steps=3"]
    run("fit", *flags, "--data.corpora=[{path: a.tsv, tag: later}]").refused("<later>")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"corpora": [{"path": "a.tsv", "weight": 0}]}, "weight"),
        ({"corpora": [{"path": "a.tsv", "tag": "two words"}]}, "one word"),
        ({"corpora": [{"weight": 1}]}, "path"),
        ({"corpora": [{"path": "a.tsv", "wieght": 1}]}, "weight"),
        ({"corpora": ["a.tsv", "missing.tsv"]}, "missing.tsv"),
        ({"corpora": ["a.tsv"], "train_path": "a.tsv"}, "train_path"),
        ({"corpora": ["a.tsv", {"path": "a.tsv", "weight": 2}], "temperature": 2}, "temperature"),
        ({"corpora": ["a.tsv", {"path": "a.tsv", "target_lang": "fr"}]}, "tag"),
        ({"data_dir": ["a.tsv", "a.tsv"]}, "train_path"),
    ],
)
def test_a_bad_mixture_is_refused(settings, words):
    _table("a.tsv", range(1, 30))
    with pytest.raises(InputError, match=words):
        _decoded(TransformerDataModule(**settings))
