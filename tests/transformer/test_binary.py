import pickle
import random
import shutil
import struct

import numpy as np
import pytest
import sacrebleu
from pytorch_lightning import Trainer

from lightning_models import InputError, Transformer
from lightning_models.datamodules import TransformerDataModule
from lightning_models.datamodules.transformer import indexed
from lightning_models.datamodules.transformer.indexed import IndexedFile
from tests.commands import run
from tests.transformer.conftest import TINY
from tests.transformer.test_training import QUIET


def write_indexed(stem, sentences, legacy=False):
    lengths, count = np.array([len(ids) for ids in sentences]), len(sentences)
    ids, starts = np.concatenate(sentences), np.append(0, lengths.cumsum())
    if legacy:
        head, tables = struct.pack("<8s5Q", b"TNTIDX", 1, 4, 4, count, count), (np.arange(count + 1), starts, lengths)
    else:
        head, tables = struct.pack("<9sQBQ", b"MMIDIDX", 1, 8, count), (lengths.astype("<i4"), 2 * starts[:-1])
    index, data = (stem.with_name(f"{stem.name}.{ending}") for ending in ("idx", "bin"))
    index.write_bytes(head + b"".join(table.tobytes() for table in tables))
    data.write_bytes(((ids + 1).astype("<i4") if legacy else ids.astype("<u2")).tobytes())
    return index, data


def _lines(path):
    return path.read_text().splitlines()


def _validate(model, folder, **data):
    return Trainer(**QUIET).validate(model, TransformerDataModule(folder, **data), verbose=False)[0]


def _trained_pairs(datamodule):
    rows = (zip(batch.source.tolist(), batch.target.tolist(), strict=True) for batch in datamodule.train_dataloader())
    return sorted(tuple([token for token in side if token != 1] for side in pair) for batch in rows for pair in batch)


@pytest.fixture
def project(nvidia_folder, tmp_path):
    """A data folder as NVIDIA's preprocessing leaves it."""
    (tmp_path / "data").mkdir()
    for pattern in ("dict.*", "bpe.codes", "legacy/*", "text/valid.raw.de"):
        for path in nvidia_folder.glob(pattern):
            shutil.copyfile(path, tmp_path / "data" / path.name)
    return tmp_path / "data"


def test_every_form_of_the_fixtures_gives_the_scores_of_their_raw_text(original):
    folder, model = original
    expected = _validate(model, folder / "text")
    translations = model.translate(_lines(folder / "text/valid.raw.en"), protect_spans=False)
    assert expected["val/bleu"] == pytest.approx(
        sacrebleu.corpus_bleu(translations, [_lines(folder / "text/valid.raw.de")]).score
    )
    for place in (folder, *(folder / name for name in ("legacy", "mmap") if (folder / name).exists())):
        assert _validate(model, place) == expected
    assert _validate(model, folder / "text", val_subsets=["valid.sub"]) == expected


@pytest.mark.parametrize("seed", range(6))
def test_both_formats_give_back_what_was_written_and_survive_damage(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(indexed, "_CHUNK_SENTENCES", 4)
    draw = random.Random(seed)
    sentences = [
        [*(draw.randrange(3, 60_000) for _ in range(draw.randint(0, 9))), 2] for _ in range(draw.randint(1, 30))
    ]
    paths = write_indexed(tmp_path / "one", sentences, legacy=seed % 2)
    file = pickle.loads(pickle.dumps(IndexedFile(*paths)))
    assert [file[number].tolist() for number in range(len(file.lengths))] == sentences
    assert file.survey[1:] == (top := max(map(max, sentences)), 1 + [top in ids for ids in sentences].index(True))
    for _ in range(60):
        path = draw.choice(write_indexed(tmp_path / "two", sentences, legacy=seed % 2))
        raw = bytearray(path.read_bytes())
        raw[draw.randrange(len(raw))] = draw.choice([0, 1, 127, 255])
        path.write_bytes(raw[: draw.choice([None, None, draw.randrange(len(raw))])])
        try:
            damaged = IndexedFile(tmp_path / "two.idx", tmp_path / "two.bin")
            damaged.check_ids(60_000)
        except InputError:
            continue
        assert damaged.lengths.tolist() == file.lengths.tolist()
        assert all(0 <= token < 60_000 for number in range(len(sentences)) for token in damaged[number])


def test_shards_join_and_a_reversed_pair_serves(project, messages):
    pairs = [([10 + number, 2], [300 + number, 9, 2]) for number in range(9)]
    for shard, (name, legacy) in enumerate([("train", True), ("train1", False), ("train2", True)]):
        part = [*pairs[3 * shard : 3 * shard + 3], ([2], [7, 2])]
        for language, sentences in zip(("en", "de"), zip(*part, strict=True), strict=True):
            write_indexed(project / f"{name}.en-de.{language}", sentences, legacy)
    datamodule = TransformerDataModule(project)
    datamodule.setup("fit")
    assert _trained_pairs(datamodule) == pairs
    assert any("4, 8, 12" in message for message in messages)
    assert _trained_pairs(TransformerDataModule(project, source_lang="de")) == [pair[::-1] for pair in pairs]
    assert (
        _trained_pairs(TransformerDataModule(train_path=project / "train1.en-de.de.bin", val_pairs=[("a", "b")]))
        == pairs[3:6]
    )


def test_a_new_model_takes_the_folders_languages_dictionaries_and_codes(project, nvidia_model):
    for path in project.glob("valid.en-de.*"):
        path.rename(project / path.name.replace("valid.en-de", "mine.de-en"))
    model, datamodule = Transformer(**TINY, max_len_b=1), TransformerDataModule(project, train_subset="mine")
    Trainer(max_steps=1, **QUIET).fit(model, datamodule)
    assert model.languages == ("de", "en") and model.vocabulary.bpe_codes == nvidia_model.vocabulary.bpe_codes
    assert model.vocabulary.source_symbols == nvidia_model.vocabulary.target_symbols
    held_out = [ids for batch in datamodule.val_dataloader()["valid"] for ids in batch.source_ids]
    trained = [source for source, _ in _trained_pairs(datamodule)]
    assert (len(held_out), len(trained)) == (3, 57) and not any(ids in trained for ids in held_out)


def test_split_text_trains_as_its_binary_form_does(project, nvidia_folder):
    expected = _trained_pairs(TransformerDataModule(project, train_subset="valid"))
    for stem in ("train", "other.en-de"):
        for language in ("en", "de"):
            shutil.copyfile(nvidia_folder / f"text/valid.sub.{language}", project / f"{stem}.{language}")
        assert _trained_pairs(TransformerDataModule(project, train_subset=stem.partition(".")[0])) == expected
    for path in project.glob("dict.*"):
        path.unlink()
    with pytest.raises(InputError, match=r"dict\.en\.txt.*--data\.pre_split"):
        TransformerDataModule(project).learn_vocabulary()
    assert TransformerDataModule(project, pre_split=False).learn_vocabulary().sentencepiece


def test_several_references_count_and_none_is_said(project, nvidia_folder, nvidia_model, messages):
    translations = nvidia_model.translate(_lines(nvidia_folder / "text/valid.raw.en"), protect_spans=False)
    first, second = _lines(project / "valid.raw.de"), [*translations[:20], *[""] * 40]
    (project / "valid.raw.de.1").write_bytes("\r\n".join([*second, "", ""]).encode("utf-8-sig"))
    expected = sacrebleu.corpus_bleu(translations, [first, [line or None for line in second]]).score
    assert _validate(nvidia_model, project)["val/bleu"] == pytest.approx(expected)
    for path in project.glob("*.raw.*"):
        path.unlink()
    assert _validate(nvidia_model, project)["val/bleu"] == pytest.approx(
        sacrebleu.corpus_bleu(translations, [first]).score, abs=1
    )
    assert any("Warning" in message and "valid.raw.de" in message for message in messages)


@pytest.mark.slow
def test_any_split_is_the_test_set_and_a_forced_prefix_is_the_references(nvidia_folder, nvidia_model, tmp_path):
    nvidia_model.save_checkpoint("model.ckpt")
    flags = ["--ckpt_path", "model.ckpt", "--data.data_dir", nvidia_folder / "legacy", "--data.test_subset", "valid"]
    run(
        "test", *flags, "--model.prefix_size", 99, "--save_predictions=true", "--trainer.default_root_dir=.", ranks=2
    ).succeeded()
    pairs = zip(_lines(tmp_path / "predictions/test.txt"), _lines(nvidia_folder / "text/valid.raw.de"), strict=True)
    assert all(ours == theirs or "<unk>" in ours for ours, theirs in pairs)


def _cut(path, keep):
    path.write_bytes(path.read_bytes()[:keep])


def _put(path, place, number):
    np.memmap(path, "<i4", "r+")[place] = number


_BIN, _IDX = "valid.en-de.de.bin", "valid.en-de.de.idx"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: _cut(folder / _BIN, 100), [_BIN, "sentence 2"]),
        (lambda folder: _cut(folder / _IDX, 1000), [_IDX, "1,000"]),
        (lambda folder: shutil.copyfile(folder / "valid.en-de.en.idx", folder / _IDX), [_BIN, "sentence 60"]),
        (lambda folder: _put(folder / _BIN, 19, 7), [_BIN, "sentence 1", "</s>"]),
        (lambda folder: _put(folder / _BIN, 21, 600), [_BIN, "sentence 2", "id 599", "584 ids"]),
        (lambda folder: (folder / _IDX).unlink(), [_IDX]),
        (lambda folder: write_indexed(folder / "valid.en-de.de", [[5, 2]]), ["60", _IDX]),
        (lambda folder: (folder / "dict.de.txt").write_text("a 1\nb\n"), ["dict.de.txt, line 2"]),
        (lambda folder: (folder / "valid.raw.de").write_text("Eins.\n"), ["valid.raw.de", "60"]),
    ],
)
def test_bad_files_are_refused_before_training(project, tmp_path, damage, words):
    damage(project)
    data = ["--data.data_dir", project, "--data.train_subset", "valid", "--trainer.default_root_dir", "run"]
    assert "Starting" not in run("fit", "--config", "transformer/demo", *data).refused(*words).err


def test_ids_of_another_dictionary_are_refused(project, fairseq_model):
    with pytest.raises(InputError, match=r"dict\.en\.txt.*id 5"):
        _validate(fairseq_model, project)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_binary_training_set_loses_the_sources_of_its_validation_set(project, legacy):
    scored = IndexedFile(project / "valid.en-de.en.idx", project / "valid.en-de.en.bin")[3].tolist()
    others = [[*scored[-2::-1], 2], [9, 2]]  # The first has the same length and sum.
    for language in ("en", "de"):
        write_indexed(project / f"train.en-de.{language}", [scored, *others], legacy)
    (datamodule := TransformerDataModule(project)).setup("fit")
    assert [source for source, _ in _trained_pairs(datamodule)] == sorted(others)
