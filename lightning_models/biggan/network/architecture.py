"""The settings that shape both networks, and the stages that follow from them."""

import itertools
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lightning_models.core.settings import check_choices, check_range
from lightning_models.errors import InputError

Activation = Literal["relu", "leaky_relu", "silu"]
Conditioning = Literal["per_layer", "shared", "hierarchical"]
Initialisation = Literal["orthogonal", "normal", "xavier"]

# Widths in units of the base channels: the first stage's input, and then each stage's output.
GENERATOR_WIDTHS = {
    32: (4, 4, 4, 4),
    64: (16, 16, 8, 4, 2),
    128: (16, 16, 8, 4, 2, 1),
    256: (16, 16, 8, 8, 4, 2, 1),
    512: (16, 16, 8, 8, 4, 2, 1, 1),
}
# The first block's output or, if deep, the input convolution's; and then each stage's. The original has none at 512 px.
DISCRIMINATOR_WIDTHS = {
    32: (4, 4, 4, 4),
    64: (1, 2, 4, 8, 16),
    128: (1, 2, 4, 8, 16, 16),
    256: (1, 2, 4, 8, 8, 16, 16),
    512: (1, 1, 2, 4, 8, 8, 16, 16),
}
_TAPERED_GENERATOR, _TAPERED_DISCRIMINATOR = (16, 8, 4, 2), (2, 4, 8, 8)  # At 32 px.
START_SIZE = 4
_DEFAULT_ATTENTION = 64


class Stage(NamedTuple):
    inputs: int
    outputs: int
    resizes: bool
    size: int
    """The side of its output, by which attention is placed."""


@dataclass(frozen=True)
class Architecture:
    """See `BigGAN` for what each field means. The defaults are the original's ImageNet networks."""

    resolution: int = 128
    deep: bool = False
    g_channels: int = 64
    d_channels: int = 64
    g_depth: int = 2
    d_depth: int = 2
    z_size: int = 120
    embedding_size: int = 128
    conditioning: Conditioning = "hierarchical"
    g_attention: tuple[int, ...] | None = None
    d_attention: tuple[int, ...] | None = None
    g_activation: Activation = "relu"
    d_activation: Activation = "relu"
    d_wide: bool = True
    g_spectral_norm: bool = True
    norm_eps: float = 1e-5
    spectral_eps: float = 1e-6
    g_output_norm: bool = True
    tapered: bool = False
    d_classifier: bool = False

    def __post_init__(self) -> None:
        check_choices(self)
        if self.resolution not in GENERATOR_WIDTHS:
            raise InputError(f"resolution cannot be {self.resolution}. Choose from: 32, 64, 128, 256, 512.")
        if self.tapered and self.resolution != 32:
            raise InputError("Above 32 px the networks taper anyway. Set tapered to false.")
        check_range(self, "g_channels", "d_channels", low=1)
        check_range(self, "g_depth", "d_depth", "z_size", "embedding_size", low=1)
        check_range(self, "norm_eps", "spectral_eps", low=1e-20)
        if self.deep and (self.conditioning != "hierarchical" or not self.d_wide):
            raise InputError("The deep networks need conditioning hierarchical and d_wide true. Leave those out.")
        if not self.deep and (self.g_depth, self.d_depth) != (2, 2):
            raise InputError("g_depth and d_depth shape the deep networks only. Set deep true, or leave them out.")
        if self.latent_size == 0:
            raise InputError(f"z_size must be at least {self.z_chunks}, so that each block gets a part of z.")
        if self.deep:
            stages = self.generator_stages[-1].inputs, self.discriminator_stages[0].outputs
            if min(stages) < 4:
                raise InputError("A deep block needs 4 channels. Raise g_channels and d_channels to 4 or more.")
        self._check_attention("g", self.g_attention, self.generator_stages)
        self._check_attention("d", self.d_attention, self.discriminator_stages)

    def _check_attention(self, network: str, sizes: tuple[int, ...] | None, stages: list[Stage]) -> None:
        known = sorted({stage.size for stage in stages})
        if strays := [size for size in sizes or () if size not in known]:
            raise InputError(f"{network}_attention cannot be at {strays[0]} px here. Choose from {known}, or give [].")
        if any(has_attention(stage, sizes) and stage.outputs < 8 for stage in stages):
            raise InputError(f"Attention needs 8 channels. Raise {network}_channels, or set {network}_attention to [].")

    @property
    def z_chunks(self) -> int:
        """The parts of z: one for the first layer and, if it is split, one for each block."""
        return len(GENERATOR_WIDTHS[self.resolution]) if self.conditioning == "hierarchical" and not self.deep else 1

    @property
    def latent_size(self) -> int:
        """The length of z: `z_size`, rounded down to whole parts."""
        return self.z_size - self.z_size % self.z_chunks

    @property
    def generator_stages(self) -> list[Stage]:
        units = _TAPERED_GENERATOR if self.tapered else GENERATOR_WIDTHS[self.resolution]
        widths = [self.g_channels * width for width in units]
        return [Stage(widths[i - 1], widths[i], True, START_SIZE << i) for i in range(1, len(widths))]

    @property
    def discriminator_stages(self) -> list[Stage]:
        units = _TAPERED_DISCRIMINATOR if self.tapered else DISCRIMINATOR_WIDTHS[self.resolution]
        widths = [self.d_channels * width for width in units]
        widths = widths if self.deep else [3, *widths]
        pairs = list(enumerate(itertools.pairwise(widths), 1))
        if self.resolution == 32 and not self.tapered:
            # The original stops halving at 8 px here, and gives every stage the size 16.
            return [Stage(*pair, i <= 2, 16) for i, pair in pairs]
        sizes = [max(self.resolution >> i, START_SIZE) for i in range(len(widths))]
        return [Stage(*pair, sizes[i] < sizes[i - 1], sizes[i]) for i, pair in pairs]


def has_attention(stage: Stage, sizes: tuple[int, ...] | None) -> bool:
    return stage.size in ((_DEFAULT_ATTENTION,) if sizes is None else sizes)
