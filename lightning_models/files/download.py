"""Downloads that are checked before they are kept."""

import hashlib
import http.client
import os
import posixpath
import tarfile
import urllib.error
import urllib.request
from pathlib import Path

from lightning_models.core.reporting import progress_bar
from lightning_models.errors import InputError
from lightning_models.files.atomic import atomic_write
from lightning_models.files.cache import built_once, file_digest

_TIMEOUT_SECONDS = 60


def download(url: str, path: Path, expected: str, algorithm: str = "sha256") -> None:
    """Fetch `url` to `path`, unless it is there already. Another file under that name is never replaced.

    `expected` is its checksum, or as much of the start of that as is published.
    """
    if path.exists():
        if not file_digest(path, algorithm).startswith(expected):
            raise InputError(f"{path} exists but is not the file at {url}. Move it away, or use another folder.")
        return
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):  # As the Hub's client reads it.
        raise InputError(f"HF_HUB_OFFLINE is set, so {url} is not downloaded. Unset it, or save the file as {path}.")
    checksum = hashlib.new(algorithm, usedforsecurity=False)
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, atomic_write(path) as stream:
            with progress_bar(path.name, getattr(response, "length", None), "B", unit_scale=True) as bar:
                while block := response.read(1 << 20):
                    stream.write(block)
                    checksum.update(block)
                    bar.update(len(block))
            if not checksum.hexdigest().startswith(expected):
                raise InputError(f"{url} arrived incomplete or altered: its checksum is wrong. Try again.")
    except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
        raise InputError(f"Could not download {url} ({error}). Try again, or save it as {path} yourself.") from None


def download_and_unpack(url: str, checksum: str, folder: Path, algorithm: str = "sha256") -> Path:
    """Fetch a tar archive beside `folder`, and unpack what it holds under that folder's name, unless that exists."""

    def build(partial: Path) -> None:
        download(url, archive := folder.with_name(url.rpartition("/")[2]), checksum, algorithm)

        def inside(member: tarfile.TarInfo, target: str) -> tarfile.TarInfo:
            bar.update()
            return tarfile.data_filter(member.replace(name=posixpath.relpath(member.name, folder.name)), target)

        with tarfile.open(archive, "r|*") as members, progress_bar(f"Unpacking {archive.name}", None, "files") as bar:
            try:
                members.extractall(partial, filter=inside)
            except tarfile.FilterError as error:
                raise InputError(f"{archive} holds more than plain files in {folder.name}/: {error}.") from None

    return built_once(folder, build)
