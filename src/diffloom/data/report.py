"""Showing a dataset as the trainer will see it."""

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
MOST_ON_SHEET = 96
_CELL, _MOST_LINES = 224, 30


def describe_dataset(
    samples: Sequence[Sample], findings: Findings, resolution: int, crop: Cropper, cut_off: dict[str, list[str]]
) -> dict[str, Any]:
    buckets = [crop(sample).size for sample in samples]
    sizes = zip(samples, buckets, strict=True)
    enlarged = [each.name for each, (width, height) in sizes if each.size[0] < width or each.size[1] < height]
    twins = defaultdict(list)
    for sample in samples:
        twins[sample.digest].append(sample.name)
    return {
        "samples": [
            {
                "image": each.name,
                "caption": each.caption,
                "width": each.size[0],
                "height": each.size[1],
                "repeats": each.repeats,
                **({"frames": each.frames, "windows": len(each.windows())} if each.playback else {}),
                **{role: own.name for role, own in (("reference", each.reference), ("mask", each.mask)) if own},
            }
            for each in samples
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
        "duplicates": [names for names in twins.values() if len(names) > 1],
        "near_duplicates": near_duplicates(samples),
    }


def as_text(report: dict[str, Any]) -> str:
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
        *_some_lines([f"{name} ({sizes[name]})" for name in report["enlarged_images"]]),
        f"captions without an image: {len(report['stray_captions'])}",
        *_some_lines(report["stray_captions"]),
        f"duplicates: {len(report['duplicates'])}",
        *(f"  {' = '.join(names)}" for names in report["duplicates"]),
        f"near-duplicates: {len(report['near_duplicates'])}",
        *_some_lines([" ≈ ".join(names) for names in report["near_duplicates"]]),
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


def _some_lines(items: Sequence[str]) -> list[str]:
    more = [f"and {len(items) - _MOST_LINES} more, which --json lists"] * (len(items) > _MOST_LINES)
    return [f"  {item}" for item in (*items[:_MOST_LINES], *more)]


def export_samples(samples: Sequence[Sample], folder: Path) -> None:
    if clip := next((each for each in samples if each.playback), None):
        raise InputError(f"--export writes images, but {clip.name} is a clip; leave out --export")
    with filling(folder) as partial:
        for number, sample in enumerate(samples):
            sample.image().save(partial / f"{number:05}.png")
            (partial / f"{number:05}.txt").write_text(sample.caption, encoding="utf-8")


def crops_with_captions(samples: Sequence[Sample], crop: Cropper) -> Iterator[tuple[Image.Image, str]]:
    """Yield centre crops for a sheet. A large set is sampled from all over."""
    for sample in samples[:: -(-len(samples) // MOST_ON_SHEET)]:
        image = crop(sample).of(sample.image())
        label = f"{sample.name[-20:]} {image.width}x{image.height}\n{sample.caption or '(no caption)'}"
        yield ImageOps.contain(image, (_CELL, _CELL), Image.Resampling.LANCZOS), label
