"""Two files whose lines translate each other, also inside a zip from OPUS."""

import itertools
import zipfile
from array import array
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from lightning_models.core.reporting import first_few, say
from lightning_models.errors import InputError
from lightning_models.files.kinds import kind_of
from lightning_models.files.listing import is_visible
from lightning_models.files.text import File, LineEnds, read_lines
from lightning_models.transformer.parallel.pairs import Languages, NumberedPair
from lightning_models.transformer.parallel.slips import find_slips
from lightning_models.transformer.text.languages import closest_languages

_LOCKED = 0b110_0001  # A zip's flags for a password, patched data and strong encryption.


def _members(path: Path, languages: Languages) -> list[str]:
    """OPUS names them as in `Europarl.de-en.de`, beside a README, a licence and the alignments."""
    if (kind := kind_of(path) if path.is_file() else "missing") != "a zip archive":
        raise InputError(f"{path} is {kind or 'damaged or cut short'}. Give a zip with a text file for each language.")
    with zipfile.ZipFile(path) as archive:
        members = [x for x in archive.infolist() if not x.is_dir() and all(map(is_visible, x.filename.split("/")))]
    if any(x.flag_bits & _LOCKED or x.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for x in members):
        raise InputError(f"{path} has a password or a rare compression. Unpack it, and give the folder.")
    if any(x.header_offset < 0 for x in members):
        raise InputError(f"{path} is damaged or cut short. Download it again.")
    endings = {x.filename: x.filename.rpartition(".")[2] for x in members if "." in x.filename}
    codes = [closest_languages(language, {*endings.values()}) for language in languages]
    found = [[name for name, ending in endings.items() if ending in own] for own in codes]
    if any(len(names) != 1 for names in found) or found[0] == found[1]:
        raise InputError(
            f"{path} must hold one file that ends in .{languages[0]} and one that ends in .{languages[1]}, but it has "
            f"{first_few([x.filename for x in members])}. Set --data.source_lang and --data.target_lang, or unpack it."
        )
    return [names[0] for names in found]


class AlignedLines:
    def __init__(self, source: File, target: File, encoding: str | None = None) -> None:
        self.source, self.target, self.encoding = source, target, encoding
        self.name = f"{source} and {target.name}"

    @cached_property
    def _returns_end_lines(self) -> bool:
        """Corpora have stray carriage returns inside sentences. The reading that holds is the one that pairs up."""
        source, target = (LineEnds.of(path, self.encoding) for path in (self.source, self.target))
        if source.returns == target.returns:
            return True
        if (as_ends := source.fits(target)) != source.without_returns().fits(target.without_returns()):
            reading = "ending lines" if as_ends else "spaces"
            say(f"Taking the bare carriage returns in {self.name} as {reading}, since only then their lines pair up.")
            return as_ends
        returns = itertools.zip_longest(source.returns, target.returns, fillvalue=source.lines + target.lines)
        one, other = next(numbers for numbers in returns if numbers[0] != numbers[1])
        raise InputError(
            f"{self.source if one < other else self.target}, line {min(one, other)}: the carriage return after it may "
            f"end a line or be a stray in a sentence, and the lengths of {self.name} ({source.lines:,} and "
            f"{target.lines:,} lines) do not tell. Remove the strays, and save each file with one kind of line end."
        )

    def _lines(self, path: File, returns_end_lines: bool = True) -> Iterator[str]:
        return read_lines(path, self.encoding, are_items=True, returns_end_lines=returns_end_lines)

    def first_lines(self) -> Iterator[str]:
        """Of both files in turn, without a pass over them first."""
        return itertools.chain.from_iterable(zip(self._lines(self.source), self._lines(self.target), strict=False))

    def __iter__(self) -> Iterator[NumberedPair]:
        lines = itertools.zip_longest(*(self._lines(x, self._returns_end_lines) for x in (self.source, self.target)))
        for number, (source, target) in enumerate(lines, 1):
            if source is not None and target is not None:
                yield number, source, target
            elif (source or target or "").strip():  # Blank lines at the end of one file misalign nothing.
                raise self._unequal()

    def _unequal(self) -> InputError:
        files = self.source, self.target
        sources, targets = (array("i", map(len, self._lines(path, self._returns_end_lines))) for path in files)
        slips = find_slips(sources, targets, [len(targets) - len(sources)])
        last = min(len(sources), len(targets))
        where = slips[0].describe(slips[0].start + 1) if slips else f"So line {last + 1:,} has no partner"
        return InputError(
            f"{self.source} has {len(sources):,} lines but {self.target} has {len(targets):,}. {where}. "
            "Line n of one file must translate line n of the other: find the missing lines."
        )


def read_zip(path: Path, languages: Languages, encoding: str | None = None) -> Iterator[NumberedPair]:
    names = _members(path, languages)
    with zipfile.ZipFile(path) as archive:
        source, target = (zipfile.Path(archive, name) for name in names)
        yield from AlignedLines(source, target, encoding)
