"""The `diffloom data` command."""

import functools
from pathlib import Path
from typing import Any

import click

from diffloom.cli.common import model_options, reporting, require_new_sheet
from diffloom.commands.keywords import model_choice
from diffloom.errors import InputError, some_of
from diffloom.io.storage import require_new_folder
from diffloom.options import MAX_FRAMES, MAX_SIDE
from diffloom.runtime.importing import import_name

# What the report assumes without a model.
_RESOLUTION = 512
_STRIDE = 64
_MULTIPLE = 8
_FPS = 16
_SHEET_COLUMNS = 6


@click.command()
@click.argument("dataset", metavar="DATA")
@click.option(
    "--model", metavar="MODEL", help="Use this model's resolution and stride, and find captions that it cuts off."
)
@click.option("--resolution", type=click.IntRange(1, MAX_SIDE), help=f"[default: the model's, or {_RESOLUTION}]")
@click.option("--caption-column", metavar="NAME", help="The column of captions, if a table has several likely ones.")
@click.option("--image-column", metavar="NAME", help="The column of images, if a Parquet file has several.")
@click.option("--references", metavar="NAME", help="The folder or column of an edit's source images.")
@click.option(
    "--frames",
    type=click.IntRange(1, MAX_FRAMES),
    multiple=True,
    metavar="N",
    help="With a video model, one of the lengths in data.frames; repeatable.  [default: 1 and 33]",
)
@click.option("--masks", is_flag=True, help="Check the masks that data.masks would use.")
@click.option("--export", metavar="DIR", help="Write each image as the trainer reads it, with its caption.")
@click.option("--sheet", metavar="FILE.png", help="Save a contact sheet of the crops with their captions.")
@model_options
@reporting
def data(
    dataset: str, resolution: int | None, frames: tuple[int, ...], export: str | None, sheet: str | None, **options: Any
) -> Any:
    """Check DATA and report its images, captions, buckets and problems as training would see them."""
    from diffloom.data import report
    from diffloom.data.buckets import BucketGrid
    from diffloom.data.dataset import Sample, scan_dataset
    from diffloom.data.layouts import Reading
    from diffloom.data.videos import usual_frames
    from diffloom.evaluation.sheet import render_sheet
    from diffloom.interop.a1111.prompt_syntax import has_tags
    from diffloom.interop.trainers.datasets.entries import find_entries
    from diffloom.interop.trainers.datasets.files import is_dataset_file
    from diffloom.interop.trainers.datasets.subsets import ImpliedSettings, implied_settings

    choice = model_choice(options)
    if export:
        require_new_folder(Path(export))
    if sheet:
        require_new_sheet(sheet)
    implied = implied_settings(dataset) if is_dataset_file(dataset) else ImpliedSettings()
    asked = implied.values
    options["references"] = options["references"] or asked.get("data.references")
    options["masks"] = options["masks"] or "data.masks" in asked
    model = import_name("diffloom.assembly.model:Model").open(choice, weights=False) if choice.name else None
    space = model.latent_space if model else None
    if space and space.is_video:
        options |= {
            "frames": sorted(frames) or asked.get("data.frames") or usual_frames(space.native_frames),
            "fps": asked.get("data.fps") or space.fps or _FPS,
            "windows": asked.get("data.windows"),
        }
    elif not model and "data.frames" in asked:
        options |= {"frames": sorted(frames) or asked["data.frames"], "fps": _FPS}
    elif frames:
        raise InputError.about("$frames is for videos; name a video model with $model, or leave it out")
    samples, findings = scan_dataset(dataset, Reading(**options), find_entries)
    refusals = [implied.unsupported, *implied.conflicts.values()]
    findings.notes += [f"`train` will refuse this: {message}" for message in refusals if message]
    if tagged := [sample.name for sample in samples if has_tags(sample.caption)]:
        findings.notes.append(f"`train` will refuse the tags such as <lora:…> in the captions of {some_of(tagged)}")
    resolution = resolution or asked.get("resolution") or (space.native_side if space else _RESOLUTION)
    if isinstance(resolution, list):
        findings.information.append(
            f"it is trained at the resolutions {resolution}, and this report is for the largest"
        )
        resolution = resolution[-1]
    need_trigger = [sample.name for sample in samples if "[trigger]" in sample.caption]
    if need_trigger and not asked.get("data.trigger"):
        findings.information.append(f"`train` will need data.trigger for the [trigger] in {some_of(need_trigger)}")
    grid = BucketGrid(
        stride=space.stride if space else _STRIDE,
        multiple=space.multiple if space else _MULTIPLE,
        keeps_shape=asked.get("data.buckets", True),
        enlarges=asked.get("data.enlarge", True),
    )
    crop = functools.partial(Sample.crop, resolution=resolution, grid=grid)
    truncates = model and not all(encoder.joins_chunks for encoder in model.family.text_encoders)
    cut_off = model.cut_off(samples) if model and truncates else {}
    result = report.describe_dataset(samples, findings, resolution, crop, cut_off)
    if export:
        report.export_samples(samples, Path(export))
    if sheet:
        cells = list(report.crops_with_captions(samples, crop))
        render_sheet(
            [("", cells[start : start + _SHEET_COLUMNS]) for start in range(0, len(cells), _SHEET_COLUMNS)], Path(sheet)
        )
    return result, report.as_text(result)
