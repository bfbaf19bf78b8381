"""`torch.nn.Transformer` with the weights of our post-norm network, and its dropout in the same places."""

import re

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models.transformer import TransformerNetwork
from lightning_models.transformer.batch import Pairs
from lightning_models.transformer.text.vocabulary import PAD

_NAMES = {
    r"self_attention\.query_key_value\.": "self_attn.in_proj_",
    r"self_attention\.out": "self_attn.out_proj",
    r"cross_attention\.out": "multihead_attn.out_proj",
    r"feed_forward\.expand": "linear1",
    r"feed_forward\.contract": "linear2",
    "self_attention_norm": "norm1",
    "cross_attention_norm": "norm2",
    r"(encoder.*)feed_forward_norm": r"\1norm2",
    "feed_forward_norm": "norm3",
}


class StockTransformer(nn.Module):
    def __init__(self, network: TransformerNetwork) -> None:
        super().__init__()
        sizes, self.embedding = network.architecture, network.encoder.embedding
        layers = sizes.encoder_layers, sizes.decoder_layers
        self.core = nn.Transformer(sizes.dim, sizes.heads, *layers, sizes.ffn_dim, sizes.dropout, batch_first=True)
        self.core.encoder.norm = self.core.decoder.norm = None
        for layer in (*self.core.encoder.layers, *self.core.decoder.layers):
            layer.dropout.p = layer.self_attn.dropout = getattr(layer, "multihead_attn", layer.self_attn).dropout = 0.0
        theirs = self.core.state_dict()
        for name, weight in network.state_dict().items():
            if match := re.fullmatch(r"(.*)cross_attention\.(query|key_value)\.(\w+)", name):
                rows = slice(sizes.dim) if match[2] == "query" else slice(sizes.dim, None)
                theirs[f"{match[1]}multihead_attn.in_proj_{match[3]}"][rows] = weight
            elif ".layers." in name:
                for old, new in _NAMES.items():
                    name = re.sub(old, new, name)
                theirs[name].copy_(weight)

    def _embedded(self, ids: Tensor) -> Tensor:
        tokens, positions = self.embedding.tokens(ids), self.embedding.positions.weight[PAD + 1 :][: ids.shape[1]]
        return F.dropout(tokens * tokens.shape[2] ** 0.5 + positions, self.embedding.dropout, self.training)

    def forward(self, pairs: Pairs, smoothing: float) -> Tensor:
        """The mean loss."""
        future = nn.Transformer.generate_square_subsequent_mask(pairs.target.shape[1], pairs.target.device)
        masks = dict.fromkeys(("src_key_padding_mask", "memory_key_padding_mask"), pairs.source == PAD)
        states = self.core(
            self._embedded(pairs.source), self._embedded(pairs.previous), tgt_mask=future, tgt_is_causal=True, **masks
        )
        logits = F.linear(states, self.embedding.tokens.weight)
        return F.cross_entropy(
            logits.flatten(0, 1), pairs.target.flatten(), ignore_index=PAD, label_smoothing=smoothing
        )
