"""Products in 8-bit floating point."""

from typing import Any

import torch
from torch import Tensor

from diffloom.kernels.int8 import MULTIPLE, ByToken, multiplied, padded

DTYPE, LARGEST = torch.float8_e4m3fn, 448


class Fp8ByToken(ByToken):
    """Only some GPUs take scales by row in the product, so they are applied after it. bf16 has the range for that."""

    largest_code = LARGEST

    def __init__(self, layer: Any, codes: Tensor, scales: Tensor) -> None:
        super().__init__(layer, codes, scales)
        self._one = scales.new_ones(())

    def multiply(self, rows: Tensor, scales: Tensor) -> Tensor:
        rows = padded(rows, (0, -self.shape[1] % MULTIPLE))
        if torch.compiler.is_compiling():
            codes = (rows / scales).to(DTYPE)
        else:
            codes = torch.div(rows, scales, out=rows.new_empty(rows.shape, dtype=DTYPE))
        one = self._one.to(rows.device)
        product = torch._scaled_mm(codes, self.packed.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        if rows.dtype == product.dtype and product.shape[1] == self.shape[0]:
            return product.mul_(self.scales)
        return multiplied(product[:, : self.shape[0]], self.scales, torch.float32)
