"""The Transformer's LightningModule."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self, Unpack

from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.callbacks.steps import AccumulationByEpoch
from lightning_models.checkpoints.fine_tuning import RowNames
from lightning_models.core.checks import check_batch
from lightning_models.core.distributed import all_ranks_together, from_all_ranks
from lightning_models.core.evaluation import Evaluation
from lightning_models.core.framework import Callback, LightningDataModule
from lightning_models.core.memory_check import fits_in_memory
from lightning_models.core.modes import inference
from lightning_models.core.module import Mode
from lightning_models.core.reporting import say
from lightning_models.core.settings import OrChanges, check_range, fields_among, with_changes, with_keywords
from lightning_models.core.shipped import Assets, ShippedModule
from lightning_models.errors import InputError
from lightning_models.files.atomic import atomic_folder
from lightning_models.files.remote import Location
from lightning_models.files.tables import NO_OPTIONS
from lightning_models.metrics import BLEU, CHRF, WeightedMean
from lightning_models.optim import OptimizerSettings, ScheduleSettings
from lightning_models.transformer.assets import assets_for, described, directions_in, grown, row_names
from lightning_models.transformer.batch import Lines, Pairs, ParallelData, collate
from lightning_models.transformer.convert.ctranslate import write_ctranslate2
from lightning_models.transformer.convert.original import read_model
from lightning_models.transformer.documents.formats import Format
from lightning_models.transformer.documents.protection import Documents
from lightning_models.transformer.documents.terms import Glossary, Terms
from lightning_models.transformer.evaluation import NATS_PER_BIT, finish_set, update_losses, update_scores
from lightning_models.transformer.inference import (
    ScoringSettings,
    SearchSettings,
    TextSettings,
    Translator,
    checked_settings,
    ensemble_members,
)
from lightning_models.transformer.loss import pair_losses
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
from lightning_models.transformer.search.decoding import BeamRules, Hypothesis, Search
from lightning_models.transformer.search.searcher import Searcher, Speed, Translation
from lightning_models.transformer.text.directions import Direction
from lightning_models.transformer.text.vocabulary import PAD, SIDES, Vocabulary

_OPTIMIZER = OptimizerSettings(name="adamw", lr=5e-4, betas=(0.9, 0.98))
_SCHEDULE = ScheduleSettings(name="inverse_sqrt", warmup_steps=4000)
_VARIANT, _BEAM_RULES, _DOCUMENTS = Variant(), BeamRules(), Documents()


class Transformer(ShippedModule[Architecture]):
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
        beam_margin: Drop a hypothesis whose log-probability is this many nats behind the best. 1.6 saves a third of
            the decoder's work. Null keeps all, as the originals do. Sampling and the search for terms drop none.
        nbest: How many translations of each line `predict` writes, up to `beam`. Several come with their scores.
        lenpen: Scores are divided by the length to this power, so more gives longer translations.
        unkpen: What is subtracted from the log-probability of `<unk>`.
        unnormalized: Do not divide scores by the length.
        min_len: The fewest tokens before `</s>`.
        max_len_a: A translation has at most `max_len_a` times the source's tokens plus `max_len_b`. Lines that
            reach this are reported.
        max_len_b: See `max_len_a`.
        no_early_stop: Search on after `beam` hypotheses have ended, until none can be bettered.
        no_repeat_ngram_size: No run of so many tokens comes twice in a sentence. 0 allows any.
        beam_rules: Which program's beam search to follow.
        sampling: Draw `beam` translations at random, instead of searching. The best is given.
        sampling_topk: Draw each token from so many likeliest. Null means all.
        sampling_topp: Draw each token from the likeliest that together have this probability.
        sampling_temperature: Log-probabilities are divided by this before each draw. Scores stay the true ones.
        sampling_seed: Decides the draws, together with each source.
        documents: How text is cut into sentences, and what in it is kept unchanged.
        glossary: A file of pairs: source terms, and what must stand for them in a translation.
        ensemble: Checkpoints with the same dictionaries, whose probabilities are averaged with this model's.
        int8: Translate in 8-bit integers, on an x86 processor. That is faster, and may be slightly worse.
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
        *("beam_margin", "beam_rules", "documents", "bleu_lowercase", "bleu_tokenizer"),
    )
    hub_task = "translation"
    export_formats = ("ctranslate2", "safetensors")
    adjustable = ("dropout", "attention_dropout", "activation_dropout")
    in_memory = ("vocabulary",)
    score_modes = MappingProxyType({"val/bleu": "max", "val/chrf": "max", "val/loss": "min", "val/nll": "min"})
    adamw_parts = ("embedding", "output")
    has_fixed_shapes = False
    loss_unit = NATS_PER_BIT  # The originals report bits a token.
    network: TransformerNetwork
    vocabulary: Vocabulary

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
        variant: OrChanges[Variant] = _VARIANT,
        vocabulary: Vocabulary | None = None,
        # Training
        label_smoothing: float = 0.1,
        optimizer: OrChanges[OptimizerSettings] = _OPTIMIZER,
        schedule: OrChanges[ScheduleSettings] = _SCHEDULE,
        update_freq: Sequence[int] = (),
        monitor: str = "val/bleu",
        monitor_mode: Mode | None = None,
        init_from: str | Path | None = None,
        new_vocabulary: bool = False,
        freeze: Sequence[str] = (),
        # The search
        beam: int = Search.beam,
        beam_margin: float | None = Search.beam_margin,
        nbest: int = Search.nbest,
        lenpen: float = Search.lenpen,
        unkpen: float = Search.unkpen,
        unnormalized: bool = Search.unnormalized,
        min_len: int = Search.min_len,
        max_len_a: float = Search.max_len_a,
        max_len_b: int = Search.max_len_b,
        no_early_stop: bool = Search.no_early_stop,
        no_repeat_ngram_size: int = Search.no_repeat_ngram_size,
        beam_rules: OrChanges[BeamRules] = _BEAM_RULES,
        sampling: bool = Search.sampling,
        sampling_topk: int | None = Search.sampling_topk,
        sampling_topp: float = Search.sampling_topp,
        sampling_temperature: float = Search.sampling_temperature,
        sampling_seed: int = Search.sampling_seed,
        ensemble: Sequence[str | Path] = (),
        int8: bool = False,
        # Text
        documents: OrChanges[Documents] = _DOCUMENTS,
        glossary: str | Path | None = None,
        # Scores
        prefix_size: int = 0,
        bleu_lowercase: bool = False,
        bleu_tokenizer: str | None = None,
        previews: int = 5,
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
            variant=(variant := with_changes(_VARIANT, variant)),
        )
        search = Search(
            beam=beam,
            beam_margin=beam_margin,
            nbest=nbest,
            lenpen=lenpen,
            unkpen=unkpen,
            unnormalized=unnormalized,
            min_len=min_len,
            max_len_a=max_len_a,
            max_len_b=max_len_b,
            no_early_stop=no_early_stop,
            no_repeat_ngram_size=no_repeat_ngram_size,
            beam_rules=(beam_rules := with_changes(_BEAM_RULES, beam_rules)),
            sampling=sampling,
            sampling_topk=sampling_topk,
            sampling_topp=sampling_topp,
            sampling_temperature=sampling_temperature,
            sampling_seed=sampling_seed,
        )
        documents = with_changes(_DOCUMENTS, documents)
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
        self.search, self.documents = search, documents
        self.label_smoothing, self.int8, self.prefix_size, self.previews = label_smoothing, int8, prefix_size, previews
        check_range(self, "label_smoothing", low=0, below=1)
        check_range(self, "prefix_size", "previews", low=0)
        self._accumulation = [AccumulationByEpoch(update_freq)] if update_freq else []
        self._terms, self._glossaries, self._speed = glossary, dict[object, Glossary](), Speed()
        self._ensemble = ensemble_members(type(self), ensemble)  # In a plain list, and so not in the state dict.
        self.pin_hparams(ensemble=[], glossary=None, vocabulary=None)  # A checkpoint needs no other file.
        self.evaluation = Evaluation(
            bleu=BLEU(tokenizer=bleu_tokenizer, lowercase=bleu_lowercase),
            chrf=CHRF(bleu_lowercase),
            loss=WeightedMean(),
            nll=WeightedMean(),
        )
        if vocabulary is not None:
            self.make_network({"vocabulary": vocabulary.to_plain(), "languages": None})

    def forward(self, source: Tensor, previous: Tensor) -> Tensor:
        """Logits [batch, target length, target ids]; see `TransformerNetwork.forward`."""
        self.require_network()
        logits: Tensor = self.network(source, previous)
        return logits

    def training_step(self, batch: Pairs, batch_idx: int) -> Tensor:
        self.require_network()
        check_batch(batch, Pairs, self.vocabulary.description)
        return self.mean_loss(pair_losses(self.network, batch, self.label_smoothing).total, (batch.target != PAD).sum())

    def validation_step(self, batch: Lines | Pairs, batch_idx: int, dataloader_idx: int = 0) -> list[str]:  # type: ignore[override]
        """Updates BLEU, chrF and the losses, and returns the translations."""
        results, lines = self.evaluation[dataloader_idx], self._as_lines(batch, dataloader_idx)
        direction = self._directions.choose(lines.direction, names_files=True)
        sides = lines.ids_in(self._directions.vocabulary_for(direction))
        update_losses(results, self.network, sides, self.label_smoothing, lines.numbers)
        with self._translator({"nbest": 1}, direction) as translator:
            translations = translator.translate_for_scoring(lines, sides, self.prefix_size)
        update_scores(results, lines, translations, lines.direction.target_lang or direction.target_lang)
        results.log(self)
        return [translation.text for translation in translations]

    test_step = validation_step  # type: ignore[assignment]

    def on_validation_epoch_end(self) -> None:
        for results in self.evaluation:
            finish_set(results, self.previews, not self.trainer.sanity_checking, self.documents.in_scoring)

    on_test_epoch_end = on_validation_epoch_end

    def predict_step(
        self, batch: Lines | Pairs, batch_idx: int, dataloader_idx: int = 0
    ) -> list[str] | list[list[Translation]] | list[float | None]:
        """For each line its translation or, with `nbest` above 1, a list of them with scores."""
        if not (lines := self._as_lines(batch, dataloader_idx)).numbers:
            return []
        with self._translator({}, self._directions.choose(lines.direction)) as translator:
            return translator.predict(lines)

    def _as_lines(self, batch: Lines | Pairs, dataloader_idx: int) -> Lines:
        self.require_network()
        if isinstance(batch, Lines):
            return batch
        check_batch(batch, Pairs, self.vocabulary.description)
        numbers, _ = self.evaluation[dataloader_idx].number_items(len(batch.source))
        return Lines.of(batch, numbers, self.vocabulary)

    # Inference. Each method's `settings` override the model's own, for that call.

    @with_keywords(TextSettings)
    def translate(
        self,
        sentences: Iterable[str],
        *,
        prefixes: Iterable[str] | None = None,
        pre_split: bool = False,
        terms: Terms | Sequence[Terms] | None = None,
        **settings: Unpack[TextSettings],
    ) -> list[str]:
        """One translation for each line of text, in order.

        Args:
            sentences: Lines of one sentence or several.
            prefixes: For each line, the words that its translation begins with.
            pre_split: The text is subwords, with spaces between them.
            terms: What must stand for each source term: a dict, a list with one for each line, or a glossary file.
            settings: `beam` and the other search settings, those of `documents`, `source_lang`, `target_lang`, `tag`.
        """
        if settings.setdefault("nbest", 1) != 1:
            raise InputError(
                "`translate` gives one translation a line. For lists, use `translate_nbest` or `generate`."
            )
        lists = self.translate_nbest(sentences, prefixes=prefixes, pre_split=pre_split, terms=terms, **settings)
        return [found[0].text for found in lists]

    @with_keywords(TextSettings)
    def translate_nbest(
        self,
        sentences: Iterable[str],
        *,
        prefixes: Iterable[str] | None = None,
        pre_split: bool = False,
        terms: Terms | Sequence[Terms] | None = None,
        **settings: Unpack[TextSettings],
    ) -> list[list[Translation]]:
        """Like `translate`, but the `nbest` best translations of each line, best first, with `.text` and `.score`."""
        with self._translator(checked_settings(settings, TextSettings)) as translator:
            return translator.translate(sentences, prefixes, pre_split, terms)

    @with_keywords(TextSettings)
    def translate_document(
        self, text: str, format: Format, *, terms: Terms | None = None, **settings: Unpack[TextSettings]
    ) -> str:
        """A file's contents in `markdown`, `html`, `srt`, `vtt` or `po`, with only its text translated."""
        with self._translator({"nbest": 1, **checked_settings(settings, TextSettings)}) as translator:
            return translator.translate_document(text, format, terms)

    @with_keywords(SearchSettings)
    def generate(
        self, source_ids: Iterable[Any], *, prefixes: Iterable[Any] | None = None, **settings: Unpack[SearchSettings]
    ) -> list[list[Hypothesis]]:
        """The `nbest` best hypotheses for each list of ids, which must end in `</s>`, each beginning with its prefix.

        `settings` are those of the search, and `target_lang`. Here `ensemble` takes models as well as paths.
        """
        with self._translator(checked_settings(settings, SearchSettings)) as translator:
            return translator.searcher.generate(source_ids, prefixes)

    @with_keywords(ScoringSettings)
    def score_pairs(
        self, sources: Iterable[str], targets: Iterable[str], **settings: Unpack[ScoringSettings]
    ) -> list[float]:
        """Each target's mean log-probability a token, `</s>` included, in nats. Higher is likelier."""
        with self._translator(checked_settings(settings, ScoringSettings)) as translator:
            return translator.score(sources, targets)

    @contextmanager
    def _translator(self, settings: Mapping[str, Any], of_batch: Direction | None = None) -> Iterator[Translator]:
        """The searches for a Trainer's batches bring their direction, and are timed."""
        self.require_network()
        direction = of_batch or self._directions.choose(Direction(*map(settings.get, Direction._fields)))
        others = ensemble_members(type(self), settings.get("ensemble", self._ensemble))
        for number, model in enumerate(others):
            model.require_network()
            if any(model.vocabulary.symbols(side) != self.vocabulary.symbols(side) for side in SIDES):
                raise InputError(f"ensemble[{number}] has other dictionaries than this model. Leave it out.")
        networks = [self.network, *(model.to(self.device).network for model in others)]
        search = with_changes(self.search, fields_among(Search, settings))
        documents = with_changes(self.documents, fields_among(Documents, settings))
        with ExitStack() as modes:
            for network in networks:
                modes.enter_context(inference(network))
            modes.enter_context(kernels.side_by_side(not self._is_being_fitted))
            networks = [*map(kernels.in_int8, networks)] if settings.get("int8", self.int8) else networks
            vocabulary, speed = self._directions.vocabulary_for(direction), self._speed if of_batch else Speed()
            searcher = Searcher(networks, vocabulary, search, speed)
            yield Translator(searcher, self._directions, direction, documents, self._glossary(direction))

    def _glossary(self, direction: Direction) -> Glossary | None:
        if self._terms is not None and direction[:2] not in self._glossaries:
            options = getattr(self._data, "table_options", NO_OPTIONS) if self._is_running else NO_OPTIONS
            self._glossaries[direction[:2]] = Glossary.of(self._terms, direction[:2], options.encoding)
        return self._glossaries.get(direction[:2])

    @property
    def languages(self) -> tuple[str, str] | None:
        """The source and target language that the model translates unless told otherwise, if they are known."""
        return tuple(self.assets["languages"]) if self.assets and self.assets["languages"] else None

    @property
    def collate_fn(self) -> Callable[[Sequence[Any]], Pairs]:
        """`collate` with this model's vocabulary, for a `DataLoader` of your own."""
        self.require_network()
        return partial(collate, vocabulary=self.vocabulary)

    # The network and its vocabulary.

    def build(self, data: LightningDataModule | None = None, stage: str = "fit") -> Self:
        """Fine-tuning may bring other languages, and tags that the vocabulary grows by."""
        super().build(data, stage)
        if self.assets is not None and stage == "fit" and isinstance(data, ParallelData):
            assets, weights = assets_for(self.vocabulary, data), self.network.state_dict()
            if assets["vocabulary"]["source_symbols"] != self.vocabulary.source_symbols:
                self._take_assets(assets)
                self.network.load_state_dict(grown(weights, self.network.state_dict()))
            if not self._is_running:  # A Trainer may yet load a checkpoint, so there `on_fit_start` does this.
                self._read_assets(assets)
        return self

    def _assets_from_data(self, data: Any) -> Assets | None:
        vocabulary = data.learn_vocabulary() if isinstance(data, ParallelData) else None
        return None if vocabulary is None else assets_for(vocabulary, data)

    def _read_assets(self, assets: Assets) -> None:
        self.assets, self._directions = assets, directions_in(assets)
        self.vocabulary = self._directions.vocabulary_for(next(iter(self._directions.trained), Direction()))

    def _create_network(self, assets: Assets, draws_weights: bool) -> None:
        source, target = (assets["vocabulary"][f"{side}_symbols"] for side in SIDES)
        if self.architecture.tie_embeddings == "all" and source != target:
            raise InputError(
                "tie_embeddings 'all' needs one dictionary, but the two languages have different ones. "
                "Set --model.tie_embeddings decoder, or run the preprocessing with a joined dictionary."
            )
        self.network = TransformerNetwork(self.architecture, len(source), len(target))
        self._read_assets(assets)

    def _row_names(self, assets: Assets) -> RowNames:
        return row_names(assets)

    @classmethod
    def describe_assets(cls, assets: Assets) -> dict[str, str]:
        return described(assets)

    def compiled_parts(self) -> list[nn.Module]:
        return [*self.network.encoder.layers, *self.network.decoder.layers]

    @classmethod
    def read_original(cls, path: Path, settings: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        return read_model(cls, path, settings)

    def write_for_runtime(self, path: Location) -> None:
        with atomic_folder(path) as folder:
            write_ctranslate2(self.network, self.vocabulary, self.search, folder)

    # The Trainer's other hooks.

    def configure_callbacks(self) -> list[Callback]:
        return [*super().configure_callbacks(), *self._accumulation]

    @property
    def _data(self) -> ParallelData | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, ParallelData) else None

    def on_fit_start(self) -> None:
        if self._ensemble:
            raise InputError("An ensemble translates, and cannot be trained. Leave out --model.ensemble.")
        if self.assets is not None and (data := self._data):
            self._read_assets(assets_for(self.vocabulary, data))

    def on_train_start(self) -> None:
        def loss(pairs: Pairs) -> Tensor:
            return pair_losses(self.network, pairs, self.label_smoothing).total / pairs.target_tokens

        with all_ranks_together():
            for pairs in data.largest_batches() if (data := self._data) else ():
                if not fits_in_memory(self.trainer, loss, pairs.to(self.device)):
                    rows, length = len(pairs.source), max(pairs.source.shape[1], pairs.target.shape[1])
                    raise InputError(
                        f"Out of memory on the largest batch, of {rows:,} pairs of {length:,} tokens, which is tried "
                        "first. Lower --data.max_tokens, and raise --trainer.accumulate_grad_batches to keep the total."
                    )

    def on_predict_start(self) -> None:
        """Wrong languages or a bad glossary fail now, and not when the first line has been typed."""
        if data := self._data:
            self._directions.vocabulary_for(direction := self._directions.choose(data.asked_direction))
            self._glossary(direction)

    def _report_speed(self) -> None:
        speed, self._speed = Speed.over_ranks(from_all_ranks(self._speed)), Speed()
        if speed.sentences:
            say(str(speed))

    on_validation_end = on_test_end = on_predict_end = _report_speed
