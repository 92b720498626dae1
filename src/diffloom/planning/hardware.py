"""The devices that a plan is for, which need not be in this machine."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from diffloom.core.device import (
    ACCELERATOR_KINDS,
    TORCH_DTYPES,
    choose_device,
    choose_dtype,
    dtype_name,
    has_compiler,
    has_fast_products,
    nominal_figures,
    quantized_products,
)
from diffloom.core.errors import InputError
from diffloom.core.memory import free_memory, has_own_memory
from diffloom.split.world import World


@dataclass(frozen=True)
class Hardware:
    """For each rank, in bytes and seconds."""

    kind: str
    dtype: str
    devices: int
    memory: int
    speed: float
    """Floating-point operations a second."""
    link: float
    latency: float
    idle_bytes: int
    offload_rate: float
    products: tuple[str, ...]
    """The 8-bit types that it multiplies."""
    compiles: bool
    is_emulated: bool
    """Whether it widens `dtype` to multiply it."""

    @property
    def has_own_memory(self) -> bool:
        return has_own_memory(self.kind)

    @classmethod
    def describe(
        cls,
        device: str,
        dtype: str,
        devices: int,
        memory: int | None,
        *,
        speed: float | None = None,
        link: float | None = None,
        sharing: int | None = None,
    ) -> "Hardware":
        """`sharing` ranks divide one CPU; all of them by default."""
        for name, value in (("--tflops", speed), ("--link", link)):
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be a finite number above 0")
        try:
            present = choose_device(device)
        except InputError as error:
            if device not in ACCELERATOR_KINDS:
                raise
            if memory is None:
                raise InputError(f"{error}; to plan for another machine, give its --max-memory") from None
            kind, chosen = device, TORCH_DTYPES.get(dtype, torch.bfloat16)
            abilities: Any = *ACCELERATOR_KINDS[kind], False
        else:
            kind, chosen = present.type, choose_dtype(dtype, present)
            memory = memory or free_memory(present, sharing or devices)
            is_emulated = kind == "cpu" and not has_fast_products(chosen, present)
            abilities = quantized_products(present), has_compiler(present), is_emulated
        figures = nominal_figures(kind, chosen)
        return cls(
            kind,
            dtype_name(chosen),
            devices,
            memory,
            speed or figures.speed / ((sharing or devices) if kind == "cpu" else 1),
            link or figures.link,
            figures.latency,
            figures.idle_bytes,
            figures.offload_rate,
            *abilities,
        )

    @classmethod
    def of_ranks(cls, world: World, dtype: str, memory: int | None) -> "Hardware":
        """That of the rank which has least memory."""
        own = cls.describe(str(world.device), dtype, world.ranks.size, memory, sharing=world.local_ranks)
        return min(world.ranks.from_all(own), key=lambda each: each.memory)
