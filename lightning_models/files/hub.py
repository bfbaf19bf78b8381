"""A model's files, in a folder or in a repository on the Hugging Face Hub."""

import json
import re
from pathlib import Path
from typing import Any

from lightning_models.core.extras import require
from lightning_models.errors import InputError


def is_repository_name(source: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source) is not None


class ModelFiles:
    """A repository's files are downloaded as they are asked for. `hub_options` go to `hf_hub_download`."""

    def __init__(self, source: str | Path, **hub_options: Any) -> None:
        self.source, self._hub_options = source, hub_options

    def find(self, name: str) -> Path | None:
        if Path(name).name != name:
            raise InputError(f"{self.source} names the file {name!r}, which lies outside it. Use another copy.")
        if isinstance(self.source, Path):
            return path if (path := self.source / name).is_file() else None
        hub = require("huggingface_hub", "hub", f"There is no folder {self.source}, and loading a repository")
        try:
            return Path(hub.hf_hub_download(self.source, name, **self._hub_options))
        except (OSError, ValueError, hub.errors.EntryNotFoundError) as error:
            is_offline = self._hub_options.get("local_files_only") or hub.constants.HF_HUB_OFFLINE
            absent = hub.errors.EntryNotFoundError if is_offline else hub.errors.RemoteEntryNotFoundError
            if isinstance(error, absent):
                return None
            raise InputError(
                f"{self.source} is neither a folder here nor a repository with a {name} that can be reached: {error}"
            ) from error

    def get(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            kind = "has no" if isinstance(self.source, Path) else "is neither a folder here nor a repository with a"
            raise InputError(
                f"{self.source} {kind} {name}. Check the name, and that all of the model's files are there."
            )
        return path

    def json(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        if (path := self.find(name) if optional else self.get(name)) is None:
            return {}
        try:
            contents = json.loads(path.read_bytes())
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON ({error}). Copy or download it again.") from None
        if not isinstance(contents, dict):
            raise InputError(f"{path} holds no JSON object. Copy or download it again.")
        return contents
