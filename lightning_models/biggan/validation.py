"""Scoring a BigGAN: its validation and test hooks, and `score`."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_models.biggan import sampling
from lightning_models.biggan.batch import Draws, ImageData, Images
from lightning_models.biggan.inference import BigGANInference
from lightning_models.biggan.scores.extractors import Extractor
from lightning_models.biggan.scores.features import Features, score_name, shipped_extractor
from lightning_models.biggan.scores.images import score_images
from lightning_models.biggan.sheets import nearest_to_fixed_samples, progress_sheets
from lightning_models.core.distributed import all_ranks_together, rank_and_count
from lightning_models.core.evaluation import Evaluation, SetResults
from lightning_models.core.reporting import warn
from lightning_models.core.settings import local_path
from lightning_models.datamodules.readers.images.levels import as_bytes, check_levels
from lightning_models.errors import InputError
from lightning_models.files.cache import default_cache_dir

_COLLAPSED = 0.25


class BigGANValidation(BigGANInference):
    evaluation: Evaluation
    extractor: str
    extractor_weights: str | Path | None
    standing_batches: int
    truncation: float | None
    sampling_seed: int
    previews: int
    _features: Features | None
    _drawn: Counter[int]
    """For a user's own loader: the images of each class so far."""

    def make_extractor(self) -> Extractor:
        """Override this to score with an extractor of your own, and name that in the setting `extractor`."""
        datamodule = getattr(self.attached_trainer, "datamodule", None)
        weights = None if self.extractor_weights is None else local_path(self.extractor_weights)
        return shipped_extractor(self.extractor, weights, getattr(datamodule, "cache_dir", default_cache_dir()))

    def score(self, real: Any, samples: int = 2000, **settings: Any) -> dict[str, float]:
        """`score_images` of so many `samples`, of all classes in turn, against a folder, archive or array of images."""
        if samples < 1:
            raise InputError(f"samples must be above 0, but it is {samples}.")
        labels = np.resize(np.arange(len(self.class_names)), samples)
        blocks = (np.array_split(x, range(500, samples, 500)) for x in (labels, sampling.count_variants(labels)))
        images = torch.cat(
            [self._draw(some, variants, self.sampling_seed).cpu() for some, variants in zip(*blocks, strict=True)]
        )
        own = {} if "extractor" in settings else {"extractor": Features(self.extractor, self.make_extractor)}
        return score_images(images, real, **{"device": self.device, **own, **settings})

    def setup(self, stage: str) -> None:
        super().setup(stage)
        is_scored = stage != "predict" and (stage == "test" or self.trainer.limit_val_batches != 0)
        self._features = None
        if is_scored and isinstance(getattr(self.trainer, "datamodule", None), ImageData):
            with all_ranks_together():
                _ = self._extractor().extractor  # A missing one is reported now, and not after an epoch.

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._features = None

    def _extractor(self) -> Features:
        self._features = self._features or Features(self.extractor, self.make_extractor)
        return self._features

    def on_validation_start(self) -> None:
        self._drawn.clear()
        if self.standing_batches:
            self.take_standing_statistics(self.standing_batches)

    on_test_start = on_predict_start = on_validation_start

    def _draw(self, labels: np.ndarray, variants: np.ndarray | None, seed: int | str) -> Tensor:
        if variants is None:
            rank, ranks = rank_and_count()
            variants = sampling.count_variants(labels, self._drawn) * ranks + rank
        z = sampling.noise(labels, variants, self.architecture.latent_size, seed, self.truncation)
        return as_bytes(self._generate(z, torch.from_numpy(labels)))

    def validation_step(self, batch: Draws | Images, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Generates an image for each label, updates the scores with them, and returns them as bytes."""
        results, extract = self.evaluation[dataloader_idx], self._extractor()
        stage, metrics, (rank, ranks) = results.prefix.partition("/")[0], results.metrics, rank_and_count()
        if isinstance(batch, Draws):
            data: Any = getattr(self.trainer, "datamodule", None)
            if batch_idx == 0:
                real = extract.moments(reference := data.reference(stage), data.cache_dir, self.device)
                metrics.fid.reference = metrics.diversity.reference = real
                results.samples.notes["compared"] = f"{len(reference.labels):,} {reference.kind}"
            labels, variants, first = torch.from_numpy(batch.labels), batch.variants, batch.first
            # The batches that only even out the ranks come to another rank than the one whose turn they were.
            new = len(labels) if batch.number % ranks == rank else 0
            splits = torch.arange(first, first + new) * metrics.inception_score.splits // batch.total
            results.outputs[batch.number] = len(labels)
        else:
            pixels, labels = batch
            if batch_idx == 0:
                check_levels(pixels, "The batch")
            (numbers, new), variants, splits = results.number_items(len(labels)), None, None
            features, _ = extract(pixels if pixels.dtype == torch.uint8 else as_bytes(pixels))
            for metric in (metrics.fid, metrics.diversity):
                metric.update(features[:new], real=True, labels=labels[:new])
            results.outputs |= dict.fromkeys(numbers, 1)

        images = self._draw(labels.cpu().numpy(), variants, f"{stage} {self.sampling_seed}")
        features, logits = extract(images)
        for metric in (metrics.fid, metrics.diversity):
            metric.update(features[:new], real=False, labels=labels[:new])
        if logits is not None:
            metrics.inception_score.update(logits[:new], splits)
        for name, metric in metrics.items():
            if metric.update_called:
                results.log(self, score_name(name, self.extractor), metric)
        return images

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        for results in self.evaluation:
            if count := sum(results.gather_outputs()):
                self._describe(results, count)

    on_test_epoch_end = on_validation_epoch_end

    def _describe(self, results: SetResults, count: int) -> None:
        notes, diversity = results.samples.notes, float(results.metrics.diversity.compute())
        notes["compared"] = f"{count:,} generated and {notes.get('compared', 'as many real')} images"
        if diversity < _COLLAPSED and self.truncation is None:
            warn(
                f"The samples have collapsed: those of a class differ {diversity:.0%} as much as real ones. Early in "
                "a run this often passes. If it stays, lower the learning rates or set --model.diff_augment."
            )
        # They are drawn now, because a weight average is swapped out again before they are written.
        if self.previews and self.trainer.is_global_zero and not self.trainer.sanity_checking:
            drawing = self._generate, self.class_names, self.architecture.latent_size
            sheets = progress_sheets(*drawing, self.previews)
            if training := getattr(getattr(self.trainer, "datamodule", None), "training_images", lambda: None)():
                sheets["nearest"] = nearest_to_fixed_samples(*drawing, *training)
            results.samples.images = {name: pixels.copy for name, pixels in sheets.items()}
