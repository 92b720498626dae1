"""Quantized weights from a file, rearranged so that a GPU multiplies by them without dequantizing.

The file's codes are kept as they are, but the result is lossy, since the layer's inputs are quantized too.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.kernels import low_precision, quantized
from diffloom.kernels.matmul import hadamard
from diffloom.layers.adapters.base import add_updates, round_merged
from diffloom.layers.formats.base import Rows, WeightFormat
from diffloom.layers.joining import join_attribute
from diffloom.layers.layer import Layer


class Native(WeightFormat):
    """A file's quantized weight that a GPU multiplies by directly. LoRAs cannot be merged into it, and run unmerged."""

    def __init__(self, kind: str, block_bytes: int | None) -> None:
        super().__init__()
        self.kind = kind
        self._block_bytes = block_bytes
        """The size of a block with its scale in the data that `repack` gets, or None if that data has no scales."""

    def linear(self, bias: Tensor | None, states: Tensor) -> Tensor:
        """Compute the layer's output without its adapter `updates`."""
        raise NotImplementedError

    def multiply(self, layer: Layer, states: Tensor) -> Tensor:
        return self.with_unmerged_updates(layer, functools.partial(self.linear, layer.bias))(states)


class RowScaled(Native):
    """An int8 or fp8 weight with a scale for each output channel, which a GPU multiplies by directly.

    `rotation_size` is the size of the Hadamard rotation that was applied to the file's weight, if any.
    """

    def __init__(
        self, kind: str, scales: Tensor, block_bytes: int | None = None, rotation_size: int | None = None
    ) -> None:
        super().__init__(kind, block_bytes)
        self.scales = scales.contiguous()
        self.rotation = hadamard(rotation_size).bfloat16() if rotation_size else None

    def extra_repr(self) -> str:
        return f"{self.kind}, rotated in {0 if self.rotation is None else len(self.rotation)}"

    def repack(self, data: Tensor) -> Tensor:
        if self._block_bytes:  # Drop each block's fp32 scale.
            data = data.unflatten(1, (-1, self._block_bytes))[..., :-4].flatten(1)
        return data.contiguous()

    def dequantize(self, data: Tensor, rows: Rows) -> Tensor:
        weight = data.view(low_precision.CODES[self.kind][0]).float() * self.scales[rows, None]
        return weight if self.rotation is None else low_precision.rotated(weight, self.rotation)

    def linear(self, bias: Tensor | None, states: Tensor) -> Tensor:
        codes = self.data.view(low_precision.CODES[self.kind][0])
        return quantized.linear(states, codes, self.scales, bias, self.rotation)

    def may_join(self, layer: Layer) -> bool:
        return not self.updates

    def join(self, formats: Sequence[Self]) -> Self:
        joined = copy.copy(self)
        joined.data = join_attribute(formats, "data")
        joined.scales = join_attribute(formats, "scales")
        return joined


class BlockScaled(Native):
    """An MXFP8 or NVFP4 weight that a GPU multiplies by directly.

    `data` holds all codes and then all block scales, so that a layer stays one tensor to offload. `shape` is that of
    the codes as a matrix of bytes, and `scale` is NVFP4's extra scale for the whole weight.
    """

    def __init__(self, kind: str, shape: tuple[int, int], block_bytes: int, scale: Tensor | None) -> None:
        super().__init__(kind, block_bytes)
        self._shape = torch.Size(shape)
        self._scale = scale

    def repack(self, data: Tensor) -> Tensor:
        blocks = data.unflatten(1, (-1, self._block_bytes))
        return torch.cat([blocks[..., :-1].flatten(), low_precision.tiled(blocks[..., -1].contiguous())])

    def _codes_and_scales(self) -> tuple[Tensor, Tensor]:
        size = self._shape.numel()
        return self.data[:size].view(self._shape), self.data[size:]

    def rows(self, rows: Rows = slice(None), dtype: torch.dtype = torch.float32) -> Tensor:
        weight = low_precision.dequantize_blocks(self.kind, *self._codes_and_scales())
        if self._scale is not None:
            weight *= self._scale
        if self.dither is not None:
            weight = round_merged(add_updates(weight, self.updates), self.updates, self.dither, dtype)
        return weight[rows].to(dtype)

    def linear(self, bias: Tensor | None, states: Tensor) -> Tensor:
        return quantized.block_linear(self.kind, states, *self._codes_and_scales(), self._scale, bias)

    def multiply(self, layer: Layer, states: Tensor) -> Tensor:
        if torch.is_grad_enabled() and states.requires_grad:  # A backward pass would need blocks along the outputs.
            return F.linear(states, self.rows(dtype=states.dtype), layer.bias)
        return super().multiply(layer, states)
