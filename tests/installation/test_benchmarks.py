import importlib
import pkgutil
from functools import partial

import pytest
import torch

import benchmarks
from benchmarks.race import Runner, Workload, print_table
from tests.commands import call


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
