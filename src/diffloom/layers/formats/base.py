"""The base class of quantization formats, with a default matmul that dequantizes the weight piece by piece."""

import functools
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffloom.errors import Message
from diffloom.io.slicing import Slice
from diffloom.kernels import dispatch
from diffloom.kernels.frozen import apply_frozen
from diffloom.layers.adapters.base import Update, add_updates, round_merged
from diffloom.layers.adapters.rounding import Dither
from diffloom.layers.layer import Layer, Product
from diffloom.runtime.stock import Network

Rows = slice | Tensor


def piece_size(device_kind: str) -> int:
    """Return how many elements of a weight to dequantize at once on this kind of device.

    That is few enough to fit a CPU's cache, or enough to outweigh the cost of launching a GPU kernel.
    """
    return 1 << 21 if device_kind == "cpu" else 1 << 25


@dataclass(frozen=True)
class Quantization:
    """The settings with which a network's weights are quantized as they are loaded."""

    name: str
    """The format's name. The file of that name in this folder exports the format's class as `QUANTIZED`."""
    multiplies: bool = False
    """Whether the device runs matmuls in this format. Otherwise the weight is dequantized for each matmul."""
    is_compiled: bool = False
    trains: bool = False
    """Whether gradients pass through the quantized layers."""

    @property
    def format(self) -> type["WeightFormat"]:
        return importlib.import_module(f"{__package__}.{self.name}").QUANTIZED


@dataclass(frozen=True)
class Header:
    """The header of a weight file: its metadata, and the shape and type of each tensor."""

    shapes: dict[str, tuple[int, ...]]
    metadata: dict[str, str]
    types: dict[str, str] = field(default_factory=dict)
    """Each tensor's type, as safetensors or GGUF names it."""


@dataclass(frozen=True)
class Packing:
    """The shape and size of a quantized weight in a file."""

    shape: tuple[int, ...]
    """The shape of the dequantized weight. The tensor in the file may have another."""
    bytes_a_weight: float


class StoredFile(Protocol):
    """The interface through which a quantization format reads a safetensors or GGUF file."""

    header: Header

    def stored(self, key: str) -> Tensor:
        """Read a small tensor, such as a scale, without converting it."""

    def read_bytes(self, key: str, rows: Slice | None) -> Tensor:
        """Read some or all rows of a tensor, as a matrix of bytes."""


class WeightFormat(nn.Module):
    """One layer's weight in a quantization format.

    Every subclass implements `dequantize`. A format for the `quantize` option also implements `encode` and `nbytes`,
    and a format of users' files implements `packing` and `read`. Tensor attributes move with the layer.
    """

    data: Any = None
    """The quantized weight, with a row for each output channel. It is None while the layer is offloaded."""
    updates: Sequence[Update] = ()
    """Adapter updates that are merged into each piece after dequantizing, since quantizing would erase them."""
    dither: Dither | None = None
    """The noise for rounding after the `updates` are merged. It is set whenever there are `updates`."""
    has_input_gradient: bool = False
    """Whether `input_gradient` is available, for the fused backward pass on a CPU."""

    error_without_matmuls: ClassVar[Message | None] = None
    """The error for a device without matmuls in this format. If it is None, such a device dequantizes instead."""
    scaling_bytes: ClassVar[int] = 0
    """The temporary bytes that an uncompiled matmul needs on an accelerator, per input or output element."""
    moved_bytes: ClassVar[tuple[int, int]] = 0, 0
    """The bytes read and written to quantize and rescale around the matmul, per input and per output element."""

    def dequantize(self, data: Tensor, rows: Rows) -> Tensor:
        """Return some rows of the weight as an fp32 matrix. `data` holds just those rows."""
        raise NotImplementedError

    def dequantize_to(self, data: Tensor, rows: Rows, dtype: torch.dtype) -> Tensor:
        """Return some rows of the weight in `dtype`. Override this if the format has a kernel that skips fp32."""
        return self.dequantize(data, rows).to(dtype)

    @classmethod
    def for_layer(cls, layer: Layer, device: torch.device, quantization: Quantization) -> "WeightFormat":
        """Create an empty quantized weight for a layer, which `encode` then fills."""
        return cls()

    @classmethod
    def multiplies(cls, layer: Network, device_kind: str, quantization: Quantization) -> bool:
        """Return whether this layer's matmul runs in the quantization format, without dequantizing the weight."""
        return False

    def encode(self, weight: Tensor) -> Tensor:
        """Quantize a weight and return the quantized data. Keep any small tensors, such as scales, as attributes."""
        raise NotImplementedError

    @classmethod
    def nbytes(cls, layer: Network, device_kind: str, quantization: Quantization) -> tuple[int, int]:
        """Return the bytes that a layer's quantized weight will take, and those of its scales and other small tensors.

        Only the shape of `layer.weight` is used.
        """
        raise NotImplementedError

    @classmethod
    def packing(cls, file: StoredFile, key: str) -> Packing | None:
        """Return the shape and size of a weight in a file, or None if the weight is not in this format."""
        raise NotImplementedError

    @classmethod
    def read(cls, file: StoredFile, key: str, rows: Slice | None) -> Self:
        """Read some or all rows of a quantized weight from a file."""
        raise NotImplementedError

    @classmethod
    def native_format(cls, file: StoredFile, key: str) -> str | None:
        """Return the matmul format, such as "fp8", in which a GPU could use a file's weight without dequantizing."""
        return None

    def as_native(self) -> "WeightFormat | None":
        """Convert this weight to the format that `native_format` names, or return None if its shape is unsupported.

        The result has no `data` yet. Its `repack` makes that from this weight's `data`.
        """
        return None

    def repack(self, data: Tensor) -> Tensor:
        """Convert quantized data from the layout in which it was read to the layout that this format computes with."""
        return data

    def keep_columns(self, part: Slice) -> None:
        """Keep only this rank's input channels of the weight."""
        self.data = part.of(self.data)

    def shard(self, part: Slice | None) -> Self:
        """Keep only this rank's rows or columns of the weight, and return `self`."""
        if part and part.dim == 0:
            self.data = part.of(self.data)
        elif part:
            self.keep_columns(part)
        return self

    def rows(self, rows: Rows = slice(None), dtype: torch.dtype = torch.float32) -> Tensor:
        """Return some rows of the weight, dequantized and with the adapter `updates` merged in."""
        if not (updates := self.updates):
            return self.dequantize_to(self.data[rows], rows, dtype)
        if not torch.compiler.is_compiling():  # A compiled graph always asks for all rows.
            indices = torch.arange(len(self.data), device=self.data.device)[rows]
            updates = [update.select(0, indices) for update in updates]
        assert self.dither is not None
        total = add_updates(self.dequantize(self.data[rows], rows), updates)
        return round_merged(total, updates, self.dither.of_rows(rows), dtype)

    def with_unmerged_updates(self, layer: Layer, matmul: Product) -> Product:
        """Wrap a matmul that reads the quantized data directly, so that it also adds the adapter `updates`."""
        for update in self.updates:
            matmul = functools.partial(update.apply, layer, matmul, scale=1.0)
        return matmul

    def multiply(self, layer: Layer, states: Tensor) -> Tensor:
        """Compute the layer's output. By default, the weight is dequantized a few rows at a time."""
        shape = layer.weight_shape
        dtype = layer.weight.dtype
        if torch.compiler.is_compiling():  # The compiler dequantizes in one pass.
            return layer.multiply_by(states, self.rows(dtype=dtype).view(shape), layer.bias)
        if len(shape) > 2 or (torch.is_grad_enabled() and not self.updates):  # Autograd would keep every piece.
            return apply_frozen(layer, states, self.data, functools.partial(self._dequantize_all, shape))
        needs_all_rows = any(not update.selects_cheaply for update in self.updates)
        output = states.new_empty(*states.shape[:-1], shape[0])
        for piece in [slice(None)] if needs_all_rows else _pieces(shape, states.device):
            operands = states, self.rows(piece, dtype), None if layer.bias is None else layer.bias[piece]
            output[..., piece] = F.linear(*operands) if torch.is_grad_enabled() else dispatch.run("linear", *operands)
        return output

    def input_gradient(self, layer: Layer, gradient: Tensor) -> Tensor:
        """Return the gradient of the layer's input, given the gradient of its output."""
        raise NotImplementedError

    def _dequantize_all(self, shape: tuple[int, ...], data: Tensor, dtype: torch.dtype) -> Tensor:
        pieces = _pieces(shape, data.device)
        if len(pieces) == 1:
            return self.dequantize_to(data, pieces[0], dtype).reshape(shape)
        weight = data.new_empty(shape[0], math.prod(shape[1:]), dtype=dtype)
        for piece in pieces:  # This way, only one piece at a time is held in fp32.
            weight[piece] = self.dequantize_to(data[piece], piece, dtype)
        return weight.view(shape)

    def may_join(self, layer: Layer) -> bool:
        """Return whether `join` can concatenate this layer's weight with those of similar layers."""
        return False

    def join(self, formats: Sequence[Self]) -> "WeightFormat":
        """Concatenate several layers' quantized weights, so that one matmul computes all their outputs."""
        raise NotImplementedError

    def _tensors(self) -> dict[str, Tensor]:
        """Return the tensor attributes that move with the layer and go into its state dict.

        Scalars stay in CPU memory, from where a GPU kernel takes them without an extra launch.
        """
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor) and value.ndim}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Make `Module.to` move the quantized tensors, but never change their dtypes."""
        for name, tensor in self._tensors().items():
            setattr(self, name, tensor.to(device_after(fn, tensor.device)))
        self.updates = [update.to(device_after(fn, update.device)) for update in self.updates]
        if self.dither:
            self.dither = self.dither.to(device_after(fn, self.dither.rows.device))
        return self

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination |= {prefix + name: tensor for name, tensor in self._tensors().items()}

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *rest: object) -> None:
        for name, tensor in self._tensors().items():
            setattr(self, name, state.get(prefix + name, tensor).to(tensor.device))


def device_after(convert: Callable[[Tensor], Tensor], device: torch.device) -> torch.device:
    """Return the device to which the conversion function of `Module.to` would move a tensor that is on `device`."""
    return convert(torch.empty(0, device=device)).device


def _pieces(shape: tuple[int, ...], device: torch.device) -> list[slice]:
    """Split a weight's rows into slices of about `piece_size` weights, each a multiple of 64 rows."""
    step = piece_size(device.type) // math.prod(shape[1:]) // 64 * 64 or 64
    return [slice(start, start + step) for start in range(0, shape[0], step)]
