"""Hiding Lightning's advertisements and its advice on choices that we made deliberately."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_models.core.framework import ROOTS, PossibleUserWarning
from lightning_models.core.reporting import LOGGER, logging_at

_HARMLESS = (
    ".*LeafSpec",
    "Be aware that when using `ckpt_path`, callbacks",
    "Detected call of `lr_scheduler.step",  # fp16 skips the first updates, while its loss scale adapts.
    "Total length of `.*` across ranks is zero",
    "`.*` returned 0 length",
)


@contextmanager
def without_chatter() -> Iterator[None]:
    levels = {LOGGER.name: logging.INFO} | dict.fromkeys((*ROOTS, "lightning_utilities"), logging.WARNING)
    with warnings.catch_warnings(), logging_at(levels):
        warnings.simplefilter("ignore", PossibleUserWarning)
        for message in _HARMLESS:
            warnings.filterwarnings("ignore", message)
        yield
