"""Parsing config files in TOML, JSON or YAML, with a limit on how far YAML's aliases may expand."""

import json
import tomllib
from pathlib import Path
from typing import Any

import yaml

from diffloom.errors import InputError
from diffloom.io.text import read_text, syntax_remedy

_MAX_FILE_BYTES = 1 << 30
_MAX_GROWTH = 1 << 20
"""The number of values and characters that aliases may add to a YAML file. Nested ones could add billions."""


class BoundedLoader(yaml.SafeLoader):
    """A safe YAML loader that refuses aliases that are circular, or expand to far more than was written."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._max_size = 2 * len(text) + _MAX_GROWTH
        self._sizes: dict[int, int | None] = {}

    def compose_document(self) -> Any:
        root = super().compose_document()
        self._expanded_size(root)
        return root

    def _expanded_size(self, node: Any) -> int:
        """Return how many values and characters a node has once its aliases are expanded. Each is visited once."""
        if id(node) in self._sizes:
            if (known := self._sizes[id(node)]) is None:
                raise yaml.YAMLError(
                    "an alias is inside its own anchor, which makes endless levels; replace the alias with a value"
                )
            return known
        self._sizes[id(node)] = None
        if isinstance(node, yaml.ScalarNode):
            size = 1 + len(node.value)
        elif isinstance(node, yaml.SequenceNode):
            size = 1 + sum(map(self._expanded_size, node.value))
        else:
            size = 1 + sum(self._expanded_size(key) + self._expanded_size(value) for key, value in node.value)
        if size > self._max_size:
            raise yaml.YAMLError(f"its aliases expand to more than {self._max_size:,} characters; use fewer aliases")
        self._sizes[id(node)] = size
        return size


def load_yaml(text: str) -> Any:
    """Parse YAML text, or raise `yaml.YAMLError`."""
    return yaml.load(text, BoundedLoader)


def parse_file(path: Path) -> Any:
    """Parse a file as TOML or JSON if its extension says so, and otherwise as YAML."""
    text = read_text(path, _MAX_FILE_BYTES)
    suffix = path.suffix.lower()
    parsers: dict[str, Any] = {".toml": tomllib.loads, ".json": json.loads}
    try:
        return parsers.get(suffix, load_yaml)(text)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())
        has_windows_path = suffix != ".json" and ":\\" in text
        remedy = "write a Windows path in single quotes" if has_windows_path else syntax_remedy(text)
        raise InputError(f"{path} is not valid {suffix[1:].upper()} ({reason}); {remedy}") from None
