"""Importing torch and the model libraries without the garbage collector, which takes a fifth of that time."""

import gc
import os
import pkgutil
from typing import Any

_process_is_ours = False


def claim_process() -> None:
    """For the command and its ranks. A program that calls diffloom keeps its collector and allocator as they are."""
    global _process_is_ours
    _process_is_ours = True
    # torch then asks Linux for huge pages, whose first touch costs several times less.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def is_own_process() -> bool:
    return _process_is_ours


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
