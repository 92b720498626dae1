"""The JSON bodies of A1111's routes, with A1111's field names and defaults. Forge's additions are included."""

import math
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from diffloom.generation.request import MAX_HIRES_SCALE, MAX_PADDING
from diffloom.options import MAX_SEED, MAX_SIDE, MAX_STEPS
from diffloom.serving.settings import MAX_IMAGES, MAX_PROMPT, MAX_SCALE


class Body(BaseModel):
    """The base of the bodies. Like A1111, it accepts unknown fields, null for any field, and fractions for integers."""

    model_config = ConfigDict(extra="allow")

    @field_validator("*", mode="before")
    @classmethod
    def _coerce_as_a1111_does(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[info.field_name or ""]
        if value is None and not field.is_required():
            return False if field.annotation is bool else field.default
        is_integer = field.annotation in (int, int | None)
        return int(value) if is_integer and isinstance(value, float) and math.isfinite(value) else value

    def extra(self, name: str) -> Any:
        """Return the value of a field that the class does not declare, or None if the client did not send it."""
        return (self.model_extra or {}).get(name)


class Txt2Img(Body):
    """A text-to-image request."""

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
    alwayson_scripts: dict[str, Any] | None = Field(None, description="Not supported; every script must be off.")
    send_images: bool = True

    subseed: int = Field(-1, ge=-1, le=MAX_SEED - MAX_IMAGES)
    subseed_strength: float = Field(0, ge=0, le=1)
    seed_enable_extras: bool = True

    enable_hr: bool = False
    denoising_strength: float = Field(0.75, ge=0, le=1)
    firstphase_width: int = Field(0, ge=0, le=MAX_SIDE, description="The older name of width, used with enable_hr.")
    firstphase_height: int = Field(0, ge=0, le=MAX_SIDE)
    hr_scale: float = Field(2, ge=0, le=MAX_HIRES_SCALE)
    hr_resize_x: int = Field(0, ge=0, le=MAX_SIDE)
    hr_resize_y: int = Field(0, ge=0, le=MAX_SIDE)
    hr_second_pass_steps: int = Field(0, ge=0, le=MAX_STEPS)
    hr_upscaler: str | None = Field(None, max_length=100)


class Img2Img(Txt2Img):
    """An image-to-image request, or with a mask an inpainting request."""

    init_images: list[str] = Field(min_length=1, max_length=1)
    mask: str | None = None
    denoising_strength: float = Field(0.75, gt=0, le=1)
    mask_blur: int | None = Field(None, ge=0, le=256, description="Overrides mask_blur_x and mask_blur_y.")
    mask_blur_x: int = Field(4, ge=0, le=256)
    mask_blur_y: int = Field(4, ge=0, le=256)
    inpainting_fill: int = Field(
        0, ge=0, le=3, description="The masked content: 0 fills it with the colours around it, 1 keeps the original."
    )
    inpaint_full_res: bool = True
    inpaint_full_res_padding: int = Field(0, ge=0, le=MAX_PADDING)
    mask_round: bool = True
    inpainting_mask_invert: int = 0
    include_init_images: bool = False
    resize_mode: int = Field(0, ge=0, le=3, description="0 and 3 stretch the image, 1 crops it, and 2 pads it.")


class Upscale(Body):
    """A request to resize an image without the model."""

    image: str
    resize_mode: int = Field(0, ge=0, le=1, description="0 scales by upscaling_resize, and 1 to a width and height.")
    upscaling_resize: float = Field(2, gt=0, le=64)
    upscaling_resize_w: int = Field(512, ge=1, le=MAX_SIDE)
    upscaling_resize_h: int = Field(512, ge=1, le=MAX_SIDE)
    upscaling_crop: bool = True
    upscaler_1: str = Field("None", max_length=100)


class PngInfo(BaseModel):
    """A request for the generation parameters that are embedded in an image."""

    image: str


class GeneratedImages(BaseModel):
    """The response of txt2img and img2img. `info` is JSON in a string."""

    images: list[str]
    parameters: dict[str, Any]
    info: str
