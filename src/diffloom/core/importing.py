"""Importing torch and the model libraries without the garbage collector, which takes a fifth of that time."""

import gc
import pkgutil
from typing import Any

_process_is_ours = False


def claim_process() -> None:
    """For the command and its ranks. A program that calls diffloom keeps its collector as it is."""
    global _process_is_ours
    _process_is_ours = True


def import_name(name: str) -> Any:
    """The object that `module:name` names."""
    if not _process_is_ours:
        return pkgutil.resolve_name(name)
    gc.disable()
    try:
        return pkgutil.resolve_name(name)
    finally:
        gc.freeze()
        gc.enable()
