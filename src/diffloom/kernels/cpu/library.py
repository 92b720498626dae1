"""The C++ kernels beside this file, compiled at first use if the CPU has their instructions and there is a compiler.

They need no header of torch, and so compile in seconds. Each has a counterpart in torch, which runs otherwise.
"""

import ctypes
import functools
import os
import shutil
import struct
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffloom.core.device import suits_cpp_kernels
from diffloom.core.logs import log
from diffloom.core.storage import atomically, cache_folder, key_of, sha256_of

_SWITCH = "DIFFLOOM_NATIVE"
_EXTENSIONS = "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni", "avx512bf16", "fma"
# GCC's OpenMP is the one that torch has loaded, so both share their threads.
_COMPILER = "g++"
_FLAGS = "-std=c++17", "-O2", "-shared", "-fPIC", "-fopenmp", "-fno-strict-aliasing", *(f"-m{x}" for x in _EXTENSIONS)

_workspace = threading.local()


@functools.cache
def _library() -> ctypes.CDLL | str:
    """The kernels, or why there are none."""
    if os.environ.get(_SWITCH) == "0":
        return f"{_SWITCH} is 0"
    if not suits_cpp_kernels():
        return "diffloom's are for Linux and CPUs with AVX-512 BF16 but no AMX"
    try:
        return _load(cache_folder() / "native-v1")
    except (OSError, subprocess.CalledProcessError) as error:
        log.debug("%s", getattr(error, "stderr", None) or error)
        reason = f"{_COMPILER} 10 or later " + (
            "could not build or load any" if shutil.which(_COMPILER) else "is missing"
        )
        log.warning("torch's slower CPU kernels run, not diffloom's: %s. %s=0 accepts that", reason, _SWITCH)
        return reason


def _load(cache: Path) -> ctypes.CDLL:
    sources = sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in (".cpp", ".h"))
    folder = cache / key_of(_FLAGS, [sha256_of(path) for path in sources])
    for built in folder.glob("*.so"):
        if built.stem == sha256_of(built):  # A damaged library could crash the process.
            with suppress(OSError):  # It may come from another system that shares the cache.
                return ctypes.CDLL(str(built))
    unit = "".join(f'#include "{path.name}"\n' for path in sources if path.suffix == ".cpp")
    with tempfile.TemporaryDirectory() as scratch:
        fresh = Path(scratch) / "kernels.so"
        command = [_COMPILER, *_FLAGS, f"-I{sources[0].parent}", "-x", "c++", "-", "-o", str(fresh)]
        subprocess.run(command, input=unit, capture_output=True, text=True, check=True)
        # A read-only cache costs time only.
        with suppress(OSError), atomically(folder / f"{sha256_of(fresh)}.so") as partial:
            shutil.copy(fresh, partial)
        return ctypes.CDLL(str(fresh))


def why_missing() -> str | None:
    return library if isinstance(library := _library(), str) else None


def takes(*tensors: Tensor) -> bool:
    """Whether the kernels can read these. Tracers would not see what they do."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    is_plain = all(type(each) in (Tensor, torch.nn.Parameter) and each.numel() for each in tensors)
    return is_plain and all(each.is_cpu and each.dtype == torch.bfloat16 for each in tensors) and not why_missing()


@functools.cache
def _function(kernel: str) -> Any:
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64)
    return signature((kernel, _library()))  # type: ignore[arg-type]


def run(kernel: str, *fields: Any) -> None:
    """Give a kernel its struct of 8-byte fields. Called without scratch memory, it only says how much it needs."""
    if torch.jit.is_tracing():
        raise RuntimeError(f"a quantized layer cannot be traced; load without quantize, or set {_SWITCH}=0")
    values = [
        each if type(each) in (int, bool, float) else each.data_ptr() if each is not None else 0 for each in fields
    ]
    problem = struct.pack("".join(["d" if type(each) is float else "q" for each in values]), *values)
    function, threads = _function(kernel), torch.get_num_threads()
    # It is kept between calls, since the first touch of fresh pages is slow.
    if getattr(_workspace, "size", -1) < (needed := function(problem, None, threads)):
        _workspace.memory, _workspace.size = torch.empty(needed + 1, dtype=torch.uint8, device="cpu"), needed
    function(problem, _workspace.memory.data_ptr(), threads)
