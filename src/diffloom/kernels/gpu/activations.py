"""A Triton kernel that fuses an activation with its gate, and with the concatenation that follows it."""

import triton
import triton.language as tl
from torch import Tensor

from diffloom.kernels.gpu.launching import as_matrix

_BLOCK = 1024


@triton.jit
def _activate(
    output: tl.tensor,
    states: tl.tensor,
    states_row: tl.tensor,
    multiplier: tl.tensor,
    multiplier_row: tl.tensor,
    before: tl.tensor,
    before_row: tl.tensor,
    width: tl.tensor,
    before_width: tl.tensor,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    output += row * (before_width + width)
    if before is not None:
        copied = tl.load(before + row * before_row + columns, mask=columns < before_width)
        tl.store(output + columns, copied, mask=columns < before_width)
    values = tl.load(states + row * states_row + columns, mask=columns < width, other=0.0).to(tl.float32)
    if KIND == "silu":
        values *= tl.sigmoid(values)
    elif KIND == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    else:  # (1 + tanh(x)) / 2 is sigmoid(2x), and the factor is 2 √(2 / π).
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    if multiplier is not None:
        values *= tl.load(multiplier + row * multiplier_row + columns, mask=columns < width, other=0.0)
    tl.store(output + before_width + columns, values, mask=columns < width)


def activate(states: Tensor, multiplier: Tensor | None, before: Tensor | None, kind: str) -> Tensor:
    """Compute `cat([before, activation(states) * multiplier], -1)` in one kernel, without the terms that are None."""
    width = states.shape[-1]
    before_width = 0 if before is None else before.shape[-1]
    output = states.new_empty(*states.shape[:-1], before_width + width)
    inputs: list[Tensor | int | None] = []
    for tensor in (states, multiplier, before):
        if tensor is None:
            inputs += [None, 0]
        else:
            rows = as_matrix(tensor)
            inputs += [rows, rows.stride(0)]
    grid = states.shape[:-1].numel(), triton.cdiv(max(width, before_width), _BLOCK)
    _activate[grid](output, *inputs, width, before_width, kind, _BLOCK)
    return output
