"""Ordinary kinds of recording, made from clean ones, and a model's errors under each."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from lightning_models.audio import degradations as degrade
from lightning_models.core.randomness import derive_seed
from lightning_models.datamodules.readers.speakers.trials import Trials
from lightning_models.metrics.verification import ErrorCurve
from lightning_models.rawnet2.recording import Recording
from lightning_models.rawnet2.scoring.scorer import Scorer

_Change = Callable[[np.ndarray, int, np.random.Generator], np.ndarray]


def _noise(samples: np.ndarray, rate: int, random: np.random.Generator) -> np.ndarray:
    noise = degrade.coloured(random.standard_normal(len(samples)), rate, random.uniform(0, 0.5))
    return degrade.with_noise(samples, noise, 10)


def _room(samples: np.ndarray, rate: int, random: np.random.Generator) -> np.ndarray:
    return degrade.in_room(samples, degrade.room_response(degrade.room_tail(0.5, rate, random), 1.0))


def _pauses(samples: np.ndarray, rate: int, random: np.random.Generator) -> np.ndarray:
    places = [len(samples) * quarter // 4 for quarter in (1, 2, 3)]
    return degrade.with_pauses(samples, places, 2 * rate, 0.003, random)


CONDITIONS: dict[str, _Change] = {
    "clean": lambda samples, rate, random: samples,
    "noise": _noise,
    "telephone": lambda samples, rate, random: degrade.through_telephone(samples, rate),
    "room": _room,
    "pauses": _pauses,
    "8khz": lambda samples, rate, random: degrade.through_rate(samples, rate, 8000),
    "48khz": lambda samples, rate, random: degrade.through_rate(samples, rate, 48_000),
}
_LONGEST_SECONDS = 120


def under_conditions(recording: Recording, trim: bool, is_reference: bool = False) -> Iterator[Iterable[np.ndarray]]:
    """The recording's blocks under each condition, drawn from its own sound. Only clean ones exceed two minutes.

    A reference is trimmed once, before it is changed, which saves most of the work.
    """
    rate, clean = recording.rate, list(recording.blocks(trim and is_reference))
    samples = np.concatenate(clean)[: _LONGEST_SECONDS * rate]
    for name, change in CONDITIONS.items():
        if name == "clean" or (name == "pauses" and trim and is_reference):
            yield clean if is_reference else recording.blocks(trim)
        else:
            random = np.random.default_rng(derive_seed(name, zlib.crc32(samples.data)))
            yield Recording(change(samples, rate, random), None, rate).blocks(trim and not is_reference)


def scores_by_condition(trials: Trials, embeddings: np.ndarray, scorer: Scorer) -> dict[str, np.ndarray]:
    """From [recordings, conditions, size]. With one condition, that is the clean one."""
    count, finished = embeddings.shape[1], scorer.finish(embeddings.reshape(-1, embeddings.shape[2]))
    sides = {"clean": (0, 0)}
    for number, name in list(enumerate(CONDITIONS))[1:count]:
        sides |= {f"{name}_one_side": (0, number), f"{name}_both_sides": (number, number)}
    return {name: scorer.scores(finished, trials.pairs * count + np.array(pair)) for name, pair in sides.items()}


def error_table(scores: Mapping[str, np.ndarray], is_target: np.ndarray, threshold: float | None) -> dict[str, str]:
    rows = {}
    for name, own in scores.items():
        rows[name] = f"EER {ErrorCurve.of(own, is_target).equal_error()[0]:5.1%}"
        if threshold is not None:
            rejects, accepts = (own[is_target] < threshold).mean(), (own[~is_target] >= threshold).mean()
            rows[name] += f", false rejects {rejects:5.1%}, false accepts {accepts:5.1%}"
    return rows
