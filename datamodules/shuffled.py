"""Training batches of a fixed number of items in random order."""

import numpy as np

from lightning_models.core.reporting import say


class ShuffledBatches:
    """A subclass gives `load`. The items that do not fill a last batch sit the epoch out, and differ each time."""

    def __init__(self, items: int, batch_size: int) -> None:
        self.items, self.batch_size = items, min(batch_size, items)
        self.doubling_limit = items // 2 + 1
        """The smallest batch size whose double is more than there are."""
        if items < batch_size:
            say(f"The batch shrinks from {batch_size:,} to {items:,}, since there are no more training items.")

    def __len__(self) -> int:
        return self.items // self.batch_size

    def plan(self, random: np.random.Generator) -> np.ndarray:
        """[batches, batch_size] item numbers."""
        order = random.permutation(self.items).astype(np.int32)
        return order[: len(self) * self.batch_size].reshape(len(self), self.batch_size)
