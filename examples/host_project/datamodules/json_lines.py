import json
from pathlib import Path
from typing import Any

from lightning_models.datamodules import TransformerDataModule


class JsonLinesDataModule(TransformerDataModule):
    """Sentence pairs from a file with one JSON object a line.

    Args:
        records: The file. Each object has the keys `en` and `de`.
    """

    def __init__(self, records: str, **settings: Any) -> None:
        with Path(records).open(encoding="utf-8") as lines:
            pairs = [(record["en"], record["de"]) for record in map(json.loads, lines)]
        super().__init__(train_pairs=pairs, **settings)
