"""Beam 4 by us, by CTranslate2 and by Transformers, from ids to ids, on the same weights and sentences."""

import tempfile
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from benchmarks.grown import grown
from benchmarks.measure import Step, in_new_process, seconds
from benchmarks.plain.huggingface import in_transformers
from benchmarks.race import Runner, Workload
from lightning_models import Transformer, load_recipe
from lightning_models.cli import main
from lightning_models.core.extras import require
from lightning_models.datamodules.transformer.builtin import number_words
from lightning_models.files.cache import default_cache_dir
from lightning_models.files.text import read_lines
from lightning_models.transformer.batch import pad
from lightning_models.transformer.text.vocabulary import EOS, PAD

_Job = Callable[[], tuple[Transformer, list[list[int]]]]
_BEAM, _BATCH = 4, 128  # Transformers is fastest with about so many sentences at once.
_THEIR_BATCHES = (16, 32, 64, 128, 256)


def _job(checkpoint: Path, sentences: list[str], is_grown: bool) -> tuple[Transformer, list[list[int]]]:
    model = Transformer.load_from_checkpoint(checkpoint, beam=_BEAM, max_len_a=0, max_len_b=100)
    sources = sorted(model.vocabulary.encode(sentences, "source"), key=len, reverse=True)
    return grown(model) if is_grown else model, sources


def _calls(sources: list[Any], singly: bool) -> list[list[Any]]:
    return [[source] for source in sources] if singly else [sources]


def _ours(job: _Job, singly: bool, device: torch.device, **settings: Any) -> Step:
    model, sources = job()
    model.to(device)
    calls = _calls(sources, singly)
    return lambda: [found[0].tokens[:-1] for call in calls for found in model.generate(call, **settings)]


def _export(job: _Job, folder: Path) -> tuple[list[list[str]], dict[str, int], dict[str, float]]:
    model, sources = job()
    model.export(folder, "ctranslate2")
    vocabulary, search = model.vocabulary, model.search
    pieces = [[vocabulary.source_symbols[token] for token in ids[:-1]] for ids in sources]
    options = {"max_decoding_length": search.max_len_b, "length_penalty": search.lenpen, "beam_size": search.beam}
    return pieces, {symbol: token for token, symbol in enumerate(vocabulary.target_symbols)}, options


def _ctranslate2(job: _Job, singly: bool, compute_type: str, device: torch.device) -> Step:
    """With the batch size and the division of its threads that prove fastest."""
    threads = torch.get_num_threads()
    divisions = {(1, threads), (1 if singly else threads, 1), (1 if singly else 2, max(threads // 2, 1))}
    with tempfile.TemporaryDirectory() as name:
        pieces, ids, options = in_new_process(_export, job, folder := Path(name, "model"))
        load = partial(require("ctranslate2", "bench").Translator, str(folder), device.type, compute_type=compute_type)
        translators = [load(inter_threads=workers, intra_threads=each) for workers, each in divisions]

    def search(translator: Any, batch: int) -> list[list[int]]:
        results = (translator.translate_batch(call, max_batch_size=batch, **options) for call in _calls(pieces, singly))
        return [[ids[piece] for piece in result.hypotheses[0]] for result in chain.from_iterable(results)]

    batches = {1 if singly else min(batch, len(pieces)) for batch in _THEIR_BATCHES}
    return min((partial(search, translator, batch) for translator in translators for batch in batches), key=seconds)


def _transformers(job: _Job, device: torch.device) -> Step:
    model, sources = job()
    theirs, search = in_transformers(model.network).to(device), model.search
    options: dict[str, Any] = {
        "min_new_tokens": search.min_len,
        "max_new_tokens": search.max_len_b,
        "length_penalty": search.lenpen,
        "forced_eos_token_id": None,
    }

    def translate(batch: torch.Tensor) -> list[list[int]]:
        found = theirs.generate(batch, attention_mask=batch != PAD, num_beams=_BEAM, early_stopping=True, **options)
        return [[token for token in ids if token not in (PAD, EOS)] for ids in found.tolist()]

    batches = [pad(sources[start : start + _BATCH]).to(device) for start in range(0, len(sources), _BATCH)]
    return lambda: [ids for batch in batches for ids in translate(batch)]


def _workload(name: str, checkpoint: Path, sentences: list[str], *, is_grown: bool, singly: bool) -> Workload:
    job, margin = (
        partial(_job, checkpoint, sentences, is_grown),
        load_recipe("transformer/multi30k")["model"]["beam_margin"],
    )
    # The programs end a search by slightly different rules, and both pruning and int8 tip near ties.
    runners = [
        Runner("Ours", partial(_ours, job, singly, beam_margin=margin), 0.4),
        Runner("Ours, exact search", partial(_ours, job, singly, beam_margin=None)),
        Runner("Ours, int8", partial(_ours, job, singly, beam_margin=margin, int8=True), 0.4, cpu_only=True),
        Runner("CTranslate2", partial(_ctranslate2, job, singly, "float32"), 0.1),
        Runner("CTranslate2, int8", partial(_ctranslate2, job, singly, "int8"), 0.4, cpu_only=True),
    ]
    runners += [] if is_grown or singly else [Runner("Transformers", partial(_transformers, job), 0.1)]
    name = f"Beam {_BEAM}, {name}{' grown' * is_grown}, {len(sentences):,} sentences{' one at a time' * singly}"
    return Workload(name, None, (len(sentences), "sentences/s"), runners, 3, reference=1)


def workloads(checkpoint: Path | None, text: Path | None) -> list[Workload]:
    """Without a checkpoint, the demo is trained once, and translates its own test set."""
    name = "the demo" if checkpoint is None else "the given model"
    if checkpoint is None:
        folder = default_cache_dir() / "benchmark-demo"
        in_new_process(main, ["fit", "--config", "transformer/demo", "--trainer.default_root_dir", str(folder)])
        checkpoint = folder / "checkpoints" / "best.ckpt"
    sentences = [source for source, _ in number_words("test")] if text is None else list(read_lines(text))
    cases = (False, False, len(sentences)), (False, True, 200), (True, False, 125), (True, True, 10)
    return [
        _workload(name, checkpoint, sentences[:: max(len(sentences) // count, 1)], is_grown=is_grown, singly=singly)
        for is_grown, singly, count in cases
    ]
