from typing import Any

import torch

from lightning_models import Transformer
from lightning_models.transformer import Pairs

UNKNOWN = 3  # The ids before it are <s>, <pad> and </s>.


class WordDropoutTransformer(Transformer):
    """A Transformer that learns to cope with unknown words.

    Args:
        word_dropout: The share of the source tokens that training replaces with <unk>.
    """

    def __init__(self, word_dropout: float = 0.1, **settings: Any) -> None:
        super().__init__(**settings)
        self.word_dropout = word_dropout

    def training_step(self, batch: Pairs, batch_idx: int) -> torch.Tensor:
        # Torch's generator is seeded for each batch, so this resumes exactly too.
        is_dropped = (torch.rand(batch.source.shape, device=self.device) < self.word_dropout) & (batch.source > UNKNOWN)
        return super().training_step(batch._replace(source=batch.source.masked_fill(is_dropped, UNKNOWN)), batch_idx)
