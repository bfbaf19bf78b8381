"""What a model gathers over each validation or test set: its metrics, and samples for people to look at."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np
from torch import nn
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from lightning_models.core.distributed import from_all_ranks, rank_and_count
from lightning_models.core.framework import LightningModule


@dataclass(frozen=True)
class Sound:
    """Mono samples in [-1, 1]. One that `is_fixed` is the same at every step, so its file is not named by the step."""

    samples: np.ndarray
    rate: int
    is_fixed: bool = False


@dataclass
class Samples:
    """What a run's report and sample writer show of one set, beside its logged scores.

    Attributes:
        notes: What must be quoted with the scores, such as a metric's signature.
        preview: A few results as text.
        predictions: One line for each item, in input order.
        keep_predictions: Whether they are saved even if nobody asks.
        sounds: Results to listen to, by names that are fit for files.
        images: Likewise, functions that draw [height, width, 3] bytes. They are called only if the image is kept.
    """

    notes: dict[str, str] = field(default_factory=dict)
    preview: str = ""
    predictions: list[str] = field(default_factory=list)
    keep_predictions: bool = False
    sounds: dict[str, Sound] = field(default_factory=dict)
    images: dict[str, Callable[[], np.ndarray]] = field(default_factory=dict)

    @cached_property
    def drawn(self) -> dict[str, np.ndarray]:
        return {label: draw() for label, draw in self.images.items()}


class SetResults(nn.Module):
    """One set's `metrics`, its `outputs` by item number, and its `samples`."""

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        super().__init__()
        self.metrics: Any = nn.ModuleDict(metrics)
        self.start("val", None)

    def start(self, prefix: str, loader: Any) -> None:
        self.prefix, self.samples, self.outputs = prefix, Samples(), dict[int, Any]()
        sampler = getattr(loader, "sampler", None)
        self._seen, self._size = 0, len(sampler.dataset) if isinstance(sampler, DistributedSampler) else None  # type: ignore[arg-type]
        for metric in self.metrics.values():
            metric.reset()

    @property
    def stage(self) -> str:
        return self.prefix.partition("/")[0]

    def number_items(self, count: int) -> tuple[list[int], int]:
        """Numbers for the next items of a user's own loader, and how many of them come for the first time.

        A `DistributedSampler` deals items out in turn, and starts over to even out the ranks.
        """
        rank, ranks = rank_and_count()
        places = range(self._seen * ranks + rank, (self._seen + count) * ranks, ranks)
        self._seen, size = self._seen + count, self._size or places.stop
        return [place % size for place in places], sum(place < size for place in places)

    def gather_outputs(self) -> list[Any]:
        """Those of all ranks, once each and in order. The ranks must call this together."""
        shares, self.outputs = from_all_ranks(self.outputs), {}
        merged = {number: output for share in reversed(shares) for number, output in share.items()}
        return [merged[number] for number in sorted(merged)]

    def log(self, module: LightningModule, name: str | None = None, metric: Metric | None = None) -> None:
        """Log all metrics, or one `metric` as `name`. Lightning computes and resets them at the end of the set."""
        for label, one in self.metrics.items() if metric is None else [(name, metric)]:
            module.log(f"{self.prefix}/{label}", one, add_dataloader_idx=False, metric_attribute=label)


class Evaluation(nn.Module):
    """A copy of `metrics` for each loader. The first is logged as `val/<score>`, others as `val/<set>/<score>`."""

    def __init__(self, **metrics: Metric) -> None:
        super().__init__()
        self.sets = nn.ModuleList([SetResults(metrics)])

    def __getitem__(self, dataloader_idx: int) -> SetResults:
        return cast(SetResults, self.sets[dataloader_idx])

    def __iter__(self) -> Iterator[SetResults]:
        return cast(Iterator[SetResults], iter(self.sets))

    def start(self, stage: str, loaders: Any) -> None:
        if not isinstance(loaders, Mapping):
            loaders = dict(enumerate(loaders if isinstance(loaders, Sequence) else [loaders]))
        del self.sets[1:]
        for index, (name, loader) in enumerate(loaders.items()):
            if index:
                self.sets.append(copy.deepcopy(self[0]))
            self[index].start(f"{stage}/{name}" if index else stage, loader)


def evaluations_of(module: LightningModule) -> list[Evaluation]:
    return [child for child in module.children() if isinstance(child, Evaluation)]


def start_evaluations(module: LightningModule) -> None:
    """Ready them for the pass that the Trainer is beginning."""
    stage = "test" if module.trainer.testing else "predict" if module.trainer.predicting else "val"
    for evaluation in evaluations_of(module):
        evaluation.start(stage, getattr(module.trainer, f"{stage}_dataloaders"))


def samples_of(module: LightningModule) -> dict[str, Samples]:
    """By the prefix of each set's scores."""
    return {results.prefix: results.samples for evaluation in evaluations_of(module) for results in evaluation}
