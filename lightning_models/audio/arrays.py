"""Checking the waveforms and mels that users pass in or keep in files."""

from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_models.audio.files import check_samples
from lightning_models.checkpoints.pickles import read_inert
from lightning_models.errors import InputError
from lightning_models.files.atomic import atomic_write

MEL_SUFFIXES = (".pt", ".npy")
_PCM_STEPS = {"int16": 2**15, "int32": 2**31}
LARGEST_MEL = 1e4


def _as_numbers(values: Any, origin: object) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{origin} has rows of different lengths. Pad them to one length.") from None
    if array.dtype.kind not in "fiu":
        raise InputError(f"{origin} must be an array of real numbers, not a {type(values).__name__} of {array.dtype}.")
    return array


def as_waveform(audio: Any, origin: object = "The audio") -> np.ndarray:
    """Float32 samples of one or two axes. 16-bit and 32-bit integers are scaled to [-1, 1]."""
    array = _as_numbers(audio, origin)
    if array.ndim not in (1, 2) or array.size == 0:
        raise InputError(f"{origin} has the shape {list(array.shape)}. Give samples along one or two axes.")
    samples = array.astype(np.float32, order="C")
    samples /= _PCM_STEPS.get(array.dtype.name, 1)
    check_samples(samples, origin)
    return samples


def as_mel(mel: Any, bands: int, origin: object = "The mel") -> Tensor:
    """Float32 [bands, frames] or [batch, bands, frames] on the CPU. Frames may come first, unless the two are equal."""
    array = _as_numbers(mel, origin)
    if array.ndim not in (2, 3) or bands not in array.shape[-2:]:
        raise InputError(
            f"{origin} has the shape {list(array.shape)}, but this model takes {bands} bands, as [{bands}, frames]. "
            "Name its settings with --model.mel_format.preset, or make it as `lightning-models mels` does."
        )
    values = torch.from_numpy(np.array(array, dtype=np.float32))
    return values if array.shape[-2] == bands else values.mT


def check_mel(mel: Tensor, origin: object, largest: float = LARGEST_MEL) -> None:
    if mel.numel() == 0:
        raise InputError(f"{origin} has no frames. Make it again, or remove it.")
    if not all(abs(float(end)) < largest for end in mel.aminmax()):
        raise InputError(f"{origin} has values that are NaN, infinite or huge. Make it again, or remove it.")


def read_mel(path: Path, bands: int, largest: float = LARGEST_MEL) -> Tensor:
    """[bands, frames] from a `.pt` or `.npy` file that holds one mel."""
    if path.suffix.lower() == ".pt":
        contents = read_inert(path, "a saved tensor")
    else:
        try:
            contents = np.lib.format.open_memmap(path, "r")  # A false header cannot make this allocate.
        except (ValueError, EOFError, SyntaxError, TokenError, TypeError, OverflowError):
            raise InputError(f"{path} is damaged, cut short or not an array. Replace it, or remove it.") from None
    mel = (
        as_mel(contents, bands, path).squeeze(0) if getattr(contents, "ndim", 0) == 3 else as_mel(contents, bands, path)
    )
    if mel.dim() != 2:
        raise InputError(f"{path} holds a batch of {len(mel)} mels. Save each in a file of its own.")
    check_mel(mel, path, largest)
    return mel


def write_mel(path: Path, mel: Tensor) -> None:
    with atomic_write(path) as stream:
        if path.suffix.lower() == ".pt":
            torch.save(mel.clone(memory_format=torch.contiguous_format), stream)
        else:
            np.save(stream, np.ascontiguousarray(mel.numpy()))
