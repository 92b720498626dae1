"""Detecting what the hardware supports, and choosing each rank's device and dtype."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import psutil
import torch
import torch.distributed as dist

from diffloom.device.memory import total_memory
from diffloom.device.plugins import ASCEND_REMEDY
from diffloom.device.vendors import unusable_accelerator, warn_of_unusable_accelerator
from diffloom.errors import InputError

TORCH_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

AMPERE = 8, 0
"""The lowest compute capability at which NVIDIA GPUs have bf16 and are supported by Triton."""

_HALF_PRECISION_FLAGS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
_AVX512_FLAGS = "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl"
_INSTRUCTION_SET_FLAGS = {
    "avx2": ("avx2", "fma3", "f16c"),
    "avx512": _AVX512_FLAGS,
    "avx512_bf16": (*_AVX512_FLAGS, "avx512_bf16", "avx512_vnni"),
}


def dtype_name(dtype: torch.dtype) -> str:
    """Return the name that users write for a torch dtype, such as "bf16"."""
    return next(name for name, known in TORCH_DTYPES.items() if known == dtype)


def choose_device(name: str, local_rank: int = 0, local_ranks: int = 1) -> torch.device:
    """Return one rank's device, given a name such as "auto" or "cuda:1". A device that is missing raises an error."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = ["cpu", accelerator.type] if accelerator else ["cpu"]
    kind, _, index = (present[-1] if name == "auto" else name).partition(":")
    if kind not in present or (index and not index.isdecimal()):
        hint = ""
        if kind == "npu" and kind not in present:
            hint = f" ({ASCEND_REMEDY})" if find_spec("torch_npu") else " (an Ascend NPU needs torch_npu installed)"
        elif not accelerator and (reason := unusable_accelerator()):
            hint = f" ({reason})"
        raise InputError.about(
            "$device {name!r} is not available{hint}; this machine has {present}",
            name=name,
            hint=hint,
            present=", ".join(present),
        )
    if kind == "cpu":
        if name == "auto":
            warn_of_unusable_accelerator()
        return torch.device("cpu")
    first = int(index or 0)
    count = torch.accelerator.device_count()
    if first + local_ranks > count:
        raise InputError.about(
            "{ranks} {kind} device(s) from index {first} were asked for, but this machine has {count}; "
            "use fewer, or set $device to cpu",
            ranks=local_ranks,
            kind=kind,
            first=first,
            count=count,
        )
    if count > 1:
        torch.accelerator.set_device_index(first + local_rank)
    return torch.device(kind, first + local_rank)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Return the named dtype. "auto" is bf16 if the device supports it, else fp32 on a CPU and fp16 elsewhere."""
    if name != "auto":
        return TORCH_DTYPES[name]
    if has_fast_matmul(torch.bfloat16, device):
        return torch.bfloat16
    return torch.float32 if device.type == "cpu" else torch.float16


@cache
def has_fast_matmul(dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether a device runs matmuls in `dtype` in hardware, rather than by emulation."""
    if dtype == torch.float32:
        return True
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return torch.backends.mkldnn.is_available() and any(map(capabilities.get, _HALF_PRECISION_FLAGS[dtype]))
    if dtype == torch.float16:
        return True
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    module = torch.get_device_module(device)
    return hasattr(module, "is_bf16_supported") and bool(module.is_bf16_supported())


def prefers_channels_last(device: torch.device) -> bool:
    """Return whether convolutions on a device are faster in the channels-last memory format."""
    return device.type in ("cpu", "cuda", "xpu")


@cache
def prefers_onednn() -> bool:
    """Return whether this CPU is an AMD one, where oneDNN's fp32 matmuls beat those of torch's Intel-tuned MKL."""
    return torch.backends.mkldnn.is_available() and "AMD" in device_name(torch.device("cpu"))


def instruction_sets() -> list[str]:
    """Return the instruction sets of diffloom's C++ kernels that this machine can run."""
    has = torch.cpu.get_capabilities().get
    return [name for name, flags in _INSTRUCTION_SET_FLAGS.items() if sys.platform == "linux" and all(map(has, flags))]


def prefers_torchs_kernels() -> bool:
    """Return whether torch's CPU kernels are faster than diffloom's C++ ones, as they are on CPUs with AMX."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def quantized_matmuls(device: torch.device) -> tuple[str, ...]:
    """Return the quantization formats, such as "int8", in which torch runs matmuls in a device's hardware."""
    if device.type == "cpu":
        return ("int8",) if torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2") else ()
    if device.type == "xpu":
        return ("int8",)
    if device.type != "cuda":  # torch_npu would silently run `_int_mm` on the CPU.
        return ()
    if torch.version.hip:  # The MI300 is left out, since its fp8 has a different encoding.
        chip = torch.cuda.get_device_properties(device).gcnArchName
        return ("int8", "fp8") if chip.startswith(("gfx950", "gfx120")) else ("int8",)
    return nvidia_matmuls(torch.cuda.get_device_capability(device))


def nvidia_matmuls(capability: tuple[int, int]) -> tuple[str, ...]:
    """Return the quantization formats in which an NVIDIA GPU with this compute capability runs matmuls."""
    since = {"int8": AMPERE, "fp8": (8, 9), "mxfp8": (10, 0), "nvfp4": (10, 0)}
    return tuple(name for name, first in since.items() if capability >= first)


def has_compiler(device: torch.device) -> bool:
    """Return whether `torch.compile` supports an accelerator. That needs Triton, but no CUDA toolkit."""
    if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < AMPERE:
        return False
    return device.type in ("cuda", "xpu") and find_spec("triton") is not None


def best_attention_backend(device: torch.device) -> str | None:
    """Return the diffusers attention backend that beats torch's default on a device, or None.

    Only Ascend NPUs have one here. A GPU's attention kernel is chosen elsewhere, by timing.
    """
    return "_native_npu" if device.type == "npu" and find_spec("torch_npu") else None


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Make torch use deterministic kernels within this block. Enter it before cuBLAS is first used."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("HCCL_DETERMINISTIC", "true")
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    was_benchmarking = torch.backends.cudnn.benchmark
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        torch.backends.cudnn.benchmark = was_benchmarking


def int8_weight_limit(device: torch.device) -> int:
    """Return the largest magnitude that an int8 weight may have on a device: 127, or 63 on a CPU without VNNI.

    Such a CPU adds pairs of products in 16 bits, which the full range would overflow.
    """
    has_vnni = any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni")))
    # These variables can stop oneDNN from using a CPU's VNNI instructions.
    highest = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    is_hidden = highest.upper() in ("SSE41", "AVX", "AVX2", "AVX512_CORE")
    return 63 if device.type == "cpu" and (is_hidden or not has_vnni) else 127


@dataclass(frozen=True)
class Figures:
    """The typical performance of a kind of device, from which the planner estimates time and memory."""

    speed: float
    """The speed of matmuls, in floating-point operations per second."""
    link: float
    """The bandwidth between two devices, in bytes per second."""
    latency: float
    """The delay of one message between two devices, in seconds."""
    idle_bytes: int
    """The memory that a process uses before it loads a model."""
    offload_rate: float
    """The bytes per second at which offloaded weights arrive: from disk on a CPU, and from CPU memory otherwise."""
    bandwidth: float = 800e9
    """The bandwidth of an accelerator's own memory, in bytes per second."""


ACCELERATOR_KINDS = {"cuda": (("int8", "fp8"), True), "xpu": (("int8",), True), "npu": ((), False), "mps": ((), False)}
"""For a recent accelerator of each kind: its 8-bit matmul formats, and whether `torch.compile` supports it."""


def nominal_figures(kind: str, dtype: torch.dtype) -> Figures:
    """Return a device kind's typical performance, assuming all of this CPU's cores, or eight lanes of PCIe 4."""
    if kind == "cpu":
        core_speed = 80e9 if torch.cpu.get_capabilities().get("avx512_f") else 60e9
        if dtype != torch.float32 and has_fast_matmul(dtype, torch.device("cpu")):
            core_speed = 300e9
        cores = psutil.cpu_count(logical=False) or 1
        return Figures(speed=core_speed * cores, link=1e9, latency=3e-4, idle_bytes=530 << 20, offload_rate=1.5e9)
    if kind == "mps":
        return Figures(speed=10e12, link=20e9, latency=3e-5, idle_bytes=1 << 30, offload_rate=3e9)
    return Figures(
        speed=30e12 if dtype == torch.float32 else 120e12,
        link=20e9,
        latency=3e-5,
        idle_bytes=64 << 20 if kind == "cuda" else 1 << 30,  # CUDA's free memory already excludes its context.
        offload_rate=10e9,
    )


def device_name(device: torch.device) -> str:
    """Return the model name of a CPU or accelerator."""
    if device.type == "cpu":
        return str(torch.cpu.get_capabilities().get("cpu_name") or "cpu")
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return name_of(device) if name_of else device.type


def synchronize(device: torch.device) -> None:
    """Wait until an accelerator has finished all its queued work."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def _distributed_backend(device: torch.device) -> str | None:
    return None if device.type == "mps" else dist.Backend.default_device_backend_map.get(device.type)


def has_complex_numbers(device: torch.device) -> bool:
    """Return whether torch can compute with complex tensors on a device."""
    return device.type in ("cpu", "cuda", "xpu", "mps", "meta")


def collective_backend(device: torch.device) -> str:
    """Return the `torch.distributed` backend string: the device's own backend for tensors, and gloo for the CPU."""
    if (backend := _distributed_backend(device)) is None:
        raise InputError.about(
            "a job cannot be split across {kind} devices; use one device, or set $device to cpu", kind=device.type
        )
    return "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{backend}"


def loopback_environment() -> dict[str, str]:
    """Return the environment variables that keep a single-machine job's sockets on the loopback interface."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    names = () if os.name == "nt" else ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME")
    return dict.fromkeys(names, interface)


def describe_devices() -> list[dict[str, Any]]:
    """Describe the CPU and then each accelerator: its name, memory, fast dtypes and distributed backend."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = [torch.device("cpu")]
    if accelerator:
        devices += [torch.device(accelerator.type, index) for index in range(torch.accelerator.device_count())]
    return [
        {
            "device": str(device),
            "name": device_name(device),
            "memory_bytes": total_memory(device),
            "native_dtypes": [name for name, dtype in TORCH_DTYPES.items() if has_fast_matmul(dtype, device)],
            "backend": _distributed_backend(device),
        }
        for device in devices
    ]
