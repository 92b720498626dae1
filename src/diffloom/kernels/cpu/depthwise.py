"""The C++ kernel for a gated depthwise convolution."""

from torch import Tensor

from diffloom.kernels.cpu import library
from diffloom.kernels.cpu.arguments import DepthwiseArguments


def mix_and_gate(image: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply a SiLU and a padded depthwise 3×3 convolution, then gate the first half of the channels by the second.

    No gradients are recorded.
    """
    batch, channels, height, width = image.shape
    result = image.new_empty(batch, height, width, channels // 2)
    arguments = DepthwiseArguments(
        batch,
        height,
        width,
        channels // 2,
        input=image.movedim(1, -1).contiguous(),
        weight=weight.flatten(1).T.contiguous(),
        bias=bias.contiguous(),
        result=result,
    )
    library.run("mix_and_gate", image.dtype, arguments)
    return result.movedim(-1, 1)
