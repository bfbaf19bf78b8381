"""Randomness is derived from the seed and the place in the run, so no generator's state is ever stored."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_SEEDED = threading.RLock()  # Two threads would each put back the state that the other had seeded.


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed torch's global generators for the CPU and for `device`, touching no other device."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def seeded_cpu(seed: int) -> Iterator[None]:
    """Draw from `seed` inside the block, and leave the global generator as it was."""
    with _SEEDED, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
