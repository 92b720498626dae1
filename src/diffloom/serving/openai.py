"""OpenAI's image API, with further fields for what a diffusion model takes."""

import asyncio
import functools
import json
import secrets
import time
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.datastructures import FormData, UploadFile

from diffloom.data.images import BadImageError, count_pixels
from diffloom.data.masks import openai_mask, outline_mask, transparent_part
from diffloom.data.prompt_syntax import adapter_marks, has_adapters, without_adapters
from diffloom.errors import InputError
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.options import MAX_SEED, MAX_SHIFT, MAX_STEPS
from diffloom.serving.errors import RefusedError, invalid
from diffloom.serving.intake import ImageRequest, from_base64
from diffloom.serving.service import Encoding, Picture, Service, as_base64
from diffloom.serving.settings import MAX_BODY, MAX_INPUT_PIXELS, MAX_INPUTS, MAX_PICTURES, MAX_PROMPT, MAX_SCALE

# Clients that cannot be configured name these.
_OPENAIS_MODELS = "dall-e", "gpt-image", "chatgpt-image"
_KEPT_BYTES, _KEPT_SECONDS = 256 << 20, 3600
_LISTS = "image", "control", "control_scale", "control_mode"
_LONGEST_SIDES: dict[str | None, int] = {"webp": 16383, "jpeg": 65500}
_LONGEST_LORA_FIELD = 64 << 10

Guidance = Annotated[float | None, Field(ge=0, le=MAX_SCALE)]
Scale = Annotated[float, Field(ge=-MAX_SCALE, le=MAX_SCALE)]
Name = Annotated[str, Field(max_length=300)]


class Lora(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: Name
    scale: Scale = 1.0


class Generation(BaseModel):
    model_config = ConfigDict(extra="forbid")
    prompt: str = Field(max_length=MAX_PROMPT)
    model: Name | None = Field(None, description="The served model, or an adapter to use at scale 1.")
    n: int | None = Field(None, ge=1, le=MAX_PICTURES)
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

    seed: int | None = Field(None, ge=0, le=MAX_SEED, description="Picture i has seed + i.")
    negative_prompt: str | None = Field(None, max_length=MAX_PROMPT)
    num_inference_steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    guidance_scale: Guidance = None
    true_cfg_scale: Guidance = None
    guidance_rescale: float | None = Field(None, ge=0, le=1)
    strength: float | None = Field(None, gt=0, le=1)
    scheduler: Name | None = None
    shift: float | None = Field(None, ge=0.01, le=MAX_SHIFT, description="A fixed shift for a flow model's schedule.")
    prompt_syntax: Literal["plain", "a1111"] | None = None
    lora: list[Lora] = Field([], max_length=64)
    control: list[str] = Field([], max_length=MAX_INPUTS, description="In base64, one for each ControlNet.")
    control_scale: list[Scale] = Field([], max_length=MAX_INPUTS)
    control_mode: list[Annotated[int, Field(ge=0, le=1000)]] = Field([], max_length=MAX_INPUTS)


class Edit(Generation):
    image: list[bytes] = Field(min_length=1, max_length=MAX_INPUTS)
    mask: bytes | None = Field(None, description="Redrawn where it is fully transparent, or else white.")
    task: Literal["redraw", "edit"] | None = Field(None, description="Without a mask, for a model that does both.")
    input_fidelity: Name | None = Field(None, description="Has no effect; use strength.")


class Result(BaseModel):
    b64_json: str | None = None
    url: str | None = None
    seed: int


class Results(BaseModel):
    created: int
    data: list[Result]
    output_format: str
    size: str
    notes: list[str] = Field(description="What was done otherwise than the client may expect.")


class _Files:
    """Pictures that were asked for by URL. Whoever has the URL may fetch one, as an <img> sends no key."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, tuple[float, bytes]] = OrderedDict()
        self._bytes = 0

    def add(self, content: bytes, suffix: str) -> str:
        name, now = f"{secrets.token_urlsafe(24)}.{suffix}", time.monotonic()
        while self._kept and (self._bytes > _KEPT_BYTES or next(iter(self._kept.values()))[0] < now):
            self._bytes -= len(self._kept.popitem(last=False)[1][1])
        self._kept[name], self._bytes = (now + _KEPT_SECONDS, content), self._bytes + len(content)
        return name

    def get(self, name: str) -> bytes:
        if name not in self._kept or self._kept[name][0] < time.monotonic():
            raise RefusedError(404, "there is no such picture, or it has expired")
        return self._kept[name][1]


def routes(service: Service) -> APIRouter:
    router, intake, files, started = (
        APIRouter(prefix="/v1", tags=["OpenAI"]),
        service.intake,
        _Files(),
        int(time.time()),
    )
    answers: Any = {200: {"model": Results, "content": {"text/event-stream": {}}}}

    def describe(name: str) -> dict[str, Any]:
        entry: dict[str, Any] = {"id": name, "object": "model", "created": started, "owned_by": "diffloom"}
        if name != intake.name:
            return entry | {"parent": intake.name}
        usual = intake.usual
        defaults = {"size": f"{usual.width}x{usual.height}", "num_inference_steps": usual.steps}
        defaults |= {"guidance_scale": usual.guidance, "true_cfg_scale": usual.true_cfg}
        entry |= intake.without_paths({"folded": [each.recorded for each in intake.assembly.options.adapters]})
        return entry | {"tasks": list(intake.model.tasks), "schedulers": intake.schedulers, "defaults": defaults}

    @router.get("/models")
    def list_models() -> dict[str, Any]:
        """The model, and then its adapters."""
        return {"object": "list", "data": list(map(describe, dict.fromkeys([intake.name, *intake.adapters()])))}

    @router.get("/models/{name:path}")
    def get_model(name: str) -> dict[str, Any]:
        if name != intake.name and name not in intake.adapters():
            raise _no_model(name)
        return describe(name)

    @router.get("/images/files/{name}", response_class=Response, responses={200: {"content": {"image/*": {}}}})
    async def get_file(name: str) -> Response:
        return Response(files.get(name), media_type=f"image/{name.rpartition('.')[2]}")

    @router.post("/images/generations", responses=answers)
    async def generate(body: Generation, request: Request) -> Response:
        return await answer(body, request)

    @router.post("/images/edits", responses=answers, openapi_extra={"requestBody": _form_schema()})
    async def edit(request: Request) -> Response:
        if not request.headers.get("content-type", "").startswith("multipart/form-data"):
            raise RefusedError(415, "send an edit as multipart/form-data")
        async with request.form(max_files=2 * MAX_INPUTS, max_fields=256, max_part_size=MAX_BODY) as form:
            body = await _from_form(form)
        return await answer(body, request)

    async def answer(body: Generation, request: Request) -> Response:
        read = functools.partial(_image_request_of, body, service)
        asked = await (service.decoding(request, read) if isinstance(body, Edit) else asyncio.to_thread(read))
        encoding = Encoding(
            body.output_format or "png", 100 if body.output_compression is None else body.output_compression
        )
        if body.stream:
            events = _stream(
                service, asked, request, encoding, "image_edit" if isinstance(body, Edit) else "image_generation"
            )
            await anext(events)  # Up to here, a refusal can still have its status.
            return StreamingResponse(events, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})
        async with service.queued(asked, request) as ticket:
            found = {
                index: each
                async for index, each in service.follow(asked, ticket, encoding)
                if isinstance(each, Picture)
            }
        if len(found) < asked.count:
            raise RefusedError(499, "the client has left")
        data = []
        for picture in map(found.__getitem__, range(asked.count)):
            if body.response_format == "url":
                place = {"url": str(request.url_for("get_file", name=files.add(picture.content, encoding.format)))}
            else:
                place = {"b64_json": as_base64(picture.content)}
            data.append(place | {"seed": picture.job.seed})
        about = {"output_format": encoding.format, "size": _size_of(found[0]), "notes": asked.notes}
        return JSONResponse({"created": int(time.time()), "data": data, **about})

    return router


def _no_model(name: str) -> RefusedError:
    return RefusedError(404, f"there is no model {name[:100]!r}; /v1/models lists them", "model", "model_not_found")


def _size_of(picture: Picture) -> str:
    return "{width}x{height}".format(**picture.record)


def _image_request_of(body: Generation, service: Service) -> ImageRequest:
    intake, adapters = service.intake, [AdapterChoice(each.name, each.scale) for each in body.lora]
    if body.model and body.model != intake.name:
        if intake.has_adapter(body.model):
            adapters = [AdapterChoice(body.model)] * all(each.path != body.model for each in adapters) + adapters
        elif not body.model.startswith(_OPENAIS_MODELS):
            raise _no_model(body.model)
    settings = {"seed": body.seed, "negative": body.negative_prompt, "size": None if body.size == "auto" else body.size}
    numbers: dict[str, Any] = {
        "steps": body.num_inference_steps,
        "guidance": body.guidance_scale,
        "true_cfg": body.true_cfg_scale,
    }
    if intake.model.family.call_names["guidance"] != "guidance_scale" and body.true_cfg_scale is not None:
        numbers |= {"guidance": body.true_cfg_scale, "true_cfg": None}
    numbers |= {"guidance_rescale": body.guidance_rescale, "strength": body.strength}
    numbers |= {"control_scales": tuple(body.control_scale), "control_modes": tuple(body.control_mode)}
    asked = ImageRequest(
        body.prompt, body.n or 1, settings | numbers, adapters, body.scheduler, body.prompt_syntax, body.shift
    )
    if has_adapters(body.prompt) and (body.prompt_syntax or intake.assembly.options.prompt_syntax) == "plain":
        _take_marks(asked, is_literal=body.prompt_syntax == "plain")
    asked.uploads.controls = [from_base64(each, "control") for each in body.control]
    asked.previews, asked.reports_steps = (body.partial_images or 0) * bool(body.stream), bool(body.stream)
    asked.longest_side = _LONGEST_SIDES.get(body.output_format)
    if isinstance(body, Edit):
        _add_pictures(asked, body, service)
    if body.background == "transparent" and (asked.uploads.mask is None or asked.uploads.transparency == "nowhere"):
        message = "the model draws no transparency; it can only keep that of an inpainted picture, as png or webp"
        raise RefusedError(400, message, "background")
    return asked


def _take_marks(asked: ImageRequest, *, is_literal: bool) -> None:
    """A chat app has only the prompt to name an adapter in, so `<lora:name>` counts even in plain text."""
    if is_literal:
        asked.notes.append("prompt_syntax is plain, so <lora:…> was read as text and chose no adapter")
        return
    try:
        asked.adapters = [*asked.adapters, *adapter_marks(asked.prompt)]
    except InputError as error:
        raise RefusedError(400, str(error), "prompt") from None
    asked.prompt = without_adapters(asked.prompt)


def _add_pictures(asked: ImageRequest, body: Edit, service: Service) -> None:
    """A model that follows instructions does so. Any other redraws the picture, or the part that is marked."""
    model, first, uploads = service.intake.model, body.image[0], asked.uploads
    follows = "edit" in model.tasks and (model.own_task == "edit" or "redraw" not in model.tasks)
    is_edit = body.mask is None and (body.task == "edit" or (body.task is None and follows and body.strength is None))
    # Open WebUI sends a chat's earlier pictures after the latest, and OpenAI's mask is for the first.
    taken = (model.family.most_references or MAX_INPUTS) if is_edit else 1
    if len(body.image) > taken:
        asked.notes.append(f"this task takes one picture, so only the first of the {len(body.image)} was used")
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


async def _from_form(form: FormData) -> Edit:
    """OpenAI's SDKs spell a list as `name[]`, and a list of objects as `name[][key]`."""
    lists: dict[str, list[Any]] = defaultdict(list)
    by_key: dict[str, list[Any]] = defaultdict(list)
    fields: dict[str, Any] = {}
    for key, value in form.multi_items():
        name, content = key.removesuffix("[]"), await value.read() if isinstance(value, UploadFile) else value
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
        else:
            fields[name] = content
    if len(set(map(len, by_key.values()))) > 1:  # The SDK sends all names, and then all scales.
        raise RefusedError(400, "in a form, give a scale for every adapter or for none", "lora")
    lists["lora"] += [dict(zip(by_key, values, strict=True)) for values in zip(*by_key.values(), strict=True)]
    try:
        return Edit.model_validate(fields | lists)
    except ValidationError as error:
        raise invalid(error.errors()) from None


def _form_schema() -> dict[str, Any]:
    schema = Edit.model_json_schema(ref_template="#/components/schemas/{model}")
    del schema["$defs"]
    schema["properties"]["lora"] = {"type": "string", "description": "The list, as JSON."}
    return {"required": True, "content": {"multipart/form-data": {"schema": schema}}}


async def _stream(
    service: Service, asked: ImageRequest, request: Request, encoding: Encoding, kind: str
) -> AsyncIterator[str]:
    """Server-sent events. Progress goes in comments, which OpenAI's clients pass over."""
    previews = [0] * asked.count

    def event(name: str, index: int, content: bytes, size: str, **more: Any) -> str:
        fields = {
            "type": f"{kind}.{name}",
            "b64_json": as_base64(content),
            "created_at": int(time.time()),
            "size": size,
        }
        fields |= {"output_format": encoding.format, "background": "opaque", "quality": "auto", "index": index, **more}
        return f"event: {fields['type']}\ndata: {json.dumps(fields)}\n\n"

    async with service.queued(asked, request) as ticket:
        yield ""
        try:
            async for index, news in service.follow(asked, ticket, encoding):
                if isinstance(news, Picture):
                    yield event("completed", index, news.content, _size_of(news), seed=news.job.seed, notes=asked.notes)
                    continue
                yield f": progress {index} {news.share:.3f}\n\n"
                if news.preview:
                    sampling = ticket.jobs[index].sampling
                    content = await asyncio.to_thread(encoding.of_preview, news.preview, ticket.jobs[index])
                    size, number = f"{sampling.width}x{sampling.height}", previews[index]
                    previews[index] += 1
                    yield event("partial_image", index, content, size, partial_image_index=number)
        except RefusedError as error:
            yield f"event: error\ndata: {json.dumps(error.body)}\n\n"
