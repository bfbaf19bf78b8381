"""Naming the kind of a file that was given in place of another, by its first bytes."""

import re
import zipfile
from pathlib import Path

HEAD_BYTES = 512
_BINARY_KINDS = {
    rb"PK\x03\x04": "a zip archive",
    rb"\x1f\x8b\x08": "a gzip file",
    rb"BZh\d1AY&SY": "a bzip2 file",
    rb"\xfd7zXZ\x00": "an xz file",
    rb"\x28\xb5\x2f\xfd": "a Zstandard file",
    rb"7z\xbc\xaf": "a 7z archive",
    rb"Rar!\x1a": "a RAR archive",
    rb".{257}ustar(\x0000|  \x00)": "a tar archive",
    rb"PAR1\x15": "a Parquet file",
    rb"ARROW1\x00|\xff{4}..\x00\x00\x10\x00": "an Arrow file",
    rb"SQLite format 3\x00": "an SQLite database",
    rb"\x89HDF": "an HDF5 file",
    rb"\x93NUMPY": "a NumPy array",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word file",
    rb"%PDF-": "a PDF document",
    rb"\xde\x12\x04\x95|\x95\x04\x12\xde": "a compiled gettext catalogue",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\x00|MM\x00\*|RIFF....WEBP|....ftyp(avif|hei[cx]|mif1)": "an image",
    rb"RIFF....WAVE|fLaC[\x00\x80]|OggS\x00|ID3[\x02-\x04]|\x00...ftyp": "a recording",
    rb".\x00\x00\x00.\x00\w+Spec\x00": "a CTranslate2 model",
    rb"GGUF.\x00": "a GGUF model",
    rb"\x08[\x03-\x0f]\x12.(pytorch|onnx|tf2onnx)": "an ONNX model",
    rb"version https://git-lfs\.": "a Git LFS pointer to a file that was not fetched",
}
_TEXT_KINDS = {
    r"<tmx[\s>]": "a TMX file",
    r"<xliff[\s>]": "an XLIFF file",
    r"(?i)\A<(!doctype )?html[\s>]": "a web page",
    r"\A<\?xml ": "an XML file",
    r"\A\{\\rtf": "an RTF document",
    r'(?m)^msgid "': "a gettext catalogue",
    r"\A(\[\s*\{|[\[{]\s*\n)": "one JSON document",
}
_ZIP_KINDS = {
    "xl/workbook.xml": "an Excel workbook",
    "word/document.xml": "a Word document",
    "META-INF/manifest.xml": "an OpenDocument file",
    "/data.pkl": None,  # Torch's own, whose readers say what is wrong with it.
    ".npy": "a NumPy archive",
}


def binary_kind(head: bytes) -> str | None:
    return next((kind for start, kind in _BINARY_KINDS.items() if re.match(start, head, re.DOTALL)), None)


def text_kind(head: str) -> str | None:
    """For text that is no table."""
    return next((kind for mark, kind in _TEXT_KINDS.items() if re.search(mark, head.lstrip())), None)


def kind_of(path: Path) -> str | None:
    """None if it is unknown or cut short. A zip is named by what it holds."""
    with path.open("rb") as stream:
        head = stream.read(HEAD_BYTES)
    if not head.startswith(b"PK"):
        return binary_kind(head) or text_kind(head.decode(errors="replace"))
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return None
    kinds = (kind for ending, kind in _ZIP_KINDS.items() if any(name.endswith(ending) for name in names))
    return next(kinds, binary_kind(head))
