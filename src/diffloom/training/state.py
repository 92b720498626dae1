"""Everything that a run carries from step to step, and its way into and out of a checkpoint."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffloom.errors import DiffloomError
from diffloom.io.saved_adapters import ADAPTER_NAME
from diffloom.split.world import World
from diffloom.training.adapters import RESULT
from diffloom.training.optimizers import LossScale, is_schedule_free
from diffloom.training.run.checkpoints import Checkpoint, Checkpoints
from diffloom.training.settings import Settings
from diffloom.training.strategies import make_strategy
from diffloom.training.trainable import TrainableModel
from diffloom.weights.adapter_export import write_diffusers
from diffloom.weights.files import WeightFiles

_ONE_MESSAGE_BYTES = 128 << 20
_GROUPS = "param_group", "text_encoder_group"
# The loop sets the rate, and the rest say how this process computes, not what.
_NOT_STATE = ("params", "lr", "fused", "foreach", "capturable")


class _Section:
    """Tensors that the main rank reads from a checkpoint and hands to the others."""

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
    def __init__(
        self, trainee: TrainableModel, settings: Settings, world: World, checkpoint: Checkpoint | None
    ) -> None:
        """Start afresh, or from the checkpoint that the main rank has."""
        self._trainee, self._settings, self._world = trainee, settings, world
        self.checkpoint = checkpoint
        stored = world.ranks.broadcast_object(checkpoint and checkpoint.state)
        self.step: int = stored["step"] if stored else 0
        self.strategy = make_strategy(
            trainee, settings, world, _Section(checkpoint, "weights", world).read if stored else None
        )
        self.loss_scale = None
        if settings.dtype == "fp16":
            self.loss_scale = LossScale(**((stored and stored["loss_scale"]) or {}))
        self.average: dict[str, Tensor] = {}
        if settings.ema.decay is not None:
            self.average = {name: weight.clone() for name, weight in self.strategy.local_weights().items()}
        if stored:
            self._restore(stored)

    def _restore(self, stored: Mapping[str, Any]) -> None:
        if self.average:
            section = _Section(self.checkpoint, "ema", self._world)
            for name, value in self.average.items():
                value.copy_(self.strategy.local(name, section.read(name)))
        section, numbers = _Section(self.checkpoint, "optimizer", self._world), stored["optimizer"]
        keys = defaultdict(list)
        for key in (*section.keys, *numbers):
            keys[key.partition("/")[0]].append(key)

        def read(name: str) -> dict[str, Any]:
            return {key.partition("/")[2]: numbers[key] if key in numbers else section.read(key) for key in keys[name]}

        self.strategy.restore_optimizer(read)
        values: dict[str, Any] = {}  # Some optimizers adapt a step size, and keep it here.
        for name, group in self._groups():
            values = read(name) or values
            group |= {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}

    def _groups(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for learner, optimizer in self.strategy.optimizers.items():
            for index, group in enumerate(optimizer.param_groups):
                name = _GROUPS[index] if index < len(_GROUPS) else f"group_{index}"
                yield name if learner == RESULT else f"{learner}_{name}", group

    def _optimizer_tensors(self, numbers: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
        """Entries that are no tensors go into `numbers`."""
        shared = [
            (name, key, value)
            for name, group in self._groups()
            for key, value in group.items()
            if key not in _NOT_STATE
        ]
        for entries in (self.strategy.optimizer_state(), shared):
            for name, key, value in entries:
                if isinstance(value, Tensor):
                    yield (
                        f"{name}/{key}",
                        value.clone() if key.startswith("qmap") else value,
                    )  # bitsandbytes shares those.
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

    @contextmanager
    def for_evaluation(self) -> Iterator[None]:
        """Within this context, the networks hold the weights that would be the result."""
        with self._schedule_free() if is_schedule_free(self._settings) else self._averaged():
            yield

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
            for name, weight in weights.items():  # Its own way back rounds, and looking must not change a run.
                weight.copy_(trained[name])

    @torch.no_grad()
    def save(self, checkpoints: Checkpoints, identity: Mapping[str, Any], header: dict[str, str]) -> None:
        """`header` is for the adapter's file."""
        numbers: dict[str, Any] = {}
        sections: dict[str, Any] = {"weights": self._gathered(self.strategy.local_weights())}
        sections["optimizer"] = self._optimizer_tensors(numbers)
        if self.average:
            sections["ema"] = self._gathered(self.average)
        elif is_schedule_free(self._settings):
            with self.for_evaluation():
                result = {name: weight.clone() for name, weight in self.strategy.local_weights().items()}
            sections["ema"] = self._gathered(result)
        if self._world.is_main:
            scale = asdict(self.loss_scale) if self.loss_scale else None
            state = {"step": self.step, **identity, "loss_scale": scale, "optimizer": numbers}
            self.checkpoint = checkpoints.save(state, sections, lambda new: self.write_adapter(new, new.folder, header))
        else:
            for tensors in sections.values():
                deque(tensors, maxlen=0)  # Take part in the gathering.
        self._world.ranks.all_gather_object(None)

    def result_in(self, checkpoint: Checkpoint) -> WeightFiles:
        return checkpoint.tensors("ema" if self.average or is_schedule_free(self._settings) else "weights")

    def write_adapter(self, checkpoint: Checkpoint, folder: Path, header: dict[str, str]) -> None:
        if self._settings.trains_adapter:
            adapters = self._trainee.adapters
            adapter = adapters.export(self.result_in(checkpoint), self._trainee.folded)
            write_diffusers(folder / ADAPTER_NAME, adapter, adapters.target, header | adapters.alpha_scales.header)
