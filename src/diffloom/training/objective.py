"""The base class of the training objectives. Each objective is a file in `objectives/`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from diffloom.assembly.export import write_stock_folder
from diffloom.assembly.model import Model
from diffloom.assembly.plan import Plan
from diffloom.io.storage import atomically
from diffloom.training.adapters import RESULT
from diffloom.training.inputs.encodings import Encodings
from diffloom.training.inputs.examples import Example, Examples, read_examples
from diffloom.training.objectives import import_objective
from diffloom.training.settings import Settings
from diffloom.training.trainable import TrainableModel
from diffloom.weights.adapter_export import write_diffusers
from diffloom.weights.adapter_target import Adapter
from diffloom.weights.few_step_settings import FewStepSettings
from diffloom.weights.files import WeightFiles

OwnSettings = TypeVar("OwnSettings", bound=Settings)
Updates = Sequence[tuple[str, Sequence[Example]]]
"""The optimizer steps within one step of a run, in their order. Each has a learner's name and its examples."""


class Objective(ABC, Generic[OwnSettings]):
    """What a run minimises. An objective owns its settings, its data, its trainable weights, its loss and its export.

    The class methods are called before the run starts, and by the planner.
    """

    settings_class: ClassVar[type[Settings]] = Settings
    default_rank: ClassVar[int] = 16
    replayable: ClassVar[bool] = True
    """Whether a loss calls the denoiser only once, so that its passes can be replayed as CUDA graphs."""

    def __init__(self, model: Model, settings: OwnSettings) -> None:
        self.model = model
        self.settings = settings

    @classmethod
    def resolve(cls, settings: OwnSettings, model: Model) -> None:
        """Fill in the objective's defaults that depend on the model, and refuse settings that do not suit it."""

    @classmethod
    def learners(cls, settings: OwnSettings) -> dict[str, float]:
        """Return the name of each set of weights to train, with a factor on its learning rate.

        Each learner gets its own optimizer, and its own adapter on the one frozen model. Only `RESULT` is exported.
        """
        return {RESULT: 1.0}

    @classmethod
    def generation_settings(cls, settings: OwnSettings, model: Model) -> FewStepSettings:
        """Return the settings that generating with the result needs, where they differ from the model's."""
        return FewStepSettings()

    @classmethod
    def passes(cls, settings: OwnSettings) -> tuple[float, float]:
        """Return how many forward and backward passes of the denoiser each example needs, to estimate a step's time."""
        return 1, 1

    def read_examples(self, data: str) -> Examples:
        """Read and check the run's data, and return the source of its batches."""
        return read_examples(self.model, data, self.settings)

    def trainable_model(self, planned: OwnSettings, plan: Plan, device: torch.device) -> TrainableModel:
        """Build the networks that a training step runs, without loading their weights.

        `planned` is the settings with `gradient_checkpointing`, `offload` and `engine` chosen for this machine.
        """
        return TrainableModel(
            self.model,
            planned,
            self.learners(planned),
            device,
            plan,
            must_compile=self.settings.engine == "compile",
            replayable=self.replayable,
        )

    def updates(self, examples: Examples, step: int) -> Updates:
        """Return the optimizer updates of a training step, each as the name of a set of weights and its batch.

        Steps count from 1. The list must depend on nothing but the arguments, and must name `RESULT` exactly once.
        """
        return [(RESULT, examples.of_step(step))]

    @abstractmethod
    def losses(
        self, learner: str, examples: Sequence[Example], trainable: TrainableModel, encodings: Encodings
    ) -> Tensor:
        """Return each example's loss, times its `weight`. A loss may depend on its seed, but not on other examples.

        The learner's adapter is on. Another one, or none, can compute without gradients within `trainable.using`.
        """

    def exported_adapter(self, trainable: TrainableModel, weights: WeightFiles) -> Adapter:
        """Return the adapter to export, from a checkpoint's trained weights."""
        return trainable.adapters.export(weights)

    def write_adapter(
        self, trainable: TrainableModel, weights: WeightFiles, path: Path, header: dict[str, str]
    ) -> None:
        """Write a checkpoint's trained weights as an adapter's file, in diffusers' format."""
        adapter = self.exported_adapter(trainable, weights)
        write_diffusers(path, adapter, trainable.adapters.target, header | trainable.adapters.alpha_scales.header)

    def write_model(self, weights: WeightFiles, path: Path, dtype: torch.dtype) -> None:
        """Write a diffusers folder of the base model, with the networks that a checkpoint holds in place of its own."""

        def tensors_of(network: str) -> Iterator[tuple[str, Tensor]]:
            for key in weights.shapes:
                if key.startswith(f"{network}."):
                    yield key.removeprefix(f"{network}."), weights.read(key).to(dtype)

        networks = {key.partition(".")[0] for key in weights.shapes}
        with atomically(path) as partial:
            write_stock_folder(self.model, partial, {name: tensors_of(name) for name in networks})


def objective_class(settings: Settings) -> type[Objective]:
    """Return the class of the objective that the settings choose."""
    return import_objective(settings.objective)
