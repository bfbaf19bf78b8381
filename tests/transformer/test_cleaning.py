"""Dirt, slips and leaks in parallel text."""

import csv
import json
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from pytorch_lightning import Trainer

from benchmarks.cleaning import spoilt
from lightning_models import InputError, Transformer
from lightning_models.callbacks import trainer_arguments
from lightning_models.callbacks.logs.report import ScoreReport
from lightning_models.datamodules import TransformerDataModule
from lightning_models.datamodules.transformer.cleaning import Measurements, Reason, is_mojibake
from lightning_models.files.text import read_lines
from lightning_models.transformer.parallel.slips import find_slips
from tests.transformer.conftest import TINY
from tests.transformer.test_data import PAIRS, trained_pairs, write_pair

DIRT = {
    "duplicate": (f"{PAIRS[3][0]} ", PAIRS[3][1]),
    "copy of source": ("A dog runs home.", "a dog runs home"),
    "length ratio": ("A long sentence that goes on about a dog.", "Ein"),
    "wrong script": ("A dog runs.", "Собака бежит."),
    "mojibake": ("A cat runs.", "Eine Katze lÃ¤uft."),
    "empty": ("=1+1", ""),
}


@pytest.fixture(scope="module")
def multi30k(reference):
    return list(zip(*(read_lines(reference / f"data/multi30k/train.{x}") for x in ("en", "de")), strict=True))


def reasons(pairs, languages=("en", "de")):
    (measured := Measurements(cleans=True)).add(*zip(*pairs, strict=True))
    return measured.reasons(languages)


def test_dirt_and_leaks_are_left_out_and_listed_in_the_run_folder():
    pairs, tests = [*PAIRS[:70], *DIRT.values()], [(f"  {PAIRS[1][0].title()}!", "anders")]
    data = TransformerDataModule(train_pairs=pairs, val_pairs=[PAIRS[0], *PAIRS[70:]], test_pairs=tests)
    assert trained_pairs(data) == sorted(PAIRS[2:70])
    model = Transformer(**TINY, max_len_b=2)
    Trainer(**trainer_arguments(model, "run", max_steps=1, accelerator="cpu")).fit(model, data)
    rows = list(csv.DictReader(Path("run/left_out.tsv").read_text().splitlines(), delimiter="\t"))
    expected = {"1": "in validation set", "2": "in test set"} | {str(n): reason for n, reason in enumerate(DIRT, 71)}
    assert {row["line"]: row["reason"] for row in rows} == expected
    assert [row["target"] for row in rows[2:]] == [target for _, target in DIRT.values()]
    assert rows[-1]["source"] == "'=1+1"
    assert not any("seen" in name for name in json.loads(Path("run/summary.json").read_text())["best_scores"])
    as_it_is = TransformerDataModule(train_pairs=pairs, val_pairs=PAIRS[69:], clean=False)
    assert len(trained_pairs(as_it_is)) == 69 + len(DIRT) - 1


def test_one_set_cannot_serve_for_training_and_scoring():
    with pytest.raises(InputError, match="train_pairs"):
        trained_pairs(TransformerDataModule(train_pairs=PAIRS, val_pairs=PAIRS, test_pairs=PAIRS))


@pytest.mark.slow
def test_a_later_test_set_that_was_trained_on_is_reported_beside_its_score():
    def tested(model, pairs):
        trainer = Trainer(callbacks=ScoreReport(Path("scores"), False), logger=False)
        trainer.test(model, TransformerDataModule(test_pairs=pairs))
        return json.loads(Path("scores/test.json").read_text()).get("test/seen_in_training")

    def fitted(model, pairs):
        trainer = Trainer(max_steps=1, logger=False, enable_checkpointing=False, limit_val_batches=0)
        trainer.fit(model, TransformerDataModule(train_pairs=pairs, val_pairs=PAIRS[79:]))
        trainer.save_checkpoint("model.ckpt")
        return Transformer.load_from_checkpoint("model.ckpt")

    model = fitted(Transformer(**TINY, max_len_b=2), PAIRS[:40])
    assert tested(model, PAIRS[40:50]) is None and "7 of 10" in tested(model, PAIRS[33:43])
    tuned = fitted(Transformer(init_from="model.ckpt", max_len_b=2), PAIRS[40:42])
    assert "9 of 10" in tested(tuned, PAIRS[33:43])
    tuned.export("shared.safetensors", "safetensors")
    assert not Transformer.load_from_checkpoint("shared.safetensors").lineage.seen


def test_real_text_loses_little_and_its_dirt_is_found(multi30k):
    assert (reasons(multi30k) != Reason.KEPT).mean() < 0.001
    dirty = spoilt(multi30k)
    is_spoilt = np.array([one != other for one, other in zip(dirty, multi30k, strict=True)])
    found = reasons(dirty)
    assert (found[is_spoilt] != Reason.KEPT).mean() > 0.95 and (found[~is_spoilt] != Reason.KEPT).mean() < 0.002
    assert min(Counter(found.tolist()).values()) > 1200
    assert not find_slips(*([len(pair[side]) for pair in dirty] for side in range(2)))


@pytest.mark.parametrize(
    ("languages", "pairs"),
    [
        (("en", "de"), [("OK", "OK"), ("Microsoft Windows", "Microsoft Windows"), ("Undo", "Rückgängig machen")]),
        (("en", "de"), [("The word 中文 is short.", "Das Wort 中文 ist kurz."), ("So “big”", "So „groß“")]),
        (("en", "ru"), [("Open Visual Studio Code", "Откройте Visual Studio Code"), ("A dog runs.", "Собака бежит.")]),
        (("en", "de"), [("A dog runs.", "Собака бежит."), ("A cat sleeps.", "Кошка спит.")]),
        (("en", "sr"), [("A dog runs.", "Пас трчи брзо."), ("A cat sleeps.", "Mačka spava.")]),
        (("en", "ja"), [("The dog is running in the park.", "犬が公園を走っている。"), ("Thank you.", "ありがとう。")]),
        (("en-US", "en-GB"), [("A dog runs home.",) * 2, ("The color", "The colour"), ("A truck", "A lorry")]),
    ],
)
def test_ordinary_pairs_are_kept(languages, pairs):
    assert not reasons(pairs, languages).any()


@pytest.mark.parametrize("text", ["Grüße", "It’s", "Привет, мир", "déjà vu", "你好"])
@pytest.mark.parametrize("codec", ["latin-1", "cp1252"])
def test_mojibake_is_told_from_its_original(text, codec):
    assert is_mojibake(text.encode().decode(codec, "replace")) and not is_mojibake(text)


@pytest.mark.parametrize("seed", range(10))
def test_a_slip_is_found_near_its_start(multi30k, seed):
    draw = random.Random(seed)
    pairs = multi30k[draw.randrange(20_000) :][: draw.choice([600, 3000, 9000])]
    sources, targets = ([len(pair[side]) for pair in pairs] for side in range(2))
    assert not find_slips(sources, targets) and not find_slips(
        *zip(*sorted(zip(sources, targets, strict=True)), strict=True)
    )
    assert not find_slips(sources, draw.sample(targets, len(targets)))
    start, count = draw.randrange(len(pairs) - 200), draw.choice([1, 1, 3])
    end = draw.choice([start + 200, len(pairs)])
    del targets[start : start + count]
    targets[end:end] = [50] * count
    slip = find_slips(sources, targets)[0]
    assert abs(slip.start - start) < 20 and slip.shift == -count


@pytest.mark.parametrize(("split", "padding"), [("train", 0), ("train", 1), ("valid", 1)])
def test_files_that_slip_are_refused_with_the_line(multi30k, split, padding):
    write_pair(Path("train"), multi30k[:1000])
    write_pair(Path("valid"), multi30k[1000:2000])
    lines = Path(f"{split}.de").read_text().splitlines()
    Path(f"{split}.de").write_text("\n".join([*lines[:600], *lines[601:], *["Ende."] * padding]))
    with pytest.raises(InputError, match=f"{split}.en") as error:
        TransformerDataModule(".").setup("fit")
    assert abs(int(re.search(r"line (\d+)", str(error.value))[1]) - 601) < 10
