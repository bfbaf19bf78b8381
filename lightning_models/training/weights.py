"""Starting a network from another one's weights."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from lightning_models.errors import InputError
from lightning_models.reporting import first_few, say

RowNames = Mapping[str, Sequence[str]]
"""For each weight that has a row per token, speaker or class: the names of its rows."""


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
