"""Our Transformer as one of Hugging Face's: M2M100 is fairseq's pre-norm model, and Marian has the post-norm one."""

import re
from typing import Any

import torch

from lightning_models.core.extras import require
from lightning_models.transformer import TransformerNetwork
from lightning_models.transformer.text.vocabulary import BOS, EOS, PAD

_NAMES = {
    r"^(\w+coder)\.embedding\.tokens": r"\1.embed_tokens",
    r"^(\w+coder)\.norm": r"\1.layer_norm",
    "feed_forward_norm": "final_layer_norm",
    r"feed_forward\.expand": "fc1",
    r"feed_forward\.contract": "fc2",
    "self_attention": "self_attn",
    "cross_attention": "encoder_attn",
    "attn_norm": "attn_layer_norm",
    r"\.out\.": ".out_proj.",
}
_JOINED = {"query_key_value": "qkv", "key_value": "kv", "query": "q"}


def in_transformers(network: TransformerNetwork) -> Any:
    sizes, transformers = network.architecture, require("transformers", "bench")
    if (sizes.tie_embeddings, sizes.final_norm, sizes.positions) != ("all", "both", "sinusoidal"):
        raise SystemExit("The comparison needs tied embeddings, sinusoidal positions, and both final norms or none.")
    config = (transformers.M2M100Config if sizes.norm == "pre" else transformers.MarianConfig)(
        vocab_size=len(network.output.weight),
        d_model=sizes.dim,
        encoder_layers=sizes.encoder_layers,
        decoder_layers=sizes.decoder_layers,
        **{f"{side}_ffn_dim": sizes.ffn_dim for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": sizes.heads for side in ("encoder", "decoder")},
        max_position_embeddings=sizes.max_positions,
        activation_function="relu",
        scale_embedding=True,
        bos_token_id=BOS,
        pad_token_id=PAD,
        eos_token_id=EOS,
        decoder_start_token_id=EOS,
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    theirs = model.model.state_dict()
    for name, weight in network.state_dict().items():
        for old, new in _NAMES.items():
            name = re.sub(old, new, name)
        if match := re.fullmatch(rf"(.*)\.({'|'.join(_JOINED)})\.(\w+)", name):
            for letter, part in zip(_JOINED[match[2]], torch.split(weight, sizes.dim), strict=True):
                theirs[f"{match[1]}.{letter}_proj.{match[3]}"].copy_(part)
        elif name != "output.weight":
            theirs[name].copy_(weight)
    for side in ("encoder", "decoder") if sizes.norm == "post" else ():
        theirs[f"{side}.embed_positions.weight"].copy_(network.encoder.embedding.positions.weight[PAD + 1 :])
    return model
