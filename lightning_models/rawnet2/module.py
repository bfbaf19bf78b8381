"""RawNet2's LightningModule."""

import itertools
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
from lightning_models.checkpoints.format import RECORD
from lightning_models.checkpoints.importing import continuation
from lightning_models.checkpoints.onnx_graphs import Graph, write_onnx
from lightning_models.core.checks import check_batch
from lightning_models.core.evaluation import Evaluation
from lightning_models.core.module import Mode
from lightning_models.core.network_module import Assets
from lightning_models.core.randomness import seeded_cpu
from lightning_models.core.reporting import first_few, say, warn
from lightning_models.core.settings import check_range, fields_among, plain, with_changes
from lightning_models.errors import InputError
from lightning_models.files.remote import AnyPath, Location
from lightning_models.optim import OptimizerSettings, ScheduleSettings
from lightning_models.rawnet2.batch import Crops, SpeakerData, Utterances, collate
from lightning_models.rawnet2.convert import original as checkpoint_import
from lightning_models.rawnet2.evaluation import draw_trials, trial_metrics
from lightning_models.rawnet2.inference import VerifyingModule, check_rate
from lightning_models.rawnet2.network.architecture import Architecture, Loss, Pooling
from lightning_models.rawnet2.network.embedder import RawNet2Network
from lightning_models.rawnet2.recording import Recording
from lightning_models.rawnet2.scoring.scorer import Calibration, Scoring, describe_speakers, with_synthetic_cohort
from lightning_models.rawnet2.windows import cut_windows, random_window

_OPTIMIZER = OptimizerSettings(name="adam", lr=1e-3, weight_decay=1e-4, no_decay=["*norm"], amsgrad=True)
_SCHEDULE = ScheduleSettings(name="inverse_time")


def _unnamed(speakers: int) -> Assets:
    return {"speakers": [f"#{number}" for number in range(speakers)], "named": False}


class RawNet2(VerifyingModule):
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
        pooling: The pooling over time: the original's `gru`, or the mean and standard deviation.
        loss: The original's `softmax`, or the additive angular margin `aam`.
        margin: For `aam`, the margin in radians.
        margin_steps: For `aam`, the steps between which the margin rises from zero.
        aam_scale: For `aam`, the factor on the cosines.
        overlap: The samples that consecutive windows share. Null means a fifth of the window, as in the original.
        trim_silence: Embed only the speech that a voice detector finds.
        min_speech: The seconds of speech below which a recording is nobody's. 0 turns that check off.
        false_accept_rate: The share of strangers that validation sets the threshold to let in. Null means equal errors.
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
    export_formats = ("onnx", "safetensors")
    score_modes = MappingProxyType(dict.fromkeys(("val/eer", "val/min_dcf", "val/gaussian_eer"), "min"))
    loss_name = "val/gaussian_eer"  # Unseen speakers have no class, and so no loss.
    adamw_parts = ("classifier",)
    nominal_count = 100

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
        pooling: Pooling = "gru",
        loss: Loss = "softmax",
        margin: float = 0.2,
        margin_steps: tuple[int, int] = (0, 1000),
        aam_scale: float = 32.0,
        overlap: int | None = None,
        trim_silence: bool = False,
        min_speech: float = 0.5,
        false_accept_rate: float | None = None,
        whitening: float | None = None,
        as_norm: int | None = None,
        dcf_prior: float = 0.01,
        optimizer: OptimizerSettings = _OPTIMIZER,
        schedule: ScheduleSettings = _SCHEDULE,
        monitor: str = "val/eer",
        monitor_mode: Mode | None = None,
        previews: int = 3,
        init_from: str | Path | None = None,
        freeze: Sequence[str] = (),
    ) -> None:
        super().__init__(
            Architecture(**fields_among(Architecture, locals())),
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
            self._build_network({"speakers": names, "named": True})

    @classmethod
    def _import_original(cls, path: AnyPath, **settings: Any) -> tuple[Self, dict[str, Any]]:
        """The settings `trials`, `trials_dir` and `cohort_dir` go to `calibrate`."""
        places = {name: settings.pop(name) for name in ("trials", "trials_dir", "cohort_dir") if name in settings}
        original, speakers = checkpoint_import.read(Path(path), settings)
        model = cls.with_weights(original.settings, _unnamed(speakers), original.weights, path)
        if "trials" in places:
            model.calibrate(**places)
        elif places:
            raise InputError(f"{min(places)} is for calibrating, so give trials too.")
        else:
            say("The model has no threshold until it is calibrated on a trial list: give the setting `trials`.")
        return model, continuation(model.to_checkpoint(), original.position, original.optimizer_states)

    def _assets_from_data(self, datamodule: Any) -> Assets | None:
        names = datamodule.class_names() if isinstance(datamodule, SpeakerData) else None
        return None if names is None else {"speakers": names, "named": True}

    def _create_network(self, assets: Assets, fresh: bool) -> None:
        self.network = RawNet2Network(self.architecture, len(assets["speakers"]))

    def _row_names(self, assets: Assets) -> RowNames:
        parts = ("weight", "bias") if self.architecture.loss == "softmax" else ("weight",)
        return {f"network.classifier.{part}": assets["speakers"] for part in parts}

    def _float32_parts(self) -> list[nn.Module | Tensor]:
        network = self.network  # All but the blocks' products.
        norms = (part for part in network.blocks.modules() if isinstance(part, nn.BatchNorm1d))
        return [*(part for part in network.children() if part is not network.blocks), *norms]

    def _anonymise(self, checkpoint: dict[str, Any]) -> None:
        record = checkpoint[RECORD]
        record["assets"] = _unnamed(speakers := len(record["assets"]["speakers"]))
        checkpoint["hyper_parameters"] |= {"speakers": None} | plain(self.scorer().scoring)
        with seeded_cpu(0):  # A trained row is its speaker's voiceprint.
            untrained = nn.Linear(self.architecture.embedding_size, speakers).state_dict(prefix="network.classifier.")
        weights = checkpoint["state_dict"]
        weights |= {name: untrained[name].to(weights[name].dtype) for name in untrained.keys() & weights.keys()}
        if "cohort" in (learnt := record["calibration"]) and not learnt.get("is_synthetic"):  # An earlier release's.
            record["calibration"] = with_synthetic_cohort(learnt)
            if self.scoring.as_norm and self.threshold is not None:
                record["calibration"] |= {"threshold": None, "logistic": None}
                warn(
                    "This model's cohort holds voiceprints. The export has a synthetic one, which shifts the scores, "
                    "and so it has no threshold. Load the export, call `calibrate`, and export that."
                )

    @property
    def collate_fn(self) -> Callable[[Sequence[Any]], Crops]:
        """`collate` with this model's speakers and sample rate, for a `DataLoader` of your own."""
        self.require_network()
        rows = {name: row for row, name in enumerate((self.assets or {})["speakers"])}
        return partial(collate, speakers=rows, sample_rate=self.sample_rate)

    def forward(self, waveform: Tensor) -> Tensor:
        """The network's embeddings of [batch, window]."""
        self.require_network()
        embeddings: Tensor = self.network(waveform)
        return embeddings

    def _export(self, path: Location) -> None:
        (rate, window, overlap), whitening = self.windowing, self.scorer().whitening()
        parts = [torch.from_numpy(part).to(self.device) for part in whitening or ()]

        def embed(waveform: Tensor) -> Tensor:
            embeddings: Tensor = self.network(waveform)
            return (embeddings - parts[0]) @ parts[1] if parts else embeddings

        axes = {0: "batch", 1: "samples"} if self.architecture.energy_hop else {0: "batch"}
        threshold = None if self.scoring.as_norm else self.threshold  # Under AS-norm it is not one of cosines.
        facts = {"sample_rate": rate, "window": window, "overlap": overlap, "threshold": threshold}
        facts |= {"trim_silence": True} if self.trim_silence else {}
        graph = Graph(embed, {"waveform": (torch.zeros(2, window, device=self.device), axes)}, "embedding", facts)
        write_onnx(graph, self.network, path)

    def compiled_parts(self) -> list[nn.Module]:
        return [self.network.front, *self.network.blocks]  # The compiler cannot follow a GRU.

    def _crops(self, batch: Crops) -> Tensor:
        check_batch(batch, Crops)
        if isinstance(batch.waveform, Tensor):
            return batch.waveform
        if batch.labels.min() < 0:
            raise InputError("A training item's speaker is not among the model's `speakers`. Add all of them there.")
        return torch.stack([random_window(recording, self.architecture.window) for recording in batch.waveform])

    def training_step(self, batch: Crops, batch_idx: int) -> Tensor:
        (first, last), step = self.margin_steps, self.global_step
        margin = self.margin * (1 if step >= last else max(step - first, 0) / max(last - first, 1))
        logits = self.network.logits(self.network(self._crops(batch)), batch.labels, margin, self.aam_scale)
        return self.mean_loss(F.cross_entropy(logits, batch.labels, reduction="sum"), len(batch.labels))

    def _embed_batch(self, batch: Utterances | Crops) -> np.ndarray:
        if isinstance(batch, Utterances):
            return self._mean_embeddings((one() if callable(one) else one for one in batch.windows), len(batch.numbers))
        check_batch(batch, Crops)
        blocks = (
            Recording(one, None, self.sample_rate).blocks(trim=True)
            if self.trim_silence
            else [one.float().cpu().numpy()]
            for one in batch.waveform
        )
        windows = (cut_windows(own, *self.windowing[1:]) for own in blocks)
        return self._mean_embeddings(windows, len(batch.labels))

    def validation_step(self, batch: Utterances | Crops, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Returns the network's embeddings, and keeps them: trials are scored once all recordings are embedded."""
        results, embeddings = self.evaluation[dataloader_idx], self._embed_batch(batch)
        if isinstance(batch, Utterances):
            numbers, speakers = batch.numbers, batch.speakers
        else:
            numbers, speakers = results.number_items(len(embeddings))[0], batch.labels.tolist()
        conditions = itertools.repeat(batch.conditions if isinstance(batch, Utterances) else 0)
        results.outputs |= dict(zip(numbers, zip(embeddings, speakers, conditions, strict=False), strict=True))
        return torch.from_numpy(embeddings)

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        for index, results in enumerate(self.evaluation):
            if not (outputs := results.gather_outputs()):
                continue
            embeddings, speakers, counts = map(np.array, zip(*outputs, strict=True))
            learnt: Calibration = {}
            calibrates = self.trainer.state.fn == "fit" and index == 0
            if conditions := int(counts.min()):  # The datamodule's: the recordings of trials, then training speakers'.
                trials = self.trainer.datamodule.trials("test" if self.trainer.testing else "val")  # type: ignore[attr-defined]
                if (is_known := speakers >= 0).any():
                    learnt = describe_speakers(embeddings[is_known], speakers[is_known])
                embeddings = embeddings[~is_known].reshape(-1, conditions, embeddings.shape[1])
            else:
                chosen, trials = draw_trials([f"item-{n}" for n in range(len(speakers))], speakers, None)
                embeddings = embeddings[chosen, None]
            results.samples = self._score_trials(
                results.metrics, trials, embeddings, learnt if calibrates else None, self.false_accept_rate
            )
            for name, metric in results.metrics.items():
                results.log(self, name, metric)

    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batch: Utterances | Crops, batch_idx: int, dataloader_idx: int = 0) -> np.ndarray | Tensor:
        """For `Crops`, what `embed` gives. For `Utterances`, whitening is left to the writer, which does it once."""
        embeddings = self._embed_batch(batch)
        return embeddings if isinstance(batch, Utterances) else torch.from_numpy(self.scorer().finish(embeddings))
