"""How far the images of one folder are from those of others, pair by pair."""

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
from diffloom.evaluation.columns import Picture, labels_of, read_columns, settings_in
from diffloom.evaluation.sheet import Cell, render_sheet
from diffloom.io.logs import progress_bar
from diffloom.media.records import changed_files
from diffloom.media.videos import frames_in

Similarity = Callable[[Image.Image, Image.Image], float]


class Comparison:
    """Each further column's images, paired with the first's by their records. Pixels are read only for the report."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._unpaired: list[Path] = []
        self._columns = first, *others = [each for folder in folders for each in read_columns(folder, self._unpaired)]
        if not others:
            raise InputError(f"{folders[0]} has each prompt and seed only once; give a second folder")
        for other in (each for each in others if first.images.keys().isdisjoint(each.images)):
            raise InputError(
                f"no image in {first.folder} has the prompt and seed of one in {other.folder}; "
                "draw both with the same --seed"
            )
        self._pairs = [
            (number, key) for number, each in enumerate(others, 1) for key in first.images if key in each.images
        ]
        paired = {self._columns[index].images[key][0] for number, key in self._pairs for index in (0, number)}
        self._unpaired += [path for each in self._columns for path, _ in each.images.values() if path not in paired]

    def _images(self, number: int, key: tuple[str, int]) -> tuple[Picture, Picture]:
        return self._columns[0].images[key], self._columns[number].images[key]

    def report(self, dino: Similarity | None = None) -> dict[str, Any]:
        """The pairs come worst first. A PSNR of None means identical images."""
        pairs, changed, files = [], dict[str, Any](), dict[str, None]()
        with progress_bar("comparing", len(self._pairs), unit="pair") as bar:
            for number, key in self._pairs:
                (first, ours), (second, theirs) = self._images(number, key)
                pair = {"prompt": key[0], "seed": key[1], "a": str(first), "b": str(second), "column": number}
                pairs.append(pair | measure(first, second, dino))
                both = {name: [ours.get(name), theirs.get(name)] for name in settings_in(ours | theirs)}
                changed |= {name: values for name, values in both.items() if values[0] != values[1]}
                files |= dict.fromkeys(changed_files(ours, theirs))
                bar.update()
        columns = [
            {"label": label, "folder": str(column.folder)}
            | (_means([each for each in pairs if each["column"] == number]) if number else {})
            for number, (column, label) in enumerate(zip(self._columns, labels_of(self._columns), strict=True))
        ]
        return {
            **_means(pairs),
            "columns": columns,
            "changed_settings": changed,
            "changed_files": list(files),
            "pairs": sorted(pairs, key=lambda pair: -pair["mse"]),
            "unpaired": [str(path) for path in self._unpaired],
        }

    def draw(self, report: dict[str, Any], worst: int, path: Path) -> None:
        """A row for each of the prompts and seeds that differ most."""
        pairs = {(pair["prompt"], pair["seed"], pair["column"]): pair for pair in report["pairs"]}
        rows = []
        for key in list(dict.fromkeys(each[:2] for each in pairs))[:worst]:
            cells: list[Cell] = []
            for number, (column, about) in enumerate(zip(self._columns, report["columns"], strict=True)):
                psnr = pairs.get((*key, number), {}).get("psnr", "")
                figure = "" if psnr == "" else "\nidentical" if psnr is None else f"\n{psnr:.1f} dB"
                cells.append((column.images[key][0], about["label"] + figure) if key in column.images else (None, ""))
            rows.append((f"{key[0]} (seed {key[1]})", cells))
        render_sheet(rows, path)


def _means(pairs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    means = {
        name: statistics.fmean(pair[name] for pair in pairs) for name in ("mse", "ssim", "dino") if name in pairs[0]
    }
    return means | {
        "psnr": _psnr(means["mse"]),
        "largest_difference": max(pair["largest_difference"] for pair in pairs),
    }


def measure(first: Path, second: Path, dino: Similarity | None = None) -> dict[str, Any]:
    """The figures of two clips are the means over their frames, and the largest difference of any."""
    by_frame = []
    for images in itertools.zip_longest(_read_frames(first), _read_frames(second)):
        if None in images:
            raise InputError(f"{first} and {second} have different lengths; draw both with the same --frames")
        if images[0].size != images[1].size:
            raise InputError(f"{first} and {second} have different sizes; draw both with the same --size")
        ours, theirs = map(np.asarray, images)
        figures = {
            "mse": float(mean_squared_error(ours, theirs)),
            "ssim": float(structural_similarity(ours, theirs, channel_axis=-1, data_range=255)),
            "largest_difference": int(np.abs(ours.astype(np.int16) - theirs).max()),
        }
        by_frame.append(figures | ({"dino": dino(*images)} if dino else {}))
    return _means(by_frame)


def _read_frames(path: Path) -> Iterator[Image.Image]:
    try:
        yield from frames_in(path)
    except (OSError, EOFError, ValueError, SyntaxError) as error:
        raise InputError(f"{path} is cut off or damaged ({error}); remove it or draw it again") from None


def _psnr(mse: float) -> float | None:
    return 10 * math.log10(255**2 / mse) if mse else None


def _figures(scores: dict[str, Any]) -> str:
    if scores["psnr"] is None:
        return "identical"
    dino = f", DINOv2 {scores['dino']:.4f}" if "dino" in scores else ""
    return f"PSNR {scores['psnr']:.1f} dB, SSIM {scores['ssim']:.4f}{dino}, at most {scores['largest_difference']}/255"


def as_text(report: dict[str, Any], worst: int) -> str:
    lines = [f"{len(report['pairs'])} pair(s): {_figures(report)}"]
    first, *others = report["columns"]
    if len(others) > 1:
        lines += [f"against {first['label']}:", *(f"  {each['label']}: {_figures(each)}" for each in others)]
    else:
        lines += [f"changed {name}: {ours} to {theirs}" for name, (ours, theirs) in report["changed_settings"].items()]
    lines += [f"{name} has changed between them" for name in report["changed_files"]]
    if shown := [pair for pair in report["pairs"][:worst] if pair["mse"]]:
        lines.append("worst:")
        lines += [f"  {pair['b']} (seed {pair['seed']}, {pair['prompt'][:60]!r}): {_figures(pair)}" for pair in shown]
    if unpaired := report["unpaired"]:
        lines.append(f"{len(unpaired)} image(s) have no partner: {some_of(unpaired)}")
    return "\n".join(lines)
