"""Starting a model from the weights of a checkpoint."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from lightning_models.checkpoints.format import RECORD, read_checkpoint
from lightning_models.checkpoints.weights import check_fit
from lightning_models.core.reporting import first_few, say

RowNames = Mapping[str, Sequence[str]]
"""For each weight that has a row per token, speaker or class: the names of its rows."""


class StartingWeights:
    """They are loaded in two steps, since a subclass may add parts of its own after the network is built."""

    def __init__(self, path: str, model: str) -> None:
        checkpoint = read_checkpoint(path, model)
        self.path, self._weights = path, checkpoint["state_dict"]
        self.record: dict[str, Any] = checkpoint[RECORD]
        self.may_resize = False
        """Whether the network may differ from the checkpoint's. Weights of another shape then start afresh."""

    def load_network(self, module: nn.Module, names: Collection[str], old_rows: RowNames, new_rows: RowNames) -> None:
        """Load the weights that are among `names`. Rows follow their names, and new ones keep their fresh values."""
        fresh, reported = module.state_dict(), []
        merged = {name: tensor for name, tensor in fresh.items() if name not in names}
        merged |= {name: self._weights.pop(name) for name in names if name in self._weights}
        for key in (key for key in new_rows if key in names and key in merged):
            rows, places = new_rows[key], {name: row for row, name in enumerate(old_rows[key])}
            kept = [row for row, name in enumerate(rows) if name in places]
            old, merged[key] = merged[key], fresh[key].to("cpu", copy=True)
            merged[key][kept] = old[[places[rows[row]] for row in kept]].to(merged[key].dtype)
            if (new := [name for name in rows if name not in places]) and new not in reported:
                reported.append(new)
                say(f"{key}: kept {len(kept):,} rows, and started {len(new):,} afresh: {first_few(new, 20)}")
        if self.may_resize and (unlike := [name for name, x in fresh.items() if x.shape != merged.get(name, x).shape]):
            say(f"These weights change their shape, and start afresh: {first_few(unlike)}")
            merged |= {name: fresh[name] for name in unlike}
        check_fit(module, merged, self.path)
        module.load_state_dict(merged)

    def load_others(self, module: nn.Module, network_names: Collection[str]) -> None:
        """Load the weights of a subclass's own parts, where the checkpoint has them in the same shape."""
        others: dict[str, Tensor] = {name: x for name, x in module.state_dict().items() if name not in network_names}
        found = {name: x for name, x in self._weights.items() if name in others and others[name].shape == x.shape}
        module.load_state_dict(found, strict=False)
        if fresh := [name for name in others if name not in found]:
            say(f"{self.path} has no weights for these, which start afresh: {first_few(fresh)}")
        if unused := [name for name in self._weights if name not in others]:
            say(f"This model has no place for these weights of {self.path}: {first_few(unused)}")
