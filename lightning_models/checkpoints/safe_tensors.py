"""A checkpoint as a safetensors file: its tensors under their names, and all else as JSON in the header."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from lightning_models.files.atomic import atomic_write
from lightning_models.files.remote import Location

_HEADER_KEY, _TENSOR_KEY = "lightning_models", "$tensor"


def write_safetensors(checkpoint: dict[str, Any], path: Location) -> None:
    tensors: dict[str, Tensor] = {}
    names: dict[tuple[object, ...], str] = {}

    def without_tensors(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            prefix = "" if name in ("", "state_dict") else f"{name}."
            return {key: without_tensors(prefix + key, item) for key, item in value.items()}
        if not isinstance(value, Tensor):
            return value
        name = names.setdefault((value.data_ptr(), value.shape, value.stride()), name)  # A tied weight is kept once.
        tensors[name] = value.detach().cpu().contiguous().clone()
        return {_TENSOR_KEY: name}

    header = json.dumps(without_tensors("", checkpoint))
    with atomic_write(path) as stream:
        stream.write(safetensors.torch.save(tensors, {"format": "pt", _HEADER_KEY: header}))


def read_safetensors(path: Path) -> Any:
    """The checkpoint or, of another program's file, the tensors by name."""
    tensors = safetensors.torch.load_file(path)
    with safetensors.safe_open(path, "pt") as file:
        header = (file.metadata() or {}).get(_HEADER_KEY)
    if header is None:
        return tensors
    return json.loads(header, object_hook=lambda item: tensors[item[_TENSOR_KEY]] if _TENSOR_KEY in item else item)
