"""A model's thresholds, as its `state_dict` keeps them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_models.audio.quality import KINDS, Kind
from lightning_models.core.calibration import Calibration
from lightning_models.errors import InputError
from lightning_models.rawnet2.scoring.scorer import Measured, Scoring
from lightning_models.rawnet2.scoring.thresholds import OperatingPoint

OF_TRIALS = ("operating_points", "scoring")


class UncalibratedError(InputError):
    """The model has no threshold for this kind of audio, or none at all."""


def _exact(values: object) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


@dataclass(frozen=True)
class Thresholds:
    """They hold only under the way of scoring that they were measured with."""

    calibration: Calibration
    scoring: Scoring
    trim_silence: bool

    @property
    def _described(self) -> Tensor:
        return _exact([self.scoring.whitening or 0, self.scoring.as_norm or 0, self.trim_silence])

    @property
    def points(self) -> dict[Kind, OperatingPoint]:
        measured = self.calibration.measured
        if not (measured.keys() >= {*OF_TRIALS} and torch.equal(measured["scoring"], self._described)):
            return {}
        return {Kind(int(kind)): OperatingPoint(*rest) for kind, *rest in measured["operating_points"].tolist()}

    @property
    def of_speakers(self) -> Measured:
        """The rest of the calibration."""
        return {name: value for name, value in self.calibration.measured.items() if name not in OF_TRIALS}

    def store(self, points: Mapping[Kind, OperatingPoint], of_speakers: Measured) -> None:
        rows = _exact([[kind, *point] for kind, point in sorted(points.items())])
        self.calibration.measured = of_speakers | (
            {"operating_points": rows, "scoring": self._described} if points else {}
        )

    @property
    def cleanest(self) -> float | None:
        points = self.points
        return points[min(points)].threshold if points else None

    def set_all(self, value: float) -> None:
        if math.isnan(value := float(value)):
            raise InputError("The threshold cannot be NaN. Give a score.")
        known, blank = self.points, OperatingPoint(value)
        points = {kind: known.get(kind, blank)._replace(threshold=value) for kind in map(Kind, range(KINDS))}
        self.store(points, self.of_speakers)

    def require(self, given: float | None) -> None:
        if given is None and not self.points:
            raise UncalibratedError(
                "This model has no threshold: it was imported, was never validated, or scores in another way than it "
                "did then. Call `calibrate` with a trial list, or give `threshold`."
            )

    def point(self, kind: Kind, given: float | None, subject: object) -> OperatingPoint:
        """For audio of a `kind`, which is `subject`'s. A `given` threshold stands as it is, for any kind."""
        self.require(given)
        points = self.points
        if given is not None:
            return points.get(kind, OperatingPoint(given))._replace(threshold=given, tail=0.0)
        if kind not in points:
            raise UncalibratedError(
                f"{subject}: this is {kind} audio, on which the model's threshold has not been measured, so it could "
                "let strangers in. Record it again, call `calibrate` with a trial list, or give `threshold`."
            )
        return points[kind]
