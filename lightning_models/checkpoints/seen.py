"""What a model has been trained on, as a sample of hashes, so that a score on the same data can say so."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_models.core.randomness import derive_seed

SEEN = "seen"
"""The key in a checkpoint's record. It would confirm a guess at the data, so exports lack it."""
Contents = Mapping[str, NDArray[np.uint64]]
"""A hash of each item, by kind: `sources`, `recordings`, `speakers` or `images`."""
Seen = dict[str, str]
"""The smallest of those hashes, in hexadecimal. They are a fair sample, and two samples merge into one."""
_MOST = 1 << 13


def name_keys(names: Iterable[str]) -> NDArray[np.uint64]:
    return np.array([derive_seed(name) for name in names], np.uint64)


def is_among(keys: NDArray[Any], few: NDArray[Any]) -> NDArray[np.bool_]:
    """As `np.isin`, which would sort the millions of `keys` too."""
    if not len(few := np.sort(few)):
        return np.zeros(len(keys), bool)
    found: NDArray[np.bool_] = few.take(few.searchsorted(keys), mode="clip") == keys
    return found


def _sample(seen: Seen, kind: str) -> NDArray[np.uint64]:
    return np.frombuffer(bytes.fromhex(seen.get(kind, "")), "<u8")


def with_contents(seen: Seen, contents: Contents) -> Seen:
    samples = {kind: np.union1d(_sample(seen, kind), keys)[:_MOST] for kind, keys in contents.items()}
    return seen | {kind: keys.astype("<u8").tobytes().hex() for kind, keys in samples.items()}


def overlap(seen: Seen, contents: Contents) -> str:
    """How much of a set was trained on, such as `3 of 46 speakers`. Empty if none is known to have been."""
    parts = []
    for kind, keys in contents.items():
        is_whole = len(sample := _sample(seen, kind)) < _MOST
        judged = keys if is_whole else keys[keys <= sample[-1]]
        if count := is_among(judged, sample).sum():
            parts.append(f"{count:,} of {len(judged):,} {kind if is_whole else f'sampled {kind}'}")
    return " and ".join(parts)
