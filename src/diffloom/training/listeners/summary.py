"""The listener that writes `summary.png`: a run's loss curves, above its samples by prompt and step."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from diffloom.errors import InputError
from diffloom.evaluation.sheet import sheet_of
from diffloom.io.libraries import MissingLibraryError, require_library
from diffloom.io.logs import log
from diffloom.io.storage import atomically
from diffloom.loras.saved import validation_losses
from diffloom.media.encoding import read_record
from diffloom.training.events import Event, Sampled, Saved, StepEnded, best_step_in
from diffloom.training.run.folder import RunFolder

_MAX_COLUMNS = 8
_CELL = 224
_WIDTH = 900
_HEIGHT = 320
_DPI = 100


class SummaryWriter:
    """Writes `summary.png` at the end of each step that saved a checkpoint or generated samples."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._is_stale = False

    def __call__(self, event: Event) -> None:
        if isinstance(event, Saved | Sampled):
            self._is_stale = True
        elif isinstance(event, StepEnded) and self._is_stale:
            write_summary(self._folder, event.step)
            self._is_stale = False


def write_summary(run: RunFolder, step: int) -> None:
    """Write `summary.png` from the run's metrics, and from its samples up to `step`."""
    held_out = validation_losses(run.path)
    best = best_step_in(held_out)
    rows = _sample_rows(run, step, best)
    sheet = sheet_of(rows, _CELL, _WIDTH) if rows else Image.new("RGB", (_WIDTH, 0))
    try:
        require_library("matplotlib")
        top = _curves(list(run.metrics()), held_out, best, sheet.width)
    except MissingLibraryError as error:
        top = _notice(str(error), sheet.width)
    summary = Image.new("RGB", (max(top.width, sheet.width), top.height + sheet.height), "white")
    summary.paste(top)
    summary.paste(sheet, (0, top.height))
    with atomically(run.path / "summary.png") as partial:
        summary.save(partial, "PNG", compress_level=3)


@functools.cache
def _notice(reason: str, width: int) -> Image.Image:
    """Render the reason why there are no loss curves as an image, and log it.

    The cache keeps it from being logged at each save.
    """
    log.warning("summary.png has no curves: %s", reason)
    notice = Image.new("RGB", (width, 40), "white")
    ImageDraw.Draw(notice).text((12, 12), reason, "black")
    return notice


def _sample_rows(run: RunFolder, last: int, best: int | None) -> list[Any]:
    """Return a row of labelled samples for each prompt.

    The prompts come from the images' metadata, since they may have changed when the run resumed.
    """
    found: dict[tuple[str, int], dict[int, Path]] = defaultdict(dict)
    for path in sorted(run.samples.glob("step-*.png")):
        with suppress(InputError):  # A damaged sample is no reason to end a run.
            record = read_record(path)
            if record and record.get("training_step", last + 1) <= last:
                found[record["prompt"], record["seed"]][record["training_step"]] = path
    steps = sorted({step for images in found.values() for step in images})
    if len(steps) > _MAX_COLUMNS:
        spread = np.linspace(0, len(steps) - 1, _MAX_COLUMNS - 1).round().astype(int)
        steps = sorted({steps[index] for index in spread} | {step for step in steps if step == best})
    labels = {step: f"step {step}, best" if step == best else f"step {step}" for step in steps}
    return [
        (prompt, [(images.get(step), labels[step] if step in images else "") for step in steps])
        for (prompt, _), images in found.items()
    ]


def _curves(rows: Sequence[dict[str, Any]], held_out: dict[int, float], best: int | None, width: int) -> Image.Image:
    """Plot the training loss, and any validation loss. Each has its own scale, as the former is far noisier."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(width / _DPI, _HEIGHT / _DPI), dpi=_DPI, layout="constrained")
    axes = figure.subplots(1, 2 if held_out else 1, squeeze=False, sharex=True)[0]
    steps = [row["step"] for row in rows]
    losses = [row["loss"] for row in rows]
    axes[0].plot(steps, losses, color="0.75", linewidth=0.8, marker="." if len(rows) < 20 else "", label="each step")
    if (window := len(rows) // 15) > 1:
        smooth = np.convolve(losses, np.ones(window) / window, "valid")
        axes[0].plot(steps[window - 1 :], smooth, label=f"mean of {window} steps")
        if margin := float(np.ptp(smooth)):
            axes[0].set_ylim(max(0, smooth.min() - margin), smooth.max() + margin)
    if best is not None:
        axes[1].plot(list(held_out), list(held_out.values()), ".-", color="C1")
        axes[1].plot(
            best, held_out[best], "*", color="C2", markersize=14, label=f"best: {held_out[best]:.4g} at step {best}"
        )
    for frame, title in zip(axes, ("Training loss", "Validation loss"), strict=False):
        frame.set(title=title, xlabel="step")
        frame.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        frame.legend(loc="upper right")
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
