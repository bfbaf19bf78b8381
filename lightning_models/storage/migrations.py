"""Bringing a checkpoint of an earlier format up to date, in memory."""

import copy
from typing import Any

FORMAT_VERSION = 2
FIRST_FORMAT = "first_format_version"
"""The key in a record for the format in which its run began."""

_VARIANT = {"activation": "relu", "scale_embedding": True, "output_bias": False, "start_token": "eos"}
_VARIANT |= dict.fromkeys(("decoder_dim", "decoder_ffn_dim", "decoder_heads"))
_FILTERS = {"mel_scale": "slaney", "power": 1}
_IMPLIED: dict[int, dict[str, dict[str, dict[str, Any]]]] = {
    1: {
        "transformer": {
            "architecture": {"variant": _VARIANT},
            "hyper_parameters": {"documents": {"split_sentences": "if_merged", "localize_numbers": True}},
        },
        "waveglow": {"architecture": {"features": _FILTERS, "shaping": False}},
        "postnet": {"architecture": {"features": _FILTERS}},
        "biggan": {"architecture": {"g_output_norm": True}},
        "rawnet2": {
            "architecture": {"max_frequency": None, "energy_floor": 1e-11},
            "hyper_parameters": {"min_speech": 0.25},
        },
    },
}
"""By format version and model: the settings that came later, at the values that keep its correct outputs."""


def _filled(stored: dict[str, Any], implied: dict[str, Any]) -> dict[str, Any]:
    nested = [name for name, value in implied.items() if isinstance(value, dict) and isinstance(stored.get(name), dict)]
    return copy.deepcopy(implied) | stored | {name: _filled(stored[name], implied[name]) for name in nested}


def migrate(checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
    record.setdefault(FIRST_FORMAT, record["format_version"])
    for version in range(record["format_version"], FORMAT_VERSION):
        for section, implied in _IMPLIED.get(version, {}).get(record.get("model", ""), {}).items():
            holder = record if section in record else checkpoint
            if section in holder:
                holder[section] = _filled(holder[section], implied)
    if record["format_version"] == 1 and (checkpoint.get("datamodule_hyper_parameters") or {}).get("mel_dir"):
        record["calibration"] = {"mels": {"low": -1e4, "high": 1e4}}  # It has learnt mels whose range was not kept.
    for validation in (checkpoint.get("callbacks") or {}).get("RunReport", {}).values():
        validation.pop("preview", None)  # It quotes the data, and a resumed run would pass it on.
    record["format_version"] = FORMAT_VERSION
