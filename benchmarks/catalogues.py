"""Software strings from the installed German gettext catalogues: `python -m benchmarks.catalogues DATA_DIR`."""

import random
import sys
from pathlib import Path

import polib

_CATALOGUES = Path("/usr/share/locale/de/LC_MESSAGES")
_LONGEST, _HELD_OUT = 150, 1000


def main(folder: str) -> None:
    pairs: dict[str, str] = {}
    for path in sorted(_CATALOGUES.glob("*.mo")):
        for entry in () if path.name.startswith("iso") else polib.mofile(str(path)):  # Those list countries.
            source, target = (" ".join(side.split()) for side in (entry.msgid, entry.msgstr))
            if source and target and len(source) <= _LONGEST:
                pairs.setdefault(source, target)
    rows = random.Random(0).sample(sorted(pairs.items()), len(pairs))
    splits = {"valid": rows[:_HELD_OUT], "test": rows[_HELD_OUT : 2 * _HELD_OUT], "train": rows[2 * _HELD_OUT :]}
    Path(folder).mkdir(parents=True)
    for split, own in splits.items():
        for language, lines in zip(("en", "de"), zip(*own, strict=True), strict=True):
            Path(folder, f"{split}.{language}").write_text("".join(f"{line}\n" for line in lines), "utf-8")
    print(f"Wrote {len(rows):,} pairs.")


if __name__ == "__main__":
    main(*sys.argv[1:])
