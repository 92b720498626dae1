"""What a run minimises. Each objective is one file here, whose name is listed in `settings.OBJECTIVES`."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from torch import Tensor

from diffloom.assembly.model import Model
from diffloom.training.adapters import RESULT
from diffloom.training.inputs.encodings import Encodings
from diffloom.training.inputs.examples import Example, Examples, read_examples
from diffloom.training.settings import Settings
from diffloom.training.trainable import TrainableModel
from diffloom.weights.few_step_settings import FewStepSettings

Updates = Sequence[tuple[str, Sequence[Example]]]
"""The optimizer steps within one step of a run, in their order: each a learner, with the examples that it gets."""


class Objective(ABC):
    """The training loop knows nothing of a loss but this. The objective's file names its class `OBJECTIVE`."""

    learners: Mapping[str, float] = {RESULT: 1.0}
    """The sets of weights to train, each with a factor on the learning rate.

    Each gets its own optimizer, and its own adapter on the one frozen model. Only `RESULT` is exported.
    """

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.settings = model, settings

    @classmethod  # noqa: B027
    def resolve(cls, settings: Settings, model: Model) -> None:
        """Fill in the objective's own settings that depend on the model."""

    @classmethod
    def drawing(cls, settings: Settings, model: Model) -> FewStepSettings:
        """Return the settings that the result needs for drawing, if those are not the model's own."""
        return FewStepSettings()

    @classmethod
    def passes(cls, settings: Settings) -> tuple[float, float]:
        """Return the denoiser's forward and backward passes for each example of a step, for the planner."""
        return 1, 1

    def read_examples(self, data: str) -> Examples:
        """Check the run's data, and return the source of its batches."""
        return read_examples(self.model, data, self.settings)

    def updates(self, examples: Examples, step: int) -> Updates:
        """Return what a step, counted from 1, trains. It must depend on nothing else, and have `RESULT` once."""
        return [(RESULT, examples.of_step(step))]

    @abstractmethod
    def losses(
        self, learner: str, examples: Sequence[Example], trainee: TrainableModel, encodings: Encodings
    ) -> Tensor:
        """Return each example's loss, times its `weight`. It may depend on its seed, but not on the other examples.

        The learner's adapter is on. Another one, or none, can compute without gradients within `trainee.using`.
        """


def objective_named(name: str) -> type[Objective]:
    return importlib.import_module(f"{__name__}.{name}").OBJECTIVE
