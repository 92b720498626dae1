"""Preparing a benchmark: measuring the machine, and choosing the workloads (cases) to time.

Bad input is refused before anything is timed.
"""

from pathlib import Path
from typing import Any

import diffusers
import torch

from diffloom.assembly.model import Model
from diffloom.benchmarking.options import SIDES, BenchmarkOptions, Case
from diffloom.benchmarking.peak import matmul_peak
from diffloom.data.videos import usual_frames
from diffloom.device.capabilities import choose_device, choose_dtype, device_name, dtype_name
from diffloom.device.memory import total_memory
from diffloom.errors import InputError, as_flag, describe, require_choice
from diffloom.families import FAMILIES
from diffloom.families.published.architectures import ARCHITECTURES
from diffloom.families.published.folders import save_seeded
from diffloom.families.published.jobs import JOBS, PublishedJob, usual_architectures
from diffloom.generation.request import GenerationRequest
from diffloom.generation.sampling import completed
from diffloom.options import ModelChoice, parse_size
from diffloom.spec import Sampling
from diffloom.training.resolution import require_trainable

_ROUNDS = 2
_TRAINING_ROUNDS_ON_ACCELERATOR = 10  # A step is short there, and so its time is noisier.


def prepare(options: BenchmarkOptions, scratch: Path) -> tuple[dict[str, Any], list[Case]]:
    """Return a description of the machine, and the cases. Models with random weights are written to `scratch`."""
    for name in options.architecture or ():
        require_choice("architecture", name, ARCHITECTURES)
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device)
    settled = options.model_copy(update={"device": str(device), "dtype": dtype_name(dtype)})

    cases = []
    for part in [part for part in SIDES if part in (options.part or SIDES) and options.sides_of(part)]:
        if options.model:
            choice = ModelChoice(options.model, options.revision, options.variant, base=options.base)
            cases.append(_case(part, choice, None, settled))
            continue
        for name in options.architecture or usual_architectures(part, device.type, total_memory(device)):
            if not (scratch / name).exists():
                save_seeded(name, scratch / name, device)
            cases.append(_case(part, ModelChoice(str(scratch / name)), name, settled))

    machine = {
        "device": settled.device,
        "name": device_name(device),
        "memory_bytes": total_memory(device),
        "dtype": settled.dtype,
        "peak_flops": matmul_peak(dtype, device),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "diffusers": diffusers.__version__,
    }
    return machine, cases


def _case(part: str, choice: ModelChoice, architecture: str | None, options: BenchmarkOptions) -> Case:
    """Build one benchmark workload, with its settings from the options, the architecture's job or the model."""
    model = Model.open(choice)  # Any download happens here, and so is not timed.
    model.require_complete()
    if architecture:
        name = architecture
        job = JOBS.get(architecture, PublishedJob(architecture))
    else:
        name = next(
            (key for key, family in FAMILIES.items() if family is model.family), model.family.pipelines.main_class
        )
        job = PublishedJob(f"{choice.name} ({model.family.title})")
    if "text" not in model.tasks:
        raise InputError(f"{job.title} does not generate from a prompt alone; benchmark a model that does")

    sampling = _sampling(part, model, job, options)
    rounds = _TRAINING_ROUNDS_ON_ACCELERATOR if part == "train" and options.device != "cpu" else _ROUNDS
    return Case(
        part=part,
        name=name,
        title=job.title,
        model=choice,
        device=options.device,
        dtype=options.dtype,
        engine=options.engine,
        width=sampling.width,
        height=sampling.height,
        frames=sampling.frames,
        fps=sampling.fps,
        steps=sampling.steps,
        guidance=sampling.guidance,
        batch=options.clients if part == "serve" else 1,
        rounds=options.rounds or rounds,
        why_skipped=_why_untrainable(model) if part == "train" else None,
    )


def _why_untrainable(model: Model) -> str | None:
    try:
        require_trainable(model)
    except InputError as refusal:
        return describe(refusal, as_flag)
    return None


def _sampling(part: str, model: Model, job: PublishedJob, options: BenchmarkOptions) -> Sampling:
    """Return a workload's size, length, steps and guidance. Training takes a square, by default of the shorter side."""
    size = options.size or job.size
    width, height = model.image_size(parse_size(size) if size else None)
    space = model.latent_space
    usual_length = space.native_frames
    if part == "train":
        if options.size and width != height:
            raise InputError.about(
                "a LoRA step is timed on a square image, but $size is {value}; give one side, as in 512", value=size
            )
        width = height = min(width, height)
        usual_length = space.nearest_frames(max(usual_frames(space.native_frames)))
    frames = options.frames or job.frames or (usual_length if space.is_video else None)
    has_no_fps = space.is_video and not space.fps  # Any rate takes the same time.
    request = GenerationRequest(frames=frames, fps=24 if has_no_fps else None)
    guidance = job.guidance if options.guidance is None else options.guidance
    sampling = Sampling(width, height, options.steps or job.steps, guidance)
    return completed(model, request, sampling, has_last_frame=False)
