"""What a finished run leaves for people to read: a model card, and the loss curve beside the samples."""

import re
import shlex
import textwrap
import warnings
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from diffloom.assembly.model import Model
from diffloom.core.hub import local_model
from diffloom.core.logs import printable
from diffloom.core.storage import atomically, write_text
from diffloom.training.run_folder import RunFolder
from diffloom.training.settings import Settings

_MOST_SAMPLES = 4


def sample_path(run: RunFolder, step: int, index: int) -> Path:
    return run.samples / f"step-{step:06}-{index}.png"


def write_summary(run: RunFolder, settings: Settings) -> None:
    from matplotlib.figure import Figure

    rows = list(run.metrics())
    pairs = [(prompt, sample_path(run, settings.steps, index)) for index, prompt in enumerate(settings.sample.prompts)]
    shown = [(prompt, path) for prompt, path in pairs if path.exists()][:_MOST_SAMPLES]
    figure = Figure(figsize=(6 + 3 * len(shown), 3.6), layout="constrained")
    curve, *frames = figure.subplots(1, 1 + len(shown), width_ratios=[2] + [1] * len(shown), squeeze=False)[0]
    steps, losses = [row["step"] for row in rows], [row["loss"] for row in rows]
    curve.plot(steps, losses, color="0.75", linewidth=0.8, marker="." if len(rows) < 20 else "", label="each step")
    if (window := len(rows) // 20) > 1:
        smooth = np.convolve(losses, np.ones(window) / window, "valid")
        curve.plot(steps[window - 1 :], smooth, label=f"mean of {window} steps")
    if held_out := [(row["step"], row["validation_loss"]) for row in rows if "validation_loss" in row]:
        curve.plot(*zip(*held_out, strict=True), "o-", color="C1", label="held out")
    curve.set(xlabel="step", ylabel="loss")
    curve.legend()
    for frame, (prompt, path) in zip(frames, shown, strict=True):
        with Image.open(path) as image:
            frame.imshow(image)
        frame.set_title(textwrap.fill(printable(prompt), 36, max_lines=2), fontsize=9, parse_math=False)
        frame.axis("off")
    # A prompt may have characters that the font lacks.
    with atomically(run.path / "summary.png") as partial, warnings.catch_warnings(action="ignore"):
        figure.savefig(partial, format="png", dpi=110)


def write_model_card(run: RunFolder, model: Model, settings: Settings, images: int) -> None:
    base = model.source.choice.name
    header: dict[str, object] = {"library_name": "diffusers", "pipeline_tag": "text-to-image"}
    header["tags"] = ["diffloom", *(["lora"] if settings.trains_adapter else [])]
    if local_model(base) is None and settings.method != "scratch":
        header["base_model"] = base
    prompt = next(iter(settings.sample.prompts), None) or settings.data.prompt or "your prompt"
    words = [base, prompt, "--lora", "."] if settings.trains_adapter else ["model", prompt]
    words += [f"--clip-skip={settings.clip_skip}"] * bool(settings.clip_skip)
    command = printable(shlex.join(["diffloom", "generate", *words, "-o", "pictures"]))
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", command)), default=0))  # A prompt cannot close it.
    kinds = {"lora": "LoRA", "dora": "DoRA", "full": "fine-tune", "scratch": "model trained from scratch"}
    write_text(
        run.path / "README.md",
        f"---\n{yaml.safe_dump(header)}---\n\n# {model.family.title} {kinds[settings.method]}\n\n"
        f"Trained with diffloom on {images} images at {settings.resolution} px, for {settings.steps} steps of "
        f"batch size {settings.batch_size} at a learning rate of {settings.lr:g}. Every setting is in "
        "[config.yaml](config.yaml). The base model's licence applies.\n\n"
        "![The loss curve and the last samples](summary.png)\n\n"
        f"In this folder:\n\n{fence}sh\n{command}\n{fence}\n",
    )
