"""Working out each pipeline call's size, steps and other settings (a `Sampling`) from a request and its images."""

import math
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from diffloom.assembly.arguments import preset_steps, runs_both_branches, with_defaults
from diffloom.assembly.model import Model
from diffloom.errors import InputError, Message, as_flag, field_named
from diffloom.generation.inputs import InputImages
from diffloom.generation.request import DEFAULT_PADDING, PIPELINE_OPTIONS, GenerationRequest, Hires
from diffloom.io.logs import log
from diffloom.loras.choice import AdapterChoice
from diffloom.options import MAX_SIDE, InputFiles, Prompt, parse_size
from diffloom.spec import FewStepSettings, Sampling

Size = tuple[int, int]
_MIN_REFERENCE_SIDE = 64
_MAX_REFERENCE_RATIO = 8


@dataclass(frozen=True)
class BatchKey:
    """The settings that prompts must share to be generated in one batch."""

    size: str | None
    negative: str | None
    steps: int | None
    guidance: float | None
    strength: float | None
    inputs: InputFiles
    scheduler: str | None
    shift: float | None
    preset: FewStepSettings

    @classmethod
    def of(cls, model: Model, prompt: Prompt) -> "BatchKey":
        """Return the batch key of a prompt, whose unset settings must already be filled in from its request."""
        shared = {name: value for name, value in vars(prompt).items() if name in cls.__dataclass_fields__}
        return cls(**shared, preset=model.preset_with(prompt.adapters))


def samplings_of(model: Model, request: GenerationRequest) -> dict[BatchKey, Sampling]:
    """Return the pipeline settings for each group of prompts that can share a batch, and log notes and warnings."""
    prompts = {BatchKey.of(model, prompt): prompt for prompt in map(request.complete, request.prompts)}
    samplings = {}
    mask_readings = []
    for key, prompt in prompts.items():
        images = InputImages.read(prompt.inputs)
        samplings[key] = sampling_of(model, request, prompt, images)
        mask_readings.append(images.mask_reading)
    for reading in dict.fromkeys(filter(None, mask_readings)):
        log.info("%s", reading)
    notes = filter(None, (size_note(model, sampling) for sampling in samplings.values()))
    for note in dict.fromkeys(note.spelled(as_flag) for note in notes):
        log.warning("%s", note)
    _check_negatives(model, samplings)
    for preset in dict.fromkeys(key.preset for key in samplings if key.preset.given):
        settings = ", ".join(f"{name} {value}" for name, value in preset.given.items())
        log.info("this is a few-step model, so its defaults are: %s", settings)
    return samplings


def _check_negatives(model: Model, samplings: dict[BatchKey, Sampling]) -> None:
    """Refuse a negative prompt that no image would use, unless the user has turned guidance off."""
    pipelines = model.family.pipelines
    unused = [
        key for key, sampling in samplings.items() if sampling.negative and not runs_both_branches(model, sampling)
    ]
    option = "true_cfg" if "true_cfg" in pipelines.call_names else "guidance"
    off = 1 if option == "true_cfg" else pipelines.guidance_is_off_at
    if len(unused) == len(samplings) and all(key.guidance is None for key in unused):
        raise InputError.about(
            "this model runs without guidance, so a negative prompt has no effect; leave it out{remedy}",
            remedy=""
            if pipelines.ignores_guidance(model.source)
            else Message(", or give {field} above {off:g}", field=field_named(option), off=off),
        )
    if unused:
        remedy = f"use {as_flag(option)} above {off:g}, on an undistilled model"
        log.warning("the negative prompt has no effect without guidance; %s", remedy)


def sampling_of(model: Model, request: GenerationRequest, prompt: Prompt, images: InputImages) -> Sampling:
    """Return the settings of the pipeline call for a completed prompt, or refuse those that the model cannot take."""
    task = model.task_for(images.task)
    pipeline_class = model.pipeline_class(task)
    parameters = model.call_defaults(task)
    references = _reference_sizes(model, images)
    padding = None
    if request.only_masked and images.mask is not None:
        padding = DEFAULT_PADDING if request.padding is None else request.padding
        size = model.latent_space.nearest(parse_size(prompt.size)) if prompt.size else model.image_size(None)
    else:
        size = _size_of(model, prompt, images, references)
    if prompt.strength and task == "animate":
        raise InputError.about("a video model takes $image as its first frame, and keeps it; leave out $strength")
    _check_controls(model, request, len(images.controls))
    scales = request.control_scales or tuple(
        parameters["controlnet_conditioning_scale"] for _ in model.source.controlnets
    )
    sampling = Sampling(
        *size,
        steps=prompt.steps,
        guidance=prompt.guidance,
        negative=prompt.negative,
        task=task,
        strength=prompt.strength,
        references=references,
        control_scales=scales,
        control_modes=request.control_modes,
        padding=padding,
        variation=request.variation,
        preset=model.preset_with(prompt.adapters),
    )
    sampling = completed(model, request, sampling, has_last_frame=images.last_image is not None)

    call_names = model.family.pipelines.call_names
    if lacking := [name for name in request.pipeline_settings if call_names[name] not in parameters]:
        raise _unsupported(pipeline_class.__name__, lacking[0])
    if prompt.strength and "strength" not in parameters:
        raise InputError.about(
            "{pipeline} always replaces the whole masked area; leave out $strength", pipeline=pipeline_class.__name__
        )
    if sampling.strength and _leaves_no_step(model, sampling.steps, sampling.strength):
        raise InputError.about(
            "a strength of {call.strength} leaves none of the {call.steps} steps; raise $strength or $steps",
            call=sampling,
        )
    hires = request.hires
    if hires and model.family.pipelines.second_stage:
        return _with_second_stage(model, sampling, hires, request.hires_loras)
    if hires and images.image:
        raise InputError.about("$hires starts from a prompt alone; to enlarge an image, give a larger $size")
    if request.hires_loras:
        raise InputError.about(
            "{title} has no second stage of its own; give $hires_lora as $lora", title=model.family.title
        )
    if hires and sampling.preset and not (hires.steps or prompt.steps):
        hires = replace(hires, steps=preset_steps(sampling.preset, hires.strength))
    return _with_hires(model, sampling, hires) if hires else sampling


def completed(model: Model, request: GenerationRequest, sampling: Sampling, has_last_frame: bool | None) -> Sampling:
    """Return `sampling` with the request's video and pipeline options added, and the model's defaults for the rest."""
    settings = request.pipeline_settings
    named = {name: value for name, value in settings.items() if hasattr(sampling, name)}
    extra = tuple((name, value) for name, value in settings.items() if name not in named)
    sampling = _with_video(model, request, replace(sampling, extra=extra, **named), has_last_frame)
    sampling = with_defaults(model, sampling)
    if lacking := [name for name in settings if name not in model.family.pipelines.call_names]:
        raise _unsupported(model.family.title, lacking[0])
    return sampling


def pipeline_settings_of(sampling: Sampling) -> dict[str, Any]:
    """Return a call's value, or None, for each option that is passed straight to the diffusers pipeline."""
    return {name: getattr(sampling, name, None) for name in PIPELINE_OPTIONS} | dict(sampling.extra)


def _unsupported(subject: str, name: str) -> InputError:
    return InputError.about("{subject} does not take {field}; leave it out", subject=subject, field=field_named(name))


def _leaves_no_step(model: Model, steps: int, strength: float) -> bool:
    """Return whether img2img at this strength would run no step. Pipelines that shift by size round up, to one."""
    return not (model.family.flow and model.family.flow.shifts_by_size) and steps * strength < 1


def _with_video(model: Model, request: GenerationRequest, sampling: Sampling, has_last_frame: bool | None) -> Sampling:
    """Add the request's settings for a video, or refuse them for a model that generates images."""
    space = model.latent_space
    frames = request.frames
    if not space.is_video:
        video_settings = {"frames": frames, "fps": request.fps, "last_image": has_last_frame}
        if given := [name for name, value in video_settings.items() if value]:
            raise InputError.about(
                "{title} generates images, and {field} is for video; leave it out",
                title=model.family.title,
                field=field_named(given[0]),
            )
        return sampling
    if frames and frames != space.nearest_frames(frames):
        raise InputError.about(
            "$frames is {frames}, but this model's videos have one frame more than a multiple of {factor}; "
            "use {nearest}",
            frames=frames,
            factor=space.temporal_factor,
            nearest=space.nearest_frames(frames),
        )
    if frames == 1 and sampling.task == "animate":
        raise InputError.about("a video of one frame would only be $image itself; raise $frames")
    return replace(sampling, frames=frames, fps=request.fps or space.fps, has_last_frame=has_last_frame)


def _with_second_stage(model: Model, first: Sampling, hires: Hires, loras: tuple[AdapterChoice, ...]) -> Sampling:
    """Add the second pass of a model that has its own way to enlarge latents and refine them."""
    stage = model.family.pipelines.second_stage
    assert stage
    second = replace(
        first,
        width=round(first.width * hires.scale),
        height=round(first.height * hires.scale),
        steps=hires.steps,
        strength=hires.strength if hires.has_own_strength else None,
        variation=None,
        preset=model.preset_with(loras, first.preset),
        loras=loras,
    )
    return replace(first, hires=stage.adjust(model.source, second, hires.scale), hires_scale=hires.scale)


def _with_hires(model: Model, first: Sampling, hires: Hires) -> Sampling:
    """Add the second pass of the high-resolution fix, which is img2img on the enlarged image."""
    steps = hires.steps or first.steps
    if "redraw" not in model.tasks:
        raise InputError.about(
            "$hires needs img2img, which {title} cannot do; give a larger $size", title=model.family.title
        )
    if _leaves_no_step(model, steps, hires.strength):
        raise InputError.about(
            "$hires has the strength {strength:g}, which leaves none of the second pass's {steps} steps; "
            "give it a higher one, or raise $steps",
            strength=hires.strength,
            steps=steps,
        )
    width, height = model.latent_space.nearest((round(first.width * hires.scale), round(first.height * hires.scale)))
    prompt = Prompt(
        "", first.negative, size=f"{width}x{height}", steps=steps, guidance=first.guidance, strength=hires.strength
    )
    settings = {
        name: value for name, value in pipeline_settings_of(first).items() if PIPELINE_OPTIONS[name].is_on(value)
    }
    second = sampling_of(model, GenerationRequest(**settings), prompt, InputImages(Image.new("RGB", (1, 1))))
    return replace(first, hires=replace(second, preset=first.preset), hires_scale=hires.scale)


def size_note(model: Model, sampling: Sampling) -> Message | None:
    """Return a warning if an image is generated, mostly from noise, far from the model's trained size."""
    side = min(model.latent_space.native_side, model.preset.side or MAX_SIDE)
    is_composed = sampling.task == "text" or (sampling.strength or 1) > 0.6
    area = sampling.width * sampling.height / side**2
    least = (
        1 / 5 if model.family.flow or model.family.is_derived else 1 / 3
    )  # Flow models are trained on small sizes too.
    most = 2.3 * ((model.latent_space.largest_side or side) / side) ** 2
    if not is_composed or least <= area <= most:
        return None
    can_enlarge = area > 1 and ("redraw" in model.tasks or model.family.pipelines.second_stage)
    return Message(
        "this model was trained at about {native[0]}x{native[1]}, "
        "and may give poor results at {call.width}x{call.height}{remedy}",
        native=model.image_size(None),
        call=sampling,
        remedy=Message("; for a larger image, generate at that size with $hires") if can_enlarge else "",
    )


def _reference_sizes(model: Model, images: InputImages) -> tuple[Size, ...]:
    """Return the sizes at which the denoiser sees the reference images, or refuse those that it cannot take."""
    pipelines = model.family.pipelines
    sizes = [image.size for image in images.references]
    if pipelines.most_references and len(sizes) > pipelines.most_references:
        raise InputError(
            f"{model.family.title} takes at most {pipelines.most_references} reference(s), not {len(sizes)}; "
            "join them into one image"
        )
    for size in sizes:
        if min(size) < _MIN_REFERENCE_SIDE or max(size) > _MAX_REFERENCE_RATIO * min(size):
            raise InputError(
                f"a reference is {size[0]}x{size[1]}; give one with sides of {_MIN_REFERENCE_SIDE} or more, "
                f"and at most {_MAX_REFERENCE_RATIO} times as long as wide"
            )
    size_of = (len(sizes) > 1 and pipelines.shared_reference_size) or pipelines.reference_size
    return tuple(size_of(model.source, size) for size in sizes)


def _size_of(model: Model, prompt: Prompt, images: InputImages, references: tuple[Size, ...]) -> Size:
    """Return the size to generate at. With an input image it is rounded to suit the model; otherwise it must suit."""
    asked = parse_size(prompt.size) if prompt.size else None
    input_sizes = [*references, *(image.size for image in (images.image, *images.controls) if image)]
    if not input_sizes:
        return model.image_size(asked)
    wanted = asked or input_sizes[0]
    space = model.latent_space
    if space.is_video and not asked:  # A photograph's own size would take hours.
        scale = math.sqrt(math.prod(model.image_size(None)) / math.prod(wanted))
        return space.nearest((round(wanted[0] * scale), round(wanted[1] * scale)))
    if max(wanted) > MAX_SIDE:
        raise InputError.about(
            "the image is {size[0]}x{size[1]}, but a side can be at most {most} pixels; give $size",
            size=wanted,
            most=MAX_SIDE,
        )
    size = space.nearest(wanted)
    largest = model.family.pipelines.largest_areas.get(images.task)
    if largest and math.prod(size) > largest:
        scale = math.sqrt(largest / math.prod(size))
        width, height = (int(side * scale) // space.multiple * space.multiple for side in size)
        size = space.nearest((width, height))
    if size != wanted:
        log.info("this model cannot take %dx%d, so it generates at %dx%d", *wanted, *size)
    return size


def _check_controls(model: Model, request: GenerationRequest, images: int) -> None:
    """Refuse control images, scales and modes that do not match the model's ControlNets."""
    configs = [model.source.known_config_of(name) or {} for name in model.source.controlnets]
    # Only a union ControlNet has modes.
    mode_counts = [config.get("num_mode") or config.get("num_control_type") or 0 for config in configs]
    if images and not model.control_images:
        raise InputError.about("$control needs $controlnet, or a control LoRA as $lora")
    if images != model.control_images:
        raise InputError.about(
            "this model needs {needed} control image(s), but got {images}; give $control for each",
            needed=model.control_images,
            images=images,
        )
    if request.control_scales and not configs:
        raise InputError.about("$control_scale is for $controlnet; a control LoRA takes $lora FILE:SCALE")
    if len(request.control_scales) not in (0, len(configs)):
        raise InputError.about(
            "give $control_scale for each of the {count} ControlNet(s), or for none", count=len(configs)
        )
    if request.control_modes and not any(mode_counts):
        raise InputError.about(
            "$control_mode is for a union ControlNet, and this ControlNet is not one; leave out $control_mode"
        )
    if any(mode_counts) and len(request.control_modes) != len(configs):
        raise InputError.about(
            "a union ControlNet must be told the kind of its image; give $control_mode N for each ControlNet, "
            "as its model card numbers them"
        )
    for mode, count in zip(request.control_modes, mode_counts, strict=False):
        if count and mode >= count:
            raise InputError.about(
                "$control_mode is {mode}, but this ControlNet's modes run from 0 to {last}", mode=mode, last=count - 1
            )
