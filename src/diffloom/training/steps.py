"""One optimizer step, and the validation loss, over all ranks."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from diffloom.device.streams import start_download
from diffloom.errors import DiffloomError, some_of
from diffloom.split.world import World
from diffloom.training.inputs.encodings import Encodings
from diffloom.training.inputs.examples import Example, micro_batches
from diffloom.training.objectives import Objective
from diffloom.training.optimizers import learning_rates, update_average
from diffloom.training.settings import Settings
from diffloom.training.state import TrainingState
from diffloom.training.trainee import Trainee

Losses = list[tuple[Sequence[Example], Tensor]]


class Stepper:
    def __init__(
        self,
        trainee: Trainee,
        state: TrainingState,
        objective: Objective,
        encodings: Encodings,
        settings: Settings,
        world: World,
    ) -> None:
        self._trainee, self._state, self._objective = trainee, state, objective
        self._encodings, self._settings, self._world = encodings, settings, world

    def _loss(self, examples: Sequence[Example], losses: Losses) -> Tensor:
        """Return these examples' share of the step's loss, and add each one's to `losses`."""
        weighted = self._objective.losses(examples, self._trainee, self._encodings)
        losses.append((examples, weighted.detach()))
        return weighted.sum()

    def _own_passes(self, batch: Sequence[Example]) -> list[list[Example]]:
        assert self._settings.micro_batch_size
        return micro_batches(batch, self._settings.micro_batch_size, self._world.ranks.index, self._world.ranks.size)

    def _total(self, losses: Losses, step: int) -> float:
        own = [
            (each.sample.name, loss)
            for examples, values in losses
            for each, loss in zip(examples, values.tolist(), strict=True)
        ]
        everyones = [entry for entries in self._world.ranks.all_gather_object(own) for entry in entries]
        if bad := sorted({path for path, loss in everyones if not math.isfinite(loss)}):
            raise self._diverged(f"the loss at step {step} is not finite for {some_of(bad, 10)}")
        return math.fsum(loss for _, loss in everyones)

    def _diverged(self, what: str) -> DiffloomError:
        remedy = "lower lr" + " or use another dtype" * (self._settings.dtype == "fp16")
        return DiffloomError(f"{what}; checkpoints are untouched, so check those files, or {remedy}, and resume")

    def train(self, batch: Sequence[Example]) -> dict[str, Any]:
        state, step = self._state, self._state.step + 1
        scale = state.loss_scale.value if state.loss_scale else 1.0
        losses: Losses = []
        passes = self._own_passes(batch)
        for number, examples in enumerate(passes, 1):
            loss = functools.partial(self._loss, examples, losses)
            # Engines average over ranks, while the examples' weights ask for a sum.
            state.strategy.accumulate(loss, scale * self._world.ranks.size, is_last=number == len(passes))
        rates, groups = learning_rates(self._settings, step), state.strategy.optimizer.param_groups
        # A step waits for the device once, for the gradient's norm. The losses are on the host by then.
        losses = [(examples, start_download(values)) for examples, values in losses]
        row: dict[str, Any] = {"step": step, "loss": None}
        for group, name, rate in zip(groups, ("lr", "text_encoder_lr"), rates, strict=False):
            group["lr"] = row[name] = rate
        if "d" in groups[0]:  # Prodigy's own estimate.
            row["step_size"] = float(groups[0]["d"]) * rates[0]
        norm = state.strategy.step(scale)
        row["loss"] = self._total(losses, step)
        overflowed = not math.isfinite(norm)
        row["grad_norm"] = None if overflowed else norm
        if overflowed and scale <= 1:
            paths = sorted({example.sample.name for example in batch})
            raise self._diverged(f"the gradient at step {step} is not finite for {some_of(paths, 10)}")
        if state.loss_scale:
            state.loss_scale.update(overflowed)
            row |= {"loss_scale": scale, "skipped": overflowed}
        if self._settings.ema.decay is not None and not overflowed:
            update_average(state.average, state.strategy.local_weights(), self._settings.ema.decay, step)
        state.step = step
        return row

    def validate(self, held_out: Sequence[Example]) -> float:
        losses: Losses = []
        for examples in self._own_passes(held_out):
            self._state.strategy.evaluate(functools.partial(self._loss, examples, losses))
        return self._total(losses, self._state.step)
