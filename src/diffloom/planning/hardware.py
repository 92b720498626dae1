"""The devices that a plan is for, which need not be in this machine."""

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
    nvidia_products,
    quantized_matmuls,
)
from diffloom.device.memory import CUDA_MARGIN, free_memory, has_own_memory
from diffloom.device.streams import has_graphs
from diffloom.errors import InputError
from diffloom.io.logs import log
from diffloom.kernels.choices import PIN, TORCH, faster_formats
from diffloom.planning.gpus import GpuSpec, gpus_named, weakest
from diffloom.planning.measuring import measure
from diffloom.split.world import World

# What a large copy reaches of a data sheet's figure, and what a step's matmuls reach of one large matmul's rate.
_OF_DATA_SHEET, _OF_PRODUCT = 0.8, 0.95
_CUDA_CONTEXT = 512 << 20


@dataclass(frozen=True)
class Hardware:
    """The memory and speeds of each rank, in bytes and seconds."""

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
    """The formats of 8 bits or fewer that it multiplies. Of int8 and fp8, the later one is preferred."""
    compiles: bool
    is_emulated: bool
    """Whether it widens `dtype` to multiply it."""
    has_graphs: bool
    bandwidth: float
    basis: str
    """Where the speeds come from: `measured`, `data sheet`, `typical` or `given`."""
    slower_products: tuple[str, ...] = ()
    """The formats that it has matmuls for, but that `products` leaves out because measuring showed no gain."""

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
        """`sharing` ranks divide one CPU; all of them by default. `cards` stand in for the present devices."""
        for name, value in (("--tflops", speed), ("--link", link)):
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be a finite number above 0")
        abilities: Any
        slower: tuple[str, ...] = ()
        if cards:
            kind, card = "cuda", _card_for(cards, device, devices)
            is_recent = card.capability >= AMPERE
            chosen = TORCH_DTYPES.get(dtype, torch.bfloat16 if is_recent else torch.float16)
            memory = memory or whole_mib((1 - CUDA_MARGIN) * card.gib * 2**30 - _CUDA_CONTEXT)
            abilities = nvidia_products(card.capability), is_recent, False, True
            figures, basis = _data_sheet_figures(card, chosen), "data sheet"
        elif present := _present_device(device, memory):
            kind, chosen = present.type, choose_dtype(dtype, present)
            figures, basis = _figures_of(present, chosen)
            memory = memory or whole_mib(free_memory(present, sharing or devices))
            is_emulated = kind == "cpu" and not has_fast_matmul(chosen, present)
            products = faster_formats(quantized_matmuls(present), present, chosen)
            slower = tuple(name for name in quantized_matmuls(present) if name not in products)
            abilities = products, has_compiler(present), is_emulated, has_graphs(present)
        else:
            kind, chosen = device, TORCH_DTYPES.get(dtype, torch.bfloat16)
            abilities = *ACCELERATOR_KINDS[kind], False, kind == "cuda"
            figures, basis = nominal_figures(kind, chosen), "typical"
        assert memory
        basis = "given" if speed else basis
        speed = speed or figures.speed / ((sharing or devices) if kind == "cpu" else 1)
        rates = speed, link or figures.link, figures.latency, figures.idle_bytes, figures.offload_rate
        return cls(kind, dtype_name(chosen), devices, memory, *rates, *abilities, figures.bandwidth, basis, slower)  # type: ignore[call-arg]

    @classmethod
    def of_ranks(cls, world: World, dtype: str, memory: int | None) -> "Hardware":
        """The ranks hold equal shares and wait for each other, so the least of each figure counts."""
        own = cls.describe(str(world.device), dtype, world.ranks.size, memory, sharing=world.local_ranks)
        if own.kind == "cuda":  # A budget cannot give a job the card's margin.
            own = replace(own, memory=min(own.memory, whole_mib(free_memory(world.device))))
        every = world.ranks.all_gather_object(own)
        names = "memory", "speed", "link", "offload_rate", "bandwidth", "products", "compiles"
        return replace(every[0], **{name: min(getattr(each, name) for each in every) for name in names})


def common_dtype(world: World, dtype: str) -> str:
    """Return the dtype for all ranks. Where only some cards have bf16, `auto` is fp16."""
    chosen = set(world.ranks.all_gather_object(dtype_name(choose_dtype(dtype, world.device))))
    return chosen.pop() if len(chosen) == 1 else "fp32" if "fp32" in chosen else "fp16"


def whole_mib(amount: float) -> int:
    """Round a large budget down, so that it is short to write."""
    return int(amount) >> 20 << 20 if amount >= 1 << 30 else int(amount)


def _present_device(device: str, memory: int | None) -> torch.device | None:
    try:
        return choose_device(device)
    except InputError as error:
        if device not in ACCELERATOR_KINDS:
            raise
        if memory is None:
            raise InputError(f"{error}; to plan for another machine, give its --card or --max-memory") from None
        return None


def _card_for(names: str, device: str, devices: int) -> GpuSpec:
    cards = gpus_named(names)
    if device.partition(":")[0] not in ("auto", "cuda"):
        raise InputError(f"--card names NVIDIA's cards, which are not {device} devices; leave out --device")
    if len(cards) not in (1, devices):
        raise InputError(f"--card names {len(cards)} cards for {devices} device(s); give one name, or one for each")
    return weakest(cards)


def _data_sheet_figures(card: GpuSpec, dtype: torch.dtype) -> Figures:
    has_units = dtype == torch.float16 or (dtype == torch.bfloat16 and card.capability >= AMPERE)
    share = 1e9 * _OF_DATA_SHEET
    return replace(
        nominal_figures("cuda", dtype),
        speed=(card.half_tflops if has_units else card.fp32_tflops) * 1e12 * card.sustained * _OF_PRODUCT,
        # A split's messages are too short to fill NVLink, and without that they pass through the host.
        link=share * (card.nvlink_gbs or card.pcie_gbs) / 2,
        offload_rate=share * card.pcie_gbs,
        bandwidth=share * card.memory_gbs,
    )


def _figures_of(device: torch.device, dtype: torch.dtype) -> tuple[Figures, str]:
    typical = nominal_figures(device.type, dtype)
    if device.type != "cuda":
        return typical, "typical"
    if (rates := measure(device, dtype)) is None:
        log.info("the card could not be timed, so the planner assumes a typical one")
        return typical, "typical"
    speed, link = rates.products * _OF_PRODUCT, rates.upload / 2
    return replace(typical, speed=speed, link=link, offload_rate=rates.upload, bandwidth=rates.memory), "measured"
