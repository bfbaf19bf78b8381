"""WaveGlow's LightningModule."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from lightning_models.core.module import Mode
from lightning_models.core.settings import OrChanges, check_range, with_changes
from lightning_models.core.shipped import Assets
from lightning_models.errors import InputError
from lightning_models.files.remote import Location
from lightning_models.optim import OptimizerSettings, ScheduleSettings
from lightning_models.vocoding.batch import Clip, Segments
from lightning_models.vocoding.formats import OWN_FORMAT, MelFormat
from lightning_models.vocoding.module import Vocoder
from lightning_models.waveglow.batch import collate_given
from lightning_models.waveglow.convert.onnx import write_graph
from lightning_models.waveglow.convert.original import read_model
from lightning_models.waveglow.features import WaveGlowFeatures
from lightning_models.waveglow.inference import Sampling, Synthesizer
from lightning_models.waveglow.loss import energy_distance
from lightning_models.waveglow.network.architecture import Architecture
from lightning_models.waveglow.network.flows import Encoded, WaveGlowNetwork
from lightning_models.waveglow.synthesis import seeded_noise

_FEATURES, _OPTIMIZER, _SCHEDULE = WaveGlowFeatures(), OptimizerSettings(name="adam", lr=1e-4), ScheduleSettings()


class WaveGlow(Vocoder[Architecture]):
    """The flow-based vocoder of Prenger, Valle and Catanzaro (2019).

    Args:
        features: How mels are made. They travel in the checkpoint.
        mel_format: The convention of the mels that you give and get, if it is another program's. A new or fine-tuned
            model takes its frames and bands; a trained one must have them already.
        flows: The number of flows.
        layers: The dilated convolutions in each flow.
        channels: Their width.
        kernel_size: Their taps.
        group: How many consecutive samples are folded into one step. If the hop is no multiple of it, a near size
            is used.
        early_every: Some channels leave as output after every so many flows.
        early_size: How many leave.
        upsample_kernel: The length of the upsampler's kernel. Null means `features.win_length`.
        encoder_channels: Replace the original's upsampler with a small encoder of this width, and model the audio
            relative to the mel's loudness. A small network then learns far sooner. Null is the original's network.
        shaping: Filter the noise with the mel's harmonics, and the flows' result with its envelope. A small network
            then starts from shaped noise, and not from nothing.
        objective: `likelihood` is the original's. `energy` is the spectral energy distance between generated audio and
            the recording, which a short run gains far more from.
        recompute: Gradient checkpointing: each flow runs again in the backward pass, which keeps a tenth
            of the activations.
        training_sigma: The standard deviation of the noise that the loss assumes.
        sigma: The standard deviation of the noise in inference. A fully trained model sounds cleaner at about 0.6.
        denoise: The strength of the denoiser in inference, such as 0.01 or 0.1. Zero turns it off.
        sampling_seed: The seed of the noise in inference.
        optimizer: The optimiser.
        schedule: The learning rate schedule.
        monitor: The validation score that picks `best.ckpt` and stops training: val/loss, val/mel_distance,
            val/stoi or val/pesq.
        monitor_mode: Whether less or more of it is better. It is needed only for a score of your own.
        previews: How many evaluated clips are saved as sound and images.
        init_from: A checkpoint to fine-tune. Its architecture and features are used.
        freeze: Parts of parameter names that are not trained, such as `conditioner`.
    """

    name = "waveglow"
    usage_settings = ("mel_format", "objective", "training_sigma", "sigma", "denoise")
    adamw_parts = ("mix", "start", "end")
    nominal_count = 12
    network: WaveGlowNetwork

    def __init__(
        self,
        *,
        features: OrChanges[WaveGlowFeatures] = _FEATURES,
        mel_format: OrChanges[MelFormat] = OWN_FORMAT,
        flows: int = Architecture.flows,
        layers: int = Architecture.layers,
        channels: int = Architecture.channels,
        kernel_size: int = Architecture.kernel_size,
        group: int = Architecture.group,
        early_every: int = Architecture.early_every,
        early_size: int = Architecture.early_size,
        upsample_kernel: int | None = None,
        encoder_channels: int | None = None,
        shaping: bool = False,
        objective: Literal["likelihood", "energy"] = "likelihood",
        recompute: bool = False,
        training_sigma: float = 1.0,
        sigma: float = Sampling.sigma,
        denoise: float = Sampling.denoise,
        sampling_seed: int = Sampling.seed,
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
            flows=flows,
            layers=layers,
            channels=channels,
            kernel_size=kernel_size,
            group=group,
            early_every=early_every,
            early_size=early_size,
            upsample_kernel=upsample_kernel,
            encoder_channels=encoder_channels,
            shaping=shaping,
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
        self.pin_hparams(group=self.architecture.group)
        self.recompute, self.training_sigma = recompute, training_sigma
        if objective not in ("likelihood", "energy"):
            raise InputError(f"objective must be likelihood or energy, not {objective!r}.")
        self.objective = objective
        check_range(self, "training_sigma", low=1e-6)
        self.sampling = Sampling(sigma=sigma, denoise=denoise, seed=sampling_seed)
        self._synthesizer: Synthesizer | None = None
        self.make_network({})

    def forward(self, audio: Tensor, mel: Tensor) -> Encoded:
        """The noise `z` for [batch, samples] and [batch, bands, frames], with `log_det` and `loss(sigma)`."""
        encoded: Encoded = self.network(audio, mel)
        return encoded

    def _loss(self, audio: Tensor, mel: Tensor) -> Tensor:
        if self.objective == "likelihood":
            return self.forward(audio, mel).loss(self.training_sigma)
        group = self.architecture.group
        shape = 2 * len(audio), audio.shape[1] // group, group
        if self.training:
            z = torch.randn(shape, device=audio.device)
        else:
            z = seeded_noise(self.sampling.seed, 1.0, group)(shape[0] * shape[1]).view(shape).to(audio.device)
        draws = self.network.inverse(self.training_sigma * z.mT, mel.repeat(2, 1, 1)).view(2, len(audio), -1)
        return energy_distance(draws, audio[:, : draws.shape[2]], self.architecture.features).mean()

    def training_step(self, batch: Segments, batch_idx: int) -> Tensor:
        self._check(batch)
        return self.mean_loss(self._loss(batch.target, batch.mel) * len(batch.mel), len(batch.mel))

    def validation_step(self, batch: Clip | Segments, batch_idx: int, dataloader_idx: int = 0) -> list[Tensor]:  # type: ignore[override]
        """Updates the loss and the mel distance, and returns each clip's resynthesis."""
        results, resyntheses = self.evaluation[dataloader_idx], []
        for clip in self._clips(batch, results):
            audio = torch.as_tensor(clip.audio, device=self.device)
            loss = self._loss(audio[None], clip.mel[None])
            resyntheses.append(self._score_clip(clip, loss, len(audio), results))
        results.log(self)
        return resyntheses

    test_step = validation_step  # type: ignore[assignment]

    def on_validation_start(self) -> None:
        """The weights stand still during a validation, a test or a prediction, so they are folded once for each."""
        self._synthesizer = None

    on_test_start = on_predict_start = on_validation_end = on_test_end = on_predict_end = on_validation_start

    def _count_samples(self, frames: int) -> int:
        return frames * self.features.hop_length

    def _pieces(self, mel: Tensor) -> Iterable[Tensor]:
        synthesizer = self._synthesizer or Synthesizer(self.network)
        self._synthesizer = synthesizer if self._is_running else None  # By hand, no hook tells of new weights.
        return synthesizer.whole(mel, self.sampling)

    def _sampling(self, **given: float | None) -> Sampling:
        return with_changes(self.sampling, {name: value for name, value in given.items() if value is not None})

    def vocode(
        self,
        mel: Any,
        lengths: Any = None,
        *,
        sigma: float | None = None,
        denoise: float | None = None,
        seed: int | None = None,
        noise: Sequence[Any] | None = None,
    ) -> Tensor:
        """Audio [batch, frames * hop] for [batch, bands, frames], or [frames * hop] for one [bands, frames].

        `lengths` gives each clip's frames; its audio is followed by zeros. `sigma`, `denoise` and `seed` override the
        model's settings. `noise` replaces the seed with the original's unit draws in its order: the last flow's
        [batch, channels, groups], and then each early output's, from the last to the first.
        """
        sampling = self._sampling(sigma=sigma, denoise=denoise, seed=seed)
        (clips, frames, is_batch), synthesizer = self.mel_input.clips(mel, lengths), Synthesizer(self.network)
        z = None if noise is None else synthesizer.as_z(noise, len(clips), frames)
        audio = self._joined(
            clips, frames, lambda row, clip: synthesizer.whole(clip, sampling, None if z is None else z[row])
        )
        return audio if is_batch else audio[0]

    def vocode_differentiable(
        self, mel: Tensor, *, sigma: float | None = None, denoise: float | None = None, seed: int | None = None
    ) -> Tensor:
        """What `vocode` gives, with gradients to the mel and the weights. All activations are held at once."""
        sampling = self._sampling(sigma=sigma, denoise=denoise, seed=seed)
        audio = Synthesizer(self.network).differentiable(self.mel_input.with_gradient(mel), sampling)
        return audio if mel.dim() == 3 else audio[0]

    def stream(
        self,
        mel: Any,
        *,
        sigma: float | None = None,
        denoise: float | None = None,
        seed: int | None = None,
        gather: int = 256,
    ) -> Iterator[Tensor]:
        """Yield pieces of audio that join, along their last axis, to what `vocode` gives.

        `mel` is a whole mel, or an iterable of its consecutive chunks. The first piece comes as soon as it can. Later
        chunks are gathered, up to `gather` frames, which is much faster; 1 suits a source that only just keeps up.
        """
        sampling = self._sampling(sigma=sigma, denoise=denoise, seed=seed)
        return Synthesizer(self.network).stream(self.mel_input.chunks(mel), sampling, gather)

    def _create_network(self, assets: Assets, draws_weights: bool) -> None:
        self.network = WaveGlowNetwork(self.architecture, recompute=self.recompute)

    def _float32_parts(self) -> list[nn.Module | Tensor]:
        flows = self.network.each_flow()  # Rounding in these goes straight into the audio.
        return [*(part for flow in flows for part in (flow.mix, flow.wavenet.end)), *self.network.buffers()]

    @property
    def collate_fn(self) -> Callable[[Sequence[Any]], Segments]:
        """`collate` with this model's features and `mel_format`, for a `DataLoader` of your own."""
        return partial(collate_given, mel_input=self.mel_input)

    def compiled_parts(self) -> list[nn.Module]:
        return [flow.wavenet for flow in self.network.each_flow()]

    @classmethod
    def read_original(cls, path: Path, settings: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        return read_model(cls, path, settings)

    def write_for_runtime(self, path: Location) -> None:
        write_graph(self.network, path)
