"""Sending a run's progress to TensorBoard and Weights & Biases. Their failures never end training."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from PIL import Image

from diffloom.errors import describe
from diffloom.io.logs import log
from diffloom.training.run.folder import RunFolder
from diffloom.training.settings import Settings

Pictures = Sequence[tuple[str, Image.Image]]


class _Tracker(Protocol):
    def write(self, step: int, numbers: Mapping[str, float], images: Pictures) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, run: RunFolder, settings: Settings, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides the steps that a killed run had logged after its last checkpoint.
        self._writer = SummaryWriter(
            str(run.path / "logs" / "tensorboard"), purge_step=step and step + 1, flush_secs=10
        )

    def write(self, step: int, numbers: Mapping[str, float], images: Pictures) -> None:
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

    def write(self, step: int, numbers: Mapping[str, float], images: Pictures) -> None:
        samples = {"samples": [self._image(image, caption=prompt) for prompt, image in images]} if images else {}
        self._run.log({**numbers, **samples}, step=step, commit=True)

    def close(self) -> None:
        self._run.finish()


class Trackers:
    def __init__(self, run: RunFolder, settings: Settings, step: int) -> None:
        self._trackers: dict[str, _Tracker] = {}
        kinds: dict[str, Any] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}
        for name in dict.fromkeys(settings.tracking.to):
            if tracker := self._attempt(name, kinds[name], run, settings, step):
                self._trackers[name] = tracker

    def write(self, row: Mapping[str, object], images: Pictures) -> None:
        numbers = {name: value for name, value in row.items() if isinstance(value, float)}
        for name, tracker in list(self._trackers.items()):
            self._attempt(name, tracker.write, row["step"], numbers, images)

    def close(self) -> None:
        for name, tracker in list(self._trackers.items()):
            self._attempt(name, tracker.close)

    def _attempt(self, name: str, action: Callable[..., object], *arguments: object) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            log.warning("%s failed, and training goes on without it: %s", name, describe(error))
            self._trackers.pop(name, None)
            return None
