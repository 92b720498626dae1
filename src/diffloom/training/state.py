"""The state that a run carries from step to step, and how it is saved to and restored from a checkpoint."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from diffloom.errors import DiffloomError
from diffloom.split.world import World
from diffloom.training.adapters import RESULT
from diffloom.training.optimizers import LossScale, is_schedule_free
from diffloom.training.run.checkpoints import Checkpoint, Checkpoints
from diffloom.training.settings import Settings
from diffloom.training.stored_runs import RunRecord
from diffloom.training.strategies import make_strategy
from diffloom.training.trainable import TrainableModel
from diffloom.weights.files import WeightFiles

_ONE_MESSAGE_BYTES = 128 << 20
# The names of an optimizer's first parameter groups in a checkpoint.
_GROUPS = "param_group", "text_encoder_group"
# These entries of a parameter group are not saved: the loop sets the rate, and the rest depend on the process.
_NOT_STATE = ("params", "lr", "fused", "foreach", "capturable")


class _SharedTensors:
    """Tensors that the main rank reads from a checkpoint and broadcasts to the others."""

    def __init__(self, checkpoint: Checkpoint | None, name: str, world: World) -> None:
        self._world = world
        self._files = files = checkpoint.tensors(name) if checkpoint else None
        # An adapter's many small tensors go in one message. A model's go one at a time, to bound memory.
        is_small = files and sum(path.stat().st_size for path in files.paths) <= _ONE_MESSAGE_BYTES
        first = files and {key: files.read(key) if is_small else None for key in files.shapes}
        self._received: dict[str, Tensor | None] = world.ranks.broadcast_object(first)
        self.keys = list(self._received)

    def read(self, key: str) -> Tensor:
        if (tensor := self._received.pop(key)) is not None:
            return tensor
        return self._world.ranks.broadcast_object(self._files.read(key) if self._files else None)


class TrainingState:
    """The step count, the trained weights, the optimizers, the moving average and the loss scale of a run."""

    def __init__(
        self, trainable: TrainableModel, settings: Settings, world: World, checkpoint: Checkpoint | None
    ) -> None:
        """Load the weights and create the optimizers, for a new run or from a checkpoint that the main rank reads."""
        self._settings = settings
        self._world = world
        self.checkpoint = checkpoint
        stored = world.ranks.broadcast_object(checkpoint and checkpoint.state)
        self.step: int = stored["step"] if stored else 0
        self.strategy = make_strategy(
            trainable, settings, world, _SharedTensors(checkpoint, "weights", world).read if stored else None
        )
        stored_scale = (stored and stored["loss_scale"]) or {}
        self.loss_scale = LossScale(**stored_scale) if settings.dtype == "fp16" else None
        self.average: dict[str, Tensor] = {}
        if settings.ema.decay is not None:
            self.average = {name: weight.clone() for name, weight in self.strategy.local_weights().items()}
        if stored:
            self._restore(stored)

    def _restore(self, stored: Mapping[str, Any]) -> None:
        if self.average:
            section = _SharedTensors(self.checkpoint, "ema", self._world)
            for name, value in self.average.items():
                value.copy_(self.strategy.local(name, section.read(name)))
        section = _SharedTensors(self.checkpoint, "optimizer", self._world)
        numbers = stored["optimizer"]
        keys = defaultdict(list)
        for key in (*section.keys, *numbers):
            keys[key.partition("/")[0]].append(key)

        def read(name: str) -> dict[str, Any]:
            return {key.partition("/")[2]: numbers[key] if key in numbers else section.read(key) for key in keys[name]}

        self.strategy.restore_optimizer(read)
        values: dict[str, Any] = {}  # Some optimizers adapt a step size, and keep it in their groups.
        for name, group in self._groups():
            values = read(name) or values
            group |= {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}

    def _groups(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for learner, optimizer in self.strategy.optimizers.items():
            for index, group in enumerate(optimizer.param_groups):
                name = _GROUPS[index] if index < len(_GROUPS) else f"group_{index}"
                yield name if learner == RESULT else f"{learner}_{name}", group

    def _optimizer_tensors(self, numbers: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors of the optimizers' state, and put its other entries into `numbers`."""
        shared = [
            (name, key, value)
            for name, group in self._groups()
            for key, value in group.items()
            if key not in _NOT_STATE
        ]
        for entries in (self.strategy.optimizer_state(), shared):
            for name, key, value in entries:
                if isinstance(value, Tensor):
                    # bitsandbytes shares its `qmap` tensors among parameters, which safetensors refuses.
                    yield f"{name}/{key}", value.clone() if key.startswith("qmap") else value
                    continue
                try:
                    numbers[f"{name}/{key}"] = json.loads(json.dumps(value))
                except TypeError:
                    raise DiffloomError(
                        f"{self._settings.optimizer.name} keeps {key} as {type(value).__name__}, which a checkpoint "
                        "cannot hold without pickling; use another optimizer"
                    ) from None

    def _gathered(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.strategy.whole(name, local)) for name, local in tensors.items())

    def for_evaluation(self) -> AbstractContextManager[None]:
        """Return a context in which the networks hold the weights to evaluate and export, such as the EMA weights."""
        return self._schedule_free() if is_schedule_free(self._settings) else self._averaged()

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        def exchange() -> None:
            for name, weight in self.strategy.weights_in_use().items() if self.average else ():
                live = weight.clone()
                weight.copy_(self.average[name])
                self.average[name] = live

        exchange()
        try:
            yield
        finally:
            exchange()

    @contextmanager
    def _schedule_free(self) -> Iterator[None]:
        optimizer: Any = self.strategy.optimizers[RESULT]
        weights = self.strategy.local_weights()
        trained = {name: weight.clone() for name, weight in weights.items()}
        optimizer.eval()
        try:
            yield
        finally:
            optimizer.train()
            for name, weight in weights.items():  # `train()` rounds, and evaluating must not change a run.
                weight.copy_(trained[name])

    @torch.no_grad()
    def save(self, checkpoints: Checkpoints, record: RunRecord, add_files: Callable[[Checkpoint], None]) -> None:
        """Gather the state, and write it on the main rank. `add_files` may add to the checkpoint before it appears."""
        numbers: dict[str, Any] = {}
        sections: dict[str, Any] = {
            "weights": self._gathered(self.strategy.local_weights()),
            "optimizer": self._optimizer_tensors(numbers),
        }
        if self.average:
            sections["ema"] = self._gathered(self.average)
        elif is_schedule_free(self._settings):
            with self.for_evaluation():
                result = {name: weight.clone() for name, weight in self.strategy.local_weights().items()}
            sections["ema"] = self._gathered(result)
        if self._world.is_main:
            scale = asdict(self.loss_scale) if self.loss_scale else None
            state = {"step": self.step, **record.model_dump(), "loss_scale": scale, "optimizer": numbers}
            self.checkpoint = checkpoints.save(state, sections, add_files)
        else:
            for tensors in sections.values():
                deque(tensors, maxlen=0)  # Take part in the gathering.
        self._world.ranks.all_gather_object(None)

    def result_in(self, checkpoint: Checkpoint) -> WeightFiles:
        """Return the weights of a checkpoint that are the result: the averaged ones, if there are any."""
        return checkpoint.tensors("ema" if self.average or is_schedule_free(self._settings) else "weights")
