"""What a request to A1111's `txt2img` or `img2img` means. Forge's additions are included."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageChops, ImageFilter, ImageOps
from pydantic import Field

from diffloom.assembly.arguments import runs_both_branches
from diffloom.data.masks import Mask, a1111_mask
from diffloom.data.prompt_syntax import has_weights, without_weights
from diffloom.errors import InputError
from diffloom.generation.inputs import InputPictures, resized
from diffloom.generation.request import MAX_PADDING
from diffloom.io.sampler_names import A1111_AUTOMATIC, SAMPLERS, SCHEDULES, parse_scheduler
from diffloom.options import MAX_SEED, MAX_SIDE, MAX_STEPS
from diffloom.serving.a1111_finishing import Finishing, add_hires, add_variation
from diffloom.serving.errors import RefusedError
from diffloom.serving.intake import ImageRequest, Intake, from_base64
from diffloom.serving.settings import MAX_PICTURES, MAX_PROMPT, MAX_SCALE

# Clients send these in every request. diffloom can do only what they mean when they are off.
_MUST_BE_OFF = (
    "restore_faces",
    "tiling",
    "script_name",
    "alwayson_scripts",
    "refiner_checkpoint",
    "styles",
    "infotext",
    "latent_mask",
    "disable_extra_networks",
)
# These fine-tune a picture, and clients send them unasked. Any other value than these gets a note.
_USUAL_VALUES: dict[str, tuple[Any, ...]] = {
    "eta": (0, 1),
    "s_churn": (0,),
    "s_noise": (1,),
    "s_min_uncond": (0,),
    "initial_noise_multiplier": (1,),
    "token_merging_ratio": (0,),
    "mask_blur_x": (4,),
    "mask_blur_y": (4,),
    "seed_resize_from_w": (-1, 0),
    "seed_resize_from_h": (-1, 0),
}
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
    seed: int | None = Field(-1, ge=-1, le=MAX_SEED)
    steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    cfg_scale: float | None = Field(None, ge=0, le=MAX_SCALE)
    distilled_cfg_scale: float | None = Field(None, ge=0, le=MAX_SCALE)
    width: int | None = Field(None, ge=1, le=MAX_SIDE)
    height: int | None = Field(None, ge=1, le=MAX_SIDE)
    batch_size: int = Field(1, ge=1, le=MAX_PICTURES)
    n_iter: int = Field(1, ge=1, le=MAX_PICTURES)
    sampler_name: str | None = Field(None, max_length=100)
    sampler_index: str | None = Field(None, max_length=100)
    scheduler: str | None = Field(None, max_length=100)
    override_settings: dict[str, Any] | None = None


class Img2Img(Txt2Img):
    init_images: list[str] = Field(min_length=1, max_length=1)
    mask: str | None = None
    denoising_strength: float = Field(0.75, gt=0, le=1)
    mask_blur: int | None = Field(4, ge=0, le=256)
    inpaint_full_res: bool | None = None
    inpaint_full_res_padding: int = Field(0, ge=0, le=MAX_PADDING)
    mask_round: bool = True
    inpainting_mask_invert: bool = False
    resize_mode: int = Field(0, ge=0, le=3, description="0 stretches, 1 crops, 2 pads, and 3 is taken for 0.")


def samplers_of(intake: Intake) -> dict[str, str]:
    """Map the samplers that suit the model from diffloom's names to A1111's."""
    return {own: title for own, title in SAMPLERS.items() if own in intake.schedulers}


def schedules_of(intake: Intake) -> dict[str, str]:
    """Map the schedules that suit the model from A1111's names to its labels."""
    own = {name: label for name, label in SCHEDULES.items() if f"euler-{name}" in intake.schedulers}
    usual = {name: name.title() for name in ("automatic", "uniform", "normal", "simple")}
    return usual | {name.replace("-", "_"): label for name, label in (own | {"sgm-uniform": "SGM Uniform"}).items()}


def notes_on_settings(settings: dict[str, Any], intake: Intake) -> list[str]:
    """Note the settings that are fixed while the server runs."""
    fixed = {"CLIP_stop_at_last_layers": (intake.assembly.options.clip_skip or 1,), "sd_vae": ("Automatic", "None", "")}
    return [
        f"{name} is fixed when the server starts, and stays {usual[0]}"
        for name, usual in fixed.items()
        if settings.get(name) not in (None, *usual)
    ]


def image_request_of(body: Txt2Img, intake: Intake) -> ImageRequest:
    extra, count = body.model_extra or {}, body.batch_size * body.n_iter
    for name in (name for name in _MUST_BE_OFF if extra.get(name)):
        raise RefusedError(400, f"diffloom does not support {name}; turn it off", name)
    if count > MAX_PICTURES:
        raise RefusedError(400, f"batch_size × n_iter is {count}; the limit is {MAX_PICTURES}", "batch_size")
    usual = intake.usual
    size = (body.width or usual.width, body.height or usual.height) if body.width or body.height else None
    settings = {"seed": None if body.seed == -1 else body.seed, "negative": body.negative_prompt or None}
    settings |= {"steps": body.steps, "size": size and "{}x{}".format(*size)}
    asked = ImageRequest(body.prompt, count, settings, prompt_syntax="a1111", previews=_PREVIEWS, reports_steps=True)
    asked.model, asked.field_names = intake.name, _FIELD_NAMES
    add_variation(asked, body)
    if body.enable_hr:
        first = {"hr_prompt": body.prompt, "hr_negative_prompt": body.negative_prompt, "hr_cfg": body.cfg_scale}
        first |= {
            "hr_sampler_name": body.sampler_name,
            "hr_scheduler": body.scheduler,
            "hr_checkpoint_name": intake.name,
        }
        add_hires(asked, body, size or (usual.width, usual.height), intake, first)
    if isinstance(body, Img2Img):
        _add_picture(asked, body, size if size and size[0] * size[1] <= intake.settings.max_pixels else None)
    asked.notes += notes_on_settings(body.override_settings or {}, intake)
    asked.notes += [
        f"{name} is ignored" for name, values in _USUAL_VALUES.items() if extra.get(name) not in (None, *values)
    ]
    asked.notes += ["AND is read as a plain word, and does not combine prompts"] * (" AND " in body.prompt)
    _set_scheduler(asked, body, intake)
    _set_guidance(asked, body, intake)
    if not all(encoder.from_tokens for encoder in intake.model.family.text_encoders):
        asked.notes += _drop_weights(asked)
    return asked


def _set_guidance(asked: ImageRequest, body: Txt2Img, intake: Intake) -> None:
    """For A1111, `cfg_scale` is always the second branch, and 1 turns that off."""
    family, scale = intake.model.family, None if body.cfg_scale is None else max(1, body.cfg_scale)
    if "true_cfg" in family.pipelines.call_names:
        # Some of FLUX.1's pipelines have no second branch, and refuse even a scale of 1.
        has_branch = "true_cfg" not in intake.lacking(asked.uploads.files.task)
        asked.settings |= {
            "guidance": body.distilled_cfg_scale,
            "true_cfg": scale if has_branch or scale != 1 else None,
        }
        is_on = (scale or (has_branch and intake.usual.true_cfg) or 1) > 1
    else:
        asked.settings["guidance"] = scale and round(scale - 1 + family.pipelines.guidance_is_off_at, 6)
        guidance = intake.usual.guidance if scale is None else asked.settings["guidance"]
        is_on = runs_both_branches(intake.model, replace(intake.usual, guidance=guidance))
    if not is_on:
        if (scale or 1) > 1:
            asked.notes.append("this model was distilled to run one guidance branch, so the negative prompt is unused")
        elif body.negative_prompt:
            asked.notes.append("the negative prompt has no effect unless cfg_scale is above 1")
        asked.settings["negative"] = ""


def _set_scheduler(asked: ImageRequest, body: Txt2Img, intake: Intake) -> None:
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


def _add_picture(asked: ImageRequest, body: Img2Img, size: tuple[int, int] | None) -> None:
    uploads, extra = asked.uploads, body.model_extra or {}
    uploads.image, uploads.transparency = from_base64(body.init_images[0], "init_images"), "nowhere"
    asked.settings["strength"] = body.denoising_strength
    if body.mask:
        uploads.mask = from_base64(body.mask, "mask")
        # Not the body itself, whose base64 would wait in the queue too.
        uploads.read_mask = functools.partial(_read_mask, body.mask_round, body.inpainting_mask_invert, body.mask_blur)
        if body.inpaint_full_res:
            asked.settings |= {"only_masked": True, "padding": body.inpaint_full_res_padding}
        asked.notes += ["inpainting_fill is ignored: the masked area always starts from the original picture"] * (
            extra.get("inpainting_fill") not in (None, 1)
        )
    if body.resize_mode == 3:
        asked.notes.append("resize_mode is 3, but the picture is stretched as pixels, and not as latents")
    elif body.resize_mode and size and not asked.settings.get("only_masked"):
        uploads.adjust = functools.partial(_fitted, _cropped if body.resize_mode == 1 else _padded, size)


def _read_mask(rounds: bool, inverts: bool, blur: int | None, content: bytes, picture: Image.Image) -> Mask:
    mask = a1111_mask(content, picture, rounds=rounds)
    marked = ImageOps.invert(mask.image) if inverts else mask.image
    # The blur only reaches outwards, so that a thin stroke is still redrawn whole.
    blurred = marked.filter(ImageFilter.GaussianBlur(4 if blur is None else blur))
    return replace(mask, image=ImageChops.lighter(marked, blurred))


def _fitted(fit: Any, size: tuple[int, int], pictures: InputPictures) -> InputPictures:
    image, mask = (each and fit(each, size) for each in (pictures.image, pictures.mask))
    return replace(pictures, image=image, mask=mask)


def _cropped(picture: Image.Image, size: tuple[int, int]) -> Image.Image:
    return ImageOps.fit(picture, size, Image.Resampling.LANCZOS)


def _padded(picture: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Fit the picture within the size, and fill the rest by repeating its edges."""
    scale = min(size[0] / picture.width, size[1] / picture.height)
    width, height = (max(1, round(side * scale)) for side in picture.size)
    pixels, spare = np.asarray(resized(picture, (width, height))), (size[1] - height, size[0] - width)
    margins = [(each // 2, each - each // 2) for each in spare] + [(0, 0)] * (pixels.ndim - 2)
    return Image.fromarray(np.pad(pixels, margins, mode="edge"))
