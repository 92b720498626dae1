"""Which GPU kernel has been chosen for each operation. `measuring.py` makes the choices."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from diffloom.kernels.cpu import library

TORCH = "torch"
"""The name of each operation's reference, which runs unless a candidate has proved right and faster."""
NATIVE = "native"
"""The candidate that multiplies in a narrow format. Its reference unpacks the weights."""
PIN = "DIFFLOOM_KERNELS"
"""The environment variable that names kernels in place of measuring them."""

_chosen: dict[tuple[torch.device, torch.dtype], dict[str, str]] = {}


@torch.compiler.assume_constant_result
def winner(operation: str, device: torch.device, dtype: torch.dtype) -> str:
    """Return the name of the kernel that computes an operation."""
    return of(device, dtype).get(operation, TORCH)


def of(device: torch.device, dtype: torch.dtype) -> Mapping[str, str]:
    """Return the choices that have been made so far, by operation."""
    return _chosen.get((device, dtype), {})


def adopt(device: torch.device, dtype: torch.dtype, choices: Mapping[str, str]) -> None:
    """Use these kernels from now on."""
    _chosen.setdefault((device, dtype), {}).update(choices)


@contextmanager
def apart() -> Iterator[None]:
    """Forget the chosen GPU kernels within this block, and restore them afterwards."""
    earlier = dict(_chosen)
    _chosen.clear()
    try:
        yield
    finally:
        _chosen.clear()
        _chosen.update(earlier)


def fuses(operation: str, states: Tensor) -> bool:
    """Return whether a fused kernel has been chosen and may run. It has no gradient, and a compiler fuses by itself."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return winner(operation, states.device, states.dtype) != TORCH


def faster_formats(formats: Iterable[str], device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """Return the narrow formats whose matmuls have not proved wrong or slower than those in `dtype`.

    If the 8-bit formats have been timed against each other, the faster one comes last.
    """
    chosen = of(device, dtype)
    faster = [name for name in formats if TORCH not in (chosen.get(name), chosen.get(f"{name}_backward"))]
    return tuple(sorted(faster, key=lambda name: name == chosen.get("8_bits")))


def in_use(dtype: torch.dtype, device: torch.device) -> str:
    """Name the kernels that run, as results record them: a CPU's instruction set, or a GPU's choices."""
    choices = sorted(of(device, dtype).items())
    return ",".join(f"{operation}={name}" for operation, name in choices) or library.in_use(dtype, device)


def parse(text: str) -> dict[str, str]:
    """Return the choices in a text that `in_use` has written."""
    pairs = (entry.partition("=") for entry in text.split(",") if "=" in entry)
    return {operation.strip(): name.strip() for operation, _, name in pairs}
