"""A network that decodes one token at a time, for a search."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.transformer.network.caches import SlotMemory, stacked_to_the_right
from lightning_models.transformer.network.encoder_decoder import TransformerNetwork
from lightning_models.transformer.network.layers import ACTIVATIONS, FIRST_POSITION, DecoderLayer
from lightning_models.transformer.text.vocabulary import PAD

_Function = Callable[[np.ndarray], np.ndarray]


class ModuleSteps:
    """Calls the network's modules, on any device. Every sentence must have equally many hypotheses."""

    def __init__(self, network: TransformerNetwork, source: Tensor) -> None:
        self._network, self._device, self._state = network, source.device, network.start(source)

    def logits(self, tokens: np.ndarray) -> Tensor:
        """From each hypothesis's newest token to [hypotheses, ids]."""
        states = self._network.decoder(kernels.on_device(tokens[:, None], self._device), self._state)
        logits: Tensor = self._network.output(states)
        return logits[:, 0].float().contiguous()

    def select(self, parents: np.ndarray, sentences: list[int] | None) -> None:
        """Go on with these hypotheses and, if some sentences are finished, only these sentences."""
        kept = None if sentences is None else kernels.on_device(sentences, self._device)
        self._state.select(kernels.on_device(parents, self._device), kept)


def _array(weight: Tensor) -> np.ndarray:
    return np.ascontiguousarray(weight.numpy(force=True))


def _norm(norm: nn.Module) -> _Function:
    if not isinstance(norm, nn.LayerNorm):
        return lambda states: states
    gain, shift, eps = _array(norm.weight), _array(norm.bias), norm.eps
    return lambda states: kernels.layer_norm(states, gain, shift, eps)


def _feed_forward(block: Any) -> _Function:
    expand, contract, name = block.expand.on_arrays(), block.contract.on_arrays(), block.activation

    def run(states: np.ndarray) -> np.ndarray:
        hidden = expand(states)
        if name == "relu":
            np.maximum(hidden, 0, out=hidden)
        else:
            hidden = ACTIVATIONS[name](torch.from_numpy(hidden)).numpy()
        changes: np.ndarray = contract(hidden)
        return changes

    return run


class _Listed(NamedTuple):
    """Keys and values, and for each row the slots of those that it attends to."""

    memory: SlotMemory
    slots: np.ndarray


class _Layer:
    """An encoder's or a decoder's layer over [tokens, dim]."""

    def __init__(self, layer: Any) -> None:
        own = layer.self_attention
        self._pre_norm, self._heads = layer.pre_norm, own.architecture.heads
        self._query_key_value, self._out = own.query_key_value.on_arrays(), own.out.on_arrays()
        self._own_norm, self._last_norm = _norm(layer.self_attention_norm), _norm(layer.feed_forward_norm)
        self._feed_forward = _feed_forward(layer.feed_forward)
        if isinstance(layer, DecoderLayer):
            cross, self._cross_norm = layer.cross_attention, _norm(layer.cross_attention_norm)
            self._query, self._cross_out = cross.query.on_arrays(), cross.out.on_arrays()
            self.read = cross.key_value.on_arrays()

    def __call__(self, states: np.ndarray, past: _Listed, source: _Listed | None = None) -> np.ndarray:
        """It adds the tokens to `past`, and may overwrite `states`."""
        pre_norm = self._pre_norm
        projected = self._query_key_value(self._own_norm(states) if pre_norm else states)
        past.memory.append(projected[:, states.shape[1] :])
        states += self._out(kernels.attend_listed(projected, past.memory.rows, past.slots, self._heads))
        states = states if pre_norm else self._own_norm(states)
        if source is not None:
            queries = self._query(self._cross_norm(states) if pre_norm else states)
            states += self._cross_out(kernels.attend_listed(queries, source.memory.rows, source.slots, self._heads))
            states = states if pre_norm else self._cross_norm(states)
        states += self._feed_forward(self._last_norm(states) if pre_norm else states)
        return states if pre_norm else self._last_norm(states)


class _Stack:
    def __init__(self, stack: Any) -> None:
        embedding, self.layers, self.norm = stack.embedding, [*map(_Layer, stack.layers)], _norm(stack.norm)
        self._tokens, self._scale = _array(embedding.tokens.weight), embedding.scale
        self._positions = _array(embedding.positions.weight)[FIRST_POSITION:]

    def embed(self, ids: np.ndarray, places: np.ndarray) -> np.ndarray:
        vectors: np.ndarray = self._tokens.take(ids, 0) * self._scale + self._positions.take(places, 0)
        return vectors


class ArraySteps:
    """What `ModuleSteps` gives for the stock network on a CPU, where torch's operators would cost more than their work.

    Sentences may differ in their number of hypotheses, and in how far they have come. Keys and values stay where they
    were written, so reordering the hypotheses moves only their lists of slots.
    """

    def __init__(self, encoder: _Stack, decoder: _Stack, output: _Function, first: int | None, source: Tensor) -> None:
        self._decoder, self._output, self._first = decoder, output, first
        is_real = (ids := source.numpy()) != PAD
        self._source_slots = np.where(is_real, is_real.cumsum().reshape(ids.shape) - 1, -1)
        states = encoder.embed(ids[is_real], is_real.cumsum(1)[is_real] - 1)
        slots = self._source_slots.repeat(is_real.sum(1), 0)
        for layer in encoder.layers:
            states = layer(states, _Listed(SlotMemory(), slots))
        states = encoder.norm(states)
        self._sources = [SlotMemory(layer.read(states)) for layer in decoder.layers]
        self._pasts = [SlotMemory() for _ in decoder.layers]
        self._lengths, self._slots = np.zeros(len(ids), int), self._source_slots[:, :0]

    def logits(self, tokens: np.ndarray) -> Tensor:
        if not self._slots.size and self._first is not None:
            tokens = np.full_like(tokens, self._first)
        used = len(self._pasts[0].rows)
        self._slots = np.concatenate([self._slots, np.arange(used, used + len(tokens))[:, None]], 1)
        states = self._decoder.embed(tokens, self._lengths)
        for layer, past, source in zip(self._decoder.layers, self._pasts, self._sources, strict=True):
            states = layer(states, _Listed(past, self._slots), _Listed(source, self._source_slots))
        self._lengths += 1
        return torch.from_numpy(self._output(self._decoder.norm(states)))

    def select(self, parents: np.ndarray, sentences: list[int] | None) -> None:
        self._slots, self._source_slots = self._slots.take(parents, 0), self._source_slots.take(parents, 0)
        self._lengths = self._lengths[parents]

    def take_over(self, other: "ArraySteps") -> None:
        """Add the hypotheses of `other` after these. Both have begun."""
        self._slots = _merged(self._pasts, self._slots, other._pasts, other._slots)
        self._source_slots = _merged(self._sources, self._source_slots, other._sources, other._source_slots)
        self._lengths = np.concatenate([self._lengths, other._lengths])


def _merged(ours: list[SlotMemory], slots: np.ndarray, others: list[SlotMemory], other_slots: np.ndarray) -> np.ndarray:
    """Copies what is still listed of `others` into `ours`, and gives the lists of both."""
    listed = other_slots[:, (other_slots >= 0).any(0)]
    kept = np.unique(listed[listed >= 0])
    moved = np.where(listed >= 0, len(ours[0].rows) + kept.searchsorted(listed), -1)
    for memory, other in zip(ours, others, strict=True):
        memory.append(other.rows[kept])
    return np.ascontiguousarray(stacked_to_the_right(slots, moved, -1))


class Stepper:
    """A network whose weights stand still. `start` encodes [sentences, length] ids for its decoder."""

    def __init__(self, network: TransformerNetwork) -> None:
        self.architecture = network.architecture
        self.start: Callable[[Tensor], ModuleSteps | ArraySteps] = partial(ModuleSteps, network)
        if kernels.is_eager_float32_on_cpu(next(network.parameters())) and not network.training and network.is_stock:
            stacks, first = (_Stack(network.encoder), _Stack(network.decoder)), network.decoder.start_token
            self.start = partial(ArraySteps, *stacks, network.output.on_arrays(), first)
