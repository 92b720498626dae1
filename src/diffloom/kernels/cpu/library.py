"""Building, loading and calling the C++ kernels, which are compiled on first use for the CPU's instruction set.

They include no torch header, and so compile in seconds. Without a compiler, torch's own kernels run instead.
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
"""The environment variable that turns the C++ kernels off with 0, or names the highest instruction set to use."""
_AVX512 = "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"
BUILDS = {
    "avx2": (torch.float32, ("fma", "avx2", "f16c")),
    "avx512": (torch.float32, _AVX512),
    "avx512_bf16": (torch.bfloat16, (*_AVX512, "avx512vnni", "avx512bf16")),
}
"""For each instruction set, from lowest to highest: the dtype that its kernels compute in, and its GCC extensions."""
# torch has loaded GCC's OpenMP library, so with this compiler both share one thread pool.
_COMPILER = "g++"
_FLAGS = "-std=c++17", "-O2", "-shared", "-fPIC", "-fopenmp", "-fno-strict-aliasing"

_scratch = threading.local()


def instruction_set(dtype: torch.dtype) -> str | None:
    """Return the best instruction set for C++ kernels in `dtype` that this CPU has and `DIFFLOOM_NATIVE` allows."""
    setting = os.environ.get(SWITCH) or "1"
    names = list(BUILDS)
    if setting not in ("0", "1", *names):
        raise InputError(
            f"{SWITCH} is {setting!r}; set it to 0, or to the highest instruction set to use: {', '.join(names)}"
        )
    if setting == "0" or (setting == "1" and prefers_torchs_kernels()):
        return None
    allowed = names if setting == "1" else names[: names.index(setting) + 1]
    return next((name for name in reversed(allowed) if name in instruction_sets() and BUILDS[name][0] == dtype), None)


@functools.cache
def replaces_mkl() -> bool:
    """Return whether fp32 linear layers use the C++ kernel instead of torch's MKL: on AMD CPUs, or on request.

    On Intel CPUs, MKL is near the hardware's peak, and the C++ kernel has never been timed against it.
    """
    return prefers_onednn() or os.environ.get(SWITCH) in BUILDS


@functools.cache
def _library(dtype: torch.dtype) -> ctypes.CDLL | None:
    """Return the C++ library for `dtype`, or None if this CPU has none or it cannot be built."""
    if (name := instruction_set(dtype)) is None:
        return None
    try:
        return load(name, cache_folder() / "native-v1")
    except (OSError, subprocess.CalledProcessError) as error:
        log.debug("%s", getattr(error, "stderr", None) or error)
        reason = "could not build or load them" if shutil.which(_COMPILER) else "is missing"
        log.warning(
            "torch's slower CPU kernels run in place of diffloom's, since %s 10 or later %s; "
            "install it, or set %s=0 to silence this warning",
            _COMPILER,
            reason,
            SWITCH,
        )
        return None


def build(name: str, path: Path) -> None:
    """Compile all C++ kernels for the instruction set `name` into a shared library at `path`."""
    includes = [f'#include "{source.name}"' for source in _sources() if source.suffix == ".cpp"]
    extensions = [f"-m{extension}" for extension in BUILDS[name][1]]
    command = [_COMPILER, *_FLAGS, *extensions, f"-I{Path(__file__).parent}", "-x", "c++", "-", "-o", str(path)]
    subprocess.run(command, input="\n".join([*includes, *layout_checks()]), capture_output=True, text=True, check=True)


def _sources() -> list[Path]:
    return sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in (".cpp", ".h"))


def load(name: str, cache: Path) -> ctypes.CDLL:
    """Load the C++ library for the instruction set `name` from the cache, and build it first if necessary."""
    folder = cache / key_of(_FLAGS, BUILDS[name][1], list(map(sha256_of, _sources())), list(layout_checks()))
    for cached in folder.glob("*.so"):
        if cached.stem == sha256_of(cached):  # A damaged library could crash the process.
            with suppress(OSError):  # It may have been built by another system that shares the cache.
                return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory() as temporary:
        built = Path(temporary) / "kernels.so"
        build(name, built)
        # With a read-only cache, each process just builds the library again.
        with suppress(OSError), atomically(folder / f"{sha256_of(built)}.so") as partial:
            shutil.copy(built, partial)
        return ctypes.CDLL(str(built))


def in_use(dtype: torch.dtype, device: torch.device) -> str:
    """Return the instruction set of the C++ kernels in use, or "torch". Results record it, since rounding differs."""
    return (device.type == "cpu" and _library(dtype) and instruction_set(dtype)) or "torch"


def can_read(*tensors: Tensor) -> bool:
    """Return whether C++ code may read these tensors: plain, non-empty CPU tensors, with no tracer running."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return all(type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.numel() for tensor in tensors)


def supports(*tensors: Tensor) -> bool:
    """Return whether the C++ kernels can run on these tensors, which must share a dtype that has a library."""
    dtype = tensors[0].dtype
    return can_read(*tensors) and all(tensor.dtype == dtype for tensor in tensors) and _library(dtype) is not None


@functools.cache
def _function(kernel: str, library: ctypes.CDLL) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64)((kernel, library))


def run(kernel: str, dtype: torch.dtype, arguments: Arguments) -> None:
    """Run the C++ function `kernel` from the library for `dtype`, with as much scratch memory as it asks for."""
    if torch.jit.is_tracing():
        raise RuntimeError(f"a quantized layer cannot be traced; load the model without `quantize`, or set {SWITCH}=0")
    packed = arguments.pack()
    function = _function(kernel, _library(dtype))
    threads = torch.get_num_threads()
    needed = function(packed, None, threads)  # Without scratch memory, a kernel only returns how much it needs.
    if getattr(_scratch, "size", -1) < needed:  # It is reused, since the first touch of fresh pages is slow.
        _scratch.memory = torch.empty(needed + 1, dtype=torch.uint8, device="cpu")
        _scratch.size = needed
    function(packed, _scratch.memory.data_ptr(), threads)
