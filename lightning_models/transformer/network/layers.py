"""Attention, the encoder and decoder layers, and the input embedding."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.transformer.network.architecture import Architecture
from lightning_models.transformer.network.caches import LayerCache
from lightning_models.transformer.network.packing import Packing, pack, unpack
from lightning_models.transformer.text.vocabulary import PAD

FIRST_POSITION = PAD + 1  # The originals count positions from the row after the padding's.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "gelu": kernels.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "swish": kernels.silu,
}


def token_embedding(size: int, dim: int) -> nn.Embedding:
    embedding = nn.Embedding(size, dim, padding_idx=PAD)
    nn.init.normal_(embedding.weight, std=dim**-0.5)
    nn.init.zeros_(embedding.weight[PAD])
    return embedding


def _sinusoids(rows: int, dim: int) -> Tensor:
    """[rows, dim]: all the sines, then all the cosines, then a zero if `dim` is odd."""
    half = dim // 2
    frequencies = torch.exp(torch.arange(half) * -(math.log(10000) / max(half - 1, 1)))
    angles = torch.arange(rows)[:, None] * frequencies
    table = F.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, dim % 2))
    table[PAD] = 0
    return table


def _marian_sinusoids(rows: int, dim: int) -> Tensor:
    """Marian counts from 0, and spaces its frequencies as the paper does."""
    frequencies = 10000.0 ** -(torch.arange(0, dim, 2, dtype=torch.float64) / dim)
    angles = torch.arange(rows - FIRST_POSITION)[:, None] * frequencies
    table = torch.cat([angles.sin(), angles.cos()[:, : dim // 2]], dim=1)
    return F.pad(table.float(), (0, 0, FIRST_POSITION, 0))


def position_table(kind: str, max_positions: int, dim: int) -> Tensor:
    """[max_positions + 2, dim], where the first token has row 2."""
    return (_marian_sinusoids if kind == "marian" else _sinusoids)(max_positions + FIRST_POSITION, dim)


class Sinusoids(nn.Module):
    """Fixed position vectors."""

    weight: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        table = position_table(architecture.positions, architecture.max_positions, architecture.dim)
        self.register_buffer("weight", table, persistent=False)

    def forward(self, places: Tensor) -> Tensor:
        return F.embedding(places, self.weight)


class InputEmbedding(nn.Module):
    """Scaled token vectors plus position vectors.

    `positions` takes places [batch, length] to [batch, length, dim], and may be None. A sentence's first token has
    place 2, and padding has 1.
    """

    def __init__(self, tokens: nn.Embedding, architecture: Architecture) -> None:
        super().__init__()
        self.dropout, self.max_positions = architecture.dropout, architecture.max_positions
        self.scale = architecture.dim**0.5 if architecture.variant.scale_embedding else 1.0
        self.positions: nn.Module | None = (
            token_embedding(self.max_positions + FIRST_POSITION, architecture.dim)
            if architecture.positions == "learned"
            else Sinusoids(architecture)
        )
        self.tokens = tokens

    def forward(self, ids: Tensor, start: int = 0, first: int | None = None) -> Tensor:
        """[batch, length], padded on either side, to [batch, length, dim].

        `start` tokens came before. The id `first` takes the first column's place, and is no padding.
        """
        if start + ids.shape[1] > self.max_positions:
            raise ValueError(f"{start + ids.shape[1]} tokens exceed max_positions ({self.max_positions}).")
        real = ids != PAD
        if first is not None:
            ids, real = F.pad(ids[:, 1:], (1, 0), value=first), F.pad(real[:, 1:], (1, 0), value=True)
        places = (real.cumsum(1) + start) * real + PAD
        vectors = self.tokens(ids)
        vectors = (
            vectors * self.scale if self.positions is None else self.positions(places).add(vectors, alpha=self.scale)
        )
        return kernels.dropout(vectors, self.dropout, self.training)


class _Attention(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.out = kernels.Linear(architecture.dim, architecture.dim, bias=architecture.attention_bias)
        nn.init.xavier_uniform_(self.out.weight)
        if architecture.attention_bias:
            nn.init.zeros_(self.out.bias)

    def _projection(self, parts: int, inputs: int | None = None) -> kernels.Linear:
        """`parts` projections stacked by rows, each initialised as if it stood alone."""
        dim = self.architecture.dim
        projection = kernels.Linear(inputs or dim, parts * dim, bias=self.architecture.attention_bias)
        for part in projection.weight.detach().chunk(parts):
            nn.init.xavier_uniform_(part, gain=2**-0.5)
        return projection

    def _heads(self, projected: Tensor) -> list[Tensor]:
        """[batch, length, parts * dim] to `parts` tensors of [batch, heads, length, head_dim]."""
        heads = self.architecture.heads
        parts = projected.unflatten(2, (-1, heads, self.architecture.dim // heads)).unbind(2)
        return [part.transpose(1, 2) for part in parts]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        """All are [rows, heads, length, head_dim], and so is the result. A subclass overrides this.

        In a search, self-attention gets the newest token's query, with the keys and values of all tokens so far.
        """
        dropout = self.architecture.attention_dropout if self.training else 0.0
        return kernels.attention(queries, keys, values, mask, dropout, causal)

    def _project(self, mixed: Tensor) -> Tensor:
        states: Tensor = self.out(mixed)
        return states


def _joined(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)


class SelfAttention(_Attention):
    """Attention within one sequence. In a decoder, each token sees only those before it and itself."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.query_key_value = self._projection(3)

    def forward(
        self,
        states: Tensor,
        mask: Tensor | None = None,
        cache: LayerCache | None = None,
        packing: Packing | None = None,
    ) -> Tensor:
        """Attend to the keys that `mask` allows or, given a decoder's `cache`, to the past."""
        queries, keys, values = self._heads(unpack(self.query_key_value(states), packing))
        causal = cache is not None and cache.keys is None
        if cache is not None:
            if cache.keys is not None and cache.values is not None:
                keys, values = torch.cat([cache.keys, keys], dim=2), torch.cat([cache.values, values], dim=2)
            cache.keys, cache.values = keys, values
        return self._project(pack(_joined(self.attend(queries, keys, values, mask, causal)), packing))


class CrossAttention(_Attention):
    """A decoder's attention to the encoder's states, whose width is `memory_dim`."""

    def __init__(self, architecture: Architecture, memory_dim: int) -> None:
        super().__init__(architecture)
        self.query = self._projection(1)
        self.key_value = self._projection(2, memory_dim)

    def read(self, memory: Tensor, packing: Packing | None = None) -> LayerCache:
        return LayerCache(*self._heads(unpack(self.key_value(memory), packing)))

    def forward(self, states: Tensor, mask: Tensor, cache: LayerCache, packing: Packing | None = None) -> Tensor:
        projected = unpack(self.query(states), packing)
        # A sentence's hypotheses become one sequence of queries, so its keys are never copied per beam.
        (queries,) = self._heads(projected.reshape(len(mask), -1, projected.shape[2]))
        mixed = _joined(self.attend(queries, cache.source_keys, cache.source_values, mask, False))
        return self._project(pack(mixed.reshape_as(projected), packing))


class FeedForward(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.expand = kernels.Linear(architecture.dim, architecture.ffn_dim)
        self.contract = kernels.Linear(architecture.ffn_dim, architecture.dim)
        self.dropout, self.activation = architecture.activation_dropout, architecture.variant.activation

    def forward(self, states: Tensor) -> Tensor:
        # Flat, since changing a view in place costs a copy. A hook may keep what it has seen, which must not change.
        hidden = self.expand(states.flatten(0, 1))
        hidden = ACTIVATIONS[self.activation](hidden if kernels.is_stock(self.expand) else hidden.clone())
        change: Tensor = self.contract(kernels.dropout(hidden, self.dropout, self.training))
        return change.view_as(states)


class _Layer(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.pre_norm = architecture.norm == "pre"
        self.dropout = architecture.dropout
        self.self_attention = SelfAttention(architecture)
        self.self_attention_norm = nn.LayerNorm(architecture.dim)
        self.feed_forward = FeedForward(architecture)
        self.feed_forward_norm = nn.LayerNorm(architecture.dim)

    def _residual(
        self, states: Tensor, norm: Callable[[Tensor], Tensor], block: Callable[..., Tensor], *context: object
    ) -> Tensor:
        change = block(norm(states) if self.pre_norm else states, *context)
        states = states + kernels.dropout(change, self.dropout, self.training)
        return states if self.pre_norm else norm(states)


class EncoderLayer(_Layer):
    def forward(self, states: Tensor, mask: Tensor, packing: Packing | None = None) -> Tensor:
        states = self._residual(states, self.self_attention_norm, self.self_attention, mask, None, packing)
        return self._residual(states, self.feed_forward_norm, self.feed_forward)


class DecoderLayer(_Layer):
    def __init__(self, architecture: Architecture, memory_dim: int) -> None:
        super().__init__(architecture)
        self.cross_attention = CrossAttention(architecture, memory_dim)
        self.cross_attention_norm = nn.LayerNorm(architecture.dim)

    def forward(self, states: Tensor, source_mask: Tensor, cache: LayerCache, packing: Packing | None = None) -> Tensor:
        states = self._residual(states, self.self_attention_norm, self.self_attention, None, cache, packing)
        states = self._residual(states, self.cross_attention_norm, self.cross_attention, source_mask, cache, packing)
        return self._residual(states, self.feed_forward_norm, self.feed_forward)
