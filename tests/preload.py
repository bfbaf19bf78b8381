"""What the fork server imports, so that each command starts at once."""

import gc
import importlib

from lightning_models import catalog

for module in (
    "lightning_models.cli.lightning_cli",
    "lightning_models.cli.doctor",
    "lightning_models.cli.mels",
    "lightning_models.kernels.compiled",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "pystoi",
    "torch._dynamo",
    "torch.utils.tensorboard",
):
    importlib.import_module(module)
for model in catalog.model_names():
    catalog.datamodule_class(model)
gc.freeze()  # Otherwise a child's first collection copies every page.
