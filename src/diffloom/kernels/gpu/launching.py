"""What the launchers of the Triton kernels share."""

from torch import Tensor

_ELEMENTS_FOR_A_WARP = 512


def dense_rows(tensor: Tensor) -> Tensor:
    """Return a tensor whose last dimension has no gaps. The kernels take the strides of the other dimensions."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def as_matrix(tensor: Tensor) -> Tensor:
    """Return a tensor as rows without gaps. A slice of columns stays a view."""
    return dense_rows(tensor.flatten(0, -2))


def warps_for(elements: int) -> int:
    """Return how many warps a program needs to hold this many elements in registers."""
    return min(max(elements // _ELEMENTS_FOR_A_WARP, 1), 16)
