"""The sizes of the network."""

from dataclasses import dataclass, field

from lightning_models.core.settings import check_range
from lightning_models.errors import InputError
from lightning_models.waveglow.features import WaveGlowFeatures
from lightning_models.waveglow.network.shaping import REACH


def _nearest_group(hop: int, wanted: int) -> int:
    """A frame must be a whole number of groups."""
    sizes = [size for size in range(max(wanted // 2, 2), 2 * wanted + 1) if hop % size == 0]
    if not sizes:
        raise InputError(f"features.hop_length ({hop}) is a multiple of nothing near group ({wanted}). Change one.")
    # A smaller one is taken only if it is much nearer, since early outputs may leave it too few channels.
    return min(sizes, key=lambda size: size - wanted if size >= wanted else 3 * (wanted - size))


@dataclass(frozen=True)
class Architecture:
    """The defaults are the original's. `WaveGlow` describes each field."""

    features: WaveGlowFeatures = field(default_factory=WaveGlowFeatures)
    flows: int = 12
    layers: int = 8
    channels: int = 256
    kernel_size: int = 3
    group: int = 8
    early_every: int = 4
    early_size: int = 2
    upsample_kernel: int | None = None
    encoder_channels: int | None = None
    shaping: bool = False

    def __post_init__(self) -> None:
        check_range(self, "flows", "channels", "kernel_size", "early_every", low=1)
        check_range(self, "layers", low=1, below=17)
        check_range(self, "group", "encoder_channels", low=2)
        check_range(self, "early_size", low=0)
        check_range(self, "upsample_kernel", low=self.features.hop_length)
        if self.kernel_size % 2 == 0:
            raise InputError(f"kernel_size must be odd, but it is {self.kernel_size}.")
        object.__setattr__(self, "group", _nearest_group(self.features.hop_length, self.group))
        if self.widths[-1] < 2:
            raise InputError(
                f"The early outputs leave the last flow {self.widths[-1]} of the {self.group} channels; it needs 2. "
                "Raise early_every, or lower early_size or flows."
            )
        if self.encoder_channels and self.upsample_kernel:
            raise InputError("encoder_channels replaces the upsampler, so leave upsample_kernel at null.")

    @property
    def widths(self) -> list[int]:
        """How many of a group's channels each flow works on. The others have left as early outputs."""
        return [self.group - flow // self.early_every * self.early_size for flow in range(self.flows)]

    @property
    def lookahead(self) -> int:
        """About how many frames after a sample's own must be known for it, and never more than that."""
        groups: int = self.flows * (2**self.layers - 1) * (self.kernel_size // 2)
        return groups // self.groups_per_frame + 2 * bool(self.encoder_channels) + 2 * REACH * self.shaping

    @property
    def groups_per_frame(self) -> int:
        return self.features.hop_length // self.group
