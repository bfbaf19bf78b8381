"""Inference from mel to finished audio: the noise, the flows and the denoiser, a block at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from lightning_models import kernels
from lightning_models.reporting import progress_bar
from lightning_models.settings import check_range
from lightning_models.waveglow.denoiser import Denoiser, bias_spectrum
from lightning_models.waveglow.network import WaveGlowNetwork
from lightning_models.waveglow.synthesis import FoldedNetwork, Synthesis, given_noise, seeded_noise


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

    def stream(self, chunks: Iterable[Tensor], sampling: Sampling) -> Iterator[Tensor]:
        """The chunks all have a batch axis, or none has."""
        push, chunk = self._start(sampling), None

        def pieces(block: Tensor, is_last: bool) -> Iterator[Tensor]:
            audio = push(block, is_last) if block.dim() == 3 else push(block[None], is_last)[0]
            if audio.shape[-1]:
                yield audio

        for chunk in chunks:
            for block in chunk.split(self.block, dim=-1):
                yield from pieces(block, is_last=False)
        if chunk is not None:
            yield from pieces(chunk[..., :0], is_last=True)
