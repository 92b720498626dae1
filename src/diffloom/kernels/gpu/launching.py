"""Helpers for launching the Triton kernels."""

from torch import Tensor

_ELEMENTS_PER_WARP = 512


def dense_rows(tensor: Tensor) -> Tensor:
    """Return a tensor with a contiguous last dimension, copying only if needed. The kernels take the other strides."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def as_matrix(tensor: Tensor) -> Tensor:
    """Flatten a tensor to a matrix with contiguous rows. A slice of columns is not copied."""
    return dense_rows(tensor.flatten(0, -2))


def warps_for(elements: int) -> int:
    """Return how many warps a Triton program needs to hold this many elements in registers."""
    return min(max(elements // _ELEMENTS_PER_WARP, 1), 16)
