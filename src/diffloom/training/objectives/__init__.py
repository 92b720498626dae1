"""What a run minimises. The training loop knows an objective only by this protocol."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from diffloom.training.inputs.encodings import Encodings
from diffloom.training.inputs.examples import Example
from diffloom.training.trainee import Trainee


class Objective(Protocol):
    def losses(self, examples: Sequence[Example], trainee: Trainee, encodings: Encodings) -> Tensor:
        """Return each example's weighted loss. It may depend on the example's seed, but not on the other examples."""
