"""Products in 8-bit floating point."""

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.kernels.int8 import MULTIPLE, ByToken

DTYPE, LARGEST = torch.float8_e4m3fn, 448


class Fp8ByToken(ByToken):
    """Only some GPUs take scales by row in the product, so they are applied after it. bf16 has the range for that."""

    largest_code = LARGEST

    def multiply(self, rows: Tensor, factors: Tensor) -> Tensor:
        codes = F.pad((rows * factors).clamp_(-LARGEST, LARGEST), (0, -self.shape[1] % MULTIPLE)).to(DTYPE)
        one = self.scales.new_ones(())
        product = torch._scaled_mm(codes, self.packed.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        return product[:, : self.shape[0]] * self.scales
