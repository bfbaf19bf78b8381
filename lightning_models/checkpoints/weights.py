"""Checking weights that come from a file."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

from lightning_models.checkpoints.format import class_path
from lightning_models.errors import InputError

_Module = TypeVar("_Module", bound=nn.Module)
_COMPILED = "._orig_mod"
_SPARE_VALUES, _VALUES_A_TENSOR = 50_000_000, 1000


@contextmanager
def sized_for(weights: Mapping[str, Tensor], origin: object) -> Iterator[None]:
    """Stop building a network once it is far larger than `weights`. A file's settings could ask for any size."""
    room = _SPARE_VALUES + 4 * sum(tensor.numel() + _VALUES_A_TENSOR for tensor in weights.values())
    builder = threading.get_ident()

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:  # It comes before the memory is touched.
        nonlocal room
        if threading.get_ident() == builder and (room := room - parameter.numel() - _VALUES_A_TENSOR) < 0:
            raise InputError(f"{origin} has far fewer weights than its settings ask for. Check the file and those.")

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def all_finite(tensors: Iterable[Tensor]) -> bool:
    checks = [tensor.isfinite().all() for tensor in tensors if tensor.is_floating_point()]
    return not checks or bool(torch.stack(checks).all())


def only_weights(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A model's state without its calibration, whose shapes follow from what was measured."""
    return {name: tensor for name, tensor in state.items() if not name.startswith("calibration.")}


def uncompiled(module: _Module) -> _Module:
    return getattr(module, _COMPILED[1:], module)


def named_for(module: nn.Module, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """`torch.compile` changes the names of a part's weights. These get the module's, whichever was compiled."""
    own = {name.replace(_COMPILED, ""): name for name in module.state_dict()}
    names = {name: own.get(name.replace(_COMPILED, ""), name) for name in weights}
    return weights if all(old == new for old, new in names.items()) else {names[old]: weights[old] for old in weights}


def check_fit(module: nn.Module, weights: Mapping[str, Tensor], origin: object, written_by: str | None = None) -> None:
    """Refuse `weights` unless they are exactly the ones that `module` has. `written_by` is the user's class, if any."""
    wanted, weights = module.state_dict(), named_for(module, weights)
    cure = "Check the file and the settings. A change to the network belongs in a subclass's configure_model."
    if written_by not in (None, class_path(type(module))):
        cure = f"It was written by {written_by}: load it with that class, or add --model {written_by}."
    if strays := sorted(wanted.keys() ^ weights.keys()):
        side = "lacks" if strays[0] in wanted else "has the unknown weight"
        raise InputError(f"{origin} does not fit this network: it {side} {strays[0]}. {cure}")
    for name, tensor in only_weights(wanted).items():
        if tensor.shape != weights[name].shape:
            raise InputError(
                f"{origin} does not fit this network: {name} is {list(weights[name].shape)} there "
                f"and {list(tensor.shape)} here. {cure}"
            )
