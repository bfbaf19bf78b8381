"""The `info` command."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from lightning_models.callbacks.logs.report import as_table
from lightning_models.callbacks.scores import stored_scores
from lightning_models.checkpoints.format import RECORD, read_checkpoint, stored_class
from lightning_models.checkpoints.provenance import ORIGINS, Provenance, predict_command
from lightning_models.checkpoints.weights import only_weights
from lightning_models.core import catalog
from lightning_models.core.settings import flatten, without_credentials
from lightning_models.files.remote import is_stored, locate


def checkpoint_in(place: str, name: str) -> str:
    """That checkpoint of a run folder, or `place` itself if it is no run folder."""
    is_file = place.lower().partition("?")[0].endswith((".ckpt", ".safetensors"))
    return str(path) if not is_file and is_stored(path := locate(place) / "checkpoints" / name) else place


def _sizes(weights: Mapping[str, Any]) -> str:
    """Of each part, with its statistics. Tied weights count once."""
    sizes = Counter[str]()
    for name, tensor in {tensor.data_ptr(): (name, tensor) for name, tensor in weights.items()}.values():
        sizes[name.partition(".")[0]] += tensor.numel() * ("." in name)
    return ", ".join(f"{part} {size:,}" for part, size in sizes.items() if size)


def run(place: str) -> None:
    checkpoint = read_checkpoint(path := checkpoint_in(place, "best.ckpt"))
    record, facts, latest = checkpoint[RECORD], Provenance.read(checkpoint), stored_scores(checkpoint)["latest"]
    kind, own = catalog.model_class(record["model"]) if "model" in record else None, stored_class(record)
    rows: dict[str, object] = {"file": path, "model": ", a ".join(filter(None, [own, kind.__name__ if kind else None]))}
    rows |= {
        "weights": _sizes(only_weights(checkpoint["state_dict"])),
        **(kind.describe_assets(record["assets"]) if kind else {}),
    }
    rows |= {"step": facts.step, "can be resumed": "yes" if "optimizer_states" in checkpoint else "no"}
    data = {**facts.data, **checkpoint.get("datamodule_hyper_parameters", {})}
    rows["data"] = next(filter(None, map(data.get, ("data_dir", "train_path", "dataset"))), "not recorded")
    for name in (*ORIGINS, "started_from"):
        if origin := record.get(name) or facts.origin.get(name):
            rows[name.replace("fine_", "fine-").replace("_", " ")] = origin
    architecture = {name: str(x) for name, x in flatten(record.get("architecture", {})).items()}
    sections: dict[str, Mapping[str, object]] = {"": rows, "Architecture": architecture}
    sections[f"Validation at step {latest.get('step', facts.step)}"] = latest.get("scores", facts.scores)
    parts = [f"{title}\n{as_table(table)}".lstrip() for title, table in sections.items() if table]
    if kind is not None:
        parts += [
            f"To use the model:\n  {predict_command(path, own, checkpoint['hyper_parameters'], kind.needs_input)}"
        ]
    print(without_credentials("\n\n".join(parts)))
