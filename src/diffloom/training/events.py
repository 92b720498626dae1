"""The events that a `Trainer` emits, and how they reach its listeners."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from diffloom.errors import StoppedError


@dataclass(frozen=True)
class Event:
    """Something that has happened, or is due, at a step of a run. Every rank gets the same kinds in the same order."""

    step: int


@dataclass(frozen=True)
class Stepped(Event):
    """The weights have been updated."""

    metrics: dict[str, Any]
    """The step's line of `metrics.jsonl`."""
    examples: int
    """How many examples the step trained on, over all ranks."""
    validation_losses: Mapping[int, float]
    """Every validation loss so far, by step."""
    will_save: bool


class SaveDue(Event):
    """A checkpoint should be saved now."""


class Saved(Event):
    """A checkpoint has been saved."""


class SamplesDue(Event):
    """The sample prompts should be generated now."""


@dataclass(frozen=True)
class Sampled(Event):
    """The sample prompts have been generated."""

    images: Sequence[tuple[str, Image.Image]]
    """Each prompt with its image, or with an overview of its video."""


@dataclass(frozen=True)
class StepEnded(Event):
    """Everything that belongs to a step has been done. It is the step's last event."""

    stop: StoppedError | None = None
    """The error that ends the run here, if a signal or a caller asked for that."""


Listener = Callable[[Event], Event | None]
"""Reacts to the events that concern it. It may return a further event, which says what it has done."""


def publish(events: Iterable[Event], listeners: Sequence[Listener]) -> None:
    """Pass each event to each listener, in order. An event that a listener returns is published at once."""
    for event in events:
        for listener in listeners:
            if further := listener(event):
                publish([further], listeners)


def best_step_in(validation_losses: Mapping[int, float]) -> int | None:
    """Return the step with the lowest validation loss, or None if there is none."""
    return min(validation_losses, key=validation_losses.__getitem__, default=None)
