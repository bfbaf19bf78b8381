"""Embedding, verifying, grouping and calibrating with a trained RawNet2. None of it needs a Trainer."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_models import kernels
from lightning_models.audio.files import AUDIO_SUFFIXES
from lightning_models.core.calibration import Calibration
from lightning_models.core.evaluation import Samples
from lightning_models.core.modes import inference
from lightning_models.core.reporting import first_few, progress_bar, say, warn
from lightning_models.core.settings import local_path
from lightning_models.datamodules.readers.speakers.layout import (
    SpeakerSet,
    TrialFiles,
    sample_speakers,
    speaker_set,
    speaker_table,
)
from lightning_models.datamodules.readers.speakers.trials import Trials
from lightning_models.errors import InputError
from lightning_models.files.cache import default_cache_dir
from lightning_models.files.listing import find_files
from lightning_models.files.remote import AnyPath
from lightning_models.rawnet2.batch import Crops, Utterances
from lightning_models.rawnet2.evaluation import score_trials, trial_metrics
from lightning_models.rawnet2.network.embedder import RawNet2Network
from lightning_models.rawnet2.recording import Recording
from lightning_models.rawnet2.scoring import clustering, thresholds
from lightning_models.rawnet2.scoring.conditions import CONDITIONS, error_table, scores_by_condition, under_conditions
from lightning_models.rawnet2.scoring.scorer import Measured, Scorer, Scoring, describe_speakers
from lightning_models.rawnet2.windows import cut_windows

_WINDOWS_AT_ONCE = 32
_OF_TRIALS = ("threshold", "logistic", "scoring")


class NoSpeechError(InputError):
    """A recording has too little speech to be anybody's."""


@dataclass(frozen=True)
class Verification:
    score: float
    same_speaker: bool
    threshold: float
    probability: float | None = None
    """That the speakers are the same, if that was as likely as not beforehand. None until the model is calibrated."""

    def __bool__(self) -> bool:
        return self.same_speaker


def _exact(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def check_rate(false_accept_rate: float | None) -> None:
    if false_accept_rate is not None and not 0 < false_accept_rate < 1:
        raise InputError(f"false_accept_rate is a share, such as 0.01 for 1%, and cannot be {false_accept_rate}.")


def warn_of_oddities(recordings: Iterable[Recording]) -> None:
    found = defaultdict(list)
    for recording in recordings:
        for oddity in recording.oddities():
            found[oddity].append(recording)
    for oddity, named in found.items():
        warn(
            f"{first_few(named, 3)}: {oddity}. A model that was not trained for that takes any two such recordings for "
            "one speaker. The recipe rawnet2/small trains one that trims silence and knows telephones."
        )


@dataclass(frozen=True)
class Verifier:
    """A network, what was measured of it, and how it is used. `RawNet2` describes the settings and the methods."""

    network: RawNet2Network
    calibration: Calibration
    scoring: Scoring
    windowing: tuple[int, int, int]
    trim_silence: bool
    min_speech: float
    has_training_speakers: bool
    """If so, a validation measures them. An imported network has none."""
    may_use_threads: bool

    @property
    def sample_rate(self) -> int:
        return self.windowing[0]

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

    def _described(self, scoring: Scoring) -> Tensor:
        """All that a threshold depends on, besides the weights."""
        return _exact([scoring.whitening or 0, scoring.as_norm or 0, self.trim_silence])

    def _calibrated(self, name: str) -> Any:
        """As plain numbers, if it was measured under the present way of scoring."""
        measured = self.calibration.measured
        is_valid = {name, "scoring"} <= measured.keys() and torch.equal(
            measured["scoring"], self._described(self.scoring)
        )
        return measured[name].tolist() if is_valid else None

    @property
    def threshold(self) -> float | None:
        threshold: float | None = self._calibrated("threshold")
        return threshold

    def set_threshold(self, value: float) -> None:
        if math.isnan(value := float(value)):
            raise InputError("The threshold cannot be NaN. Give a score.")
        kept = {"logistic": _exact(line)} if (line := self._calibrated("logistic")) else {}
        found = {"threshold": _exact(value), "scoring": self._described(self.scoring)}
        self.calibration.measured = self._of_speakers() | kept | found

    def _of_speakers(self) -> Measured:
        return {name: value for name, value in self.calibration.measured.items() if name not in _OF_TRIALS}

    def require_threshold(self, given: float | None) -> float:
        if (threshold := self.threshold if given is None else given) is None:
            raise InputError(
                "This model has no threshold: it was imported, was never validated, or scores in another way than it "
                "did then. Call `calibrate` with a trial list, or give `threshold`."
            )
        return threshold

    def _raw_embeddings(
        self, recordings: Sequence[Recording], conditions: bool = False, are_references: bool = False
    ) -> np.ndarray:
        """With `conditions`, a row for each condition of each recording."""

        def windows() -> Iterator[Iterator[np.ndarray]]:
            with progress_bar("Embedding", len(recordings), "recordings") as bar:
                for one in recordings:
                    trim = self.trim_silence
                    for blocks in under_conditions(one, trim, are_references) if conditions else [one.blocks(trim)]:
                        yield cut_windows(blocks, *self.windowing[1:])
                    bar.update()

        return self._mean_embeddings(windows(), len(recordings) * (len(CONDITIONS) if conditions else 1))

    def embed_batch(self, batch: Utterances | Crops) -> np.ndarray:
        """The network's embeddings, of whole recordings."""
        if isinstance(batch, Utterances):
            return self._mean_embeddings((one() if callable(one) else one for one in batch.windows), len(batch.numbers))
        blocks = (
            Recording(one, None, self.sample_rate).blocks(trim=True)
            if self.trim_silence
            else [one.float().cpu().numpy()]
            for one in batch.waveform
        )
        return self._mean_embeddings((cut_windows(own, *self.windowing[1:]) for own in blocks), len(batch.labels))

    def _open(self, audio: Iterable[Any], sample_rate: int | None = None) -> list[Recording]:
        return [Recording(one, sample_rate, self.sample_rate) for one in audio]

    def _finished(self, recordings: list[Recording], require_speech: bool) -> np.ndarray:
        for recording in recordings if require_speech else ():
            if not recording.has_speech(self.min_speech, self.trim_silence):
                raise NoSpeechError(
                    f"{recording} has no speech, or under {self.min_speech:g} s of it, so it is nobody's. Record it "
                    "again or, for a model of other sounds, set min_speech to 0."
                )
        if not self.trim_silence:
            warn_of_oddities(recordings)
        return self.scorer().finish(self._raw_embeddings(recordings))

    def embed(self, audio: Any, sample_rate: int | None, require_speech: bool) -> Tensor:
        is_list = isinstance(audio, list | tuple) and not (audio and isinstance(audio[0], int | float))
        embeddings = self._finished(self._open(audio if is_list else [audio], sample_rate), require_speech)
        return torch.from_numpy(embeddings if is_list else embeddings[0]).to(self.device)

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
            if self.trim_silence and (found := self._open([samples])[0].find_speech()):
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
        threshold, line = self.require_threshold(threshold), self._calibrated("logistic")
        finished = self._finished(self._open([a, b], sample_rate), require_speech=True)
        score = float(self.scorer().scores(finished, np.array([[0, 1]]))[0])
        return Verification(score, score >= threshold, threshold, line and thresholds.probability(score, line))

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
        threshold = 0.0 if num_speakers else self.require_threshold(threshold)
        recordings = self._open(named.values(), sample_rate)
        has_speech = np.array([one.has_speech(self.min_speech, self.trim_silence) for one in recordings])
        labels = clustering.cluster(
            self._finished(recordings, False), has_speech, self.scorer(), num_speakers, threshold
        )
        return dict(zip(named, labels, strict=True))

    def score_trials(
        self,
        metrics: Any,
        trials: Trials,
        embeddings: np.ndarray,
        learnt: Measured | None,
        rate: float | None,
        previews: int,
    ) -> Samples:
        """Score [recordings, conditions, size]. Given what was `learnt`, calibrate too, for a false-accept `rate`."""
        # The Trainer's limits may have ended a validation before it came to the training speakers.
        scorer = self.scorer() if learnt is None else Scorer(self.scoring if learnt else Scoring(), learnt)
        samples, scored = score_trials(metrics, trials, embeddings[:, 0], scorer, previews)
        if learnt is not None:
            self.calibration.measured = learnt
        if scored is None or scored.is_target is None:
            return samples
        scores, is_target = scores_by_condition(scored, embeddings, scorer), scored.is_target
        if learnt is not None:
            threshold = thresholds.choose_threshold([*scores.values()], is_target, rate)
            line = thresholds.fit_logistic(np.concatenate([*scores.values()]), np.tile(is_target, len(scores)))
            found = {
                "threshold": _exact(threshold),
                "logistic": _exact(line),
                "scoring": self._described(scorer.scoring),
            }
            self.calibration.measured = learnt | found
        samples.notes |= error_table(scores, is_target, self.threshold) if len(scores) > 1 else {}
        return samples

    def calibrate(
        self, found: TrialFiles, cohort_dir: AnyPath | None, rate: float | None, conditions: bool, dcf_prior: float
    ) -> dict[str, float]:
        learnt, count = self._of_speakers(), len(CONDITIONS) if conditions else 1
        if cohort_dir is not None:
            table = speaker_table([folder := local_path(cohort_dir)])
            cohort = SpeakerSet.listed(table, default_cache_dir(), self.sample_rate) if table else speaker_set(folder)
            chosen = sample_speakers(cohort.labels)
            embeddings = self._raw_embeddings(
                self._open(cohort.root / cohort.files[n] for n in chosen), conditions, True
            )
            learnt = describe_speakers(embeddings, cohort.labels[chosen].repeat(count))
        Scorer(self.scoring, learnt)  # If it lacks something, it says so before the work.
        embeddings = self._raw_embeddings(self._open(found.root / name for name in found.files), conditions)
        metrics = trial_metrics(dcf_prior)
        self.score_trials(metrics, found.trials, embeddings.reshape(len(found.files), count, -1), learnt, rate, 0)
        return {name: float(metric.compute()) for name, metric in metrics.items()}
