"""What a request to OpenAI's image routes means, with further fields for what a diffusion model takes."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Request
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from starlette.datastructures import FormData, UploadFile

from diffloom.data.images import BadImageError, count_pixels, decode_layers
from diffloom.data.masks import openai_mask, outline_mask, transparent_part
from diffloom.errors import InputError
from diffloom.generation.request import MAX_HIRES_SCALE, MAX_PADDING, Hires
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.options import MAX_SEED, MAX_SHIFT, MAX_STEPS, parse_size
from diffloom.serving.http.errors import RefusedError, invalid
from diffloom.serving.requests.service import Service
from diffloom.serving.requests.sizes import deliver_size
from diffloom.serving.requests.validation import ImageRequest, RequestValidator, from_base64
from diffloom.serving.settings import MAX_BODY, MAX_IMAGES, MAX_INPUT_PIXELS, MAX_INPUTS, MAX_PROMPT, MAX_SCALE

# Clients that cannot be configured name these.
_OPENAIS_MODELS = "dall-e", "gpt-image", "chatgpt-image"
_LISTS = "image", "control", "control_scale", "control_mode"
_LONGEST_SIDES: dict[str | None, int] = {"webp": 16383, "jpeg": 65500}
_LONGEST_LORA_FIELD = 64 << 10
_OPENAIS_MULTIPLE = 16
# OpenAI's fields for what no served model does.
_UNSUPPORTED = {
    **dict.fromkeys(("frame_count", "frame_duration_ms"), "GIF output; use /v1/videos"),
    "svg": "SVG output; use png, jpeg or webp",
    "markup": "markup; send a mask",
    **dict.fromkeys(("previous_request_id", "encrypted_edit_state"), "stored edits; send the image again"),
}

Body = TypeVar("Body", bound=BaseModel)
Guidance = Annotated[float | None, Field(ge=0, le=MAX_SCALE)]
Scale = Annotated[float, Field(ge=-MAX_SCALE, le=MAX_SCALE)]
Name = Annotated[str, Field(max_length=300)]


def _content_of(value: Any) -> Any:
    """Return the bytes of an image that is a form's file, base64, or OpenAI's object with an `image_url`."""
    if isinstance(value, dict):
        if "image_url" not in value:
            raise ValueError("this server stores no files; send the image itself, or a data URL as image_url")
        value = value["image_url"]
    try:
        return from_base64(value, "it") if isinstance(value, str) else value
    except RefusedError as error:
        raise ValueError(str(error)) from None


Upload = Annotated[bytes, BeforeValidator(_content_of)]


class Fields(BaseModel):
    """A request to OpenAI's API. A field that is null counts as left out, and an unknown one is refused."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _read_given(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        for name in given:
            if feature := _UNSUPPORTED.get(name):
                raise RefusedError(400, f"diffloom does not support {feature}", name)
        if "images" in given and "image" in cls.model_fields.keys() - given.keys():  # That is its name in JSON.
            given["image"] = given.pop("images")
        return given


class LoraField(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: Name
    scale: Scale = 1.0


class Generation(Fields):
    prompt: str = Field(max_length=MAX_PROMPT)
    model: Name | None = Field(None, description="A served model, or an adapter to use at scale 1.")
    n: int | None = Field(None, ge=1, le=MAX_IMAGES)
    size: Name | None = Field(None, description="WIDTHxHEIGHT, or auto.")
    response_format: Literal["b64_json", "url"] | None = None
    output_format: Literal["png", "jpeg", "webp"] | None = None
    output_compression: int | None = Field(None, ge=0, le=100, description="The quality of a JPEG or WebP.")
    stream: bool | None = None
    partial_images: int | None = Field(None, ge=0, le=32)
    background: Literal["opaque", "transparent", "auto"] | None = Field(
        None, description="Only an edit can be transparent."
    )
    quality: Name | None = Field(None, description="Has no effect; use num_inference_steps.")
    style: Name | None = Field(None, description="Has no effect.")
    moderation: Name | None = Field(None, description="Has no effect.")
    user: Name | None = Field(None, description="Has no effect.")
    safety_identifier: Name | None = Field(None, description="Has no effect.")
    complexity: Name | None = Field(None, description="Has no effect.")

    seed: int | None = Field(None, ge=0, le=MAX_SEED, description="Image i has seed + i.")
    negative_prompt: str | None = Field(None, max_length=MAX_PROMPT)
    num_inference_steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    guidance_scale: Guidance = None
    true_cfg_scale: Guidance = None
    guidance_rescale: float | None = Field(None, ge=0, le=1)
    strength: float | None = Field(None, gt=0, le=1)
    scheduler: Name | None = None
    shift: float | None = Field(None, ge=0.01, le=MAX_SHIFT, description="A fixed shift for a flow model's schedule.")
    hires_scale: float | None = Field(None, ge=1, le=MAX_HIRES_SCALE, description="Enlarge the image, and redraw it.")
    hires_strength: float | None = Field(None, gt=0, le=1)
    hires_steps: int | None = Field(None, ge=1, le=MAX_STEPS, description="Before hires_strength shortens them.")
    variation_seed: int | None = Field(None, ge=0, le=MAX_SEED, description="The noise is turned towards this seed's.")
    variation_strength: float | None = Field(None, ge=0, le=1)
    prompt_syntax: Literal["plain", "a1111"] | None = None
    lora: list[LoraField] = Field([], max_length=64)
    control: list[str] = Field(
        [], max_length=MAX_INPUTS, description="The control images in base64, one for each ControlNet."
    )
    control_scale: list[Scale] = Field([], max_length=MAX_INPUTS)
    control_mode: list[Annotated[int, Field(ge=0, le=1000)]] = Field([], max_length=MAX_INPUTS)


class Edit(Generation):
    image: list[Upload] = Field(min_length=1, max_length=MAX_INPUTS, description="It may also be called images.")
    store: bool | None = Field(None, description="Has no effect.")
    mask: Upload | None = Field(
        None, description="The image is redrawn where the mask is fully transparent, or else where it is white."
    )
    task: Literal["redraw", "edit"] | None = Field(
        None, description="Whether to edit or redraw, if there is no mask and the model can do both."
    )
    only_masked: bool = Field(False, description="Draw a crop around the mask, at size or the model's own.")
    padding: int | None = Field(None, ge=0, le=MAX_PADDING, description="The pixels around the mask in that crop.")
    input_fidelity: Name | None = Field(None, description="Has no effect; use strength.")


def no_model(name: str) -> RefusedError:
    return RefusedError(404, f"there is no model {name[:100]!r}; /v1/models lists them", "model", "model_not_found")


def chosen_model(name: str | None, service: Service) -> tuple[RequestValidator, str | None]:
    """Return the model that `model` names, and any adapter: one of the default model's, or `MODEL/ADAPTER`."""
    if not name or name in service.names:
        return service.intake(name), None
    for model in (each for each in service.names if name.startswith(f"{each}/")):
        if service.intake(model).has_adapter(adapter := name.removeprefix(f"{model}/")):
            return service.intake(model), adapter
    if (default := service.intakes.get(service.names[0])) and default.has_adapter(name):
        return service.intake(), name
    if name.startswith(_OPENAIS_MODELS):
        return service.intake(), None
    raise no_model(name)


def adapters_of(loras: list[LoraField], named: str | None) -> list[AdapterChoice]:
    """Return the LoRAs of a request's `lora`, after the one that its `model` has named."""
    chosen = [AdapterChoice(each.name, each.scale, has_own_scale="scale" in each.model_fields_set) for each in loras]
    if named and all(each.path != named for each in chosen):
        chosen.insert(0, AdapterChoice(named, has_own_scale=False))
    return chosen


def size_of(text: str | None) -> tuple[int, int] | None:
    """Return the size that a request asks for, or None if it leaves that to the server."""
    if text in (None, "", "auto"):
        return None
    try:
        return parse_size(text)
    except InputError as error:
        raise RefusedError(400, str(error), "size") from None


def _keeps_transparency(asked: ImageRequest) -> bool:
    image = asked.uploads.image
    if image is None or asked.uploads.transparency == "nowhere":
        return False
    with suppress(BadImageError):  # Reading it as the image says what is wrong.
        return count_pixels(image) > MAX_INPUT_PIXELS or decode_layers(image)[1] is not None
    return True


def _finishing(body: Generation) -> dict[str, Any]:
    for name, needed in (
        ("hires_strength", "hires_scale"),
        ("hires_steps", "hires_scale"),
        ("variation_seed", "variation_strength"),
        ("variation_strength", "variation_seed"),
    ):
        if getattr(body, name) is not None and getattr(body, needed) is None:
            raise RefusedError(400, f"{name} needs {needed}", name)
    hires = body.hires_scale and Hires(body.hires_scale, body.hires_strength or Hires.strength, body.hires_steps)
    variation = None if body.variation_seed is None else (body.variation_seed, body.variation_strength)
    crop = {"only_masked": body.only_masked, "padding": body.padding} if isinstance(body, Edit) else {}
    return {"hires": hires, "variation": variation} | crop


def image_request_of(body: Generation, service: Service) -> ImageRequest:
    intake, named = chosen_model(body.model, service)
    adapters = adapters_of(body.lora, named)
    settings = {"seed": body.seed, "negative": body.negative_prompt}
    numbers: dict[str, Any] = {
        "steps": body.num_inference_steps,
        "guidance": body.guidance_scale,
        "true_cfg": body.true_cfg_scale,
    }
    if intake.model.family.pipelines.call_names["guidance"] != "guidance_scale" and body.true_cfg_scale is not None:
        numbers |= {"guidance": body.true_cfg_scale, "true_cfg": None}
    numbers |= {"guidance_rescale": body.guidance_rescale, "strength": body.strength}
    numbers |= {"control_scales": tuple(body.control_scale), "control_modes": tuple(body.control_mode)}
    asked = ImageRequest(
        body.prompt,
        body.n or 1,
        settings | numbers | _finishing(body),
        adapters,
        body.scheduler,
        body.prompt_syntax,
        body.shift,
        model=intake.name,
    )
    asked.uploads.controls = [from_base64(each, "control") for each in body.control]
    asked.previews, asked.reports_steps = (body.partial_images or 0) * bool(body.stream), bool(body.stream)
    asked.longest_side = _LONGEST_SIDES.get(body.output_format)
    if isinstance(body, Edit):
        _add_images(asked, body, intake)
    if size := size_of(body.size):
        if asked.settings.get("only_masked") or any(side % _OPENAIS_MULTIPLE for side in size):
            asked.settings["size"] = body.size
        else:
            deliver_size(asked, size, intake)
    if body.background == "transparent" and not _keeps_transparency(asked):
        message = "the model cannot generate transparency; it can only keep that of an uploaded image, as png or webp"
        raise RefusedError(400, message, "background")
    return asked


def _add_images(asked: ImageRequest, body: Edit, intake: RequestValidator) -> None:
    """A model that follows instructions does so. Any other redraws the image, or the part that is marked."""
    model, first, uploads = intake.model, body.image[0], asked.uploads
    follows = "edit" in model.tasks and (model.own_task == "edit" or "redraw" not in model.tasks)
    is_edit = body.mask is None and (body.task == "edit" or (body.task is None and follows and body.strength is None))
    # Open WebUI sends a chat's earlier images after the latest, and OpenAI's mask is for the first.
    taken = (model.family.pipelines.most_references or MAX_INPUTS) if is_edit else 1
    if len(body.image) > taken:
        asked.notes.append(f"this task takes one image, so only the first of the {len(body.image)} was used")
    if is_edit:
        uploads.references = body.image[:taken]
        return
    uploads.image, uploads.mask, uploads.read_mask = first, body.mask, openai_mask
    if body.background == "opaque" or body.output_format == "jpeg":
        uploads.transparency = "nowhere"
    with suppress(BadImageError):  # Reading it as the image says what is wrong.
        if body.mask is None and body.task is None and count_pixels(first) <= MAX_INPUT_PIXELS:
            part = transparent_part(first)
            uploads.mask = first if part else None
            is_cutout = body.background == "transparent" or (part == "background" and body.background != "opaque")
            if part and is_cutout:
                uploads.read_mask = outline_mask
                uploads.transparency = "nowhere" if body.output_format == "jpeg" else "everywhere"


async def read_body(request: Request, kind: type[Body], *, most_files: int) -> Body:
    """Read a request that is JSON or a form."""
    try:
        if request.headers.get("content-type", "").startswith("application/json"):
            return kind.model_validate_json(await request.body())
        async with request.form(max_files=most_files, max_fields=256, max_part_size=MAX_BODY) as form:
            return kind.model_validate(await _fields_of(form))
    except ValidationError as error:
        raise invalid(error.errors()) from None


async def _fields_of(form: FormData) -> dict[str, Any]:
    """Read a form. OpenAI's SDKs spell a list as `name[]`, an object as `name[key]`, and null as an empty text."""
    lists: dict[str, list[Any]] = defaultdict(list)
    by_key: dict[str, list[Any]] = defaultdict(list)
    fields: dict[str, Any] = {}
    for key, value in form.multi_items():
        name, content = key.removesuffix("[]"), await value.read() if isinstance(value, UploadFile) else value
        if content == "" and name != "prompt" and not name.endswith("_prompt"):
            continue
        if name.startswith("lora[]["):
            by_key[name.removeprefix("lora[][").removesuffix("]")].append(content)
        elif name == "lora":
            try:
                parsed = json.loads(content[:_LONGEST_LORA_FIELD])
            except (ValueError, RecursionError):
                raise RefusedError(400, 'lora must be JSON, such as [{"name": "ink", "scale": 0.8}]', name) from None
            lists[name] += parsed if isinstance(parsed, list) else [parsed]
        elif name in _LISTS:
            lists[name].append(content)
        elif nested := re.fullmatch(r"(\w+)(\[\d*\])?\[(\w+)\].*", name):
            if nested[2]:
                lists[nested[1]].append({nested[3]: content})
            else:
                fields[nested[1]] = {nested[3]: content}
        else:
            fields[name] = content
    if len(set(map(len, by_key.values()))) > 1:  # The SDK sends all names, and then all scales.
        raise RefusedError(400, "in a form, give a scale for every adapter or for none", "lora")
    lists["lora"] += [dict(zip(by_key, values, strict=True)) for values in zip(*by_key.values(), strict=True)]
    return fields | lists


def form_schema(kind: type[BaseModel]) -> dict[str, Any]:
    schema = kind.model_json_schema(ref_template="#/components/schemas/{model}")
    del schema["$defs"]
    schema["properties"]["lora"] = {"type": "string", "description": "The list, as JSON."}
    return {"required": True, "content": {"multipart/form-data": {"schema": schema}}}
