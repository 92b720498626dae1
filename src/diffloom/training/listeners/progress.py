"""The listener that shows a run's progress."""

from tqdm import tqdm

from diffloom.io.logs import log
from diffloom.training.events import Event, Saved, Stepped, best_step_in


class Progress:
    """Updates the progress bar at each step, and logs the losses at each save and each validation."""

    def __init__(self, bar: tqdm) -> None:
        self._bar = bar
        self._losses = ""

    def __call__(self, event: Event) -> None:
        if isinstance(event, Stepped):
            self._losses = _describe_losses(event)
            speed = event.examples / event.metrics["seconds"]
            self._bar.set_postfix_str(f"{self._losses}, {speed:.3g} images/s", refresh=False)
            self._bar.update()
            if "validation_loss" in event.metrics and not event.will_save:
                log.info("step %d: %s", event.step, self._losses)
        elif isinstance(event, Saved):
            log.info("step %d: %s, checkpoint saved", event.step, self._losses)


def _describe_losses(event: Stepped) -> str:
    text = f"loss {event.metrics['loss']:.4g}"
    losses = event.validation_losses
    if best := best_step_in(losses):
        text += f", validation loss {losses[max(losses)]:.4g} (best {losses[best]:.4g} at step {best})"
    return text
