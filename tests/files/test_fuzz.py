"""Damaged copies of sound files give a result or an `InputError`, within caps on memory and processor time."""

import argparse
import io
import logging
import os
import pickle
import random
import resource
import warnings
import zipfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_models import InputError, load_recipe
from lightning_models.audio import layouts
from lightning_models.audio.arrays import read_mel
from lightning_models.audio.files import examine, read_crop
from lightning_models.checkpoints.loading import with_weights
from lightning_models.checkpoints.pickles import read_inert
from lightning_models.core import catalog
from lightning_models.datamodules.readers.images.packed import read_cifar
from lightning_models.datamodules.readers.recordings.lists import read_list
from lightning_models.datamodules.readers.speakers.layout import TrialFiles, speaker_set
from lightning_models.datamodules.transformer.corpora import OneFile
from lightning_models.datamodules.transformer.indexed import IndexedFile
from lightning_models.files.tables import open_table
from lightning_models.transformer.convert.fairseq_vocabulary import read_dictionary
from lightning_models.transformer.text.tokenizers import bpe_splitter, read_bpe_codes
from tests.audio.test_files import written
from tests.commands import call
from tests.forms import as_opus, as_parquet, as_po, as_tmx, as_xliff
from tests.kits.sound import hum
from tests.originals import KINDS, write_original
from tests.transformer.test_binary import write_indexed

EFFORT = int(os.environ.get("FUZZ_EFFORT", "1"))
_CAP_BYTES, _GROWTH_KILOBYTES, _CAP_SECONDS = 8 << 30, 600_000, 90
_SCRAPS = [*(bytes([byte]) for byte in b'\0\xff\x7f\n\r\t "|;,/~#:-[{&*'), b"\xff\xff\xff\x0f", b"9" * 5000, b"../"]
_VALUES = [None, -1, 0, 10**9, 1e30, float("nan"), True, "", "text", [], {}, [[]], torch.zeros(0), torch.zeros(3, 2)]


def _damaged_bytes(sound, draw):
    data = bytearray(sound)
    for _ in range(draw.choice([1, 1, 2, 5])):
        place, scrap = draw.randrange(min(len(data), 20_000) + 1), draw.choice([*_SCRAPS, draw.randbytes(2)])
        removed = draw.choice([0, len(scrap), len(scrap), len(scrap), 9, len(data)])
        data[place : place + removed] = scrap
    return bytes(data)


def _damaged_archive(sound, draw):
    """With right checksums, or the damage would never reach the pickle."""
    with zipfile.ZipFile(io.BytesIO(sound)) as old, zipfile.ZipFile(stream := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, _damaged_bytes(old.read(name), draw) if name.endswith(".pkl") else old.read(name))
    return stream.getvalue()


def _damaged_value(value, draw):
    """One entry at some depth is dropped, reshaped or replaced."""
    entries = vars(value) if isinstance(value, argparse.Namespace) else value
    if isinstance(entries, dict | list) and entries and draw.random() < 0.9:
        key = draw.choice(list(entries) if isinstance(entries, dict) else range(len(entries)))
        if draw.random() < 0.1:
            del entries[key]
        else:
            entries[key] = _damaged_value(entries[key], draw)
        return value
    if isinstance(value, torch.Tensor) and draw.random() < 0.7:
        return draw.choice([value.flatten(), value[None], value.long(), value.flatten()[:, None], value * torch.nan])
    return draw.choice(_VALUES)


def _damaged_checkpoint(sound, draw):
    if draw.random() < 0.6:
        try:
            with torch.serialization.safe_globals([argparse.Namespace, torch.nn.ReLU]):
                torch.save(_damaged_value(torch.load(io.BytesIO(sound)), draw), stream := io.BytesIO())
            return stream.getvalue()
        except (pickle.UnpicklingError, RuntimeError):  # A pickled module, or Paddle's arrays.
            pass
    return (_damaged_archive if sound.startswith(b"PK") else _damaged_bytes)(sound, draw)


def _fuzz(paths, read, damage, cases):
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + _CAP_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (_CAP_SECONDS * EFFORT,) * 2)
    logging.disable()
    warnings.simplefilter("ignore")
    read()
    start, outcomes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, Counter()
    for seed in range(cases * EFFORT):
        draw = random.Random(seed)
        sound = (path := draw.choice(paths)).read_bytes()
        path.write_bytes(damage(sound, draw))
        try:
            read()
            outcomes["read"] += 1
        except InputError:
            outcomes["refused"] += 1
        except Exception as error:
            raise AssertionError(f"Seed {seed}, {path.name}") from error
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start < _GROWTH_KILOBYTES, f"Seed {seed}"
        path.write_bytes(sound)
    assert outcomes["refused"] > 0, outcomes


def _written(**texts):
    for name in ("wavs/a/1.wav", "wavs/a/2.wav", "wavs/b/1.wav"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    paths = [Path(name.replace("_", ".")).absolute() for name in texts]
    for path, text in zip(paths, texts.values(), strict=True):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return paths


def _binary(legacy):
    paths = write_indexed(Path("train"), [[5, 6, 2], [2], [7, 9, 8, 2]], legacy)

    def read():
        (file := IndexedFile(*paths)).check_ids(10)
        assert all(0 <= token < 10 for number in range(len(file.lengths)) for token in file[number])

    return paths, read


def _mel(name, save):
    save(path := Path(name), torch.rand(4, 3))
    return [path], lambda: read_mel(path, 4)


def _sound(name, subtype=None, copies=1):
    written(path := Path(name).absolute(), subtype, hum(0, 3000))
    path.write_bytes(path.read_bytes() * copies)
    return [path], lambda: (layouts._parts.cache_clear(), examine(path), read_crop(path, 22_050, 22_050, 2000, 2000))


def _listed(path):
    return read_list(open_table(path), Path("cache"), 16_000)


def _pairs(path):
    return list(OneFile([path], ("en", "de")))


_TEXTS = {
    "csv": ({"a_csv": 'Title;;\r\nid;en;de\r\n1;"a\n""b""";c\r\n2;d;e\r\n'.encode("utf-16")}, _pairs),
    "json lines": ({"a_jsonl": '{"translation": {"en": "a", "de": "\\u00fc"}}\n{"translation": null}\n'}, _pairs),
    "tmx": ({"a_tmx": as_tmx([("a <ph>x</ph>", "b"), ("c", "d")])}, _pairs),
    "xliff": ({"a_xlf": as_xliff([("a <x/>", "b"), ("c", "d")])}, _pairs),
    "po": ({"a_po": as_po([("a", "b"), ("c", "d")])}, _pairs),
    "opus": ({"a_zip": as_opus([("a", "b"), ("c", "d")])}, _pairs),
    "parquet": ({"a_parquet": as_parquet([{"en": "a", "de": "b"}] * 3)}, _pairs),
    "dictionary": ({"dict_txt": "a 5\nb@@ 3\n. 2 #fairseq:overwrite\n"}, read_dictionary),
    "codes": ({"codes": "#version: 0.2\na b\nab c</w> 7\n"}, lambda path: bpe_splitter(read_bpe_codes(path))),
    "table": ({"a_tsv": 'en\tde\n"a ""b"""\t"c"\nd\te\n'}, _pairs),
    "list": ({"list_txt": 'a/1|Text.\n"wavs/a/2.wav"\nwavs\\b\\1.wav,x\n'}, _listed),
    "trials": (
        {"trials_txt": '1 a/1.wav "a/2.wav"\n0 a/1.wav b/1.wav\n'},
        lambda path: TrialFiles.read(path, path.parent / "wavs", labelled=True),
    ),
    "wide trials": (
        {"trials_csv": "T\n,a,b,label\n0,a/1.wav,a/2.wav,1.0\n1,a/1.wav,b/1.wav,0.0\n2,a/2.wav,b/1.wav,0.0\n"},
        lambda path: TrialFiles.read(path, path.parent / "wavs", labelled=True),
    ),
    "wide list": (
        {"list_tsv": "Title\nid\tpath\n1\twavs/a/1.wav\n2\twavs/b/1.wav\n"},
        _listed,
    ),
    "kaldi": ({"wav_scp": "u wavs/a/1.wav\nv wavs/b/1.wav\n", "utt2spk": "u a\nv b\n"}, speaker_set),
    "config": ({"a_yaml": "model: &m\n  optimizer: {lr: 1e-3}\ndata: {x: [2026-01-02, *m]}\n"}, load_recipe),
    "cifar": (
        {"batch_bin": (b"\1" + bytes(3072)) * 2, "batches_meta_txt": "cat\ndog\n"},
        lambda path: read_cifar([path], 32, Path("cache")).read(np.arange(1)),
    ),
}
_BINARIES = {
    **{name: partial(_sound, name, copies=2) for name in ("two.wav", "two.aiff", "two.flac", "two.ogg", "two.mp3")},
    "m4a": partial(_sound, "a.m4a"),
    "mmap": lambda: _binary(legacy=False),
    "legacy": lambda: _binary(legacy=True),
    "npy": lambda: _mel("mel.npy", lambda path, mel: np.save(path, mel.numpy())),
    "pt": lambda: _mel("mel.pt", lambda path, mel: torch.save(mel, path, _use_new_zipfile_serialization=False)),
}


def _fuzz_format(name):
    if name in _BINARIES:
        _fuzz(*_BINARIES[name](), _damaged_bytes, 1000)
    else:
        paths = _written(**_TEXTS[name][0])
        _fuzz(paths, lambda: _TEXTS[name][1](paths[0]), _damaged_bytes, 1000)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*_TEXTS, *_BINARIES])
def test_data_files(name):
    call(_fuzz_format, name).succeeded()


def _fuzz_original(kind, reference):
    path, settings = write_original(kind, reference, Path("original"))
    model, files = catalog.model_class(kind.partition("_")[0]), sorted(path.iterdir()) if path.is_dir() else [path]
    _fuzz(files, lambda: model.from_original(path, **settings), _damaged_checkpoint, 40)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_originals_checkpoints(kind, reference):
    call(_fuzz_original, kind, reference).succeeded()


def test_a_few_bytes_cannot_ask_for_gigabytes(reference, tmp_path):
    (tmp_path / "memo.pt").write_bytes(b"\x80\x02Nr\0\0\0\x08.")
    with pytest.raises(InputError, match="damaged"):
        read_inert(tmp_path / "memo.pt")

    lines = ["a0: &a0 [1, 2]", *(f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]" for level in range(60))]
    (tmp_path / "aliases.yaml").write_text("\n".join(lines))
    with pytest.raises(InputError, match=r"aliases.yaml.*100,000"):
        load_recipe("aliases.yaml")

    weights = {"network.input.weight": torch.zeros(2, 80)}
    with pytest.raises(InputError, match=r"old.pt"):
        with_weights(catalog.model_class("postnet"), {"bank_size": 10**6}, {}, weights, "old.pt")
