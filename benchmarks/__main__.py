"""Print each workload's share of the machine's limit, its ratio to the plain formula, and its peak memory."""

import argparse

from benchmarks import biggan, corpus, overhead, postnet, rawnet2, transformer, voxceleb, waveglow
from benchmarks.measure import compare, describe_machine

_SUITES = {
    "transformer": lambda: compare(transformer.WORKLOADS),
    "waveglow": lambda: compare(waveglow.WORKLOADS),
    "postnet": lambda: compare(postnet.WORKLOADS),
    "rawnet2": lambda: compare(rawnet2.WORKLOADS),
    "biggan": lambda: compare(biggan.WORKLOADS),
    "overhead": overhead.run,
    "corpus": corpus.run,
    "binary": corpus.binary,
    "vocoding": waveglow.memory,
    "voxceleb": voxceleb.run,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(_SUITES)}; by default, all")
    suites = parser.parse_args().suites or list(_SUITES)
    if unknown := set(suites) - _SUITES.keys():
        parser.error(f"there is no suite {min(unknown)}")
    print(describe_machine())
    for name in suites:
        print()
        _SUITES[name]()


if __name__ == "__main__":
    main()
