"""The sizes and variants of the network."""

from dataclasses import dataclass
from typing import Literal

from lightning_models.core.settings import check_choices, check_range
from lightning_models.errors import InputError

Pooling = Literal["gru", "statistics"]
Loss = Literal["softmax", "aam"]
POOL = 3


@dataclass(frozen=True)
class Architecture:
    """The defaults are the original's. `RawNet2` describes each field."""

    sample_rate: int = 16_000
    window: int = 59_049
    sinc_filters: int = 128
    sinc_taps: int = 251
    channels: tuple[int, ...] = (128, 128, 256, 256, 256, 256)
    gru_size: int = 1024
    gru_layers: int = 1
    embedding_size: int = 1024
    pre_activation: bool = True
    energy_hop: int | None = None
    pooling: Pooling = "gru"
    loss: Loss = "softmax"
    max_frequency: float | None = None
    energy_floor: float = 1e-11
    across_bands: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "channels", tuple(self.channels))
        check_choices(self)
        check_range(self, "sinc_filters", "gru_size", "gru_layers", "embedding_size", "energy_hop", low=1)
        check_range(self, "sinc_taps", low=3)
        check_range(self, "sample_rate", low=1000)
        check_range(self, "max_frequency", low=500, below=self.sample_rate / 2)
        check_range(self, "energy_floor", low=1e-20, below=1)
        if self.energy_floor != Architecture.energy_floor and not self.energy_hop:
            raise InputError("energy_floor is for the front end that energy_hop turns on. Set that, or leave this out.")
        if self.across_bands and not self.energy_hop:
            raise InputError("across_bands needs the front end that energy_hop turns on. Set that, or leave this out.")
        if not self.channels or min(self.channels) < 1:
            raise InputError(f"channels must list each block's width, but it is {list(self.channels)}.")
        shortest = self.taps - 1 + (self.energy_hop or POOL) * self.block_pool ** len(self.channels)
        if self.window < shortest:
            raise InputError(
                f"A window of {self.window:,} samples is too short for {len(self.channels)} blocks, which need "
                f"{shortest:,}. Raise window, or list fewer channels."
            )

    @property
    def taps(self) -> int:
        """An even count is rounded up, as in the original."""
        return self.sinc_taps | 1

    @property
    def block_pool(self) -> int:
        """Frames of energy are few enough already."""
        return 1 if self.energy_hop else POOL
