"""A SiLU, a depthwise 3×3 convolution with a padding of 1, and a gate by its second half. It records no gradient."""

from torch import Tensor

from diffloom.kernels.cpu import library
from diffloom.kernels.cpu.arguments import Depthwise


def mix_and_gate(picture: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    batch, channels, height, width = picture.shape
    result, taps = picture.new_empty(batch, height, width, channels // 2), weight.flatten(1).T.contiguous()
    operands = picture.movedim(1, -1).contiguous(), taps, bias.contiguous(), result
    library.run("mix_and_gate", picture.dtype, Depthwise(batch, height, width, channels // 2, *operands))
    return result.movedim(-1, 1)
