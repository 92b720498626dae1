"""The routes of OpenAI's image API."""

import asyncio
import functools
import inspect
import io
import json
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from PIL import Image
from pydantic import BaseModel, Field

from diffloom.serving.http.context import current_context
from diffloom.serving.http.errors import RefusedError
from diffloom.serving.openai.files import Files
from diffloom.serving.openai.requests import Edit, Generation, form_schema, image_request_of, no_model, read_body
from diffloom.serving.requests.service import EncodedImage, Encoding, Service, as_base64
from diffloom.serving.requests.validation import ImageRequest, RequestValidator
from diffloom.serving.settings import MAX_INPUTS

# OpenAI's SDK requires these in a stream's last event. No tokens are billed here.
_NO_USAGE = {
    **dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0),
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
}


class Result(BaseModel):
    b64_json: str | None = None
    url: str | None = None
    seed: int


class Results(BaseModel):
    created: int
    data: list[Result]
    model: str
    background: str
    output_format: str
    size: str
    notes: list[str] = Field(description="What the server did differently from what the client may expect.")


def routes(service: Service) -> APIRouter:
    router, files, started = APIRouter(prefix="/v1", tags=["OpenAI"]), Files(service.settings.files), int(time.time())
    answers: Any = {200: {"model": Results, "content": {"text/event-stream": {}}}}

    def entries() -> dict[str, dict[str, Any]]:
        places = service.dispatcher.pool.places
        found = {name: _describe(intake, places.get(name, "device")) for name, intake in service.intakes.items()}
        for model, intake in service.intakes.items():
            for name in intake.adapters():
                found.setdefault(
                    name if model == service.names[0] else f"{model}/{name}", {"parent": model, "name": name}
                )
        common = {"object": "model", "created": started, "owned_by": "diffloom"}
        return {name: {"id": name} | common | entry for name, entry in found.items()}

    @router.get("/models")
    def list_models() -> dict[str, Any]:
        """The models, and then each one's adapters."""
        return {"object": "list", "data": list(entries().values())}

    @router.get("/models/{name:path}")
    def get_model(name: str) -> dict[str, Any]:
        if (entry := entries().get(name)) is None:
            raise no_model(name)
        return entry

    @router.get("/images/files/{name}", response_class=Response, responses={200: {"content": {"image/*": {}}}})
    def get_file(name: str) -> Response:
        return Response(files.get(name), media_type=f"image/{name.rpartition('.')[2]}")

    @router.post("/images/generations", responses=answers)
    async def generate(body: Generation, request: Request) -> Response:
        return await answer(body, request)

    @router.post("/images/edits", responses=answers, openapi_extra={"requestBody": form_schema(Edit)})
    async def edit(request: Request) -> Response:
        if not request.headers.get("content-type", "").startswith(("multipart/form-data", "application/json")):
            raise RefusedError(415, "send an edit as multipart/form-data or as application/json")
        return await answer(await read_body(request, Edit, most_files=2 * MAX_INPUTS), request)

    async def answer(body: Generation, request: Request) -> Response:
        read = functools.partial(image_request_of, body, service)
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
                if isinstance(each, EncodedImage)
            }
        if len(found) < asked.count:
            raise RefusedError(499, "the client has left")
        data = []
        for image in map(found.__getitem__, range(asked.count)):
            result: dict[str, Any] = {"seed": image.job.seed}
            if body.response_format != "url":
                result["b64_json"] = as_base64(image.content)
            if body.response_format == "url" or (body.response_format is None and _expects_url(body.model)):
                name = await asyncio.to_thread(files.add, image.content, encoding.format)
                result["url"] = str(request.url_for("get_file", name=name))
            data.append(result)
        about = {"output_format": encoding.format, "size": _size_of(found[0]), "notes": asked.notes}
        about |= {"background": _background_of(found[0].content), "model": found[0].job.model}
        return JSONResponse({"created": int(time.time()), "data": data, **about})

    return router


def _describe(intake: RequestValidator, place: str) -> dict[str, Any]:
    usual, model, spec = intake.usual, intake.model, intake.model.family.pipelines
    defaults = {"size": f"{usual.width}x{usual.height}", "num_inference_steps": usual.steps}
    defaults |= {"guidance_scale": usual.guidance, "true_cfg_scale": usual.true_cfg}
    defaults |= {"num_frames": usual.frames, "fps": usual.fps} if usual.frames else {}
    defaults |= {"guidance_scale_2": usual.guidance_2} if usual.guidance_2 else {}
    is_guided = not spec.ignores_guidance(model.source)

    def fields_of(task: str) -> list[str]:
        taken, lacking = inspect.signature(model.pipeline_class(task).__call__).parameters, intake.lacking(task)
        numbers = spec.call_names.keys() - lacking.keys()
        has_branch = "true_cfg" in numbers if "true_cfg" in spec.call_names else is_guided
        optional = {
            "guidance_scale": is_guided or "true_cfg" in spec.call_names,
            "negative_prompt": has_branch
            and not taken.keys().isdisjoint({"negative_prompt", "negative_prompt_embeds"}),
            "true_cfg_scale": "true_cfg" in numbers,
            "guidance_rescale": "guidance_rescale" in numbers,
            "strength": "strength" in taken,
            "shift": model.family.flow,
            "hires_scale": task == "text" and "redraw" in model.tasks and not model.control_images,
            "only_masked": task == "inpaint",
            **dict.fromkeys(("num_frames", "fps"), usual.frames),
            "guidance_scale_2": len(model.denoisers) > 1,
        }
        return [name for name, is_taken in optional.items() if is_taken]

    return intake.without_paths({"folded": [each.recorded for each in intake.assembly.options.adapters]}) | {
        "source": intake.source,
        "place": place,
        "draws": "video" if usual.frames else "pictures",
        "tasks": list(model.tasks),
        "fields": {task: fields_of(task) for task in model.tasks},
        "control_pictures": model.control_images,
        "schedulers": intake.schedulers,
        "defaults": defaults,
    }


def _expects_url(model: str | None) -> bool:
    """Return whether a client names one of OpenAI's models that answer with a URL unless they are told otherwise."""
    return model is not None and model.startswith("dall-e")


def _background_of(content: bytes) -> str:
    with Image.open(io.BytesIO(content)) as image:
        return "transparent" if image.has_transparency_data else "opaque"


def _size_of(image: EncodedImage) -> str:
    return "{width}x{height}".format(**image.record)


async def _stream(
    service: Service, asked: ImageRequest, request: Request, encoding: Encoding, kind: str
) -> AsyncIterator[str]:
    """Server-sent events. Progress goes in comments, which OpenAI's clients pass over."""
    previews = [0] * asked.count

    def event(name: str, index: int, content: bytes, size: str, **more: object) -> str:
        fields = {
            "type": f"{kind}.{name}",
            "b64_json": as_base64(content),
            "created_at": int(time.time()),
            "size": size,
        }
        fields |= {"output_format": encoding.format, "background": _background_of(content), "quality": "auto"}
        fields |= {"index": index, **more}
        return f"event: {fields['type']}\ndata: {json.dumps(fields)}\n\n"

    async with service.queued(asked, request) as ticket:
        yield ""
        try:
            async for index, news in service.follow(asked, ticket, encoding):
                if isinstance(news, EncodedImage):
                    about = {"seed": news.job.seed, "notes": asked.notes, "usage": _NO_USAGE}
                    yield event("completed", index, news.content, _size_of(news), **about)
                    continue
                yield f": progress {index} {news.share:.3f}\n\n"
                if news.preview:
                    sampling = ticket.jobs[index].sampling
                    content = await asyncio.to_thread(encoding.of_preview, news.preview, ticket.jobs[index])
                    size, number = f"{sampling.width}x{sampling.height}", previews[index]
                    previews[index] += 1
                    yield event("partial_image", index, content, size, partial_image_index=number)
        except RefusedError as error:
            current_context().status = error.status
            yield f"event: error\ndata: {json.dumps(error.body)}\n\n"
