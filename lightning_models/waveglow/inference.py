"""Inference from mel to finished audio: the noise, the flows and the denoiser, a block at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_models import kernels
from lightning_models.core.reporting import progress_bar
from lightning_models.core.settings import check_range
from lightning_models.waveglow.denoiser import Denoiser, bias_spectrum
from lightning_models.waveglow.network.flows import WaveGlowNetwork
from lightning_models.waveglow.synthesis import FoldedNetwork, Synthesis, given_noise, seeded_noise

_GROWTH = 4


@dataclass(frozen=True)
class Sampling:
    sigma: float = 1.0
    denoise: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        check_range(self, "sigma", "denoise", "seed", low=0)


class Synthesizer:
    """A network as it stands now, ready to vocode any number of mels."""

    def __init__(self, network: WaveGlowNetwork) -> None:
        self.network, self.architecture = FoldedNetwork(network), network.architecture
        widest = max(2 * self.architecture.channels, network.conditioner.channels)
        self.block = max(
            kernels.scratch_elements(self.network.device) // widest // self.architecture.groups_per_frame, 1
        )

    @cached_property
    def _bias(self) -> Tensor:
        return bias_spectrum(self.network)

    def _start(self, sampling: Sampling, z: Tensor | None = None) -> Callable[[Tensor, bool], Tensor]:
        seeded = seeded_noise(sampling.seed, sampling.sigma, self.architecture.group)
        synthesis = Synthesis(self.network, seeded if z is None else given_noise(sampling.sigma * z[None]))
        if not sampling.denoise:
            return synthesis.push
        denoiser = Denoiser(self.architecture.features, sampling.denoise * self._bias)
        return lambda mel, is_last: denoiser.push(synthesis.push(mel, is_last), is_last)

    def whole(self, mel: Tensor, sampling: Sampling, z: Tensor | None = None) -> Iterator[Tensor]:
        """The pieces of [samples] for one [bands, frames]. `z` is unit noise [groups, group] in place of the seed's."""
        push, blocks = self._start(sampling, z), mel[None].split(self.block, dim=2)
        with progress_bar("Vocoding", mel.shape[1], "frames", disable=len(blocks) < 8) as bar:
            for number, block in enumerate(blocks, 1):
                yield push(block, number == len(blocks))[0]
                bar.update(block.shape[2])

    def stream(self, chunks: Iterable[Tensor], sampling: Sampling, gather: int) -> Iterator[Tensor]:
        """The chunks all have a batch axis, or none has.

        A pass over a few frames costs nearly as much as one over many. So once there is sound to play, chunks wait
        until they are four times as long as all that sound, or have `gather` frames.
        """
        push, waiting, given, wanted = self._start(sampling), list[Tensor](), 0, self.architecture.lookahead + 1

        def pieces(mel: Tensor, is_last: bool) -> Iterator[Tensor]:
            blocks = (mel if mel.dim() == 3 else mel[None]).split(self.block, dim=2)
            for number, block in enumerate(blocks, 1):
                if (audio := push(block, is_last and number == len(blocks))).shape[1]:
                    yield audio if mel.dim() == 3 else audio[0]

        for chunk in chunks:
            waiting.append(chunk)
            if (wanted := wanted - chunk.shape[-1]) <= 0:
                for piece in pieces(torch.cat(waiting, dim=-1), is_last=False):
                    given += piece.shape[-1] // self.architecture.features.hop_length
                    yield piece
                waiting, wanted = [chunk[..., :0]], min(_GROWTH * given, gather)
        if waiting:
            yield from pieces(torch.cat(waiting, dim=-1), is_last=True)
