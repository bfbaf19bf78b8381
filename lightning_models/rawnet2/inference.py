"""Embedding, verifying and grouping with a trained RawNet2. None of it needs a Trainer."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_models import kernels
from lightning_models.audio.files import AUDIO_SUFFIXES
from lightning_models.audio.quality import KINDS, Kind
from lightning_models.core.calibration import Calibration
from lightning_models.core.modes import inference
from lightning_models.core.reporting import first_few, progress_bar, say, warn
from lightning_models.core.settings import local_path
from lightning_models.errors import InputError
from lightning_models.files.listing import find_files
from lightning_models.rawnet2.batch import Crops, Utterances
from lightning_models.rawnet2.network.embedder import RawNet2Network
from lightning_models.rawnet2.recording import Recording
from lightning_models.rawnet2.scoring import clustering
from lightning_models.rawnet2.scoring.conditions import Version, versions
from lightning_models.rawnet2.scoring.deciding import Thresholds
from lightning_models.rawnet2.scoring.scorer import Scorer, Scoring
from lightning_models.rawnet2.windows import cut_windows

_WINDOWS_AT_ONCE = 32


class NoSpeechError(InputError):
    """A recording has too little speech to be anybody's."""


@dataclass(frozen=True)
class Verification:
    """Whether two recordings have one speaker. As a condition, it is `same_speaker`."""

    score: float
    same_speaker: bool
    threshold: float
    """That for the two recordings' kind of audio."""
    probability: float | None = None
    """That the speakers are the same, if that was as likely as not beforehand. None until the model is calibrated."""

    def __bool__(self) -> bool:
        return self.same_speaker


class Embedded(NamedTuple):
    """The network's embeddings of one recording: as `embed` sees it, and as decisions see it under each condition."""

    embedding: np.ndarray
    versions: np.ndarray
    kinds: np.ndarray


def check_rate(false_accept_rate: float | None) -> None:
    if false_accept_rate is not None and not 0 < false_accept_rate < 1:
        raise InputError(f"false_accept_rate is a share, such as 0.01 for 1%, and cannot be {false_accept_rate}.")


def is_list(audio: Any) -> bool:
    """Whether it is several recordings, and not one's samples."""
    return isinstance(audio, list | tuple) and not (audio and isinstance(audio[0], int | float))


def warn_of_oddities(recordings: Iterable[Recording]) -> None:
    found = defaultdict(list)
    for recording in recordings:
        for oddity in recording.oddities():
            found[oddity].append(recording)
    for oddity, named in found.items():
        warn(
            f"{first_few(named, 3)}: {oddity}. A model that was not trained for that embeds any two such recordings "
            "alike. Its decisions, such as `verify`'s, allow for that."
        )


@dataclass(frozen=True)
class Verifier:
    """A network, what was measured of it, and how it is used. `RawNet2` describes the settings and the methods."""

    network: RawNet2Network
    calibration: Calibration
    scoring: Scoring
    windowing: tuple[int, int, int]
    trim_silence: bool
    decides_on_speech: bool
    min_speech: float
    has_training_speakers: bool
    """If so, a validation measures them. An imported network has none."""
    may_use_threads: bool

    @property
    def sample_rate(self) -> int:
        return self.windowing[0]

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds(self.calibration, self.scoring, self.trim_silence)

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def _mean_embeddings(self, recordings: Iterable[Iterable[np.ndarray]], count: int) -> np.ndarray:
        """[count, size]: the mean over each recording's windows, of which only a batchful is held."""
        sums, windows = np.zeros((count, self.network.architecture.embedding_size)), np.zeros((count, 1))
        owned = ((owner, window) for owner, recording in enumerate(recordings) for window in recording)
        while batch := list(itertools.islice(owned, _WINDOWS_AT_ONCE)):
            owners = [owner for owner, _ in batch]
            waveform = torch.from_numpy(np.stack([window for _, window in batch])).to(self.device)
            with inference(self.network), kernels.side_by_side(self.may_use_threads):
                np.add.at(sums, owners, self.network(waveform).float().cpu().numpy())
            np.add.at(windows, owners, 1)
        return (sums / windows).astype(np.float32)

    def scorer(self) -> Scorer:
        """A run that stopped before it could measure its training speakers scores by the plain cosine."""
        is_early = self.has_training_speakers and "cohort" not in self.calibration.measured
        if is_early and self.scoring.needs_speakers:
            say("No validation has measured this model's training speakers, so whitening and as_norm are left out.")
        return Scorer(Scoring() if is_early else self.scoring, self.calibration.measured)

    def open(self, audio: Iterable[Any], sample_rate: int | None = None) -> list[Recording]:
        return [Recording(one, sample_rate, self.sample_rate) for one in audio]

    def _windows(self, recording: Recording, trim: bool) -> Iterator[np.ndarray]:
        return cut_windows(recording.blocks(trim), *self.windowing[1:])

    def _embedded(self, embedding: np.ndarray, made: Sequence[Version]) -> Embedded:
        found = self._mean_embeddings((one.windows for one in made), len(made))
        return Embedded(embedding, found, np.array([one.kind for one in made], int))

    def embed_versions(self, recording: Recording, count: int, is_reference: bool = False) -> Embedded:
        """With the first `count` conditions."""
        made = [*versions(recording, count, *self.windowing[1:], self.decides_on_speech, is_reference)]
        return self._embedded(self._mean_embeddings([self._windows(recording, self.trim_silence)], 1)[0], made)

    def embed_batch(self, batch: Utterances | Crops, count: int = 0) -> list[Embedded]:
        """Whole recordings. `Crops` are put under `count` conditions here, and `Utterances` have been."""
        if isinstance(batch, Crops):
            return [self.embed_versions(recording, count) for recording in self.open(batch.waveform)]
        plain = self._mean_embeddings((one() if callable(one) else one for one in batch.windows), len(batch.numbers))
        return [*map(self._embedded, plain, batch.versions)]

    def _finished(self, recordings: Sequence[Recording], trim: bool) -> np.ndarray:
        def windows() -> Iterator[Iterator[np.ndarray]]:
            with progress_bar("Embedding", len(recordings), "recordings") as bar:
                for one in recordings:
                    yield self._windows(one, trim)
                    bar.update()

        return self.scorer().finish(self._mean_embeddings(windows(), len(recordings)))

    def _require_speech(self, recordings: Iterable[Recording]) -> None:
        for recording in recordings:
            if not recording.has_speech(self.min_speech, self.trim_silence):
                raise NoSpeechError(
                    f"{recording} has no speech, or under {self.min_speech:g} s of it, so it is nobody's. Record it "
                    "again or, for a model of other sounds, set min_speech to 0."
                )

    def voiceprints(self, recordings: Sequence[Recording]) -> tuple[np.ndarray, list[Kind]]:
        """What a decision rests on: the embeddings of the speech, and its kinds of audio."""
        kinds = [one.kind(self.decides_on_speech) for one in recordings]
        self._require_speech(recordings)
        return self._finished(recordings, self.decides_on_speech), kinds

    def embed(self, audio: Any, sample_rate: int | None, require_speech: bool) -> Tensor:
        recordings = self.open(audio if is_list(audio) else [audio], sample_rate)
        self._require_speech(recordings if require_speech else ())
        if not self.trim_silence:
            warn_of_oddities(recordings)
        embeddings = self._finished(recordings, self.trim_silence)
        return torch.from_numpy(embeddings if is_list(audio) else embeddings[0]).to(self.device)

    def embed_differentiable(self, waveforms: Tensor, lengths: Sequence[int] | Tensor | None) -> Tensor:
        if not isinstance(waveforms, Tensor) or waveforms.dim() != 2 or not waveforms.is_floating_point():
            raise InputError(
                "embed_differentiable takes a tensor of floats, [batch, samples]. For others, use `embed`."
            )
        counts = [waveforms.shape[1]] * len(waveforms) if lengths is None else [*map(int, lengths)]
        if not counts or len(counts) != len(waveforms) or not all(0 < count <= waveforms.shape[1] for count in counts):
            raise InputError(f"Give one or more waveforms, each with a length from 1 to {waveforms.shape[1]:,}.")
        windows = []
        for waveform, count in zip(kernels.as_input_of(self.network, waveforms.to(self.device)), counts, strict=True):
            samples, places = waveform[:count], np.arange(count)
            if self.trim_silence and (found := self.open([samples])[0].find_speech()):
                places = places[found.mask(0, count, self.sample_rate)]
            chosen = torch.from_numpy(np.stack(list(cut_windows([places], *self.windowing[1:])))).to(
                self.device, torch.long
            )
            windows.append(samples[chosen] / samples.abs().max().clamp_min(1e-20))
        with inference(self.network, torch.is_grad_enabled()):
            parts = kernels.at_least_float32(self.network(torch.cat(windows))).split([len(own) for own in windows])
        embeddings, whitening = torch.stack([part.mean(0) for part in parts]), self.scorer().whitening()
        mean, matrix = (torch.from_numpy(x).to(embeddings) for x in whitening) if whitening else (None, None)
        return embeddings if mean is None or matrix is None else (embeddings - mean) @ matrix

    def verify(self, a: Any, b: Any, threshold: float | None, sample_rate: int | None) -> Verification:
        self.thresholds.require(threshold)
        finished, kinds = self.voiceprints(recordings := self.open([a, b], sample_rate))
        point = self.thresholds.point(kinds[0] | kinds[1], threshold, " and ".join(map(str, recordings)))
        score = float(self.scorer().scores(finished, np.array([[0, 1]]))[0])
        return Verification(score, score >= point.threshold, point.threshold, point.probability(score))

    def group(
        self, recordings: Sequence[Recording], finished: np.ndarray, speakers: int | None, threshold: float | None
    ) -> list[int]:
        """Number the recordings by speaker, from the embeddings of their speech."""
        kinds = np.array([one.kind(self.decides_on_speech and not speakers) for one in recordings], np.uint8)
        has_speech = np.array([one.has_speech(self.min_speech, self.trim_silence) for one in recordings])
        examples, thresholds = (
            {Kind(int(kinds[n])): recordings[n] for n in np.flatnonzero(has_speech).tolist()},
            np.zeros(KINDS),
        )
        for a, b in itertools.combinations_with_replacement([] if speakers else examples, 2):
            subject = " and ".join(map(str, {examples[a]: None, examples[b]: None}))
            thresholds[a | b] = self.thresholds.point(a | b, threshold, subject).threshold
        return clustering.cluster(finished, has_speech, self.scorer(), speakers, kinds, thresholds)

    def cluster(
        self, audio: Any, num_speakers: int | None, threshold: float | None, sample_rate: int | None
    ) -> dict[Any, int]:
        if num_speakers is not None and threshold is not None:
            raise InputError("num_speakers and threshold each decide how many groups there are. Give one of them.")
        named: dict[Any, Any] = dict(enumerate(audio)) if isinstance(audio, list | tuple) else {}
        if isinstance(audio, str | os.PathLike) and (folder := local_path(audio)).is_dir():
            named = {name: folder / name for name in find_files(folder, AUDIO_SUFFIXES)}
        if not named:
            raise InputError(f"There are no recordings to group in {audio!r:.200}. Give a folder of them, or a list.")
        clustering.check_size(len(named), num_speakers)
        if num_speakers is None:
            self.thresholds.require(threshold)
        recordings = self.open(named.values(), sample_rate)
        labels = self.group(recordings, self._finished(recordings, self.decides_on_speech), num_speakers, threshold)
        return dict(zip(named, labels, strict=True))
