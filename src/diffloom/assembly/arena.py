"""One allocation for all of a network's packed weights."""

from collections.abc import Iterable

import torch
from torch import Tensor

from diffloom.optimize.offload import aligned


class Arena:
    """CUDA's allocator suits sizes near powers of two. Between packed weights, it would lose a tenth of their size."""

    def __init__(self, sizes: Iterable[int], device: torch.device) -> None:
        self._size, self._device = sum(map(aligned, sizes)), device
        self._free: Tensor | None = None

    def hold(self, data: Tensor) -> Tensor:
        """Return these bytes on the device. A rank's share may be larger than planned, and then lies apart."""
        if self._free is None:
            self._free = torch.empty(self._size, dtype=torch.uint8, device=self._device)
        if data.nbytes > len(self._free):
            return data.to(self._device)
        place, self._free = self._free[: data.nbytes], self._free[aligned(data.nbytes) :]
        return place.view(data.shape).copy_(data)
