"""The routes of OpenAI's image API, and /v1/models."""

import asyncio
import functools
import io
import json
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from PIL import Image
from pydantic import BaseModel, Field

from diffloom.generation.request import PIPELINE_OPTIONS, as_http_field
from diffloom.serving.http.context import current_request
from diffloom.serving.http.errors import ApiError, client_disconnected
from diffloom.serving.openai.bodies import Edit, Generation, form_schema, read_body
from diffloom.serving.openai.files import FileStore
from diffloom.serving.openai.requests import model_not_found, translate_image_request
from diffloom.serving.requests.results import EncodedImage, Encoding, as_base64
from diffloom.serving.requests.service import Service
from diffloom.serving.requests.validation import ClientRequest, RequestValidator
from diffloom.serving.settings import MAX_INPUTS

_NO_USAGE = {
    **dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0),
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
}
"""The token counts that OpenAI's SDK requires in a stream's last event."""


class Result(BaseModel):
    """One generated image, as base64, as a URL, or as both."""

    b64_json: str | None = None
    url: str | None = None
    seed: int


class Results(BaseModel):
    """The response to an image request that is not streamed."""

    created: int
    data: list[Result]
    model: str
    background: str
    output_format: str
    size: str
    notes: list[str] = Field(description="What the server did differently from what the client may expect.")


def routes(service: Service) -> APIRouter:
    """Return the router for OpenAI's image API."""
    router = APIRouter(prefix="/v1", tags=["OpenAI"])
    files = FileStore(service.settings.files)
    common_fields = {"object": "model", "created": int(time.time()), "owned_by": "diffloom"}
    image_responses: Any = {200: {"model": Results, "content": {"text/event-stream": {}}}}

    @router.get("/models")
    def list_models() -> dict[str, Any]:
        """List the served models, and then each one's LoRAs."""
        places = service.dispatcher.pool.places
        # This runs in a thread, and the pool briefly removes a model from `places` when it is used.
        entries = {name: _describe(served, places.get(name, "device")) for name, served in service.validators.items()}
        for model, validator in service.validators.items():
            prefix = "" if model == service.model_names[0] else f"{model}/"
            for lora in validator.adapter_names():
                entries.setdefault(prefix + lora, {"parent": model, "name": lora})
        return {"object": "list", "data": [{"id": name} | common_fields | entry for name, entry in entries.items()]}

    @router.get("/models/{name:path}")
    def get_model(name: str) -> dict[str, Any]:
        for entry in list_models()["data"]:
            if entry["id"] == name:
                return entry
        raise model_not_found(name)

    @router.get("/images/files/{name}", response_class=Response, responses={200: {"content": {"image/*": {}}}})
    def get_file(name: str) -> Response:
        return Response(files.get(name), media_type=f"image/{name.rpartition('.')[2]}")

    @router.post("/images/generations", responses=image_responses)
    async def generate(body: Generation, http: Request) -> Response:
        is_edit = isinstance(body, Edit)
        translate = functools.partial(translate_image_request, body, service)
        request = await (service.run_decoding(http, translate) if is_edit else asyncio.to_thread(translate))
        encoding = Encoding(body.output_format, body.output_compression)
        if body.stream:
            events = _stream(service, request, http, encoding, "image_edit" if is_edit else "image_generation")
            await anext(events)  # This queues the request, while an error can still get its own HTTP status.
            return StreamingResponse(events, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})
        async with service.queued(request, http) as queued:
            events_by_image = service.events(request, queued, encoding)
            images = {index: event async for index, event in events_by_image if isinstance(event, EncodedImage)}
        if len(images) < len(queued.jobs):
            raise client_disconnected()
        results = Results(
            created=int(time.time()),
            data=[await result_of(images[index], body, http) for index in sorted(images)],
            model=images[0].job.model,
            background=_background_of(images[0].content),
            output_format=encoding.format,
            size="{width}x{height}".format(**images[0].record),
            notes=request.notes,
        )
        return JSONResponse(results.model_dump(exclude_none=True))

    @router.post("/images/edits", responses=image_responses, openapi_extra=form_schema(Edit))
    async def edit(http: Request) -> Response:
        if not http.headers.get("content-type", "").startswith(("multipart/form-data", "application/json")):
            raise ApiError(415, "send an edit as multipart/form-data or as application/json")
        return await generate(await read_body(http, Edit, max_files=2 * MAX_INPUTS), http)

    async def result_of(image: EncodedImage, body: Generation, http: Request) -> Result:
        url = None
        # Clients of DALL-E expect a URL unless they have asked for base64.
        if body.response_format == "url" or (body.response_format is None and (body.model or "").startswith("dall-e")):
            name = await asyncio.to_thread(files.add, image.content, body.output_format)
            url = str(http.url_for("get_file", name=name))
        b64_json = None if body.response_format == "url" else as_base64(image.content)
        return Result(b64_json=b64_json, url=url, seed=image.job.seed)

    return router


def _describe(validator: RequestValidator, place: str) -> dict[str, Any]:
    """Return a model's entry in /v1/models, from which the web page builds its form."""
    model = validator.model
    sampling = validator.defaults
    defaults = {
        "size": f"{sampling.width}x{sampling.height}",
        "num_inference_steps": sampling.steps,
        "guidance_scale": sampling.guidance,
        "true_cfg_scale": sampling.true_cfg,
        **({"num_frames": sampling.frames, "fps": sampling.fps} if sampling.frames else {}),
        **({"guidance_scale_2": sampling.guidance_2} if sampling.guidance_2 else {}),
    }
    merged_loras = validator.assembly.options.adapters
    return {
        "folded": [lora.recorded | {"path": validator.public_names[lora.path]} for lora in merged_loras],
        "source": validator.public_names[model.source.choice.name],
        "place": place,
        "draws": "video" if sampling.frames else "pictures",
        "tasks": list(model.tasks),
        "fields": {task: _optional_fields(validator, task) for task in model.tasks},
        "control_pictures": model.control_images,
        "schedulers": validator.schedulers,
        "defaults": defaults,
    }


def _optional_fields(validator: RequestValidator, task: str) -> list[str]:
    """Return the model-specific HTTP fields, such as `true_cfg_scale`, that this model accepts for a task."""
    model = validator.model
    pipelines = model.family.pipelines
    parameters = model.call_defaults(task).keys()
    supported = pipelines.call_names.keys() - validator.unsupported_settings(task)
    is_guided = not pipelines.ignores_guidance(model.source)
    has_cfg = "true_cfg" in supported if "true_cfg" in pipelines.call_names else is_guided
    is_taken = {name: name in supported for name in PIPELINE_OPTIONS} | {
        "guidance": is_guided or "true_cfg" in pipelines.call_names,
        "guidance_2": len(model.denoisers) > 1,
        "negative": has_cfg and parameters & {"negative_prompt", "negative_prompt_embeds"},
        "strength": "strength" in parameters,
        "shift": model.family.flow,
        "hires": task == "text" and "redraw" in model.tasks and not model.control_images,
        "only_masked": task == "inpaint",
        "frames": validator.defaults.frames,
        "fps": validator.defaults.frames,
    }
    return [as_http_field(name) for name in is_taken if is_taken[name]]


def _background_of(content: bytes) -> str:
    with Image.open(io.BytesIO(content)) as image:
        return "transparent" if image.has_transparency_data else "opaque"


async def _stream(
    service: Service, request: ClientRequest, http: Request, encoding: Encoding, kind: str
) -> AsyncIterator[str]:
    """Queue a request, yield an empty string, and then yield its server-sent events.

    Progress is sent in comment lines, which OpenAI's clients ignore.
    """

    def image_event(name: str, index: int, content: bytes, size: str, **more: object) -> str:
        fields = {
            "type": f"{kind}.{name}",
            "b64_json": as_base64(content),
            "created_at": int(time.time()),
            "size": size,
            "output_format": encoding.format,
            "background": _background_of(content),
            "quality": "auto",
            "index": index,
        }
        return f"event: {kind}.{name}\ndata: {json.dumps(fields | more)}\n\n"

    async with service.queued(request, http) as queued:
        previews_sent = [0] * len(queued.jobs)
        yield ""
        try:
            async for index, event in service.events(request, queued, encoding):
                job = queued.jobs[index]
                if isinstance(event, EncodedImage):
                    size = "{width}x{height}".format(**event.record)
                    yield image_event(
                        "completed", index, event.content, size, seed=job.seed, notes=request.notes, usage=_NO_USAGE
                    )
                    continue
                yield f": progress {index} {event.fraction:.3f}\n\n"
                if event.preview:
                    content = await asyncio.to_thread(encoding.encode_preview, event.preview, job)
                    size = f"{job.sampling.width}x{job.sampling.height}"
                    yield image_event("partial_image", index, content, size, partial_image_index=previews_sent[index])
                    previews_sent[index] += 1
        except ApiError as error:
            current_request.get().status = error.status
            yield f"event: error\ndata: {json.dumps(error.body(current_request.get().id))}\n\n"
