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
_COLUMNS = 6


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
@click.option("--sheet", metavar="FILE.png", help="Draw a contact sheet of the crops with their captions.")
@model_options
@reporting
def data(dataset: str, resolution: int | None, export: str | None, sheet: str | None, **rest: Any) -> Any:
    """Check DATA and report what training would make of it."""
    from diffloom.data import report
    from diffloom.data.buckets import BucketGrid
    from diffloom.data.dataset import Sample, scan_dataset
    from diffloom.data.layouts import NETWORK_TAG, Reading
    from diffloom.data.videos import usual_frames
    from diffloom.evaluation.sheet import render_sheet
    from diffloom.interop.trainers.datasets.files import is_dataset_file
    from diffloom.interop.trainers.datasets.subsets import ImpliedSettings, implied_settings

    choice = model_choice(rest)
    if export:
        require_new_folder(Path(export))
    if sheet:
        require_new_sheet(sheet)
    implied = implied_settings(dataset) if is_dataset_file(dataset) else ImpliedSettings()
    asked = implied.values
    rest["references"], rest["masks"] = (
        rest["references"] or asked.get("data.references"),
        rest["masks"] or "data.masks" in asked,
    )
    model = import_name("diffloom.assembly.model:Model").open(choice, weights=False) if choice.name else None
    frames = rest.pop("frames")
    if model and model.latent_space.is_video:
        rest |= {
            "frames": sorted(frames) or asked.get("data.frames") or usual_frames(model.latent_space.native_frames),
            "fps": asked.get("data.fps") or model.latent_space.fps,
            "windows": asked.get("data.windows"),
        }
    elif not model and "data.frames" in asked:
        rest |= {"frames": sorted(frames) or asked["data.frames"], "fps": _FPS}
    elif frames:
        raise InputError("--frames is for clips; name a video model with --model, or leave it out")
    samples, findings = scan_dataset(dataset, Reading(**rest))
    findings.notes += [
        f"`train` will refuse this: {each}" for each in (implied.unsupported, *implied.conflicts.values()) if each
    ]
    if isinstance(sides := asked.get("resolution"), list) and not resolution:
        findings.information.append(f"it is trained at the resolutions {sides}, and this report is for the largest")
    resolution = resolution or (sides[-1] if isinstance(sides, list) else sides)
    native = model.latent_space.native_side if model else _RESOLUTION
    stride = model.latent_space.stride if model else _STRIDE
    multiple = model.latent_space.multiple if model else _MULTIPLE
    grid = BucketGrid(stride, multiple, asked.get("data.buckets", True), asked.get("data.enlarge", True))
    crop = functools.partial(Sample.crop, resolution=resolution or native, grid=grid)
    if tagged := [each.name for each in samples if NETWORK_TAG.search(each.caption)]:
        findings.notes.append(f"`train` will refuse the tags such as <lora:…> in the captions of {some_of(tagged)}")
    if not asked.get("data.trigger") and (marked := [each.name for each in samples if "[trigger]" in each.caption]):
        findings.information.append(f"`train` will need data.trigger for the [trigger] in {some_of(marked)}")
    reads_all = not model or all(encoder.joins_chunks for encoder in model.family.text_encoders)
    cut_off = model.cut_off(samples) if model and not reads_all else {}
    result = report.describe_dataset(samples, findings, resolution or native, crop, cut_off)
    if export:
        report.export_samples(samples, Path(export))
    if sheet:
        cells = list(report.crops_with_captions(samples, crop))
        render_sheet([("", cells[start : start + _COLUMNS]) for start in range(0, len(cells), _COLUMNS)], Path(sheet))
    return result, report.as_text(result)
