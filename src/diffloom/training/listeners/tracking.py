"""The listener that sends metrics and samples to TensorBoard and Weights & Biases."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from PIL import Image

from diffloom.errors import describe
from diffloom.io.logs import log
from diffloom.training.events import Event, Sampled, StepEnded, Stepped
from diffloom.training.run.folder import RunFolder
from diffloom.training.settings import Settings

_Images = Sequence[tuple[str, Image.Image]]


class _TensorBoard:
    def __init__(self, run: RunFolder, settings: Settings, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides the steps that a killed run had logged after its last checkpoint.
        self._writer = SummaryWriter(
            str(run.path / "logs" / "tensorboard"), purge_step=step + 1 if step else 0, flush_secs=10
        )

    def write(self, step: int, numbers: Mapping[str, float], images: _Images) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, step)
        for index, (_, image) in enumerate(images):
            self._writer.add_image(f"sample/{index}", np.asarray(image), step, dataformats="HWC")

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, run: RunFolder, settings: Settings, step: int) -> None:
        import wandb

        self._image = wandb.Image
        self._run = wandb.init(
            project=settings.tracking.project,
            name=settings.tracking.name or run.path.resolve().name,
            id=run.id,
            resume="allow",
            dir=run.path / "logs",
            config=settings.flat(),
            allow_val_change=True,
            settings={"console": "off", "quiet": True},
        )

    def write(self, step: int, numbers: Mapping[str, float], images: _Images) -> None:
        samples = {"samples": [self._image(image, caption=prompt) for prompt, image in images]} if images else {}
        self._run.log({**numbers, **samples}, step=step, commit=True)

    def close(self) -> None:
        self._run.finish()


_Tracker = _TensorBoard | _WeightsAndBiases
_KINDS: dict[str, type[_Tracker]] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}


class Trackers:
    """Sends each step's metrics and samples to the trackers in `tracking.to`. One that fails is dropped."""

    def __init__(self, run: RunFolder, settings: Settings, step: int) -> None:
        self._trackers: dict[str, _Tracker] = {}
        self._numbers: dict[str, float] = {}
        self._images: _Images = []
        for name in dict.fromkeys(settings.tracking.to):
            with self._dropping_on_failure(name):
                self._trackers[name] = _KINDS[name](run, settings, step)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Stepped):
            self._numbers = {name: value for name, value in event.metrics.items() if isinstance(value, float)}
            self._images = []
        elif isinstance(event, Sampled):
            self._images = event.images
        # wandb takes one write for each step, and an earlier job has written the step that this one resumes from.
        elif isinstance(event, StepEnded) and (self._numbers or not event.step):
            for name, tracker in list(self._trackers.items()):
                with self._dropping_on_failure(name):
                    tracker.write(event.step, self._numbers, self._images)

    def close(self) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._dropping_on_failure(name):
                tracker.close()

    @contextmanager
    def _dropping_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("%s failed, and training continues without it: %s", name, describe(error))
            self._trackers.pop(name, None)
