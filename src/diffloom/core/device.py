"""What the hardware offers. Only this module and `plugins` name a vendor."""

import ctypes
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from diffloom.core.errors import InputError
from diffloom.core.plugins import ASCEND_REMEDY

TORCH_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP = -1, -3, 32 << 20

_HALF_PRECISION_FLAGS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, known in TORCH_DTYPES.items() if known == dtype)


def choose_device(name: str, local_rank: int = 0, local_ranks: int = 1) -> torch.device:
    """The device of one rank. One that is asked for and missing is an error."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = ["cpu"] + ([accelerator.type] if accelerator else [])
    kind, _, index = (present[-1] if name == "auto" else name).partition(":")
    if kind not in present or (index and not index.isdecimal()):
        hint = ""
        if kind == "npu" and kind not in present:
            hint = f" ({ASCEND_REMEDY})" if find_spec("torch_npu") else " (an Ascend NPU needs torch_npu installed)"
        raise InputError(f"the device {name!r} is not available{hint}; this machine has {', '.join(present)}")
    if kind == "cpu":
        return torch.device("cpu")
    first, count = int(index or 0), torch.accelerator.device_count()
    if first + local_ranks > count:
        raise InputError(
            f"{local_ranks} {kind} device(s) from index {first} were asked for, but this machine has {count}; "
            "use fewer, or --device cpu"
        )
    if count > 1:
        torch.accelerator.set_device_index(first + local_rank)
    return torch.device(kind, first + local_rank)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return TORCH_DTYPES[name]
    if has_fast_products(torch.bfloat16, device):
        return torch.bfloat16
    return torch.float32 if device.type == "cpu" else torch.float16


@cache
def has_fast_products(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether matrix products in `dtype` run in hardware rather than by emulation."""
    if dtype == torch.float32:
        return True
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return torch.backends.mkldnn.is_available() and any(map(capabilities.get, _HALF_PRECISION_FLAGS[dtype]))
    if dtype == torch.float16:
        return True
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(getattr(torch.get_device_module(device), "is_bf16_supported", bool)())


def prefers_channels_last(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda", "xpu")


@cache
def prefers_onednn() -> bool:
    """Whether oneDNN multiplies fp32 faster than MKL, which torch would use and which is tuned for Intel only."""
    return torch.backends.mkldnn.is_available() and "AMD" in device_name(torch.device("cpu"))


def suits_cpp_kernels() -> bool:
    """With AMX, torch's own kernels have faster units than ours use."""
    capabilities = torch.cpu.get_capabilities()
    has_instructions = capabilities.get("avx512_bf16") and capabilities.get("avx512_vnni")
    return sys.platform == "linux" and bool(has_instructions) and not capabilities.get("amx_bf16")


def has_int8_products(device: torch.device) -> bool:
    if device.type == "cpu":
        return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx2"))
    return device.type != "mps"


def quantizing_is_faster(device: torch.device) -> bool:
    """Unfused, scaling the inputs costs an accelerator about what its integer products save."""
    return device.type == "cpu" and has_int8_products(device)


def int8_weight_limit(device: torch.device) -> int:
    """Without VNNI, a CPU adds pairs of products in 16 bits, which 8-bit weights would overflow."""
    capabilities = torch.cpu.get_capabilities()
    return 63 if device.type == "cpu" and not any(map(capabilities.get, ("avx512_vnni", "avx_vnni"))) else 127


def is_out_of_memory(error: BaseException) -> bool:
    """Only some allocators raise torch's own class."""
    wording = "out of memory|can't allocate memory|cannot allocate memory|not enough memory|bad_alloc"
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError | OSError) and bool(re.search(wording, str(error), re.IGNORECASE))


def hardware_identity(device: torch.device) -> list[Any]:
    """All that compiled code may depend on."""
    capabilities = dict(torch.cpu.get_capabilities())
    return [device.type, device_name(device), capabilities, torch.get_num_threads() if device.type == "cpu" else None]


@dataclass(frozen=True)
class Figures:
    """What a kind of device typically sustains, in bytes, seconds and floating-point operations."""

    speed: float
    link: float
    latency: float
    idle_bytes: int
    """What a process takes before it loads a model."""
    offload_rate: float


ACCELERATOR_KINDS = ("cuda", "xpu", "npu", "mps")


def nominal_figures(kind: str, dtype: torch.dtype) -> Figures:
    """Those of a CPU are this machine's, with all its cores. Those of an accelerator assume PCIe 4."""
    if kind == "cpu":
        is_wide, is_half = torch.cpu.get_capabilities().get("avx512_f"), dtype != torch.float32
        core = 300e9 if is_half and has_fast_products(dtype, torch.device("cpu")) else 80e9 if is_wide else 60e9
        return Figures(core * (psutil.cpu_count(logical=False) or 1), 1e9, 3e-4, 580 << 20, 1.5e9)
    half = 10e12 if kind == "mps" else 120e12
    return Figures(half if dtype != torch.float32 else max(10e12, half / 4), 20e9, 3e-5, 1 << 30, 10e9)


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return str(torch.cpu.get_capabilities().get("cpu_name") or "cpu")
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return name_of(device) if name_of else device.type


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def release_memory(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()  # A plug-in's allocator may be unknown to `torch.accelerator`.
    elif sys.platform == "linux" and (trim := getattr(_c_library(), "malloc_trim", None)):
        trim(0)


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """glibc would give a step's activations back to the system, and the next step would pay to touch them anew."""
    set_option = getattr(_c_library(), "mallopt", None) if device.type == "cpu" and sys.platform == "linux" else None
    if set_option:
        set_option(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)
        set_option(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        if set_option:  # Its own rule ends at these values too.
            set_option(_M_TRIM_THRESHOLD, 2 * _LARGEST_FROM_HEAP)


@cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _own_backend(device: torch.device) -> str | None:
    return None if device.type == "mps" else dist.Backend.default_device_backend_map.get(device.type)


def collective_backend(device: torch.device) -> str:
    """The device's own backend for its tensors, and gloo for control messages."""
    if (backend := _own_backend(device)) is None:
        raise InputError(f"{device.type} devices cannot work together; use one rank, or --device cpu")
    return "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{backend}"


def loopback_environment() -> dict[str, str]:
    """Settings that keep the sockets of a single-machine job off the network."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    names = () if os.name == "nt" else ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME")
    return dict.fromkeys(names, interface)


def describe_devices() -> list[dict[str, Any]]:
    """The CPU, then each accelerator, with what it offers."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = [torch.device("cpu")]
    if accelerator:
        devices += [torch.device(accelerator.type, index) for index in range(torch.accelerator.device_count())]
    return [
        {
            "device": str(device),
            "name": device_name(device),
            "memory_bytes": total_memory(device),
            "native_dtypes": [name for name, dtype in TORCH_DTYPES.items() if has_fast_products(dtype, device)],
            "backend": _own_backend(device),
        }
        for device in devices
    ]


def total_memory(device: torch.device) -> int:
    if device.type == "cpu":
        total = psutil.virtual_memory().total
        with suppress(OSError, ValueError):  # A container's limit, if it has one.
            return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return total
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return torch.get_device_module(device).get_device_properties(device).total_memory
