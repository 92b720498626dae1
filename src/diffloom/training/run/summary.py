"""`summary.png`: a run's curves, above its samples by prompt and step."""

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
from diffloom.io.saved_adapters import validation_losses
from diffloom.io.storage import atomically
from diffloom.media.encoding import read_record
from diffloom.training.run.folder import RunFolder

_MOST_COLUMNS, _CELL, _WIDTH, _HEIGHT, _DPI = 8, 224, 900, 320, 100


def write_summary(run: RunFolder, step: int) -> None:
    held_out = validation_losses(run.path)
    best = min(held_out, key=held_out.__getitem__, default=None)
    parts = [sheet_of(rows, _CELL, _WIDTH)] if (rows := _sample_rows(run, step, best)) else []
    width = parts[0].width if parts else _WIDTH
    try:
        require_library("matplotlib")
    except MissingLibraryError as error:
        parts.insert(0, _notice(str(error), width))
    else:
        parts.insert(0, _curves(list(run.metrics()), held_out, best, width))
    summary = Image.new("RGB", (max(each.width for each in parts), sum(each.height for each in parts)), "white")
    for part, top in zip(parts, (0, parts[0].height), strict=False):
        summary.paste(part, (0, top))
    with atomically(run.path / "summary.png") as partial:
        summary.save(partial, "PNG", compress_level=3)


@functools.cache
def _notice(reason: str, width: int) -> Image.Image:
    """Return a line of text in place of the curves, and log it. The cache keeps it from being logged at each save."""
    log.warning("summary.png has no curves: %s", reason)
    notice = Image.new("RGB", (width, 40), "white")
    ImageDraw.Draw(notice).text((12, 12), reason, "black")
    return notice


def _sample_rows(run: RunFolder, last: int, best: int | None) -> list[Any]:
    """Prompts come from the images' records, since they may have changed when the run resumed."""
    found: dict[tuple[str, int], dict[int, Path]] = defaultdict(dict)
    for path in sorted(run.samples.glob("step-*.png")):
        with suppress(InputError):  # A damaged sample is no reason to end a run.
            if (record := read_record(path)) and record.get("training_step", last + 1) <= last:
                found[record["prompt"], record["seed"]][record["training_step"]] = path
    steps = sorted({step for images in found.values() for step in images})
    if len(steps) > _MOST_COLUMNS:
        spread = np.linspace(0, len(steps) - 1, _MOST_COLUMNS - 1).round().astype(int)
        steps = sorted({steps[index] for index in spread} | {step for step in steps if step == best})
    labels = {step: f"step {step}" + ", best" * (step == best) for step in steps}
    return [
        (prompt, [(images.get(step), labels[step] * (step in images)) for step in steps])
        for (prompt, _), images in found.items()
    ]


def _curves(rows: Sequence[dict[str, Any]], held_out: dict[int, float], best: int | None, width: int) -> Image.Image:
    """Each curve has its own scale, as the training loss is far noisier than the validation loss ever moves."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(width / _DPI, _HEIGHT / _DPI), dpi=_DPI, layout="constrained")
    axes = figure.subplots(1, 1 + bool(held_out), squeeze=False, sharex=True)[0]
    steps, losses = [row["step"] for row in rows], [row["loss"] for row in rows]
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
    (canvas := FigureCanvasAgg(figure)).draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
