"""RawNet2's LightningModule."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models.checkpoints.fine_tuning import RowNames
from lightning_models.core.checks import check_batch
from lightning_models.core.evaluation import Evaluation
from lightning_models.core.module import Mode
from lightning_models.core.reporting import first_few
from lightning_models.core.settings import OrChanges, check_range, local_path, with_changes
from lightning_models.core.shipped import Assets, ShippedModule
from lightning_models.datamodules.readers.speakers.layout import TrialFiles
from lightning_models.errors import InputError
from lightning_models.files.remote import AnyPath, Location
from lightning_models.optim import OptimizerSettings, ScheduleSettings
from lightning_models.rawnet2.anonymity import anonymise
from lightning_models.rawnet2.batch import Crops, SpeakerData, Utterances, collate
from lightning_models.rawnet2.calibration import calibrate, evaluate, learn_speakers
from lightning_models.rawnet2.convert.onnx import write_graph
from lightning_models.rawnet2.convert.original import read_model
from lightning_models.rawnet2.evaluation import draw_trials, trial_metrics
from lightning_models.rawnet2.inference import Verification, Verifier, check_rate
from lightning_models.rawnet2.network.architecture import Architecture, Loss, Pooling
from lightning_models.rawnet2.network.embedder import RawNet2Network
from lightning_models.rawnet2.scoring.scorer import Measured, Scoring
from lightning_models.rawnet2.windows import describe_windows, random_window

_OPTIMIZER = OptimizerSettings(name="adam", lr=1e-3, weight_decay=1e-4, no_decay=["*norm"], amsgrad=True)
_SCHEDULE = ScheduleSettings(name="inverse_time")


class RawNet2(ShippedModule[Architecture]):
    """Speaker verification from raw audio, after Jung et al. (2020).

    Args:
        speakers: The training speakers' names. Null takes them from the data.
        sample_rate: Recordings are resampled to this rate.
        window: The samples in a training crop, and in each window of a recording that is embedded.
        sinc_filters: The number of learnt band-pass filters.
        sinc_taps: Their length.
        channels: Each residual block's width.
        gru_size: The GRU's width.
        gru_layers: Its depth.
        embedding_size: The length of an embedding.
        pre_activation: Whether a block normalises its input. The published weights are of a network that does not.
        energy_hop: Take each filter's log energy once in so many samples, and pool no further. A small network then
            learns far sooner. Null is the original's network.
        max_frequency: No filter reaches above this. Resamplers and codecs remove what lies just below half the rate.
        energy_floor: With `energy_hop`, what is added to each energy, for a waveform of variance one. A higher one
            hides the hiss in bands that a recording lacks.
        across_bands: With `energy_hop`, make each block one convolution over time and bands, which halves both where
            `channels` changes. It learns from far less data.
        pooling: The pooling over time: the original's `gru`, or the mean and standard deviation.
        loss: The original's `softmax`, or the additive angular margin `aam`.
        margin: For `aam`, the margin in radians.
        margin_steps: For `aam`, the steps between which the margin rises from zero.
        aam_scale: For `aam`, the factor on the cosines.
        overlap: The samples that consecutive windows share. Null means a fifth of the window, as in the original.
        trim_silence: Let `embed` and the error rates see only the speech that a voice detector finds, as decisions do.
        min_speech: The seconds of speech below which a recording is nobody's. 0 is for a model of other sounds.
        false_accept_rate: The share of strangers with one sex and one channel that the thresholds let in. Null means
            equal errors.
        whitening: Whiten embeddings by the training speakers' covariance within a speaker, to which this share of
            its mean variance is added. Null turns it off.
        as_norm: Normalise scores against this many of the cohort's closest members, such as 300. Null turns it off.
        dcf_prior: The share of same-speaker trials that minDCF assumes.
        optimizer: The optimiser.
        schedule: The learning rate schedule.
        monitor: The validation score that picks `best.ckpt` and stops training: val/eer, val/min_dcf or
            val/gaussian_eer.
        monitor_mode: Whether less or more of it is better. It is needed only for a score of your own.
        previews: How many trials of each kind an evaluation shows, beside a DET curve and histograms. 0 shows nothing.
        init_from: A checkpoint to fine-tune. Its architecture is used, and speakers of the same name keep their rows.
        freeze: Parts of parameter names that are not trained, such as `front*`.
    """

    name = "rawnet2"
    usage_settings = ("overlap", "trim_silence", "min_speech", "false_accept_rate", "whitening", "as_norm", "dcf_prior")
    hub_task = "feature-extraction"
    calibrated = ("mean", "within", "cohort", "is_synthetic", "operating_points", "scoring")
    score_modes = MappingProxyType(dict.fromkeys(("val/eer", "val/min_dcf", "val/gaussian_eer"), "min"))
    loss_name = "val/gaussian_eer"  # Unseen speakers have no class, and so no loss.
    adamw_parts = ("classifier",)
    nominal_count = 100
    network: RawNet2Network

    def __init__(
        self,
        *,
        speakers: Sequence[str] | None = None,
        sample_rate: int = Architecture.sample_rate,
        window: int = Architecture.window,
        sinc_filters: int = Architecture.sinc_filters,
        sinc_taps: int = Architecture.sinc_taps,
        channels: Sequence[int] = Architecture.channels,
        gru_size: int = Architecture.gru_size,
        gru_layers: int = Architecture.gru_layers,
        embedding_size: int = Architecture.embedding_size,
        pre_activation: bool = True,
        energy_hop: int | None = None,
        max_frequency: float | None = None,
        energy_floor: float = Architecture.energy_floor,
        across_bands: bool = False,
        pooling: Pooling = "gru",
        loss: Loss = "softmax",
        margin: float = 0.2,
        margin_steps: tuple[int, int] = (0, 1000),
        aam_scale: float = 32.0,
        overlap: int | None = None,
        trim_silence: bool = False,
        min_speech: float = 0.5,
        false_accept_rate: float | None = 0.02,
        whitening: float | None = None,
        as_norm: int | None = None,
        dcf_prior: float = 0.01,
        optimizer: OrChanges[OptimizerSettings] = _OPTIMIZER,
        schedule: OrChanges[ScheduleSettings] = _SCHEDULE,
        monitor: str = "val/eer",
        monitor_mode: Mode | None = None,
        previews: int = 3,
        init_from: str | Path | None = None,
        freeze: Sequence[str] = (),
    ) -> None:
        architecture = Architecture(
            sample_rate=sample_rate,
            window=window,
            sinc_filters=sinc_filters,
            sinc_taps=sinc_taps,
            channels=tuple(channels),
            gru_size=gru_size,
            gru_layers=gru_layers,
            embedding_size=embedding_size,
            pre_activation=pre_activation,
            energy_hop=energy_hop,
            max_frequency=max_frequency,
            energy_floor=energy_floor,
            across_bands=across_bands,
            pooling=pooling,
            loss=loss,
        )
        super().__init__(
            architecture,
            optimizer=with_changes(_OPTIMIZER, optimizer),
            schedule=with_changes(_SCHEDULE, schedule),
            monitor=monitor,
            monitor_mode=monitor_mode,
            init_from=init_from,
            freeze=freeze,
        )
        self.margin, self.margin_steps, self.aam_scale = margin, margin_steps, aam_scale
        self.overlap, self.dcf_prior, self.previews = overlap, dcf_prior, previews
        self.scoring = Scoring(whitening, as_norm)
        self.trim_silence, self.min_speech, self.false_accept_rate = trim_silence, min_speech, false_accept_rate
        check_rate(false_accept_rate)
        check_range(self, "min_speech", low=0)
        check_range(self, "margin", low=0, below=1)
        check_range(self, "overlap", "previews", low=0)
        check_range(self, "aam_scale", low=1)
        check_range(self, "dcf_prior", low=1e-9, below=1)
        if not 0 <= margin_steps[0] <= margin_steps[1]:
            raise InputError(f"margin_steps must be a first and a last step, but it is {list(margin_steps)}.")
        self.evaluation = Evaluation(**trial_metrics(dcf_prior))
        if speakers is not None:
            names = [] if isinstance(speakers, str) else [str(name) for name in speakers]
            if len(names) < 2 or len(set(names)) < len(names):
                raise InputError(
                    f"speakers must be two or more different names, not {first_few(names) or repr(speakers)}."
                )
            self.make_network({"speakers": names, "named": True})

    def forward(self, waveform: Tensor) -> Tensor:
        """The network's embeddings of [batch, window]."""
        self.require_network()
        embeddings: Tensor = self.network(waveform)
        return embeddings

    def training_step(self, batch: Crops, batch_idx: int) -> Tensor:
        self._check(batch)
        (first, last), step, crops = self.margin_steps, self.global_step, batch.waveform
        if not isinstance(crops, Tensor):
            if batch.labels.min() < 0:
                raise InputError(
                    "A training item's speaker is not among the model's `speakers`. Add all of them there."
                )
            crops = torch.stack([random_window(recording, self.architecture.window) for recording in crops])
        margin = self.margin * (1 if step >= last else max(step - first, 0) / max(last - first, 1))
        logits = self.network.logits(self.network(crops), batch.labels, margin, self.aam_scale)
        return self.mean_loss(F.cross_entropy(logits, batch.labels, reduction="sum"), len(batch.labels))

    def validation_step(self, batch: Utterances | Crops, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Returns the network's embeddings, and keeps them: trials are scored once all recordings are embedded."""
        self._check(batch)
        results, embedded = self.evaluation[dataloader_idx], self.verifier.embed_batch(batch, self._is_being_fitted)
        if isinstance(batch, Utterances):
            numbers, speakers = batch.numbers, batch.speakers
        else:
            numbers, speakers = results.number_items(len(embedded))[0], batch.labels.tolist()
        for number, one, speaker in zip(numbers, embedded, speakers, strict=True):
            results.outputs[number] = one, speaker, isinstance(batch, Utterances)
        return torch.from_numpy(np.stack([one.embedding for one in embedded]))

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        for index, results in enumerate(self.evaluation):
            if not (outputs := results.gather_outputs()):
                continue
            embedded, speakers = [output[0] for output in outputs], np.array([output[1] for output in outputs])
            learnt: Measured = {}
            if outputs[0][2]:  # The datamodule's: the recordings of trials, and then the training speakers'.
                trials = self.trainer.datamodule.trials("test" if self.trainer.testing else "val")  # type: ignore[attr-defined]
                count = len(trials.names)
                embedded, learnt = embedded[:count], learn_speakers(embedded[count:], speakers[count:])
            else:
                chosen, trials = draw_trials([f"item-{n}" for n in range(len(speakers))], speakers, None)
                embedded = [embedded[number] for number in chosen]
            calibration, rate = learnt if self._is_being_fitted and index == 0 else None, self.false_accept_rate
            results.samples = evaluate(
                self.verifier, results.metrics, trials, embedded, calibration, rate, self.previews
            )
            for name, metric in results.metrics.items():
                results.log(self, name, metric)

    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batch: Utterances | Crops, batch_idx: int, dataloader_idx: int = 0) -> np.ndarray | Tensor:
        """For `Crops`, what `embed` gives. For `Utterances`, whitening is left to the writer, which does it once."""
        self._check(batch)
        embeddings = np.stack([one.embedding for one in self.verifier.embed_batch(batch)])
        return (
            embeddings if isinstance(batch, Utterances) else torch.from_numpy(self.verifier.scorer().finish(embeddings))
        )

    def _check(self, batch: Utterances | Crops) -> None:
        self.require_network()
        check_batch(batch, Utterances if isinstance(batch, Utterances) else Crops, describe_windows(self.windowing))

    # Inference.

    @property
    def sample_rate(self) -> int:
        return self.architecture.sample_rate

    @property
    def windowing(self) -> tuple[int, int, int]:
        """The sample rate, the window and the overlap."""
        window = self.architecture.window
        overlap = round(window / 5) if self.overlap is None else self.overlap
        if overlap >= window:
            raise InputError(
                f"overlap ({overlap:,}) must be below this network's window ({window:,}). Give a smaller one."
            )
        return self.sample_rate, window, overlap

    @property
    def decides_on_speech(self) -> bool:
        """Every model does, unless it is one of other sounds."""
        return self.trim_silence or self.min_speech > 0

    @property
    def verifier(self) -> Verifier:
        self.require_network()
        return Verifier(
            self.network,
            self.calibration,
            self.scoring,
            self.windowing,
            self.trim_silence,
            self.decides_on_speech,
            self.min_speech,
            has_training_speakers=bool(self.assets and self.assets["named"]),
            may_use_threads=not self._is_being_fitted,
        )

    @property
    def threshold(self) -> float | None:
        """That for the cleanest kind of audio, while the way of scoring is unchanged. Setting it sets every kind's."""
        return None if self.assets is None else self.verifier.thresholds.cleanest

    @threshold.setter
    def threshold(self, value: float) -> None:
        self.verifier.thresholds.set_all(value)

    def embed(self, audio: Any, sample_rate: int | None = None, *, require_speech: bool = False) -> Tensor:
        """[size] for a path or a waveform, and [n, size] for a list of them. It is not scaled to length one.

        A waveform may have an axis of channels. `sample_rate` is the waveforms', if it is not the model's.
        """
        return self.verifier.embed(audio, sample_rate, require_speech)

    def embed_differentiable(self, waveforms: Tensor, lengths: Sequence[int] | Tensor | None = None) -> Tensor:
        """What `embed` gives for each row of [batch, samples] at the model's rate, with gradients, as for a loss.

        `lengths` are those without padding. Which samples are speech is decided without a gradient.
        """
        return self.verifier.embed_differentiable(waveforms, lengths)

    def verify(self, a: Any, b: Any, threshold: float | None = None, sample_rate: int | None = None) -> Verification:
        """Whether two paths or waveforms have one speaker: whether their score reaches `threshold`, or the model's."""
        return self.verifier.verify(a, b, threshold, sample_rate)

    def cluster(
        self,
        audio: Any,
        num_speakers: int | None = None,
        *,
        threshold: float | None = None,
        sample_rate: int | None = None,
    ) -> dict[Any, int]:
        """Each recording's speaker as a number from 0, or -1 if it has no speech.

        `audio` is a folder or a list of paths or waveforms, and the keys are relative paths or places in the list.
        Without `num_speakers`, groups merge while their mean score reaches `threshold`, or the model's.
        """
        return self.verifier.cluster(audio, num_speakers, threshold, sample_rate)

    def calibrate(
        self,
        trials: AnyPath,
        trials_dir: AnyPath | None = None,
        cohort_dir: AnyPath | None = None,
        *,
        false_accept_rate: float | None = None,
        conditions: bool = True,
    ) -> dict[str, float]:
        """Set the thresholds and the probabilities from a trial list, and give the scores on it.

        Args:
            trials: The list. `save_checkpoint` keeps the result.
            trials_dir: Where its recordings are, if not beside it.
            cohort_dir: Other speakers, laid out like training data, for `whitening` and `as_norm` to learn from.
            false_accept_rate: The share of strangers to let in. Null means the model's, or else equal errors.
            conditions: Measure under noise, telephone and the other conditions too. Without them, the model decides
                only on the list's own kinds of audio.
        """
        check_rate(rate := self.false_accept_rate if false_accept_rate is None else false_accept_rate)
        found = TrialFiles.read(local_path(trials), local_path(trials_dir) if trials_dir else None, labelled=True)
        return calibrate(self.verifier, found, cohort_dir, rate, conditions, self.dcf_prior)

    # The network and its speakers.

    def _assets_from_data(self, data: Any) -> Assets | None:
        names = data.class_names() if isinstance(data, SpeakerData) else None
        return None if names is None else {"speakers": names, "named": True}

    def _create_network(self, assets: Assets, draws_weights: bool) -> None:
        self.network = RawNet2Network(self.architecture, len(assets["speakers"]))

    def _row_names(self, assets: Assets) -> RowNames:
        names: list[str] = assets["speakers"]
        return dict.fromkeys(("network.classifier.weight", "network.classifier.bias"), names)

    def _float32_parts(self) -> list[nn.Module | Tensor]:
        network = self.network  # All but the blocks' products.
        norms = (part for part in network.blocks.modules() if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d))
        return [*(part for part in network.children() if part is not network.blocks), *norms]

    @property
    def collate_fn(self) -> Callable[[Sequence[Any]], Crops]:
        """`collate` with this model's speakers and sample rate, for a `DataLoader` of your own."""
        self.require_network()
        rows = {name: row for row, name in enumerate((self.assets or {})["speakers"])}
        return partial(collate, speakers=rows, sample_rate=self.sample_rate)

    def compiled_parts(self) -> list[nn.Module]:
        return [self.network.front, *self.network.blocks]  # The compiler cannot follow a GRU.

    @classmethod
    def read_original(cls, path: Path, settings: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        return read_model(cls, path, settings)

    def write_for_runtime(self, path: Location) -> None:
        write_graph(self.verifier, path)

    def anonymise(self, checkpoint: dict[str, Any]) -> None:
        anonymise(checkpoint, self.verifier)
