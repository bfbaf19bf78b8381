"""The post-net's LightningModule."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.core.module import Mode
from lightning_models.core.settings import OrChanges, check_range, with_changes
from lightning_models.core.shipped import Assets
from lightning_models.files.remote import Location
from lightning_models.optim import OptimizerSettings, ScheduleSettings
from lightning_models.postnet.architecture import Architecture, Cell
from lightning_models.postnet.batch import collate_given
from lightning_models.postnet.convert.onnx import write_graph
from lightning_models.postnet.convert.original import read_model
from lightning_models.postnet.features import PostNetFeatures
from lightning_models.postnet.inference import Synthesizer
from lightning_models.postnet.loss import summed_error
from lightning_models.postnet.network import PostNetNetwork
from lightning_models.vocoding.batch import Clip, Segments
from lightning_models.vocoding.formats import OWN_FORMAT, MelFormat
from lightning_models.vocoding.griffin_lim import GriffinLim
from lightning_models.vocoding.module import Vocoder

_FEATURES, _OPTIMIZER = PostNetFeatures(), OptimizerSettings(name="adam", lr=1e-3)
_SCHEDULE = ScheduleSettings(name="noam", warmup_steps=4000)


class PostNet(Vocoder[Architecture]):
    """The CBHG post-net of Transformer-TTS and Parakeet, with Griffin-Lim.

    Args:
        features: How mels and magnitudes are made. They travel in the checkpoint.
        mel_format: The convention of the mels that you give and get, if it is another program's. A new or fine-tuned
            model takes its frames and bands; a trained one must have them already.
        channels: The width of the CBHG.
        bank_size: The number of chained convolutions, whose kernels grow from 1 to this.
        highway_layers: The number of highway layers.
        gru_layers: The number of bidirectional GRU layers.
        gru_cell: Parakeet's weights need its own cell. Torch's is faster.
        skip_channels: Add a path of this width round the CBHG, which starts as the mel spread over the bins. A short
            run then goes much further. Null is the originals' network.
        skip_layers: That path's depth.
        griffin_lim_iterations: The rounds in which a phase is found.
        griffin_lim_momentum: Above 0, Griffin-Lim is the fast one, which gets further in as many rounds. 0.99 is usual.
        match_mel: Hold the amplitudes to the mel in each round, and let their detail follow the phase. It cannot
            mend a text-to-speech model's errors, as a network fine-tuned on them can.
        loss_exponent: Compare amplitudes to this power, and weigh bins by the mel scale, as hearing does. Null is the
            originals' L1 on decibels.
        power: Amplitudes are raised to this power before Griffin-Lim, which sharpens them.
        optimizer: The optimiser.
        schedule: The learning rate schedule.
        monitor: The validation score that picks `best.ckpt` and stops training: val/loss, val/mel_distance,
            val/stoi or val/pesq.
        monitor_mode: Whether less or more of it is better. It is needed only for a score of your own.
        previews: How many evaluated clips are saved as sound and images.
        init_from: A checkpoint to fine-tune. Its architecture and features are used.
        freeze: Parts of parameter names that are not trained, such as `bank`.
    """

    name = "postnet"
    usage_settings = (
        "mel_format",
        "griffin_lim_iterations",
        "griffin_lim_momentum",
        "match_mel",
        "loss_exponent",
        "power",
    )
    adamw_parts = ("output",)
    has_fixed_shapes = False
    network: PostNetNetwork

    def __init__(
        self,
        *,
        features: OrChanges[PostNetFeatures] = _FEATURES,
        mel_format: OrChanges[MelFormat] = OWN_FORMAT,
        channels: int = Architecture.channels,
        bank_size: int = Architecture.bank_size,
        highway_layers: int = Architecture.highway_layers,
        gru_layers: int = Architecture.gru_layers,
        gru_cell: Cell = "torch",
        skip_channels: int | None = None,
        skip_layers: int = Architecture.skip_layers,
        griffin_lim_iterations: int = 60,
        griffin_lim_momentum: float = 0.0,
        match_mel: bool = False,
        loss_exponent: float | None = None,
        power: float = 1.2,
        optimizer: OrChanges[OptimizerSettings] = _OPTIMIZER,
        schedule: OrChanges[ScheduleSettings] = _SCHEDULE,
        monitor: str = "val/loss",
        monitor_mode: Mode | None = None,
        previews: int = 2,
        init_from: str | Path | None = None,
        freeze: Sequence[str] = (),
    ) -> None:
        features = with_changes(_FEATURES, features)
        architecture = Architecture(
            features=features,
            channels=channels,
            bank_size=bank_size,
            highway_layers=highway_layers,
            gru_layers=gru_layers,
            gru_cell=gru_cell,
            skip_channels=skip_channels,
            skip_layers=skip_layers,
        )
        super().__init__(
            architecture,
            mel_format=mel_format,
            previews=previews,
            optimizer=with_changes(_OPTIMIZER, optimizer),
            schedule=with_changes(_SCHEDULE, schedule),
            monitor=monitor,
            monitor_mode=monitor_mode,
            init_from=init_from,
            freeze=freeze,
        )
        self.griffin_lim_momentum, self.match_mel, self.loss_exponent = griffin_lim_momentum, match_mel, loss_exponent
        self.griffin_lim_iterations, self.power = griffin_lim_iterations, power
        check_range(self, "griffin_lim_iterations", low=0)
        check_range(self, "griffin_lim_momentum", "loss_exponent", low=0, below=1)
        check_range(self, "power", low=0.1, below=4)
        self.make_network({})

    def forward(self, mel: Tensor, lengths: Any = None) -> Tensor:
        """Magnitudes [batch, frames, bins] of [batch, frames, bands], as in the originals."""
        magnitude: Tensor = self.network(mel, None if lengths is None else torch.as_tensor(lengths))
        return magnitude

    def training_step(self, batch: Segments, batch_idx: int) -> Tensor:
        self._check(batch)
        # Both have zeros as padding.
        magnitude, target = kernels.at_least_float32(self.forward(batch.mel.mT, batch.lengths)), batch.target
        if batch.bins is not None:
            is_wanted = torch.arange(target.shape[2], device=self.device) < batch.bins[:, None, None]
            target = torch.where(is_wanted, target, magnitude.detach())
        frames = target.shape[0] * target.shape[1] if batch.lengths is None else int(batch.lengths.sum())
        return self.mean_loss(summed_error(magnitude, target, self.architecture.features, self.loss_exponent), frames)

    def validation_step(self, batch: Clip | Segments, batch_idx: int, dataloader_idx: int = 0) -> list[Tensor]:  # type: ignore[override]
        """Updates the loss and the mel distance, and returns each clip's resynthesis."""
        results, resyntheses = self.evaluation[dataloader_idx], []
        for clip in self._clips(batch, results):
            if (target := clip.magnitude) is None:
                target = self.features.mel_and_magnitude(torch.as_tensor(clip.audio))[1].T.contiguous().to(self.device)
            magnitude = kernels.at_least_float32(self.forward(clip.mel.T[None])[0])
            loss = summed_error(magnitude, target, self.architecture.features, self.loss_exponent) / len(target)
            resyntheses.append(self._score_clip(clip, loss, len(target), results))
        results.log(self)
        return resyntheses

    test_step = validation_step  # type: ignore[assignment]

    def _count_samples(self, frames: int) -> int:
        return self.features.hop_length * (frames - 1)

    @property
    def _synthesizer(self) -> Synthesizer:
        griffin_lim = GriffinLim(self.features, self.griffin_lim_iterations, self.griffin_lim_momentum, self.power)
        return Synthesizer(self, self.architecture, griffin_lim, self.match_mel)

    def _pieces(self, mel: Tensor) -> Iterable[Tensor]:
        return self._synthesizer.whole(mel)

    def vocode(self, mel: Any, lengths: Any = None) -> Tensor:
        """Audio [batch, hop * (frames - 1)] for [batch, bands, frames], or one row of it for one [bands, frames].

        `lengths` gives each clip's frames; its audio is followed by zeros.
        """
        clips, frames, is_batch = self.mel_input.clips(mel, lengths)
        audio = self._joined(clips, frames, lambda _, clip: self._pieces(clip))
        return audio if is_batch else audio[0]

    def vocode_differentiable(self, mel: Tensor) -> Tensor:
        """What `vocode` gives, with gradients to the mel and the weights. Griffin-Lim's phase counts as a constant."""
        audio = torch.stack([*map(self._synthesizer.differentiable, self.mel_input.with_gradient(mel))]).to(self.device)
        return audio if mel.dim() == 3 else audio[0]

    def stream(self, mel: Any) -> Iterator[Tensor]:
        """Yield pieces of audio, of up to 256 frames, that join along their last axis without a seam.

        `mel` is a whole mel, or an iterable of its consecutive chunks, which is read only as far as is needed.
        For a mel of over 31 s they are what `vocode` gives. That takes a shorter one at once, and finds another phase.
        """
        return (piece.to(self.device) for piece in self._synthesizer.stream(self.mel_input.chunks(mel)))

    def _create_network(self, assets: Assets, draws_weights: bool) -> None:
        self.network = PostNetNetwork(self.architecture)

    def _float32_parts(self) -> list[nn.Module | Tensor]:
        norms = (part for part in self.network.modules() if isinstance(part, nn.BatchNorm1d | nn.LayerNorm))
        return [self.network.grus, *norms, *self.network.buffers()]

    @property
    def collate_fn(self) -> Callable[[Sequence[Any]], Segments]:
        """`collate` with this model's features and `mel_format`, for a `DataLoader` of your own."""
        return partial(collate_given, mel_input=self.mel_input)

    def compiled_parts(self) -> list[nn.Module]:
        network = self.network  # The compiler cannot follow a GRU.
        return [*network.bank, network.projection, network.highway, *([network.skip] if network.skip else [])]

    @classmethod
    def read_original(cls, path: Path, settings: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        return read_model(cls, path, settings)

    def write_for_runtime(self, path: Location) -> None:
        write_graph(self.network, path)
