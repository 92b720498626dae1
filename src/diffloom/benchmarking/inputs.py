"""The inputs that all sides share."""

import itertools
from pathlib import Path

import numpy as np
from PIL import Image

NOISE_LEVEL = 0.5
"""Of every training step. Speed does not depend on it, but the error does."""
_COLOURS = list(itertools.permutations(("red", "green", "blue", "yellow", "purple", "white")))


def prompt_number(number: int) -> str:
    """Return an image's own prompt, which no cache has seen. All have one length, so none causes a recompilation."""
    return f"a fox on a {' '.join(_COLOURS[number % len(_COLOURS)])} background"


def write_dataset(folder: Path, width: int, height: int) -> Path:
    """Write one image of seeded noise, with a caption."""
    folder.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(folder / "image.png")
    (folder / "image.txt").write_text(prompt_number(0))
    return folder
