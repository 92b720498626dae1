"""What a request to A1111's `txt2img` or `img2img` means. Forge's additions are included."""

from dataclasses import replace
from typing import Any

from pydantic import Field

from diffloom.assembly.arguments import runs_both_branches
from diffloom.errors import InputError
from diffloom.generation.inputs import cropped, resized
from diffloom.generation.request import MAX_PADDING
from diffloom.interop.a1111.prompt_syntax import has_weights, without_weights
from diffloom.interop.a1111.samplers import A1111_AUTOMATIC, SAMPLERS, SCHEDULES, parse_scheduler
from diffloom.options import MAX_SEED, MAX_SIDE, MAX_STEPS
from diffloom.serving.a1111.finishing import Finishing, add_hires, add_variation, in_whole_latents
from diffloom.serving.a1111.masks import MaskReading, filled
from diffloom.serving.http.errors import RefusedError
from diffloom.serving.requests.sizes import deliver_size, padded
from diffloom.serving.requests.validation import ImageRequest, RequestValidator, from_base64
from diffloom.serving.settings import MAX_IMAGES, MAX_PROMPT, MAX_SCALE

# Clients send these in every request. diffloom can do only what they mean when they are off.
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
# These fine-tune an image, and clients send them unasked. Any other value than these gets a note.
_USUAL_VALUES: dict[str, tuple[Any, ...]] = {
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
_OFF = None, False, "", "None"
_FILL, _ORIGINAL = 0, 1
_FITS = resized, cropped, padded, resized
"""By `resize_mode`."""
_PREVIEWS = 8
_FIELD_NAMES = {
    "--hires": "enable_hr",
    "--steps": "steps",
    "--strength": "denoising_strength",
    "--only-masked": "inpaint_full_res",
    "--size": "width and height",
}


class Txt2Img(Finishing):
    prompt: str = Field("", max_length=MAX_PROMPT)
    negative_prompt: str | None = Field(None, max_length=MAX_PROMPT)
    seed: int = Field(-1, ge=-1, le=MAX_SEED)
    steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    cfg_scale: float | None = Field(None, ge=0, le=MAX_SCALE)
    distilled_cfg_scale: float | None = Field(None, ge=0, le=MAX_SCALE)
    width: int | None = Field(None, ge=1, le=MAX_SIDE)
    height: int | None = Field(None, ge=1, le=MAX_SIDE)
    batch_size: int = Field(1, ge=1, le=MAX_IMAGES)
    n_iter: int = Field(1, ge=1, le=MAX_IMAGES)
    sampler_name: str | None = Field(None, max_length=100)
    sampler_index: str | None = Field(None, max_length=100)
    scheduler: str | None = Field(None, max_length=100)
    override_settings: dict[str, Any] | None = None
    override_settings_restore_afterwards: bool = True
    alwayson_scripts: dict[str, Any] | None = Field(None, description="Each must be turned off.")
    send_images: bool = True


class Img2Img(Txt2Img):
    init_images: list[str] = Field(min_length=1, max_length=1)
    mask: str | None = None
    denoising_strength: float = Field(0.75, gt=0, le=1)
    mask_blur: int | None = Field(None, ge=0, le=256, description="In place of mask_blur_x and mask_blur_y.")
    mask_blur_x: int = Field(4, ge=0, le=256)
    mask_blur_y: int = Field(4, ge=0, le=256)
    inpainting_fill: int = Field(0, ge=0, le=3, description="0 starts from the colours around, and 1 from the image.")
    inpaint_full_res: bool = True
    inpaint_full_res_padding: int = Field(0, ge=0, le=MAX_PADDING)
    mask_round: bool = True
    inpainting_mask_invert: int = 0
    include_init_images: bool = False
    resize_mode: int = Field(0, ge=0, le=3, description="0 stretches, 1 crops, 2 pads, and 3 is taken for 0.")


def samplers_of(intake: RequestValidator) -> dict[str, str]:
    """Map the samplers that suit the model from diffloom's names to A1111's."""
    return {own: title for own, title in SAMPLERS.items() if own in intake.schedulers}


def schedules_of(intake: RequestValidator) -> dict[str, str]:
    """Map the schedules that suit the model from A1111's names to its labels."""
    own = {name: label for name, label in SCHEDULES.items() if f"euler-{name}" in intake.schedulers}
    usual = {name: name.title() for name in ("automatic", "uniform", "normal", "simple")}
    return usual | {name.replace("-", "_"): label for name, label in (own | {"sgm-uniform": "SGM Uniform"}).items()}


def require_fixed_settings(settings: dict[str, Any], intake: RequestValidator) -> None:
    """Refuse other values for the settings that are fixed while the server runs."""
    if settings.get("sd_vae") not in (*_OFF, "Automatic", "auto"):
        raise RefusedError(400, "the VAE is chosen when the server starts, with --vae; leave out sd_vae", "sd_vae")
    own = intake.assembly.options.clip_skip or 1
    first, *others = intake.model.family.text_encoders
    has_effect = first.skip_layers and not others  # A1111 ignores it for any other model, and clients send it to all.
    if has_effect and settings.get("CLIP_stop_at_last_layers") not in (None, own, str(own)):
        message = f"CLIP_stop_at_last_layers is {own} on this server; leave it out, or start it with --clip-skip"
        raise RefusedError(400, message, "CLIP_stop_at_last_layers")


def _is_script_on(script: Any) -> bool:
    """Return whether an extension's arguments turn it on. They start with a switch, or are units that have one each."""
    arguments = script.get("args") if isinstance(script, dict) else script
    if not isinstance(arguments, list) or not arguments:
        return bool(arguments)
    units = [each for each in arguments if isinstance(each, dict)]
    if len(units) == len(arguments):
        return any(unit.get("enabled", True) for unit in units if unit)
    return arguments[0] is not False


def _require_supported(body: Txt2Img) -> None:
    for name in _MUST_BE_OFF:
        value = (body.model_extra or {}).get(name)
        if any(each not in _OFF for each in (value if isinstance(value, list) else [value])):
            raise RefusedError(400, f"diffloom does not support {name}; turn it off", name)
    if any(map(_is_script_on, (body.alwayson_scripts or {}).values())):
        raise RefusedError(400, "diffloom does not support alwayson_scripts; turn them off", "alwayson_scripts")
    if (count := body.batch_size * body.n_iter) > MAX_IMAGES:
        raise RefusedError(400, f"batch_size × n_iter is {count}; the limit is {MAX_IMAGES}", "batch_size")


def _size_of(body: Txt2Img, intake: RequestValidator) -> tuple[int, int] | None:
    width = (body.enable_hr and body.firstphase_width) or body.width
    height = (body.enable_hr and body.firstphase_height) or body.height
    if not (width or height):
        return None
    return in_whole_latents((width or intake.usual.width, height or intake.usual.height))


def image_request_of(body: Txt2Img, intake: RequestValidator) -> ImageRequest:
    """Translate a request. What it leaves out stays unset, for the server's or the model's own settings."""
    _require_supported(body)
    require_fixed_settings(body.override_settings or {}, intake)
    extra = body.model_extra or {}
    settings = {"seed": None if body.seed == -1 else body.seed, "negative": body.negative_prompt or None}
    settings["steps"] = body.steps
    count = body.batch_size * body.n_iter
    asked = ImageRequest(body.prompt, count, settings, prompt_syntax="a1111", previews=_PREVIEWS, reports_steps=True)
    asked.model = intake.name
    asked.field_names = _FIELD_NAMES
    add_variation(asked, body)
    if isinstance(body, Img2Img):
        _add_image(asked, body)
    size = _size_of(body, intake)
    if size and asked.settings.get("only_masked"):
        asked.settings["size"] = "{}x{}".format(*size)
    elif size:
        fit = _FITS[body.resize_mode] if isinstance(body, Img2Img) else resized
        deliver_size(asked, size, intake, fit)
    if body.enable_hr and not isinstance(body, Img2Img):
        first = {"hr_prompt": body.prompt, "hr_negative_prompt": body.negative_prompt, "hr_cfg": body.cfg_scale}
        first |= {
            "hr_sampler_name": body.sampler_name,
            "hr_scheduler": body.scheduler,
            "hr_checkpoint_name": intake.name,
        }
        add_hires(asked, body, size or (intake.usual.width, intake.usual.height), intake, first)
    asked.notes += [
        f"{name} is ignored" for name, values in _USUAL_VALUES.items() if extra.get(name) not in (None, *values)
    ]
    _set_scheduler(asked, body, intake)
    _set_guidance(asked, body, intake)
    if not all(encoder.from_tokens for encoder in intake.model.family.text_encoders):
        asked.notes += _drop_weights(asked)
    return asked


def _set_guidance(asked: ImageRequest, body: Txt2Img, intake: RequestValidator) -> None:
    """For A1111, `cfg_scale` is always the second branch, and 1 turns that off."""
    family, scale = intake.model.family, None if body.cfg_scale is None else max(1, body.cfg_scale)
    usual = intake.usual_for(asked)
    if "true_cfg" in family.pipelines.call_names:
        # Some of FLUX.1's pipelines have no second branch, and refuse even a scale of 1.
        has_branch = "true_cfg" not in intake.lacking(asked.uploads.files.task)
        asked.settings |= {
            "guidance": body.distilled_cfg_scale,
            "true_cfg": scale if has_branch or scale != 1 else None,
        }
        is_on = (scale or (has_branch and usual.true_cfg) or 1) > 1
    else:
        asked.settings["guidance"] = scale and round(scale - 1 + family.pipelines.guidance_is_off_at, 6)
        guidance = usual.guidance if scale is None else asked.settings["guidance"]
        is_on = runs_both_branches(intake.model, replace(usual, guidance=guidance))
    if not is_on:
        if (scale or 1) > 1:
            asked.notes.append("this model was distilled to run one guidance branch, so the negative prompt is unused")
        elif body.negative_prompt:
            asked.notes.append("the negative prompt has no effect unless cfg_scale is above 1")
        asked.settings["negative"] = ""


def _set_scheduler(asked: ImageRequest, body: Txt2Img, intake: RequestValidator) -> None:
    name, samplers, schedules = body.sampler_name or body.sampler_index, samplers_of(intake), schedules_of(intake)
    spelt = (body.scheduler or "automatic").lower().replace(" ", "_").replace("sgmuniform", "sgm_uniform")
    if spelt not in schedules:
        message = f"this model has no schedule {body.scheduler!r}; choose from {', '.join(schedules.values())}"
        raise RefusedError(400, message, "scheduler")
    if not name and spelt == "automatic":
        return
    sampler, schedule = parse_scheduler(name or intake.sampler)
    if sampler not in samplers:
        message = f"this model has no sampler {name or sampler!r}; choose from {', '.join(samplers.values())}"
        raise RefusedError(400, message, "sampler_name")
    is_flow = intake.model.family.flow is not None
    if schedule and schedule.replace("-", "_") not in schedules:
        raise RefusedError(
            400, f"this model has no schedule {SCHEDULES[schedule]}; use {samplers[sampler]}", "sampler_name"
        )
    if not schedule and spelt == "automatic":
        schedule = None if is_flow or name in (None, sampler) else A1111_AUTOMATIC.get(sampler)
    elif not schedule and spelt not in ("uniform", "normal"):
        # Simple, like SGM Uniform, starts at pure noise and leaves out the last timestep.
        schedule = "sgm-uniform" if spelt == "simple" else spelt.replace("_", "-")
    asked.scheduler = f"{sampler}-{schedule}" if f"{sampler}-{schedule}" in intake.schedulers else sampler
    if schedule and asked.scheduler == sampler and not (is_flow and schedule == "sgm-uniform"):
        asked.notes.append(f"{samplers[sampler]} chooses its own steps, so the schedule is ignored")


def _drop_weights(asked: ImageRequest) -> list[str]:
    """These clients put brackets around words unasked, so a model that takes no weights could never serve them."""
    texts = asked.prompt, asked.settings["negative"] or ""
    try:
        if not any(map(has_weights, texts)):
            return []
    except InputError as error:
        raise RefusedError(400, str(error), "prompt") from None
    asked.prompt, asked.settings["negative"] = without_weights(texts[0]), without_weights(texts[1]) or None
    return ["this model takes no weights in a prompt, so they were left out"]


def _add_image(asked: ImageRequest, body: Img2Img) -> None:
    uploads = asked.uploads
    uploads.image = from_base64(body.init_images[0], "init_images")
    asked.settings["strength"] = body.denoising_strength
    if body.resize_mode == 3:
        asked.notes.append("resize_mode is 3, but the image is stretched as pixels, and not as latents")
    if not body.mask:
        return
    uploads.mask = from_base64(body.mask, "mask")
    blur = (body.mask_blur_x, body.mask_blur_y) if body.mask_blur is None else (body.mask_blur, body.mask_blur)
    uploads.read_mask = MaskReading(body.mask_round, bool(body.inpainting_mask_invert), blur)
    if body.inpaint_full_res:
        asked.settings |= {"only_masked": True, "padding": body.inpaint_full_res_padding}
    if body.inpainting_fill != _ORIGINAL:
        uploads.fill = filled
    if body.inpainting_fill not in (_FILL, _ORIGINAL) and body.denoising_strength < 1:
        message = "latent noise and latent nothing need a denoising_strength of 1; or set inpainting_fill to 0 or 1"
        raise RefusedError(400, message, "inpainting_fill")
