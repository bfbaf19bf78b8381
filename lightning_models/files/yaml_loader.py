"""YAML as people type it."""

import re
from collections.abc import Hashable
from typing import Any

import yaml

_MAX_VALUES = 100_000
_TAG = "tag:yaml.org,2002:"
# YAML 1.1 reads `1e-3` as text, but `1:00:00` as a number in base 60, `010` as 8, and `2024-01-05` as a date.
_NUMBERS = {
    "int": r"[-+]?(0|[1-9][0-9_]*|0x[0-9a-fA-F_]+|0b[01_]+)",
    "float": r"[-+]?(([0-9][0-9_]*\.[0-9_]*|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?|[0-9][0-9_]*[eE][-+]?[0-9]+"
    r"|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
}


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML lets the second of two equal keys replace the first."""
        node, lines = super().compose_mapping_node(anchor), dict[Hashable, int]()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge"):
            if key.value in lines:
                raise yaml.YAMLError(
                    f"'{key.value}' is given twice, in lines {lines[key.value]} and {key.start_mark.line + 1}. "
                    "Merge the two, or remove one."
                )
            lines[key.value] = key.start_mark.line + 1
        return node


_Loader.yaml_implicit_resolvers = {
    first: [(tag, form) for tag, form in resolvers if tag.removeprefix(_TAG) not in (*_NUMBERS, "timestamp")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind, _form in _NUMBERS.items():
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(rf"(?:{_form})$"), "-+.0123456789")


def load_yaml(text: str | bytes) -> Any:
    """Its errors are `yaml.YAMLError`s."""
    try:
        values = [yaml.load(text, _Loader)]
    except (ValueError, RecursionError) as error:
        raise yaml.YAMLError(str(error)) from None
    for value in values:
        values += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if len(values) > _MAX_VALUES:  # An alias can repeat its anchor without end.
            raise yaml.YAMLError(f"It holds over {_MAX_VALUES:,} values, counting aliases. Shorten it.")
    return values[0]
