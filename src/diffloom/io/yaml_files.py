"""Reading YAML. Aliases within aliases can make a short text stand for billions of values, so they are counted."""

from typing import Any

import yaml

_MOST_GROWTH = 1 << 20
"""How many values and characters aliases may add to a file."""


class BoundedLoader(yaml.SafeLoader):
    """A safe loader that refuses a document whose aliases are circular, or expand to far more than was written."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._most = 2 * len(text) + _MOST_GROWTH
        self._sizes: dict[int, int | None] = {}

    def compose_document(self) -> Any:
        root = super().compose_document()
        self._expanded_size(root)
        return root

    def _expanded_size(self, node: Any) -> int:
        """Return how many values and characters a node stands for. Each node is visited once."""
        if id(node) in self._sizes:
            if (known := self._sizes[id(node)]) is None:
                raise yaml.YAMLError("an alias is inside its own anchor, which makes endless levels; write it out")
            return known
        self._sizes[id(node)] = None
        if isinstance(node, yaml.ScalarNode):
            size = 1 + len(node.value)
        elif isinstance(node, yaml.SequenceNode):
            size = 1 + sum(map(self._expanded_size, node.value))
        else:
            size = 1 + sum(self._expanded_size(key) + self._expanded_size(value) for key, value in node.value)
        if size > self._most:
            raise yaml.YAMLError(f"its aliases expand to more than {self._most:,} characters; use fewer aliases")
        self._sizes[id(node)] = size
        return size


def load_yaml(text: str) -> Any:
    """Return a document's values, or raise `yaml.YAMLError`."""
    return yaml.load(text, BoundedLoader)
