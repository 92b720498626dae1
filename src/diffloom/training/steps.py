"""One optimizer step, and the validation loss, over all ranks."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffloom.device.streams import start_download, upload
from diffloom.errors import DiffloomError, some_of
from diffloom.split.world import World
from diffloom.training.adapters import RESULT
from diffloom.training.inputs.encodings import Encodings
from diffloom.training.inputs.examples import Example, micro_batches
from diffloom.training.objectives import Objective, Updates
from diffloom.training.optimizers import rate_factor, update_average
from diffloom.training.settings import Settings
from diffloom.training.state import TrainingState
from diffloom.training.trainable import TrainableModel

Losses = list[tuple[Sequence[Example], Tensor]]


class Stepper:
    def __init__(
        self,
        trainee: TrainableModel,
        state: TrainingState,
        objective: Objective,
        encodings: Encodings,
        settings: Settings,
        world: World,
    ) -> None:
        self._trainee, self._state, self._objective = trainee, state, objective
        self._encodings, self._settings, self._world = encodings, settings, world
        self._rates = {learner: list(trainee.groups(learner)) for learner in trainee.learners}

    def _loss(self, learner: str, examples: Sequence[Example], losses: Losses) -> Tensor:
        """Return these examples' share of the step's loss, and add each one's to `losses`."""
        if dropout := self._trainee.adapters.dropout:
            dropout.seeds = upload(torch.tensor([each.seed % 2**32 for each in examples]), self._world.device)
        weighted = self._objective.losses(learner, examples, self._trainee, self._encodings)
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

    def train(self, updates: Updates) -> dict[str, Any]:
        """Make one step of the run, and return its metrics. Those of a further learner start with its name."""
        row: dict[str, Any] = {"step": (step := self._state.step + 1)}
        for learner, batch in updates:
            with self._trainee.using(learner):  # Also for the backward pass, which may compute blocks again.
                metrics = self._update(learner, batch, step)
            row |= {name if learner == RESULT else f"{learner}_{name}": each for name, each in metrics.items()}
        if (decay := self._settings.ema.decay) is not None and row["grad_norm"] is not None:
            decay = min(decay, step / (step + 9)) if self._settings.ema.warmup else decay
            update_average(self._state.average, self._state.strategy.local_weights(), decay)
        self._state.step = step
        return row

    def _update(self, learner: str, batch: Sequence[Example], step: int) -> dict[str, Any]:
        state = self._state
        scale = state.loss_scale.value if state.loss_scale else 1.0
        losses: Losses = []
        passes = self._own_passes(batch)
        for number, examples in enumerate(passes, 1):
            loss = functools.partial(self._loss, learner, examples, losses)
            # Engines average over ranks, while the examples' weights ask for a sum.
            factor = scale * self._world.ranks.size * self._settings.gradient_scale
            state.strategy.accumulate(loss, factor, is_last=number == len(passes))
        factor, groups = rate_factor(self._settings, step), state.strategy.optimizers[learner].param_groups
        # A step waits for the device once, for the gradient's norm. The losses are on the host by then.
        losses = [(examples, start_download(values)) for examples, values in losses]
        for group, rate in zip(groups, self._rates[learner], strict=True):
            group["lr"] = rate * factor
        row: dict[str, Any] = {"loss": None, "lr": self._settings.lr * self._trainee.learners[learner] * factor}
        if (own := self._settings.lora.text_encoder_lr) is not None:
            row["text_encoder_lr"] = own * self._trainee.learners[learner] * factor
        if "d" in groups[0]:  # Prodigy's own estimate.
            row["step_size"] = float(groups[0]["d"]) * groups[0]["lr"]
        norm = state.strategy.step(learner, scale)
        if most := self._settings.lora.max_norm:
            self._trainee.adapters.limit_norms(learner, most)
        row["loss"] = self._total(losses, step)
        overflowed = not math.isfinite(norm)
        row["grad_norm"] = None if overflowed else norm
        if overflowed and scale <= 1:
            paths = sorted({example.sample.name for example in batch})
            raise self._diverged(f"the gradient at step {step} is not finite for {some_of(paths, 10)}")
        if state.loss_scale:
            state.loss_scale.update(overflowed)
            row |= {"loss_scale": scale, "skipped": overflowed}
        return row

    def validate(self, held_out: Sequence[Example]) -> float:
        losses: Losses = []
        for examples in self._own_passes(held_out):
            self._state.strategy.evaluate(functools.partial(self._loss, RESULT, examples, losses))
        return self._total(losses, self._state.step)
