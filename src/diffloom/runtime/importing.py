"""Importing torch and the model libraries quickly, and without a request to the network."""

import gc
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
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
    keep_bitsandbytes_offline()


def keep_bitsandbytes_offline() -> None:
    """Keep a later import of bitsandbytes from asking the Hub for a kernel. diffusers and peft import it unasked.

    It asks on a CPU with AVX-512 BF16, for a four-bit matmul that diffloom does not use and for which it has a
    fallback of its own.
    """
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _LoaderWithoutHubKernels(SourceFileLoader):
    """Runs a module as if the `kernels` package, which downloads from the Hub, were not installed."""

    def exec_module(self, module: ModuleType) -> None:
        logging.getLogger(self.name).setLevel(logging.ERROR)  # It would advise installing that package.
        kernels = sys.modules.get("kernels")
        sys.modules["kernels"] = None  # type: ignore[assignment]
        try:
            super().exec_module(module)
        finally:
            del sys.modules["kernels"]
            if kernels is not None:
                sys.modules["kernels"] = kernels


class _CpuBackendFinder:
    """Gives that loader to the one module of bitsandbytes that asks."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "bitsandbytes.backends.cpu.ops":
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _LoaderWithoutHubKernels(name, spec.origin)
        return spec


_FINDER = _CpuBackendFinder()


def is_own_process() -> bool:
    return _process_is_ours


def import_name(name: str) -> Any:
    """Return the object that `module:name` names. The garbage collector would take a fifth of the import's time."""
    if not _process_is_ours:
        return pkgutil.resolve_name(name)
    gc.disable()
    try:
        return pkgutil.resolve_name(name)
    finally:
        gc.freeze()
        gc.enable()
