"""The trainer, which makes one step at a time and returns what happened as events. It writes no file."""

import time
from collections.abc import Callable, Sequence

from diffloom.device.capabilities import TORCH_DTYPES
from diffloom.errors import StoppedError
from diffloom.kernels import choices
from diffloom.training.events import Event, SamplesDue, SaveDue, StepEnded, Stepped, best_step_in
from diffloom.training.prepared import PreparedRun
from diffloom.training.process import collect_on_schedule
from diffloom.training.run.control import Action, StopRequestedError
from diffloom.training.state import TrainingState
from diffloom.training.steps import Stepper


class Trainer:
    """Trains a run step by step, and decides when to validate, save, generate samples and stop."""

    def __init__(self, run: PreparedRun, state: TrainingState, validation_losses: dict[int, float]) -> None:
        """Set up training from the step in `state`. `validation_losses` has a resumed run's earlier ones, by step."""
        self._run = run
        self._settings = run.settings
        self._state = state
        self._stepper = Stepper(run, state)
        self._validation_losses = validation_losses

    @property
    def is_finished(self) -> bool:
        return self._state.step >= self._settings.steps

    @property
    def samples_are_due(self) -> bool:
        """Whether the schedule has samples at the current step. Step 0 has them, as a baseline."""
        sample = self._settings.sample
        return bool(sample.prompts) and (not self._state.step or self._is_due(sample.every))

    def _is_due(self, every: int) -> bool:
        return self.is_finished or (every > 0 and self._state.step % every == 0)

    def step(self, poll: Callable[[], Sequence[Action | int]] = list) -> list[Event]:
        """Make one step, and return its events. Every rank must call this.

        `poll` is called after the update. It returns the actions that this rank was asked for, and the numbers of the
        signals that it has caught. All ranks obey each of those.
        """
        run = self._run
        started = time.perf_counter()
        updates = run.objective.updates(run.examples, self._state.step + 1)
        metrics = self._stepper.train(updates)
        step = self._state.step
        collect_on_schedule(step)
        asked = [request for requests in run.world.ranks.all_gather_object(poll()) for request in requests]
        metrics |= {
            "seconds": time.perf_counter() - started,
            "parallel": self._state.strategy.name,
            "ranks": run.world.ranks.size,
            "kernels": choices.in_use(TORCH_DTYPES[self._settings.dtype], run.world.device),
        }
        losses = self._validation_losses
        if self._settings.validation.count and self._is_due(self._settings.validation.every):
            with self._state.for_evaluation():
                losses[step] = metrics["validation_loss"] = self._stepper.validate(run.examples.for_validation())

        stop = None if self.is_finished else _stop_error(asked, step)
        samples = self.samples_are_due or ("sample" in asked and bool(self._settings.sample.prompts))
        # An adapter is small, so one that may look good is always saved.
        is_notable = self._settings.trains_adapter and (samples or step == best_step_in(losses))
        saves = bool(stop) or "save" in asked or is_notable or self._is_due(self._settings.checkpoint.every)

        events: list[Event] = [Stepped(step, metrics, sum(len(batch) for _, batch in updates), losses, saves)]
        if saves:
            events.append(SaveDue(step))
        if samples and not stop:  # Generating needs memory that a step does not, so it comes after the save.
            events.append(SamplesDue(step))
        return [*events, StepEnded(step, stop)]


def _stop_error(asked: Sequence[Action | int], step: int) -> StoppedError | None:
    detail = f"step {step} is saved, and the same command resumes"
    if signals := [request for request in asked if isinstance(request, int)]:
        return StoppedError(max(signals), detail)
    return StopRequestedError(detail) if "stop" in asked else None
