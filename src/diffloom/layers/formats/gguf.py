"""The block-quantized weights of GGUF files, dequantized by diffusers' functions."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffloom.io.slicing import Slice
from diffloom.layers.formats.base import StoredFile
from diffloom.layers.formats.blocks import Blocks


class Gguf(Blocks):
    """A weight in one of GGUF's quantization types, such as Q4_K."""

    def __init__(self, data: Tensor, kind: str) -> None:
        import gguf

        super().__init__(data, *gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]])
        self._kind = gguf.GGMLQuantizationType[kind]

    @classmethod
    def read(cls, file: StoredFile, key: str, rows: Slice | None) -> Self:
        return cls(file.read_bytes(key, rows), file.header.types[key])

    def unpack(self, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        from diffusers.quantizers.gguf.utils import dequantize_functions

        with _KeptConstants() if blocks.is_cuda and not torch.compiler.is_compiling() else nullcontext():
            return dequantize_functions[self._kind](blocks, self._width, self._size, torch.float32)


class _KeptConstants(TorchFunctionMode):
    """A context that caches the small constant tensors which diffusers creates each time it dequantizes.

    Otherwise, each of them would be copied to the GPU again, and each copy waits for the GPU.
    """

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tensor and isinstance(args[0], list):
            return _cached_tensor(tuple(args[0]), **kwargs)
        return function(*args, **kwargs or {})


_cached_tensor = functools.cache(torch.tensor)
