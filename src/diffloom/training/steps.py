"""One optimizer step, and the validation loss, over all ranks."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffloom.device.streams import start_download, upload
from diffloom.errors import DiffloomError, some_of
from diffloom.training.adapters import RESULT
from diffloom.training.inputs.examples import Example, micro_batches
from diffloom.training.objective import Updates
from diffloom.training.optimizers import rate_factor, update_average
from diffloom.training.prepared import PreparedRun
from diffloom.training.state import TrainingState

Losses = list[tuple[Sequence[Example], Tensor]]


class Stepper:
    """Runs this rank's micro-batches, and applies the optimizers together with the other ranks."""

    def __init__(self, run: PreparedRun, state: TrainingState) -> None:
        self._run = run
        self._state = state
        self._settings = run.settings
        self._trainable = run.trainable
        self._ranks = run.world.ranks
        self._rates = {learner: list(run.trainable.groups(learner)) for learner in run.trainable.learners}

    def _loss(self, learner: str, examples: Sequence[Example], losses: Losses) -> Tensor:
        """Return these examples' share of the step's loss, and add each one's to `losses`."""
        if dropout := self._trainable.adapters.dropout:
            dropout.seeds = upload(torch.tensor([example.seed % 2**32 for example in examples]), self._trainable.device)
        weighted = self._run.objective.losses(learner, examples, self._trainable, self._run.encodings)
        losses.append((examples, weighted.detach()))
        return weighted.sum()

    def _own_passes(self, batch: Sequence[Example]) -> list[list[Example]]:
        assert self._settings.micro_batch_size
        return micro_batches(batch, self._settings.micro_batch_size, self._ranks.index, self._ranks.size)

    def _total(self, losses: Losses, step: int) -> float:
        """Return the sum of all ranks' losses. If one is not finite, raise an error that names its examples."""
        own = [
            (example.sample.name, loss)
            for examples, values in losses
            for example, loss in zip(examples, values.tolist(), strict=True)
        ]
        gathered = [entry for entries in self._ranks.all_gather_object(own) for entry in entries]
        if bad := sorted({path for path, loss in gathered if not math.isfinite(loss)}):
            raise self._diverged(f"the loss at step {step} is not finite for {some_of(bad, 10)}")
        return math.fsum(loss for _, loss in gathered)

    def _diverged(self, what: str) -> DiffloomError:
        remedy = "lower lr or use another dtype" if self._settings.dtype == "fp16" else "lower lr"
        return DiffloomError(f"{what}; checkpoints are untouched, so check those files, or {remedy}, and resume")

    def train(self, updates: Updates) -> dict[str, Any]:
        """Run one training step, and return its metrics.

        The metrics of other weights than the exported ones have a prefix, as in `critic_loss`.
        """
        step = self._state.step + 1
        row: dict[str, Any] = {"step": step}
        for learner, batch in updates:
            with self._trainable.using(learner):  # Also for the backward pass, which may compute blocks again.
                metrics = self._update(learner, batch, step)
            row |= {name if learner == RESULT else f"{learner}_{name}": value for name, value in metrics.items()}
        decay = self._settings.ema.decay
        if decay is not None and row["grad_norm"] is not None:
            decay = min(decay, step / (step + 9)) if self._settings.ema.warmup else decay
            update_average(self._state.average, self._state.strategy.local_weights(), decay)
        self._state.step = step
        return row

    def _update(self, learner: str, batch: Sequence[Example], step: int) -> dict[str, Any]:
        """Make one optimizer step for one learner, and return its metrics."""
        state = self._state
        scale = state.loss_scale.value if state.loss_scale else 1.0
        losses: Losses = []
        passes = self._own_passes(batch)
        # The strategies average gradients over ranks, while the examples' weights ask for a sum.
        loss_factor = scale * self._ranks.size * self._settings.gradient_scale
        for number, examples in enumerate(passes, 1):
            loss = functools.partial(self._loss, learner, examples, losses)
            state.strategy.accumulate(loss, loss_factor, is_last=number == len(passes))
        factor = rate_factor(self._settings, step)
        groups = state.strategy.optimizers[learner].param_groups
        # A step waits for the device once, for the gradient's norm. The losses are in CPU memory by then.
        losses = [(examples, start_download(values)) for examples, values in losses]
        for group, rate in zip(groups, self._rates[learner], strict=True):
            group["lr"] = rate * factor
        row: dict[str, Any] = {"loss": None, "lr": self._settings.lr * self._trainable.learners[learner] * factor}
        if (own := self._settings.lora.text_encoder_lr) is not None:
            row["text_encoder_lr"] = own * self._trainable.learners[learner] * factor
        if "d" in groups[0]:  # Prodigy's own estimate.
            row["step_size"] = float(groups[0]["d"]) * groups[0]["lr"]
        norm = state.strategy.step(learner, scale)
        if max_norm := self._settings.lora.max_norm:
            self._trainable.adapters.limit_norms(learner, max_norm)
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
        """Return the loss of the held-out examples, without gradients."""
        losses: Losses = []
        for examples in self._own_passes(held_out):
            self._state.strategy.evaluate(functools.partial(self._loss, RESULT, examples, losses))
        return self._total(losses, self._state.step)
