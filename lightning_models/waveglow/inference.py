"""Inference from mel to finished audio: the noise, the flows and the denoiser, a block at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from lightning_models import kernels
from lightning_models.audio.spectra import amplitude
from lightning_models.core.modes import inference
from lightning_models.core.reporting import progress_bar
from lightning_models.core.settings import check_range
from lightning_models.errors import InputError
from lightning_models.waveglow.denoiser import Denoiser
from lightning_models.waveglow.network.flows import WaveGlowNetwork
from lightning_models.waveglow.synthesis import (
    FoldedNetwork,
    Noise,
    PlainSynthesis,
    Synthesis,
    given_noise,
    seeded_noise,
    whole_audio,
)

_GROWTH, _PROBE_FRAMES = 4, 88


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
        self.network, self.architecture, self.device = network, network.architecture, next(network.parameters()).device
        widest = max(2 * self.architecture.channels, network.conditioner.channels)
        self.block = max(kernels.scratch_elements(self.device) // widest // self.architecture.groups_per_frame, 1)

    @cached_property
    def _synthesis(self) -> Callable[[Noise], Synthesis | PlainSynthesis]:
        if self.network.is_foldable():
            return partial(Synthesis, FoldedNetwork(self.network))
        return partial(PlainSynthesis, self.network)

    @cached_property
    def _bias(self) -> Tensor:
        """[bins, 1]: the first frame of what the network makes of an all-zero mel without noise, as in the original."""
        features, silent = self.architecture.features, self._synthesis(seeded_noise(0, 0.0, self.architecture.group))
        audio = silent.push(torch.zeros(1, features.n_mels, _PROBE_FRAMES), is_last=True)
        return amplitude(features.stft(audio[0].cpu()))[:, :1]

    def _denoiser(self, sampling: Sampling) -> Callable[[Tensor, bool], Tensor]:
        if not sampling.denoise:
            return lambda audio, is_last: audio
        return Denoiser(self.architecture.features, sampling.denoise * self._bias).push

    def _start(self, sampling: Sampling, z: Tensor | None = None) -> Callable[[Tensor, bool], Tensor]:
        seeded = seeded_noise(sampling.seed, sampling.sigma, self.architecture.group)
        synthesis = self._synthesis(seeded if z is None else given_noise(sampling.sigma * z[None]))
        denoise = self._denoiser(sampling)
        return lambda mel, is_last: denoise(synthesis.push(mel, is_last), is_last)

    def differentiable(self, mel: Tensor, sampling: Sampling) -> Tensor:
        """[batch, samples] for [batch, bands, frames]."""
        noise = seeded_noise(sampling.seed, sampling.sigma, self.architecture.group)
        with inference(self.network, torch.is_grad_enabled()):
            return self._denoiser(sampling)(whole_audio(self.network, mel.to(self.device), noise), True)

    def as_z(self, noise: Sequence[Any], clips: int, frames: int) -> Tensor:
        """[batch, groups, group] of the original's draws; see `WaveGlow.vocode`."""
        widths, groups = self.architecture.widths, frames * self.architecture.groups_per_frame
        counts = [widths[-1], *[self.architecture.early_size] * (len(set(widths)) - 1)]
        draws = [torch.as_tensor(draw, dtype=torch.float32).cpu() for draw in noise]
        draws = [draw[None] if draw.dim() == 2 else draw for draw in draws]
        wanted, found = [[clips, count, groups] for count in counts], [list(draw.shape) for draw in draws]
        if found != wanted:
            raise InputError(f"noise must be tensors of the shapes {wanted}, but they are {found}.")
        return torch.cat(draws[::-1], dim=1).mT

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
