"""A batch's real tokens in one row, so that projections and feed-forward layers spend nothing on padding."""

from typing import NamedTuple

from torch import Tensor

from lightning_models import kernels
from lightning_models.transformer.text.vocabulary import PAD

_LEAST_PADDING = 0.03  # With less, the copies around attention cost as much as the products save.


class Packing(NamedTuple):
    places: Tensor
    """[tokens]: where each real one stands in the flattened batch."""
    rows: int
    length: int

    @classmethod
    def if_it_pays(cls, ids: Tensor) -> "Packing | None":
        """For [batch, length]. Counting tokens would make the host wait for a device, so only a CPU packs."""
        if kernels.runs_behind_host(ids.device) or kernels.is_traced():
            return None
        places = (ids != PAD).flatten().nonzero()[:, 0]
        return cls(places, *ids.shape) if 0 < len(places) <= (1 - _LEAST_PADDING) * ids.numel() else None


def pack(padded: Tensor, packing: Packing | None) -> Tensor:
    """[batch, length, ...] to [1, tokens, ...]."""
    return padded if packing is None else padded.flatten(0, 1).index_select(0, packing.places)[None]


def unpack(packed: Tensor, packing: Packing | None) -> Tensor:
    """The reverse, with zeros for padding."""
    if packing is None:
        return packed
    zeros = packed.new_zeros(packing.rows * packing.length, *packed.shape[2:])
    return zeros.index_add_(0, packing.places, packed.squeeze(0)).view(packing.rows, packing.length, *packed.shape[2:])
