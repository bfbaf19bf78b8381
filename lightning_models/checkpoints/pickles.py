"""Reading other programs' pickles as data.

Torch's `weights_only` refuses pickled modules in its older format, and Paddle's files. Here every class or function
that a file names becomes an inert record, so nothing is imported or called. Only tensors and containers are rebuilt.
"""

import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from lightning_models.checkpoints.format import read_tensors, unreadable

_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}


class Inert:
    """Stands for an object of the class `kind`, and keeps what the file would have given it."""

    kind: ClassVar[str]
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _tensor(storage: Tensor, offset: int, shape: Any, strides: Any, *_: Any) -> Tensor:
    tensor = storage.as_strided(shape, strides, offset)
    if tensor.numel() > storage.numel():  # With strides of zero, a few bytes could claim terabytes.
        raise ValueError("a tensor is larger than its storage")
    return tensor


_REBUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # How protocol 2 spells bytes.
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], storages: dict[str, Tensor], room: int) -> None:
        super().__init__(stream, encoding="latin-1")
        self.storages, self.room = storages, room
        start = stream.tell()
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if opcode.name.endswith("PUT") and int(argument or 0) > count:  # The unpickler would fill so many slots.
                raise ValueError("a reference is out of range")
        stream.seek(start)

    def find_class(self, module: str, name: str) -> Any:
        kind = f"{module}.{name}"
        # Each is made anew, because a pickle can set attributes on what it gets here.
        return partial(_REBUILDERS[kind]) if kind in _REBUILDERS else type("Inert", (Inert,), {"kind": kind})

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] == "module":  # A class with its source text.
            return saved[1]
        _, storage_type, key, _, count, *view = saved
        if key not in self.storages:
            dtype = _STORAGE_TYPES[storage_type.kind.replace(".cuda.", ".")]
            self.room -= count * dtype.itemsize
            if count < 0 or self.room < 0 or any(view):
                raise ValueError("a storage does not fit the file")
            self.storages[key] = torch.empty(count, dtype=dtype, device="cpu")
        return self.storages[key]


def _fill(storage: Tensor, stream: Any) -> None:
    if storage.numel() and stream.readinto(storage.view(torch.uint8).numpy()) != storage.nbytes:
        raise EOFError


def _unpickle(path: Path) -> Any:
    storages: dict[str, Tensor] = {}
    size = path.stat().st_size
    with path.open("rb") as stream:
        is_zip = stream.read(4) == b"PK\3\4"
        stream.seek(0)
        if is_zip:
            with zipfile.ZipFile(stream) as archive:
                folder = archive.namelist()[0].partition("/")[0]
                if archive.getinfo(f"{folder}/data.pkl").file_size > size:
                    raise ValueError("torch does not compress")
                contents = _Unpickler(archive.open(f"{folder}/data.pkl"), storages, size).load()
                for key, storage in storages.items():
                    _fill(storage, archive.open(f"{folder}/data/{key}"))
            return contents
        first = _Unpickler(stream, {}, 0).load()
        if not isinstance(first, int) or first != _OLD_TORCH_MAGIC:
            return first
        _version, _system, contents, keys = (_Unpickler(stream, storages, size).load() for _ in range(4))
        if set(keys) != storages.keys():
            raise ValueError("a storage is missing")
        for key in keys:
            if struct.unpack("<q", stream.read(8))[0] != storages[key].numel():
                raise ValueError("a storage has another size")
            _fill(storages[key], stream)
        return contents


def read_inert(path: Path, expected: str = "a checkpoint") -> Any:
    """The contents of a torch file of either format, a plain pickle or a safetensors file."""
    if path.suffix.lower() == ".safetensors" or not path.is_file():
        return read_tensors(path)
    try:
        return _unpickle(path)
    except PermissionError:
        raise
    except Exception as error:  # A damaged file fails in any of a dozen ways.
        raise unreadable(path, path, expected) from error


def as_tensor(value: Any) -> Tensor | None:
    """A tensor, or a pickled NumPy array of floats as one. None for anything else."""
    if isinstance(value, Tensor):
        return value
    try:
        _, shape, dtype, is_fortran, raw = value.state
        kind = {"f2": "<f2", "f4": "<f4", "f8": "<f8"}[dtype.arguments[0]]
        flat = np.frombuffer(raw.encode("latin-1") if isinstance(raw, str) else raw, kind)
        return torch.from_numpy(flat.reshape(shape, order="F" if is_fortran else "C").copy())
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def module_parameters(module: Inert, prefix: str = "", seen: set[int] | None = None) -> dict[str, Tensor]:
    """A pickled `nn.Module`'s parameters, named and ordered as `named_parameters` would give them."""
    seen = set() if seen is None else seen
    if id(module) in seen or not isinstance(module.state, dict):
        return {}
    seen.add(id(module))
    found = {prefix + name: value for name, value in module.state.get("_parameters", {}).items() if value is not None}
    for name, child in module.state.get("_modules", {}).items():
        found |= module_parameters(child, f"{prefix}{name}.", seen) if isinstance(child, Inert) else {}
    return found
