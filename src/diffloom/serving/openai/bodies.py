"""The request bodies of the OpenAI routes, and reading them from JSON or a form.

A body has OpenAI's own fields, which are declared here, and diffloom's, which are derived from `GenerationRequest`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Request
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model, model_validator
from starlette.datastructures import FormData, UploadFile

from diffloom.generation.request import MAX_HIRES_SCALE, VIDEO_FIELDS, as_http_field
from diffloom.options import MAX_FRAMES, MAX_SEED, MAX_STEPS
from diffloom.serving.http.errors import ApiError, from_validation_errors
from diffloom.serving.requests.fields import HTTP_OPTIONS
from diffloom.serving.requests.uploads import from_base64
from diffloom.serving.settings import MAX_BODY, MAX_IMAGES, MAX_INPUTS, MAX_PROMPT, MAX_SCALE

_MAX_NAME = 300
_MAX_LORA_JSON = 64 << 10
_UNSUPPORTED = {
    **dict.fromkeys(("frame_count", "frame_duration_ms"), "GIF output; use /v1/videos"),
    "svg": "SVG output; use png, jpeg or webp",
    "markup": "markup; send a mask",
    **dict.fromkeys(("previous_request_id", "encrypted_edit_state"), "stored edits; send the image again"),
}
"""OpenAI's fields for features that diffloom lacks, each with the feature and what to do instead."""

_NARROWER_RANGES: dict[str, dict[str, Any]] = {
    **{name: {"le": MAX_SCALE} for name in ("guidance", "true_cfg", "guidance_2")},
    "count": {"le": MAX_IMAGES},
    "control_scales": {"ge": -MAX_SCALE, "le": MAX_SCALE},
    "control_modes": {"le": 1000},
}
"""The fields whose valid range is narrower over HTTP than on the command line."""
_MAX_LENGTHS = {
    "negative": MAX_PROMPT,
    "scheduler": _MAX_NAME,
    "control_scales": MAX_INPUTS,
    "control_modes": MAX_INPUTS,
}
_ONLY_FOR_EDITS = {"only_masked", "padding"}
_ONLY_FOR_IMAGES = {
    *_ONLY_FOR_EDITS,
    *("count", "true_cfg", "strength", "control_scales", "control_modes", "prompt_syntax"),
}
_LIST_FIELDS = {
    "image",
    "control",
    *(as_http_field(str(option.keyword)) for option in HTTP_OPTIONS.values() if option.parse is tuple),
}


def _file_content(value: Any) -> Any:
    """Return the bytes of an image that is a form's file, base64, or OpenAI's object with an `image_url`."""
    if isinstance(value, dict):
        if "image_url" not in value:
            raise ValueError("this server stores no files; send the image itself, or a data URL as image_url")
        value = value["image_url"]
    try:
        return from_base64(value, "it") if isinstance(value, str) else value
    except ApiError as error:  # As a ValueError, pydantic adds the field's name.
        raise ValueError(error.message) from None


Name = Annotated[str, Field(max_length=_MAX_NAME)]
Ignored = Annotated[Name | None, Field(description="Accepted for OpenAI's clients, but has no effect.")]
Upload = Annotated[bytes, BeforeValidator(_file_content)]


class Lora(BaseModel):
    """A LoRA from the server's `--loras` folder, and its scale."""

    model_config = ConfigDict(extra="forbid")
    name: Name
    scale: float = Field(1.0, ge=-MAX_SCALE, le=MAX_SCALE)


class Body(BaseModel):
    """The fields of every request to the OpenAI routes. Null counts as left out, and an unknown field is rejected."""

    model_config = ConfigDict(extra="forbid")
    prompt: str = Field(max_length=MAX_PROMPT)
    model: Name | None = Field(None, description="A served model, or a LoRA to use at scale 1.")
    size: Name | None = Field(None, description="WIDTHxHEIGHT, or auto.")
    lora: list[Lora] = Field([], max_length=64)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        if name := next(filter(_UNSUPPORTED.get, given), None):
            raise ApiError(400, f"diffloom does not support {_UNSUPPORTED[name]}", name)
        if "images" in given and "image" in cls.model_fields.keys() - given.keys():  # OpenAI's JSON calls it that.
            given["image"] = given.pop("images")
        return given

    def settings(self) -> dict[str, Any]:
        """Return the generation settings that the client has set, keyed by their names in `GenerationRequest`."""
        settings = {}
        for name, option in HTTP_OPTIONS.items():
            if (value := getattr(self, as_http_field(str(option.keyword)), None)) is not None:
                settings[name] = option.parse(value) if option.parse else value
        return settings


BodyType = TypeVar("BodyType", bound=Body)


def _derived_body(names: Collection[str]) -> Any:
    """Create a pydantic base class with the named fields of `GenerationRequest`, including their help and ranges."""
    fields: dict[str, Any] = {}
    for name, option in HTTP_OPTIONS.items():
        if name in names:
            narrowed = replace(option, help=option.described(as_http_field), **_NARROWER_RANGES.get(name, {}))
            length = Field(max_length=_MAX_LENGTHS.get(name))
            fields[as_http_field(str(option.keyword))] = Annotated[option.given_as | None, length, narrowed], None
    return create_model("DerivedBody", __base__=Body, **fields)


_GenerationFields: Any = _derived_body(HTTP_OPTIONS.keys() - VIDEO_FIELDS - _ONLY_FOR_EDITS)
_EditFields: Any = _derived_body(_ONLY_FOR_EDITS)
_VideoFields: Any = _derived_body(HTTP_OPTIONS.keys() - _ONLY_FOR_IMAGES)


class Generation(_GenerationFields):
    """A request to generate images from a prompt."""

    response_format: Literal["b64_json", "url"] | None = None
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100, description="The quality of a JPEG or WebP.")
    stream: bool = False
    partial_images: int = Field(0, ge=0, le=32, description="How many previews to stream for each image.")
    background: Literal["opaque", "transparent", "auto"] | None = Field(
        None, description="Transparent needs a model that generates RGBA, or an edit of a transparent image."
    )
    quality: Ignored = None
    style: Ignored = None
    moderation: Ignored = None
    user: Ignored = None
    safety_identifier: Ignored = None
    complexity: Ignored = None

    hires_scale: float | None = Field(
        None, ge=1, le=MAX_HIRES_SCALE, description="Enlarge the image by this factor, and refine it by img2img."
    )
    hires_strength: float | None = Field(None, gt=0, le=1, description="The img2img strength of the hires pass.")
    hires_steps: int | None = Field(
        None, ge=1, le=MAX_STEPS, description="The hires pass's steps, of which the fraction hires_strength run."
    )
    variation_seed: int | None = Field(None, ge=0, le=MAX_SEED, description="Blend the noise with this seed's.")
    variation_strength: float | None = Field(None, ge=0, le=1, description="The weight of variation_seed's noise.")
    control: list[str] = Field(
        [], max_length=MAX_INPUTS, description="The control images in base64, one for each ControlNet."
    )


class Edit(Generation, _EditFields):
    """A request for img2img, inpainting, or editing by instruction."""

    image: list[Upload] = Field(min_length=1, max_length=MAX_INPUTS, description="The input images; also `images`.")
    mask: Upload | None = Field(
        None, description="Inpaint where this mask is fully transparent, or else where it is white."
    )
    task: Literal["redraw", "edit"] | None = Field(
        None, description="Without a mask: redraw for img2img, or edit to follow the prompt as an instruction."
    )
    store: bool | None = Field(None, description="Accepted for OpenAI's clients, but has no effect.")
    input_fidelity: Ignored = None


class VideoRequest(_VideoFields):
    """A request to generate a video."""

    seconds: float | None = Field(
        None, gt=0, le=MAX_FRAMES, description="The length, in place of num_frames. It is rounded to suit the model."
    )
    input_reference: Upload | None = Field(None, description="The first frame.")
    last_image: Upload | None = Field(None, description="The last frame.")
    hires_scale: float | None = Field(
        None, ge=1, le=MAX_HIRES_SCALE, description="Enlarge the video by this factor, in the model's second stage."
    )


async def read_body(http: Request, body_type: type[BodyType], *, max_files: int) -> BodyType:
    """Read and validate a request's body, which may be JSON or a form."""
    try:
        if http.headers.get("content-type", "").startswith("application/json"):
            return body_type.model_validate_json(await http.body())
        async with http.form(max_files=max_files, max_fields=256, max_part_size=MAX_BODY) as form:
            return body_type.model_validate(await _parse_form(form))
    except ValidationError as error:
        raise from_validation_errors(error.errors()) from None


async def _parse_form(form: FormData) -> dict[str, Any]:
    """Convert a form's fields to the dictionary that the same request would have as JSON.

    OpenAI's SDKs send a list as `name[]`, an object as `name[key]`, and null as an empty string.
    """
    fields: dict[str, Any] = {}
    lists: dict[str, list[Any]] = defaultdict(list)
    lora_columns: dict[str, list[Any]] = defaultdict(list)
    for key, value in form.multi_items():
        name = key.removesuffix("[]")
        content = await value.read() if isinstance(value, UploadFile) else value
        if content == "" and name != "prompt" and not name.endswith("_prompt"):
            continue
        nested = re.fullmatch(r"(?P<field>\w+)(?P<index>\[\d*\])?\[(?P<key>\w+)\].*", name)
        if name.startswith("lora[]["):
            lora_columns[name.removeprefix("lora[][").removesuffix("]")].append(content)
        elif name == "lora":
            try:
                parsed = json.loads(content[:_MAX_LORA_JSON])
            except (ValueError, RecursionError):
                raise ApiError(400, 'lora must be JSON, such as [{"name": "ink", "scale": 0.8}]', name) from None
            lists[name] += parsed if isinstance(parsed, list) else [parsed]
        elif name in _LIST_FIELDS:
            lists[name].append(content)
        elif nested and nested["index"]:
            lists[nested["field"]].append({nested["key"]: content})
        elif nested:
            fields[nested["field"]] = {nested["key"]: content}
        else:
            fields[name] = content
    if len(set(map(len, lora_columns.values()))) > 1:  # The SDK sends all names first, and then all scales.
        raise ApiError(400, "in a form, give a scale for every LoRA or for none", "lora")
    lists["lora"] += [dict(zip(lora_columns, row, strict=True)) for row in zip(*lora_columns.values(), strict=True)]
    return fields | lists


def form_schema(body_type: type[Body]) -> dict[str, Any]:
    """Return the OpenAPI description of a route's body as a multipart form."""
    schema = body_type.model_json_schema()
    del schema["$defs"]
    schema["properties"]["lora"] = {"type": "string", "description": "The list of LoRAs, as JSON."}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}
