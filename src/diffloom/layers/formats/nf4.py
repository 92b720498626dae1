"""bitsandbytes' 4-bit weights (Dettmers et al. 2023), either read from a file or quantized on loading."""

import functools
import json
import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.io.slicing import Slice
from diffloom.layers.formats.base import Packing, Quantization, StoredFile
from diffloom.layers.formats.blocks import Blocks, fp32_scales, interleave_scales, look_up, nibble_table
from diffloom.layers.layer import Layer
from diffloom.runtime.importing import allow_bitsandbytes
from diffloom.runtime.stock import Network

WIDTH = 64
BYTES_PER_WEIGHT = 1 / 2 + 4 / WIDTH
_ENCODED_AT_ONCE = 1 << 22


def _nf4_values() -> Tensor:
    """Return NF4's 16 values: evenly spaced quantiles of the normal distribution, with an exact zero."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.special.ndtri(torch.linspace(outermost, 0.5, count).double()) for count in (8, 9))
    return (torch.cat([-below[:-1], above.flip(0)]) / above[0]).float()


@functools.cache
def _cuda_kernel() -> Any:
    """Import bitsandbytes, and return its dequantizing operator."""
    allow_bitsandbytes()
    import bitsandbytes  # noqa: F401

    return torch.ops.bitsandbytes.dequantize_4bit


class Nf4(Blocks):
    """An NF4 or FP4 weight, whose blocks each have their largest magnitude as an fp32 scale.

    If a file has quantized those scales too, they are dequantized as it is read.
    """

    def __init__(self, data: Tensor | None, values: Tensor, width: int = WIDTH, kind: str = "nf4") -> None:
        super().__init__(data, width, width // 2 + 4)
        self._table = nibble_table(values)
        self._kind = kind

    @classmethod
    def for_layer(cls, layer: Layer, device: torch.device, quantization: Quantization) -> Self:
        return cls(None, _nf4_values()).to(device)

    @classmethod
    def nbytes(cls, layer: Network, device_kind: str, quantization: Quantization) -> tuple[int, int]:
        return len(layer.weight) * math.ceil(layer.weight.shape[1:].numel() / WIDTH) * (WIDTH // 2 + 4), 2048

    def encode(self, weight: Tensor) -> Tensor:
        columns = weight.shape[1:].numel()
        self._columns = Slice(1, ((0, columns),)) if columns % WIDTH else None
        values = self._table[:16, 1].to(weight.device)
        pieces = []
        for rows in weight.flatten(1).split(math.ceil(_ENCODED_AT_ONCE / columns)):
            blocks = F.pad(rows.float(), (0, -columns % WIDTH)).unflatten(1, (-1, WIDTH))
            scales = blocks.abs().amax(2, keepdim=True)
            codes = torch.bucketize(blocks / scales.clamp(min=1e-30), (values[1:] + values[:-1]) / 2, out_int32=True)
            pieces.append(interleave_scales((codes[..., ::2] * 16 + codes[..., 1::2]).byte(), scales[..., 0]))
        return torch.cat(pieces)

    @classmethod
    def packing(cls, file: StoredFile, key: str) -> Packing | None:
        state = _quant_state(file, key)
        if state is None or len(state["shape"]) != 2 or state["shape"][1] % 2:
            return None
        return Packing(tuple(state["shape"]), 1 / 2 + 4 / math.gcd(state["shape"][1], state["blocksize"]))

    @classmethod
    def read(cls, file: StoredFile, key: str, rows: Slice | None) -> Self:
        state = _quant_state(file, key)
        outputs, columns = state["shape"]
        scales = file.stored(f"{key}.absmax")
        if "nested_offset" in state:
            nested = file.stored(f"{key}.nested_absmax").repeat_interleave(state["nested_blocksize"])[: len(scales)]
            scales = file.stored(f"{key}.nested_quant_map")[scales.long()] * nested + state["nested_offset"]
        # bitsandbytes' blocks may run on from one row into the next, so cut them into smaller ones that do not.
        width = math.gcd(columns, state["blocksize"])
        scales = scales.float().repeat_interleave(state["blocksize"] // width)[: outputs * columns // width]
        scales = scales.view(outputs, -1)
        data = interleave_scales(file.read_bytes(key, rows), rows.of(scales) if rows else scales)
        return cls(data, file.stored(f"{key}.quant_map").float(), width, state["quant_type"])

    def unpack(self, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        codes = blocks[:, :-4]
        scales = fp32_scales(blocks)
        if blocks.is_cuda and self._width >= WIDTH and not torch.compiler.is_compiling():
            shape = len(blocks), self._width
            return _cuda_kernel()(
                codes.contiguous().view(-1, 1), scales.flatten(), self._width, self._kind, shape, dtype
            )
        return look_up(self._table, codes).mul_(scales)


def _quant_state(file: StoredFile, key: str) -> Any:
    """Return the quantization settings that bitsandbytes saved with a weight, or None for any other weight."""
    names = (f"{key}.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
    return next((json.loads(file.stored(name).numpy().tobytes()) for name in names if name in file.header.types), None)


QUANTIZED = Nf4
