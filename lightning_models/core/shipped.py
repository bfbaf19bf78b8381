"""The one base class of the shipped models."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from lightning_models.checkpoints import loading, saving
from lightning_models.checkpoints.fine_tuning import RowNames, StartingWeights
from lightning_models.checkpoints.format import RECORD, Source, check_record, class_path, stored_class, write_checkpoint
from lightning_models.checkpoints.migrations import migrate
from lightning_models.checkpoints.pretrained import recorded_name
from lightning_models.checkpoints.provenance import Lineage, predict_command
from lightning_models.checkpoints.seen import SEEN
from lightning_models.checkpoints.weights import check_fit, named_for
from lightning_models.core.calibration import Calibration
from lightning_models.core.checks import FINE_TUNE_HINT
from lightning_models.core.distributed import all_ranks_together, from_all_ranks
from lightning_models.core.framework import LightningDataModule
from lightning_models.core.half_precision import drawing_in_float32, sparing, use_half_weights
from lightning_models.core.loops import is_running, start_method
from lightning_models.core.module import BaseModule, Mode
from lightning_models.core.randomness import derive_seed, seeded_cpu
from lightning_models.core.reporting import first_few, say
from lightning_models.core.settings import flatten, plain, with_changes
from lightning_models.errors import InputError
from lightning_models.files.remote import AnyLocation, AnyPath, Location, locate
from lightning_models.optim import OptimizerSettings, ScheduleSettings
from lightning_models.optim.parameters import select_parameters

_Architecture = TypeVar("_Architecture", bound=Any)
Assets = dict[str, Any]
"""What a model takes from its data, as plain values: a vocabulary, say, or class names."""
_FROM_RANK = "_from_rank"


def _once_for_each_network(hook: Callable[[Any], None]) -> Callable[[Any], None]:
    """Lightning calls `configure_model` at every stage, and before a checkpoint has brought the network's sizes."""

    @functools.wraps(hook)
    def configure_model(self: "ShippedModule[Any]") -> None:
        if type(self).configure_model is not configure_model:  # A subclass's own is calling this through `super`.
            return hook(self)
        if self.assets is None and self._is_running:
            return None
        self.require_network()
        if not self._is_configured:
            own = set(self.children()) - self._made_parts
            with self._drawing("parts"):
                hook(self)
            self._made_parts, self._is_configured = set(self.children()) - own, True
        return self._complete_network()

    configure_model.runs_once = True  # type: ignore[attr-defined]
    return configure_model


class ShippedModule(BaseModule, Generic[_Architecture]):
    """A model that is whole without a Trainer, and travels whole in one file.

    Its network is made from an architecture, which is a dataclass of constructor arguments, and from assets. Those
    come from the constructor or a checkpoint if they can, and otherwise from the data, in `build`.
    """

    name: ClassVar[str]
    """The model's folder, and its name in checkpoints."""
    networks: ClassVar[tuple[str, ...]] = ("network",)
    """The attributes that `_create_network` sets."""
    adjustable: ClassVar[tuple[str, ...]] = ()
    """The architecture's fields that may change without making trained weights meaningless."""
    usage_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that say how trained weights are used and scored, which the `finetune` recipe takes over."""
    calibrated: ClassVar[tuple[str, ...]] = ()
    """The names of the tensors in `calibration`."""
    in_memory: ClassVar[tuple[str, ...]] = ()
    """The constructor's arguments that only Python can give."""
    has_fixed_shapes: ClassVar[bool] = True
    """Whether all training batches have one shape, for which the compiler may specialise."""
    export_formats: ClassVar[tuple[str, ...]] = ("onnx", "safetensors")
    hub_task: ClassVar[str | None] = None
    """The Hugging Face Hub's name for what the model does."""
    needs_input: ClassVar[bool] = True
    """Whether `predict` has nothing to do without `--input`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not hasattr(cls.configure_model, "runs_once"):
            cls.configure_model = _once_for_each_network(cls.configure_model)  # type: ignore[method-assign, assignment]

    def __init__(
        self,
        architecture: _Architecture,
        *,
        optimizer: OptimizerSettings,
        schedule: ScheduleSettings,
        monitor: str,
        monitor_mode: Mode | None,
        init_from: AnyLocation | None,
        freeze: Sequence[str],
        keep_assets: bool = False,
    ) -> None:
        super().__init__(optimizer, schedule, monitor, monitor_mode)
        self.architecture, self.calibration = architecture, Calibration(self.calibrated)
        self.assets: Assets | None = None
        self.lineage = Lineage({} if init_from is None else {"fine_tuned_from": recorded_name(init_from)})
        self._frozen_parts = [freeze] if isinstance(freeze, str) else list(freeze)
        self._made_parts, self._is_configured = set[nn.Module](), False
        self._start = None if init_from is None else StartingWeights(str(locate(init_from)), self.name)
        if self._start is not None:
            self.lineage.seen = self._start.record.get(SEEN, {})
            taken = self._differences(self._start.record["architecture"])
            listed = ", ".join(f"{name}={there}" for name, there, _ in self._each_difference(taken))
            say(f"Starting from the weights of {init_from}." + (f" They set {listed}." if taken else ""))
            self.architecture = with_changes(architecture, taken)
            self.pin_hparams(**taken)
            if keep_assets:
                self.make_network(self._start.record["assets"])

    # What each model gives.

    def _create_network(self, assets: Assets, draws_weights: bool) -> None:
        raise NotImplementedError

    def _assets_from_data(self, data: Any) -> Assets | None:
        """None if the datamodule cannot give them."""
        return None

    def _row_names(self, assets: Assets) -> RowNames:
        return {}

    def _float32_parts(self) -> list[nn.Module | Tensor]:
        """What stays in float32 when the model is converted to 16 bits."""
        return []

    @classmethod
    def describe_assets(cls, assets: Assets) -> dict[str, str]:
        """For `info` and the model card."""
        lists = {name: items for name, items in assets.items() if isinstance(items, list)}
        return {name: f"{len(x):,}" + f": {first_few(x)}" * assets.get("named", True) for name, x in lists.items()}

    @classmethod
    def read_original(cls, path: Path, settings: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        """The model in the original's files, and a checkpoint from which `fit` continues their run."""
        raise NotImplementedError

    def write_for_runtime(self, path: Location) -> None:
        """In the first of `export_formats`."""
        raise NotImplementedError

    def anonymise(self, checkpoint: dict[str, Any]) -> None:
        """Take out of an export what names or identifies the people in the training data."""

    # The network.

    def build(self, data: LightningDataModule | None = None, stage: str = "fit") -> Self:
        """Set `data` up for this model's features, and make the network for the sizes in it. A Trainer calls this too.

        A network that exists is kept. `stage` is the datamodule's, and with several ranks all must call this together.
        """
        self.seed = from_all_ranks(self.seed)[0]
        if data is not None and hasattr(data, "encode_for"):
            data.encode_for(self)
        if data is not None and not self._is_running:
            data.prepare_data()
            data.setup(stage)
        with all_ranks_together():
            if self.assets is None and (assets := self._assets_from_data(data)) is not None:
                self.make_network(assets)
        self.configure_model()
        if stage == "fit" and self.assets is not None:
            select_parameters(self, self._frozen_parts, "freeze")  # It refuses a pattern that matches nothing.
        return self

    def configure_model(self) -> None:
        """Override this to change the network. It runs once: in `build`, `fit` or `load_from_checkpoint`.

        By then the network has the weights of `init_from`. A checkpoint that is loaded or resumed comes after it.
        """

    def make_network(self, assets: Assets, *, draws_weights: bool = True) -> None:
        """For these `assets`, with the weights of `init_from` if given. Parts from a subclass's constructor stay."""
        own = {name: part for name, part in self.named_children() if part not in self._made_parts}
        with self._drawing("weights"):
            self._create_network(assets, draws_weights)
        for name, part in own.items():
            self.add_module(name, part)
        self.assets, self._made_parts, self._is_configured = assets, set(self.children()) - {*own.values()}, False
        self._freeze()
        if self._start is not None:
            rows = self._row_names(self._start.record["assets"]), self._row_names(assets)
            self._start.load_network(self, [name for name in self.networks if name not in own], *rows)
        self.to(self.device)

    @contextmanager
    def _drawing(self, purpose: str) -> Iterator[None]:
        """Lightning would have weights drawn on the training device, and each kind of device draws other numbers."""
        seed = derive_seed(self.seed, purpose)
        with torch.device("cpu"), seeded_cpu(seed), torch.inference_mode(False), drawing_in_float32():
            yield

    def _complete_network(self) -> None:
        self._freeze()
        if self._start is not None:
            self._start.load_others(self)
            self._start = None

    def _freeze(self) -> None:
        for parameter in select_parameters(self, self._frozen_parts, None):
            parameter.requires_grad_(False)

    def require_network(self) -> None:
        if self.assets is None:
            kind = type(self).__name__
            raise InputError(
                f"This {kind} has no network yet, because its sizes come from the data. Call model.build(datamodule), "
                f"give the constructor its vocabulary, speakers or classes, or use {kind}.load_from_checkpoint(path)."
            )

    def extra_repr(self) -> str:
        return "The network's sizes come from the data: call build(datamodule)." if self.assets is None else ""

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        convert = fn if self.assets is None else sparing(self._float32_parts(), fn)
        return super()._apply(convert, recurse)  # type: ignore[no-untyped-call]

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if _FROM_RANK in state_dict:
            state_dict = dict(state_dict)
            assets, lineage = state_dict.pop(_FROM_RANK)
            self._start, self.lineage = None, Lineage.from_plain(lineage)
            self._take_assets(assets)
        self.require_network()
        return super().load_state_dict(named_for(self, state_dict), strict, assign)

    def _take_assets(self, assets: Assets) -> None:
        if assets != self.assets:
            self.make_network(assets, draws_weights=False)
        self.configure_model()

    # Under a Trainer.

    @property
    def _is_running(self) -> bool:
        """As a part of another module, it has that one's Trainer."""
        return is_running(self.attached_trainer) and self.trainer.lightning_module is self

    @property
    def is_fine_tuned(self) -> bool:
        """Whether the run starts, or started, from trained weights."""
        return bool(self.lineage.origin)

    def setup(self, stage: str) -> None:
        use_half_weights(self.trainer)
        super().setup(stage)
        self.build(getattr(self.trainer, "datamodule", None), stage)
        if stage == "fit":
            self.lineage.begin_fit()

    def optimizer_for(self, prefix: str | tuple[str, ...], lr: float | None = None) -> dict[str, Any]:
        self.require_network()
        return super().optimizer_for(prefix, lr)

    def teardown(self, stage: str) -> None:
        if stage == "fit":
            self.lineage.end_fit(self.trainer)
        if stage == "fit" and start_method(self.trainer):
            # The user's process gets only a state dict back from this one, and has no network yet to load it into.
            self.register_state_dict_post_hook(_attach_assets)  # type: ignore[no-untyped-call]

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # An average of the weights is a copy of this module, from before the latest calibration.
        self.calibration.state_dict(destination=checkpoint["state_dict"], prefix="calibration.")
        super().on_save_checkpoint(checkpoint)
        checkpoint["hyper_parameters"]["init_from"] = None  # A checkpoint must never need another file.
        checkpoint[RECORD].update(self.lineage.origin, model=self.name, architecture=plain(self.architecture))
        checkpoint[RECORD].update({"assets": self.assets, SEEN: self.lineage.seen})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        origin = self.trainer.ckpt_path if self._is_running else self.lineage.loaded_from or "The checkpoint"
        check_record(checkpoint, origin, self.name)
        migrate(checkpoint, checkpoint[RECORD])
        self.restore_network(checkpoint, origin)
        if self._is_running and self.strict_loading:
            check_fit(self, checkpoint["state_dict"], origin, stored_class(checkpoint[RECORD]))
        super().on_load_checkpoint(checkpoint)
        self.lineage.restore(checkpoint, is_resumed=self._is_being_fitted)

    def restore_network(self, checkpoint: Mapping[str, Any], origin: object) -> None:
        """Make the network that a checkpoint describes, ready for its weights, and take its calibration."""
        record = checkpoint[RECORD]
        if unlike := self._each_difference(self._differences(record["architecture"])):
            listed = ", ".join(f"model.{name} is {there} there, not {here}" for name, there, here in unlike)
            raise InputError(f"{origin} has another architecture: {listed}. Leave that as it was. {FINE_TUNE_HINT}")
        self.seed, self._start = record["seed"], None
        self._take_assets(record["assets"])
        self.calibration.read(checkpoint["state_dict"], "calibration.")

    def _differences(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The stored architecture's settings that the weights depend on and that differ from ours."""
        ours = plain(self.architecture)
        return {name: value for name, value in stored.items() if name not in self.adjustable and ours[name] != value}

    def _each_difference(self, differences: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
        ours = flatten(plain(self.architecture))
        return [(name, value, ours[name]) for name, value in flatten(differences).items() if value != ours[name]]

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: Source,
        map_location: Any = None,
        strict: bool | None = True,
        *,
        hparams_file: AnyLocation | None = None,
        **settings: Any,
    ) -> Self:
        """Load a model from its checkpoint alone: a path, a URL or an open stream.

        It goes to the CPU, or where `map_location` says: a device, or a dict or function as `torch.load` takes.
        `settings` override those in `hparams_file`, and both the stored constructor arguments. The checkpoint is
        always read with `weights_only=True`.
        """
        return loading.load(cls, checkpoint_path, map_location, strict, hparams_file, settings)

    @classmethod
    def from_pretrained(
        cls,
        source: AnyLocation,
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
        **settings: Any,
    ) -> Self:
        """Load a shipped model by its recipe's name, a folder that `export` wrote, or a Hub repository that holds one.

        No code is run. The named options go to `huggingface_hub.hf_hub_download`, and `settings` to
        `load_from_checkpoint`.
        """
        options = {"revision": revision, "token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}
        return loading.load_shared(cls, source, options, settings)

    @classmethod
    def from_original(cls, path: AnyPath, **settings: Any) -> Self:
        """Read the original's files, running no code from them. `settings` give what the files leave open."""
        return loading.import_original(cls, path, **settings)[0]

    def predict_command(self, checkpoint: object) -> str:
        own = stored_class({"class_path": class_path(type(self))})
        return predict_command(checkpoint, own, self._pinned, self.needs_input)

    def save_checkpoint(self, path: AnyLocation) -> None:
        """Write the model as it stands, without a Trainer. The file serves inference and `init_from`, but no resume."""
        write_checkpoint(saving.to_checkpoint(self), path)

    def export(self, path: AnyLocation, format: str) -> None:
        """Write the model to a new `path` or URL, in one of its `export_formats`.

        For `safetensors`, a path that does not end so becomes a folder for sharing, with a model card.
        """
        saving.export(self, locate(path), format)


def _attach_assets(module: ShippedModule[Any], state: dict[str, Any], *_: object) -> None:
    state[_FROM_RANK] = module.assets, plain(module.lineage)
