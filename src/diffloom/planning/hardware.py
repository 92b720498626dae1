"""The devices that a plan is made for, which need not be in this machine."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any

import torch

from diffloom.device.capabilities import (
    ACCELERATOR_KINDS,
    AMPERE,
    TORCH_DTYPES,
    Figures,
    choose_device,
    choose_dtype,
    dtype_name,
    has_compiler,
    has_fast_matmul,
    nominal_figures,
    nvidia_matmuls,
    quantized_matmuls,
)
from diffloom.device.memory import CUDA_MARGIN, free_memory, has_own_memory
from diffloom.device.streams import has_graphs
from diffloom.errors import InputError, field_named
from diffloom.io.logs import log
from diffloom.kernels.choices import PIN, TORCH, faster_formats
from diffloom.planning.gpus import gpus_named, weakest
from diffloom.planning.measuring import measure
from diffloom.split.world import World

_COPY_EFFICIENCY = 0.8
"""The fraction of a data sheet's bandwidth that a large copy reaches."""
_MATMUL_EFFICIENCY = 0.95
"""The fraction of one large matmul's rate that a step's matmuls reach."""
_CUDA_CONTEXT = 512 << 20


@dataclass(frozen=True)
class Hardware:
    """The memory and speeds of each device of a job, in bytes and seconds. `plan --json` prints these fields."""

    kind: str
    dtype: str
    devices: int
    memory: int
    speed: float
    """Floating-point operations per second."""
    link: float
    """Bytes per second between two devices."""
    latency: float
    """The seconds that a message between two devices takes at least."""
    idle_bytes: int
    """The memory that a process needs before it loads a model."""
    offload_rate: float
    """Bytes per second at which offloaded weights reach the device."""
    products: tuple[str, ...]
    """The quantization formats in which the device can multiply. Of int8 and fp8, the later one is preferred."""
    compiles: bool
    """Whether `torch.compile` works for the device."""
    is_emulated: bool
    """Whether the device converts `dtype` to fp32 to multiply it."""
    has_graphs: bool
    bandwidth: float
    """Bytes per second to and from the device's own memory."""
    basis: str
    """Where the speeds come from: `measured`, `data sheet`, `typical` or `given`."""
    slower_products: tuple[str, ...] = ()
    """The formats that the device has matmuls for, but that `products` leaves out because they measured no faster."""

    @property
    def has_own_memory(self) -> bool:
        return has_own_memory(self.kind)

    @property
    def fuses(self) -> bool:
        """Whether diffloom's Triton kernels can run."""
        return self.kind == "cuda" and self.compiles and os.environ.get(PIN) != TORCH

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
        cards: str | None = None,
    ) -> "Hardware":
        """Describe the named GPUs, or else this machine's device, or else a typical device of that kind.

        Args:
            memory: The user's budget for each device. By default it is all that is free.
            speed: The user's figure for the operations per second.
            link: The user's figure for the bytes per second between devices.
            sharing: How many ranks share one CPU. By default all do.
            cards: The names of GPUs, separated by commas.
        """
        for name, value in (("tflops", speed), ("link", link)):
            if value is not None and not 0 < value < math.inf:
                raise InputError.about("{field} must be a finite number above 0", field=field_named(name))
        if cards:
            found = _from_data_sheet(cards, device, dtype, devices, memory)
        else:
            found = _from_machine(device, dtype, devices, memory, sharing or devices)
        return replace(
            found, speed=speed or found.speed, link=link or found.link, basis="given" if speed else found.basis
        )

    @classmethod
    def of_ranks(cls, world: World, dtype: str, memory: int | None) -> "Hardware":
        """Describe the devices of a running job by the lowest of each figure, since the ranks wait for each other."""
        own = cls.describe(str(world.device), dtype, world.ranks.size, memory, sharing=world.local_ranks)
        if own.kind == "cuda":  # A budget cannot give a job the GPU's safety margin.
            own = replace(own, memory=min(own.memory, whole_mib(free_memory(world.device))))
        ranks = world.ranks.all_gather_object(own)
        names = "memory", "speed", "link", "offload_rate", "bandwidth", "products", "compiles"
        return replace(ranks[0], **{name: min(getattr(rank, name) for rank in ranks) for name in names})


def common_dtype(world: World, dtype: str) -> str:
    """Return the name of one dtype for all ranks. If only some GPUs have bf16, `auto` means fp16."""
    chosen = set(world.ranks.all_gather_object(dtype_name(choose_dtype(dtype, world.device))))
    if len(chosen) == 1:
        return chosen.pop()
    return "fp32" if "fp32" in chosen else "fp16"


def whole_mib(amount: float) -> int:
    """Round a budget of a GiB or more down to whole MiB, so that it is short to write."""
    return int(amount) >> 20 << 20 if amount >= 1 << 30 else int(amount)


def _with_figures(figures: Figures, dtype: torch.dtype, **fields: Any) -> Hardware:
    """Build a `Hardware` from a device's typical or measured speeds. Keywords set or override its other fields."""
    names = "speed", "link", "latency", "idle_bytes", "offload_rate", "bandwidth"
    return Hardware(dtype=dtype_name(dtype), **{name: getattr(figures, name) for name in names} | fields)


def _from_data_sheet(names: str, device: str, dtype: str, devices: int, memory: int | None) -> Hardware:
    """Look up the memory, matmul rate and link speed of named NVIDIA GPUs. In a mix, the weakest counts."""
    gpus = gpus_named(names)
    if device.partition(":")[0] not in ("auto", "cuda"):
        raise InputError.about("$card names NVIDIA GPUs, which are not {kind} devices; leave out $device", kind=device)
    if len(gpus) not in (1, devices):
        raise InputError.about(
            "$card names {count} GPUs for {devices} device(s); give one name, or one for each",
            count=len(gpus),
            devices=devices,
        )
    gpu = weakest(gpus)
    has_bf16 = gpu.capability >= AMPERE
    chosen = TORCH_DTYPES.get(dtype, torch.bfloat16 if has_bf16 else torch.float16)
    uses_tensor_cores = chosen == torch.float16 or (chosen == torch.bfloat16 and has_bf16)
    per_gb = 1e9 * _COPY_EFFICIENCY
    return _with_figures(
        nominal_figures("cuda", chosen),
        chosen,
        kind="cuda",
        devices=devices,
        memory=memory or whole_mib((1 - CUDA_MARGIN) * gpu.gib * 2**30 - _CUDA_CONTEXT),
        speed=(gpu.half_tflops if uses_tensor_cores else gpu.fp32_tflops) * 1e12 * gpu.sustained * _MATMUL_EFFICIENCY,
        # A split's messages are too short to fill NVLink, and without NVLink they pass through CPU memory.
        link=per_gb * (gpu.nvlink_gbs or gpu.pcie_gbs) / 2,
        offload_rate=per_gb * gpu.pcie_gbs,
        bandwidth=per_gb * gpu.memory_gbs,
        products=nvidia_matmuls(gpu.capability),
        compiles=has_bf16,
        is_emulated=False,
        has_graphs=True,
        basis="data sheet",
    )


def _from_machine(name: str, dtype: str, devices: int, memory: int | None, sharing: int) -> Hardware:
    """Describe a device of this machine, or a typical accelerator if the machine has none of that kind."""
    try:
        device = choose_device(name)
    except InputError as error:
        if name not in ACCELERATOR_KINDS:
            raise
        if memory is None:
            raise InputError.about(
                "{error}; to plan for another machine, give its $card or $max_memory", error=error
            ) from None
        return _typical_accelerator(name, TORCH_DTYPES.get(dtype, torch.bfloat16), devices, memory)
    chosen = choose_dtype(dtype, device)
    figures, basis = _measured_figures(device, chosen)
    products = faster_formats(quantized_matmuls(device), device, chosen)
    return _with_figures(
        figures,
        chosen,
        kind=device.type,
        devices=devices,
        memory=memory or whole_mib(free_memory(device, sharing)),
        speed=figures.speed / sharing if device.type == "cpu" else figures.speed,
        products=products,
        slower_products=tuple(kind for kind in quantized_matmuls(device) if kind not in products),
        compiles=has_compiler(device),
        is_emulated=device.type == "cpu" and not has_fast_matmul(chosen, device),
        has_graphs=has_graphs(device),
        basis=basis,
    )


def _typical_accelerator(kind: str, dtype: torch.dtype, devices: int, memory: int) -> Hardware:
    products, compiles = ACCELERATOR_KINDS[kind]
    return _with_figures(
        nominal_figures(kind, dtype),
        dtype,
        kind=kind,
        devices=devices,
        memory=memory,
        products=products,
        compiles=compiles,
        is_emulated=False,
        has_graphs=kind == "cuda",
        basis="typical",
    )


def _measured_figures(device: torch.device, dtype: torch.dtype) -> tuple[Figures, str]:
    """Return a device's speeds and where they come from. Only a CUDA GPU is timed."""
    typical = nominal_figures(device.type, dtype)
    if device.type != "cuda":
        return typical, "typical"
    rates = measure(device, dtype)
    if rates is None:
        log.info("the GPU could not be timed, so the planner assumes a typical one")
        return typical, "typical"
    speed = rates.matmul * _MATMUL_EFFICIENCY
    return replace(
        typical, speed=speed, link=rates.upload / 2, offload_rate=rates.upload, bandwidth=rates.memory
    ), "measured"
