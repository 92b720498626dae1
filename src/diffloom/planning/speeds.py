"""From counted work to seconds. docs/planning.md says where the factors come from."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from diffloom.layers.formats.base import Quantization
from diffloom.optimize.offload import enclosing
from diffloom.planning.hardware import Hardware
from diffloom.planning.tracing import Trace
from diffloom.runtime.stock import Network

COMPILING_SECONDS = 60
_COMPILED = 1.25
_CPU_INT8, _CPU_STORED = 1.6, 0.9
_FUSED_8_BIT, _PRODUCT_8_BIT = 1.4, 2
_RESTORING_BYTES = 3
"""What restoring a weight reads and writes."""


@dataclass(frozen=True)
class Speeds:
    """How fast one network runs. `quantized` has the layers that use `quantization`, as this rank holds them."""

    hardware: Hardware
    quantization: Quantization | None
    quantized: Mapping[str, Network]
    is_compiled: bool

    def by_block(
        self, step: Trace, products: Mapping[str, float], heads: float, blocks: Collection[str], rows: float
    ) -> dict[str, float]:
        """Return each block's seconds, and under "" all others. `products` has each layer's work."""
        rate = self.hardware.speed * (_COMPILED if self.is_compiled and self.hardware.kind != "cpu" else 1)
        seconds = {block: rows * step.attention_by[block] * heads / rate for block in blocks}
        seconds[""] = rows * step.attention_work * heads / rate - sum(seconds.values())
        for path, work in products.items():
            seconds[enclosing(path, blocks) or ""] += self._of_layer(self.quantized.get(path), rows * work, rate)
        return seconds

    def _of_layer(self, layer: Network | None, work: float, rate: float) -> float:
        if layer is None or self.quantization is None or not work:
            return work / rate
        kind = self.quantization.format
        multiplies = kind.multiplies(layer, self.hardware.kind, self.quantization)
        if self.hardware.kind == "cpu":
            return work / rate / (_CPU_INT8 if multiplies else _CPU_STORED)
        if not multiplies:
            return work / rate + _RESTORING_BYTES * layer.weight.numel() / self.hardware.bandwidth
        if self.is_compiled:
            return work / rate / _FUSED_8_BIT
        (outputs, inputs), (by_input, by_output) = layer.weight.shape[:2], kind.moved_bytes
        moved = work / 2 * (by_input / outputs + by_output / inputs)
        return work / rate / _PRODUCT_8_BIT + moved / self.hardware.bandwidth
