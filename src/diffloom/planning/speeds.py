"""From counted work to seconds. docs/planning.md says where the factors come from."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from diffloom.assembly.plan import Storage
from diffloom.layers.formats.base import Quantization
from diffloom.layers.formats.int8 import Int8
from diffloom.optimize.offload import enclosing
from diffloom.planning.hardware import Hardware
from diffloom.planning.tracing import Trace
from diffloom.runtime.stock import Network

COMPILING_SECONDS = 60
_CPU_INT8, _CPU_STORED = 1.6, 0.9

Fusion = Literal["none", "kernels", "compiler"]
"""What joins the small operations between a network's matmuls."""
_BYTES_FOR_AN_OUTPUT = {"none": 36, "kernels": 8, "compiler": 6}
"""What norms, activations and sums read and write on an accelerator, for each value that a layer puts out."""
_BYTES_FOR_AN_INPUT = {"kernels": 4, "compiler": 1}
"""What quantizing adds to that, for each value that an 8-bit layer takes."""
_NARROW_GAINS = {"int8": 2, "fp8": 2, "mxfp8": 2, "nvfp4": 4}
_BYTES_FOR_A_WEIGHT = 3
"""What unpacking a weight reads and writes."""


@dataclass(frozen=True)
class Speeds:
    """How fast one network runs, with its layers stored as this rank holds them."""

    hardware: Hardware
    network: Network
    quantization: Quantization | None
    storage: Storage
    fusion: Fusion
    traffic: float = 1
    """A factor on the bytes that move between the matmuls, for a pass that is not plain inference."""

    def by_block(
        self, step: Trace, products: Mapping[str, float], heads: float, blocks: Collection[str], rows: float
    ) -> dict[str, float]:
        """Return each block's seconds, and under "" all others. `products` has each layer's work."""
        rate = self.hardware.speed
        seconds = {block: rows * step.attention_by[block] * heads / rate for block in blocks}
        seconds[""] = rows * step.attention_work * heads / rate - sum(seconds.values())
        for path, work in products.items():
            if work:
                outputs = rows * step.outputs[path] * work / step.work[path]
                seconds[enclosing(path, blocks) or ""] += self._of_layer(path, rows * work, outputs)
        return seconds

    def _of_layer(self, path: str, work: float, outputs: float) -> float:
        narrow = self._narrow_format(path)
        seconds = work / self.hardware.speed
        if self.hardware.kind == "cpu":
            return seconds / (_CPU_INT8 if narrow else _CPU_STORED if path in self.storage.quantized else 1)
        weight = self.network.get_submodule(path).weight
        moved = outputs * _BYTES_FOR_AN_OUTPUT[self.fusion] * self.traffic
        if narrow:
            seconds /= _NARROW_GAINS[narrow]
            moved += self._quantizing_bytes(outputs * weight.shape[1] / len(weight), outputs)
        elif path in self.storage.quantized or path in self.storage.packed:
            moved += _BYTES_FOR_A_WEIGHT * weight.numel()
        return seconds + moved / self.hardware.bandwidth

    def _narrow_format(self, path: str) -> str | None:
        """Return the format in which a layer multiplies, or None if it does so in the job's dtype."""
        quantization = self.quantization
        if quantization is None or path not in self.storage.quantized:
            return self.storage.native.get(path)
        multiplies = quantization.format.multiplies(self.storage.quantized[path], self.hardware.kind, quantization)
        return quantization.name if multiplies else None

    def _quantizing_bytes(self, inputs: float, outputs: float) -> float:
        if self.fusion == "compiler" or self.hardware.fuses:
            return inputs * _BYTES_FOR_AN_INPUT["compiler" if self.fusion == "compiler" else "kernels"]
        by_input, by_output = self.quantization.format.moved_bytes if self.quantization else Int8.moved_bytes
        return inputs * by_input + outputs * by_output
