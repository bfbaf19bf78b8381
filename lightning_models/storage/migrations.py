"""Bringing a checkpoint of an earlier format up to date, in memory."""

import copy
from typing import Any

FORMAT_VERSION = 2
FIRST_FORMAT = "first_format_version"
"""The key in a record for the format in which its run began."""

_VARIANT = {"activation": "relu", "scale_embedding": True, "output_bias": False, "start_token": "eos"}
_VARIANT |= dict.fromkeys(("decoder_dim", "decoder_ffn_dim", "decoder_heads"))
_IMPLIED: dict[int, dict[str, dict[str, dict[str, Any]]]] = {
    1: {
        "transformer": {
            "architecture": {"variant": _VARIANT},
            "hyper_parameters": {"documents": {"split_sentences": "if_merged", "localize_numbers": True}},
        },
        "rawnet2": {
            "architecture": {"max_frequency": None, "energy_floor": 1e-11},
            "hyper_parameters": {"min_speech": 0.25},
        },
    },
}
"""By format version and model: the settings that came later, at the values that keep its correct outputs."""


def migrate(checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
    record.setdefault(FIRST_FORMAT, record["format_version"])
    for version in range(record["format_version"], FORMAT_VERSION):
        for section, implied in _IMPLIED.get(version, {}).get(record.get("model", ""), {}).items():
            holder = record if section in record else checkpoint
            if section in holder:
                holder[section] = copy.deepcopy(implied) | holder[section]
    record["format_version"] = FORMAT_VERSION
