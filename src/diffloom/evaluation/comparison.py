"""Measuring how much the images in some folders differ from those with the same prompt and seed in a first folder."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from skimage.metrics import mean_squared_error, structural_similarity

from diffloom.errors import InputError, some_of
from diffloom.evaluation.columns import differing_settings, labels_of, read_columns
from diffloom.evaluation.sheet import Cell, render_sheet
from diffloom.io.logs import progress_bar
from diffloom.media.records import changed_files
from diffloom.media.videos import frames_in

Similarity = Callable[[Image.Image, Image.Image], float]
"""A function that scores how alike two images are, from 0 for unrelated to 1 for the same."""


class Comparison:
    """The pairs of images with the same prompt and seed, one from the first column and one from another.

    The constructor reads only the images' records, and refuses folders that have nothing to compare.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self._unpaired: list[Path] = []
        self._columns = [column for folder in folders for column in read_columns(folder, self._unpaired)]
        first, *others = self._columns
        if not others:
            raise InputError(f"{folders[0]} has each prompt and seed only once; give a second folder")
        for other in others:
            if first.images.keys().isdisjoint(other.images):
                raise InputError(
                    f"no image in {first.folder} has the prompt and seed of one in {other.folder}; "
                    "generate both with the same prompts and seed"
                )
        self._pairs = [
            (number, image, other.images[key])
            for number, other in enumerate(others, 1)
            for key, image in first.images.items()
            if key in other.images
        ]
        paired = {image.path for _, *images in self._pairs for image in images}
        self._unpaired += [path for column in self._columns for path, _ in column.images.values() if path not in paired]

    def report(self, dino: Similarity | None = None) -> dict[str, Any]:
        """Measure every pair, and return the report, with the worst pairs first. A PSNR of None means identical."""
        pairs = []
        settings: dict[str, Any] = {}
        files: dict[str, None] = {}
        with progress_bar("comparing", len(self._pairs), unit="pair") as bar:
            for number, (first, ours), (second, theirs) in self._pairs:
                pair = {
                    "prompt": ours["prompt"],
                    "seed": ours["seed"],
                    "a": str(first),
                    "b": str(second),
                    "column": number,
                }
                pairs.append(pair | measure(first, second, dino))
                settings |= {name: [ours.get(name), theirs.get(name)] for name in differing_settings([ours, theirs])}
                files |= dict.fromkeys(changed_files(ours, theirs))
                bar.update()
        columns = [
            {"label": label, "folder": str(column.folder)}
            | (_summary([pair for pair in pairs if pair["column"] == number]) if number else {})
            for number, (column, label) in enumerate(zip(self._columns, labels_of(self._columns), strict=True))
        ]
        return {
            **_summary(pairs),
            "columns": columns,
            "changed_settings": settings,
            "changed_files": list(files),
            "pairs": sorted(pairs, key=lambda pair: -pair["mse"]),
            "unpaired": [str(path) for path in self._unpaired],
        }

    def save_sheet(self, report: dict[str, Any], worst: int, path: Path) -> None:
        """Save a contact sheet with a row for each of the `worst` prompts and seeds whose images differ most."""
        scores = {
            (pair["prompt"], pair["seed"], pair["column"]): "identical"
            if pair["psnr"] is None
            else f"{pair['psnr']:.1f} dB"
            for pair in report["pairs"]
        }
        rows = []
        for prompt, seed in list(dict.fromkeys(key[:2] for key in scores))[:worst]:
            cells: list[Cell] = []
            for number, column in enumerate(self._columns):
                caption = f"{report['columns'][number]['label']}\n{scores.get((prompt, seed, number), '')}".rstrip()
                image = column.images.get((prompt, seed))
                cells.append((image.path, caption) if image else (None, ""))
            rows.append((f"{prompt} (seed {seed})", cells))
        render_sheet(rows, path)


def _summary(pairs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Combine several pairs' scores: their means, the PSNR of the mean error, and the largest difference."""
    means = {
        name: statistics.fmean(pair[name] for pair in pairs) for name in ("mse", "ssim", "dino") if name in pairs[0]
    }
    return means | {
        "psnr": _psnr(means["mse"]),
        "largest_difference": max(pair["largest_difference"] for pair in pairs),
    }


def measure(first: Path, second: Path, dino: Similarity | None = None) -> dict[str, Any]:
    """Score how much two images or videos differ: MSE, PSNR, SSIM and the largest difference in any value.

    For videos, the scores are the means over the frames.
    """
    by_frame = []
    for images in itertools.zip_longest(_read_frames(first), _read_frames(second)):
        if None in images:
            raise InputError(
                f"{first} and {second} have different lengths; generate both with the same number of frames"
            )
        if images[0].size != images[1].size:
            raise InputError(f"{first} and {second} have different sizes; generate both at the same size")
        ours, theirs = map(np.asarray, images)
        scores = {
            "mse": float(mean_squared_error(ours, theirs)),
            "ssim": float(structural_similarity(ours, theirs, channel_axis=-1, data_range=255)),
            "largest_difference": int(np.abs(ours.astype(np.int16) - theirs).max()),
        }
        by_frame.append(scores | ({"dino": dino(*images)} if dino else {}))
    return _summary(by_frame)


def _read_frames(path: Path) -> Iterator[Image.Image]:
    try:
        yield from frames_in(path)
    except (OSError, EOFError, ValueError, SyntaxError) as error:
        raise InputError(f"{path} is cut off or damaged ({error}); remove it or generate it again") from None


def _psnr(mse: float) -> float | None:
    return 10 * math.log10(255**2 / mse) if mse else None


def _scores_as_text(scores: dict[str, Any]) -> str:
    if scores["psnr"] is None:
        return "identical"
    dino = f", DINOv2 {scores['dino']:.4f}" if "dino" in scores else ""
    return f"PSNR {scores['psnr']:.1f} dB, SSIM {scores['ssim']:.4f}{dino}, at most {scores['largest_difference']}/255"


def as_text(report: dict[str, Any], worst: int) -> str:
    """Format a comparison's report for the terminal, listing at most `worst` pairs."""
    lines = [f"{len(report['pairs'])} pair(s): {_scores_as_text(report)}"]
    first, *others = report["columns"]
    if len(others) > 1:
        lines += [f"against {first['label']}:", *(f"  {other['label']}: {_scores_as_text(other)}" for other in others)]
    else:
        lines += [f"changed {name}: {ours} to {theirs}" for name, (ours, theirs) in report["changed_settings"].items()]
    lines += [f"{name} has changed between them" for name in report["changed_files"]]
    if shown := [pair for pair in report["pairs"][:worst] if pair["mse"]]:
        lines.append("worst:")
        lines += [
            f"  {pair['b']} (seed {pair['seed']}, {pair['prompt'][:60]!r}): {_scores_as_text(pair)}" for pair in shown
        ]
    if unpaired := report["unpaired"]:
        lines.append(f"{len(unpaired)} image(s) have no partner: {some_of(unpaired)}")
    return "\n".join(lines)
