"""Corpora that need no files of the user's: synthetic number words, and Multi30k by download."""

import random
from pathlib import Path

from lightning_models.files.download import download
from lightning_models.transformer.parallel.pairs import Pair

_ENGLISH = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety"
)
_GERMAN = (
    "null ein zwei drei vier fünf sechs sieben acht neun zehn elf zwölf dreizehn vierzehn fünfzehn sechzehn siebzehn "
    "achtzehn neunzehn zwanzig dreißig vierzig fünfzig sechzig siebzig achtzig neunzig"
)
_WORDS = dict(zip([*range(20), *range(20, 100, 10)], zip(_ENGLISH.split(), _GERMAN.split(), strict=True), strict=True))
_NUMBER_SPLITS = {"train": slice(400, 20_400), "valid": slice(0, 200), "test": slice(200, 400)}

_MULTI30K_URL = (
    "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw"
)
_MULTI30K_FILES = {
    "train.en.gz": ("train.en.gz", "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f"),
    "train.de.gz": ("train.de.gz", "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6"),
    "valid.en.gz": ("val.en.gz", "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28"),
    "valid.de.gz": ("val.de.gz", "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a"),
    "test.en.gz": ("test_2016_flickr.en.gz", "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9"),
    "test.de.gz": ("test_2016_flickr.de.gz", "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8"),
}


def _words(number: int) -> tuple[list[str], list[str]]:
    english: list[str] = []
    german: list[str] = []
    for size, names in ((1000, ("thousand", "tausend")), (100, ("hundred", "hundert"))):
        count, number = divmod(number, size)
        if count:
            first, second = _words(count)
            english += [*first, names[0]]
            german += [*second, names[1]]
    if number in _WORDS:
        return ([*english, _WORDS[number][0]], [*german, _WORDS[number][1]]) if number else (english, german)
    tens, units = _WORDS[number // 10 * 10], _WORDS[number % 10]
    return [*english, tens[0], units[0]], [*german, units[1], "und", tens[1]]


def spell(number: int) -> Pair:
    """A number from 1 to 999,999 in English and German. The German is spaced, so that BLEU has words to count."""
    english, german = _words(number)
    return " ".join(english), " ".join(german) + ("s" if german[-1] == "ein" else "")


def number_words(split: str) -> list[Pair]:
    """A split of the synthetic corpus. No number is in two splits."""
    draw = random.Random(0)
    numbers = list(dict.fromkeys(draw.randrange(1, 10 ** draw.choice([3, 4, 5, 6, 6])) for _ in range(30_000)))
    return [spell(number) for number in numbers[_NUMBER_SPLITS[split]]]


def download_multi30k(folder: Path) -> None:
    for name, (upstream, sha256) in _MULTI30K_FILES.items():
        download(f"{_MULTI30K_URL}/{upstream}", folder / name, sha256)
