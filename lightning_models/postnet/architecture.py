"""The sizes and variants of the network."""

from dataclasses import dataclass, field
from typing import Literal

from lightning_models.core.settings import check_choices, check_range
from lightning_models.postnet.features import PostNetFeatures

Cell = Literal["torch", "parakeet"]
_GRU_MEMORY = 16


@dataclass(frozen=True)
class Architecture:
    """The defaults are the originals'. `PostNet` describes each field."""

    features: PostNetFeatures = field(default_factory=PostNetFeatures)
    channels: int = 256
    bank_size: int = 16
    highway_layers: int = 4
    gru_layers: int = 2
    gru_cell: Cell = "torch"
    skip_channels: int | None = None
    skip_layers: int = 2

    def __post_init__(self) -> None:
        check_choices(self)
        check_range(self, "channels", low=2)
        check_range(self, "bank_size", "gru_layers", "skip_channels", low=1)
        check_range(self, "highway_layers", "skip_layers", low=0)

    @property
    def context(self) -> int:
        """The frames on either side that matter to one: all that the convolutions see, and some for the GRU."""
        return sum(taps // 2 for taps in range(self.bank_size + 1)) + 3 + _GRU_MEMORY
