"""Reading and writing checkpoints. No file that is read here can run code."""

import argparse
import os
import pickle
import sys
import zipfile
from pathlib import Path, PosixPath, WindowsPath
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning.plugins import CheckpointIO, TorchCheckpointIO

from lightning_models.errors import InputError
from lightning_models.storage.atomic import atomic_write
from lightning_models.storage.safe_tensors import read_safetensors

FORMAT_VERSION = 1
RECORD = "lightning_models"  # The key of all that we add to Lightning's checkpoint.
RUN_SETTINGS = "settings"  # And the key in that, under which `fit` stores the rest of its config.
TRAINING_WEIGHTS = "training_state_dict"  # The weights being trained, when `state_dict` holds their average.
_HARMLESS_TYPES: list[Any] = [argparse.Namespace, PosixPath, WindowsPath]  # Other people's hyperparameters hold them.


def class_path(kind: type) -> str:
    """As `--model` takes it. A script's classes go under the script's name."""
    script = getattr(sys.modules["__main__"], "__file__", None) if kind.__module__ == "__main__" else None
    return f"{Path(script).stem if script else kind.__module__}.{kind.__qualname__}"


def record_in(checkpoint: dict[str, Any], module: object) -> dict[str, Any]:
    """Our part of a checkpoint that is being saved. The class is named for messages, and is never imported."""
    record: dict[str, Any] = checkpoint.setdefault(RECORD, {})
    record.update(format_version=FORMAT_VERSION, class_path=class_path(type(module)))
    return record


def stored_class(record: dict[str, Any]) -> str | None:
    """The user's own class that wrote a checkpoint, if one did."""
    name = record.get("class_path")
    is_path = isinstance(name, str) and all(part.isidentifier() for part in name.split("."))
    return name if is_path and not str(name).startswith("lightning_models.") else None


def _load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        hint = " Name a file in it, such as checkpoints/best.ckpt." if path.is_dir() else " Check the path."
        raise InputError(f"There is no checkpoint file at {path}.{hint}")
    try:
        if path.suffix.lower() == ".safetensors":
            contents = read_safetensors(path)
        else:
            with torch.serialization.safe_globals(_HARMLESS_TYPES):
                contents = torch.load(path, map_location="cpu", weights_only=True)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # A damaged file fails in any of a dozen ways.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise InputError(
                f"{path} holds Python objects, and opening them could run code. Give a checkpoint of plain tensors "
                "or, if this is an original's, convert it: lightning-models import MODEL OLD_FILE NEW.ckpt"
            ) from error
        raise InputError(f"{path} is damaged, cut short or not a checkpoint. Copy it again, or use another.") from error
    if not isinstance(contents, dict):
        raise InputError(f"{path} holds a {type(contents).__name__} and not a checkpoint. Give another file.")
    return contents


def read_tensors(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a torch or safetensors file of any origin onto the CPU."""
    path = Path(path)
    contents = _load(path)
    if zipfile.is_zipfile(path):  # Torch stores checksums but never checks them, so a flipped byte would load.
        with zipfile.ZipFile(path) as archive:
            if any(member.CRC for member in archive.infolist()) and archive.testzip() is not None:
                raise InputError(f"{path} is damaged: its checksum is wrong. Copy it again, or use another.")
    return contents


def check_record(checkpoint: dict[str, Any], origin: object, model: str | None = None) -> None:
    """Refuse a checkpoint that is not ours, is of a later format or, if `model` is given, is another model's."""
    record = checkpoint.get(RECORD)
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise InputError(
            f"{origin} was not written by lightning-models. "
            "If it is an original's checkpoint, convert it: lightning-models import MODEL OLD_FILE NEW.ckpt"
        )
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{origin} has format version {record['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade lightning-models."
        )
    missing = {"state_dict"} - checkpoint.keys()
    if "model" in record or (model is not None and not stored_class(record)):
        missing |= {"hyper_parameters"} - checkpoint.keys() | {"model", "architecture", "assets"} - record.keys()
    if missing:
        raise InputError(f"{origin} is incomplete: it has no {min(missing)}. Use another checkpoint.")
    sections = {name: checkpoint.get(name, {}) for name in ("hyper_parameters", "datamodule_hyper_parameters")}
    sections |= {RUN_SETTINGS: (settings := record.get(RUN_SETTINGS, {}))}
    sections |= {"trainer": settings.get("trainer", {})} if isinstance(settings, dict) else {}
    if broken := [name for name, section in sections.items() if not isinstance(section, dict)]:
        raise InputError(f"{origin} is damaged: its section {broken[0]} holds no settings. Use another checkpoint.")
    if model is not None and (held := record.get("model") or stored_class(record)) != model:
        raise InputError(f"{origin} holds a {held} model, not a {model}. Give a {model} checkpoint.")


def read_checkpoint(path: str | os.PathLike[str], model: str | None = None) -> dict[str, Any]:
    """Read one of our checkpoints onto the CPU."""
    checkpoint = read_tensors(path)
    check_record(checkpoint, path, model)
    return checkpoint


def tensors_on_cpu(checkpoint: dict[str, Any]) -> dict[str, Any]:
    copies: dict[tuple[object, ...], torch.Tensor] = {}

    def on_cpu(tensor: torch.Tensor) -> torch.Tensor:  # Tied weights stay one tensor.
        key = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if key not in copies:
            copies[key] = tensor.detach().cpu()
        return copies[key]

    moved: dict[str, Any] = apply_to_collection(checkpoint, torch.Tensor, on_cpu)
    return moved


def write_checkpoint(checkpoint: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Write atomically, with every tensor on the CPU so that the file opens on any machine."""
    with atomic_write(Path(path)) as stream:
        try:
            torch.save(tensors_on_cpu(checkpoint), stream)
        except RuntimeError as error:  # Torch buries a full disk under its own failure to close the archive.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


class AtomicCheckpointIO(CheckpointIO):
    """Lightning's own IO stages in the system's temporary folder, which is not atomic across file systems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, path)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if weights_only is False:  # Never a fallback: the caller has chosen to trust this file.
            return TorchCheckpointIO().load_checkpoint(path, weights_only=False)
        return read_tensors(path)

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)
