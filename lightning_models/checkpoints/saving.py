"""Writing a model without a Trainer: as a checkpoint, for sharing, or for another runtime."""

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from lightning_models.checkpoints.format import RECORD
from lightning_models.checkpoints.provenance import ORIGINS
from lightning_models.checkpoints.safe_tensors import write_safetensors
from lightning_models.checkpoints.seen import SEEN
from lightning_models.checkpoints.sharing import write_shared
from lightning_models.core import framework
from lightning_models.core.modes import inference
from lightning_models.core.settings import plain
from lightning_models.errors import InputError
from lightning_models.files.remote import Location, is_stored

if TYPE_CHECKING:
    from lightning_models.core.shipped import ShippedModule

_OTHER_FORMATS = (".bin", ".ckpt", ".onnx", ".pt", ".pth")


def to_checkpoint(model: "ShippedModule[Any]") -> dict[str, Any]:
    """Of the model as it stands."""
    model.require_network()
    checkpoint: dict[str, Any] = {
        "epoch": 0,
        "global_step": 0,
        "pytorch-lightning_version": version(framework.PACKAGE),
        "state_dict": model.state_dict(),
    }
    model.on_save_checkpoint(checkpoint)
    record = {name: x for name, x in checkpoint.pop(RECORD).items() if name not in ORIGINS}  # They are paths.
    return checkpoint | {RECORD: record | {"provenance": plain(model.lineage.provenance)}}


def export(model: "ShippedModule[Any]", target: Location, format: str) -> None:
    model.require_network()
    if format not in model.export_formats:
        raise InputError(f"{type(model).__name__} exports to {' and '.join(model.export_formats)}, not to {format}.")
    if is_stored(target):
        raise InputError(f"{target} exists already. Give another name, or move it away.")
    if format != "safetensors":
        if any(weight.element_size() != 4 for weight in model.parameters()) and format == "onnx":
            raise InputError("The ONNX graph is in float32. Call model.float() first.")
        with inference(model):
            model.write_for_runtime(target)
        return
    if target.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"{target} is named like another format. End it in .safetensors, or name a folder.")
    model.anonymise(checkpoint := to_checkpoint(model))
    del checkpoint[RECORD][SEEN]
    if target.suffix.lower() == ".safetensors":
        write_safetensors(checkpoint, target)
    else:
        write_shared(type(model), checkpoint, target)
