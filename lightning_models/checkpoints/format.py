"""Reading and writing checkpoints. No file that is read here can run code."""

import argparse
import os
import pickle
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PosixPath, WindowsPath
from typing import IO, Any, TypeGuard

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from upath import UPath

from lightning_models.checkpoints.migrations import FORMAT_VERSION, migrate
from lightning_models.checkpoints.pretrained import locate_checkpoint
from lightning_models.checkpoints.safe_tensors import read_safetensors
from lightning_models.core.framework import (
    CheckpointIO,
    TorchCheckpointIO,
    load_hparams_from_tags_csv,
    load_hparams_from_yaml,
)
from lightning_models.errors import InputError
from lightning_models.files.atomic import atomic_write
from lightning_models.files.kinds import kind_of
from lightning_models.files.remote import AnyLocation, local_copy, locate, reaching

RECORD = "lightning_models"  # The key of all that we add to Lightning's checkpoint.
RUN_SETTINGS = "settings"  # And the key in that, under which `fit` stores the rest of its config.
TRAINING_WEIGHTS = "training_state_dict"  # The weights being trained, when `state_dict` holds their average.
SHARED_WEIGHTS = "model.safetensors"  # The model in a folder that is exported for sharing.
_OTHER_FILES = ("init_from", "ensemble", "glossary")
Source = AnyLocation | IO[bytes]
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


def object_settings(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The model's settings that were objects: by their class's path from the command line, or unstored from Python."""
    stored = checkpoint.get("hyper_parameters", {}).items()
    named = {name: value for name, value in stored if isinstance(value, Mapping) and "class_path" in value}
    return dict.fromkeys(checkpoint.get(RECORD, {}).get("objects", ()), "an object") | named


def unreadable(file: Path, origin: object, expected: str) -> InputError:
    if kind := kind_of(file):
        return InputError(f"{origin} is {kind}, and not {expected}. Give the file that it was made from, or another.")
    return InputError(f"{origin} is damaged, cut short or not {expected}. Copy it again, or use another.")


def _load(file: Path, origin: object, devices: list[str]) -> dict[str, Any]:
    def on_cpu(storage: Any, device: str) -> Any:
        devices.append(device)
        return storage

    try:
        with file.open("rb") as stream:
            is_safetensors = stream.read(9)[8:] == b"{"  # Its header is JSON, after eight bytes of length.
            stream.seek(0)
            with torch.serialization.safe_globals(_HARMLESS_TYPES):
                contents = read_safetensors(file) if is_safetensors else torch.load(stream, on_cpu, weights_only=True)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # A damaged file fails in any of a dozen ways.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise InputError(
                f"{origin} holds Python objects, and opening them could run code. Give a checkpoint of plain tensors "
                "or, if this is an original's, convert it: lightning-models import MODEL OLD_FILE NEW.ckpt"
            ) from error
        raise unreadable(file, origin, "a checkpoint") from error
    if not isinstance(contents, dict):
        raise InputError(f"{origin} holds a {type(contents).__name__} and not a checkpoint. Give another file.")
    if zipfile.is_zipfile(file):  # Torch stores checksums but never checks them, so a flipped byte would load.
        with zipfile.ZipFile(file) as archive:
            if any(member.CRC for member in archive.infolist()) and archive.testzip() is not None:
                raise InputError(f"{origin} is damaged: its checksum is wrong. Copy it again, or use another.")
    return contents


def is_stream(source: Source) -> TypeGuard[IO[bytes]]:
    return not isinstance(source, str | os.PathLike | UPath)


def name_of(source: Source) -> str:
    return str(getattr(source, "name", "The stream") if is_stream(source) else source)


@contextmanager
def _as_file(source: Source) -> Iterator[Path]:
    if is_stream(source):
        with tempfile.TemporaryDirectory() as folder:  # A stream may not be able to seek.
            with (file := Path(folder, "stream")).open("wb") as copy:
                shutil.copyfileobj(source, copy)
            yield file
        return
    path = locate_checkpoint(source)  # type: ignore[arg-type]
    with reaching(path):  # A web server answers any request for a folder.
        is_folder = not str(path).startswith(("http://", "https://")) and path.is_dir()
    if is_folder and not (path := path / SHARED_WEIGHTS).is_file():
        raise InputError(f"There is no checkpoint file at {source}. Name a file in it, such as checkpoints/best.ckpt.")
    with ExitStack() as stack:
        with suppress(FileNotFoundError):
            path = stack.enter_context(local_copy(path))
        if not isinstance(path, Path) or not path.is_file():
            raise InputError(f"There is no checkpoint file at {source}. Check the path.")
        yield path


def read_tensors(source: Source, devices: list[str] | None = None) -> dict[str, Any]:
    """Read a torch or safetensors file of any origin onto the CPU. `devices` is given those that it was saved from."""
    with _as_file(source) as file:
        return _load(file, name_of(source), [] if devices is None else devices)


def mapped_device(map_location: Any, saved_from: str) -> Any:
    """Where a `map_location`, as `torch.load` takes it, sends what was saved from that device. By default, the CPU."""
    if isinstance(map_location, Mapping):
        return {str(old): new for old, new in map_location.items()}.get(saved_from, "cpu")
    if callable(map_location):
        return getattr(map_location(torch.UntypedStorage(1), saved_from), "device", "cpu")
    return "cpu" if map_location is None else map_location


def read_hparams(path: AnyLocation | None) -> dict[str, Any]:
    """An `hparams_file`, in Lightning's YAML or CSV form."""
    if path is None:
        return {}
    with local_copy(locate(path)) as file:
        if not file.is_file():
            raise InputError(f"There is no hparams_file at {path}. Check the path.")
        return load_hparams_from_tags_csv(file) if str(path).endswith(".csv") else load_hparams_from_yaml(file, False)


def check_record(checkpoint: dict[str, Any], origin: object, model: str | None = None) -> None:
    """Refuse a checkpoint that is not ours, is of a later format or, if `model` is given, is another model's."""
    record = checkpoint.get(RECORD)
    if not isinstance(record, dict) or not isinstance(version := record.get("format_version"), int) or version < 1:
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


def read_checkpoint(source: Source, model: str | None = None, devices: list[str] | None = None) -> dict[str, Any]:
    """Read one of our checkpoints onto the CPU."""
    checkpoint = read_tensors(source, devices)
    check_record(checkpoint, name_of(source), model)
    migrate(checkpoint, checkpoint[RECORD])
    for name in _OTHER_FILES if "model" in checkpoint[RECORD] else ():
        if checkpoint["hyper_parameters"].get(name):  # We never store one. It would have us fetch a URL of its choice.
            del checkpoint["hyper_parameters"][name]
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


def write_checkpoint(checkpoint: dict[str, Any], path: AnyLocation) -> None:
    """Write atomically, with every tensor on the CPU so that the file opens on any machine."""
    with atomic_write(locate(path)) as stream:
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
        locate(path).unlink(missing_ok=True)
