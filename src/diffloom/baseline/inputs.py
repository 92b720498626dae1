"""The prompts and training images that diffloom and the stock baseline both get, so that they do the same work."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

NOISE_LEVEL = 0.5
"""The noise level of every benchmarked training step. Speed does not depend on it, but the measured error does."""
_COLOURS = list(itertools.permutations(("red", "green", "blue", "yellow", "purple", "white")))


def prompt_number(number: int) -> str:
    """Return a distinct prompt for each number, so no cache helps. All have one length, so none causes a recompile."""
    return f"a fox on a {' '.join(_COLOURS[number % len(_COLOURS)])} background"


def write_dataset(folder: Path, captions: Sequence[str], side: int) -> None:
    """Write a dataset with one square image of seeded noise for each caption."""
    folder.mkdir(parents=True)
    for index, caption in enumerate(captions):
        pixels = np.random.default_rng(index).integers(0, 256, (side, side, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(caption)
