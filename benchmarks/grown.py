"""A trained Transformer grown to OPUS-MT's size, after Net2Net (Chen et al., 2016).

It takes that size's work for each token, and still gives the small model's probabilities. Random weights have no likely
tokens, and a CPU would need days to train so large a network until it had.
"""

from dataclasses import asdict, replace

import torch
from torch import Tensor

from lightning_models import Transformer
from lightning_models.checkpoints.loading import with_weights
from lightning_models.transformer import TransformerNetwork, Vocabulary

_DIM, _FFN_DIM, _HEADS, _LAYERS, _IDS = 512, 2048, 8, 6, 58_000
_QUIET, _UNLIKELY = 1e-3, -20.0  # The scale of what the added layers add, and the logit of the added ids.


def _widened(small: TransformerNetwork) -> dict[str, Tensor]:
    """Each unit is copied, and the weights that read it are shared among its copies."""
    sizes, head, weights = small.architecture, _DIM // _HEADS, {}
    own_head, shrink = sizes.dim // sizes.heads, (sizes.dim / _DIM) ** 0.5
    if sizes.norm != "pre" or sizes.tie_embeddings != "all" or head % own_head or _HEADS % sizes.heads:
        raise SystemExit(f"Growing needs pre-norm, tied embeddings, and heads that divide {_HEADS} of width {head}.")
    states, inner = torch.arange(_DIM) % sizes.dim, torch.arange(_FFN_DIM) % sizes.ffn_dim
    heads = (torch.arange(_HEADS)[:, None] % sizes.heads * own_head + torch.arange(head) % own_head).flatten()
    rows = {"expand": inner, "query": heads} | {
        name: torch.cat([heads + part * sizes.dim for part in range(parts)])
        for name, parts in (("key_value", 2), ("query_key_value", 3))
    }
    for name, weight in small.state_dict().items():
        layer = name.split(".")[-2]
        if layer in ("tokens", "output"):  # The embedding's own scale grows with the width.
            weights[name] = weight[:, states] * shrink
            continue
        weights[name] = weight = weight[rows.get(layer, states)]
        if weight.dim() == 2:
            columns = {"out": heads, "contract": inner}.get(layer, states)
            weights[name] = weight[:, columns] / columns.bincount()[columns]
        if layer.startswith("query"):
            weights[name][:_DIM] *= (own_head / head) ** 0.5
        if name.startswith("decoder.norm"):
            weights[name] *= shrink
    positions = small.encoder.embedding.positions.weight[:, states]
    return weights | {f"{side}.embedding.positions.weight": positions for side in ("encoder", "decoder")}


def grown(model: Transformer) -> Transformer:
    """It has the same search, and takes the same ids."""
    torch.manual_seed(0)
    depths = {"encoder_layers": _LAYERS, "decoder_layers": _LAYERS}
    sizes = replace(model.architecture, dim=_DIM, ffn_dim=_FFN_DIM, heads=_HEADS, positions="learned", **depths)
    sizes = replace(sizes, variant=replace(sizes.variant, output_bias=True))
    weights, symbols = TransformerNetwork(sizes, _IDS, _IDS).state_dict(), model.vocabulary.source_symbols
    for name, weight in weights.items():
        if name.split(".")[-2] in ("out", "contract"):
            weight *= _QUIET
    for name, weight in _widened(model.network).items():
        weights[name][: len(weight)] = weight
    weights["output.bias"][len(symbols) :] = _UNLIKELY
    symbols = [*symbols, *(f"<unused {number}>" for number in range(len(symbols), _IDS))]
    assets = {"vocabulary": Vocabulary(symbols, symbols).to_plain(), "languages": None}
    weights = {f"network.{name}": weight for name, weight in weights.items()}
    return with_weights(Transformer, asdict(sizes) | asdict(model.search), assets, weights, "")
