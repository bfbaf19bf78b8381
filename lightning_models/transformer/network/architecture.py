"""The sizes and variants of the network, and the originals' named presets."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lightning_models.core.settings import check_choices, check_range
from lightning_models.errors import InputError

Norm = Literal["post", "pre"]
FinalNorm = Literal["both", "encoder", "decoder", "none"]
Tying = Literal["none", "decoder", "all"]
Positions = Literal["sinusoidal", "learned", "marian"]
Preset = Literal[
    "transformer",
    "transformer_wmt_en_de",
    "transformer_iwslt_de_en",
    "transformer_vaswani_wmt_en_de_big",
    "transformer_vaswani_wmt_en_fr_big",
    "transformer_wmt_en_de_big",
    "transformer_wmt_en_de_big_t2t",
]


@dataclass(frozen=True)
class Variant:
    """Where published models depart from the paper. Importing one sets these.

    Args:
        activation: The function inside the feed-forward blocks.
        scale_embedding: Multiply token vectors by the root of their width.
        output_bias: Add a bias to the logits.
        start_token: Whose vector the decoder starts from. Marian's is `pad`.
        decoder_dim: The decoder's width, if it is not `dim`.
        decoder_ffn_dim: The decoder's inner width, if it is not `ffn_dim`.
        decoder_heads: The decoder's attention heads, if they are not `heads`.
    """

    activation: Literal["relu", "gelu", "gelu_tanh", "swish"] = "relu"
    scale_embedding: bool = True
    output_bias: bool = False
    start_token: Literal["eos", "bos", "pad"] = "eos"
    decoder_dim: int | None = None
    decoder_ffn_dim: int | None = None
    decoder_heads: int | None = None

    def __post_init__(self) -> None:
        check_choices(self)
        check_range(self, "decoder_dim", "decoder_ffn_dim", "decoder_heads", low=1)


@dataclass(frozen=True)
class Architecture:
    """Everything about the network but its vocabulary. The defaults are the paper's base model."""

    dim: int = 512
    ffn_dim: int = 2048
    heads: int = 8
    encoder_layers: int = 6
    decoder_layers: int = 6
    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    norm: Norm = "post"
    final_norm: FinalNorm = "both"
    tie_embeddings: Tying = "none"
    positions: Positions = "sinusoidal"
    max_positions: int = 1024
    attention_bias: bool = True
    variant: Variant = field(default_factory=Variant)

    def __post_init__(self) -> None:
        check_choices(self)
        check_range(self, "dim", "ffn_dim", "heads", "encoder_layers", "decoder_layers", low=1)
        check_range(self, "max_positions", low=2, below=(1 << 16) + 1)
        check_range(self, "dropout", "attention_dropout", "activation_dropout", low=0, below=1)
        if self.norm == "post" and self.final_norm != "both":
            raise InputError("final_norm is for norm 'pre', since after 'post' no stack has one. Leave it out.")
        if self.dim % self.heads:
            raise InputError(f"dim ({self.dim}) must be a multiple of heads ({self.heads}). Change one of them.")
        dim, heads = self.variant.decoder_dim or self.dim, self.variant.decoder_heads or self.heads
        if dim % heads:
            raise InputError(f"The decoder's width ({dim}) must be a multiple of its heads ({heads}). Change one.")
        if dim != self.dim and self.tie_embeddings == "all":
            raise InputError("tie_embeddings 'all' needs one width, but variant.decoder_dim differs. Use 'decoder'.")

    def of_decoder(self) -> "Architecture":
        """With the decoder's sizes in place of the encoder's."""
        own = self.variant
        sizes: dict[str, Any] = {"dim": own.decoder_dim, "ffn_dim": own.decoder_ffn_dim, "heads": own.decoder_heads}
        return replace(self, **{name: size for name, size in sizes.items() if size is not None})

    @classmethod
    def from_preset(cls, preset: Preset, **changes: Any) -> "Architecture":
        """A preset, with each change that is not None applied."""
        if preset not in PRESETS:
            raise InputError(f"There is no preset {preset!r}. Choose from: {', '.join(PRESETS)}.")
        return replace(PRESETS[preset], **{name: value for name, value in changes.items() if value is not None})


_BIG = Architecture(dim=1024, ffn_dim=4096, heads=16, dropout=0.3)
PRESETS: dict[Preset, Architecture] = {
    "transformer": Architecture(),
    "transformer_wmt_en_de": Architecture(),
    "transformer_iwslt_de_en": Architecture(ffn_dim=1024, heads=4),
    "transformer_vaswani_wmt_en_de_big": _BIG,
    "transformer_vaswani_wmt_en_fr_big": replace(_BIG, dropout=0.1),
    "transformer_wmt_en_de_big": replace(_BIG, attention_dropout=0.1),
    "transformer_wmt_en_de_big_t2t": replace(_BIG, attention_dropout=0.1, activation_dropout=0.1, norm="pre"),
}
