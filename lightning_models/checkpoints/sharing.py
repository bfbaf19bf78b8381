"""A model as a folder for the Hugging Face Hub: its weights, its settings and a model card."""

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml

from lightning_models.checkpoints.format import RECORD, SHARED_WEIGHTS, stored_class
from lightning_models.checkpoints.provenance import Provenance, predict_command, without_paths
from lightning_models.checkpoints.safe_tensors import write_safetensors
from lightning_models.core.settings import flatten
from lightning_models.files.atomic import atomic_folder, write_text
from lightning_models.files.remote import Location


def _code(value: Any) -> str:
    """In a code span, a user's text is read as neither Markdown nor HTML."""
    text = f"{value:.4g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
    text = " ".join((text if len(text) < 200 else f"{text[:200]}...").split()).replace("|", r"\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def _section(title: str, rows: Mapping[str, Any], otherwise: str = "") -> str:
    lines = [f"| {_code(name)} | {_code(value)} |" for name, value in flatten(rows).items() if value is not None]
    return f"## {title}\n\n" + ("\n".join(["| Name | Value |", "|---|---|", *lines]) if lines else otherwise)


def _front_matter(kind: Any, record: Mapping[str, Any]) -> str:
    header = {
        "library_name": "lightning-models",
        "pipeline_tag": kind.hub_task,
        "tags": ["pytorch-lightning", kind.name],
    }
    header["language"] = [x for x in record["assets"].get("languages") or () if re.fullmatch("[a-z]{2,3}", x)]
    return yaml.safe_dump({name: value for name, value in header.items() if value}, sort_keys=False)


def model_card(kind: Any, checkpoint: Mapping[str, Any]) -> str:
    record, facts, settings = checkpoint[RECORD], Provenance.read(checkpoint), checkpoint["hyper_parameters"]
    own = stored_class(record)
    module = own.rpartition(".")[0] if own else "lightning_models"
    command = predict_command("FOLDER", own, settings, kind.needs_input)
    parts = [
        f"---\n{_front_matter(kind, record)}---\n# {kind.__name__}",
        "A model for the package `lightning-models`. Loading it runs no code from here.",
        f'## Use\n\n```python\nfrom {module} import {kind.__name__}\n\nmodel = {kind.__name__}.from_pretrained("FOLDER '
        f'or USER/REPOSITORY")\n```\n\n```sh\n{command}\n```',
        _section("Model", {"step": facts.step, **kind.describe_assets(record["assets"]), **facts.origin}),
        _section("Validation scores", facts.scores, "These weights were not validated."),
        _section("Data", facts.data, "The data was not recorded."),
        _section("Settings", settings | record["architecture"]),
    ]
    return "\n\n".join(parts) + "\n"


def write_shared(kind: Any, checkpoint: dict[str, Any], folder: Location) -> None:
    settings = checkpoint["hyper_parameters"] = without_paths(checkpoint["hyper_parameters"])
    with atomic_folder(folder) as partial:
        write_safetensors(checkpoint, partial / SHARED_WEIGHTS)
        write_text(partial / "config.json", json.dumps({"model": kind.name, **settings}, indent=2) + "\n")
        write_text(partial / "README.md", model_card(kind, checkpoint))
