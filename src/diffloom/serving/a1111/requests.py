"""Translating the body of A1111's `txt2img` or `img2img` into a `ClientRequest`."""

import math
import secrets
from dataclasses import replace
from typing import Any

from diffloom.assembly.arguments import runs_both_branches
from diffloom.errors import InputError
from diffloom.generation.inputs import cropped, resized
from diffloom.generation.request import MAX_HIRES_SCALE, Hires
from diffloom.interop.a1111.prompt_syntax import has_weights, without_weights
from diffloom.interop.a1111.samplers import A1111_AUTOMATIC, SAMPLERS, SCHEDULES, parse_scheduler
from diffloom.serving.a1111.bodies import Img2Img, Txt2Img
from diffloom.serving.a1111.masks import A1111MaskReader, filled
from diffloom.serving.a1111.upscaling import UPSCALERS
from diffloom.serving.http.errors import ApiError
from diffloom.serving.requests.uploads import from_base64, padded
from diffloom.serving.requests.validation import ClientRequest, RequestValidator
from diffloom.serving.settings import MAX_IMAGES

_FIELD_NAMES = {
    "steps": "steps",
    "size": "width and height",
    "guidance": "cfg_scale",
    "true_cfg": "cfg_scale",
    "hires": "enable_hr",
    "image": "init_images",
    "strength": "denoising_strength",
    "only_masked": "inpaint_full_res",
    "padding": "inpaint_full_res_padding",
}
"""A1111's names for the request's fields, where they differ from the names in the OpenAI routes."""
_MUST_BE_OFF = (
    "restore_faces",
    "tiling",
    "script_name",
    "refiner_checkpoint",
    "styles",
    "infotext",
    "latent_mask",
    "disable_extra_networks",
)
"""The fields of features that diffloom lacks. Clients send them in every request, so they are accepted when off."""
_IGNORED_FIELDS: dict[str, tuple[Any, ...]] = {
    "eta": (0, 1),
    "s_churn": (0,),
    "s_noise": (1,),
    "s_min_uncond": (0,),
    "initial_noise_multiplier": (1,),
    "token_merging_ratio": (0,),
    "save_images": (False,),
    "seed_resize_from_w": (-1, 0),
    "seed_resize_from_h": (-1, 0),
}
"""Minor settings that diffloom ignores, with their neutral values. Any other value gets a note in the response."""
_OFF = None, False, "", "None"
_RESIZE_MODES = resized, cropped, padded, resized
_PREVIEWS = 8
_OWN_SAMPLER = "Default"
"""The one sampler of a model that can only use its own scheduler."""


def samplers_of(validator: RequestValidator) -> dict[str, str]:
    """Return A1111's name for each sampler that the model can use, by diffloom's name."""
    usable = {name: title for name, title in SAMPLERS.items() if name in validator.schedulers}
    return usable or {"default": _OWN_SAMPLER}


def schedules_of(validator: RequestValidator) -> dict[str, str]:
    """Return A1111's label for each noise schedule that the model can use, by A1111's name."""
    basic = {name: name.title() for name in ("automatic", "uniform", "normal", "simple")}
    others = {
        name.replace("-", "_"): label for name, label in SCHEDULES.items() if f"euler-{name}" in validator.schedulers
    }
    return basic | others | {"sgm_uniform": "SGM Uniform"}


def check_fixed_settings(settings: dict[str, Any], validator: RequestValidator) -> None:
    """Reject a change of the VAE or the clip skip, which are fixed when the server starts."""
    if settings.get("sd_vae") not in (*_OFF, "Automatic", "auto"):
        raise ApiError(400, "the VAE is chosen when the server starts, with --vae; leave out sd_vae", "sd_vae")
    clip_skip = validator.assembly.options.clip_skip or 1
    first, *others = validator.model.family.text_encoders
    name = "CLIP_stop_at_last_layers"
    # Clients send a clip skip for every model, but A1111 applies it only to those with a single CLIP encoder.
    if first.skip_layers and not others and settings.get(name) not in (None, clip_skip, str(clip_skip)):
        raise ApiError(400, f"{name} is fixed at {clip_skip}; leave it out, or restart with --clip-skip", name)


def translate(body: Txt2Img, validator: RequestValidator) -> ClientRequest:
    """Convert an A1111 txt2img or img2img body to a `ClientRequest`.

    What the body leaves out gets the server's or the model's default.
    """
    _check_supported(body)
    check_fixed_settings(body.override_settings or {}, validator)
    settings = {
        "count": body.batch_size * body.n_iter,
        "seed": None if body.seed == -1 else body.seed,
        "negative": body.negative_prompt or None,
        "steps": body.steps,
        "prompt_syntax": "a1111",
    }
    request = ClientRequest(
        body.prompt, settings, model=validator.name, field_names=_FIELD_NAMES, previews=_PREVIEWS, reports_steps=True
    )
    if body.subseed_strength and body.seed_enable_extras:
        subseed = secrets.randbelow(2**32) if body.subseed == -1 else body.subseed
        request.settings["variation"] = subseed, body.subseed_strength
        request.increments_variation_seed = True
    size = _size_of(body, validator)
    if isinstance(body, Img2Img):
        _add_image(request, body)
    if size and request.settings.get("only_masked"):
        request.settings["size"] = "{}x{}".format(*size)
    elif size:
        validator.set_size(request, size, _RESIZE_MODES[body.resize_mode] if isinstance(body, Img2Img) else resized)
    if body.enable_hr and not isinstance(body, Img2Img):
        _check_second_pass(request, body)
        _add_hires(request, body, size or (validator.defaults.width, validator.defaults.height), validator)
    request.notes += [
        f"{name} is ignored" for name, neutral in _IGNORED_FIELDS.items() if body.extra(name) not in (None, *neutral)
    ]
    _set_scheduler(request, body, validator)
    _set_guidance(request, body, validator)
    if not all(encoder.from_tokens for encoder in validator.model.family.text_encoders):
        _drop_prompt_weights(request)
    return request


def _check_supported(body: Txt2Img) -> None:
    for name in _MUST_BE_OFF:
        values = body.extra(name) if isinstance(body.extra(name), list) else [body.extra(name)]
        if any(value not in _OFF for value in values):
            raise ApiError(400, f"diffloom does not support {name}; turn it off", name)
    if any(map(_is_script_on, (body.alwayson_scripts or {}).values())):
        raise ApiError(400, "diffloom does not support alwayson_scripts; turn them off", "alwayson_scripts")
    if (count := body.batch_size * body.n_iter) > MAX_IMAGES:
        raise ApiError(400, f"batch_size × n_iter is {count}; ask for at most {MAX_IMAGES} images", "batch_size")


def _is_script_on(script: Any) -> bool:
    """Return whether an A1111 extension is enabled: by its first argument, or by `enabled` in any of its units."""
    arguments = script.get("args") if isinstance(script, dict) else script
    if not isinstance(arguments, list) or not arguments:
        return bool(arguments)
    if all(isinstance(unit, dict) for unit in arguments):
        return any(unit.get("enabled", True) for unit in arguments if unit)
    return arguments[0] is not False


def _size_of(body: Txt2Img, validator: RequestValidator) -> tuple[int, int] | None:
    width = (body.enable_hr and body.firstphase_width) or body.width
    height = (body.enable_hr and body.firstphase_height) or body.height
    if not (width or height):
        return None
    return _rounded_down(width or validator.defaults.width, height or validator.defaults.height)


def _rounded_down(width: float, height: float) -> tuple[int, int]:
    """Round a size down to multiples of 8, as A1111 does."""
    return max(8, int(width) // 8 * 8), max(8, int(height) // 8 * 8)


def _add_image(request: ClientRequest, body: Img2Img) -> None:
    request.uploads.image = from_base64(body.init_images[0], "init_images")
    request.settings["strength"] = body.denoising_strength
    if body.resize_mode == 3:
        request.notes.append("resize_mode 3 (latent upscale) is not supported, so the image's pixels are resized")
    if not body.mask:
        return
    request.uploads.mask = from_base64(body.mask, "mask")
    blur = (body.mask_blur_x, body.mask_blur_y) if body.mask_blur is None else (body.mask_blur, body.mask_blur)
    request.uploads.read_mask = A1111MaskReader(body.mask_round, bool(body.inpainting_mask_invert), blur)
    if body.inpaint_full_res:
        request.settings |= {"only_masked": True, "padding": body.inpaint_full_res_padding}
    masked_content = ("fill", "original", "latent noise", "latent nothing")[body.inpainting_fill]
    if masked_content != "original":
        request.uploads.fill = filled
    if masked_content.startswith("latent") and body.denoising_strength < 1:
        message = f"{masked_content} needs a denoising_strength of 1; raise that, or set inpainting_fill to 0 or 1"
        raise ApiError(400, message, "inpainting_fill")


def _check_second_pass(request: ClientRequest, body: Txt2Img) -> None:
    """Reject a hires pass with its own model, sampler or prompt, or with a learned upscaler."""
    same_as_first_pass = {
        "hr_checkpoint_name": ("Use same checkpoint", request.model),
        "hr_sampler_name": ("Use same sampler", body.sampler_name),
        "hr_scheduler": ("Use same scheduler", body.scheduler),
        "hr_prompt": (body.prompt,),
        "hr_negative_prompt": (body.negative_prompt,),
    }
    for name, allowed in same_as_first_pass.items():
        if body.extra(name) not in (None, "", *allowed):
            raise ApiError(400, f"the hires pass always uses the first pass's settings; leave out {name}", name)
    if body.hr_upscaler and body.hr_upscaler not in UPSCALERS and not body.hr_upscaler.startswith("Latent"):
        raise ApiError(400, "there is no such upscaler; use Lanczos", "hr_upscaler")
    if body.hr_upscaler not in (None, "", "None", "Lanczos"):
        request.notes.append("hr_upscaler is ignored: the image is enlarged with Lanczos")
    if body.extra("hr_cfg") not in (None, 0, body.cfg_scale):
        request.notes.append("hr_cfg is ignored: the hires pass uses cfg_scale")


def _add_hires(request: ClientRequest, body: Txt2Img, size: tuple[int, int], validator: RequestValidator) -> None:
    """Add A1111's hires fix, a second pass at a larger size, to the request. `size` is the size of the first pass."""
    width, height = size
    scale = max(body.hr_resize_x / width, body.hr_resize_y / height) or body.hr_scale or 2
    if not 1 <= scale <= MAX_HIRES_SCALE:
        message = f"the hires pass is {scale:g} times as large as the first; give from 1 to {MAX_HIRES_SCALE} times"
        raise ApiError(400, message, "hr_resize_x" if body.hr_resize_x or body.hr_resize_y else "hr_scale")
    if body.denoising_strength == 0:
        raise ApiError(400, "the hires pass needs a denoising_strength above 0", "denoising_strength")
    # A1111 runs all of the second pass's steps, whereas diffusers runs only steps × strength of them.
    steps_to_run = body.hr_second_pass_steps or body.steps or validator.defaults_for(request).steps
    steps = math.ceil(steps_to_run / body.denoising_strength - 1e-9)
    request.settings["hires"] = Hires(scale, body.denoising_strength, min(steps, validator.settings.max_steps))
    if steps > validator.settings.max_steps:
        request.notes.append("the hires pass has fewer steps than were asked for, to stay within the server's limit")
    if body.hr_resize_x and body.hr_resize_y:
        request.crop = _rounded_down(body.hr_resize_x, body.hr_resize_y)
    elif request.crop:
        request.crop = _rounded_down(width * scale, height * scale)


def _set_guidance(request: ClientRequest, body: Txt2Img, validator: RequestValidator) -> None:
    """Set the request's guidance from A1111's `cfg_scale`, which is always classifier-free guidance, and off at 1."""
    pipelines = validator.model.family.pipelines
    scale = None if body.cfg_scale is None else max(1, body.cfg_scale)
    defaults = validator.defaults_for(request)
    if scale and validator.model.family.is_derived and "guidance" in validator.unsupported_settings("text"):
        request.notes.append("this model takes no guidance, so cfg_scale is ignored")
        scale = None
    if "true_cfg" in pipelines.call_names:
        # Some of FLUX.1's pipelines have no true CFG, and reject even a scale of 1.
        has_true_cfg = "true_cfg" not in validator.unsupported_settings(request.uploads.files.task)
        request.settings["guidance"] = body.distilled_cfg_scale
        request.settings["true_cfg"] = scale if has_true_cfg or scale != 1 else None
        uses_cfg = (scale or (has_true_cfg and defaults.true_cfg) or 1) > 1
    else:
        request.settings["guidance"] = scale and round(scale - 1 + pipelines.guidance_is_off_at, 6)
        guidance = defaults.guidance if scale is None else request.settings["guidance"]
        uses_cfg = runs_both_branches(validator.model, replace(defaults, guidance=guidance))
    if not uses_cfg:
        if (scale or 1) > 1:
            request.notes.append("this model is distilled to run without CFG, so the negative prompt has no effect")
        elif body.negative_prompt:
            request.notes.append("the negative prompt has no effect unless cfg_scale is above 1")
        request.settings["negative"] = ""


def _set_scheduler(request: ClientRequest, body: Txt2Img, validator: RequestValidator) -> None:
    """Translate A1111's sampler and schedule into the name of one of diffloom's schedulers."""
    samplers = samplers_of(validator)
    schedules = schedules_of(validator)
    asked_sampler = body.sampler_name or body.sampler_index
    asked_schedule = (body.scheduler or "automatic").lower().replace(" ", "_").replace("sgmuniform", "sgm_uniform")
    if not validator.schedulers:
        if asked_sampler not in (None, "", _OWN_SAMPLER) or asked_schedule != "automatic":
            request.notes.append("this model can only use its own scheduler, so the sampler and schedule are ignored")
        return
    if asked_schedule not in schedules:
        message = f"this model has no schedule {body.scheduler!r}; choose from {', '.join(schedules.values())}"
        raise ApiError(400, message, "scheduler")
    if not asked_sampler and asked_schedule == "automatic":
        return
    # An older sampler name, such as "DPM++ 2M Karras", includes the schedule.
    sampler, schedule = parse_scheduler(asked_sampler or validator.default_sampler)
    if sampler not in samplers:
        message = f"this model has no sampler {asked_sampler or sampler!r}; choose from {', '.join(samplers.values())}"
        raise ApiError(400, message, "sampler_name")
    if schedule and schedule.replace("-", "_") not in schedules:
        message = f"this model has no schedule {SCHEDULES[schedule]}; use {samplers[sampler]}"
        raise ApiError(400, message, "sampler_name")
    is_flow = validator.model.family.flow is not None
    if not schedule and asked_schedule == "automatic":
        schedule = None if is_flow or asked_sampler in (None, sampler) else A1111_AUTOMATIC.get(sampler)
    elif not schedule and asked_schedule not in ("uniform", "normal"):
        # Simple, like SGM Uniform, starts at pure noise and leaves out the last timestep.
        schedule = "sgm-uniform" if asked_schedule == "simple" else asked_schedule.replace("_", "-")
    is_available = f"{sampler}-{schedule}" in validator.schedulers
    request.settings["scheduler"] = f"{sampler}-{schedule}" if is_available else sampler
    if schedule and not is_available and not (is_flow and schedule == "sgm-uniform"):
        request.notes.append(f"{samplers[sampler]} chooses its own timesteps, so the schedule is ignored")


def _drop_prompt_weights(request: ClientRequest) -> None:
    """Remove weights such as `(red:1.3)` for a model that cannot apply them. Many clients add them automatically."""
    negative = request.settings["negative"] or ""
    try:
        if has_weights(request.prompt) or has_weights(negative):
            request.prompt = without_weights(request.prompt)
            request.settings["negative"] = without_weights(negative) or None
            request.notes.append("this model does not support weights in a prompt, so they were removed")
    except InputError as error:
        raise ApiError(400, str(error), "prompt") from None
