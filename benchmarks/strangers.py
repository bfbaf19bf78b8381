"""How many strangers a speaker model lets in: `python -m benchmarks.strangers CKPT SPEAKERS MEETINGS NOISES`.

SPEAKERS has `test`, `trials.txt` and `files.tsv` with each reader's sex. MEETINGS has a folder for each speaker, and
NOISES recordings that the model was not trained with. A refusal counts as a rejection.
"""

import csv
import itertools
import math
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.signal import butter, sosfilt

from lightning_models import RawNet2
from lightning_models.audio import degradations as degrade
from lightning_models.audio.files import read_audio, resample
from lightning_models.metrics.verification import ErrorCurve
from lightning_models.rawnet2 import Enrolments, NoSpeechError, UncalibratedError

_RATE, _GALLERY = 16_000, 31
_Change = Callable[[np.ndarray], np.ndarray]


def _recorded_noise(folder: Path) -> _Change:
    clips, random = [read_audio(path, _RATE) for path in sorted(folder.glob("*.ogg"))], np.random.default_rng(0)

    def change(speech: np.ndarray) -> np.ndarray:
        frames = (clip := clips[random.integers(len(clips))])[: len(clip) // 160 * 160].reshape(-1, 160)
        return degrade.with_noise(speech, np.resize(frames[frames.std(1) > 1e-4], len(speech)), 5)

    return change


def _band_passed(speech: np.ndarray) -> np.ndarray:
    narrow = resample(sosfilt(butter(4, [300, 3400], "band", fs=_RATE, output="sos"), speech), _RATE, 8000)
    return resample(np.rint(narrow / np.abs(narrow).max() * 30_000) / 32_768, 8000, _RATE)


def _decide(model: RawNet2, one: list[np.ndarray], other: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """[one, other] scores and decisions: what `verify` gives, with each recording embedded once."""
    verifier, count = model.verifier, len(one)
    rows, kinds = np.zeros((2 * count, model.architecture.embedding_size), np.float32), np.full(2 * count, -1)
    for number, recording in enumerate(verifier.open([*one, *other], _RATE)):
        try:
            (rows[number],), (kinds[number],) = verifier.voiceprints([recording])
        except NoSpeechError:
            continue
    pairs = np.array([*itertools.product(range(count), range(count, 2 * count))])
    scores, points = verifier.scorer().scores(rows, pairs), verifier.thresholds.points
    scores[kinds[pairs].min(1) < 0] = scores.min()
    unions = np.bitwise_or(*kinds[pairs].T).tolist()
    is_accepted = scores >= [points[kind].threshold if kind in points else math.inf for kind in unions]
    return scores.reshape(count, count), is_accepted.reshape(count, count)


def _row(
    name: str, eer: float, is_accepted: np.ndarray, same: np.ndarray, others: np.ndarray, alike: np.ndarray
) -> None:
    rates = 1 - is_accepted[same].mean(), is_accepted[others].mean(), is_accepted[others & alike].mean()
    print(f"| {name} | {eer:.1%} | " + " | ".join(f"{rate:.1%}" for rate in rates) + " |", flush=True)


def _identify(model: RawNet2, clips: list[np.ndarray], speakers: np.ndarray, each: int) -> None:
    known, named, names = Enrolments(model), dict[int, str | None](), np.unique(speakers)[:_GALLERY]
    enrolled = {name: np.flatnonzero(speakers == name)[:each] for name in names}
    for name, numbers in enrolled.items():
        known.enrol(str(name), [clips[number] for number in numbers], _RATE)
    for number in set(range(len(clips))) - {*np.concatenate([*enrolled.values()])}:
        try:
            named[number] = known.identify(clips[number], _RATE).name
        except (NoSpeechError, UncalibratedError):
            named[number] = None
    missed = np.mean([name != speakers[number] for number, name in named.items() if speakers[number] in names])
    let_in = np.mean([name is not None for number, name in named.items() if speakers[number] not in names])
    print(f"| `identify` among {_GALLERY}, enrolled from {each} | | {missed:.1%} | {let_in:.1%} | |")


def main(checkpoint: str, speakers_dir: str, meetings_dir: str, noises_dir: str) -> None:
    model, root = RawNet2.load_from_checkpoint(checkpoint), Path(speakers_dir)
    listed = csv.DictReader((root / "files.tsv").read_text().splitlines(), delimiter="\t")
    sexes = {row["path"].removeprefix("test/"): row["sex"] for row in listed if row["path"].startswith("test/")}
    names, sex = list(sexes), np.array([*sexes.values()])
    clips, speakers = (
        [read_audio(root / "test" / name, _RATE) for name in names],
        np.array([x.split("/")[0] for x in names]),
    )
    trials = [line.split() for line in (root / "trials.txt").read_text().splitlines()]
    places = tuple(np.array([[names.index(a), names.index(b)] for _, a, b in trials]).T)
    others = speakers[:, None] != speakers
    same = ~others & ~np.eye(len(names), dtype=bool)

    def telephone(speech: np.ndarray) -> np.ndarray:
        return degrade.through_telephone(speech, _RATE)

    cases: dict[str, tuple[_Change, bool]] = {
        "Clean": (lambda speech: speech, True),
        "2 s of silence at each end": (lambda speech: np.pad(speech, 2 * _RATE), True),
        "Telephone, one side": (telephone, False),
        "Telephone, both sides": (telephone, True),
        "GSM, both sides": (lambda speech: degrade.through_gsm(speech, _RATE), True),
        "Band-passed 8 kHz PCM, both sides": (_band_passed, True),
        "Recorded noise at 5 dB, one side": (_recorded_noise(Path(noises_dir)), False),
    }
    print("| Case | EER | False rejects | False accepts | Those of one sex |\n|---|---|---|---|---|")
    for name, (change, on_both) in cases.items():
        changed = [change(clip) for clip in clips]
        scores, is_accepted = _decide(model, changed if on_both else clips, changed)
        eer = ErrorCurve.of(scores[places], same[places]).equal_error()[0]
        _row(name, eer, is_accepted, same, others, sex[:, None] == sex)

    paths = sorted(Path(meetings_dir).rglob("*.flac"))
    scores, is_accepted = _decide(model, *[[read_audio(path, _RATE) for path in paths]] * 2)
    people, sex = np.array([path.parent.name for path in paths]), np.array([path.parent.name[0] for path in paths])
    others, is_pair = people[:, None] != people, ~np.eye(len(paths), dtype=bool)
    eer = ErrorCurve.of(scores[is_pair], ~others[is_pair]).equal_error()[0]
    _row("Meetings", eer, is_accepted, ~others & is_pair, others, sex[:, None] == sex)
    for each in (1, 3):
        _identify(model, clips, speakers, each)


if __name__ == "__main__":
    main(*sys.argv[1:])
