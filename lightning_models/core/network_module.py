"""What the shipped models add to `BaseModule`: a network that is built late, and that its checkpoints describe."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.checkpoints.fine_tuning import RowNames, StartingWeights
from lightning_models.checkpoints.format import (
    RECORD,
    check_record,
    stored_class,
)
from lightning_models.checkpoints.migrations import migrate
from lightning_models.checkpoints.provenance import ORIGINS, Provenance
from lightning_models.checkpoints.weights import check_fit
from lightning_models.core.checks import FINE_TUNE_HINT
from lightning_models.core.distributed import all_ranks_together
from lightning_models.core.half_precision import drawing_in_float32, sparing, use_half_weights
from lightning_models.core.loops import start_method
from lightning_models.core.modes import eval_mode
from lightning_models.core.module import BaseModule, Mode
from lightning_models.core.randomness import derive_seed, seeded_cpu
from lightning_models.core.reporting import say
from lightning_models.core.settings import flatten, plain, storable, with_changes
from lightning_models.errors import InputError
from lightning_models.files.remote import AnyLocation, full_name, locate
from lightning_models.optim import OptimizerSettings, ScheduleSettings
from lightning_models.optim.parameters import select_parameters

_Architecture = TypeVar("_Architecture", bound=Any)
Assets = dict[str, Any]
"""What a model takes from its data, as plain values: a vocabulary, say, or class names."""
_ASSETS_KEY, _RESULTS_KEY = "_assets", "_results"


def _attach_assets(module: "NetworkModule[Any]", state: dict[str, Any], *_: object) -> None:
    state[_ASSETS_KEY], state[_RESULTS_KEY] = module.assets, (module.calibration, asdict(module._provenance))


class NetworkModule(BaseModule, Generic[_Architecture]):
    """A network made from an architecture, which is a dataclass of constructor arguments, and from assets.

    The assets come from a checkpoint or the constructor if they can, and otherwise from the datamodule.
    """

    name: ClassVar[str]
    """The model's folder, and its name in checkpoints."""
    adjustable: ClassVar[tuple[str, ...]] = ()
    """The architecture's fields that may change without making trained weights meaningless."""
    usage_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that say how trained weights are used and scored, which the `finetune` recipe takes over."""
    in_memory: ClassVar[tuple[str, ...]] = ()
    """The constructor's arguments that only Python can give."""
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
        init_from: AnyLocation | None,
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
        self._made_parts: list[nn.Module] = []
        self._start = None if init_from is None else StartingWeights(str(locate(init_from)), self.name)
        self._origin = {} if init_from is None else {"fine_tuned_from": full_name(init_from)}
        self._loaded_from: str | None = None
        self._reading: object = "The checkpoint"  # Lightning's hook is not told which file it is given.
        self._provenance = Provenance.of(0, {}, {}, self._origin)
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
        """Make the network for `assets`, with the weights of `init_from` if given. A subclass's own parts stay."""
        is_first = self.assets is None
        own = {name: part for name, part in self.named_children() if part not in self._made_parts}
        others = {key for key in self.state_dict() if key not in self._network_names or key.partition(".")[0] in own}
        # Lightning would have the weights drawn on the training device, and each kind of device draws other numbers.
        with (
            torch.device("cpu"),
            seeded_cpu(derive_seed(self.seed, "weights")),
            torch.inference_mode(False),
            drawing_in_float32(),
        ):
            self._create_network(assets, fresh)
        for name, part in own.items():
            self.add_module(name, part)
        self._made_parts = [part for name, part in self.named_children() if name not in own]
        self.assets, self._network_names = assets, self.state_dict().keys() - others
        self._freeze(None)  # A pattern may be for a part that a subclass has yet to add.
        if self._start is not None and is_first and fresh:
            old_rows = self._row_names(self._start.record["assets"])
            self._start.load_network(self, self._network_names, old_rows, self._row_names(assets))

    def _float32_parts(self) -> list[nn.Module | Tensor]:
        """What stays in float32 when the model is converted to 16 bits."""
        return []

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        convert = fn if self.assets is None else sparing(self._float32_parts(), fn)
        return super()._apply(convert, recurse)  # type: ignore[no-untyped-call]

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

    @property
    def is_fine_tuned(self) -> bool:
        """Whether the run starts, or started, from trained weights."""
        return bool(self._origin)

    def setup(self, stage: str) -> None:
        use_half_weights(self.trainer)
        super().setup(stage)
        if stage == "fit":
            self._origin = self._origin if self._loaded_from is None else {"fine_tuned_from": self._loaded_from}
            self._loaded_from, self._provenance = None, Provenance.of(0, {}, {}, self._origin)

    def teardown(self, stage: str) -> None:
        if stage == "fit":
            self._provenance = Provenance.after_fit(self.trainer, self._origin)
        if stage == "fit" and start_method(self.trainer):
            # The user's process gets only a state dict back from this one, and has no network yet to load it into.
            self.register_state_dict_post_hook(_attach_assets)  # type: ignore[no-untyped-call]

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        weights = dict(state_dict)
        if _ASSETS_KEY in weights:
            self.calibration, provenance = weights.pop(_RESULTS_KEY)
            self._start, self._provenance = None, Provenance(**provenance)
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
    def inference(self, gradients: bool = False) -> Iterator[None]:
        """Run in eval mode, by default without gradients. Any number of threads may do so at once."""
        self.require_network()
        with eval_mode(self), torch.set_grad_enabled(gradients), kernels.exact_convolutions(self.device):
            yield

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
        checkpoint[RECORD].update(self._origin)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        origin = (self.attached_trainer and self.trainer.ckpt_path) or self._reading
        check_record(checkpoint, origin, self.name)
        migrate(checkpoint, checkpoint[RECORD])
        self.restore_network(checkpoint[RECORD], origin)
        if self.attached_trainer is not None and self.strict_loading:
            check_fit(self, checkpoint["state_dict"], origin, stored_class(checkpoint[RECORD]))
        super().on_load_checkpoint(checkpoint)
        self._origin = storable({name: checkpoint[RECORD][name] for name in ORIGINS if checkpoint[RECORD].get(name)})
        if self.attached_trainer is None or self.trainer.state.fn != "fit":  # Training is about to outdate it.
            self._provenance = Provenance.read(checkpoint)

    def restore_network(self, record: Mapping[str, Any], origin: object) -> None:
        """Build the network that a checkpoint's record describes, ready for its weights."""
        if unlike := self._each_difference(self._differences(record["architecture"])):
            listed = ", ".join(f"model.{name} is {there} there, not {here}" for name, there, here in unlike)
            raise InputError(f"{origin} has another architecture: {listed}. Leave that as it was. {FINE_TUNE_HINT}")
        self.seed, self.calibration, self._start = record["seed"], record["calibration"], None
        if self.assets != record["assets"]:
            self._build_network(record["assets"], fresh=False)
