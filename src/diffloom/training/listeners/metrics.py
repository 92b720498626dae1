"""The listener that writes `metrics.jsonl`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from diffloom.training.events import Event, Stepped
from diffloom.training.run.folder import RunFolder

OnStep = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class MetricsWriter:
    """Appends each step's metrics to the run's file, and passes them to the caller's `on_step`."""

    folder: RunFolder
    on_step: OnStep | None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Stepped):
            # A checkpoint must never be ahead of the metrics, even after a power cut.
            self.folder.append_metrics(event.metrics, sync=event.will_save)
            if self.on_step:
                self.on_step(dict(event.metrics))
