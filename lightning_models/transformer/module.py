"""The Transformer's LightningModule."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.distributed import all_ranks_together, from_all_ranks
from lightning_models.errors import InputError
from lightning_models.evaluation import Evaluation, Samples
from lightning_models.framework import Callback
from lightning_models.metrics import BLEU, CHRF, WeightedMean
from lightning_models.optim import OptimizerSettings, ScheduleSettings
from lightning_models.reporting import say, warn, warn_on_this_rank
from lightning_models.settings import check_range, with_changes
from lightning_models.storage.atomic import atomic_folder
from lightning_models.storage.checkpoint import RECORD, RUN_SETTINGS
from lightning_models.storage.remote import Location
from lightning_models.training.callbacks import AccumulationByEpoch
from lightning_models.training.checks import check_batch
from lightning_models.training.fine_tuning import RowNames
from lightning_models.training.importing import continuation
from lightning_models.training.memory_check import fits_in_memory
from lightning_models.training.module import Mode
from lightning_models.training.network_module import Assets
from lightning_models.training.persistent import PersistentModule
from lightning_models.transformer import fairseq
from lightning_models.transformer.architecture import Architecture, FinalNorm, Norm, Positions, Preset, Tying
from lightning_models.transformer.batch import Lines, Pairs, ParallelData, collate
from lightning_models.transformer.ctranslate import write_ctranslate2
from lightning_models.transformer.decoding import Hypothesis, Search
from lightning_models.transformer.loss import Losses, projected_cross_entropy
from lightning_models.transformer.network import TransformerNetwork
from lightning_models.transformer.translator import Speed, Translator, checked_text, report_limits
from lightning_models.transformer.vocabulary import PAD, SIDES, Vocabulary

_OPTIMIZER = OptimizerSettings(name="adamw", lr=5e-4, betas=(0.9, 0.98))
_SCHEDULE = ScheduleSettings(name="inverse_sqrt", warmup_steps=4000)


class Transformer(PersistentModule[Architecture]):
    """Translation with the Transformer of Vaswani et al. (2017).

    Args:
        preset: The original's architecture that the settings from `dim` to `attention_bias` change; null keeps it.
        dim: The width of the embeddings and of every layer.
        ffn_dim: The inner width of the feed-forward blocks.
        heads: The number of attention heads.
        encoder_layers: The encoder's depth.
        decoder_layers: The decoder's depth.
        dropout: Dropout on the embeddings and on each block's output.
        attention_dropout: Dropout on the attention weights.
        activation_dropout: Dropout after the ReLU.
        norm: Whether layer norm comes after each residual sum or before each block.
        final_norm: Under `pre`, the stacks that end in a layer norm. fairseq's oldest models have none.
        tie_embeddings: `decoder` shares the decoder's input and output matrices; `all` adds the encoder's.
        positions: The kind of position vectors.
        max_positions: The most tokens in a sentence, on either side.
        attention_bias: Whether the attention's projections have biases.
        vocabulary: From Python, the subwords of both languages. Null takes them from the data.
        label_smoothing: The probability that is spread evenly over all ids.
        optimizer: The optimiser.
        schedule: The learning rate schedule.
        update_freq: The batches in an update for each epoch, the last repeating. Empty leaves it to the Trainer.
        monitor: The validation score that picks `best.ckpt` and stops training: val/bleu, val/chrf or val/loss.
        monitor_mode: Whether less or more of it is better. It is needed only for a score of your own.
        beam: How many hypotheses the search keeps.
        lenpen: Scores are divided by the length to this power, so more gives longer translations.
        unkpen: What is subtracted from the log-probability of `<unk>`.
        unnormalized: Do not divide scores by the length.
        min_len: The fewest tokens before `</s>`.
        max_len_a: A translation has at most `max_len_a` times the source's tokens plus `max_len_b`.
        max_len_b: See `max_len_a`.
        no_early_stop: Search on after `beam` hypotheses have ended, until none can be bettered.
        sampling: Draw `beam` translations at random, instead of searching. The best is given.
        sampling_topk: Draw each token from so many likeliest. Null means all.
        sampling_temperature: Log-probabilities are divided by this before each draw.
        sampling_seed: Decides the draws, together with each source.
        ensemble: Checkpoints with the same dictionaries, whose probabilities are averaged with this model's.
        int8: Translate in 8-bit integers, on an x86 processor. That is faster for wide networks, and slightly worse.
        prefix_size: When scoring, so many tokens at the start of each reference are forced.
        bleu_lowercase: Score lower-cased text.
        bleu_tokenizer: sacreBLEU's tokenizer. Null follows the target language.
        previews: How many translations each evaluation shows.
        init_from: A checkpoint to fine-tune. Its architecture and tokenizer are used.
        new_vocabulary: With `init_from`, learn a vocabulary from the new data; shared tokens keep their weights.
        freeze: Parts of parameter names that are not trained, such as `encoder.layers`.
    """

    name = "transformer"
    usage_settings = (
        "beam",
        "lenpen",
        "unkpen",
        "unnormalized",
        "max_len_a",
        "max_len_b",
        "bleu_lowercase",
        "bleu_tokenizer",
    )
    hub_task = "translation"
    export_formats = ("ctranslate2", "safetensors")
    adjustable = ("dropout", "attention_dropout", "activation_dropout")
    in_memory = ("vocabulary",)
    score_modes = MappingProxyType({"val/bleu": "max", "val/chrf": "max", "val/loss": "min", "val/nll": "min"})
    adamw_parts = ("embedding", "output")
    has_fixed_shapes = False
    loss_unit = math.log(2)  # Bits per token, as the originals report it.
    network: TransformerNetwork
    vocabulary: Vocabulary

    def __init__(
        self,
        preset: Preset = "transformer",
        *,
        dim: int | None = None,
        ffn_dim: int | None = None,
        heads: int | None = None,
        encoder_layers: int | None = None,
        decoder_layers: int | None = None,
        dropout: float | None = None,
        attention_dropout: float | None = None,
        activation_dropout: float | None = None,
        norm: Norm | None = None,
        final_norm: FinalNorm | None = None,
        tie_embeddings: Tying | None = None,
        positions: Positions | None = None,
        max_positions: int | None = None,
        attention_bias: bool | None = None,
        vocabulary: Vocabulary | None = None,
        label_smoothing: float = 0.1,
        optimizer: OptimizerSettings = _OPTIMIZER,
        schedule: ScheduleSettings = _SCHEDULE,
        update_freq: Sequence[int] = (),
        monitor: str = "val/bleu",
        monitor_mode: Mode | None = None,
        beam: int = Search.beam,
        lenpen: float = Search.lenpen,
        unkpen: float = Search.unkpen,
        unnormalized: bool = Search.unnormalized,
        min_len: int = Search.min_len,
        max_len_a: float = Search.max_len_a,
        max_len_b: int = Search.max_len_b,
        no_early_stop: bool = Search.no_early_stop,
        sampling: bool = Search.sampling,
        sampling_topk: int | None = Search.sampling_topk,
        sampling_temperature: float = Search.sampling_temperature,
        sampling_seed: int = Search.sampling_seed,
        ensemble: Sequence[str | Path] = (),
        int8: bool = False,
        prefix_size: int = 0,
        bleu_lowercase: bool = False,
        bleu_tokenizer: str | None = None,
        previews: int = 5,
        init_from: str | Path | None = None,
        new_vocabulary: bool = False,
        freeze: Sequence[str] = (),
    ) -> None:
        architecture = Architecture.from_preset(
            preset,
            dim=dim,
            ffn_dim=ffn_dim,
            heads=heads,
            encoder_layers=encoder_layers,
            decoder_layers=decoder_layers,
            dropout=dropout,
            attention_dropout=attention_dropout,
            activation_dropout=activation_dropout,
            norm=norm,
            final_norm=final_norm,
            tie_embeddings=tie_embeddings,
            positions=positions,
            max_positions=max_positions,
            attention_bias=attention_bias,
        )
        super().__init__(
            architecture,
            optimizer=with_changes(_OPTIMIZER, optimizer),
            schedule=with_changes(_SCHEDULE, schedule),
            monitor=monitor,
            monitor_mode=monitor_mode,
            init_from=init_from,
            keep_assets=not new_vocabulary and vocabulary is None,
            freeze=freeze,
        )
        self.label_smoothing = label_smoothing
        check_range(self, "label_smoothing", low=0, below=1)
        self._accumulation = [AccumulationByEpoch(update_freq)] if update_freq else []
        self.search = Search(
            beam=beam,
            lenpen=lenpen,
            unkpen=unkpen,
            unnormalized=unnormalized,
            min_len=min_len,
            max_len_a=max_len_a,
            max_len_b=max_len_b,
            no_early_stop=no_early_stop,
            sampling=sampling,
            sampling_topk=sampling_topk,
            sampling_temperature=sampling_temperature,
            sampling_seed=sampling_seed,
        )
        self.int8, self.prefix_size, self.previews, self._speed = int8, prefix_size, previews, Speed()
        check_range(self, "prefix_size", "previews", low=0)
        self._ensemble = self._members(ensemble)  # In a plain list, so that they stay out of the state dict.
        self.pin_hparams(ensemble=[], vocabulary=None)  # A checkpoint needs no other file, and has the vocabulary.
        self.evaluation = Evaluation(
            bleu=BLEU(tokenizer=bleu_tokenizer, lowercase=bleu_lowercase),
            chrf=CHRF(bleu_lowercase),
            loss=WeightedMean(),
            nll=WeightedMean(),
        )
        if vocabulary is not None:
            self._build_network({"vocabulary": vocabulary.to_plain(), "languages": None})

    @classmethod
    def _import_original(cls, path: str | os.PathLike[str], **settings: Any) -> tuple[Self, dict[str, Any]]:
        original = fairseq.read(Path(path), settings)
        assets = {"vocabulary": original.vocabulary.to_plain(), "languages": original.languages}
        model = cls.with_weights(original.settings, assets, original.weights, path)
        checkpoint = continuation(model.to_checkpoint(), original.run.position, original.optimizer_states)
        checkpoint[RECORD] |= {"plateau": asdict(original.run.plateau), RUN_SETTINGS: original.run.run_settings()}
        return model, checkpoint | {"datamodule_hyper_parameters": original.run.data_settings()}

    def _assets_from_data(self, datamodule: Any) -> Assets | None:
        if not isinstance(datamodule, ParallelData) or (vocabulary := datamodule.learn_vocabulary()) is None:
            return None
        return {"vocabulary": vocabulary.to_plain(), "languages": list(datamodule.languages)}

    def _create_network(self, assets: Assets, fresh: bool) -> None:
        self.vocabulary = Vocabulary.from_plain(assets["vocabulary"])
        source, target = self.vocabulary.source_symbols, self.vocabulary.target_symbols
        if self.architecture.tie_embeddings == "all" and source != target:
            raise InputError(
                "tie_embeddings 'all' needs one dictionary, but the two languages have different ones. "
                "Set --model.tie_embeddings decoder, or run the preprocessing with a joined dictionary."
            )
        self.network = TransformerNetwork(self.architecture, len(source), len(target))

    def _row_names(self, assets: Assets) -> RowNames:
        vocabulary = Vocabulary.from_plain(assets["vocabulary"])
        return {
            "network.encoder.embedding.tokens.weight": vocabulary.source_symbols,
            "network.decoder.embedding.tokens.weight": vocabulary.target_symbols,
            "network.output.weight": vocabulary.target_symbols,
        }

    @classmethod
    def describe_assets(cls, assets: Assets) -> dict[str, str]:
        vocabulary = Vocabulary.from_plain(assets["vocabulary"])
        sizes = f"{len(vocabulary.source_symbols):,} source and {len(vocabulary.target_symbols):,} target tokens"
        return {"languages": " to ".join(assets["languages"] or ["not recorded"]), "vocabulary": sizes}

    @property
    def languages(self) -> tuple[str, str] | None:
        """The source and target language that the model was trained on, if they are known."""
        return tuple(self.assets["languages"]) if self.assets and self.assets["languages"] else None

    def _data_languages(self) -> tuple[str, str] | None:
        datamodule = getattr(self.attached_trainer, "datamodule", None)
        return datamodule.languages if isinstance(datamodule, ParallelData) else self.languages

    @property
    def collate_fn(self) -> Callable[[Sequence[Any]], Pairs]:
        """`collate` with this model's vocabulary, for a `DataLoader` of your own."""
        self.require_network()
        return partial(collate, vocabulary=self.vocabulary)

    def configure_callbacks(self) -> list[Callback]:
        return [*super().configure_callbacks(), *self._accumulation]

    def on_fit_start(self) -> None:
        if self._ensemble:
            raise InputError("An ensemble translates, and cannot be trained. Leave out --model.ensemble.")
        if self.assets is not None and (languages := self._data_languages()):  # Fine-tuning may change them.
            self.assets = self.assets | {"languages": list(languages)}

    def on_train_start(self) -> None:
        datamodule = getattr(self.trainer, "datamodule", None)
        with all_ranks_together():
            for pairs in datamodule.largest_batches() if isinstance(datamodule, ParallelData) else ():
                if not fits_in_memory(self.trainer, self._loss_per_token, pairs.to(self.device)):
                    rows, length = len(pairs.source), max(pairs.source.shape[1], pairs.target.shape[1])
                    raise InputError(
                        f"Out of memory on the largest batch, of {rows:,} pairs of {length:,} tokens, which is tried "
                        "first. Lower --data.max_tokens, and raise --trainer.accumulate_grad_batches to keep the total."
                    )

    def _export(self, path: Location) -> None:
        with atomic_folder(path) as folder:
            write_ctranslate2(self.network, self.vocabulary, self.search, folder)

    def compiled_parts(self) -> list[nn.Module]:
        return [*self.network.encoder.layers, *self.network.decoder.layers]

    def _loss_per_token(self, pairs: Pairs) -> Tensor:
        return self._losses(pairs).total / pairs.target_tokens

    def forward(self, source: Tensor, previous: Tensor) -> Tensor:
        """Logits [batch, target length, target ids]; see `TransformerNetwork.forward`."""
        self.require_network()
        logits: Tensor = self.network(source, previous)
        return logits

    def _losses(self, pairs: Pairs) -> Losses:
        states = self.network.features(pairs.source, pairs.previous)
        return projected_cross_entropy(states, self.network.output.weight, pairs.target, self.label_smoothing)

    def training_step(self, batch: Pairs, batch_idx: int) -> Tensor:
        check_batch(batch, Pairs)
        return self.mean_loss(self._losses(batch).total, (batch.target != PAD).sum())

    def validation_step(self, batch: Lines | Pairs, batch_idx: int, dataloader_idx: int = 0) -> list[str]:  # type: ignore[override]
        """Updates BLEU, chrF and the losses, and returns the translations."""
        self.require_network()
        results, lines = self.evaluation[dataloader_idx], self._as_lines(batch, dataloader_idx)
        sources = lines.source_ids or self.vocabulary.encode(lines.sources, "source")
        targets = lines.target_ids or self.vocabulary.encode(lines.references, "target")

        limit = self.architecture.max_positions  # The loss of a longer line is that of its beginning.
        losses = self._losses(Pairs.of(*([ids[:limit] for ids in side] for side in (sources, targets))).to(self.device))
        lengths = torch.tensor(
            [[len(source), min(len(target), limit)] for source, target in zip(sources, targets, strict=True)]
        )
        tokens = lengths[:, 1] * (lengths > 1).any(1)  # A pair of blank lines does not count.
        for name, values in (("loss", losses.smoothed), ("nll", losses.nll)):
            results.metrics[name].update(
                values.sum(1).cpu().double() / lengths[:, 1] / self.loss_unit, tokens, lines.numbers
            )

        with self._translator({}, self._speed) as translator:
            translations = translator.translate(sources, [ids[: min(self.prefix_size, limit)] for ids in targets])
        texts, languages = [translation.text for translation in translations], self._data_languages()
        results.metrics.bleu.language = languages[1] if languages else None
        for name in ("bleu", "chrf"):
            results.metrics[name].update(texts, lines.all_references, lines.numbers)
        results.log(self)
        shown = zip(lines.numbers, lines.sources, translations, lines.references, strict=True)
        results.outputs |= dict(zip(lines.numbers, shown, strict=True))
        return texts

    test_step = validation_step  # type: ignore[assignment]

    def on_validation_epoch_end(self) -> None:
        for results in self.evaluation:
            if not (outputs := results.gather_outputs()):
                continue
            numbers, _, translations, _ = zip(*outputs, strict=True)
            if not self.trainer.sanity_checking:
                report_limits(translations, numbers, warn)
            results.samples = Samples(predictions=[translation.text for translation in translations])
            results.samples.preview = "\n\n".join(
                f"source:      {source}\ntranslation: {translation.text}\nreference:   {reference}"
                for _, source, translation, reference in outputs[: self.previews]
            )
            for name in ("bleu", "chrf"):
                results.metrics[name].compute()
                results.samples.notes[f"{name}_signature"] = results.metrics[name].signature

    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batch: Lines | Pairs, batch_idx: int, dataloader_idx: int = 0) -> list[str]:
        with self._translator({}, self._speed) as translator:
            lines = self._as_lines(batch, dataloader_idx)
            translations = translator.translate(lines.source_ids or self.vocabulary.encode(lines.sources, "source"))
        report_limits(translations, lines.numbers, warn_on_this_rank)
        return [translation.text for translation in translations]

    def _as_lines(self, batch: Lines | Pairs, dataloader_idx: int) -> Lines:
        if isinstance(batch, Lines):
            return batch
        check_batch(batch, Pairs)
        numbers, _ = self.evaluation[dataloader_idx].number_items(len(batch.source))
        return Lines.of(batch, numbers, self.vocabulary)

    def _report_speed(self) -> None:
        speed, self._speed = Speed.over_ranks(from_all_ranks(self._speed)), Speed()
        if speed.sentences:
            say(str(speed))

    on_validation_end = on_test_end = on_predict_end = _report_speed

    @contextmanager
    def _translator(self, settings: dict[str, Any], speed: Speed) -> Iterator[Translator]:
        changes = dict(settings)
        others = self._members(changes.pop("ensemble")) if "ensemble" in changes else self._ensemble
        with ExitStack() as modes:
            for model in (self, *others):
                modes.enter_context(model.inference())
            for number, model in enumerate(others):
                if any(model.vocabulary.symbols(side) != self.vocabulary.symbols(side) for side in SIDES):
                    raise InputError(f"ensemble[{number}] has other dictionaries than this model. Leave it out.")
            networks = [self.network, *(model.to(self.device).network for model in others)]
            if changes.pop("int8", self.int8):
                networks = [kernels.in_int8(network) for network in networks]
            trainer = self.attached_trainer
            is_in_training = trainer is not None and trainer.state.fn == "fit" and not trainer.state.stopped
            yield Translator(networks, self.vocabulary, with_changes(self.search, changes), speed, is_in_training)

    @staticmethod
    def _members(ensemble: Any) -> list["Transformer"]:
        listed = [ensemble] if isinstance(ensemble, str | os.PathLike | Transformer) else ensemble
        return [one if isinstance(one, Transformer) else Transformer.load_from_checkpoint(one) for one in listed]

    def translate(
        self, sentences: Iterable[str], *, prefixes: Iterable[str] | None = None, pre_split: bool = False, **search: Any
    ) -> list[str]:
        """One translation for each sentence, in order, each beginning with the words of its prefix.

        `search` overrides `beam` and the other search settings. `pre_split` text is subwords with spaces between them.
        """
        if search.get("nbest", 1) != 1:
            raise InputError("`translate` gives one translation a sentence. For n-best lists, use `generate`.")
        with self._translator(search, Speed()) as translator:
            encode, starts = partial(self.vocabulary.encode, pre_split=pre_split), None
            if prefixes is not None:
                starts = [ids[:-1] for ids in encode(checked_text(prefixes, "prefixes"), "target")]
            translations = translator.translate(encode(checked_text(sentences, "sentences"), "source"), starts)
        report_limits(translations, range(len(translations)), warn_on_this_rank)
        return [translation.text for translation in translations]

    def generate(
        self, source_ids: Iterable[Any], *, prefixes: Iterable[Any] | None = None, **search: Any
    ) -> list[list[Hypothesis]]:
        """The `nbest` best hypotheses for each list of ids, which must end in `</s>`, each beginning with its prefix.

        `search` overrides the model's settings from `beam` to `int8`, and may give `nbest`. Here `ensemble` takes
        models as well as paths.
        """
        with self._translator(search, Speed()) as translator:
            return translator.generate(source_ids, prefixes)
