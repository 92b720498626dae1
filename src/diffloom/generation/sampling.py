"""From a request's settings and input pictures to those of each pipeline call."""

import inspect
import math
from dataclasses import replace
from typing import Any

from diffloom.assembly.model import Model
from diffloom.errors import InputError
from diffloom.families.base import Sampling
from diffloom.generation.inputs import InputPictures
from diffloom.generation.request import Request
from diffloom.io.logs import log
from diffloom.options import MAX_SIDE, InputFiles, Prompt, parse_size

_SMALLEST_REFERENCE, _LONGEST_REFERENCE = 64, 8

Kind = tuple[str | None, str | None, int | None, float | None, float | None, InputFiles, str | None, float | None]
"""What the pictures of one batch share: size, negative prompt, steps, guidance, strength, inputs, scheduler, shift."""


def kind_of(picture: Prompt) -> Kind:
    return (
        picture.size,
        picture.negative,
        picture.steps,
        picture.guidance,
        picture.strength,
        picture.inputs,
        picture.scheduler,
        picture.shift,
    )


def samplings_of(model: Model, request: Request) -> dict[Kind, Sampling]:
    """The settings for each kind of picture, with the pipeline's defaults where the request is silent."""
    family, prompts = model.family, {kind_of(each): each for each in map(request.complete, request.prompts)}
    found, readings = {}, []
    for kind, prompt in prompts.items():
        found[kind] = sampling_of(model, request, prompt, pictures := InputPictures.read(prompt.inputs))
        readings.append(pictures.mask_reading)
    for reading in filter(None, dict.fromkeys(readings)):
        log.info("%s", reading)
    if any(each.negative and not family.runs_both_branches(model.source, each) for each in found.values()):
        log.warning(
            "the negative prompt has no effect without guidance; use --guidance above %g, on an undistilled model",
            family.guidance_is_off_at,
        )
    if (made_for := family.few_step_settings(model.source)) and (
        unset := [found[kind] for kind, each in prompts.items() if not each.steps]
    ):
        log.warning(
            "this model seems to be made for %s, but the pipeline's default is %d steps", made_for, unset[0].steps
        )
    return found


def sampling_of(model: Model, request: Request, prompt: Prompt, pictures: InputPictures) -> Sampling:
    """For a prompt that the request has completed."""
    family, cls = model.family, model.pipeline_class(pictures.task)
    references = _reference_sizes(model, pictures)
    sampling = Sampling(
        *_size_of(model, prompt, pictures, references),
        prompt.steps,
        prompt.guidance,
        request.true_cfg,
        prompt.negative,
        request.guidance_rescale,
        pictures.task,
        prompt.strength,
        references,
    )
    sampling = family.complete(model.source, _with_control(model, request, sampling, len(pictures.controls), cls))
    if prompt.strength and "strength" not in inspect.signature(cls.__call__).parameters:
        raise InputError(f"{cls.__name__} always redraws the whole mask; leave out --strength")
    if sampling.strength and not family.shifts_by_size and sampling.steps * sampling.strength < 1:
        raise InputError(f"a strength of {sampling.strength} leaves none of the {sampling.steps} steps; raise either")
    return sampling


def _reference_sizes(model: Model, pictures: InputPictures) -> tuple[tuple[int, int], ...]:
    sizes, family = [each.size for each in pictures.references], model.family
    if family.most_references and len(sizes) > family.most_references:
        raise InputError(f"{family.title} takes {family.most_references} reference, not {len(sizes)}; join them in one")
    for size in (each for each in sizes if not _SMALLEST_REFERENCE <= min(each) >= max(each) / _LONGEST_REFERENCE):
        raise InputError(
            f"a reference is {size[0]}x{size[1]}; give one with sides of {_SMALLEST_REFERENCE} or more, "
            f"and at most {_LONGEST_REFERENCE} times as long as wide"
        )
    return tuple(family.reference_size(model.source, size) for size in sizes)


def _size_of(model: Model, prompt: Prompt, pictures: InputPictures, references: Any) -> tuple[int, int]:
    """A picture's own size, or one that is asked for with a picture, is fitted. Any other must suit the model."""
    asked, own = parse_size(prompt.size) if prompt.size else None, [pictures.image, *pictures.controls]
    sizes = [*references, *(each.size for each in own if each)]
    if not sizes:
        return model.picture_size(asked)
    wanted, space = asked or sizes[0], model.latent_space
    if max(wanted) > MAX_SIDE:
        raise InputError(f"the picture is {wanted[0]}x{wanted[1]}, and sides end at {MAX_SIDE}; give --size")
    size, largest = space.nearest(wanted), model.family.largest_area(pictures.task)
    if largest and math.prod(size) > largest:
        units = (int(side * math.sqrt(largest / math.prod(size))) // space.multiple for side in size)
        size = space.nearest((next(units) * space.multiple, next(units) * space.multiple))
    if size != wanted:
        log.info("this model cannot take %dx%d, so it draws at %dx%d", *wanted, *size)
    return size


def _with_control(model: Model, request: Request, sampling: Sampling, pictures: int, cls: Any) -> Sampling:
    family, source = model.family, model.source
    needed, networks, kinds = family.control_pictures(source), len(source.controlnets), family.control_modes(source)
    scales, modes = request.control_scales, request.control_modes
    for is_wrong, message in (
        (pictures and not needed, "--control needs --controlnet, or a control LoRA as --lora"),
        (
            pictures != needed,
            f"this model needs {needed} control picture(s), and has {pictures}; give --control for each",
        ),
        (scales and not networks, "--control-scale is for --controlnet; a control LoRA takes --lora FILE:SCALE"),
        (
            len(scales) not in (0, networks),
            f"give --control-scale for each of the {networks} ControlNet(s), or for none",
        ),
        (modes and not any(kinds), "--control-mode is for a union ControlNet, which this is not; leave it out"),
        (
            any(kinds) and len(modes) != networks,
            "a union ControlNet must be told the kind of its picture; give --control-mode N for each ControlNet, "
            "as its model card numbers them",
        ),
    ):
        if is_wrong:
            raise InputError(message)
    for mode, count in ((mode, count) for mode, count in zip(modes, kinds, strict=False) if count and mode >= count):
        raise InputError(f"--control-mode is {mode}, but this ControlNet's run from 0 to {count - 1}")
    if networks and not scales:
        scales = (inspect.signature(cls.__call__).parameters["controlnet_conditioning_scale"].default,) * networks
    return replace(sampling, control_scales=scales, control_modes=modes)
