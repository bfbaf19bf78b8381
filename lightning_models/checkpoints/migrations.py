"""All that we know of earlier formats. Checkpoints and configs are upgraded in memory, as plain dictionaries."""

import copy
import itertools
import re
from typing import Any

FORMAT_VERSION = 3
FIRST_FORMAT = "first_format_version"
"""The key in a record for the format in which its run began."""

_Dict = dict[str, Any]
_VARIANT = {"activation": "relu", "scale_embedding": True, "output_bias": False, "start_token": "eos"}
_VARIANT |= dict.fromkeys(("decoder_dim", "decoder_ffn_dim", "decoder_heads"))
_FILTERS = {"mel_scale": "slaney", "power": 1}
_IMPLIED_BY_1: dict[str, dict[str, _Dict]] = {
    "transformer": {
        "architecture": {"variant": _VARIANT},
        "hyper_parameters": {"documents": {"localize_numbers": True}},
    },
    "waveglow": {"architecture": {"features": _FILTERS, "shaping": False}},
    "postnet": {"architecture": {"features": _FILTERS}},
    "biggan": {"architecture": {"g_output_norm": True}},
    "rawnet2": {
        "architecture": {"max_frequency": None, "energy_floor": 1e-11},
        "hyper_parameters": {"min_speech": 0.25},
    },
}
"""By model: the settings that came after format 1, at the values that keep its correct outputs."""
_CALIBRATED = {
    "rawnet2": ("mean", "within", "cohort", "is_synthetic", "operating_points", "scoring"),
    **dict.fromkeys(("waveglow", "postnet"), ("low", "high", "gain", "offset")),
}
# The last two are those of Lightning's own callbacks for averaging.
_COPIES_OF_WEIGHTS = ("state_dict", "training_state_dict", "current_model_state", "average_model_state")
_ASSUMED_EVIDENCE = 100  # The recordings behind a probability, which were not counted.
_OLD_SCORE, _NEW_SCORE = "val/loss", "val/gaussian_eer"  # RawNet2's.


def _filled(stored: _Dict, implied: _Dict) -> _Dict:
    nested = [name for name, value in implied.items() if isinstance(value, dict) and isinstance(stored.get(name), dict)]
    return copy.deepcopy(implied) | stored | {name: _filled(stored[name], implied[name]) for name in nested}


def _with_new_score(value: Any) -> Any:
    """Lightning keys a callback's state by text that holds its monitor."""
    if isinstance(value, dict):
        return {_with_new_score(name): _with_new_score(item) for name, item in value.items()}
    if not isinstance(value, str):
        return value
    return _NEW_SCORE if value == _OLD_SCORE else value.replace(repr(_OLD_SCORE), repr(_NEW_SCORE))


def migrate_settings(model: str | None, settings: _Dict) -> None:
    """Upgrade a model's constructor arguments. A config has no version, so this goes by the values."""
    if model == "rawnet2" and settings.get("monitor") == _OLD_SCORE:
        settings["monitor"] = _NEW_SCORE
    documents = settings.get("documents")
    if model == "transformer" and isinstance(documents, dict) and documents.get("split_sentences") == "if_merged":
        settings["documents"] = documents | {"split_sentences": True}


def _from_1(checkpoint: _Dict, record: _Dict) -> None:
    for section, implied in _IMPLIED_BY_1.get(record.get("model", ""), {}).items():
        holder = record if section in record else checkpoint
        if section in holder:
            holder[section] = _filled(holder[section], implied)
    if (checkpoint.get("datamodule_hyper_parameters") or {}).get("mel_dir"):
        record["calibration"] = {"mels": {"low": -1e4, "high": 1e4}}  # It has learnt mels whose range was not kept.
    if history := (checkpoint.get("callbacks") or {}).get("RunReport"):
        history["start"] = {}


def _calibration_tensors(model: str, stored: _Dict) -> _Dict:
    import torch  # Upgrading a config must not need it.

    values = dict(stored.get("mels", stored))
    if scoring := values.get("scoring"):
        values["scoring"] = [scoring.get(name) or 0 for name in ("whitening", "as_norm", "trim_silence")]
    if (threshold := values.get("threshold")) is not None:
        # It holds for clean and for noisy wide-band audio. Strangers thin out about as fast as the odds rise.
        slope, offset = values.get("logistic") or (0, 0)
        point = [threshold, 1 / slope if slope > 0 else 0, slope, offset, _ASSUMED_EVIDENCE if slope else 0]
        values["operating_points"] = [[0, *point], [1, *point]]
    given: _Dict = {name: [] if values.get(name) is None else values[name] for name in _CALIBRATED.get(model, ())}
    return {
        f"calibration.{name}": x if torch.is_tensor(x) else torch.tensor(x, dtype=torch.float64, device="cpu")
        for name, x in given.items()
    }


def _upgrade_weights(checkpoint: _Dict, record: _Dict) -> None:
    """The calibration joins the weights, and learned positions become a submodule."""

    def renamed(name: str) -> str:
        return re.sub(r"(^|\.)embedding\.positions$", r"\g<0>.weight", name)

    calibration = _calibration_tensors(record["model"], record.pop("calibration", None) or {})
    holders = [
        checkpoint,
        *(state for state in (checkpoint.get("callbacks") or {}).values() if isinstance(state, dict)),
    ]
    for holder, key in itertools.product(holders, _COPIES_OF_WEIGHTS):
        if holder.get(key):
            holder[key] = {renamed(name): tensor for name, tensor in holder[key].items()} | calibration
    for group in (group for state in checkpoint.get("optimizer_states", ()) for group in state["param_groups"]):
        if "param_names" in group:
            group["param_names"] = [*map(renamed, group["param_names"])]


def _keep_comparable(checkpoint: _Dict, record: _Dict) -> None:
    """A run's place in its epoch counts all pairs. Imports, and the originals' recipes, which name a preset, go on
    scoring whole lines.
    """
    checkpoint.get("datamodule_hyper_parameters", {}).setdefault("clean", False)
    settings, origin = checkpoint.get("hyper_parameters", {}), record.get("provenance", {}).get("origin", {})
    if "imported_from" in record | origin or settings.get("preset", "transformer") != "transformer":
        settings["documents"] = settings.get("documents", {}) | {"in_scoring": False}


def _remember_speakers(record: _Dict) -> None:
    from lightning_models.checkpoints.seen import SEEN, name_keys, with_contents  # It needs torch too.

    if (record.get("assets") or {}).get("named"):
        names = (re.sub(r" at speed [\d.]+$", "", name) for name in record["assets"]["speakers"])
        record[SEEN] = with_contents({}, {"speakers": name_keys(names)})


def _from_2(checkpoint: _Dict, record: _Dict) -> None:
    if "model" in record:
        _upgrade_weights(checkpoint, record)
    migrate_settings(record.get("model"), checkpoint.get("hyper_parameters", {}))
    if "RunReport" in (states := checkpoint.get("callbacks") or {}):
        states["Scores"] = states.pop("RunReport")
    for validation in states.get("Scores", {}).values():
        validation.pop("preview", None)  # It quotes the data, and a resumed run would pass it on.
    if "position" in record:
        record.setdefault("logged_step", record["position"]["step"])
    if record.get("model") == "transformer":
        _keep_comparable(checkpoint, record)
    if record.get("model") == "biggan":
        record["architecture"] = {"tapered": False, "d_classifier": False} | record["architecture"]
        # A run's place in its epoch counts all images.
        checkpoint.get("datamodule_hyper_parameters", {}).setdefault("val_fraction", 0.0)
    if record.get("model") == "rawnet2":
        record["architecture"].setdefault("across_bands", False)
        _remember_speakers(record)
        for holder, name in ((checkpoint, "callbacks"), (record, "provenance")):
            if name in holder:
                holder[name] = _with_new_score(holder[name])


def migrate(checkpoint: _Dict, record: _Dict) -> None:
    """Upgrade a checkpoint, with its callbacks' states and our `record` in it."""
    record.setdefault(FIRST_FORMAT, record["format_version"])
    for step in (_from_1, _from_2)[record["format_version"] - 1 :]:
        step(checkpoint, record)
    record["format_version"] = FORMAT_VERSION


def began_earlier(record: _Dict) -> bool:
    """Whether an earlier release's command line began this run, when the shipped recipes were others."""
    return "started_from" in record and record.get(FIRST_FORMAT, 1) < FORMAT_VERSION
