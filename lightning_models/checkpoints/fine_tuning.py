"""Starting a model from the weights of a checkpoint."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_models.checkpoints.format import RECORD, read_checkpoint, stored_class
from lightning_models.checkpoints.weights import check_fit, named_for, only_weights
from lightning_models.core.catalog import is_shipped
from lightning_models.core.reporting import first_few, say

RowNames = Mapping[str, Sequence[str]]
"""For each weight that has a row per token, speaker or class: the names of its rows."""


class StartingWeights:
    """They are loaded in two steps, since a subclass may add or replace parts once the network has its weights."""

    def __init__(self, path: str, model: str) -> None:
        checkpoint = read_checkpoint(path, model)
        self.path, self._weights = path, only_weights(checkpoint["state_dict"])
        self.record: dict[str, Any] = checkpoint[RECORD]
        self.may_resize = False
        """Whether the network may differ from the checkpoint's. Weights of another shape then start afresh."""
        self._rows: tuple[RowNames, RowNames] = {}, {}
        self._needed, self._filled, self._used = set[Tensor](), set[Tensor](), set[str]()

    def load_network(self, module: nn.Module, parts: Collection[str], old_rows: RowNames, new_rows: RowNames) -> None:
        """Rows follow their names, and new ones keep their fresh values. The checkpoint must have all of `parts`."""
        state, self._rows = _tensors_of(module), (old_rows, new_rows)
        self._needed = {tensor for name, tensor in state.items() if name.partition(".")[0] in parts}
        self._fill(module)
        unlike = [name for name, tensor in state.items() if name in self._weights and tensor not in self._filled]
        if self.may_resize and unlike:
            say(f"These weights change their shape, and start afresh: {first_few(unlike)}")
            self._filled |= {state[name] for name in unlike}
        if is_shipped(type(module)) or not stored_class(self.record):
            self._check(module)  # Otherwise `configure_model` may yet replace the parts that have no weights.

    def load_others(self, module: nn.Module) -> None:
        """Load the weights of a subclass's own parts, where the checkpoint has them in the same shape."""
        self._fill(module)
        self._check(module)
        if fresh := [name for name, tensor in _tensors_of(module).items() if tensor not in self._filled]:
            say(f"{self.path} has no weights for these, which start afresh: {first_few(fresh)}")
        if unused := [name for name in self._weights if name not in self._used]:
            say(f"This model has no place for these weights of {self.path}: {first_few(unused)}")

    @torch.no_grad()
    def _fill(self, module: nn.Module) -> None:
        self._weights, reported = dict(named_for(module, self._weights)), list[list[str]]()
        for name, tensor in _tensors_of(module).items():
            if (stored := self._weights.get(name)) is None:
                continue
            self._used.add(name)
            if tensor not in self._filled and name in self._rows[1] and stored.shape[1:] == tensor.shape[1:]:
                rows, places = self._rows[1][name], {one: row for row, one in enumerate(self._rows[0][name])}
                kept = [row for row, one in enumerate(rows) if one in places]
                tensor[kept] = stored[[places[rows[row]] for row in kept]].to(tensor)
                if (new := [one for one in rows if one not in places]) and new not in reported:
                    reported.append(new)
                    say(f"{name}: kept {len(kept):,} rows, and started {len(new):,} afresh: {first_few(new, 20)}")
                self._filled.add(tensor)
            elif tensor not in self._filled and stored.shape == tensor.shape:
                self._filled.add(tensor.copy_(stored))

    def _check(self, module: nn.Module) -> None:
        lacking, state = self._needed - self._filled, module.state_dict(keep_vars=True)
        found = {name: self._weights.get(name) if tensor in lacking else tensor for name, tensor in state.items()}
        check_fit(module, {name: x for name, x in found.items() if x is not None}, self.path, stored_class(self.record))


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in only_weights(module.state_dict(keep_vars=True)).items() if isinstance(x, Tensor)}
