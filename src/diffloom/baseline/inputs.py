"""The prompts and training images that diffloom and the stock baseline both get, so that they do the same work."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from diffloom.media.videos import Sound, Video, as_mp4

NOISE_LEVEL = 0.5
"""The noise level of every benchmarked training step. Speed does not depend on it, but the measured error does."""
_SAMPLE_RATE = 48000
_COLOURS = list(itertools.permutations(("red", "green", "blue", "yellow", "purple", "white")))


def prompt_number(number: int) -> str:
    """Return a distinct prompt for each number, so no cache helps. All have one length, so none causes a recompile."""
    return f"a fox on a {' '.join(_COLOURS[number % len(_COLOURS)])} background"


def write_dataset(folder: Path, captions: Sequence[str], side: int, frames: int = 1, fps: int = 1) -> None:
    """Write a dataset with one square image of seeded noise for each caption, or one such video with sound."""
    folder.mkdir(parents=True)
    for index, caption in enumerate(captions):
        random = np.random.default_rng(index)
        images = [Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8)) for _ in range(frames)]
        if frames == 1:
            images[0].save(folder / f"{index}.png")
        else:
            sound = Sound(random.random((2, frames * _SAMPLE_RATE // fps), np.float32) - 0.5, _SAMPLE_RATE)
            (folder / f"{index}.mp4").write_bytes(as_mp4(Video(images, fps, sound), "", None))
        (folder / f"{index}.txt").write_text(caption)
