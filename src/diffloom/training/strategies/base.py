"""What the training loop asks of a strategy. Every rank must make the same calls in the same order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Work = Callable[[], Any]
ReadState = Callable[[str], dict[str, Any]]
"""Returns the unsharded optimizer state of a parameter, by the parameter's name."""


class Strategy(ABC):
    """One way of sharing the weights, gradients and optimizer state among ranks, such as DDP or FSDP."""

    optimizers: dict[str, torch.optim.Optimizer]
    """Each learner's optimizer."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The name of the strategy that really runs, read from the running objects and not from the settings."""

    @abstractmethod
    def accumulate(self, loss: Work, scale: float, *, is_last: bool) -> None:
        """Add the gradient of `scale * loss()`. The ranks' gradients are averaged."""

    @abstractmethod
    def step(self, learner: str, loss_scale: float) -> float:
        """Unscale, clip and apply a learner's gradients, and return their norm. If that is not finite, apply none."""

    @abstractmethod
    def evaluate(self, work: Work) -> Any:
        """Call a function that runs the networks, with gradients turned off, and return its result."""

    @abstractmethod
    def local_weights(self) -> dict[str, Tensor]:
        """Return this rank's part of each trainable weight."""

    def weights_in_use(self) -> dict[str, Tensor]:
        """Return this rank's part of each trainable weight, as the tensors that a forward pass reads."""
        return self.local_weights()

    def whole(self, name: str, local: Tensor) -> Tensor:
        """Gather a tensor that is sharded as the named weight is."""
        return local

    def local(self, name: str, whole: Tensor) -> Tensor:
        """Return this rank's shard of a tensor that has the named weight's shape."""
        return whole

    @abstractmethod
    def optimizer_state(self) -> Iterator[tuple[str, str, Any]]:
        """Yield the parameter's name, the key and the unsharded value of each entry of the optimizers' state."""

    @abstractmethod
    def restore_optimizer(self, read: ReadState) -> None:
        """Load the optimizers' state from a checkpoint."""
