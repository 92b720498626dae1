"""The devices that a plan is for, which need not be in this machine."""

import math
from dataclasses import dataclass

import torch

from diffloom.core.device import (
    ACCELERATOR_KINDS,
    TORCH_DTYPES,
    choose_device,
    choose_dtype,
    dtype_name,
    nominal_figures,
    total_memory,
)
from diffloom.core.errors import InputError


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

    @property
    def copies_in_passing(self) -> int:
        """A CPU holds a weight's mapped file beside the copy that it makes."""
        return 2 if self.kind == "cpu" else 1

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
        else:
            kind, chosen = present.type, choose_dtype(dtype, present)
            memory = memory or total_memory(present) // ((sharing or devices) if kind == "cpu" else 1)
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
        )
