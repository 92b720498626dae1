"""Importing torch and the model libraries without the garbage collector, which takes a fifth of that time."""

import gc
import logging
import os
import pkgutil
import sys
from typing import Any

_process_is_ours = False


def claim_process() -> None:
    """Tune the collector and allocator of the command's own processes. A program that calls diffloom keeps its own."""
    global _process_is_ours
    _process_is_ours = True
    # torch then asks Linux for huge pages, whose first touch costs several times less.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # diffusers and peft would import it at every start, which takes half a second.
    sys.modules.setdefault("bitsandbytes", None)  # type: ignore[arg-type]


def allow_bitsandbytes() -> None:
    """Call this before importing it."""
    if sys.modules.get("bitsandbytes", True) is None:
        del sys.modules["bitsandbytes"]
    # On some CPUs, its import warns of a missing kernel for four-bit products, which diffloom does not use.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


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
