"""From mel to audio: the network and Griffin-Lim, on a long mel in overlapping pieces.

Griffin-Lim holds the end of the audio so far fixed while it finds the next piece's phase, so there is no seam.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, tee
from operator import itemgetter

import torch
from torch import Tensor, nn

from lightning_models.core.modes import inference
from lightning_models.postnet.architecture import Architecture
from lightning_models.vocoding.griffin_lim import GriffinLim

_WHOLE_SECONDS = 31  # A clip up to this long is one piece.
_FIRST_FRAMES, _MOST_FRAMES = 32, 256  # Pieces double from the one to the other, so that a stream answers soon.
_SETTLING_FRAMES = 12  # The phase near a piece's end is poor, so so many more frames are found and dropped.


@dataclass(frozen=True)
class Synthesizer:
    network: nn.Module
    architecture: Architecture
    griffin_lim: GriffinLim
    matches_mel: bool

    def amplitudes(self, mel: Tensor, gradients: bool = False) -> Tensor:
        """[bins, frames] of [bands, frames], on the CPU."""
        frames = mel.T.clone(memory_format=torch.contiguous_format)  # Rounding depends on the layout.
        with inference(self.network, gradients):
            magnitude = self.network(frames[None].to(next(self.network.parameters()).device))[0]
        return self.architecture.features.unscale(magnitude.float().cpu().T, self.griffin_lim.power)

    def differentiable(self, mel: Tensor) -> Tensor:
        """What `whole` gives. The gradient is that of the amplitudes, with the phase held where it was found."""
        audio, features = torch.cat([torch.zeros(0), *self.whole(mel.detach())]), self.architecture.features
        amplitudes = self.amplitudes(mel, torch.is_grad_enabled())
        if not len(audio):
            return audio + amplitudes.sum()
        change = features.stft(features.emphasise(audio)) * (amplitudes / amplitudes.detach() - 1)  # All zero.
        return audio + features.deemphasise(features.istft(change, len(audio)))

    def _emphasised(self, mel: Tensor, frames: slice, start: Tensor | None) -> Tensor:
        wanted = self.amplitudes(mel)[:, frames]
        return self.griffin_lim(wanted, mel[:, frames].float().cpu() if self.matches_mel else None, start)

    def whole(self, mel: Tensor) -> Iterable[Tensor]:
        features = self.griffin_lim.features
        if mel.shape[1] * features.hop_length > _WHOLE_SECONDS * features.sample_rate:
            return self._stream_row(mel.split(_MOST_FRAMES, dim=1))
        return [features.deemphasise(self._emphasised(mel, slice(None), None))]

    def stream(self, chunks: Iterator[Tensor]) -> Iterator[Tensor]:
        """The chunks all have a batch axis, or none has."""
        if (first := next(chunks, None)) is None:
            return
        chunks = chain([first], chunks)
        if first.dim() == 2:
            yield from self._stream_row(chunks)
        else:
            rows = [self._stream_row(map(itemgetter(row), copy)) for row, copy in enumerate(tee(chunks, len(first)))]
            yield from map(torch.stack, zip(*rows, strict=True))

    def _stream_row(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        """[samples] for consecutive [bands, frames]. The result does not depend on where those were cut."""
        features = self.griffin_lim.features
        hop, overlap = features.hop_length, math.ceil(features.n_fft / features.hop_length)
        context = self.architecture.context  # The frames that the network is given on either side of the wanted ones.
        held, size = torch.zeros(features.n_mels, 0), _FIRST_FRAMES
        done, tail, previous = 0, torch.zeros(0), 0.0  # `done` of the held frames are only context.
        for chunk in chain(chunks, [None]):
            held = held if chunk is None else torch.cat([held, chunk.cpu()], dim=1)
            while held.shape[1] > (done + 1 if chunk is None else done + size + _SETTLING_FRAMES + context):
                stop = done + size + _SETTLING_FRAMES
                audio = self._emphasised(held[:, : stop + context], slice(done - len(tail) // hop, stop), tail)
                audio = audio[: len(tail) + size * hop]
                piece = features.deemphasise(audio[len(tail) :], previous)
                yield piece
                tail, previous, done = audio[-overlap * hop :], float(piece[-1]), done + size
                kept = min(done, overlap + context)
                held, done, size = held[:, done - kept :], kept, min(2 * size, _MOST_FRAMES)
