"""The four-bit weights of bitsandbytes (Dettmers et al. 2023): as files hold them, and as `quantize` encodes them."""

import functools
import json
import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.io.slicing import Slice
from diffloom.layers.formats.base import Packing, Quantization, StoredFile
from diffloom.layers.formats.blocks import Blocks, interleaved, last_as_fp32, looked_up, nibble_table
from diffloom.layers.layer import Layer
from diffloom.runtime.importing import allow_bitsandbytes
from diffloom.runtime.stock import Network

WIDTH = 64
BYTES_A_WEIGHT = 1 / 2 + 4 / WIDTH
_ENCODED_AT_ONCE = 1 << 22


def _normal_float() -> Tensor:
    """Return the 16 codes: evenly spaced quantiles of the normal distribution, with an exact zero."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.special.ndtri(torch.linspace(outermost, 0.5, count).double()) for count in (8, 9))
    return (torch.cat([-below[:-1], above.flip(0)]) / above[0]).float()


@functools.cache
def _kernel() -> Any:
    allow_bitsandbytes()
    import bitsandbytes  # noqa: F401

    return torch.ops.bitsandbytes.dequantize_4bit


class Nf4(Blocks):
    """Each block has its largest magnitude in fp32. A file's quantized ones are restored to that as it is read."""

    def __init__(self, data: Tensor | None, codes: Tensor, width: int = WIDTH, kind: str = "nf4") -> None:
        super().__init__(data, width, width // 2 + 4)
        self._table, self._kind = nibble_table(codes), kind

    @classmethod
    def for_layer(cls, layer: Layer, device: torch.device, quantization: Quantization) -> Self:
        return cls(None, _normal_float()).to(device)

    @classmethod
    def nbytes(cls, layer: Network, device_kind: str, quantization: Quantization) -> tuple[int, int]:
        return len(layer.weight) * math.ceil(layer.weight.shape[1:].numel() / WIDTH) * (WIDTH // 2 + 4), 2048

    def encode(self, weight: Tensor) -> Tensor:
        columns = weight.shape[1:].numel()
        self._columns = Slice(1, ((0, columns),)) if columns % WIDTH else None
        codes, pieces = self._table[:16, 1].to(weight.device), []
        for rows in weight.flatten(1).split(-(-_ENCODED_AT_ONCE // columns)):
            blocks = F.pad(rows.float(), (0, -columns % WIDTH)).unflatten(1, (-1, WIDTH))
            largest = blocks.abs().amax(2, keepdim=True)
            nearest = torch.bucketize(blocks / largest.clamp(min=1e-30), (codes[1:] + codes[:-1]) / 2, out_int32=True)
            pieces.append(interleaved((nearest[..., ::2] * 16 + nearest[..., 1::2]).byte(), largest[..., 0]))
        return torch.cat(pieces)

    @classmethod
    def packing(cls, file: StoredFile, key: str) -> Packing | None:
        if (state := _state_of(file, key)) is None or len(shape := tuple(state["shape"])) != 2 or shape[1] % 2:
            return None
        return Packing(shape, 1 / 2 + 4 / math.gcd(shape[1], state["blocksize"]))

    @classmethod
    def read(cls, file: StoredFile, key: str, rows: Slice | None) -> Self:
        state = _state_of(file, key)
        assert state
        (outputs, columns), largest = state["shape"], file.stored(f"{key}.absmax")
        if "nested_offset" in state:
            scales = file.stored(f"{key}.nested_absmax").repeat_interleave(state["nested_blocksize"])[: len(largest)]
            largest = file.stored(f"{key}.nested_quant_map")[largest.long()] * scales + state["nested_offset"]
        # The library's blocks run on from one row into the next.
        width = math.gcd(columns, state["blocksize"])
        largest = largest.float().repeat_interleave(state["blocksize"] // width)[: outputs * columns // width]
        data = interleaved(file.read_bytes(key, rows), (rows.of if rows else Tensor.clone)(largest.view(outputs, -1)))
        return cls(data, file.stored(f"{key}.quant_map").float(), width, state["quant_type"])

    def unpack(self, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        codes, largest = blocks[:, :-4], last_as_fp32(blocks)
        if blocks.is_cuda and self._width >= WIDTH and not torch.compiler.is_compiling():
            shape = len(blocks), self._width
            return _kernel()(codes.contiguous().view(-1, 1), largest.flatten(), self._width, self._kind, shape, dtype)
        return looked_up(self._table, codes).mul_(largest)


def _state_of(file: StoredFile, key: str) -> dict[str, Any] | None:
    names = (f"{key}.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
    return next((json.loads(file.stored(name).numpy().tobytes()) for name in names if name in file.header.types), None)


QUANTIZED = Nf4
