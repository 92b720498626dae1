"""Weights in the half, 8-bit or block-quantized form in which a file has them."""

import functools
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffloom.io.slicing import Slice

FP8 = "F8_E4M3", "F8_E5M2"
HALVES = {"F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Packed:
    data: Tensor
    """Bytes, with a row for each row of the weight."""
    kind: str
    """safetensors' name for a half or fp8 type, or GGUF's for a kind of block."""
    scale: float | Tensor = 1.0
    columns: Slice | None = None
    """Those that count, where a rank's share begins or ends within a block."""

    def of_part(self, part: Slice) -> "Packed":
        if part.dim == 0:
            return replace(self, data=part.of(self.data))
        width, size = _block_sizes(self.kind)
        blocks, columns, start = [], [], 0
        for first, stop in part.spans:
            blocks.append((first // width * size, -(-stop // width) * size))
            columns.append((start + first % width, start + first % width + stop - first))
            start += (blocks[-1][1] - blocks[-1][0]) // size * width
        kept = None if start == part.length else Slice(1, tuple(columns))
        return replace(self, data=Slice(1, tuple(blocks)).of(self.data), columns=kept)

    def unpack(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """In fp32."""
        data = self.data[rows]
        if self.kind in HALVES:
            return data.view(HALVES[self.kind]).float()
        if self.kind in FP8:
            # Either is an fp16 with fewer bits. Shifting is several times as fast as torch's cast, and runs anywhere.
            bits = data.view(torch.int8).to(torch.int16)
            bits, factor = (bits.mul_(128).bitwise_and_(~0x4000), 256) if self.kind == FP8[0] else (bits.mul_(256), 1)
            return bits.view(torch.float16).float().mul_(self.scale * factor)
        import gguf
        from diffusers.quantizers.gguf.utils import dequantize_functions

        width, size = _block_sizes(self.kind)
        dequantize = dequantize_functions[gguf.GGMLQuantizationType[self.kind]]
        with _KeptConstants() if data.is_cuda and not torch.compiler.is_compiling() else nullcontext():
            values = dequantize(data.reshape(-1, size), width, size, torch.float32).reshape(len(data), -1)
        return self.columns.of(values) if self.columns else values


class _KeptConstants(TorchFunctionMode):
    """diffusers sends a few constants to the card each time that it unpacks, and each copy waits for the card."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tensor and isinstance(args[0], list):
            return _constant(tuple(args[0]), **kwargs)
        return function(*args, **kwargs or {})


@functools.cache
def _constant(values: tuple[float, ...], **placement: Any) -> Tensor:
    return torch.tensor(values, **placement)


def _block_sizes(kind: str) -> tuple[int, int]:
    """The weights in a block, and its bytes."""
    if kind in FP8:
        return 1, 1
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
