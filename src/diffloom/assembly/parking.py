"""Moving a loaded model's weights to CPU memory and back, so that a server can switch between models."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from diffloom.layers.formats.base import WeightFormat


class Parked:
    """Copies of some networks' weights in CPU memory, which the constructor makes while freeing the originals.

    It empties the tensors' storages in place, so views, tied weights and compiled blocks still work after `restore`.
    """

    def __init__(self, networks: Iterable[nn.Module]) -> None:
        tensors: list[Tensor] = []
        for network in networks:
            packed = (module.data for module in network.modules() if isinstance(module, WeightFormat))
            tensors += [
                *network.parameters(),
                *network.buffers(),
                *(data for data in packed if isinstance(data, Tensor)),
            ]
        dense = (tensor for tensor in tensors if not tensor.is_meta and tensor.layout == torch.strided)
        self._copies: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        for storage in (tensor.untyped_storage() for tensor in dense):
            if storage.nbytes() and storage.resizable():  # A storage that two tensors share is empty the second time.
                self._copies.append((storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)))
                storage.resize_(0)

    def restore(self) -> None:
        """Move the weights back to the device. If memory runs out, a later call continues where this one stopped."""
        while self._copies:
            storage, copy = self._copies[-1]
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
            self._copies.pop()
