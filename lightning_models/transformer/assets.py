"""What a Transformer takes from its data: a vocabulary, and the directions that it is trained in."""

import torch
from torch import Tensor

from lightning_models.checkpoints.fine_tuning import RowNames
from lightning_models.core.reporting import first_few
from lightning_models.core.shipped import Assets
from lightning_models.transformer.batch import ParallelData
from lightning_models.transformer.text.directions import Direction, Directions, tag_symbol
from lightning_models.transformer.text.vocabulary import Vocabulary


def assets_for(vocabulary: Vocabulary, data: ParallelData) -> Assets:
    """The vocabulary gets an id for each of the data's tags."""
    tags = [tag_symbol(one.tag) for one in data.directions if one.tag]
    assets: Assets = {"vocabulary": vocabulary.with_tags(tags).to_plain(), "languages": list(data.languages)}
    return assets | {"directions": [*map(list, data.directions)]} if tags or len(data.directions) > 1 else assets


def directions_in(assets: Assets) -> Directions:
    trained = [Direction(*one) for one in assets.get("directions") or filter(None, [assets["languages"]])]
    return Directions(Vocabulary.from_plain(assets["vocabulary"]), trained)


def described(assets: Assets) -> dict[str, str]:
    vocabulary = (directions := directions_in(assets)).vocabulary
    sizes = f"{len(vocabulary.source_symbols):,} source and {len(vocabulary.target_symbols):,} target tokens"
    languages = first_few(directions.trained) or "not recorded"
    if tokens := vocabulary.language_symbols.get("source"):
        languages += f", with tokens for {first_few([*tokens], 5)}"
    return {"languages": languages, "vocabulary": sizes}


def row_names(assets: Assets) -> RowNames:
    vocabulary = Vocabulary.from_plain(assets["vocabulary"])
    targets = ("network.decoder.embedding.tokens.weight", "network.output.weight", "network.output.bias")
    sources = {"network.encoder.embedding.tokens.weight": vocabulary.source_symbols}
    return sources | dict.fromkeys(targets, vocabulary.target_symbols)


def grown(weights: dict[str, Tensor], larger: dict[str, Tensor]) -> dict[str, Tensor]:
    """With rows for new tokens. Each starts as the mean of the others, which disturbs a trained model least."""
    means = {name: x.mean(0, keepdim=True) for name, x in weights.items() if x.shape != larger[name].shape}
    more = {name: mean.repeat_interleave(len(larger[name]) - len(weights[name]), 0) for name, mean in means.items()}
    return weights | {name: torch.cat([weights[name], rows]) for name, rows in more.items()}
