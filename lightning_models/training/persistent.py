"""How a model comes to have its network, and what its checkpoint holds."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.trainer.states import TrainerFn

from lightning_models.distributed import all_ranks_together
from lightning_models.errors import InputError, TrainingDivergedError
from lightning_models.loops import runs_in_child_processes
from lightning_models.optim.parameters import select_parameters
from lightning_models.randomness import derive_seed, seeded_cpu
from lightning_models.reporting import say
from lightning_models.settings import accepted_by, check_names, flatten, plain, with_changes
from lightning_models.storage.checkpoint import FORMAT_VERSION, RECORD, check_record, read_checkpoint, write_checkpoint
from lightning_models.storage.safe_tensors import write_safetensors
from lightning_models.training.weights import RowNames, all_finite, check_fit, load_matching_rows

_Architecture = TypeVar("_Architecture", bound=Any)
Assets = dict[str, Any]
"""What a model takes from its data, as plain values: a vocabulary, say, or class names."""

FINE_TUNE_HINT = (
    "To start a new run from these weights: "
    "lightning-models fit --config RECIPE --model.init_from CKPT --trainer.default_root_dir NEW_FOLDER"
)


_NOT_SETTINGS = ("architecture", "scores", "keep_assets")
_ASSETS_KEY, _CALIBRATION_KEY = "_assets", "_calibration"


def _attach_assets(module: "PersistentModule[Any]", state: dict[str, Any], *_: object) -> None:
    state[_ASSETS_KEY], state[_CALIBRATION_KEY] = module.assets, module.calibration


class PersistentModule(LightningModule, Generic[_Architecture]):
    """A network made from an architecture, which is a dataclass of constructor arguments, and from assets.

    The assets come from a checkpoint if there is one, and otherwise from the datamodule.
    """

    name: ClassVar[str]
    """The model's folder, and its name in checkpoints."""
    export_formats: ClassVar[tuple[str, ...]] = ("safetensors",)
    """A model that adds a format writes it in `_export`."""
    adjustable: ClassVar[tuple[str, ...]] = ()
    """The architecture's fields that may change without making trained weights meaningless."""

    def __init__(
        self,
        architecture: _Architecture,
        *,
        init_from: str | os.PathLike[str] | None,
        keep_assets: bool,
        freeze: Sequence[str],
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        given = {name: value for name, value in self.hparams.items() if name not in _NOT_SETTINGS}
        self.hparams.clear()
        self.hparams.update(plain(given))
        self.architecture = architecture
        self.seed = int(torch.randint(2**31, ()))
        self.assets: Assets | None = None
        self.calibration: dict[str, Any] = {}
        """What validation has measured for inference to use, such as a threshold: tensors and plain values."""
        self._frozen_parts = [freeze] if isinstance(freeze, str) else list(freeze)
        self._start: tuple[str, dict[str, Any]] | None = None
        if init_from is not None:
            self._prepare_fine_tuning(os.fspath(init_from), keep_assets)

    def _build(self, assets: Assets) -> None:
        """Create the network."""
        raise NotImplementedError

    def _initialise(self) -> None:
        """Draw the first weights, where that is too slow to do in `_build` for weights that will be replaced."""

    def _assets_from_data(self, datamodule: Any) -> Assets | None:
        """Ask the datamodule for the assets; None if it cannot give them."""
        raise NotImplementedError

    def _row_names(self, assets: Assets) -> RowNames:
        return {}

    @property
    def _attached_trainer(self) -> Trainer | None:
        try:
            return self.trainer
        except RuntimeError:
            return None

    @property
    def _is_fitting(self) -> bool:
        return self._attached_trainer is not None and self.trainer.state.fn == TrainerFn.FITTING

    def _adopt(self, assets: Assets, *, fresh: bool = True) -> None:
        # Lightning would have the weights drawn on the training device, and each kind of device draws other numbers.
        with torch.device("cpu"), seeded_cpu(derive_seed(self.seed, "weights")), torch.inference_mode(False):
            self._build(assets)
            if fresh:
                self._initialise()
        self.assets = assets
        for parameter in select_parameters(self, self._frozen_parts, "freeze"):
            parameter.requires_grad_(False)
        if self._start is not None:
            (path, checkpoint), self._start = self._start, None
            old_rows = self._row_names(checkpoint[RECORD]["assets"])
            load_matching_rows(self, checkpoint["state_dict"], old_rows, self._row_names(assets), path)

    def hold_frozen_statistics(self) -> None:
        """A batch norm whose parameters are frozen keeps its statistics too, and trains on them."""
        for module in self.modules():
            weights = list(module.parameters()) if getattr(module, "track_running_stats", False) else []
            if weights and not any(weight.requires_grad for weight in weights):
                module.eval()

    def _differences(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The stored architecture's settings that the weights depend on and that differ from ours."""
        ours = plain(self.architecture)
        return {name: value for name, value in stored.items() if name not in self.adjustable and ours[name] != value}

    def _prepare_fine_tuning(self, path: str, keep_assets: bool) -> None:
        checkpoint = read_checkpoint(path, self.name)
        taken = self._differences(checkpoint[RECORD]["architecture"])
        ours, self.architecture = flatten(plain(self.architecture)), with_changes(self.architecture, taken)
        self.hparams.update(taken)
        listed = ", ".join(f"{name}={value}" for name, value in flatten(taken).items() if value != ours[name])
        say(f"Starting from the weights of {path}." + (f" They set {listed}." if taken else ""))
        self._start = path, {key: checkpoint[key] for key in (RECORD, "state_dict")}
        if keep_assets:
            self._adopt(checkpoint[RECORD]["assets"])

    def configure_model(self) -> None:
        if self._attached_trainer is None:
            return
        with all_ranks_together():
            datamodule = getattr(self.trainer, "datamodule", None)
            # If the data cannot give the assets, a checkpoint may yet bring them.
            if self.assets is None and (assets := self._assets_from_data(datamodule)) is not None:
                self._adopt(assets)

    def teardown(self, stage: str) -> None:
        if stage == "fit" and runs_in_child_processes(self.trainer):
            # The user's process gets only a state dict back from this one, and has no network yet to load it into.
            self.register_state_dict_post_hook(_attach_assets)  # type: ignore[no-untyped-call]

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        weights = dict(state_dict)
        if (assets := weights.pop(_ASSETS_KEY, self.assets)) != self.assets:
            self._adopt(assets, fresh=False)
        self.calibration = weights.pop(_CALIBRATION_KEY, self.calibration)
        return super().load_state_dict(weights if _ASSETS_KEY in state_dict else state_dict, strict, assign)

    def require_network(self) -> None:
        if self.assets is None:
            kind = type(self).__name__
            raise InputError(
                f"This {kind} has no network yet, because its sizes come from the data. "
                f"Fit it with its datamodule, or use {kind}.load_from_checkpoint(path)."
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

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not all_finite(checkpoint["state_dict"]):
            raise TrainingDivergedError(
                f"The weights are not finite at step {checkpoint['global_step']}, so they were not saved. "
                "Lower --model.optimizer.lr or set --trainer.gradient_clip_val, and run the command again."
            )
        # A checkpoint must never need the file that it was fine-tuned from.
        checkpoint["hyper_parameters"] = plain(self.hparams) | {"init_from": None}
        checkpoint.setdefault(RECORD, {}).update(
            format_version=FORMAT_VERSION,
            model=self.name,
            architecture=plain(self.architecture),
            assets=self.assets,
            calibration=self.calibration,
            seed=self.seed,
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        origin = (self._attached_trainer and self.trainer.ckpt_path) or "The checkpoint"
        check_record(checkpoint, origin, self.name)
        self.restore_network(checkpoint[RECORD], origin)
        if self._attached_trainer is not None and self.strict_loading:
            check_fit(self, checkpoint["state_dict"], origin)

    def restore_network(self, record: Mapping[str, Any], origin: object) -> None:
        """Build the network that a checkpoint's record describes, ready for its weights."""
        if differences := self._differences(record["architecture"]):
            ours = flatten(plain(self.architecture))
            unlike = {name: value for name, value in flatten(differences).items() if value != ours[name]}
            listed = ", ".join(f"model.{name} is {value} there, not {ours[name]}" for name, value in unlike.items())
            raise InputError(f"{origin} has another architecture: {listed}. Leave that as it was. {FINE_TUNE_HINT}")
        self.seed, self.calibration = record["seed"], record.get("calibration", {})
        if self.assets != record["assets"]:
            self._start = None
            self._adopt(record["assets"], fresh=False)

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
            check_fit(model, checkpoint["state_dict"], checkpoint_path)
        model.load_state_dict(checkpoint["state_dict"], strict=strict)
        return model if map_location is None else model.to(map_location)
