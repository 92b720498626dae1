"""What the hardware offers, and which device a rank takes."""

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
"""The compute capability from which NVIDIA's cards have bf16, and Triton supports them."""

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
        elif not accelerator and (reason := unusable_accelerator()):
            hint = f" ({reason})"
        raise InputError(f"the device {name!r} is not available{hint}; this machine has {', '.join(present)}")
    if kind == "cpu":
        if name == "auto":
            warn_of_unusable_accelerator()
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
    if has_fast_matmul(torch.bfloat16, device):
        return torch.bfloat16
    return torch.float32 if device.type == "cpu" else torch.float16


@cache
def has_fast_matmul(dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether matrix products in `dtype` run in hardware rather than by emulation."""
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
    return bool(getattr(torch.get_device_module(device), "is_bf16_supported", bool)())


def prefers_channels_last(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda", "xpu")


@cache
def prefers_onednn() -> bool:
    """Return whether oneDNN multiplies fp32 faster than torch's MKL, which is tuned for Intel only."""
    return torch.backends.mkldnn.is_available() and "AMD" in device_name(torch.device("cpu"))


def instruction_sets() -> list[str]:
    """Return the instruction sets of diffloom's C++ kernels that this machine can run."""
    has = torch.cpu.get_capabilities().get
    needs = {"avx2": ["avx2", "fma3", "f16c"], "avx512": ["avx512_f", "avx512_bw", "avx512_dq", "avx512_vl"]}
    needs["avx512_bf16"] = [*needs["avx512"], "avx512_bf16", "avx512_vnni"]
    return [name for name, flags in needs.items() if sys.platform == "linux" and all(map(has, flags))]


def prefers_torchs_kernels() -> bool:
    """Return whether torch's kernels are faster than ours, as they are with AMX."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def quantized_matmuls(device: torch.device) -> tuple[str, ...]:
    """Return the formats of 8 bits or fewer that torch multiplies in the device's hardware."""
    if device.type == "cpu":
        return ("int8",) * (torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx2")))
    if device.type == "xpu":
        return ("int8",)
    if device.type != "cuda":  # torch_npu would quietly hand `_int_mm` to the CPU.
        return ()
    if torch.version.hip:  # MI300 has another kind of fp8.
        chip = torch.cuda.get_device_properties(device).gcnArchName
        return ("int8",) + ("fp8",) * chip.startswith(("gfx950", "gfx120"))
    return nvidia_products(torch.cuda.get_device_capability(device))


def nvidia_products(capability: tuple[int, int]) -> tuple[str, ...]:
    since = {"int8": AMPERE, "fp8": (8, 9), "mxfp8": (10, 0), "nvfp4": (10, 0)}
    return tuple(name for name, first in since.items() if capability >= first)


def has_compiler(device: torch.device) -> bool:
    """Return whether `torch.compile` makes fast code for an accelerator. It needs Triton, but no toolkit."""
    if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < AMPERE:
        return False
    return device.type in ("cuda", "xpu") and find_spec("triton") is not None


def best_attention_backend(device: torch.device) -> str | None:
    """Name diffusers' lossless back end that beats torch's own choice. A GPU's is found by measuring."""
    return "_native_npu" if device.type == "npu" and find_spec("torch_npu") else None


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Use kernels that add in a fixed order. cuBLAS reads its variable when it is first used."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("HCCL_DETERMINISTIC", "true")
    was_on, cudnn = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn
    only_warned, was_timing = torch.is_deterministic_algorithms_warn_only_enabled(), cudnn.benchmark
    torch.use_deterministic_algorithms(True)
    cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        cudnn.benchmark = was_timing


def int8_weight_limit(device: torch.device) -> int:
    """Without VNNI, a CPU adds pairs of products in 16 bits, which 8-bit weights would overflow."""
    has_vnni = any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni")))
    # These variables can keep oneDNN from a CPU's VNNI.
    highest = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    is_hidden = highest.upper() in ("SSE41", "AVX", "AVX2", "AVX512_CORE")
    return 63 if device.type == "cpu" and (is_hidden or not has_vnni) else 127


@dataclass(frozen=True)
class Figures:
    """What a kind of device typically sustains, in bytes, seconds and floating-point operations."""

    speed: float
    link: float
    latency: float
    idle_bytes: int
    """What a process takes before it loads a model."""
    offload_rate: float
    """From the disk to a CPU, or from the host's memory to an accelerator."""
    bandwidth: float = 800e9
    """Of an accelerator's own memory."""


ACCELERATOR_KINDS = {"cuda": (("int8", "fp8"), True), "xpu": (("int8",), True), "npu": ((), False), "mps": ((), False)}
"""For a recent device of each kind: its 8-bit products, and whether torch compiles for it."""


def nominal_figures(kind: str, dtype: torch.dtype) -> Figures:
    """Return typical figures: a CPU has all of this machine's cores, and an accelerator eight lanes of PCIe 4."""
    if kind == "cpu":
        is_wide, is_half = torch.cpu.get_capabilities().get("avx512_f"), dtype != torch.float32
        core = 300e9 if is_half and has_fast_matmul(dtype, torch.device("cpu")) else 80e9 if is_wide else 60e9
        return Figures(core * (psutil.cpu_count(logical=False) or 1), 1e9, 3e-4, 530 << 20, 1.5e9)
    half, offload_rate = (10e12, 3e9) if kind == "mps" else (120e12, 10e9)
    idle_bytes = 64 << 20 if kind == "cuda" else 1 << 30  # CUDA's context is not among the free memory to begin with.
    return Figures(half if dtype != torch.float32 else max(10e12, half / 4), 20e9, 3e-5, idle_bytes, offload_rate)


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return str(torch.cpu.get_capabilities().get("cpu_name") or "cpu")
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return name_of(device) if name_of else device.type


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def _own_backend(device: torch.device) -> str | None:
    return None if device.type == "mps" else dist.Backend.default_device_backend_map.get(device.type)


def has_complex_numbers(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda", "xpu", "mps", "meta")


def collective_backend(device: torch.device) -> str:
    """The device's own backend for its tensors, and gloo for control messages."""
    if (backend := _own_backend(device)) is None:
        raise InputError(f"{device.type} devices cannot work together; use one device, or --device cpu")
    return "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{backend}"


def loopback_environment() -> dict[str, str]:
    """Settings that keep the sockets of a single-machine job off the network."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    names = () if os.name == "nt" else ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME")
    return dict.fromkeys(names, interface)


def describe_devices() -> list[dict[str, Any]]:
    """Describe the CPU, then each accelerator, with what it offers."""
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
            "backend": _own_backend(device),
        }
        for device in devices
    ]
