"""Beam 4 by us, by CTranslate2 and by Transformers, from ids to ids, on the same weights and sentences."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import Step, in_new_process
from benchmarks.plain.huggingface import in_transformers
from benchmarks.race import Runner, Workload
from benchmarks.transformer import BASE, IDS
from lightning_models import Transformer
from lightning_models.checkpoints.loading import with_weights
from lightning_models.cli import main
from lightning_models.core.extras import require
from lightning_models.datamodules.transformer.builtin import number_words
from lightning_models.files.cache import default_cache_dir
from lightning_models.files.text import read_lines
from lightning_models.transformer import TransformerNetwork, Vocabulary
from lightning_models.transformer.batch import pad
from lightning_models.transformer.text.vocabulary import EOS, PAD, SPECIAL_SYMBOLS

_Job = Callable[[], tuple[Transformer, list[list[int]]]]
_BEAM, _BATCH = 4, 128  # All three are fastest with about so many sentences at once.
_FIXED_LENGTH = 16


def _trained(checkpoint: Path, sentences: list[str]) -> tuple[Transformer, list[list[int]]]:
    model = Transformer.load_from_checkpoint(checkpoint, beam=_BEAM, lenpen=1.0, max_len_a=0, max_len_b=100)
    return model, sorted(model.vocabulary.encode(sentences, "source"), key=len, reverse=True)


def _random_base() -> tuple[Transformer, list[list[int]]]:
    torch.manual_seed(0)
    symbols = [*SPECIAL_SYMBOLS, *map(str, range(len(SPECIAL_SYMBOLS), IDS))]
    settings = vars(BASE) | {"beam": _BEAM, "min_len": _FIXED_LENGTH, "max_len_a": 0, "max_len_b": _FIXED_LENGTH}
    assets = {"vocabulary": Vocabulary(symbols, symbols).to_plain(), "languages": None}
    model = with_weights(
        Transformer, settings, assets, TransformerNetwork(BASE, IDS, IDS).state_dict(prefix="network."), ""
    )
    return model, [[*ids, EOS] for ids in torch.randint(4, IDS, (32, _FIXED_LENGTH - 1)).tolist()]


def _ours(job: _Job, int8: bool, device: torch.device) -> Step:
    model, sources = job()
    model.to(device)
    return lambda: [found[0].tokens[:-1] for found in model.generate(sources, int8=int8)]


def _export(job: _Job, folder: Path) -> tuple[list[list[str]], dict[str, int], dict[str, int]]:
    model, sources = job()
    model.export(folder, "ctranslate2")
    vocabulary, search = model.vocabulary, model.search
    pieces = [[vocabulary.source_symbols[token] for token in ids[:-1]] for ids in sources]
    lengths = {"min_decoding_length": search.min_len, "max_decoding_length": search.max_len_b}
    return pieces, {symbol: token for token, symbol in enumerate(vocabulary.target_symbols)}, lengths


def _ctranslate2(job: _Job, compute_type: str, device: torch.device) -> Step:
    with tempfile.TemporaryDirectory() as name:
        pieces, ids, lengths = in_new_process(_export, job, folder := Path(name, "model"))
        # Like us, it searches two batches at once where there are several.
        workers = 2 if device.type == "cpu" and len(pieces) > 3 * _BATCH and torch.get_num_threads() % 2 == 0 else 1
        threads = {"inter_threads": workers, "intra_threads": torch.get_num_threads() // workers}
        options = {"compute_type": compute_type, **threads}
        translator = require("ctranslate2", "bench").Translator(str(folder), device.type, **options)
    search = partial(translator.translate_batch, pieces, beam_size=_BEAM, max_batch_size=_BATCH, **lengths)
    return lambda: [[ids[piece] for piece in result.hypotheses[0]] for result in search()]


def _transformers(job: _Job, device: torch.device) -> Step:
    model, sources = job()
    theirs, search = in_transformers(model.network).to(device), model.search
    options: dict[str, Any] = {
        "min_new_tokens": search.min_len,
        "max_new_tokens": search.max_len_b,
        "forced_eos_token_id": None,
    }

    def translate(batch: torch.Tensor) -> list[list[int]]:
        found = theirs.generate(batch, attention_mask=batch != PAD, num_beams=_BEAM, early_stopping=True, **options)
        return [[token for token in ids if token not in (PAD, EOS)] for ids in found.tolist()]

    batches = [pad(sources[start : start + _BATCH]).to(device) for start in range(0, len(sources), _BATCH)]
    return lambda: [ids for batch in batches for ids in translate(batch)]


def _workload(name: str, job: _Job, count: int) -> Workload:
    # The programs end a search by slightly different rules, and int8 tips near ties. Random weights give little
    # else, and on AVX2 CTranslate2's int8 changes most of their sentences, so it is judged on trained ones alone.
    their_int8 = 1.0 if job is _random_base else 0.4
    runners = [
        Runner("Ours", partial(_ours, job, False)),
        Runner("Ours, int8", partial(_ours, job, True), 0.4, cpu_only=True),
        Runner("CTranslate2", partial(_ctranslate2, job, "float32"), 0.1),
        Runner("CTranslate2, int8", partial(_ctranslate2, job, "int8"), their_int8, cpu_only=True),
        Runner("Transformers", partial(_transformers, job), 0.1),
    ]
    return Workload(f"Beam {_BEAM}, {name}, {count:,} sentences", None, (count, "sentences/s"), runners, 3)


def workloads(checkpoint: Path | None, text: Path | None) -> list[Workload]:
    """Without a checkpoint, the demo is trained once, and translates its own test set."""
    name = "the demo" if checkpoint is None else "the given model"
    if checkpoint is None:
        folder = default_cache_dir() / "benchmark-demo"
        in_new_process(main, ["fit", "--config", "transformer/demo", "--trainer.default_root_dir", str(folder)])
        checkpoint = folder / "checkpoints" / "best.ckpt"
    sentences = [source for source, _ in number_words("test")] if text is None else list(read_lines(text))
    return [
        _workload(name, partial(_trained, checkpoint, sentences), len(sentences)),
        _workload(f"base with random weights to {_FIXED_LENGTH} tokens", _random_base, 32),
    ]
