"""The one module that chooses between Lightning's two packages, whose classes do not mix.

All other modules take Lightning's names from here.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.imports import RequirementCache

from lightning_models.errors import InputError

if TYPE_CHECKING:
    from lightning_fabric.loggers.logger import rank_zero_experiment
    from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
    from lightning_fabric.utilities.data import sized_len
    from lightning_fabric.utilities.exceptions import MisconfigurationException
    from lightning_fabric.utilities.warnings import PossibleUserWarning
    from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer
    from pytorch_lightning.accelerators import Accelerator, AcceleratorRegistry
    from pytorch_lightning.callbacks import (
        BaseFinetuning,
        BatchSizeFinder,
        Checkpoint,
        EarlyStopping,
        GradientAccumulationScheduler,
        LearningRateFinder,
        ModelCheckpoint,
        ProgressBar,
        StochasticWeightAveraging,
        Timer,
        TQDMProgressBar,
        WeightAveraging,
    )
    from pytorch_lightning.cli import (
        ArgsType,
        LightningArgumentParser,
        LightningCLI,
        ReduceLROnPlateau,
        SaveConfigCallback,
        instantiate_class,
    )
    from pytorch_lightning.core.optimizer import LightningOptimizer
    from pytorch_lightning.core.saving import load_hparams_from_tags_csv, load_hparams_from_yaml
    from pytorch_lightning.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger
    from pytorch_lightning.loggers.csv_logs import ExperimentWriter
    from pytorch_lightning.overrides.distributed import _register_ddp_comm_hook
    from pytorch_lightning.plugins import CheckpointIO, HalfPrecision, MixedPrecision, Precision, TorchCheckpointIO
    from pytorch_lightning.profilers import Profiler, PyTorchProfiler
    from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy, Strategy, StrategyRegistry
    from pytorch_lightning.strategies.launchers import _MultiProcessingLauncher
    from pytorch_lightning.utilities import CombinedLoader, rank_zero_info, rank_zero_only
    from pytorch_lightning.utilities.model_helpers import is_overridden
    from pytorch_lightning.utilities.signature_utils import is_param_in_hook_signature

VARIABLE = "LIGHTNING_MODELS_PACKAGE"
_ROOTS = {
    "pytorch_lightning": ("pytorch_lightning", "lightning_fabric"),
    "lightning": ("lightning.pytorch", "lightning.fabric"),
}
_SUPPORTED = "lightning>=2.6.6,<2.7"
_HAS_LIGHTNING = RequirementCache(_SUPPORTED)
_INSTALL = f"Install a release of it that is supported: pip install '{_SUPPORTED}'"
_MODULES = (  # Where the names above are sought, in this order. The command line's is slow to import.
    *("{0}", "{0}.utilities", "{0}.callbacks", "{0}.accelerators", "{0}.loggers", "{0}.loggers.csv_logs"),
    *("{0}.plugins", "{0}.profilers", "{0}.strategies", "{0}.strategies.launchers", "{0}.core.optimizer"),
    *("{0}.core.saving", "{0}.overrides.distributed", "{1}.loggers.logger", "{1}.utilities.data"),
    *("{1}.utilities.warnings", "{0}.plugins.environments", "{0}.utilities.model_helpers"),
    *("{0}.utilities.signature_utils", "{0}.cli"),
)


def _choose() -> str:
    stated = os.environ.get(VARIABLE)
    if stated and stated not in _ROOTS:
        raise InputError(f"{VARIABLE} must be {' or '.join(_ROOTS)}, but it is {stated!r}.")
    if stated == "lightning" and not _HAS_LIGHTNING:
        raise InputError(f"{VARIABLE} asks for `lightning`. {_INSTALL}")
    is_alone = "lightning.pytorch" in sys.modules and "pytorch_lightning" not in sys.modules
    return stated or ("lightning" if is_alone and _HAS_LIGHTNING else "pytorch_lightning")


PACKAGE, _IS_STATED = _choose(), bool(os.environ.get(VARIABLE))
ROOTS = _ROOTS[PACKAGE]
"""The import paths of the Trainer's package and of Fabric's."""


def mixing_advice(*, unless_stated: bool = False) -> str | None:
    """What to tell a program that has imported the other package too."""
    other = next(name for name in _ROOTS if name != PACKAGE)
    if _ROOTS[other][0] not in sys.modules or (unless_stated and _IS_STATED):
        return None
    return (
        f"This program imports both `lightning` and `pytorch_lightning`, whose classes do not mix. lightning-models "
        f"is using `{PACKAGE}`, so a Trainer or a callback from `{other}` will not work with it. To use `{other}`, "
        f"import only that, and before lightning_models, or set {VARIABLE}={other}."
    ) + ("" if _HAS_LIGHTNING else f" {_INSTALL}")


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for path in () if name.startswith("__") else _MODULES:
            found = getattr(importlib.import_module(path.format(*ROOTS)), name, None)
            if found is not None and not getattr(found, "__module__", "").startswith("torch."):  # It has namesakes.
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
