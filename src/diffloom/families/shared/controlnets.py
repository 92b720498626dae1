"""Making the config of a ControlNet that comes as a single file."""

import inspect
from collections.abc import Collection

import diffusers

from diffloom.runtime.stock import Config


def config_like(class_name: str, other: Config, **own: object) -> dict[str, object]:
    """Return a config for a class of diffusers, with what that shares of another network's config."""
    taken = inspect.signature(getattr(diffusers, class_name).__init__).parameters
    return {key: value for key, value in other.items() if key in taken} | own | {"_class_name": class_name}


def count_blocks(keys: Collection[str], prefix: str) -> int:
    return len({key.split(".")[1] for key in keys if key.startswith(f"{prefix}.")})
