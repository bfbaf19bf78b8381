"""The Transformer's LightningModule."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_models.checkpoints.fine_tuning import RowNames
from lightning_models.checkpoints.format import RECORD, RUN_SETTINGS
from lightning_models.checkpoints.importing import continuation
from lightning_models.core.callbacks import AccumulationByEpoch
from lightning_models.core.checks import check_batch
from lightning_models.core.distributed import all_ranks_together, from_all_ranks
from lightning_models.core.evaluation import Evaluation, Samples
from lightning_models.core.framework import Callback
from lightning_models.core.loops import Position
from lightning_models.core.memory_check import fits_in_memory
from lightning_models.core.module import Mode
from lightning_models.core.network_module import Assets
from lightning_models.core.reporting import first_few, say, warn
from lightning_models.core.settings import check_range, fields_among, with_changes
from lightning_models.errors import InputError
from lightning_models.files.atomic import atomic_folder
from lightning_models.files.remote import Location
from lightning_models.metrics import BLEU, CHRF, WeightedMean
from lightning_models.optim import OptimizerSettings, ScheduleSettings
from lightning_models.transformer.batch import DirectedData, Lines, Pairs, ParallelData, collate
from lightning_models.transformer.convert import fairseq, huggingface
from lightning_models.transformer.convert.ctranslate import write_ctranslate2
from lightning_models.transformer.documents.lines import Line
from lightning_models.transformer.documents.protection import Documents
from lightning_models.transformer.inference import TranslatingModule
from lightning_models.transformer.loss import Losses, pair_losses
from lightning_models.transformer.network.architecture import (
    Architecture,
    FinalNorm,
    Norm,
    Positions,
    Preset,
    Tying,
    Variant,
)
from lightning_models.transformer.network.encoder_decoder import TransformerNetwork
from lightning_models.transformer.search.decoding import BeamRules, Search
from lightning_models.transformer.search.searcher import Speed, Translation, report_limits
from lightning_models.transformer.text.directions import Direction, Directions, tag_symbol
from lightning_models.transformer.text.vocabulary import PAD, Vocabulary

_OPTIMIZER = OptimizerSettings(name="adamw", lr=5e-4, betas=(0.9, 0.98))
_SCHEDULE = ScheduleSettings(name="inverse_sqrt", warmup_steps=4000)
_VARIANT, _BEAM_RULES, _DOCUMENTS = Variant(), BeamRules(), Documents()
_WHOLE_LINES = Documents(split_sentences=False, protect_spans=False)


class Transformer(TranslatingModule):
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
        activation_dropout: Dropout after the activation.
        norm: Whether layer norm comes after each residual sum or before each block.
        final_norm: Under `pre`, the stacks that end in a layer norm. fairseq's oldest models have none.
        tie_embeddings: `decoder` shares the decoder's input and output matrices; `all` adds the encoder's.
        positions: The kind of position vectors.
        max_positions: The most tokens in a sentence, on either side.
        attention_bias: Whether the attention's projections have biases.
        variant: Where the network departs from the paper.
        vocabulary: From Python, the subwords of both languages. Null takes them from the data.
        label_smoothing: The probability that is spread evenly over all ids.
        optimizer: The optimiser.
        schedule: The learning rate schedule.
        update_freq: The batches in an update for each epoch, the last repeating. Empty leaves it to the Trainer.
        monitor: The validation score that picks `best.ckpt` and stops training: val/bleu, val/chrf or val/loss.
        monitor_mode: Whether less or more of it is better. It is needed only for a score of your own.
        beam: How many hypotheses the search keeps.
        nbest: How many translations of each line `predict` writes, with their scores if more than one.
        lenpen: Scores are divided by the length to this power, so more gives longer translations.
        unkpen: What is subtracted from the log-probability of `<unk>`.
        unnormalized: Do not divide scores by the length.
        min_len: The fewest tokens before `</s>`.
        max_len_a: A translation has at most `max_len_a` times the source's tokens plus `max_len_b`.
        max_len_b: See `max_len_a`.
        no_early_stop: Search on after `beam` hypotheses have ended, until none can be bettered.
        no_repeat_ngram_size: No run of so many tokens comes twice in a sentence. 0 allows any.
        beam_rules: Which program's beam search to follow.
        sampling: Draw `beam` translations at random, instead of searching. The best is given.
        sampling_topk: Draw each token from so many likeliest. Null means all.
        sampling_topp: Draw each token from the likeliest that together have this probability.
        sampling_temperature: Log-probabilities are divided by this before each draw.
        sampling_seed: Decides the draws, together with each source.
        documents: How text is cut into sentences, and what in it is kept unchanged.
        glossary: A file of two columns: source terms, and what must stand for them in a translation.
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
        *("beam", "lenpen", "unkpen", "unnormalized", "min_len", "max_len_a", "max_len_b", "no_repeat_ngram_size"),
        *("beam_rules", "documents", "bleu_lowercase", "bleu_tokenizer"),
    )
    hub_task = "translation"
    export_formats = ("ctranslate2", "safetensors")
    adjustable = ("dropout", "attention_dropout", "activation_dropout")
    in_memory = ("vocabulary",)
    score_modes = MappingProxyType({"val/bleu": "max", "val/chrf": "max", "val/loss": "min", "val/nll": "min"})
    adamw_parts = ("embedding", "output")
    has_fixed_shapes = False
    loss_unit = math.log(2)  # Bits per token, as the originals report it.

    def __init__(
        self,
        preset: Preset = "transformer",
        *,
        # The network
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
        variant: Variant = _VARIANT,
        vocabulary: Vocabulary | None = None,
        # Training
        label_smoothing: float = 0.1,
        optimizer: OptimizerSettings = _OPTIMIZER,
        schedule: ScheduleSettings = _SCHEDULE,
        update_freq: Sequence[int] = (),
        monitor: str = "val/bleu",
        monitor_mode: Mode | None = None,
        init_from: str | Path | None = None,
        new_vocabulary: bool = False,
        freeze: Sequence[str] = (),
        # The search
        beam: int = Search.beam,
        nbest: int = Search.nbest,
        lenpen: float = Search.lenpen,
        unkpen: float = Search.unkpen,
        unnormalized: bool = Search.unnormalized,
        min_len: int = Search.min_len,
        max_len_a: float = Search.max_len_a,
        max_len_b: int = Search.max_len_b,
        no_early_stop: bool = Search.no_early_stop,
        no_repeat_ngram_size: int = Search.no_repeat_ngram_size,
        beam_rules: BeamRules = _BEAM_RULES,
        sampling: bool = Search.sampling,
        sampling_topk: int | None = Search.sampling_topk,
        sampling_topp: float = Search.sampling_topp,
        sampling_temperature: float = Search.sampling_temperature,
        sampling_seed: int = Search.sampling_seed,
        ensemble: Sequence[str | Path] = (),
        int8: bool = False,
        # Text
        documents: Documents = _DOCUMENTS,
        glossary: str | Path | None = None,
        # Scores
        prefix_size: int = 0,
        bleu_lowercase: bool = False,
        bleu_tokenizer: str | None = None,
        previews: int = 5,
    ) -> None:
        variant, beam_rules = with_changes(_VARIANT, variant), with_changes(_BEAM_RULES, beam_rules)
        documents = with_changes(_DOCUMENTS, documents)
        arguments = dict(locals())
        super().__init__(
            Architecture.from_preset(preset, **fields_among(Architecture, arguments)),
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
        self.search, self.documents = Search(**fields_among(Search, arguments)), documents
        self._glossary, self._read_glossaries = glossary, {}
        self.int8, self.prefix_size, self.previews, self._speed = int8, prefix_size, previews, Speed()
        check_range(self, "prefix_size", "previews", low=0)
        self._ensemble = self._members(ensemble)  # In a plain list, so that they stay out of the state dict.
        self.pin_hparams(ensemble=[], glossary=None, vocabulary=None)  # A checkpoint needs no other file.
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
        if (files := huggingface.locate(path, settings)) is not None:
            published = huggingface.read(files, settings)
            model = cls.with_weights(published.settings, published.assets, published.weights, path)
            return model, continuation(model.to_checkpoint(), Position(), {})
        original = fairseq.read(Path(path), settings)
        model = cls.with_weights(original.settings, original.assets, original.weights, path)
        checkpoint = continuation(model.to_checkpoint(), original.run.position, original.optimizer_states)
        checkpoint[RECORD] |= {"plateau": asdict(original.run.plateau), RUN_SETTINGS: original.run.run_settings()}
        return model, checkpoint | {"datamodule_hyper_parameters": original.run.data_settings()}

    def _assets_from_data(self, datamodule: Any) -> Assets | None:
        if not isinstance(datamodule, ParallelData) or (vocabulary := datamodule.learn_vocabulary()) is None:
            return None
        return _assets_for(vocabulary, datamodule)

    def configure_model(self) -> None:
        super().configure_model()
        trainer = self.attached_trainer
        if self.assets is None or trainer is None or trainer.state.fn != "fit":
            return
        if isinstance(datamodule := getattr(trainer, "datamodule", None), ParallelData):
            # Fine-tuning may bring other languages, and new tags.
            assets, weights = _assets_for(self.vocabulary, datamodule), self.network.state_dict()
            if assets["vocabulary"]["source_symbols"] != self.vocabulary.source_symbols:
                self._build_network(assets)
                self.network.load_state_dict(_grown(weights, self.network.state_dict()))

    def _read_assets(self, assets: Assets) -> None:
        trained = _trained_directions(assets)
        self._directions = Directions(Vocabulary.from_plain(assets["vocabulary"]), trained)
        self.vocabulary = self._directions.vocabulary_for(trained[0] if trained else Direction())

    def _create_network(self, assets: Assets, fresh: bool) -> None:
        self._read_assets(assets)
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
        } | ({"network.output.bias": vocabulary.target_symbols} if self.architecture.variant.output_bias else {})

    @classmethod
    def describe_assets(cls, assets: Assets) -> dict[str, str]:
        vocabulary = Vocabulary.from_plain(assets["vocabulary"])
        sizes = f"{len(vocabulary.source_symbols):,} source and {len(vocabulary.target_symbols):,} target tokens"
        languages = first_few(_trained_directions(assets)) or "not recorded"
        if tokens := vocabulary.language_symbols.get("source"):
            languages += f", with tokens for {first_few([*tokens], 5)}"
        return {"languages": languages, "vocabulary": sizes}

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
        if self.assets is not None and isinstance(data := getattr(self.trainer, "datamodule", None), ParallelData):
            self.assets = _assets_for(self.vocabulary, data)
            self._read_assets(self.assets)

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
        return pair_losses(self.network, pairs, self.label_smoothing)

    def training_step(self, batch: Pairs, batch_idx: int) -> Tensor:
        check_batch(batch, Pairs)
        return self.mean_loss(self._losses(batch).total, (batch.target != PAD).sum())

    def validation_step(self, batch: Lines | Pairs, batch_idx: int, dataloader_idx: int = 0) -> list[str]:  # type: ignore[override]
        """Updates BLEU, chrF and the losses, and returns the translations."""
        self.require_network()
        results, lines = self.evaluation[dataloader_idx], self._as_lines(batch, dataloader_idx)
        direction = self._directions.choose(lines.direction, names_files=True)
        sources, targets = lines.ids_in(self._directions.vocabulary_for(direction))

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

        with self._translator(direction, {"nbest": 1}, self._speed) as translator:
            starts = (translator.vocabulary.split_start(ids, "target") for ids in targets)
            prefixes = [ids[: min(self.prefix_size, limit - len(start))] for start, ids in starts]
            if self._glossary is None:
                lists = translator.translate(sources, prefixes)
            else:
                text = map(Line, lines.sources, prefixes, self._glossaries(None, direction, len(sources)))
                lists = self._translate_text(translator, direction, list(text), _WHOLE_LINES)
        translations = [found[0] for found in lists]
        texts = [translation.text for translation in translations]
        results.metrics.bleu.language = lines.direction.target_lang or self._target_language() or direction.target_lang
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

    def _target_language(self) -> str | None:
        datamodule = getattr(self.attached_trainer, "datamodule", None)
        return datamodule.languages[1] if isinstance(datamodule, ParallelData) else None

    def on_predict_start(self) -> None:
        """Wrong languages or a bad glossary fail now, and not when the first line has been typed."""
        if isinstance(datamodule := getattr(self.trainer, "datamodule", None), DirectedData):
            direction = self._directions.choose(datamodule.asked_direction)
            self._directions.vocabulary_for(direction)
            self._glossaries(None, direction, 0)

    def predict_step(
        self, batch: Lines | Pairs, batch_idx: int, dataloader_idx: int = 0
    ) -> list[str] | list[list[Translation]] | list[float]:
        """For each line its translation or, with `nbest` above 1, a list of them with scores."""
        self.require_network()
        lines = self._as_lines(batch, dataloader_idx)
        if not lines.numbers:
            return []
        direction = self._directions.choose(lines.direction)
        with self._translator(direction, {}, self._speed) as translator:
            if lines.wanted == "score":
                return self._score_text(translator, lines.sources, lines.references, lines.numbers)
            if lines.source_ids and self._glossary is None:
                lists = translator.translate(lines.source_ids)
            else:
                sources = lines.sources or [self.vocabulary.decode(ids, "source") for ids in lines.source_ids]
                glossaries = self._glossaries(None, direction, len(sources))
                text = [Line(source, [], glossary) for source, glossary in zip(sources, glossaries, strict=True)]
                lists = self._translate_text(translator, direction, text, self.documents)
        self._report(lines.sources, lists, lines.numbers)
        return lists if lines.wanted == "nbest" or self.search.nbest > 1 else [found[0].text for found in lists]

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


def _trained_directions(assets: Assets) -> list[Direction]:
    return [Direction(*one) for one in assets.get("directions") or filter(None, [assets["languages"]])]


def _assets_for(vocabulary: Vocabulary, data: ParallelData) -> Assets:
    directions = data.directions if isinstance(data, DirectedData) else []
    tags = [tag_symbol(one.tag) for one in directions if one.tag]
    assets: Assets = {"vocabulary": vocabulary.with_tags(tags).to_plain(), "languages": list(data.languages)}
    return assets | {"directions": [*map(list, directions)]} if tags or len(directions) > 1 else assets


def _grown(weights: dict[str, Tensor], larger: dict[str, Tensor]) -> dict[str, Tensor]:
    """A new token starts as the mean of the others, which disturbs a trained model least."""
    means = {name: x.mean(0, keepdim=True) for name, x in weights.items() if len(x) < len(larger[name])}
    more = {name: mean.repeat_interleave(len(larger[name]) - len(weights[name]), 0) for name, mean in means.items()}
    return weights | {name: torch.cat([weights[name], rows]) for name, rows in more.items()}
