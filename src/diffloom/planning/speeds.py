"""From counted work to seconds. docs/planning.md says where the factors come from."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from diffloom.kernels.products import is_pointwise
from diffloom.optimize.offload import enclosing
from diffloom.optimize.quantize import Method
from diffloom.planning.hardware import Hardware
from diffloom.planning.tracing import Trace

COMPILING_SECONDS = 60
_COMPILED = 1.25
_CPU_INT8, _CPU_STORED = 1.6, 0.9
_FUSED_8_BIT, _PRODUCT_8_BIT = 1.4, 2
# The bytes that an eager layer moves beside its product: for each input and output as it scales them, or for each
# weight as it restores it.
_SCALING_BYTES, _RESTORING_BYTES = {"fp8": (5, 8), "int8": (21, 12)}, 3


@dataclass(frozen=True)
class Speeds:
    """How fast one network runs. `quantized` has the layers that use `method`, as this rank holds them."""

    hardware: Hardware
    method: Method | None
    quantized: Mapping[str, Any]
    is_compiled: bool

    def by_block(
        self, step: Trace, products: Mapping[str, float], heads: float, blocks: Collection[str], rows: float
    ) -> dict[str, float]:
        """Each block's seconds, and under "" all others. `products` is each layer's work, and `heads` a share."""
        rate = self.hardware.speed * (_COMPILED if self.is_compiled and self.hardware.kind != "cpu" else 1)
        seconds = {block: rows * step.attention_by[block] * heads / rate for block in blocks}
        seconds[""] = rows * step.attention_work * heads / rate - sum(seconds.values())
        for path, work in products.items():
            seconds[enclosing(path, blocks) or ""] += self._of_layer(self.quantized.get(path), rows * work, rate)
        return seconds

    def _of_layer(self, layer: Any, work: float, rate: float) -> float:
        if layer is None or self.method is None or not work:
            return work / rate
        if self.hardware.kind == "cpu":
            return work / rate / (_CPU_STORED if self.method == "stored" else _CPU_INT8)
        if self.method == "stored" or not is_pointwise(layer):
            return work / rate + _RESTORING_BYTES * layer.weight.numel() / self.hardware.bandwidth
        if self.is_compiled:
            return work / rate / _FUSED_8_BIT
        (outputs, inputs), (by_input, by_output) = layer.weight.shape[:2], _SCALING_BYTES[self.method]
        moved = work / 2 * (by_input / outputs + by_output / inputs)
        return work / rate / _PRODUCT_8_BIT + moved / self.hardware.bandwidth
