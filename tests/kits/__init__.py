"""What the contract suite needs to know of a model: how to shrink it, and what its data looks like.

`tests/kits/<model>.py` holds a subclass of `Kit` named `ModelKit`.
"""

import functools
import importlib
import json
from abc import ABC, abstractmethod

import pytest

from lightning_models import load_recipe
from lightning_models.core import catalog


def merged(lower, upper):
    both = lower.keys() & upper.keys()
    nested = [name for name in both if isinstance(lower[name], dict) and isinstance(upper[name], dict)]
    return lower | upper | {name: merged(lower[name], upper[name]) for name in nested}


class Kit(ABC):
    name: str
    tiny: dict
    """Changes to the demo recipe, by section, that make a step take milliseconds and an epoch 5 to 12 batches."""
    deterministic: tuple
    """Flags that turn off dropout and whatever else differs between ranks."""
    reduced = ()
    """Flags with which the largest recipe takes a step in a second or two."""
    sgd_rate = 0.3
    """A rate at which plain SGD moves the tiny model clearly, and smoothly."""
    splits_batches = True
    """Whether two ranks train as one does on their batches together. Not so if each draws noise of its own."""
    batches_per_update = 2
    """How many of the loader's batches make an update under `accumulating(2)`."""
    loss_scale = None
    """Where the fp16 scale should start, if the usual one would skip the first updates while it adapts."""
    clipping = "--trainer.gradient_clip_val"
    many_items: int
    """Enough training items to show memory growing with them, if it does."""
    inputs_a_batch: int
    """How many of the prediction inputs make a batch, at the most."""
    reshaping: tuple
    """A setting of the architecture, and a value other than the tiny model's."""
    learning_steps: int
    learning_margin: float
    """How much the demo's monitored score improves in `learning_steps`."""

    @abstractmethod
    def write_data(self, folder, *, flavour=0, items=None, messy=False):
        """Write all splits, with an odd number of items to evaluate. `messy` saves the same data as people would."""

    @abstractmethod
    def break_data(self, folder):
        """Damage the training data, and return words that the error must contain."""

    @abstractmethod
    def remove_training_split(self, folder): ...

    @abstractmethod
    def write_inputs(self, path, numbers):
        """Write the prediction inputs with these numbers, in this order."""

    @abstractmethod
    def read_outputs(self, path):
        """The predictions, in order, as values that compare with ==."""

    @abstractmethod
    def infer(self, model, numbers):
        """The same predictions from Python."""

    @abstractmethod
    def raw_outputs(self, model):
        """A tensor that the model computes, before any search or rounding."""

    @abstractmethod
    def check_against_original(self, reference):
        """Assert that outputs, losses and gradients are the recorded ones."""

    @abstractmethod
    def own_items(self, numbers):
        """Items of a user's own data set, for training or validation."""

    def sizes(self):
        """What the constructor needs to build the network for `own_items` with no datamodule."""
        return {}

    @abstractmethod
    def own_inputs(self, numbers):
        """The prediction inputs as such items."""

    @abstractmethod
    def as_outputs(self, predictions):
        """One result of `predict_step` on those, in the form of `infer`'s."""

    def accumulating(self, batches):
        return [f"--trainer.accumulate_grad_batches={batches}"]

    def flags(self, data_dir):
        changes = [
            f"--{section}.{name}={json.dumps(value)}"
            for section, items in self.tiny.items()
            for name, value in items.items()
        ]
        return ["--config", f"{self.name}/demo", "--data.data_dir", data_dir, *changes]

    def build(self, data_dir, kind=None, **model_changes):
        """The tiny model and its datamodule, as a notebook would make them."""
        recipe = merged(load_recipe(f"{self.name}/demo"), self.tiny)
        model = (kind or catalog.model_class(self.name))(**merged(recipe["model"], model_changes))
        return model, catalog.datamodule_class(self.name)(**recipe["data"] | {"data_dir": data_dir})


@functools.cache
def kit_for(name):
    return importlib.import_module(f"tests.kits.{name}").ModelKit()


def on(*names):
    """For a contract test of shared code: the models that take different paths through it. `toy` is a plain module."""
    return pytest.mark.parametrize("kit", names, indirect=True)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


on_each_datamodule = on("transformer", "postnet", "rawnet2", "biggan")  # The two vocoders share theirs.
