"""The C++ kernels beside this file, compiled at first use for the CPU's instruction set if there is a compiler.

They need no header of torch, and so compile in seconds. Each has a counterpart in torch, which runs otherwise.
"""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffloom.device.capabilities import instruction_sets, prefers_onednn, prefers_torchs_kernels
from diffloom.errors import InputError
from diffloom.io.logs import log
from diffloom.io.storage import atomically, cache_folder, key_of, sha256_of
from diffloom.kernels.cpu.arguments import Arguments, layout_checks

SWITCH = "DIFFLOOM_NATIVE"
_AVX512 = "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"
BUILDS = {
    "avx2": (torch.float32, ("fma", "avx2", "f16c")),
    "avx512": (torch.float32, _AVX512),
    "avx512_bf16": (torch.bfloat16, (*_AVX512, "avx512vnni", "avx512bf16")),
}
"""By instruction set, from the lowest: the dtype that it computes in, and its extensions."""
# GCC's OpenMP is the one that torch has loaded, so both share their threads.
_COMPILER = "g++"
_FLAGS = "-std=c++17", "-O2", "-shared", "-fPIC", "-fopenmp", "-fno-strict-aliasing"

_workspace = threading.local()


def instruction_set(dtype: torch.dtype) -> str | None:
    """Return the best instruction set that this CPU has and the switch allows."""
    cap, names = os.environ.get(SWITCH) or "1", list(BUILDS)
    if cap not in ("0", "1", *names):
        raise InputError(
            f"{SWITCH} is {cap!r}; give 0, or the highest instruction set to use, one of {', '.join(names)}"
        )
    if cap == "0" or (cap == "1" and prefers_torchs_kernels()):
        return None
    allowed = names if cap == "1" else names[: names.index(cap) + 1]
    return next((name for name in reversed(allowed) if name in instruction_sets() and BUILDS[name][0] == dtype), None)


@functools.cache
def replaces_mkl() -> bool:
    """MKL runs plain fp32 products near their peak on Intel's CPUs, and ours were never timed against it there."""
    return prefers_onednn() or os.environ.get(SWITCH) in BUILDS


@functools.cache
def _library(dtype: torch.dtype) -> ctypes.CDLL | None:
    if (name := instruction_set(dtype)) is None:
        return None
    try:
        return load(name, cache_folder() / "native-v1")
    except (OSError, subprocess.CalledProcessError) as error:
        log.debug("%s", getattr(error, "stderr", None) or error)
        reason = "could not build or load them" if shutil.which(_COMPILER) else "is missing"
        log.warning(
            "torch's slower CPU kernels run in place of diffloom's, since %s 10 or later %s; "
            "%s=0 silences this warning",
            _COMPILER,
            reason,
            SWITCH,
        )
        return None


def build(name: str, path: Path) -> None:
    unit = [f'#include "{each.name}"' for each in _sources() if each.suffix == ".cpp"]
    command = [_COMPILER, *_FLAGS, *(f"-m{each}" for each in BUILDS[name][1]), f"-I{Path(__file__).parent}"]
    text = "\n".join([*unit, *layout_checks()])
    subprocess.run(
        [*command, "-x", "c++", "-", "-o", str(path)], input=text, capture_output=True, text=True, check=True
    )


def _sources() -> list[Path]:
    return sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in (".cpp", ".h"))


def load(name: str, cache: Path) -> ctypes.CDLL:
    folder = cache / key_of(_FLAGS, BUILDS[name][1], list(map(sha256_of, _sources())), list(layout_checks()))
    for built in folder.glob("*.so"):
        if built.stem == sha256_of(built):  # A damaged library could crash the process.
            with suppress(OSError):  # It may come from another system that shares the cache.
                return ctypes.CDLL(str(built))
    with tempfile.TemporaryDirectory() as scratch:
        build(name, fresh := Path(scratch) / "kernels.so")
        # A read-only cache costs time only.
        with suppress(OSError), atomically(folder / f"{sha256_of(fresh)}.so") as partial:
            shutil.copy(fresh, partial)
        return ctypes.CDLL(str(fresh))


def in_use(dtype: torch.dtype, device: torch.device) -> str:
    """Name the kernels that run: an instruction set's, or torch's. They round differently, so results record it."""
    return (device.type == "cpu" and _library(dtype) and instruction_set(dtype)) or "torch"


def can_read(*tensors: Tensor) -> bool:
    """Tracers would not see what the kernels do."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return all(type(each) in (Tensor, torch.nn.Parameter) and each.is_cpu and each.numel() for each in tensors)


def takes(*tensors: Tensor) -> bool:
    dtype = tensors[0].dtype
    return can_read(*tensors) and all(each.dtype == dtype for each in tensors) and _library(dtype) is not None


@functools.cache
def _function(kernel: str, library: ctypes.CDLL) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64)((kernel, library))


def run(kernel: str, dtype: torch.dtype, arguments: Arguments) -> None:
    """Called without scratch memory, a kernel only says how much it needs."""
    if torch.jit.is_tracing():
        raise RuntimeError(f"a quantized layer cannot be traced; load without quantize, or set {SWITCH}=0")
    problem, function, threads = arguments.pack(), _function(kernel, _library(dtype)), torch.get_num_threads()
    # It is kept between calls, since the first touch of fresh pages is slow.
    if getattr(_workspace, "size", -1) < (needed := function(problem, None, threads)):
        _workspace.memory, _workspace.size = torch.empty(needed + 1, dtype=torch.uint8, device="cpu"), needed
    function(problem, _workspace.memory.data_ptr(), threads)
