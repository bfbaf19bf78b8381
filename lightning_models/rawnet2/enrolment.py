"""Known speakers, and finding out which of them a recording is."""

import functools
import hashlib
import json
import operator
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import safetensors.numpy

from lightning_models.audio.quality import Kind
from lightning_models.core.settings import local_path
from lightning_models.errors import InputError
from lightning_models.files.atomic import atomic_write
from lightning_models.rawnet2.inference import is_list
from lightning_models.rawnet2.scoring.cosine import unit_rows

if TYPE_CHECKING:
    from lightning_models.rawnet2.module import RawNet2

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Identification:
    """Which of the enrolled speakers is heard in a recording."""

    name: str | None
    """The closest speaker, or None if even that one's score is below the threshold."""
    score: float
    scores: dict[str, float]
    """Every enrolled speaker's, the best first."""


def _fingerprint(model: "RawNet2") -> str:
    """Of all that an embedding depends on."""
    tensors = [value for name, value in model.network.state_dict().items() if not name.startswith("classifier.")]
    tensors += [model.calibration.measured[name] for name in ("mean", "within") if model.scoring.whitening is not None]
    checksum = hashlib.sha256(repr(model.scoring.whitening).encode() + b" trimmed" * model.trim_silence)
    for tensor in tensors:
        checksum.update(tensor.cpu().float().numpy().tobytes())
    return checksum.hexdigest()


class Enrolments:
    """Speakers' embeddings by name. They mean something only to the model that made them."""

    def __init__(self, model: "RawNet2") -> None:
        self.model = model
        self._embeddings: dict[str, np.ndarray] = {}  # [recordings, size] for each name.
        self._kinds: dict[str, Kind] = {}

    @property
    def names(self) -> list[str]:
        return list(self._embeddings)

    def enrol(self, name: str, audio: Any, sample_rate: int | None = None) -> None:
        """Add a recording, or a list of them, to a new or a known speaker."""
        if not isinstance(name, str) or not name:
            raise InputError(f"A speaker's name must be some text, not {name!r}.")
        verifier = self.model.verifier
        new, kinds = verifier.voiceprints(verifier.open(audio if is_list(audio) else [audio], sample_rate))
        if not len(new):
            raise InputError(f"There is no recording to enrol {name} with.")
        self._embeddings[name] = np.concatenate([self._embeddings.get(name, new[:0]), new])
        self._kinds[name] = functools.reduce(operator.or_, kinds, self._kinds.get(name, Kind.CLEAN))

    def remove(self, name: str) -> None:
        if self._embeddings.pop(name, None) is None:
            raise InputError(f"Nobody is enrolled as {name!r}.")
        del self._kinds[name]

    def identify(self, audio: Any, sample_rate: int | None = None, threshold: float | None = None) -> Identification:
        """Compare a recording with each speaker's mean. A `threshold` of minus infinity always names somebody.

        The model's own threshold rises with the number of speakers, so that its false-accept rate holds for them all.
        """
        if not self._embeddings:
            raise InputError("Nobody is enrolled yet. Call `enrol` first.")
        verifier = self.model.verifier
        verifier.thresholds.require(threshold)
        heard, (kind,) = verifier.voiceprints(recordings := verifier.open([audio], sample_rate))
        # Each recording counts alike, and the mean keeps the usual length, which AS-norm's centring assumes.
        directions = np.stack([unit_rows(rows).mean(0) for rows in self._embeddings.values()])
        lengths = np.array([np.linalg.norm(rows, axis=1).mean() for rows in self._embeddings.values()])
        pairs = np.stack([np.arange(count := len(lengths)), np.full(count, count)], axis=1)
        scores = verifier.scorer().scores(np.concatenate([directions * lengths[:, None], heard]), pairs)
        if is_cosine := verifier.scoring.as_norm is None:
            # The mean of the cosines, since a stranger's cosine with a mean is higher.
            scores *= np.linalg.norm(directions, axis=1)
        ranking = sorted(zip(self._embeddings, scores.tolist(), strict=True), key=lambda item: -item[1])
        name, score = ranking[0]
        subject = f"{recordings[0]} and the closest speaker's enrolment"
        point = verifier.thresholds.point(kind | self._kinds[name], threshold, subject)
        return Identification(name if score >= point.among(count, is_cosine) else None, score, dict(ranking))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically."""
        record = {"format_version": _FORMAT_VERSION, "model": _fingerprint(self.model), "names": self.names}
        record["kinds"] = [self._kinds[name] for name in self.names]
        arrays = {str(number): rows for number, rows in enumerate(self._embeddings.values())}
        with atomic_write(local_path(path)) as stream:
            stream.write(safetensors.numpy.save(arrays, {"enrolments": json.dumps(record)}))

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: "RawNet2") -> Self:
        enrolments = cls(model)
        try:
            with safetensors.safe_open(local_path(path), "numpy") as file:
                record = json.loads(file.metadata()["enrolments"])
                is_later, maker = record["format_version"] > _FORMAT_VERSION, record["model"]
                enrolments._embeddings = {name: file.get_tensor(str(i)) for i, name in enumerate(record["names"])}
                kinds = map(Kind, record.get("kinds", [Kind.CLEAN] * len(record["names"])))
                enrolments._kinds = dict(zip(record["names"], kinds, strict=True))
        except (safetensors.SafetensorError, FileNotFoundError, KeyError, TypeError, ValueError):
            raise InputError(f"{path} is missing, damaged or no file of enrolments. Check the path.") from None
        if is_later:
            raise InputError(f"{path} is of a later format than this release reads. Upgrade lightning-models.")
        if maker != _fingerprint(model):
            raise InputError(f"{path} was made with another model. Load that one, or enrol the speakers again.")
        return enrolments
