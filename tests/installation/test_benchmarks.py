import importlib
import pkgutil
from functools import partial

import pytest
import torch

import benchmarks
from benchmarks.grown import grown
from benchmarks.race import Runner, Workload, print_table
from lightning_models import Transformer, load_recipe
from lightning_models.transformer import learn_vocabulary
from tests.commands import call
from tests.kernels.test_plain_formulas import shaken


def _scaled(factor, device):
    return partial(torch.mul, torch.randn(50), factor)


def _race(factor):
    runners = [Runner("Ours", partial(_scaled, 1.0)), Runner("Peer", partial(_scaled, factor))]
    print_table([Workload("Scaling", 1.0, (50, "numbers/s"), runners, 2)], torch.device("cpu"))


@pytest.mark.slow
def test_peers_are_timed_only_if_their_outputs_agree():
    assert "| Peer |" in call(_race, 1.0).succeeded().out
    result = call(_race, 1.1)
    assert "Peer" in result.err and "0.1" in result.err and "numbers/s" not in result.out


def test_every_benchmark_imports():
    for name in (module.name for module in pkgutil.iter_modules(benchmarks.__path__)):
        assert importlib.import_module(f"benchmarks.{name}").__doc__


@pytest.mark.slow
def test_a_grown_translator_gives_the_small_ones_probabilities():
    torch.manual_seed(0)
    vocabulary = learn_vocabulary(["A dog runs.", "Ein Hund rennt."], size=40)
    small = shaken(Transformer(**load_recipe("transformer/demo")["model"], vocabulary=vocabulary)).eval()
    source, previous = torch.randint(4, 20, (2, 2, 6))
    expected, found = (model(source, previous).softmax(2) for model in (small, grown(small).eval()))
    torch.testing.assert_close(found[:, :, : expected.shape[2]], expected, atol=0.01, rtol=0)
