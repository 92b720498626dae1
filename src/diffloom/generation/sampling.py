"""From a request's settings and input images to those of each pipeline call."""

import inspect
import math
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from diffloom.assembly.arguments import preset_steps, runs_both_branches, with_defaults
from diffloom.assembly.model import Model
from diffloom.errors import InputError
from diffloom.generation.inputs import InputImages
from diffloom.generation.request import USUAL_PADDING, Hires, Request
from diffloom.io.logs import log
from diffloom.options import MAX_SIDE, InputFiles, Prompt, parse_size
from diffloom.spec import FewStepSettings, Sampling

_SMALLEST_REFERENCE, _LONGEST_REFERENCE = 64, 8


@dataclass(frozen=True)
class Kind:
    """What the images of one batch share."""

    size: str | None
    negative: str | None
    steps: int | None
    guidance: float | None
    strength: float | None
    inputs: InputFiles
    scheduler: str | None
    shift: float | None
    preset: FewStepSettings


def kind_of(model: Model, image: Prompt) -> Kind:
    return Kind(
        image.size,
        image.negative,
        image.steps,
        image.guidance,
        image.strength,
        image.inputs,
        image.scheduler,
        image.shift,
        model.preset_with(image.adapters),
    )


def samplings_of(model: Model, request: Request) -> dict[Kind, Sampling]:
    """Return the settings for each kind of image, with the preset's or the pipeline's where the request is silent."""
    prompts = {kind_of(model, each): each for each in map(request.complete, request.prompts)}
    found, readings = {}, []
    for kind, prompt in prompts.items():
        found[kind] = sampling_of(model, request, prompt, images := InputImages.read(prompt.inputs))
        readings.append(images.mask_reading)
    for reading in filter(None, dict.fromkeys(readings)):
        log.info("%s", reading)
    for note in filter(None, dict.fromkeys(size_note(model, each) for each in found.values())):
        log.warning("%s", note)
    _check_negatives(model, found)
    for preset in dict.fromkeys(kind.preset for kind in found if kind.preset.given):
        settings = ", ".join(f"{name} {value}" for name, value in preset.given.items())
        log.info("this is a few-step model, so its defaults are: %s", settings)
    return found


def _check_negatives(model: Model, samplings: dict[Kind, Sampling]) -> None:
    """Refuse a negative prompt that no image would use, unless the user has turned guidance off."""
    unused = [kind for kind, each in samplings.items() if each.negative and not runs_both_branches(model, each)]
    off = model.family.pipelines.guidance_is_off_at
    if len(unused) == len(samplings) and all(kind.guidance is None for kind in unused):
        remedy = "" if model.family.pipelines.ignores_guidance(model.source) else f", or give --guidance above {off:g}"
        raise InputError(f"this model runs without guidance, so a negative prompt has no effect; leave it out{remedy}")
    if unused:
        log.warning(
            "the negative prompt has no effect without guidance; use --guidance above %g, on an undistilled model", off
        )


def sampling_of(model: Model, request: Request, prompt: Prompt, images: InputImages) -> Sampling:
    """Return the settings for a prompt that the request has completed."""
    family, cls = model.family, model.pipeline_class(task := model.task_for(images.task))
    references = _reference_sizes(model, images)
    crops = request.only_masked and images.mask is not None
    sampling = Sampling(
        *(_size_of_crop(model, prompt) if crops else _size_of(model, prompt, images, references)),
        prompt.steps,
        prompt.guidance,
        request.true_cfg,
        prompt.negative,
        request.guidance_rescale,
        task,
        prompt.strength,
        references,
        padding=(USUAL_PADDING if request.padding is None else request.padding) if crops else None,
        variation=request.variation,
        preset=model.preset_with(prompt.adapters),
    )
    sampling = with_video(model, request, sampling, has_last_frame=images.last_image is not None)
    if prompt.strength and task == "animate":
        raise InputError("a video model takes --image as its first frame, and does not redraw it; leave out --strength")
    sampling = with_defaults(model, _with_control(model, request, sampling, len(images.controls), cls))
    if prompt.strength and "strength" not in inspect.signature(cls.__call__).parameters:
        raise InputError(f"{cls.__name__} always redraws the whole mask; leave out --strength")
    if (
        sampling.strength
        and not (family.flow and family.flow.shifts_by_size)
        and sampling.steps * sampling.strength < 1
    ):
        raise InputError(
            f"a strength of {sampling.strength} leaves none of the {sampling.steps} steps; raise --strength or --steps"
        )
    if not (hires := request.hires):
        return sampling
    if sampling.preset and not (hires.steps or prompt.steps):
        hires = replace(hires, steps=preset_steps(sampling.preset, hires.strength))
    return _with_hires(model, sampling, hires)


def with_video(model: Model, request: Request, sampling: Sampling, *, has_last_frame: bool | None = None) -> Sampling:
    """Add the request's settings for a clip, or refuse them for a model that draws images."""
    space, frames = model.latent_space, request.frames
    if not space.is_video:
        given = {"frames": frames, "fps": request.fps, "guidance-2": request.guidance_2, "last-image": has_last_frame}
        for name in (name for name, value in given.items() if value is not None and value is not False):
            raise InputError(f"{model.family.title} draws images, and --{name} is for video; leave it out")
        return sampling
    if frames and frames != (nearest := space.nearest_frames(frames)):
        raise InputError(
            f"--frames is {frames}, but this model's clips have one frame more than a multiple of "
            f"{space.temporal_factor}; use {nearest}"
        )
    if frames == 1 and sampling.task == "animate":
        raise InputError("a clip of one frame would only be --image itself; raise --frames")
    rate, second = request.fps or space.fps, request.guidance_2
    return replace(sampling, frames=frames, fps=rate, guidance_2=second, has_last_frame=has_last_frame)


def _with_hires(model: Model, first: Sampling, hires: Hires) -> Sampling:
    if "redraw" not in model.tasks:
        raise InputError(
            f"--hires redraws the enlarged image, which {model.family.title} cannot do; give a larger --size"
        )
    if (
        not (model.family.flow and model.family.flow.shifts_by_size)
        and (hires.steps or first.steps) * hires.strength < 1
    ):
        raise InputError(
            f"--hires has the strength {hires.strength:g}, which leaves none of the second pass's "
            f"{hires.steps or first.steps} steps; give it a higher one, or raise --steps"
        )
    size = model.latent_space.nearest((round(first.width * hires.scale), round(first.height * hires.scale)))
    second = Request([Prompt("")], true_cfg=first.true_cfg if (first.true_cfg or 1) > 1 else None)
    second = replace(second, guidance_rescale=first.guidance_rescale or None)
    prompt = Prompt(
        "",
        first.negative,
        None,
        "{}x{}".format(*size),
        hires.steps or first.steps,
        first.guidance,
        strength=hires.strength,
    )
    redrawing = sampling_of(model, second, prompt, InputImages(Image.new("RGB", (1, 1))))
    return replace(first, hires=replace(redrawing, preset=first.preset), hires_scale=hires.scale)


def size_note(model: Model, sampling: Sampling) -> str | None:
    """Return a warning if the model composes an image at a size that is far from those it was trained on."""
    side = min(model.latent_space.native_side, model.preset.side or MAX_SIDE)
    is_composed = sampling.task == "text" or (sampling.strength or 1) > 0.6
    share = sampling.width * sampling.height / side**2
    least = 1 / 5 if model.family.flow else 1 / 3  # Flow models are trained on small sizes too.
    if not is_composed or least <= share <= 2.3:
        return None
    remedy = "; for a larger image, draw at that size with --hires" * (share > 1 and "redraw" in model.tasks)
    size, usual = f"{sampling.width}x{sampling.height}", "{}x{}".format(*model.image_size(None))
    return f"this model was trained at about {usual}, and may draw badly at {size}{remedy}"


def _size_of_crop(model: Model, prompt: Prompt) -> tuple[int, int]:
    return model.latent_space.nearest(parse_size(prompt.size)) if prompt.size else model.image_size(None)


def _reference_sizes(model: Model, images: InputImages) -> tuple[tuple[int, int], ...]:
    sizes, family = [each.size for each in images.references], model.family
    if family.pipelines.most_references and len(sizes) > family.pipelines.most_references:
        raise InputError(
            f"{family.title} takes {family.pipelines.most_references} reference, not {len(sizes)}; "
            "join them into one image"
        )
    for size in (each for each in sizes if not _SMALLEST_REFERENCE <= min(each) >= max(each) / _LONGEST_REFERENCE):
        raise InputError(
            f"a reference is {size[0]}x{size[1]}; give one with sides of {_SMALLEST_REFERENCE} or more, "
            f"and at most {_LONGEST_REFERENCE} times as long as wide"
        )
    return tuple(family.pipelines.reference_size(model.source, size) for size in sizes)


def _size_of(model: Model, prompt: Prompt, images: InputImages, references: Any) -> tuple[int, int]:
    """An image's own size, or one that is asked for with an image, is fitted. Any other must suit the model."""
    asked, own = parse_size(prompt.size) if prompt.size else None, [images.image, *images.controls]
    sizes = [*references, *(each.size for each in own if each)]
    if not sizes:
        return model.image_size(asked)
    wanted, space = asked or sizes[0], model.latent_space
    if space.is_video and not asked:  # A photograph's own size would take hours.
        scale = math.sqrt(math.prod(model.image_size(None)) / math.prod(wanted))
        return space.nearest((round(wanted[0] * scale), round(wanted[1] * scale)))
    if max(wanted) > MAX_SIDE:
        raise InputError(
            f"the image is {wanted[0]}x{wanted[1]}, but a side can be at most {MAX_SIDE} pixels; give --size"
        )
    size, largest = space.nearest(wanted), model.family.pipelines.largest_areas.get(images.task)
    if largest and math.prod(size) > largest:
        units = (int(side * math.sqrt(largest / math.prod(size))) // space.multiple for side in size)
        size = space.nearest((next(units) * space.multiple, next(units) * space.multiple))
    if size != wanted:
        log.info("this model cannot take %dx%d, so it draws at %dx%d", *wanted, *size)
    return size


def _with_control(model: Model, request: Request, sampling: Sampling, images: int, cls: Any) -> Sampling:
    needed, networks = model.control_images, len(model.source.controlnets)
    configs = [model.source.known_config_of(name) or {} for name in model.source.controlnets]
    kinds = [each.get("num_mode") or each.get("num_control_type") or 0 for each in configs]  # Only a union has any.
    scales, modes = request.control_scales, request.control_modes
    for is_wrong, message in (
        (images and not needed, "--control needs --controlnet, or a control LoRA as --lora"),
        (
            images != needed,
            f"this model needs {needed} control image(s), but got {images}; give --control for each",
        ),
        (scales and not networks, "--control-scale is for --controlnet; a control LoRA takes --lora FILE:SCALE"),
        (
            len(scales) not in (0, networks),
            f"give --control-scale for each of the {networks} ControlNet(s), or for none",
        ),
        (
            modes and not any(kinds),
            "--control-mode is for a union ControlNet, and this ControlNet is not one; leave out --control-mode",
        ),
        (
            any(kinds) and len(modes) != networks,
            "a union ControlNet must be told the kind of its image; give --control-mode N for each ControlNet, "
            "as its model card numbers them",
        ),
    ):
        if is_wrong:
            raise InputError(message)
    for mode, count in ((mode, count) for mode, count in zip(modes, kinds, strict=False) if count and mode >= count):
        raise InputError(f"--control-mode is {mode}, but this ControlNet's modes run from 0 to {count - 1}")
    if networks and not scales:
        scales = (inspect.signature(cls.__call__).parameters["controlnet_conditioning_scale"].default,) * networks
    return replace(sampling, control_scales=scales, control_modes=modes)
