"""LTX-2 at a tiny size, and the videos that stock diffusers generates with it."""

import diffusers
import numpy as np
import torch

import diffloom
from support.stock import load_stock
from support.video import read_frames

CALL = {"width": 32, "height": 32, "num_frames": 17, "num_inference_steps": 3}
OPTIONS = {"size": "32x32", "frames": 17, "steps": 3, "seed": 1, "dtype": "fp32", "format": "png"}


def stock_ltx2(folder, *, animates=False):
    stock = load_stock(folder)
    return diffusers.LTX2ImageToVideoPipeline(**stock.components) if animates else stock


def video_of(pipeline, prompt="a fox", seed=1, **more):
    """The frames from 0 to 255, and the sound's samples."""
    pipeline.set_progress_bar_config(disable=True)
    arguments = CALL | {"generator": torch.Generator().manual_seed(seed), "output_type": "np"} | more
    output = pipeline(prompt=prompt, **arguments)
    return 255 * output.frames[0], output.audio[0].numpy()


def generated(model, output, prompt="a fox", **options):
    """The frames that `generate` writes, for each video."""
    pictures = diffloom.generate(model, prompt, output=output, **OPTIONS | options).pictures
    return [read_frames(picture.path) for picture in pictures]


def errors(video, expected):
    """The largest difference of the frames out of 255, and that of the samples as a share of their spread."""
    assert [each.shape for each in video] == [each.shape for each in expected]
    return np.abs(video[0] - expected[0]).max(), np.abs(video[1] - expected[1]).max() / expected[1].std(1).max()


def is_same(video, expected):
    frames, samples = errors(video, expected)
    return frames < 0.5 and samples < 1e-3


def videos_on_splits(jobs):
    """On each rank. A job is a model, its options and the call's arguments."""
    return [video_of(diffloom.load(model, dtype="fp32", **options), **call) for model, options, call in jobs]
