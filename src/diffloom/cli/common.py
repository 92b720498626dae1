"""What every command shares: logging, JSON output, exit codes and the options that name a model."""

import functools
import itertools
import json
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import click
from click.core import ParameterSource

from diffloom.device.plugins import explaining_broken_plugins
from diffloom.errors import DiffloomError, InputError, StoppedError, as_flag, describe
from diffloom.io import logs
from diffloom.io.libraries import explaining_missing_libraries
from diffloom.io.storage import require_new_file
from diffloom.options import (
    DEFAULT_TIMEOUT,
    DTYPES,
    ENGINES,
    FAST_STEP_CACHE,
    MAX_RANKS,
    PROMPT_SYNTAXES,
    QUANTIZATIONS,
    SPACINGS,
)
from diffloom.runtime.signals import catching_signals

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*decorators: Decorator) -> Decorator:
    return lambda function: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), function)


model_options = together(
    click.option("--revision", help="A branch, tag or commit on the Hub."),
    click.option("--variant", help="Which stored weights to read, such as fp16."),
    click.option("--vae", metavar="VAE", help="Another autoencoder: a file, a diffusers folder or a Hub id."),
    click.option(
        "--part",
        multiple=True,
        metavar="NAME=FILE",
        help="Replace one component, such as text_encoder, with a file; repeatable.",
    ),
    click.option(
        "--base", metavar="MODEL", help="The model whose configs a single-file checkpoint uses.  [default: recognised]"
    ),
)
lora_option = click.option(
    "--lora",
    multiple=True,
    metavar="FILE[:SCALE]",
    help="An adapter's file, its Hub id, or a training run (also RUN@200 or RUN@best); repeatable.",
)
preset_option = click.option(
    "--preset", metavar="NAME|none", help="The settings of a few-step model, such as lightning.  [default: recognised]"
)
metadata_option = click.option(
    "--no-metadata", is_flag=True, help="Write only pixels, without the prompt and the settings that --like reads."
)
cuts_option = click.option(
    "--cuts", metavar="LAYER,...", help="The first layer of each stage after the first.  [default: balanced]"
)
timeout_option = click.option(
    "--timeout", type=float, help=f"Seconds for which one process waits for another.  [default: {DEFAULT_TIMEOUT:.0f}]"
)
shift_option = click.option(
    "--shift", type=float, metavar="S", help="Fix the shift of a flow model's schedule at this value."
)
slice_option = click.option("--attention-slice", type=int, metavar="N", help="Compute N attention heads at a time.")
sampling_options = together(
    click.option("--size", metavar="WxH", help="[default: the model's native size]"),
    click.option("--steps", type=int, help="[default: the preset's, or the pipeline's]"),
    click.option("--guidance", type=float, help="[default: the preset's, or the pipeline's]"),
    click.option(
        "--true-cfg", type=float, help="FLUX.1's classifier-free guidance. It must be above 1 for --negative to work."
    ),
)
image_options = together(
    click.option("--count", type=int, default=1, show_default=True, help="Images for each prompt."),
    click.option("--batch-size", type=int, help="Images drawn at once.  [default: 1, or 4 for each stage]"),
    sampling_options,
    click.option(
        "--hires", metavar="SCALE[:STRENGTH]", help="Enlarge each image, and redraw it at that strength, or 0.5."
    ),
)
frames_option = click.option(
    "--frames", type=int, metavar="N", help="The length of a clip, such as 33.  [default: the model's]"
)
video_options = together(
    frames_option,
    click.option("--last-image", metavar="FILE", help="A clip's last frame. --image is its first."),
    click.option("--guidance-2", type=float, metavar="G", help="The guidance of the second of two experts."),
)
controlnet_option = click.option(
    "--controlnet", multiple=True, metavar="MODEL", help="A ControlNet's file, folder or Hub id; repeatable."
)
input_options = together(
    click.option("--image", metavar="FILE", help="An image to redraw, or a clip's first frame."),
    click.option(
        "--strength", type=float, metavar="S", help="How much of --image to redraw, up to 1.  [default: the pipeline's]"
    ),
    click.option("--mask", metavar="FILE", help="Redraw only where this image is white, painted or erased."),
    click.option(
        "--only-masked", is_flag=True, help="Inpaint a crop around --mask, at the model's own size or --size."
    ),
    click.option("--padding", type=int, metavar="N", help="The pixels around the mask in that crop.  [default: 32]"),
    click.option("--reference", multiple=True, metavar="FILE", help="An image to edit by instruction; repeatable."),
    controlnet_option,
    click.option("--control", multiple=True, metavar="FILE", help="The edges, depth or pose for each ControlNet."),
    click.option("--control-scale", multiple=True, type=float, metavar="S", help="[default: the pipeline's]"),
    click.option(
        "--control-mode",
        multiple=True,
        type=click.IntRange(0),
        metavar="N",
        help="For a union ControlNet, the number of the control image's kind.",
    ),
    video_options,
)
split_options = together(
    click.option(
        "--split",
        metavar="AXIS=N,...",
        help="How to divide the work: by the axes tensor, stages, sequence, cfg and data. `none` uses one device.",
    ),
    click.option(
        "--devices",
        type=click.IntRange(1, MAX_RANKS),
        help="How many devices to use, with a process for each. Without --split, the planner divides the work.",
    ),
)
device_options = together(
    click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda, xpu, mps, npu, ..."),
    click.option("--dtype", default="auto", show_default=True, metavar="|".join(DTYPES)),
)
memory_options = together(
    click.option(
        "--max-memory",
        metavar="AMOUNT",
        help="The memory to use on each device, such as 12GiB.  [default: what is free]",
    ),
    click.option(
        "--offload", is_flag=True, help="Keep weights off the device: all of them, or only enough to fit --max-memory."
    ),
    click.option("--vae-tiling", is_flag=True, help="Decode large images in tiles. Slightly lossy."),
    click.option(
        "--quantize",
        metavar="|".join(QUANTIZATIONS),
        help="Store and multiply the denoiser's weights in 8 bits, or store them in 4. Lossy.",
    ),
    click.option("--quantize-text", is_flag=True, help="Store the text encoders' weights in 8 bits. Lossy."),
)
speed_options = together(
    click.option("--engine", metavar="|".join(ENGINES), help="What runs the denoiser.  [default: auto]"),
    click.option(
        "--attention-backend",
        metavar="NAME",
        help="The attention back end, by diffusers' name.  [default: the best lossless one]",
    ),
    click.option(
        "--step-cache",
        type=float,
        metavar="THRESHOLD",
        help=f"Reuse features between steps; try {FAST_STEP_CACHE}. Lossy.",
    ),
    click.option(
        "--fast", is_flag=True, help="Use the step cache, and the --quantize that is fastest on the device. Lossy."
    ),
)
loading_options = together(
    click.option("--scheduler", metavar="NAME", help="euler, euler-a, dpmpp-2m-karras, ..., or a diffusers class."),
    click.option("--spacing", metavar="|".join(SPACINGS), help="How the timesteps are spaced."),
    shift_option,
    click.option(
        "--guidance-rescale", type=float, metavar="R", help="Reduce overexposure in v-prediction models; try 0.7."
    ),
    lora_option,
    preset_option,
    click.option("--embedding", multiple=True, metavar="FILE[:WORD]", help="A textual inversion; repeatable."),
    click.option(
        "--clip-skip", type=int, metavar="N", help="Which text encoder layer to read: 1 is the last, 2 the one before."
    ),
    click.option(
        "--prompt-syntax",
        metavar="|".join(PROMPT_SYNTAXES),
        help="a1111 reads (word:1.3) and BREAK.",
    ),
    click.option("--truncate", is_flag=True, help="Cut a prompt off at the text encoder's limit, as diffusers does."),
    click.option("--loras", metavar="DIR", help="A folder of LoRAs, which <lora:name> in a prompt chooses from."),
    split_options,
    cuts_option,
    device_options,
    speed_options,
    click.option("--provider", metavar="NAME", help="onnxruntime's execution provider.  [default: cpu]"),
    click.option("--graphs", metavar="DIR", help="Stages from `export onnx`, for --engine onnx.  [default: cached]"),
    slice_option,
    memory_options,
    timeout_option,
    model_options,
)


def given_on_command_line(arguments: dict[str, Any]) -> dict[str, Any]:
    """Leave out the defaults, and keep the order of the command's options."""
    context = click.get_current_context()
    names = (each.name for each in context.command.params if each.name and each.name in arguments)
    typed = (name for name in names if context.get_parameter_source(name) is ParameterSource.COMMANDLINE)
    return {name: arguments[name] for name in typed if arguments[name] != ()}


def take_names(words: Sequence[str], count: int, *, has_config: bool) -> tuple[list[str | None], Sequence[str]]:
    """Divide words into `count` names, which a config makes optional, and the settings after them."""

    def is_name(word: str) -> bool:  # A path may have an equals sign too.
        return not (has_config and re.match(r"[a-z_.]+=", word)) or os.path.exists(word)  # noqa: PTH110

    names = list(itertools.takewhile(is_name, words[:count]))
    return [*names, *[None] * (count - len(names))], words[len(names) :]


def require_new_sheet(sheet: str) -> None:
    if Path(sheet).suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise InputError(f"the sheet {sheet} should end in .png, .jpg or .webp")
    require_new_file(Path(sheet))


def reporting(command: Callable[..., tuple[dict[str, Any], str]]) -> Callable[..., None]:
    """Run a command that returns its result twice: as data for `--json`, and as text. Data that is not `ok` fails."""

    @click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
    @click.option("--log-level", type=click.Choice(logs.LEVELS, case_sensitive=False), default="info")
    @click.option("--debug", is_flag=True, help="Show the traceback of a failure.")
    @functools.wraps(command)
    def run(as_json: bool, log_level: str, debug: bool, **arguments: Any) -> None:
        logs.configure(getattr(logging, log_level.upper()))
        try:
            with (
                _stdout_to_stderr(),
                _stopping_on_signals(),
                explaining_broken_plugins(),
                explaining_missing_libraries(),
            ):
                result, text = command(**arguments)
        except Exception as error:
            _fail(error, debug)
        if os.environ.get("RANK", "0") == "0":
            click.echo(json.dumps(result) if as_json else logs.printable(text))
        if result.get("ok") is False:
            sys.exit(1)

    return run


def _fail(error: Exception, debug: bool) -> NoReturn:
    if debug:
        traceback.print_exception(error)
    hint = "" if debug or isinstance(error, DiffloomError) else " (--debug shows the traceback)"
    rank = f"rank {os.environ['RANK']}: " if os.environ.get("WORLD_SIZE", "1") != "1" and "RANK" in os.environ else ""
    code = error.exit_code if isinstance(error, DiffloomError) else 1
    was_stopped = code > 128  # By a signal, as the user asked.
    click.echo(logs.printable(f"{'error: ' * (not was_stopped)}{rank}{describe(error, as_flag)}{hint}"), err=True)
    sys.exit(code)


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    """Unwind on a signal, so that temporary files go. The exception is one that libraries let through."""

    def interrupt(caught: list[int]) -> NoReturn:
        raise KeyboardInterrupt

    with catching_signals(interrupt) as (caught, _):
        try:
            yield
        except KeyboardInterrupt:
            raise StoppedError(caught[0] if caught else signal.SIGINT) from None


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep stdout for the result, whatever libraries, their compilers and other ranks print."""
    sys.stdout.flush()
    stream, descriptor = sys.stdout, os.dup(1)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    try:
        yield
    finally:
        stream.flush()
        sys.stdout = stream
        os.dup2(descriptor, 1)
        os.close(descriptor)
