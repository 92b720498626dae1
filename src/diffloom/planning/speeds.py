"""From counted work to seconds. docs/planning.md says where the factors come from."""

from collections.abc import Collection, Mapping

from diffloom.optimize.offload import enclosing
from diffloom.optimize.quantize import Method
from diffloom.planning.hardware import Hardware
from diffloom.planning.tracing import Trace

COMPILING_SECONDS = 60
_COMPILED = 1.25
_CPU_INT8, _STORED = 1.6, 0.9
# An accelerator's 8-bit products gain only when the compiler fuses their scaling.
_FUSED_8_BIT, _UNFUSED_8_BIT = 1.4, 0.7


def rates_of(hardware: Hardware, method: Method | None, *, is_compiled: bool) -> tuple[float, float]:
    """Operations a second, in matrix products and in attention."""
    rate = hardware.speed * (_COMPILED if is_compiled and hardware.kind != "cpu" else 1)
    if method in (None, "stored"):
        return rate * (_STORED if method else 1), rate
    return rate * (_CPU_INT8 if hardware.kind == "cpu" else _FUSED_8_BIT if is_compiled else _UNFUSED_8_BIT), rate


def seconds_by_block(
    step: Trace,
    products: Mapping[str, float],
    heads: float,
    blocks: Collection[str],
    rates: tuple[float, float],
    rows: float,
) -> dict[str, float]:
    """Each block's seconds, and under "" all others. `products` is each layer's work, and `heads` a share of all."""
    seconds = {block: step.attention_by[block] * heads / rates[1] for block in blocks}
    seconds[""] = step.attention_work * heads / rates[1] - sum(seconds.values())
    for path, work in products.items():
        seconds[enclosing(path, blocks) or ""] += work / rates[0]
    return {block: each * rows for block, each in seconds.items()}
