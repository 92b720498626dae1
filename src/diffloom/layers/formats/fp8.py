"""fp8 weights, either read from a file or quantized on loading for fp8 matmuls."""

import math
from typing import Self

import torch
from torch import Tensor

from diffloom.errors import Message
from diffloom.io.slicing import Slice
from diffloom.kernels import low_precision
from diffloom.layers.formats.base import Packing, Quantization, Rows, StoredFile, WeightFormat
from diffloom.layers.formats.comfy import may_quantize_inputs
from diffloom.layers.formats.int8 import DequantizingKernel, Int8, PerTokenKernel
from diffloom.layers.formats.native import RowScaled
from diffloom.layers.layer import Layer

_DTYPE, _LARGEST_CODE = low_precision.CODES["fp8"]
SCALE_NAMES = "scale_weight", "weight_scale"


def scale_keys(file: StoredFile, key: str) -> list[str]:
    """Return the keys under which a file has scales for the weight `key`."""
    candidates = (key.removesuffix("weight") + name for name in SCALE_NAMES)
    return [candidate for candidate in candidates if candidate in file.header.types]


class Fp8(WeightFormat):
    """An fp8 weight with at most one scale for the whole layer, as in ComfyUI's plain and scaled fp8 files."""

    def __init__(self, data: Tensor | None, kind: str, scale: float = 1.0) -> None:
        super().__init__()
        self.data = data
        self._is_e4m3 = kind == "F8_E4M3"
        self._scale = torch.tensor(scale)  # As a Python float, each layer's scale would need its own compiled graph.

    @classmethod
    def packing(cls, file: StoredFile, key: str) -> Packing | None:
        is_fp8 = file.header.types[key] in ("F8_E4M3", "F8_E5M2")
        has_single_scale = all(math.prod(file.header.shapes[name]) == 1 for name in scale_keys(file, key))
        return Packing(file.header.shapes[key], 1) if is_fp8 and has_single_scale else None

    @classmethod
    def read(cls, file: StoredFile, key: str, rows: Slice | None) -> Self:
        names = scale_keys(file, key)
        scale = float(file.stored(names[0]).float()) if names else 1.0
        return cls(file.read_bytes(key, rows), file.header.types[key], scale)

    @classmethod
    def native_format(cls, file: StoredFile, key: str) -> str | None:
        return "fp8" if file.header.types[key] == "F8_E4M3" and may_quantize_inputs(file, key) else None

    def as_native(self) -> RowScaled | None:
        if any(side % low_precision.MULTIPLE for side in self.data.shape):
            return None
        return RowScaled("fp8", self._scale.expand(len(self.data)))

    def encode(self, weight: Tensor) -> Tensor:
        self._scale = weight.abs().amax().float().clamp(min=1e-12).cpu() / _LARGEST_CODE
        return (weight.flatten(1).float() / self._scale).to(_DTYPE).view(torch.uint8)

    def dequantize(self, data: Tensor, rows: Rows) -> Tensor:
        # Shifting the bits into an fp16 is several times as fast as a cast, and works on devices without fp8.
        bits = data.view(torch.int8).to(torch.int16)
        bits = bits.mul_(128).bitwise_and_(~0x4000) if self._is_e4m3 else bits.mul_(256)
        exponent_correction = 256 if self._is_e4m3 else 1
        return bits.view(torch.float16).float().mul_(self._scale * exponent_correction)


class _Fp8PerTokenKernel(PerTokenKernel):
    rotates = False  # fp8 has enough range for outlier channels.


class Fp8ByChannel(Int8):
    """An fp8 weight with a scale for each output channel, for GPUs with fp8 matmuls. Its layout is that of `Int8`."""

    error_without_matmuls = Message(
        "fp8 needs an NVIDIA RTX 40, an AMD RX 9000, a later GPU or a server GPU of those generations; "
        "use $quantize int8"
    )
    scaling_bytes = 1
    moved_bytes = 5, 8

    @classmethod
    def for_layer(cls, layer: Layer, device: torch.device, quantization: Quantization) -> WeightFormat:
        # A device without fp8 matmuls can still store weights in fp8, with one scale for the layer.
        return cls(layer, device, quantization) if quantization.multiplies else Fp8(None, "F8_E4M3")

    def _code_range(self) -> tuple[int, torch.dtype]:
        return (_LARGEST_CODE, _DTYPE) if self._multiplies else super()._code_range()

    def _kernel_class(self) -> type[DequantizingKernel]:
        return _Fp8PerTokenKernel if self._multiplies else DequantizingKernel


QUANTIZED = Fp8ByChannel
