"""What the strategies for one NPU and for several have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lightning_models.accelerators import runtime
from lightning_models.accelerators.accelerator import NPUAccelerator
from lightning_models.accelerators.fused import FusedOptimizerGuard, is_fused
from lightning_models.accelerators.precision import NPUPrecision
from lightning_models.accelerators.profiler import NPUProfiler
from lightning_models.checkpoints.format import tensors_on_cpu
from lightning_models.core.framework import (
    Accelerator,
    HalfPrecision,
    MixedPrecision,
    Precision,
    PyTorchProfiler,
    Strategy,
    Trainer,
)
from lightning_models.errors import InputError


@contextmanager
def _recognisable_out_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "NPU out of memory" in str(error) and "CUDA" not in str(error):
            error.args = (f"{error} (The word CUDA stands here for Lightning's batch-size finder, which needs it.)",)
        raise


class NPUStrategy(Strategy):
    """What Lightning gets wrong on an NPU, however many there are."""

    supports_npu = True
    _guards: tuple[FusedOptimizerGuard, ...] = ()
    _rng_state: Tensor | None = None

    @property
    def accelerator(self) -> Accelerator | None:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Accelerator) -> None:
        if not isinstance(accelerator, NPUAccelerator):
            raise InputError(f'{type(self).__name__} needs accelerator="npu", but got {type(accelerator).__name__}.')
        self._accelerator = accelerator

    @property
    def precision_plugin(self) -> Precision:
        return self._precision_plugin or Precision()

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        if type(plugin) is MixedPrecision:  # Lightning made it for CUDA, so here it would do nothing.
            plugin = NPUPrecision(plugin.precision)  # type: ignore[arg-type]
        is_for_other_device = isinstance(plugin, MixedPrecision) and plugin.device != "npu"
        is_known = plugin is None or isinstance(plugin, MixedPrecision | HalfPrecision) or plugin.precision == "32-true"
        if plugin is not None and (is_for_other_device or not is_known):
            raise InputError(
                f"{type(plugin).__name__} ({plugin.precision}) does not work on an NPU. Use 32, 16-mixed or bf16-mixed."
            )
        self._precision_plugin = plugin

    def setup(self, trainer: Trainer) -> None:
        if self.precision_plugin.precision.startswith("bf16") and not runtime.torch_npu().npu.is_bf16_supported():
            raise InputError("This NPU has no bfloat16, which needs an Ascend 910B or later. Use precision 16-mixed.")
        if isinstance(profiler := getattr(trainer, "profiler", None), PyTorchProfiler):
            trainer.profiler = replacement = NPUProfiler(profiler.dirpath)  # type: ignore[attr-defined]
            replacement.setup(str(trainer.state.fn), self.local_rank, trainer.default_root_dir)  # type: ignore[attr-defined]
        super().setup(trainer)

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:  # Huawei's scaler would pass torch's fused ones an argument that they lack.
            vars(optimizer).pop("_step_supports_amp_scaling", None)
        self._guards = tuple(FusedOptimizerGuard(optimizer) for optimizer in self.optimizers if is_fused(optimizer))
        if self._guards and getattr(self.model, "gradient_as_bucket_view", False):
            raise InputError("A fused optimiser and gradient_as_bucket_view both claim the gradients. Drop one.")

    def backward(self, *args: Any, **kwargs: Any) -> Tensor:
        for guard in self._guards:
            guard.relink()
        with _recognisable_out_of_memory():
            return super().backward(*args, **kwargs)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        with _recognisable_out_of_memory():
            return super().optimizer_step(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with _recognisable_out_of_memory():
            return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with _recognisable_out_of_memory():
            return super().validation_step(*args, **kwargs)

    def on_validation_start(self) -> None:
        # Lightning shields training from the sanity check's random draws on the CPU and on CUDA only.
        if self.lightning_module is not None and self.lightning_module.trainer.sanity_checking:
            self._rng_state = runtime.torch_npu().npu.get_rng_state(self.root_device)

    def on_validation_end(self) -> None:
        if self._rng_state is not None:
            runtime.torch_npu().npu.set_rng_state(self._rng_state, self.root_device)
            self._rng_state = None

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self.is_global_zero:  # With NPU tensors in it, the file would not open on other machines.
            super().save_checkpoint(tensors_on_cpu(checkpoint), filepath, storage_options)

    def teardown(self) -> None:
        self._guards = ()
        super().teardown()
