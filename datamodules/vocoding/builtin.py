"""The data sets that are known by name."""

from pathlib import Path

from lightning_models.files.download import download_and_unpack

LIBRIVOX = Path(__file__).parent / "librivox"
_LJSPEECH_URL = "https://data.keithito.com/data/speech/LJSpeech-1.1.tar.bz2"
_LJSPEECH_SHA256 = "be1a30453f28eb8dd26af4101ae40cbf2c50413b1bb21936cbcdc6fae3de8aa5"


def download_ljspeech(parent: Path) -> Path:
    """The folder with `metadata.csv`: `parent` itself, or else `LJSpeech-1.1` in it, fetched if need be."""
    if (parent / "metadata.csv").exists():
        return parent
    return download_and_unpack(_LJSPEECH_URL, _LJSPEECH_SHA256, parent / "LJSpeech-1.1")
