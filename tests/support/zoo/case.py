"""One tiny stock pipeline, and how to save, load and call it with stock diffusers."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import torch
import transformers

from diffloom.families.shared import seeded
from diffloom.weights.processors import load_processor, processor_class_in


@dataclass(frozen=True)
class Case:
    build: Callable
    size: tuple[int, int] = (48, 32)
    """The width and the height."""
    frames: int | None = None
    arguments: dict = field(default_factory=dict)
    """The further arguments without which the tiny pipeline cannot be called."""
    gain: float = 1.0
    """The factor for the denoiser's matrices, for those that barely depend on the prompt when they are fresh."""


def save(case, folder):
    """Build a case's pipeline with seeded weights, and save it."""

    def build():
        pipeline = case.build()
        denoiser = pipeline.components.get("transformer") or pipeline.unet
        for parameter in denoiser.parameters():
            parameter.mul_(case.gain if parameter.ndim > 1 else 1.0)
        return pipeline

    seeded.save_tiny_pipeline(SimpleNamespace(tiny_pipeline=build), Path(folder))


def load_stock(case, folder):
    """Load a saved case with stock diffusers. Only processors are passed in, since loading them needs torchvision."""
    folder = Path(folder)
    processors = {
        inner.name: load_processor(getattr(transformers, name), inner)
        for inner in folder.glob("*processor")
        if (name := processor_class_in(inner))
    }
    if (folder / "modular_model_index.json").exists():
        pipeline = diffusers.ModularPipeline.from_pretrained(str(folder))
        pipeline.update_components(**processors)
        pipeline.load_components()
    else:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **processors)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def stock_output(case, pipeline, prompt, seed, steps=2, **more):
    """Call a stock pipeline, and return its output or, if it is modular, its state."""
    width, height = case.size
    arguments = {"prompt": prompt, "width": width, "height": height, "output_type": "np"}
    arguments["generator"] = torch.Generator("cpu").manual_seed(seed)
    taken = inspect.signature(pipeline.__call__).parameters
    if case.frames:
        arguments["video_length" if "video_length" in taken else "num_frames"] = case.frames
    if "pyramid_num_inference_steps_list" not in taken:
        arguments["num_inference_steps"] = steps
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)  # Some pipelines sample a control image's latents without the generator.
        return pipeline(**arguments | case.arguments | more)


def generate_stock(case, pipeline, prompt, seed, steps=2, **more):
    """Return a stock pipeline's image as uint8 [H, W, 3], or its frames as [F, H, W, 3]. Alpha is kept."""
    output = stock_output(case, pipeline, prompt, seed, steps, **{"output_type": "pil"} | more)
    found = (getattr(output, name, None) for name in ("videos", "frames", "images"))
    return np.array(next(pixels for pixels in found if pixels is not None)[0])
