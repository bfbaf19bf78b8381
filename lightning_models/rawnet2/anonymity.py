"""Taking the training speakers' names and voiceprints out of an export."""

from typing import Any

from torch import nn

from lightning_models.checkpoints.format import RECORD
from lightning_models.core.calibration import Calibration
from lightning_models.core.randomness import seeded_cpu
from lightning_models.core.reporting import warn
from lightning_models.core.settings import plain
from lightning_models.rawnet2.inference import Verifier
from lightning_models.rawnet2.scoring.deciding import OF_TRIALS
from lightning_models.rawnet2.scoring.scorer import with_synthetic_cohort


def unnamed_speakers(count: int) -> dict[str, Any]:
    """A model's assets."""
    return {"speakers": [f"#{number}" for number in range(count)], "named": False}


def anonymise(checkpoint: dict[str, Any], verifier: Verifier) -> None:
    record, weights, measured = checkpoint[RECORD], checkpoint["state_dict"], dict(verifier.calibration.measured)
    record["assets"] = unnamed_speakers(len(record["assets"]["speakers"]))
    checkpoint["hyper_parameters"] |= {"speakers": None} | plain(verifier.scorer().scoring)
    with seeded_cpu(0):  # A trained row is its speaker's voiceprint, in an adapter too.
        for name in [name for name in weights if ".classifier." in name]:
            if weights[name].is_floating_point():
                weights[name] = nn.init.uniform_(weights[name].cpu().clone(), -0.05, 0.05)
    if "cohort" in measured and "is_synthetic" not in measured:  # An earlier release's.
        shared = Calibration(verifier.calibration.names)
        shared.measured = with_synthetic_cohort(measured)
        if verifier.scoring.as_norm and verifier.thresholds.points:
            shared.measured = {name: x for name, x in shared.measured.items() if name not in OF_TRIALS}
            warn(
                "This model's cohort holds voiceprints. The export has a synthetic one, which shifts the scores, "
                "and so it has no threshold. Load the export, call `calibrate`, and export that."
            )
        shared.state_dict(destination=weights, prefix="calibration.")
