"""Choosing what to validate on, when the user has not."""

from collections.abc import Iterable

import numpy as np

from lightning_models.core.randomness import derive_seed


def held_out(names: Iterable[str], fraction: float, at_least: int) -> np.ndarray:
    """For each name, whether it is held out.

    That depends on the name alone, so it survives another seed, order or place, and files that are added later. Only
    when too few are chosen in that way do the next in line join them.
    """
    draws = np.array([derive_seed("held out", name) / 2**63 for name in names])
    chosen = draws < fraction
    chosen[np.argsort(draws, kind="stable")[:at_least]] = True
    return chosen
