"""Starting a network from another one's weights."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lightning_models.errors import InputError
from lightning_models.reporting import first_few, say

RowNames = Mapping[str, Sequence[str]]
"""For each weight that has a row per token, speaker or class: the names of its rows."""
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


def check_fit(module: nn.Module, weights: Mapping[str, Tensor], origin: object) -> None:
    """Refuse `weights` unless they are exactly the ones that `module` has."""
    wanted = module.state_dict()
    if strays := sorted(wanted.keys() ^ weights.keys()):
        side = "lacks" if strays[0] in wanted else "has the unknown weight"
        raise InputError(f"{origin} does not fit this network: it {side} {strays[0]}. Check the file and the settings.")
    for name, tensor in wanted.items():
        if tensor.shape != weights[name].shape:
            raise InputError(
                f"{origin} does not fit this network: {name} is {list(weights[name].shape)} there "
                f"and {list(tensor.shape)} here. Check the file and the settings."
            )


def load_matching_rows(
    module: nn.Module, weights: Mapping[str, Tensor], old_rows: RowNames, new_rows: RowNames, origin: object
) -> None:
    """Load `weights`. Named rows follow their names, and rows with new names keep their fresh values."""
    fresh, merged, reported = module.state_dict(), dict(weights), []
    for key, names in new_rows.items():
        places = {name: row for row, name in enumerate(old_rows[key])}
        kept = [row for row, name in enumerate(names) if name in places]
        merged[key] = fresh[key].to("cpu", copy=True)
        merged[key][kept] = weights[key][[places[names[row]] for row in kept]].to(merged[key].dtype)
        if (new := [name for name in names if name not in places]) and new not in reported:
            reported.append(new)
            say(f"{key}: kept {len(kept):,} rows, and started {len(new):,} afresh: {first_few(new, 20)}")
    check_fit(module, merged, origin)
    module.load_state_dict(merged)


def all_finite(weights: Mapping[str, Tensor]) -> bool:
    checks = [tensor.isfinite().all() for tensor in weights.values() if tensor.is_floating_point()]
    return not checks or bool(torch.stack(checks).all())
