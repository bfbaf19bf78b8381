"""The encoder-decoder as a plain `nn.Module`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.errors import InputError
from lightning_models.transformer.network.architecture import Architecture
from lightning_models.transformer.network.caches import LayerCache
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
    layers: Sequence[LayerCache]
    length: int = 0

    def select(self, hypotheses: Tensor, sentences: Tensor | None = None) -> None:
        """Go on with these rows of hypotheses and, if some sentences are finished, only these sentences."""
        for cache in self.layers:
            cache.select(hypotheses, sentences)
        if sentences is not None:
            self.source_mask = self.source_mask[sentences]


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

    @property
    def start_token(self) -> int | None:
        """The id whose vector stands for the `</s>` that every target begins with, if it is another."""
        return _OTHER_STARTS.get(self.architecture.variant.start_token)

    def forward(self, previous: Tensor, state: DecoderState, packing: Packing | None = None) -> Tensor:
        """[rows, length] ids to [rows, length, dim]. After the first call on a `state`, the length is 1."""
        first = None if state.length else self.start_token
        states = pack(self.embedding(previous, state.length, first), packing)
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
        self._built_of = self._parts()

    def _parts(self) -> list[tuple[type, str]]:
        return [(type(part), part.extra_repr()) for part in kernels.parts_of(self)]

    @property
    def is_stock(self) -> bool:
        """Whether it has the parts that it was built with and no hook, so that other code may run its weights."""
        parts = self._parts()
        pairs = zip(parts, self._built_of, strict=False)
        is_same = all(issubclass(kind, first) and text == own for (kind, text), (first, own) in pairs)
        return len(parts) == len(self._built_of) and is_same and kernels.is_stock(self)

    def _cross_attentions(self) -> list[CrossAttention]:
        return [cast(DecoderLayer, layer).cross_attention for layer in self.decoder.layers]

    def start(self, source: Tensor, packing: Packing | None = None) -> DecoderState:
        """Encode [batch, source length] ids for the decoder."""
        memory = self.encoder(source, packing)
        return DecoderState(_key_mask(source), [one.read(memory, packing) for one in self._cross_attentions()])

    def features(self, source: Tensor, previous: Tensor) -> Tensor:
        """The decoder's states before the output projection: [batch, target length, dim]."""
        states: Tensor = self.decoder(previous, self.start(source))
        return states

    def forward(self, source: Tensor, previous: Tensor) -> Tensor:
        """Logits [batch, target length, target ids]. `previous` is `</s>` and then the target, padded on the right."""
        return cast(Tensor, self.output(self.features(source, previous)))
