"""What the shipped models add to `BaseModule`: a network that travels whole in one file."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor

from lightning_models.distributed import all_ranks_together
from lightning_models.errors import InputError, LightningModelsError
from lightning_models.loops import start_method
from lightning_models.optim import OptimizerSettings, ScheduleSettings
from lightning_models.optim.parameters import select_parameters
from lightning_models.randomness import derive_seed, seeded_cpu
from lightning_models.reporting import say
from lightning_models.settings import accepted_by, check_names, flatten, plain, with_changes
from lightning_models.storage.checkpoint import (
    RECORD,
    check_record,
    class_path,
    read_checkpoint,
    stored_class,
    write_checkpoint,
)
from lightning_models.storage.safe_tensors import write_safetensors
from lightning_models.training.checks import FINE_TUNE_HINT
from lightning_models.training.fine_tuning import RowNames, StartingWeights
from lightning_models.training.module import BaseModule, Mode
from lightning_models.training.weights import all_finite, check_fit, sized_for

_Architecture = TypeVar("_Architecture", bound=Any)
Assets = dict[str, Any]
"""What a model takes from its data, as plain values: a vocabulary, say, or class names."""
_ASSETS_KEY, _CALIBRATION_KEY = "_assets", "_calibration"


def _attach_assets(module: "PersistentModule[Any]", state: dict[str, Any], *_: object) -> None:
    state[_ASSETS_KEY], state[_CALIBRATION_KEY] = module.assets, module.calibration


class PersistentModule(BaseModule, Generic[_Architecture]):
    """A network made from an architecture, which is a dataclass of constructor arguments, and from assets.

    The assets come from a checkpoint or the constructor if they can, and otherwise from the datamodule.
    """

    name: ClassVar[str]
    """The model's folder, and its name in checkpoints."""
    export_formats: ClassVar[tuple[str, ...]] = ("safetensors",)
    adjustable: ClassVar[tuple[str, ...]] = ()
    """The architecture's fields that may change without making trained weights meaningless."""
    in_memory: ClassVar[tuple[str, ...]] = ()
    """The constructor's arguments that only Python can give."""
    needs_input: ClassVar[bool] = True
    """Whether `predict` has nothing to do without `--input`."""
    has_fixed_shapes: ClassVar[bool] = True
    """Whether all training batches have one shape, for which the compiler may specialise."""

    def __init__(
        self,
        architecture: _Architecture,
        *,
        optimizer: OptimizerSettings,
        schedule: ScheduleSettings,
        monitor: str,
        monitor_mode: Mode | None,
        init_from: str | os.PathLike[str] | None,
        freeze: Sequence[str],
        keep_assets: bool = False,
    ) -> None:
        super().__init__(optimizer, schedule, monitor, monitor_mode)
        self.architecture = architecture
        self.assets: Assets | None = None
        self.calibration: dict[str, Any] = {}
        """What validation has measured for inference to use, such as a threshold: tensors and plain values."""
        self._frozen_parts = [freeze] if isinstance(freeze, str) else list(freeze)
        self._network_names: set[str] = set()
        self._start = None if init_from is None else StartingWeights(os.fspath(init_from), self.name)
        if self._start is not None:
            taken = self._differences(self._start.record["architecture"])
            listed = ", ".join(f"{name}={there}" for name, there, _ in self._each_difference(taken))
            say(f"Starting from the weights of {init_from}." + (f" They set {listed}." if taken else ""))
            self.architecture = with_changes(architecture, taken)
            self.pin_hparams(**taken)
            if keep_assets:
                self._build_network(self._start.record["assets"])

    def _create_network(self, assets: Assets, fresh: bool) -> None:
        """Without `fresh`, the weights are about to be replaced, and need not be drawn."""
        raise NotImplementedError

    def _assets_from_data(self, datamodule: Any) -> Assets | None:
        """None if the datamodule cannot give them."""
        return None

    def _row_names(self, assets: Assets) -> RowNames:
        return {}

    def _build_network(self, assets: Assets, *, fresh: bool = True) -> None:
        """Make the network for `assets`, with the weights of `init_from` if that was given."""
        is_first, others = self.assets is None, self.state_dict().keys() - self._network_names
        # Lightning would have the weights drawn on the training device, and each kind of device draws other numbers.
        with torch.device("cpu"), seeded_cpu(derive_seed(self.seed, "weights")), torch.inference_mode(False):
            self._create_network(assets, fresh)
        self.assets, self._network_names = assets, self.state_dict().keys() - others
        self._freeze(None)  # A pattern may be for a part that a subclass has yet to add.
        if self._start is not None and is_first and fresh:
            old_rows = self._row_names(self._start.record["assets"])
            self._start.load_network(self, self._network_names, old_rows, self._row_names(assets))

    def _freeze(self, option: str | None) -> None:
        for parameter in select_parameters(self, self._frozen_parts, option):
            parameter.requires_grad_(False)

    def configure_model(self) -> None:
        if self.attached_trainer is None:
            return
        with all_ranks_together():
            datamodule = getattr(self.trainer, "datamodule", None)
            if self.assets is None and (assets := self._assets_from_data(datamodule)) is not None:
                self._build_network(assets)
        if self.assets is not None:  # Otherwise a checkpoint may yet bring them.
            self._freeze("freeze" if self.trainer.state.fn == "fit" else None)
            if self._start is not None:
                self._start.load_others(self, self._network_names)
                self._start = None

    def optimizer_for(self, prefix: str, lr: float | None = None) -> dict[str, Any]:
        self.require_network()
        return super().optimizer_for(prefix, lr)

    def teardown(self, stage: str) -> None:
        if stage == "fit" and start_method(self.trainer):
            # The user's process gets only a state dict back from this one, and has no network yet to load it into.
            self.register_state_dict_post_hook(_attach_assets)  # type: ignore[no-untyped-call]

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        weights = dict(state_dict)
        if _ASSETS_KEY in weights:
            self._start, self.calibration = None, weights.pop(_CALIBRATION_KEY)
            if (assets := weights.pop(_ASSETS_KEY)) != self.assets:
                self._build_network(assets, fresh=False)
        return super().load_state_dict(weights if _ASSETS_KEY in state_dict else state_dict, strict, assign)

    def require_network(self) -> None:
        if self.assets is None:
            kind = type(self).__name__
            raise InputError(
                f"This {kind} has no network yet, because its sizes come from the data. Fit it with its datamodule, "
                f"give the constructor its vocabulary, speakers or classes, or use {kind}.load_from_checkpoint(path)."
            )

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Run in eval mode without gradients, and then put every submodule's mode back."""
        self.require_network()
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def _differences(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The stored architecture's settings that the weights depend on and that differ from ours."""
        ours = plain(self.architecture)
        return {name: value for name, value in stored.items() if name not in self.adjustable and ours[name] != value}

    def _each_difference(self, differences: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
        ours = flatten(plain(self.architecture))
        return [(name, value, ours[name]) for name, value in flatten(differences).items() if value != ours[name]]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["hyper_parameters"]["init_from"] = None  # A checkpoint must never need another file.
        checkpoint[RECORD].update(
            model=self.name, architecture=plain(self.architecture), assets=self.assets, calibration=self.calibration
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        origin = (self.attached_trainer and self.trainer.ckpt_path) or "The checkpoint"
        check_record(checkpoint, origin, self.name)
        self.restore_network(checkpoint[RECORD], origin)
        if self.attached_trainer is not None and self.strict_loading:
            check_fit(self, checkpoint["state_dict"], origin, stored_class(checkpoint[RECORD]))
        super().on_load_checkpoint(checkpoint)

    def restore_network(self, record: Mapping[str, Any], origin: object) -> None:
        """Build the network that a checkpoint's record describes, ready for its weights."""
        if unlike := self._each_difference(self._differences(record["architecture"])):
            listed = ", ".join(f"model.{name} is {there} there, not {here}" for name, there, here in unlike)
            raise InputError(f"{origin} has another architecture: {listed}. Leave that as it was. {FINE_TUNE_HINT}")
        self.seed, self.calibration, self._start = record["seed"], record.get("calibration", {}), None
        if self.assets != record["assets"]:
            self._build_network(record["assets"], fresh=False)

    def to_checkpoint(self) -> dict[str, Any]:
        """A checkpoint of the model as it stands, made without a Trainer."""
        self.require_network()
        checkpoint = {
            "epoch": 0,
            "global_step": 0,
            "pytorch-lightning_version": version("pytorch-lightning"),
            "state_dict": self.state_dict(),
        }
        self.on_save_checkpoint(checkpoint)
        return checkpoint

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write the model as it stands, without a Trainer. The file serves inference and `init_from`, but no resume."""
        write_checkpoint(self.to_checkpoint(), path)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | os.PathLike[str], map_location: Any = None, strict: bool = True, **settings: Any
    ) -> Self:
        """Load a model from its checkpoint alone, onto the CPU or the device `map_location`.

        `settings` override the stored constructor arguments. The file is always read with `weights_only=True`.
        """
        settings.pop("weights_only", None)
        check_names(cls, settings)
        checkpoint = read_checkpoint(checkpoint_path, cls.name)
        with seeded_cpu(0):
            model = cls(**accepted_by(cls, checkpoint["hyper_parameters"]) | settings)
        model.on_load_checkpoint(checkpoint)
        if strict:
            check_fit(model, checkpoint["state_dict"], checkpoint_path, stored_class(checkpoint[RECORD]))
        model.load_state_dict(checkpoint["state_dict"], strict=strict)
        return model if map_location is None else model.to(map_location)

    def predict_command(self, checkpoint: object) -> str:
        words = ["lightning-models", "predict", "--ckpt_path", str(checkpoint)]
        if own := stored_class({"class_path": class_path(type(self))}):  # A checkpoint never chooses code by itself.
            words += ["--model", own]
        for name, value in self._pinned.items():
            if '"class_path"' in (text := json.dumps(value, default=str)):
                words += [f"--model.{name}", text]
        return shlex.join([*words, *["--input", "IN"] * self.needs_input, "--output", "OUT"])

    def export(self, path: str | os.PathLike[str], format: str) -> None:
        """Write the model to a new `path`, in one of its `export_formats`."""
        self.require_network()
        target = Path(path).expanduser()
        if format not in self.export_formats:
            raise InputError(f"{type(self).__name__} exports to {' and '.join(self.export_formats)}, not to {format}.")
        if target.exists():
            raise InputError(f"{target} exists already. Give another name, or move it away.")
        if format != "safetensors":
            with self.inference():
                self._export(target)
        elif target.suffix.lower() == ".safetensors":
            write_safetensors(self.to_checkpoint(), target)
        else:
            raise InputError(f"{target} must end in .safetensors, since that is how it is known when it is loaded.")

    def _export(self, path: Path) -> None:
        """Write the model for its other runtime."""
        raise NotImplementedError

    @classmethod
    def from_original(cls, path: str | os.PathLike[str], **settings: Any) -> Self:
        """Read the original's files, running no code from them. `settings` give what the files leave open."""
        return cls.import_original(path, **settings)[0]

    @classmethod
    def import_original(cls, path: str | os.PathLike[str], **settings: Any) -> tuple[Self, dict[str, Any]]:
        """Like `from_original`; also gives a checkpoint from which `fit` continues the original's run."""
        try:
            return cls._import_original(path, **settings)
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, LightningModelsError):
                raise
            raise InputError(  # A pickle can hold any value in any place.
                f"{path} cannot be read as the original's {cls.__name__} ({type(error).__name__}: {str(error)[:200]}). "
                "Check the file and the settings."
            ) from error

    @classmethod
    def _import_original(cls, path: str | os.PathLike[str], **settings: Any) -> tuple[Self, dict[str, Any]]:
        raise InputError(f"{cls.__name__} has no original to import from.")

    @classmethod
    def with_weights(
        cls, settings: Mapping[str, Any], assets: Assets, weights: Mapping[str, Tensor], origin: object
    ) -> Self:
        """A model whose network has exactly these `weights`, which came from the file `origin`."""
        check_names(cls, settings)
        with seeded_cpu(0), sized_for(weights, origin):
            model = cls(**settings)
            if model.assets != assets:
                model._build_network(assets, fresh=False)
        weights = {name: x for name, x in model.state_dict().items() if name not in model._network_names} | {**weights}
        check_fit(model, weights, origin)
        if not all_finite(weights):
            raise InputError(f"{origin} has weights that are NaN or infinite. Use an earlier checkpoint.")
        model.load_state_dict(weights)
        return model
