"""BigGAN's LightningModule."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from lightning_models.biggan.augment import Augmentation, adapted
from lightning_models.biggan.batch import Draws, ImageData, Images, Projected, Targets, collate
from lightning_models.biggan.convert.onnx import write_graph
from lightning_models.biggan.convert.original import read_model
from lightning_models.biggan.evaluation import compare_with_reference, finish_set, image_metrics, update_scores
from lightning_models.biggan.inference import Noise, Sampler
from lightning_models.biggan.iteration import Iteration, IterationSettings, LabelPrior
from lightning_models.biggan.loss import LECAM_DECAY, add_orthogonal_gradients, hinges
from lightning_models.biggan.network.architecture import Activation, Architecture, Conditioning, Initialisation
from lightning_models.biggan.network.discriminator import Discriminator
from lightning_models.biggan.network.generator import Generator
from lightning_models.biggan.network.layers import INITIALISERS, initialise
from lightning_models.biggan.network.spectral import ClassTable, Spectral
from lightning_models.biggan.projection import Projection
from lightning_models.biggan.sampling import Label, Labels, class_assets, count_variants
from lightning_models.biggan.scores.extractors import Extractor
from lightning_models.biggan.scores.features import Features, score_name, shipped_extractor
from lightning_models.biggan.scores.images import score_images
from lightning_models.biggan.vision_aid import Backbone, Heads, VisionAid
from lightning_models.checkpoints.fine_tuning import RowNames
from lightning_models.checkpoints.weights import uncompiled
from lightning_models.core import manual
from lightning_models.core.checks import check_batch
from lightning_models.core.distributed import all_ranks_together, average_over_ranks_, rank_and_count
from lightning_models.core.evaluation import Evaluation
from lightning_models.core.framework import Callback, LightningOptimizer
from lightning_models.core.loops import has_loss_scaler, is_logged_step, skip_overflows_on_the_device, syncs_batch_norm
from lightning_models.core.module import Mode
from lightning_models.core.settings import OrChanges, check_range, local_path, suggest, with_changes
from lightning_models.core.shipped import Assets, ShippedModule
from lightning_models.datamodules.readers.images.levels import as_bytes, check_levels
from lightning_models.errors import InputError
from lightning_models.files.cache import default_cache_dir
from lightning_models.files.remote import Location
from lightning_models.optim import OptimizerSettings, ScheduleSettings

_OPTIMIZER = OptimizerSettings(name="adam", lr=1e-4, betas=(0.0, 0.999), eps=1e-6)
_SCHEDULE = ScheduleSettings()
_PROBABILITY = "augment_probability"


class BigGAN(ShippedModule[Architecture]):
    """Class-conditional images, after Brock et al. (2019). One Trainer step is one update of the generator (G).

    Args:
        classes: The classes' names, or their number. Null takes them from the data.
        resolution: The height and width of an image: 32, 64, 128, 256 or 512.
        deep: Use BigGAN-deep's bottleneck blocks.
        g_channels: G's base width.
        d_channels: The base width of the discriminator (D).
        g_depth: If deep, the blocks in each stage of G.
        d_depth: Likewise for D.
        z_size: The length of the latent vector z. Where it is split over the blocks, it is rounded down to equal parts.
        embedding_size: The length of a class's shared embedding.
        conditioning: What G's batch norms read: a table each, the shared embedding, or that and a part of z.
        g_attention: The resolutions at which G has self-attention. Null means 64, where there is such a stage.
        d_attention: Likewise for D.
        g_activation: G's activation.
        d_activation: D's activation.
        d_wide: Whether D's blocks widen in their first convolution, and not in their second.
        g_spectral_norm: Whether G's weights are normalised, as D's always are.
        g_output_norm: Whether G has a batch norm before its last convolution. The Ascend port's has none.
        tapered: At 32 px, make both networks wide at 4 px and narrow at full size, as they are at the other
            resolutions. For the same work, they learn shapes better.
        d_classifier: Let D also name each image's class, as a real or a generated one (ADC-GAN). Classes then differ
            sooner.
        norm_eps: The constant added to a batch norm's variance.
        spectral_eps: The floor of the norms in the power iteration.
        init: How the weights start. `normal` has a standard deviation of 0.02.
        optimizer: The optimiser of both networks, with G's learning rate.
        d_lr: D's peak learning rate. Null means G's.
        schedule: The learning rate schedule of both networks.
        d_steps: D's updates for each of G's.
        d_accumulation: The batches in an update of D.
        g_accumulation: The batches in an update of G.
        g_batch_size: The size of G's batches on one device. Null means the data's `batch_size`.
        gradient_clip_val: The largest norm of either network's gradient.
        g_orthogonal: The strength of G's orthogonal regularisation.
        d_orthogonal: Likewise for D.
        patch_logits: Take the losses at each place of D's last feature map, as PatchGAN does. Short runs learn faster.
        diff_augment: DiffAugment's augmentations of all images that D sees, against overfitting on a small data set.
        ada_target: Make those augmentations only as often as it takes to keep the mean sign of D's logits for real
            images down to this (ADA). Its authors use 0.6. Null means always, which slows a short run. The share
            starts at zero, and is logged as `train/augment_probability`.
        lecam: The weight of the LeCam penalty, which serves the same end. Its authors use 0.3.
        lecam_start: The step at which that penalty starts.
        vision_aid: The weight in G's loss of a second discriminator, which reads the frozen features of a ResNet-18
            (Kumari et al., 2022). That network is downloaded once. Shapes are learnt in far fewer steps.
        vision_aid_start: The step at which it joins in. It misleads a generator that draws no shapes yet.
        label_prior: Generate all classes equally often, or those of the real batch, which suits unequal classes.
        ema_decay: The decay of the generator's exponential moving average, per step.
        ema_start: Before this step, the averaged generator is a copy of G.
        standing_batches: Before scoring or predicting, take batch-norm statistics afresh from this many batches.
        extractor: The scores' feature extractor: `dinov2`, `resnet18` or `inception`, each downloaded once; or
            `pixels`, which sees only layout and colour.
        extractor_weights: The extractor's file, in place of the download.
        truncation: For `predict` and scoring, cut z at this many standard deviations. Less gives cleaner, more
            alike images.
        sampling_seed: The seed of the images that `predict` and scoring draw.
        projection_steps: The steps in which `predict` finds each latent, with `data.task: project`.
        previews: How many classes each evaluation's sheets show. With 0, no sheets are drawn.
        monitor: The validation score that picks `best.ckpt` and stops training. Null means the Fréchet distance.
        monitor_mode: Whether less or more of it is better. It is needed only for a score of your own.
        init_from: A checkpoint to fine-tune. Its architecture is used, and classes of the same name keep their rows.
        freeze: Parts of parameter names that are not trained, such as `discriminator.blocks.0`.
    """

    name = "biggan"
    usage_settings = ("truncation", "standing_batches", "patch_logits")
    hub_task = "unconditional-image-generation"
    networks = ("generator", "averaged", "discriminator")
    adamw_parts = ("embedding", "gain", "shift", "output")
    score_modes: Mapping[str, Mode] = MappingProxyType({})  # Their names follow from the extractor.
    needs_input = False
    generator: Generator
    averaged: Generator
    discriminator: Discriminator
    aid_heads: Heads
    lecam_anchors: Tensor

    def __init__(
        self,
        *,
        classes: int | Sequence[str] | None = None,
        resolution: int = Architecture.resolution,
        deep: bool = False,
        g_channels: int = Architecture.g_channels,
        d_channels: int = Architecture.d_channels,
        g_depth: int = Architecture.g_depth,
        d_depth: int = Architecture.d_depth,
        z_size: int = Architecture.z_size,
        embedding_size: int = Architecture.embedding_size,
        conditioning: Conditioning = "hierarchical",
        g_attention: Sequence[int] | None = None,
        d_attention: Sequence[int] | None = None,
        g_activation: Activation = "relu",
        d_activation: Activation = "relu",
        d_wide: bool = True,
        g_spectral_norm: bool = True,
        g_output_norm: bool = True,
        tapered: bool = False,
        d_classifier: bool = False,
        norm_eps: float = Architecture.norm_eps,
        spectral_eps: float = Architecture.spectral_eps,
        init: Initialisation = "orthogonal",
        optimizer: OrChanges[OptimizerSettings] = _OPTIMIZER,
        d_lr: float | None = 4e-4,
        schedule: OrChanges[ScheduleSettings] = _SCHEDULE,
        d_steps: int = 1,
        d_accumulation: int = 1,
        g_accumulation: int = 1,
        g_batch_size: int | None = None,
        gradient_clip_val: float | None = None,
        g_orthogonal: float = 0.0,
        d_orthogonal: float = 0.0,
        patch_logits: bool = False,
        diff_augment: Sequence[Augmentation] = (),
        ada_target: float | None = None,
        lecam: float = 0.0,
        lecam_start: int = 1000,
        vision_aid: float = 0.0,
        vision_aid_start: int = 2000,
        label_prior: LabelPrior = "uniform",
        ema_decay: float = 0.9999,
        ema_start: int = 20_000,
        standing_batches: int = 0,
        extractor: str = "dinov2",
        extractor_weights: str | Path | None = None,
        truncation: float | None = None,
        sampling_seed: int = 0,
        projection_steps: int = 300,
        previews: int = 50,
        monitor: str | None = None,
        monitor_mode: Mode | None = None,
        init_from: str | Path | None = None,
        freeze: Sequence[str] = (),
    ) -> None:
        g_attention, d_attention = (None if sizes is None else tuple(sizes) for sizes in (g_attention, d_attention))
        architecture = Architecture(
            resolution=resolution,
            deep=deep,
            g_channels=g_channels,
            d_channels=d_channels,
            g_depth=g_depth,
            d_depth=d_depth,
            z_size=z_size,
            embedding_size=embedding_size,
            conditioning=conditioning,
            g_attention=g_attention,
            d_attention=d_attention,
            g_activation=g_activation,
            d_activation=d_activation,
            d_wide=d_wide,
            g_spectral_norm=g_spectral_norm,
            g_output_norm=g_output_norm,
            tapered=tapered,
            d_classifier=d_classifier,
            norm_eps=norm_eps,
            spectral_eps=spectral_eps,
        )
        modes: dict[str, Mode] = {"fid": "min", "diversity": "max"}
        modes |= {} if extractor in ("dinov2", "pixels") else {"inception_score": "max"}
        self.score_modes = {
            **self.score_modes,
            **{f"val/{score_name(name, extractor)}": mode for name, mode in modes.items()},
        }
        self.loss_name = f"val/{score_name('fid', extractor)}"
        super().__init__(
            architecture,
            optimizer=with_changes(_OPTIMIZER, optimizer),
            schedule=with_changes(_SCHEDULE, schedule),
            monitor=monitor or self.loss_name,
            monitor_mode=monitor_mode,
            init_from=init_from,
            freeze=freeze,
        )
        self.automatic_optimization = False
        self.iteration_settings = IterationSettings(
            d_steps=d_steps,
            d_accumulation=d_accumulation,
            g_accumulation=g_accumulation,
            g_batch_size=g_batch_size,
            label_prior=label_prior,
            diff_augment=tuple(diff_augment),
            patch_logits=patch_logits,
        )
        self.init, self.d_lr, self.gradient_clip_val = init, d_lr, gradient_clip_val
        self.g_orthogonal, self.d_orthogonal = g_orthogonal, d_orthogonal
        self.lecam, self.lecam_start, self.ema_decay, self.ema_start = lecam, lecam_start, ema_decay, ema_start
        self.standing_batches, self.previews = standing_batches, previews
        self.extractor, self.extractor_weights = extractor, extractor_weights
        self.truncation, self.sampling_seed, self.projection_steps = truncation, sampling_seed, projection_steps
        check_range(self, "d_lr", "gradient_clip_val", "g_orthogonal", "d_orthogonal", "lecam", "truncation", low=0)
        check_range(self, "lecam_start", "ema_start", "standing_batches", "projection_steps", "previews", low=0)
        self.vision_aid, self.vision_aid_start = vision_aid, vision_aid_start
        check_range(self, "vision_aid", "vision_aid_start", low=0)
        self.ada_target, self._augment_probability = ada_target, torch.zeros((), dtype=torch.float32, device="cpu")
        check_range(self, "ema_decay", "ada_target", low=0, below=1)
        if ada_target is not None and not diff_augment:
            raise InputError("ada_target steers how often diff_augment is applied. Set that too, or leave this out.")
        if init not in INITIALISERS:
            raise InputError(f"init cannot be {init!r}. {suggest(init, INITIALISERS)}")
        self.evaluation = Evaluation(**image_metrics())
        self._features: Features | None = None
        self._backbone: Backbone | None = None
        self._drawn = Counter[int]()  # For a user's own loader: the images of each class so far.
        if classes is not None:
            self.make_network(class_assets(classes))

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        """The images of the generator that is being trained."""
        self.require_network()
        images: Tensor = self.generator(z, labels)
        return images

    def discriminator_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        """[2]: the hinge losses of the discriminator's logits for real and for generated images."""
        return hinges(real, fake)

    def generator_loss(self, fake: Tensor) -> Tensor:
        """Of the discriminator's logits for generated images. It is logged as train/loss."""
        return -fake.mean()

    def training_step(self, batch: Images, batch_idx: int) -> Tensor:
        """Updates both networks. To change what they learn, override their losses, and not this result.

        Without a Trainer it updates neither, and the result's gradient is each network's own.
        """
        self.require_network()
        if not isinstance(batch, Sequence):  # Any pair of images and labels will do.
            check_batch(batch, Images)
        if batch_idx == 0:  # Looking makes the host wait for the device.
            check_levels(batch[0], "The batch")
        probability, step = None if self.ada_target is None else self._augment_probability, self.global_step
        aid = self._aid() if self.vision_aid and step >= self.vision_aid_start else None
        iteration = Iteration(self.generator, self.discriminator, self.iteration_settings, batch, probability, aid)
        lecam = self.lecam * (step >= self.lecam_start)
        d_losses = partial(iteration.discriminator_losses, self.discriminator_loss, lecam, self.lecam_anchors)
        if not self._is_running:
            return iteration.joint_loss(d_losses, self.generator_loss)
        for_g, for_d = cast(list[LightningOptimizer], self.optimizers())
        for _ in range(self.iteration_settings.d_steps):
            manual.update(self, for_d, d_losses(), is_step=False)
            if self.lecam:
                average_over_ranks_([iteration.logits])
                self.lecam_anchors.lerp_(iteration.logits.to(self.lecam_anchors.dtype), 1 - LECAM_DECAY)
        manual.update(self, for_g, iteration.generator_losses(self.generator_loss), is_step=True)
        manual.step_schedulers(self, batch_idx)
        self.update_average(self.ema_decay if step >= self.ema_start else 0.0)
        self._adapt_augmentation(iteration)
        self._log_iteration(iteration.losses)
        return iteration.losses.sum()

    def validation_step(self, batch: Draws | Images, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Generates an image for each label, updates the scores with them, and returns them as bytes."""
        results, extract = self.evaluation[dataloader_idx], self._extractor()
        if batch_idx == 0 and isinstance(batch, Draws) and self._data is not None:
            compare_with_reference(results, self._data, extract, self.device)
        images = self._draw(batch, f"{results.stage} {self.sampling_seed}")
        update_scores(results, batch, images, extract)
        for name, metric in results.metrics.items():
            if metric.update_called:
                results.log(self, score_name(name, self.extractor), metric)
        return images

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        previews = self.previews if self.trainer.is_global_zero and not self.trainer.sanity_checking else 0
        for results in self.evaluation:
            finish_set(results, self.sampler, self._data, previews, is_truncated=self.truncation is not None)

    on_test_epoch_end = on_validation_epoch_end

    def predict_step(
        self, batch: Draws | Images | Targets, batch_idx: int, dataloader_idx: int = 0
    ) -> np.ndarray | Projected:
        """An image for each label, as [count, 3, side, side] bytes; or the projection of `Targets`."""
        if not isinstance(batch, Targets):
            return self._draw(batch, self.sampling_seed).cpu().contiguous().numpy()
        sampler = self.sampler
        found = sampler.project_pixels(
            batch.pixels / 127.5 - 1, batch.labels, self.projection_steps, self.sampling_seed
        )
        pixels = as_bytes(sampler.generate(found.z, found.labels))
        return Projected(*(part.cpu().contiguous().numpy() for part in (pixels, *found)))

    def _draw(self, batch: Draws | Images, seed: int | str) -> Tensor:
        if isinstance(batch, Draws):
            return self.sampler.draw(batch.labels, batch.variants, seed, self.truncation)
        labels, (rank, ranks) = batch[1].cpu().numpy(), rank_and_count()
        return self.sampler.draw(labels, count_variants(labels, self._drawn) * ranks + rank, seed, self.truncation)

    # Inference, with the averaged generator.

    @property
    def class_names(self) -> list[str]:
        self.require_network()
        return list((self.assets or {})["classes"])

    @property
    def sampler(self) -> Sampler:
        return Sampler(class_names=self.class_names, generator=self.averaged)

    def sample(
        self, labels: Labels, *, z: Noise | None = None, truncation: float | None = None, seed: int | None = None
    ) -> Tensor:
        """An image of the averaged generator for each label, as [count, 3, side, side] in [-1, 1].

        Args:
            labels: Classes, by name or number.
            z: The latents, in place of drawing them: a row for each label, or one for all.
            truncation: Draw z from within this many standard deviations. Less gives cleaner, more alike images.
            seed: With it, the n-th image of a class is always the same. Without, each call gives new ones.
        """
        return self.sampler.sample(labels, z, truncation, seed)

    def interpolate(
        self,
        start: Label,
        end: Label,
        steps: int = 10,
        *,
        z: Noise | None = None,
        truncation: float | None = None,
        seed: int | None = None,
    ) -> Tensor:
        """`steps` images along the straight line between the two of `sample([start, end], ...)`.

        The same class twice moves z alone, and one row of `z` moves the class alone.
        """
        return self.sampler.interpolate(start, end, steps, z, truncation, seed)

    def project(self, images: Any, labels: Labels | None = None, *, steps: int = 300, seed: int = 0) -> Projection:
        """The `z` and `labels` with which `sample` comes nearest to `images`, and each one's squared `error`.

        Args:
            images: One or several of the model's size: Pillow images, or arrays of bytes or of floats in [-1, 1].
            labels: Their classes, or one for all. Without them, they are searched for.
            steps: The steps of Adam on each latent.
            seed: That of the draws which the search starts from.
        """
        return self.sampler.project(images, labels, steps, seed)

    def take_standing_statistics(self, batches: int = 16) -> None:
        """Give the averaged generator the batch-norm statistics of its own images, in place of averaged ones."""
        self.sampler.take_standing_statistics(batches, self.iteration_settings.g_batch_size)

    def score(self, real: Any, samples: int = 2000, **settings: Any) -> dict[str, float]:
        """`score_images` of so many `samples`, of all classes in turn, against a folder, archive or array of images."""
        images = self.sampler.draw_in_turn(samples, self.sampling_seed, self.truncation)
        own: dict[str, Any] = {"device": self.device, "extractor": Features(self.extractor, self.make_extractor)}
        return score_images(images, real, **own | settings)

    def make_extractor(self) -> Extractor:
        """Override this to score with an extractor of your own, and name that in the setting `extractor`."""
        weights = None if self.extractor_weights is None else local_path(self.extractor_weights)
        return shipped_extractor(self.extractor, weights, self._cache_dir)

    def _extractor(self) -> Features:
        self._features = self._features or Features(self.extractor, self.make_extractor)
        return self._features

    def _aid(self) -> VisionAid:
        self._backbone = self._backbone or Backbone(self._cache_dir)
        return VisionAid(self._backbone, self.aid_heads, self.vision_aid)

    # The networks and their classes.

    def _assets_from_data(self, data: Any) -> Assets | None:
        found = data.class_names() if isinstance(data, ImageData) else None
        return None if found is None else {"classes": found[0], "named": found[1]}

    def _create_network(self, assets: Assets, draws_weights: bool) -> None:
        self.generator = Generator(self.architecture, len(assets["classes"]), init=None)
        self.discriminator = Discriminator(self.architecture, len(assets["classes"]), init=None)
        self.register_buffer("lecam_anchors", torch.zeros(2))
        if draws_weights:  # Orthogonal ones are slow to draw.
            initialise(self.generator, self.init)
            initialise(self.discriminator, self.init)
            self.averaged.load_state_dict(self.generator.state_dict())
        if self.vision_aid:
            self.aid_heads = Heads(len(assets["classes"]), self.architecture.spectral_eps)

    def __setattr__(self, name: str, value: Any) -> None:
        """The average is that of whichever generator is trained, a subclass's own included."""
        is_new = name == "generator" and (
            value is uncompiled(value) or uncompiled(value) is not self._modules.get(name)
        )
        super().__setattr__(name, value)
        if is_new:
            self.averaged = copy.deepcopy(uncompiled(value)).requires_grad_(False).eval()

    def _complete_network(self) -> None:
        trained, averaged = ([*map(type, uncompiled(one).modules())] for one in (self.generator, self.averaged))
        if trained != averaged:  # The generator has been given other parts, which the average needs too.
            self.generator = self.generator
        super()._complete_network()

    def train(self, mode: bool = True) -> Self:
        """The averaged generator stays in eval mode, since in the other each call would move its statistics."""
        super().train(mode)
        if self.assets is not None:
            self.averaged.eval()
        return self

    @torch.no_grad()
    def update_average(self, decay: float) -> None:
        """Move the averaged generator, statistics and all, towards the trained one. Each step ends with this."""
        names, old = zip(*self.averaged.named_parameters(), *self.averaged.named_buffers(), strict=True)
        # By attribute, which is the weight in use where the trained generator alone is pruned.
        torch._foreach_lerp_(old, [x.to(old[0].dtype) for x in attrgetter(*names)(self.generator)], 1 - decay)

    def _row_names(self, assets: Assets) -> RowNames:
        names: list[str] = assets["classes"]
        tables = {name: layer for name, layer in self.named_modules() if isinstance(layer, ClassTable)}
        vectors = [f"{name}.left" for name, table in tables.items() if table.eps is not None]
        return dict.fromkeys([*(f"{name}.weight" for name in tables), *vectors], names)

    def _float32_parts(self) -> list[nn.Module | Tensor]:
        """In 16 bits, a slow average would stand still."""
        return [self.averaged, self.lecam_anchors] if self._is_being_fitted else []

    @property
    def collate_fn(self) -> Callable[[Sequence[Any]], Images]:
        """`collate` with this model's classes and resolution, for a `DataLoader` of your own."""
        return partial(collate, class_names=self.class_names, resolution=self.architecture.resolution)

    def compiled_parts(self) -> list[nn.Module]:
        return [self.generator, self.discriminator]

    @classmethod
    def read_original(cls, path: Path, settings: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        return read_model(cls, path, settings)

    def write_for_runtime(self, path: Location) -> None:
        write_graph(self.sampler, path)

    # The Trainer's other hooks.

    @property
    def _data(self) -> ImageData | None:
        data = getattr(self.attached_trainer, "datamodule", None)
        return data if isinstance(data, ImageData) else None

    @property
    def _cache_dir(self) -> Path:
        return self._data.cache_dir if self._data else default_cache_dir()

    def configure_callbacks(self) -> Sequence[Callback]:
        """The one hook that comes before Lightning's own check of these options."""
        if self._is_being_fitted:
            accumulation = "--model.d_accumulation and --model.g_accumulation"
            manual.refuse_trainer_options(self.trainer, accumulation, "--model.gradient_clip_val")
            averaging = "the average of its generator that it keeps itself, by ema_decay and ema_start"
            manual.refuse_one_optimizer_tools(self.trainer, averaging, "values of optimizer.lr and d_lr")
        return super().configure_callbacks()

    def configure_optimizers(self) -> Any:
        return [self.optimizer_for(("generator.", "aid_heads.")), self.optimizer_for("discriminator.", self.d_lr)]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._features = None
        if self._data and stage != "predict" and (stage == "test" or self.trainer.limit_val_batches != 0):
            with all_ranks_together():
                _ = self._extractor().extractor  # A missing one is reported now, and not after an epoch.
        if stage == "fit" and self.vision_aid:
            with all_ranks_together():
                self._aid()

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._features = self._backbone = None

    def on_fit_start(self) -> None:
        """Lightning warns of modules in eval mode. That stays for any number but the averaged generator's."""
        warnings.filterwarnings("ignore", rf"Found {len(list(self.averaged.modules()))} module\(s\) in eval mode")

    def on_train_start(self) -> None:
        self._augment_probability = self._augment_probability.to(self.device)
        for norm in self.generator.batch_norms():
            norm.synchronised = syncs_batch_norm(self.trainer) and self.trainer.world_size > 1

    def on_train_end(self) -> None:
        for norm in self.generator.batch_norms():
            norm.synchronised = False

    def on_validation_start(self) -> None:
        self._drawn.clear()
        if self.standing_batches:
            self.take_standing_statistics(self.standing_batches)

    on_test_start = on_predict_start = on_validation_start

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """The gradients are the whole update's here, and no longer scaled for fp16."""
        is_generator = optimizer is self.trainer.optimizers[0]
        network = self.generator if is_generator else self.discriminator
        if strength := self.g_orthogonal if is_generator else self.d_orthogonal:
            add_orthogonal_gradients(network, strength, spared=self.generator.embedding)
        if self.gradient_clip_val:
            torch.nn.utils.clip_grad_norm_(network.parameters(), self.gradient_clip_val)
        if has_loss_scaler(self.trainer):
            skip_overflows_on_the_device(optimizer)

    def _adapt_augmentation(self, iteration: Iteration) -> None:
        if self.ada_target is not None:
            average_over_ranks_([iteration.confidence])
            images = len(iteration.labels) * self.trainer.world_size
            self._augment_probability = adapted(
                self._augment_probability, iteration.confidence, self.ada_target, images
            )
            self.log("train/augment_probability", self._augment_probability, batch_size=1)

    def _log_iteration(self, losses: Tensor) -> None:
        average_over_ranks_([losses])
        values = {"train/loss": losses[0], "train/d_real_loss": losses[1], "train/d_fake_loss": losses[2]}
        if is_logged_step(self.trainer):
            for name, layer in self.named_modules():
                if isinstance(layer, Spectral) and layer.eps is not None and not name.startswith("averaged"):
                    values[f"singular_value/{name}"] = layer.sigma
        self.log_dict(values, batch_size=1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """The probability is no weight: a fine-tune, whose data differs, starts it afresh."""
        super().on_save_checkpoint(checkpoint)
        checkpoint[_PROBABILITY] = float(self._augment_probability)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._augment_probability = torch.tensor(checkpoint.get(_PROBABILITY, 0.0), dtype=torch.float32, device="cpu")
