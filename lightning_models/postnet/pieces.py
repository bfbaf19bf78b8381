"""Vocoding a long mel in overlapping pieces.

Griffin-Lim holds the end of the audio so far fixed while it finds the next piece's phase, so there is no seam.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from lightning_models.vocoding.griffin_lim import GriffinLim

_WHOLE_SECONDS = 31  # A clip up to this long is one piece.
_FIRST_FRAMES, _MOST_FRAMES = 32, 256  # Pieces double from the one to the other, so that a stream answers soon.
_SETTLING_FRAMES = 12  # The phase near a piece's end is poor, so so many more frames are found and dropped.


@dataclass(frozen=True)
class Pieces:
    amplitudes: Callable[[Tensor], Tensor]
    """The network: [bins, frames] of [bands, frames]."""
    context: int
    """The frames that it is given on either side of those that are wanted."""
    griffin_lim: GriffinLim
    matches_mel: bool

    def _emphasised(self, mel: Tensor, frames: slice, start: Tensor | None) -> Tensor:
        wanted = self.amplitudes(mel)[:, frames]
        return self.griffin_lim(wanted, mel[:, frames].float().cpu() if self.matches_mel else None, start)

    def whole(self, mel: Tensor) -> Iterable[Tensor]:
        features = self.griffin_lim.features
        if mel.shape[1] * features.hop_length > _WHOLE_SECONDS * features.sample_rate:
            return self.stream(mel.split(_MOST_FRAMES, dim=1))
        return [features.deemphasise(self._emphasised(mel, slice(None), None))]

    def stream(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        """[samples] for consecutive [bands, frames]. The result does not depend on where those were cut."""
        features = self.griffin_lim.features
        hop, overlap = features.hop_length, math.ceil(features.n_fft / features.hop_length)
        held, size = torch.zeros(features.n_mels, 0), _FIRST_FRAMES
        done, tail, previous = 0, torch.zeros(0), 0.0  # `done` of the held frames are only context.
        for chunk in chain(chunks, [None]):
            held = held if chunk is None else torch.cat([held, chunk.cpu()], dim=1)
            while held.shape[1] > (done + 1 if chunk is None else done + size + _SETTLING_FRAMES + self.context):
                stop = done + size + _SETTLING_FRAMES
                audio = self._emphasised(held[:, : stop + self.context], slice(done - len(tail) // hop, stop), tail)
                audio = audio[: len(tail) + size * hop]
                piece = features.deemphasise(audio[len(tail) :], previous)
                yield piece
                tail, previous, done = audio[-overlap * hop :], float(piece[-1]), done + size
                kept = min(done, overlap + self.context)
                held, done, size = held[:, done - kept :], kept, min(2 * size, _MOST_FRAMES)
