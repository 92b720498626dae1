"""Importing torch and the model libraries quickly, and without any network request."""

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
    """Declare that diffloom's command owns this process, and so may tune its garbage collector and allocator.

    A user's program that imports diffloom keeps its own settings.
    """
    global _process_is_ours
    _process_is_ours = True
    # torch then asks Linux for huge pages, whose first touch costs several times less.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # diffusers and peft would import bitsandbytes at every start, which takes half a second.
    sys.modules.setdefault("bitsandbytes", None)  # type: ignore[arg-type]


def allow_bitsandbytes() -> None:
    """Undo the block that `claim_process` puts on bitsandbytes. Call this before importing bitsandbytes."""
    if sys.modules.get("bitsandbytes", True) is None:
        del sys.modules["bitsandbytes"]
    keep_bitsandbytes_offline()


def keep_bitsandbytes_offline() -> None:
    """Stop bitsandbytes from downloading a kernel from the Hub when diffusers or peft import it.

    It does that on a CPU with AVX-512 BF16, for a 4-bit matmul that diffloom does not use and for which bitsandbytes
    has a fallback.
    """
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _LoaderWithoutHubKernels(SourceFileLoader):
    """A loader that runs a module as if the `kernels` package, which downloads from the Hub, were not installed."""

    def exec_module(self, module: ModuleType) -> None:
        logging.getLogger(self.name).setLevel(logging.ERROR)  # The module would advise installing that package.
        kernels = sys.modules.get("kernels")
        sys.modules["kernels"] = None  # type: ignore[assignment]
        try:
            super().exec_module(module)
        finally:
            del sys.modules["kernels"]
            if kernels is not None:
                sys.modules["kernels"] = kernels


class _CpuBackendFinder:
    """An import hook that loads the CPU backend of bitsandbytes with `_LoaderWithoutHubKernels`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "bitsandbytes.backends.cpu.ops":
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _LoaderWithoutHubKernels(name, spec.origin)
        return spec


_FINDER = _CpuBackendFinder()


def is_own_process() -> bool:
    """Return whether this process belongs to diffloom's command, and not to a user's program."""
    return _process_is_ours


def import_name(name: str) -> Any:
    """Import and return the object that `module:name` names.

    In diffloom's own processes the garbage collector pauses meanwhile, since it would take a fifth of the time.
    """
    if not _process_is_ours:
        return pkgutil.resolve_name(name)
    gc.disable()
    try:
        return pkgutil.resolve_name(name)
    finally:
        gc.freeze()
        gc.enable()
