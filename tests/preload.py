"""What the fork server imports, so that each command starts at once."""

import gc
import importlib

from numba.core.registry import cpu_target

from lightning_models.core import catalog

for module in (
    "babel.localedata",
    "lightning_models.callbacks.logs.events",
    "lightning_models.cli.lightning_cli",
    "lightning_models.cli.doctor",
    "lightning_models.cli.mels",
    "lightning_models.kernels.compiled",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "omegaconf",
    "pystoi",
    "tensorboard.compat.tensorflow_stub",
    "torch._dynamo",
    "torch.onnx",
):
    importlib.import_module(module)
for model in catalog.model_names():
    catalog.datamodule_class(model)
cpu_target.target_context.refresh()  # Numba's first use of any kernel.
gc.freeze()  # Otherwise a child's first collection copies every page.
