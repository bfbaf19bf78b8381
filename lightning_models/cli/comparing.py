"""The `compare` command."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_models.callbacks.scores import stored_scores
from lightning_models.checkpoints.format import RECORD, RUN_SETTINGS, read_checkpoint, stored_class
from lightning_models.checkpoints.provenance import ORIGINS, Provenance
from lightning_models.cli.info import checkpoint_in
from lightning_models.core.settings import flatten, without_credentials
from lightning_models.files.remote import is_stored, locate

_LONGEST_CELL = 48


def _read(place: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The scores and the settings. A checkpoint has both, also if its run is unfinished or was started from Python."""
    checkpoint = read_checkpoint(path := checkpoint_in(place, "last.ckpt"))
    record, facts, best = checkpoint[RECORD], Provenance.read(checkpoint), stored_scores(checkpoint)["best"]
    scores: dict[str, Any] = {"step": facts.step}
    if path == place:
        scores |= facts.scores
    else:
        scores |= {"best step": best.get("step"), **best.get("scores", {})}
        if is_stored(tested := locate(place) / "test.json"):
            scores |= json.loads(tested.read_bytes())
    settings = {"class": stored_class(record) or record.get("model"), **{name: record.get(name) for name in ORIGINS}}
    settings |= {"model": checkpoint.get("hyper_parameters", {}) | record.get("architecture", {})}
    settings |= {"data": checkpoint.get("datamodule_hyper_parameters", {})}
    settings = flatten(settings | record.get(RUN_SETTINGS, {})) | flatten({"trainer": record.get("trainer", {})})
    return {name: x for name, x in scores.items() if not isinstance(x, str)}, settings


def _cell(value: Any, digits: int) -> str:
    text = f"{value:.{digits}g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
    text = " ".join(without_credentials(text).splitlines())
    return text if len(text) <= _LONGEST_CELL else f"{text[:12]}...{text[15 - _LONGEST_CELL :]}"


def _rows(names: Sequence[str], runs: Sequence[Mapping[str, Any]], digits: int) -> list[list[str]]:
    return [[name, *(_cell(run[name], digits) if name in run else "-" for run in runs)] for name in names]


def run(places: Sequence[str]) -> None:
    scores, settings = zip(*map(_read, places), strict=True)
    names = dict.fromkeys(name for one in settings for name in one)
    # A setting that only one run has recorded, such as the seed of a command line, is not known to differ.
    differing = [name for name in names if len({repr(one[name]) for one in settings if name in one}) > 1]
    rows = [
        ["", *map(without_credentials, places)],
        *_rows(list(dict.fromkeys(name for one in scores for name in one)), scores, 5),
    ]
    rows += [[], *_rows(differing, settings, 10)] if differing else []
    widths = [max(map(len, column)) for column in zip(*filter(None, rows), strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip())
    if len(places) > 1 and not differing:
        print("\nNo settings differ.")
