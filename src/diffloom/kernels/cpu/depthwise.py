"""A SiLU, a depthwise 3×3 convolution with a padding of 1, and a gate by its second half. It records no gradient."""

from torch import Tensor

from diffloom.kernels.cpu import library
from diffloom.kernels.cpu.arguments import Depthwise


def mix_and_gate(image: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    batch, channels, height, width = image.shape
    result, taps = image.new_empty(batch, height, width, channels // 2), weight.flatten(1).T.contiguous()
    operands = image.movedim(1, -1).contiguous(), taps, bias.contiguous(), result
    library.run("mix_and_gate", image.dtype, Depthwise(batch, height, width, channels // 2, *operands))
    return result.movedim(-1, 1)
