"""Moving a loaded model's weights to the host and back, while all else about it stays as it was built."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from diffloom.layers.formats.base import WeightFormat


class Parked:
    """It empties the tensors' storages in place, so that views, ties and compiled blocks survive."""

    def __init__(self, networks: Iterable[nn.Module]) -> None:
        tensors: list[Tensor] = []
        for network in networks:
            stored = (each.data for each in network.modules() if isinstance(each, WeightFormat))
            tensors += [
                *network.parameters(),
                *network.buffers(),
                *(each for each in stored if isinstance(each, Tensor)),
            ]
        held = (each.untyped_storage() for each in tensors if not each.is_meta and each.layout == torch.strided)
        self._copies: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        for storage in held:
            if storage.nbytes() and storage.resizable():  # One that two tensors share is empty the second time.
                self._copies.append((storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)))
                storage.resize_(0)

    def restore(self) -> None:
        while self._copies:
            storage, copy = self._copies[-1]
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
            self._copies.pop()
