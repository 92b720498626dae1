"""The record of which GPU kernel has been chosen for each operation. `measuring.py` makes the choices."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from diffloom.kernels.cpu import library

TORCH = "torch"
"""The name of each operation's plain torch kernel, which runs unless another has proved correct and faster."""
NATIVE = "native"
"""The name of the kernel that runs a layer's matmul in a quantization format, instead of dequantizing the weight."""
PIN = "DIFFLOOM_KERNELS"
"""The environment variable with which a user selects GPU kernels by name, so that they are not measured."""

_chosen: dict[tuple[torch.device, torch.dtype], dict[str, str]] = {}


@torch.compiler.assume_constant_result
def winner(operation: str, device: torch.device, dtype: torch.dtype) -> str:
    """Return the name of the kernel that has been chosen for an operation on this device and dtype."""
    return of(device, dtype).get(operation, TORCH)


def of(device: torch.device, dtype: torch.dtype) -> Mapping[str, str]:
    """Return the name of the chosen kernel for each operation that has been decided on this device and dtype."""
    return _chosen.get((device, dtype), {})


def adopt(device: torch.device, dtype: torch.dtype, choices: Mapping[str, str]) -> None:
    """Record which kernel to use for each operation on this device and dtype. `choices` maps operations to kernels."""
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
    """Return whether a fused kernel has been chosen for an operation, and may run on this input.

    Fused kernels have no backward pass, and are not needed under `torch.compile`, which fuses by itself.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return winner(operation, states.device, states.dtype) != TORCH


def faster_formats(formats: Iterable[str], device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """Filter out the quantization formats whose matmuls were measured to be wrong, or slower than in `dtype`.

    If int8 and fp8 have been timed against each other, the faster one comes last.
    """
    chosen = of(device, dtype)
    faster = [name for name in formats if TORCH not in (chosen.get(name), chosen.get(f"{name}_backward"))]
    return tuple(sorted(faster, key=lambda name: name == chosen.get("8_bits")))


def in_use(dtype: torch.dtype, device: torch.device) -> str:
    """Describe the kernels in use for a result's metadata: a CPU's instruction set, or `operation=kernel` pairs."""
    choices = sorted(of(device, dtype).items())
    return ",".join(f"{operation}={name}" for operation, name in choices) or library.in_use(dtype, device)


def parse(text: str) -> dict[str, str]:
    """Parse comma-separated `operation=kernel` pairs, as `in_use` writes them. Other entries are ignored."""
    pairs = (entry.partition("=") for entry in text.split(",") if "=" in entry)
    return {operation.strip(): name.strip() for operation, _, name in pairs}
