"""The encoder-decoder as a plain `nn.Module`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.errors import InputError
from lightning_models.transformer.network.architecture import Architecture
from lightning_models.transformer.network.caches import LayerCache, ListedCache
from lightning_models.transformer.network.layers import (
    CrossAttention,
    DecoderLayer,
    EncoderLayer,
    InputEmbedding,
    token_embedding,
)
from lightning_models.transformer.network.packing import Packing, pack
from lightning_models.transformer.text.vocabulary import BOS, PAD

_OTHER_STARTS = {"bos": BOS, "pad": PAD}


@dataclass
class DecoderState:
    """The encoded sources, and the keys and values of the target tokens decoded so far."""

    source_mask: Tensor  # [sentences, 1, 1, source length]
    layers: Sequence[LayerCache | ListedCache]
    length: int = 0
    leads: Tensor | None = None
    """[hypotheses, 1]: how many tokens more than `length` each has, once another batch has joined."""

    def select(self, hypotheses: Tensor, sentences: Tensor | None = None) -> None:
        """Go on with these rows of hypotheses and, if some sentences are finished, only these sentences."""
        for cache in self.layers:
            cache.select(hypotheses, sentences)
        if sentences is not None:
            self.source_mask = self.source_mask[sentences]
        if self.leads is not None:
            self.leads = self.leads[hypotheses]

    @property
    def can_take_over(self) -> bool:
        return all(isinstance(cache, ListedCache) for cache in self.layers)

    def take_over(self, other: "DecoderState", leads: Tensor) -> None:
        """Add the rows of `other` after these. `leads` are those of all rows."""
        for ours, theirs in zip(self.layers, other.layers, strict=True):
            cast(ListedCache, ours).take_over(cast(ListedCache, theirs))
        masks = self.source_mask, other.source_mask
        length = max(mask.shape[3] for mask in masks)
        self.source_mask = torch.cat([F.pad(mask, (0, length - mask.shape[3])) for mask in masks])
        self.leads = leads


def _key_mask(ids: Tensor) -> Tensor:
    return (ids != PAD)[:, None, None, :]


class _Stack(nn.Module):
    side: str

    def __init__(self, tokens: nn.Embedding, layers: list[nn.Module], architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.embedding = InputEmbedding(tokens, architecture)
        self.layers = nn.ModuleList(layers)
        has_norm = architecture.norm == "pre" and architecture.final_norm in ("both", self.side)
        self.norm = nn.LayerNorm(architecture.dim) if has_norm else nn.Identity()


class Encoder(_Stack):
    side = "encoder"

    def forward(self, source: Tensor, packing: Packing | None = None) -> Tensor:
        """[batch, source length] ids, padded on either side, to [batch, source length, dim], or that packed."""
        states, mask = pack(self.embedding(source), packing), _key_mask(source)
        for layer in self.layers:
            states = layer(states, mask, packing)
        return cast(Tensor, self.norm(states))


class Decoder(_Stack):
    side = "decoder"

    def forward(self, previous: Tensor, state: DecoderState, packing: Packing | None = None) -> Tensor:
        """[rows, length] ids to [rows, length, dim]. After the first call on a `state`, the length is 1."""
        first = None if state.length else _OTHER_STARTS.get(self.architecture.variant.start_token)
        states = pack(self.embedding(previous, state.length, first, state.leads), packing)
        for layer, cache in zip(self.layers, state.layers, strict=True):
            states = layer(states, state.source_mask, cache, packing)
        state.length += previous.shape[1]
        return cast(Tensor, self.norm(states))


class TransformerNetwork(nn.Module):
    """The Transformer of Vaswani et al. (2017), as fairseq and Marian compute it."""

    def __init__(self, architecture: Architecture, source_size: int, target_size: int) -> None:
        super().__init__()
        self.architecture = architecture
        dim, tying, decoding = architecture.dim, architecture.tie_embeddings, architecture.of_decoder()
        if tying == "all" and source_size != target_size:
            raise InputError(
                f"tie_embeddings 'all' needs one vocabulary, but the source has {source_size} ids "
                f"and the target {target_size}. Use 'decoder' or 'none'."
            )
        source_tokens = token_embedding(source_size, dim)
        target_tokens = source_tokens if tying == "all" else token_embedding(target_size, decoding.dim)
        encoder_layers: list[nn.Module] = [EncoderLayer(architecture) for _ in range(architecture.encoder_layers)]
        decoder_layers: list[nn.Module] = [DecoderLayer(decoding, dim) for _ in range(architecture.decoder_layers)]
        self.encoder = Encoder(source_tokens, encoder_layers, architecture)
        self.decoder = Decoder(target_tokens, decoder_layers, decoding)
        self.output = kernels.Linear(decoding.dim, target_size, bias=architecture.variant.output_bias)
        if architecture.variant.output_bias:
            nn.init.zeros_(self.output.bias)
        if tying == "none":
            nn.init.normal_(self.output.weight, std=decoding.dim**-0.5)
        else:
            self.output.weight = cast(nn.Parameter, target_tokens.weight)

    def _cross_attentions(self) -> list[CrossAttention]:
        return [cast(DecoderLayer, layer).cross_attention for layer in self.decoder.layers]

    def start(self, source: Tensor, packing: Packing | None = None) -> DecoderState:
        """Encode [batch, source length] ids for the decoder."""
        memory = self.encoder(source, packing)
        return DecoderState(_key_mask(source), [one.read(memory, packing) for one in self._cross_attentions()])

    def start_search(self, source: Tensor) -> DecoderState:
        """As `start`, for a decoder that gets one token at a time, and no gradient."""
        is_tuned = kernels.is_eager_float32_on_cpu(next(self.parameters())) and kernels.is_stock(self.decoder)
        if self.training or not is_tuned:  # The tuned caches do the attention themselves.
            return self.start(source)
        memory, heads = self.encoder(source), self.decoder.architecture.heads
        caches = [ListedCache(one.key_value(memory), source != PAD, heads) for one in self._cross_attentions()]
        return DecoderState(_key_mask(source), caches)

    def features(self, source: Tensor, previous: Tensor) -> Tensor:
        """The decoder's states before the output projection: [batch, target length, dim]."""
        states: Tensor = self.decoder(previous, self.start(source))
        return states

    def forward(self, source: Tensor, previous: Tensor) -> Tensor:
        """Logits [batch, target length, target ids]. `previous` is `</s>` and then the target, padded on the right."""
        return cast(Tensor, self.output(self.features(source, previous)))
