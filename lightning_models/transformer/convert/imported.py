"""What the readers of other programs' translators give."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_models.transformer.text.vocabulary import Vocabulary


@dataclass
class Imported:
    """Another program's model in our terms."""

    settings: dict[str, Any]
    weights: dict[str, Tensor]
    vocabulary: Vocabulary
    languages: list[str] | None

    @property
    def assets(self) -> dict[str, Any]:
        return {"vocabulary": self.vocabulary.to_plain(), "languages": self.languages}
