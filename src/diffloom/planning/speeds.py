"""Converting a network's counted operations into seconds. docs/testing.md says where the factors come from."""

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
_CPU_INT8 = 1.6
"""The speed of a CPU's int8 matmul, relative to its usual one."""
_CPU_STORED = 0.9
"""The relative speed of a CPU's matmul with a weight that it must dequantize first."""

Fusion = Literal["none", "kernels", "compiler"]
"""What fuses the small operations between a network's matmuls: nothing, diffloom's kernels, or the compiler."""
_BYTES_FOR_AN_OUTPUT = {"none": 36, "kernels": 8, "compiler": 6}
"""The bytes that norms, activations and sums move on an accelerator, for each output value of a layer."""
_BYTES_FOR_AN_INPUT = {"kernels": 4, "compiler": 1}
"""The further bytes that quantizing moves, for each input value of an 8-bit layer."""
_SPEED_UPS = {"int8": 2, "fp8": 2, "mxfp8": 2, "nvfp4": 4}
"""How many times faster than a 16-bit matmul an accelerator multiplies in each quantization format."""
_BYTES_FOR_A_WEIGHT = 3
"""The bytes that dequantizing moves, for each value of a weight."""


@dataclass(frozen=True)
class Speeds:
    """A model of how fast one network runs, given how this rank stores its layers."""

    hardware: Hardware
    network: Network
    quantization: Quantization | None
    storage: Storage
    fusion: Fusion
    traffic: float = 1
    """A factor on the bytes that move between the matmuls, for training's passes."""

    def by_block(
        self, step: Trace, flops: Mapping[str, float], heads: float, blocks: Collection[str], entries: float
    ) -> dict[str, float]:
        """Return the seconds of one pass in each block, and under "" outside the blocks.

        Args:
            step: The trace of one batch entry through the whole network.
            flops: The operations of each layer that this rank does for one entry.
            heads: The fraction of the attention heads that this rank computes.
            blocks: The paths of the blocks.
            entries: The number of batch entries.
        """
        rate = self.hardware.speed
        seconds = {block: entries * step.attention_by[block] * heads / rate for block in blocks}
        seconds[""] = entries * step.attention_work * heads / rate - sum(seconds.values())
        for path, work in flops.items():
            if work:
                outputs = entries * step.outputs[path] * work / step.work[path]
                seconds[enclosing(path, blocks) or ""] += self._of_layer(path, entries * work, outputs)
        return seconds

    def _of_layer(self, path: str, work: float, outputs: float) -> float:
        """Return the seconds of one layer's matmul, and of the small operations around it."""
        matmul_format = self._matmul_format(path)
        seconds = work / self.hardware.speed
        if self.hardware.kind == "cpu":
            without_int8 = _CPU_STORED if path in self.storage.quantized else 1
            return seconds / (_CPU_INT8 if matmul_format else without_int8)
        weight = self.network.get_submodule(path).weight
        moved = outputs * _BYTES_FOR_AN_OUTPUT[self.fusion] * self.traffic
        if matmul_format:
            seconds /= _SPEED_UPS[matmul_format]
            moved += self._quantizing_bytes(outputs * weight.shape[1] / len(weight), outputs)
        elif path in self.storage.quantized or path in self.storage.packed:
            moved += _BYTES_FOR_A_WEIGHT * weight.numel()
        return seconds + moved / self.hardware.bandwidth

    def _matmul_format(self, path: str) -> str | None:
        """Return the quantization format in which a layer multiplies, or None if it uses the job's dtype."""
        quantization = self.quantization
        if quantization is None or path not in self.storage.quantized:
            return self.storage.native.get(path)
        multiplies = quantization.format.multiplies(self.storage.quantized[path], self.hardware.kind, quantization)
        return quantization.name if multiplies else None

    def _quantizing_bytes(self, inputs: float, outputs: float) -> float:
        """Return the bytes that are moved to quantize a layer's inputs and to rescale its outputs."""
        if self.fusion == "compiler" or self.hardware.fuses:
            return inputs * _BYTES_FOR_AN_INPUT["compiler" if self.fusion == "compiler" else "kernels"]
        by_input, by_output = self.quantization.format.moved_bytes if self.quantization else Int8.moved_bytes
        return inputs * by_input + outputs * by_output
