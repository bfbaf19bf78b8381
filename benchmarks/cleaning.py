"""BLEU of `transformer/multi30k` with and without cleaning, on a corpus of which a part is spoilt."""

import argparse
import json
import random
import shutil
import string
import tempfile
from pathlib import Path

from benchmarks.measure import in_new_process
from lightning_models.cli import main
from lightning_models.files.text import read_lines

Pair = tuple[str, str]
_CYRILLIC = str.maketrans(string.ascii_letters, "абцдефгхийклмнопярстувшжыз" + "АБЦДЕФГХИЙКЛМНОПЯРСТУВШЖЫЗ")
_KINDS = ("duplicate", "copy", "length", "script", "mojibake")


def spoilt(pairs: list[Pair], share: float = 0.25) -> list[Pair]:
    """Each kind of dirt replaces a fifth of the `share`. The duplicates are of twenty pairs, as boilerplate is."""
    draw, result = random.Random(0), list(pairs)
    order = draw.sample(range(len(pairs)), len(pairs))
    count, boilerplate = round(share * len(pairs) / len(_KINDS)), [pairs[place] for place in order[-20:]]
    garbled = [place for place in order if not pairs[place][1].isascii()][:count]  # ASCII survives a wrong encoding.
    taken = set(garbled)
    others = [place for place in order if place not in taken]
    for number, place in enumerate([*others[: count * (len(_KINDS) - 1)], *garbled]):
        source, target = pairs[place]
        longer = " ".join([target, *(other for _, other in draw.sample(pairs, 3))])
        result[place] = {
            "duplicate": draw.choice(boilerplate),
            "copy": (source, source),
            "length": (source, draw.choice([" ".join(target.split()[:2]), longer])),
            "script": (source, target.translate(_CYRILLIC)),
            "mojibake": (source, target.encode().decode("cp1252", "replace")),
        }[_KINDS[number // count]]
    return result


def _bleu(data: Path, run: Path, clean: bool, seed: int) -> list[float]:
    """With the recipe's pruned search, and with an exact one."""
    folder = f"--trainer.default_root_dir={run}"
    settings = f"--data.data_dir={data}", f"--data.clean={clean}", f"--seed_everything={seed}"
    main(["fit", "--config=transformer/multi30k", *settings, folder])
    scores = []
    for search in ([], ["--model.beam_margin=null"]):
        main(["test", f"--ckpt_path={run}/checkpoints/best.ckpt", folder, *search])
        scores.append(json.loads((run / "test.json").read_text())["test/bleu"])
    return scores


def run() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cleaning", description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with train, valid and test, as .en and .de")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--spoilt", type=float, nargs="+", default=[0.25], help="the shares to try")
    options = parser.parse_args()
    pairs = list(zip(*(read_lines(options.corpus / f"train.{language}") for language in ("en", "de")), strict=True))
    rows = []
    for share in options.spoilt:
        with tempfile.TemporaryDirectory() as name:
            (data := Path(name, "data")).mkdir()
            for path in (*options.corpus.glob("valid.*"), *options.corpus.glob("test.*")):
                shutil.copyfile(path, data / path.name)
            for language, lines in zip(("en", "de"), zip(*spoilt(pairs, share), strict=True), strict=True):
                (data / f"train.{language}").write_text("".join(f"{line}\n" for line in lines), "utf-8")
            for clean in (False, True):
                pruned, exact = in_new_process(_bleu, data, Path(name, str(clean)), clean, options.seed)
                rows.append(f"| {share:.0%} | {clean} | {pruned:.2f} | {exact:.2f} |")
    print("| Spoilt | Cleaned | BLEU | With an exact search |", "|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    run()
