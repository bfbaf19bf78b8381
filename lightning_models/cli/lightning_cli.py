"""Our `LightningCLI`, through which `fit`, `validate`, `test` and `predict` run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jsonargparse import Namespace
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from lightning_models.checkpoints.format import RECORD
from lightning_models.cli import optimizers, trainers
from lightning_models.cli.fine_tuning import check_start
from lightning_models.cli.parser import DEFAULT_SEED, Parser, add_run_arguments, as_plain, parse_layers
from lightning_models.cli.resuming import ConfigWriter, SettingsRecord, check_changes
from lightning_models.cli.sources import gather
from lightning_models.core.catalog import is_shipped
from lightning_models.core.framework import (
    ArgsType,
    LightningArgumentParser,
    LightningCLI,
    MisconfigurationException,
    Trainer,
)
from lightning_models.core.module import BaseModule
from lightning_models.core.reporting import say
from lightning_models.core.settings import storable
from lightning_models.core.shipped import ShippedModule
from lightning_models.datamodules.base import BaseDataModule
from lightning_models.errors import InputError, LightningModelsError, is_out_of_memory
from lightning_models.files.remote import require_local


class CLI(LightningCLI):
    """A `LightningCLI` that takes recipes by name, keeps a run folder, and continues the run that it finds there.

    It serves any LightningModule. Flags beat configs, which beat the checkpoint. The arguments are `LightningCLI`'s,
    but the seed is 1 and `PL_*` variables are read unless you say otherwise.
    """

    def __init__(
        self,
        model_class: Any = None,
        datamodule_class: Any = None,
        *,
        args: ArgsType = None,
        run: bool = True,
        **options: Any,
    ) -> None:
        for_parser: dict[str, Any] = {"default_env": True, "allow_abbrev": False}
        for_parser |= options.pop("parser_kwargs", None) or {}
        env_prefix = for_parser.get("env_prefix", "PL") if for_parser["default_env"] else None
        # The options depend on the classes, which a recipe or the checkpoint may name. So those are found first.
        self.sources = sources = gather(
            args, list(self.subcommands()) if run else [], env_prefix, model_class, datamodule_class
        )
        is_ours = isinstance(sources.model_class, type) and issubclass(sources.model_class, BaseModule)
        defaults: dict[str, Any] = {
            "seed_everything_default": DEFAULT_SEED,
            "parser_class": Parser,
            "save_config_callback": ConfigWriter,
            "load_from_checkpoint_support": not is_ours,  # Ours need no instantiator, and follow none.
        }
        options = defaults | options | {"subclass_mode_model": False, "subclass_mode_data": False}
        super().__init__(
            sources.model_class, sources.data_class, args=sources.flags, run=run, parser_kwargs=for_parser, **options
        )

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        fixed = {"weights_only", "verbose", "return_predictions"}
        return {name: skipped | fixed for name, skipped in LightningCLI.subcommands().items()}

    @property
    def _own_config(self) -> Namespace:
        config: Namespace = self.config.get(str(self.sources.command), self.config)
        return config

    def _prepare_subcommand_parser(self, klass: type, subcommand: str, **kwargs: Any) -> LightningArgumentParser:
        if subcommand != self.sources.command:  # Reading the classes' signatures takes a while.
            return self.init_parser(**kwargs)
        return super()._prepare_subcommand_parser(klass, subcommand, **kwargs)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add_run_arguments(parser, self.sources.command or "fit")
        self.auto_configure_optimizers &= self.sources.trains
        if isinstance(parser, Parser):
            parser.classes = {"model": self.model_class, "data": self.datamodule_class}
        super().add_core_arguments_to_parser(parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        command = self.sources.command
        if command is None and self.sources.commands:
            self.config = parser.parse_args(self.sources.flags)  # It shows the help, or says what is missing.
            return
        lower = parse_layers(self._parser(command), self.sources)
        flags = self.sources.flags if command is None else [command, *self.sources.flags]
        self.config = parser.parse_args(flags, lower if command is None else Namespace(**{command: lower}), env=False)  # type: ignore[no-untyped-call]

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint override the flags. Its settings were the lowest layer instead."""
        sources, config = self.sources, self._own_config
        if sources.command is not None:
            config.ckpt_path = sources.ckpt_path and str(sources.ckpt_path)
        self._settings = as_plain(self._parser(sources.command), config)
        sources.stored.check_given(self._settings, sources.given, sources.ckpt_path)
        check_start(self._settings, sources)
        self._changes = check_changes(self._settings, sources) if sources.trains else []

    def instantiate_classes(self) -> None:
        sources, config = self.sources, self._own_config
        self._start = config.get("model.init_from") if sources.architecture else None
        if sources.ckpt_path is not None and self._start is not None:
            config.model.init_from = None  # It has done its work, and its file may be gone.
        try:
            super().instantiate_classes()
        except (ValueError, TypeError) as error:
            cause: BaseException | None = error  # jsonargparse wraps a constructor's error.
            while cause is not None and not isinstance(cause, InputError):
                cause = cause.__cause__
            with self._without_traceback():
                raise cause or error from None
        if isinstance(self.model, BaseModule):  # An object cannot be stored, but the way in which it was given can.
            objects = self.model.hparams.keys() - storable(self.model.hparams).keys()
            self.model.pin_hparams(**{name: x for name, x in self._settings["model"].items() if name in objects})
        if isinstance(self.model, ShippedModule) and sources.ckpt_path is not None:
            # With its network in place, the model's tokenizer and languages guide how the data is read.
            self.model.restore_network({RECORD: sources.record, "state_dict": sources.calibration}, sources.ckpt_path)

    def _add_configure_optimizers_method_to_model(self, subcommand: str | None) -> None:
        """Lightning makes the optimiser at once, before our networks are built, and only one."""
        if not self.auto_configure_optimizers:
            return
        if isinstance(self.model, BaseModule):
            optimizers.install(self, self._parser(subcommand), self._own_config, self.sources.typed)
        else:
            optimizers.check_stock(self._own_config)
            super()._add_configure_optimizers_method_to_model(subcommand)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        sources, trainer_class = self.sources, self.trainer_class
        options = self.config_init.get(str(sources.command), self.config_init)
        if self._start is not None:
            self._own_config.model.init_from = self._start  # The saved config repeats the run from its start.

        def build(**arguments: Any) -> Trainer:
            if sources.trains and options.profile is None:
                arguments["callbacks"].append(SettingsRecord(self._settings, self._changes, sources))
            return trainer_class(**trainers.complete(arguments, options, self._settings, self.model, sources))

        if not sources.trains or options.profile is not None:
            self.save_config_callback = None
        elif self.save_config_callback is not None:
            self.save_config_kwargs = {"overwrite": True} | self.save_config_kwargs  # A continued run has one already.
        self.trainer_class = build
        try:
            with self._without_traceback():
                return super().instantiate_trainer(**kwargs)
        finally:
            self.trainer_class = trainer_class

    @contextmanager
    def _without_traceback(self) -> Iterator[None]:
        """Where none of the user's classes is at work, torch's or Lightning's own words say all that helps."""
        try:
            yield
        except MisconfigurationException as error:
            raise InputError(str(error)) from error
        except ProcessRaisedException as error:  # A spawned rank's error arrives as the text of its traceback.
            _, ours, message = str(error).rpartition(f"{LightningModelsError.__module__}.")
            raise LightningModelsError(message.partition(": ")[2].strip()) if ours else error from None
        except (ValueError, RuntimeError, ProcessExitedException) as error:
            has_own = not (is_shipped(self.model_class) and is_shipped(self.datamodule_class))
            if has_own or isinstance(error, LightningModelsError) or is_out_of_memory(error):
                raise
            advice = (
                "\nCheckpoints written earlier are whole. If a loader worker has died or another rank has stopped, "
                "run the same command to go on. LIGHTNING_MODELS_DEBUG=1 shows the traceback."
            )
            raise LightningModelsError(str(error).strip() + advice * (not isinstance(error, ValueError))) from error

    def _run(self, command: str, arguments: dict[str, Any]) -> None:
        if command != "fit" and isinstance(self.model, ShippedModule) and self.sources.ckpt_path is None:
            raise InputError(f"`{command}` needs a trained model. Give --ckpt_path RUN/checkpoints/best.ckpt.")
        with self._without_traceback():
            try:
                getattr(self.trainer, command)(**arguments)
            except SystemExit as ending:
                if isinstance(ending.__context__, KeyboardInterrupt):  # Lightning turns Ctrl-C into the status 1.
                    raise KeyboardInterrupt from None
                raise

    def fit(self, **kwargs: Any) -> None:
        steps = self._own_config.profile
        self._run("fit", kwargs if steps is None else kwargs | {"ckpt_path": None})
        if steps is not None:
            trace = self.trainer.profiler.trace_path  # type: ignore[attr-defined]
            say(f"Traced {steps} steps to {trace}. Open it in Perfetto or at chrome://tracing.")

    def validate(self, **kwargs: Any) -> None:
        self._run("validate", kwargs | {"verbose": False})

    def test(self, **kwargs: Any) -> None:
        self._run("test", kwargs | {"verbose": False})

    def predict(self, **kwargs: Any) -> None:
        source, output = self._own_config.input, self._own_config.output
        if isinstance(self.datamodule, BaseDataModule):
            needs_input = getattr(self.model, "needs_input", False)
            if output is None or (source is None and needs_input):
                raise InputError(f"`predict` needs {'--input and ' * needs_input}--output.")
            for option, path, stream in (("--input", source, sys.stdin), ("--output", output, sys.stdout)):
                if path == "-" and stream is None:
                    raise InputError(f"{option} is -, but standard {option[2:]} is closed. Give a file.")
            require_local(source, "--input")
            require_local(output, "--output")
            self.datamodule.predict_input, self.datamodule.predict_output = source, output
        elif source is not None or output is not None:
            raise InputError(
                "--input and --output need a subclass of lightning_models.datamodules.BaseDataModule. With another, "
                "write the predictions through a BasePredictionWriter in --trainer.callbacks."
            )
        if source == "-" and self.trainer.world_size > 1:
            raise InputError("Standard input cannot feed several devices. Give a file, or --trainer.devices 1.")
        self._run("predict", kwargs | {"return_predictions": False})


def run(args: list[str]) -> None:
    CLI(args=args, parser_kwargs={"exit_on_error": False, "prog": "lightning-models"})
