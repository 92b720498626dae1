"""The report of `diffloom data`, which shows a dataset as training will see it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from diffloom.data.buckets import Crop
from diffloom.data.dataset import Sample
from diffloom.data.duplicates import near_duplicates
from diffloom.data.layouts import Findings
from diffloom.errors import InputError, some_of
from diffloom.io.storage import filling

Cropper = Callable[[Sample], Crop]
_MAX_ON_SHEET = 96
_CELL_SIDE = 224
_MAX_LINES = 30


def describe_dataset(
    samples: Sequence[Sample], findings: Findings, resolution: int, crop: Cropper, cut_off: dict[str, list[str]]
) -> dict[str, Any]:
    """Return the dataset report of `diffloom data` as JSON data.

    `cut_off` has, for each tokenizer, the images whose captions it truncates.
    """
    buckets = [crop(sample).size for sample in samples]
    enlarged = [
        sample.name
        for sample, (width, height) in zip(samples, buckets, strict=True)
        if sample.size[0] < width or sample.size[1] < height
    ]
    names_by_digest = defaultdict(list)
    for sample in samples:
        names_by_digest[sample.digest].append(sample.name)
    return {
        "samples": [
            {
                "image": sample.name,
                "caption": sample.caption,
                "width": sample.size[0],
                "height": sample.size[1],
                "repeats": sample.repeats,
                **({"frames": sample.frames, "windows": len(sample.windows())} if sample.playback else {}),
                **{
                    role: other.name
                    for role, other in (("reference", sample.reference), ("mask", sample.mask))
                    if other
                },
            }
            for sample in samples
        ],
        "problems": findings.problems + findings.notes,
        "information": findings.information,
        "missing_captions": sum(not sample.caption for sample in samples),
        "cut_off_captions": cut_off,
        "resolution": resolution,
        "buckets": {f"{width}x{height}": count for (width, height), count in sorted(Counter(buckets).items())},
        "enlarged": len(enlarged),
        "enlarged_images": enlarged,
        "stray_captions": findings.stray_captions,
        "duplicates": [names for names in names_by_digest.values() if len(names) > 1],
        "near_duplicates": near_duplicates(samples),
    }


def as_text(report: dict[str, Any]) -> str:
    """Format the result of `describe_dataset` for the terminal."""
    samples = report["samples"]
    distinct = {sample["caption"] for sample in samples} - {""}
    sizes = {sample["image"]: "{width}x{height}".format(**sample) for sample in samples}
    uses = sum(sample["repeats"] * sample.get("windows", 1) for sample in samples)
    lines = [
        f"images: {len(samples)} ({uses} an epoch, with repeats)",
        *_video_lines(samples),
        f"captions: {len(samples) - report['missing_captions']}, of which {len(distinct)} distinct",
        *(
            f"cut off by {name}: {len(images)} ({some_of(images)})"
            for name, images in report["cut_off_captions"].items()
            if images
        ),
        f"buckets at resolution {report['resolution']}:",
        *(f"  {size}: {count}" for size, count in report["buckets"].items()),
        f"enlarged to fill their bucket: {report['enlarged']}",
        *_indented_list([f"{name} ({sizes[name]})" for name in report["enlarged_images"]]),
        f"captions without an image: {len(report['stray_captions'])}",
        *_indented_list(report["stray_captions"]),
        f"duplicates: {len(report['duplicates'])}",
        *(f"  {' = '.join(names)}" for names in report["duplicates"]),
        f"near-duplicates: {len(report['near_duplicates'])}",
        *_indented_list([" ≈ ".join(names) for names in report["near_duplicates"]]),
        *report["information"],
        f"problems: {len(report['problems'])}",
        *(f"  {problem}" for problem in report["problems"]),
    ]
    return "\n".join(lines)


def _video_lines(samples: Sequence[dict[str, Any]]) -> list[str]:
    windows = defaultdict(list)
    for sample in samples:
        if "frames" in sample:
            windows[sample["frames"]].append(sample["windows"])
    return [
        f"  {len(counts)} video(s) give {sum(counts)} window(s) of {frames} frames"
        for frames, counts in sorted(windows.items())
    ]


def _indented_list(items: Sequence[str]) -> list[str]:
    more = [f"and {len(items) - _MAX_LINES} more, which --json lists"] if len(items) > _MAX_LINES else []
    return [f"  {item}" for item in (*items[:_MAX_LINES], *more)]


def export_samples(samples: Sequence[Sample], folder: Path) -> None:
    """Write each sample into a new folder as a numbered PNG file, with its caption in a text file."""
    if videos := [sample.name for sample in samples if sample.playback]:
        raise InputError.about("$export writes images, but {name} is a video; leave out $export", name=videos[0])
    with filling(folder) as partial:
        for number, sample in enumerate(samples):
            sample.image().save(partial / f"{number:05}.png")
            (partial / f"{number:05}.txt").write_text(sample.caption, encoding="utf-8")


def crops_with_captions(samples: Sequence[Sample], crop: Cropper) -> Iterator[tuple[Image.Image, str]]:
    """Yield a labelled centre crop of each sample for a contact sheet, or of evenly spaced ones if there are many."""
    for sample in samples[:: -(-len(samples) // _MAX_ON_SHEET)]:
        image = crop(sample).of(sample.image())
        label = f"{sample.name[-20:]} {image.width}x{image.height}\n{sample.caption or '(no caption)'}"
        yield ImageOps.contain(image, (_CELL_SIDE, _CELL_SIDE), Image.Resampling.LANCZOS), label
