"""The Transformer's LightningModule."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from lightning_models.errors import InputError
from lightning_models.optim import OptimizerSettings, ScheduleSettings
from lightning_models.reporting import warn, warn_on_this_rank
from lightning_models.settings import check_range, with_changes
from lightning_models.training.evaluation import Evaluation
from lightning_models.training.module import BaseModule
from lightning_models.training.persistent import Assets
from lightning_models.training.weights import RowNames
from lightning_models.transformer import fairseq, translator
from lightning_models.transformer.architecture import Architecture, Norm, Positions, Preset, Tying
from lightning_models.transformer.batch import Lines, Pairs, ParallelData
from lightning_models.transformer.loss import Losses, projected_cross_entropy
from lightning_models.transformer.network import TransformerNetwork
from lightning_models.transformer.scores import bleu_metric, corpus_scores
from lightning_models.transformer.search import Hypothesis, Search
from lightning_models.transformer.vocabulary import PAD, Vocabulary

_OPTIMIZER = OptimizerSettings(name="adamw", lr=5e-4, betas=(0.9, 0.98))
_SCHEDULE = ScheduleSettings(name="inverse_sqrt", warmup_steps=4000)
_PREVIEW_LINES = 5


@dataclass(frozen=True)
class _Evaluated:
    number: int
    source: str
    reference: str
    translation: translator.Translation
    loss: float
    nll: float
    tokens: int


class Transformer(BaseModule[Architecture]):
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
        tie_embeddings: `decoder` shares the decoder's input and output matrices; `all` adds the encoder's.
        positions: The kind of position vectors.
        max_positions: The most tokens in a sentence, on either side.
        attention_bias: Whether the attention's projections have biases.
        label_smoothing: The probability that is spread evenly over all ids.
        optimizer: The optimiser.
        schedule: The learning-rate schedule.
        monitor: The validation score that picks `best.ckpt` and stops training: val/bleu, val/chrf or val/loss.
        beam: How many hypotheses the search keeps.
        lenpen: Scores are divided by the length to this power, so more gives longer translations.
        unkpen: What is subtracted from the log-probability of `<unk>`.
        unnormalized: Do not divide scores by the length.
        min_len: The fewest tokens before `</s>`.
        max_len_a: A translation has at most `max_len_a` times the source's tokens plus `max_len_b`.
        max_len_b: See `max_len_a`.
        bleu_lowercase: Score lower-cased text.
        bleu_tokenizer: sacreBLEU's tokenizer. Null follows the target language.
        init_from: A checkpoint to fine-tune. Its architecture and tokenizer are used.
        new_vocabulary: With `init_from`, learn a vocabulary from the new data; shared tokens keep their weights.
        freeze: Parts of parameter names that are not trained, such as `encoder.layers`.
    """

    name = "transformer"
    adjustable = ("dropout", "attention_dropout", "activation_dropout")
    tables = ("embedding", "output")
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
        tie_embeddings: Tying | None = None,
        positions: Positions | None = None,
        max_positions: int | None = None,
        attention_bias: bool | None = None,
        label_smoothing: float = 0.1,
        optimizer: OptimizerSettings = _OPTIMIZER,
        schedule: ScheduleSettings = _SCHEDULE,
        monitor: str = "val/bleu",
        beam: int = Search.beam,
        lenpen: float = Search.lenpen,
        unkpen: float = Search.unkpen,
        unnormalized: bool = Search.unnormalized,
        min_len: int = Search.min_len,
        max_len_a: float = Search.max_len_a,
        max_len_b: int = Search.max_len_b,
        bleu_lowercase: bool = False,
        bleu_tokenizer: str | None = None,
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
            tie_embeddings=tie_embeddings,
            positions=positions,
            max_positions=max_positions,
            attention_bias=attention_bias,
        )
        super().__init__(
            architecture,
            optimizer=with_changes(_OPTIMIZER, optimizer),
            schedule=with_changes(_SCHEDULE, schedule),
            scores={"bleu": "max", "chrf": "max", "loss": "min", "nll": "min"},
            monitor=monitor,
            init_from=init_from,
            keep_assets=not new_vocabulary,
            freeze=freeze,
        )
        self.label_smoothing = label_smoothing
        check_range(self, "label_smoothing", low=0, below=1)
        self.search = Search(beam, 1, lenpen, unkpen, unnormalized, min_len, max_len_a, max_len_b)
        self.bleu_lowercase, self.bleu_tokenizer = bleu_lowercase, bleu_tokenizer
        bleu_metric(None, bleu_tokenizer, bleu_lowercase)  # A wrong name fails now, and not after an epoch.

    @classmethod
    def import_original(cls, path: str | os.PathLike[str], **settings: Any) -> tuple[Self, dict[str, Any]]:
        original = fairseq.read(Path(path), settings)
        assets = {"vocabulary": original.vocabulary.to_plain(), "languages": original.languages}
        model = cls.with_weights(original.settings, assets, original.weights, path)
        return model, model.continuation_checkpoint(original.position, original.optimizer_states)

    def _assets_from_data(self, datamodule: Any) -> Assets | None:
        if not isinstance(datamodule, ParallelData) or (vocabulary := datamodule.learn_vocabulary()) is None:
            return None
        return {"vocabulary": vocabulary.to_plain(), "languages": list(datamodule.languages)}

    def _build(self, assets: Assets) -> None:
        self.vocabulary = Vocabulary.from_plain(assets["vocabulary"])
        sizes = len(self.vocabulary.source_symbols), len(self.vocabulary.target_symbols)
        self.network = TransformerNetwork(self.architecture, *sizes)

    def _row_names(self, assets: Assets) -> RowNames:
        vocabulary = Vocabulary.from_plain(assets["vocabulary"])
        return {
            "network.encoder.embedding.tokens.weight": vocabulary.source_symbols,
            "network.decoder.embedding.tokens.weight": vocabulary.target_symbols,
            "network.output.weight": vocabulary.target_symbols,
        }

    @property
    def languages(self) -> tuple[str, str] | None:
        """The source and target language that the model was trained on, if they are known."""
        return tuple(self.assets["languages"]) if self.assets and self.assets["languages"] else None

    def _data_languages(self) -> tuple[str, str] | None:
        datamodule = getattr(self.trainer, "datamodule", None)
        return datamodule.languages if isinstance(datamodule, ParallelData) else self.languages

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.assets is not None and (languages := self._data_languages()):  # Fine-tuning may change them.
            self.assets = self.assets | {"languages": list(languages)}

    def forward(self, source: Tensor, previous: Tensor) -> Tensor:
        """Logits [batch, target length, target ids]; see `TransformerNetwork.forward`."""
        self.require_network()
        logits: Tensor = self.network(source, previous)
        return logits

    def _losses(self, pairs: Pairs) -> Losses:
        states = self.network.features(pairs.source, pairs.previous)
        return projected_cross_entropy(states, self.network.output.weight, pairs.target, self.label_smoothing)

    def training_step(self, batch: Pairs, batch_idx: int) -> Tensor:
        return self.weigh_by_count(self._losses(batch).total, (batch.target != PAD).sum())

    def batch_counts(self, batch: Pairs) -> dict[str, int]:
        return {"items": len(batch.target), "tokens": batch.target_tokens}

    def evaluate_batch(self, batch: Lines) -> dict[int, _Evaluated]:
        limit = self.architecture.max_positions  # The loss of a longer line is that of its beginning.
        sources = [ids[:limit] for ids in self.vocabulary.encode(batch.sources, "source")]
        targets = [ids[:limit] for ids in self.vocabulary.encode(batch.references, "target")]
        pairs = Pairs.of(sources, targets)
        losses = self._losses(Pairs(pairs.source.to(self.device), pairs.target.to(self.device), pairs.target_tokens))
        sums = torch.stack([losses.smoothed.sum(1), losses.nll.sum(1)], dim=1).tolist()
        translations = translator.translate_all(self.network, self.vocabulary, batch.sources, self.search)
        records = {}
        for row, number in enumerate(batch.numbers):
            is_blank = len(sources[row]) == len(targets[row]) == 1
            loss, nll, tokens = (0.0, 0.0, 0) if is_blank else (*sums[row], len(targets[row]))
            text = batch.sources[row], batch.references[row]
            records[number] = _Evaluated(number, *text, translations[row], loss, nll, tokens)
        return records

    def score(self, records: list[_Evaluated]) -> Evaluation:
        translations = [record.translation for record in records]
        if not self.trainer.sanity_checking:
            translator.report_limits(translations, (record.number for record in records), warn)
        hypotheses = [translation.text for translation in translations]
        languages = self._data_languages()
        bleu = bleu_metric(languages[1] if languages else None, self.bleu_tokenizer, self.bleu_lowercase)
        scores, signatures = corpus_scores(hypotheses, [record.reference for record in records], bleu)
        bits = max(sum(record.tokens for record in records), 1) * self.loss_unit
        scores |= {"loss": sum(r.loss for r in records) / bits, "nll": sum(r.nll for r in records) / bits}
        preview = "\n\n".join(
            f"source:      {record.source}\ntranslation: {record.translation.text}\nreference:   {record.reference}"
            for record in records[:_PREVIEW_LINES]
        )
        return Evaluation(scores, signatures, preview, hypotheses)

    def predict_step(self, batch: Lines, batch_idx: int) -> list[str]:
        return self._translate(batch.sources, batch.numbers, self.search)

    def _translate(self, sentences: list[str], numbers: Iterable[int], search: Search) -> list[str]:
        with self.inference():
            translations = translator.translate_all(self.network, self.vocabulary, sentences, search)
        translator.report_limits(translations, numbers, warn_on_this_rank)
        return [translation.text for translation in translations]

    def translate(self, sentences: Iterable[str], **search: Any) -> list[str]:
        """One translation for each sentence, in order. `search` overrides `beam` and the other search settings."""
        sentences = [sentences] if isinstance(sentences, str) else list(sentences)
        if search.get("nbest", 1) != 1:
            raise InputError("`translate` gives one translation a sentence. For n-best lists, use `generate`.")
        return self._translate(sentences, range(len(sentences)), with_changes(self.search, search))

    def generate(self, source_ids: Iterable[Any], **search: Any) -> list[list[Hypothesis]]:
        """The `nbest` best hypotheses for each list of ids, which must end in `</s>`.

        `search` overrides the model's `beam`, `lenpen`, `unkpen`, `unnormalized`, `min_len`, `max_len_a` and
        `max_len_b`, and may give `nbest`.
        """
        with self.inference():
            sources = translator.checked_ids(source_ids, self.network)
            return translator.search_all(self.network, sources, with_changes(self.search, search))
