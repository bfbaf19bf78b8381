"""Measure training and inference of all five models beside their peers, or run one of the further suites."""

import argparse
from pathlib import Path

import torch

from benchmarks import (
    biggan,
    corpus,
    faults,
    kernels,
    loaders,
    overhead,
    postnet,
    rawnet2,
    scale,
    transformer,
    translation,
    vocoding,
    voxceleb,
    waveglow,
)
from benchmarks.measure import CPU, describe_machine
from benchmarks.race import Workload, print_table

_MODELS = {"transformer": transformer, "waveglow": waveglow, "postnet": postnet, "rawnet2": rawnet2, "biggan": biggan}
_TABLE = ["translation", *_MODELS]
_DEFAULT = [*_TABLE, "streaming"]
_FURTHER = {
    "overhead": overhead.run,
    "kernels": kernels.run,
    "loaders": loaders.run,
    "faults": faults.run,
    "scale": scale.run,
    "corpus": corpus.run,
    "binary": corpus.binary,
    "vocoding": vocoding.memory,
    "streaming": vocoding.streaming,
    "voxceleb": voxceleb.run,
}


def _workloads(name: str, options: argparse.Namespace) -> list[Workload]:
    if name == "translation":
        return translation.workloads(options.translator, options.sentences)
    if name != "transformer":
        return _MODELS[name].WORKLOADS
    real = transformer.on_corpus(options.corpus) if options.corpus else []
    return transformer.WORKLOADS + transformer.FOR_ACCELERATORS * (options.device != CPU) + real


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"by default {', '.join(_DEFAULT)}; further: {', '.join(_FURTHER)}")
    found = torch.accelerator.current_accelerator(check_available=True) or CPU
    parser.add_argument("--device", type=torch.device, default=found, help="for the table; by default the one found")
    parser.add_argument("--translator", type=Path, help="a Transformer's checkpoint, in place of the demo's")
    parser.add_argument("--sentences", type=Path, help="the text that it translates")
    parser.add_argument("--corpus", type=Path, help="a folder with train.en and train.de, for steps on real pairs")
    options = parser.parse_args()
    suites = options.suites or _DEFAULT
    if unknown := set(suites) - {*_TABLE, *_FURTHER}:
        parser.error(f"there is no suite {min(unknown)}")
    if (options.translator is None) != (options.sentences is None):
        parser.error("--translator and --sentences go together")
    print(describe_machine(options.device), end="\n\n")
    if workloads := [workload for name in suites if name in _TABLE for workload in _workloads(name, options)]:
        print_table(workloads, options.device)
    for name in suites:
        if name in _FURTHER:
            _FURTHER[name]()


if __name__ == "__main__":
    main()
