"""A stretch of a recording, named as in W3C's media fragments: `talk.wav#t=1.5,4`."""

import math
import re

_FRAGMENT = re.compile(r"#t=(\d+\.?\d*),(\d+\.?\d*|inf)$")


def split_excerpt(name: str) -> tuple[str, float, float]:
    """The file, and the seconds at which the excerpt starts and ends."""
    match = _FRAGMENT.search(name) if "#t=" in name else None
    return (name[: match.start()], float(match[1]), float(match[2])) if match else (name, 0.0, math.inf)


def excerpt(name: str, start: float, end: float) -> str:
    """Of a file, or of another excerpt."""
    file, first, last = split_excerpt(name)
    return f"{file}#t={first + start:.6f},{min(first + end, last):.6f}"
