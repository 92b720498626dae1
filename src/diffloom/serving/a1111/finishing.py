"""A1111's high-resolution fix, variation seeds and plain enlarging, in its own fields."""

import math
import secrets
from collections.abc import Mapping
from typing import Any

from PIL import Image, ImageOps
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from diffloom.data.images import BadImageError, count_pixels, decode_layers
from diffloom.generation.request import MAX_HIRES_SCALE, Hires
from diffloom.options import MAX_SEED, MAX_SIDE, MAX_STEPS
from diffloom.serving.http.errors import RefusedError
from diffloom.serving.requests.validation import ImageRequest, RequestValidator, from_base64
from diffloom.serving.settings import MAX_IMAGES, MAX_INPUT_PIXELS

UPSCALERS = {"None": None, "Lanczos": Image.Resampling.LANCZOS, "Nearest": Image.Resampling.NEAREST}
# The second pass could have these of its own in A1111. Each is listed with the values that mean "as in the first".
_OF_SECOND_PASS = {
    "hr_checkpoint_name": "Use same checkpoint",
    "hr_sampler_name": "Use same sampler",
    "hr_scheduler": "Use same scheduler",
    "hr_prompt": "",
    "hr_negative_prompt": "",
}


class Body(BaseModel):
    """A request to A1111's API, which takes unknown fields, null for any field, and fractions for whole numbers."""

    model_config = ConfigDict(extra="allow")

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_a1111_does(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[info.field_name or ""]
        if value is None and not field.is_required():
            return False if field.annotation is bool else field.default
        is_whole = field.annotation in (int, int | None)
        return int(value) if is_whole and isinstance(value, float) and math.isfinite(value) else value


class Finishing(Body):
    subseed: int = Field(-1, ge=-1, le=MAX_SEED - MAX_IMAGES)
    subseed_strength: float = Field(0, ge=0, le=1)
    seed_enable_extras: bool = True
    enable_hr: bool = False
    denoising_strength: float = Field(0.75, ge=0, le=1)
    firstphase_width: int = Field(0, ge=0, le=MAX_SIDE, description="The older name of width, with enable_hr.")
    firstphase_height: int = Field(0, ge=0, le=MAX_SIDE)
    hr_scale: float = Field(2, ge=0, le=MAX_HIRES_SCALE)
    hr_resize_x: int = Field(0, ge=0, le=MAX_SIDE)
    hr_resize_y: int = Field(0, ge=0, le=MAX_SIDE)
    hr_second_pass_steps: int = Field(0, ge=0, le=MAX_STEPS)
    hr_upscaler: str | None = Field(None, max_length=100)


def in_whole_latents(size: tuple[int, int]) -> tuple[int, int]:
    """Return the size that A1111 delivers, which rounds each side down to a multiple of 8."""
    width, height = (max(8, side // 8 * 8) for side in size)
    return width, height


def add_variation(asked: ImageRequest, body: Finishing) -> None:
    if body.subseed_strength and body.seed_enable_extras:
        seed = secrets.randbelow(2**32) if body.subseed == -1 else body.subseed
        asked.settings["variation"], asked.keeps_seed = (seed, body.subseed_strength), True


def add_hires(
    asked: ImageRequest, body: Finishing, size: tuple[int, int], intake: RequestValidator, first: Mapping[str, Any]
) -> None:
    """Add the second pass. `first` has the first pass's own values of the fields that a second could change."""
    extra = body.model_extra or {}
    for name, same in _OF_SECOND_PASS.items():
        if extra.get(name) not in (None, "", same, first.get(name)):
            raise RefusedError(400, f"the second pass keeps the first one's settings; leave out {name}", name)
    if body.hr_upscaler and body.hr_upscaler not in UPSCALERS and not body.hr_upscaler.startswith("Latent"):
        raise RefusedError(400, "there is no such upscaler; use Lanczos", "hr_upscaler")
    if body.hr_upscaler not in (None, "", "None", "Lanczos"):
        asked.notes.append("hr_upscaler is ignored: the image is enlarged with Lanczos")
    if extra.get("hr_cfg") not in (None, 0, first["hr_cfg"]):
        asked.notes.append("hr_cfg is ignored: the second pass keeps cfg_scale")
    wanted = body.hr_resize_x, body.hr_resize_y
    scale = max(side / own for side, own in zip(wanted, size, strict=True)) or body.hr_scale or 2
    if not 1 <= scale <= MAX_HIRES_SCALE:
        message = f"the second pass is {scale:g} times as large as the first; give from 1 to {MAX_HIRES_SCALE} times"
        raise RefusedError(400, message, "hr_resize_x" if any(wanted) else "hr_scale")
    if body.denoising_strength == 0:
        raise RefusedError(400, "the second pass needs a denoising_strength above 0", "denoising_strength")
    # A1111 runs all of the second pass's steps, whereas diffusers' strength leaves a share of them out.
    strength = body.denoising_strength
    taken = body.hr_second_pass_steps or asked.settings["steps"] or intake.usual_for(asked).steps
    steps = math.ceil(taken / strength - 1e-9)
    asked.settings["hires"] = Hires(scale, strength, min(steps, intake.settings.max_steps, MAX_STEPS))
    if steps > intake.settings.max_steps:
        asked.notes.append("the second pass has fewer steps than were asked for, to stay within the server's limit")
    if all(wanted):
        asked.crop = in_whole_latents(wanted)
    elif asked.crop:
        asked.crop = in_whole_latents((int(size[0] * scale), int(size[1] * scale)))


class Enlarging(Body):
    image: str
    resize_mode: int = Field(0, ge=0, le=1, description="0 multiplies the sides, and 1 gives a size.")
    upscaling_resize: float = Field(2, gt=0, le=64)
    upscaling_resize_w: int = Field(512, ge=1, le=MAX_SIDE)
    upscaling_resize_h: int = Field(512, ge=1, le=MAX_SIDE)
    upscaling_crop: bool = True
    upscaler_1: str = Field("None", max_length=100)


def enlarged(body: Enlarging) -> Image.Image:
    extra = body.model_extra or {}
    unsupported = ["gfpgan_visibility", "codeformer_visibility"]
    unsupported += ["extras_upscaler_2_visibility"] * (extra.get("upscaler_2") not in (None, "None"))
    for name in (each for each in unsupported if extra.get(each)):
        raise RefusedError(400, f"diffloom does not support {name}; set it to 0", name)
    if body.upscaler_1 not in UPSCALERS:
        raise RefusedError(400, f"there is no such upscaler; choose from {', '.join(UPSCALERS)}", "upscaler_1")
    content, too_large = from_base64(body.image, "image"), f"would have over {MAX_INPUT_PIXELS:,} pixels"
    try:
        if count_pixels(content) > MAX_INPUT_PIXELS:
            raise RefusedError(400, f"the image {too_large}; scale it down", "image")
        colours, opacity = decode_layers(content)
    except BadImageError as error:
        raise RefusedError(400, f"the image {error}", "image") from None
    image = Image.merge("RGBA", (*colours.split(), opacity)) if opacity else colours
    if (method := UPSCALERS[body.upscaler_1]) is None:  # As in A1111, that leaves the image as it is.
        return image
    wanted = body.upscaling_resize_w, body.upscaling_resize_h
    scale = max(wanted[0] / image.width, wanted[1] / image.height) if body.resize_mode else body.upscaling_resize
    crops = body.resize_mode and body.upscaling_crop
    size = wanted if crops else (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    if math.prod(size) > MAX_INPUT_PIXELS:
        raise RefusedError(400, f"the result {too_large}; enlarge it less", "upscaling_resize")
    return ImageOps.fit(image, size, method) if crops else image.resize(size, method)
