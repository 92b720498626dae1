"""Weights in 8-bit floating point: as files hold them, and as `quantize` encodes them for fp8 products."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from diffloom.io.slicing import Slice
from diffloom.kernels import narrow
from diffloom.layers.formats.base import Packing, Quantization, Rows, StoredFile, WeightFormat
from diffloom.layers.formats.comfy import may_quantize_inputs
from diffloom.layers.formats.int8 import ByToken, Dequantizing, Int8
from diffloom.layers.formats.native import RowScaled
from diffloom.layers.layer import Layer

DTYPE, LARGEST = narrow.CODES["fp8"]
SCALE_NAMES = "scale_weight", "weight_scale"


class Fp8(WeightFormat):
    """A file's weight, with the one scale that ComfyUI's scaled files have for each layer."""

    def __init__(self, data: Tensor | None, kind: str, scale: float = 1.0) -> None:
        super().__init__()
        # As a Python number, each layer's scale would need a compiled graph of its own.
        self.data, self._is_e4m3, self._scale = data, kind == "F8_E4M3", torch.tensor(scale)

    @classmethod
    def packing(cls, file: StoredFile, key: str) -> Packing | None:
        scales = (file.header.shapes.get(key.removesuffix("weight") + name, ()) for name in SCALE_NAMES)
        is_plain = file.header.types[key] in ("F8_E4M3", "F8_E5M2") and all(math.prod(each) == 1 for each in scales)
        return Packing(file.header.shapes[key], 1) if is_plain else None

    @classmethod
    def read(cls, file: StoredFile, key: str, rows: Slice | None) -> Self:
        names = (key.removesuffix("weight") + name for name in SCALE_NAMES)
        scale = next((float(file.stored(name).float()) for name in names if name in file.header.types), 1.0)
        return cls(file.read_bytes(key, rows), file.header.types[key], scale)

    @classmethod
    def native_format(cls, file: StoredFile, key: str) -> str | None:
        return "fp8" if file.header.types[key] == "F8_E4M3" and may_quantize_inputs(file, key) else None

    def as_native(self) -> RowScaled | None:
        if any(side % narrow.MULTIPLE for side in self.data.shape):
            return None
        return RowScaled("fp8", Tensor.contiguous, self._scale.expand(len(self.data)))

    def encode(self, weight: Tensor) -> Tensor:
        self._scale = weight.abs().amax().float().clamp(min=1e-12).cpu() / LARGEST
        return (weight.flatten(1).float() / self._scale).to(DTYPE).view(torch.uint8)

    def dequantize(self, data: Tensor, rows: Rows) -> Tensor:
        """Either type is an fp16 with fewer bits. Shifting is several times as fast as a cast, and runs anywhere."""
        bits = data.view(torch.int8).to(torch.int16)
        bits, factor = (bits.mul_(128).bitwise_and_(~0x4000), 256) if self._is_e4m3 else (bits.mul_(256), 1)
        return bits.view(torch.float16).float().mul_(self._scale * factor)


class Fp8ByToken(ByToken):
    turns = False  # Its codes have the range for outliers.


class Fp8ByChannel(Int8):
    """fp8 weights that are scaled and laid out as int8's are. Only the codes and the product differ."""

    why_products_are_needed = (
        "fp8 needs an NVIDIA RTX 40, an AMD RX 9000, a later card or a server card of those generations; "
        "use --quantize int8"
    )
    scaling_bytes, moved_bytes = 1, (5, 8)

    @classmethod
    def for_layer(cls, layer: Layer, device: torch.device, quantization: Quantization) -> Any:
        """Any device can store weights in fp8, with one scale for the layer."""
        return cls(layer, device, quantization) if quantization.multiplies else Fp8(None, "F8_E4M3")

    def _code_range(self) -> tuple[int, torch.dtype]:
        return (LARGEST, DTYPE) if self._multiplies else super()._code_range()

    def _kernel_class(self) -> type[Dequantizing]:
        return Fp8ByToken if self._multiplies else Dequantizing


QUANTIZED = Fp8ByChannel
