"""How far the pictures of one folder are from those of another, pair by pair."""

import math
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from skimage.metrics import mean_squared_error, structural_similarity

from diffloom.core.errors import InputError, some_of
from diffloom.core.logs import progress_bar
from diffloom.core.pictures import read_record
from diffloom.evaluation.sheet import draw_sheet

Similarity = Callable[[Image.Image, Image.Image], float]
Pictures = dict[tuple[str, int], tuple[Path, dict[str, Any]]]
"""Each file and its record, by prompt and seed."""


class Comparison:
    """The pictures of two folders, paired by their records. Pixels are read only for the report."""

    def __init__(self, first: Path, second: Path) -> None:
        self._unpaired: list[Path] = []
        ours, theirs = self._read_folder(first), self._read_folder(second)
        self._pairs = [(ours[key], theirs[key]) for key in ours if key in theirs]
        if not self._pairs:
            raise InputError(
                f"no picture in {first} has the prompt and seed of one in {second}; draw both with the same --seed"
            )
        self._unpaired += [path for key, (path, _) in (ours | theirs).items() if key not in ours or key not in theirs]

    def _read_folder(self, folder: Path) -> Pictures:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder; give one that `diffloom generate` wrote")
        found: Pictures = {}
        for path in sorted(folder.glob("[!.]*.[pP][nN][gG]")):
            if (record := read_record(path)) is None:
                self._unpaired.append(path)
            elif (twin := found.setdefault((record["prompt"], record["seed"]), (path, record))[0]) != path:
                raise InputError(f"{twin} and {path} have the same prompt and seed; give each setting its own folder")
        if not found:
            raise InputError(f"{folder} has no PNG that records its prompt and seed; give one that diffloom wrote")
        return found

    def report(self, dino: Similarity | None = None) -> dict[str, Any]:
        """The pairs come worst first. A PSNR of None means identical pictures."""
        pairs = []
        with progress_bar("comparing", len(self._pairs), unit="pair") as bar:
            for (first, record), (second, _) in self._pairs:
                pair = {"prompt": record["prompt"], "seed": record["seed"], "a": str(first), "b": str(second)}
                pairs.append(pair | measure(first, second, dino))
                bar.update()
        means = {
            name: statistics.fmean(pair[name] for pair in pairs) for name in ("mse", "ssim", "dino")[: 2 + bool(dino)]
        }
        return {
            **means,
            "psnr": _psnr(means["mse"]),
            "largest_difference": max(pair["largest_difference"] for pair in pairs),
            "changed_settings": self._changed_settings(),
            "pairs": sorted(pairs, key=lambda pair: -pair["mse"]),
            "unpaired": [str(path) for path in self._unpaired],
        }

    def _changed_settings(self) -> dict[str, list[Any]]:
        return {
            name: [ours.get(name), theirs.get(name)]
            for (_, ours), (_, theirs) in self._pairs
            for name in ours | theirs
            if ours.get(name) != theirs.get(name)
        }


def measure(first: Path, second: Path, dino: Similarity | None = None) -> dict[str, Any]:
    images = _read_image(first), _read_image(second)
    if images[0].size != images[1].size:
        raise InputError(f"{first} and {second} have different sizes; draw both with the same --size")
    ours, theirs = map(np.asarray, images)
    mse = float(mean_squared_error(ours, theirs))
    return {
        "mse": mse,
        "psnr": _psnr(mse),
        "ssim": float(structural_similarity(ours, theirs, channel_axis=-1, data_range=255)),
        "largest_difference": int(np.abs(ours.astype(np.int16) - theirs).max()),
    } | ({"dino": dino(*images)} if dino else {})


def _read_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return image.convert("RGB")
    except (OSError, SyntaxError) as error:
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
    lines += [f"changed {name}: {ours} to {theirs}" for name, (ours, theirs) in report["changed_settings"].items()]
    if shown := [pair for pair in report["pairs"][:worst] if pair["mse"]]:
        lines.append("worst:")
        lines += [f"  {pair['b']} (seed {pair['seed']}, {pair['prompt'][:60]!r}): {_figures(pair)}" for pair in shown]
    if unpaired := report["unpaired"]:
        lines.append(f"{len(unpaired)} picture(s) have no partner: {some_of(unpaired)}")
    return "\n".join(lines)


def draw_pairs(pairs: Iterable[dict[str, Any]], path: Path) -> None:
    rows = [
        (pair["prompt"], [(Path(pair["a"]), f"A, seed {pair['seed']}"), (Path(pair["b"]), f"B: {_figures(pair)}")])
        for pair in pairs
    ]
    draw_sheet(rows, path)
