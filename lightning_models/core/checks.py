"""What must hold before a checkpoint is saved or resumed."""

from collections.abc import Mapping
from typing import Any

from lightning_models.core.settings import plain
from lightning_models.errors import InputError
from lightning_models.optim import OptimizerSettings

FINE_TUNE_HINT = (
    "To start a new run from these weights: "
    "lightning-models fit --config RECIPE --model.init_from CKPT --trainer.default_root_dir NEW_FOLDER"
)


def unchangeable(origin: object, name: str, before: object, now: object) -> InputError:
    return InputError(
        f"The run in {origin} has {name} {before}, which cannot become {now}. Leave that as it was. {FINE_TUNE_HINT}"
    )


def check_batch(batch: Any, kind: Any, features: str | None = None) -> None:
    """Refuse a batch that is not of the model's `kind`, or that a datamodule has made for other `features`."""
    if not all(hasattr(batch, name) for name in list(kind.__annotations__)[:2]):
        raise InputError(
            f"This model takes batches of {kind.__name__}, not a {type(batch).__name__}. "
            "Give the DataLoader collate_fn=model.collate_fn."
        )
    if (made_for := getattr(batch, "made_for", None)) not in (None, features):
        raise InputError(
            f"This batch was made for {made_for}, and the model takes {features}. Call model.build(datamodule) before "
            "you ask the datamodule for a loader."
        )


def check_resumable(checkpoint: Mapping[str, Any], origin: object, optimizer: OptimizerSettings) -> None:
    if "optimizer_states" not in checkpoint:
        raise InputError(f"{origin} holds weights only, so it cannot be resumed. {FINE_TUNE_HINT}")
    before, now = checkpoint.get("hyper_parameters", {}).get("optimizer"), plain(optimizer)
    # Two settings decide what the optimiser's state is. And torch's schedulers go on from the rates that they stored.
    has_other_scheduler = any("plateau" not in state for state in checkpoint.get("lr_schedulers", ()))
    for name in before if isinstance(before, Mapping) else ():
        if (has_other_scheduler or name in ("name", "amsgrad")) and (before[name] or None) != (now.get(name) or None):
            raise unchangeable(origin, f"model.optimizer.{name}", before[name], now.get(name))
