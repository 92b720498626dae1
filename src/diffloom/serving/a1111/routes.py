"""The routes of A1111's API that apps use to draw."""

import asyncio
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, Request
from PIL.Image import Image
from pydantic import BaseModel

from diffloom.assembly.arguments import a1111_guidance
from diffloom.data.images import BadImageError, text_in
from diffloom.interop.a1111.parameters import parameters_of, parse_parameters
from diffloom.interop.a1111.samplers import SAMPLERS
from diffloom.serving.a1111.finishing import UPSCALERS, Enlarging, enlarged
from diffloom.serving.a1111.requests import (
    Img2Img,
    Txt2Img,
    image_request_of,
    require_fixed_settings,
    samplers_of,
    schedules_of,
)
from diffloom.serving.http.context import current_context
from diffloom.serving.http.errors import RefusedError
from diffloom.serving.http.keys import ANONYMOUS, SHARED
from diffloom.serving.queue.dispatch import Ticket
from diffloom.serving.queue.messages import ImageJob
from diffloom.serving.requests.service import EncodedImage, Encoding, Service, as_base64
from diffloom.serving.requests.validation import ImageRequest, RequestValidator, from_base64

_NO_LISTS = "sd-vae", "sd-modules", "latent-upscale-modes", "prompt-styles", "hypernetworks", "face-restorers"
_LONGEST_PNG_TEXT = 1 << 20
_MOST_OWNERS = 4096
Owner = tuple[str, str | None]
_REFRESHED = "checkpoints", "loras", "vae", "embeddings"


class PngInfo(BaseModel):
    image: str


class Answer(BaseModel):
    images: list[str]
    parameters: dict[str, Any]
    info: str


@dataclass(eq=False)
class _Watched:
    owner: Owner
    ticket: Ticket
    started: float = field(default_factory=time.monotonic)
    shares: dict[int, float] = field(default_factory=dict)
    preview: Image | None = None


def _owner_of(request: Request) -> Owner:
    """`progress`, `interrupt` and `options` name no request, so they belong to a named key, or else to an address."""
    key = current_context().key
    return key, request.client.host if request.client and key in (ANONYMOUS, SHARED) else None


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/sdapi/v1", tags=["A1111"])
    watched: list[_Watched] = []
    chosen: dict[Owner, str] = {}

    def validator_of(request: Request, settings: Mapping[str, Any] | None = None) -> RequestValidator:
        if (name := (settings or {}).get("sd_model_checkpoint")) in (None, ""):
            return service.intake(chosen.get(_owner_of(request)))
        if name not in service.names:
            message = f"this server has only the model(s) {', '.join(map(repr, service.names))}"
            raise RefusedError(400, message, "sd_model_checkpoint")
        return service.intake(name)

    def choose_model(request: Request, intake: RequestValidator) -> None:
        chosen.pop(owner := _owner_of(request), None)
        chosen[owner] = intake.name
        if len(chosen) > _MOST_OWNERS:
            del chosen[next(iter(chosen))]

    async def draw(body: Txt2Img, request: Request) -> Answer:
        intake = validator_of(request, body.override_settings)
        asked = await asyncio.to_thread(image_request_of, body, intake)
        if not body.override_settings_restore_afterwards:
            choose_model(request, intake)
        found: dict[int, EncodedImage] = {}
        async with service.queued(asked, request) as ticket:
            watched.append(own := _Watched(_owner_of(request), ticket))
            try:
                async for index, news in service.follow(asked, ticket, Encoding()):
                    if isinstance(news, EncodedImage):
                        found[index] = news
                    else:
                        own.shares[index], own.preview = news.share, news.preview or own.preview
            finally:
                watched.remove(own)
        encoded = [found[index] for index in sorted(found)]
        info = _info(body, asked, ticket.jobs[0], encoded, intake)
        parameters = body.model_dump(include={*type(body).model_fields} - {"override_settings", "alwayson_scripts"})
        if isinstance(body, Img2Img) and not body.include_init_images:
            parameters |= {"init_images": None, "mask": None}
        images = [as_base64(each.content) for each in encoded] if body.send_images else []
        return Answer(images=images, parameters=parameters, info=json.dumps(info))

    @router.post("/txt2img")
    async def txt2img(body: Txt2Img, request: Request) -> Answer:
        return await draw(body, request)

    @router.post("/img2img")
    async def img2img(body: Img2Img, request: Request) -> Answer:
        return await draw(body, request)

    @router.post("/png-info")
    async def png_info(body: PngInfo, request: Request) -> dict[str, Any]:
        return await service.decoding(request, lambda: _png_info(from_base64(body.image, "image")))

    @router.get("/progress")
    async def progress(request: Request, skip_current_image: bool = False) -> dict[str, Any]:
        own = [each for each in watched if each.owner == _owner_of(request)]
        state = {"skipped": False, "interrupted": False, "job": "", "job_count": len(own), "job_no": 0}
        state |= {"sampling_step": 0, "sampling_steps": 0}
        answer = {"progress": 0.0, "eta_relative": 0.0, "state": state, "current_image": None, "textinfo": None}
        for first in own[:1]:
            jobs = first.ticket.jobs
            share, steps = min(1.0, sum(first.shares.values()) / len(jobs)), jobs[0].sampling.steps
            state |= {"sampling_step": round(share * steps), "sampling_steps": steps}
            answer |= {
                "progress": share,
                "eta_relative": share and (time.monotonic() - first.started) * (1 / share - 1),
            }
            if first.preview and not skip_current_image:
                answer["current_image"] = as_base64(
                    await asyncio.to_thread(Encoding().of_preview, first.preview, jobs[0])
                )
        return answer

    @router.post("/interrupt")
    async def interrupt(request: Request) -> dict[str, Any]:
        own = [each for each in watched if each.owner == _owner_of(request)]
        if len(own) > 1:  # Behind a proxy or an app, they may be different people's.
            raise RefusedError(
                409,
                f"{len(own)} requests are from this key or address, so it is unclear which to interrupt; "
                "to end a request, close its connection",
            )
        for each in own:
            service.dispatcher.cancel(each.ticket)
        return {}

    @router.get("/options")
    async def options(request: Request) -> dict[str, Any]:
        intake = validator_of(request)
        return {
            "sd_model_checkpoint": intake.name,
            "sd_vae": "Automatic",
            "CLIP_stop_at_last_layers": intake.assembly.options.clip_skip or 1,
            "samples_format": "png",
        }

    @router.post("/options")
    async def set_options(body: dict[str, Any], request: Request) -> None:
        """Clients may choose their own model, and set what is set already."""
        intake = validator_of(request, body)
        require_fixed_settings(body, intake)
        choose_model(request, intake)

    @router.post("/extra-single-image")
    async def extra_single_image(body: Enlarging, request: Request) -> dict[str, str]:
        content = await service.decoding(request, lambda: Encoding().of(enlarged(body)))
        return {"html_info": "", "image": as_base64(content)}

    @router.get("/loras")
    def loras(request: Request) -> list[dict[str, Any]]:
        return [
            {"name": name, "alias": name, "path": name, "metadata": {}} for name in validator_of(request).adapters()
        ]

    @router.get("/samplers")
    async def samplers(request: Request) -> list[dict[str, Any]]:
        return [
            {"name": name, "aliases": [own], "options": {}} for own, name in samplers_of(validator_of(request)).items()
        ]

    @router.get("/schedulers")
    async def schedulers(request: Request) -> list[dict[str, Any]]:
        return [{"name": name, "label": label} for name, label in schedules_of(validator_of(request)).items()]

    @router.get("/embeddings")
    async def embeddings(request: Request) -> dict[str, Any]:
        words = validator_of(request).assembly.words
        return {"loaded": {word: {"vectors": count} for word, count in words.items()}, "skipped": {}}

    lists: dict[str, Any] = {name: [] for name in _NO_LISTS} | {
        "sd-models": [{"title": name, "model_name": name, "filename": name, "hash": None} for name in service.intakes],
        "upscalers": [{"name": name, "scale": 1 if name == "None" else 4} for name in UPSCALERS],
        "scripts": {"txt2img": [], "img2img": []},
    }
    for name, content in lists.items():
        router.add_api_route(f"/{name}", _answering(content), name=name)
    for name in _REFRESHED:  # The lists are always fresh.
        router.add_api_route(f"/refresh-{name}", _answering(None), methods=["POST"], name=f"refresh-{name}")
    return router


def _answering(content: object) -> Any:
    async def listing() -> Any:
        return content

    return listing


def _info(
    body: Txt2Img, asked: ImageRequest, job: ImageJob, images: list[EncodedImage], intake: RequestValidator
) -> dict[str, Any]:
    """Return the keys of A1111's `info` that clients read, and diffloom's `notes`."""
    sampling, count = job.sampling, len(images)
    width, height = asked.crop if asked.crop and not sampling.hires else (sampling.width, sampling.height)
    subseed, subseed_strength = sampling.variation or (-1, 0)
    return {
        "prompt": body.prompt,
        "all_prompts": [body.prompt] * count,
        "negative_prompt": sampling.negative or "",
        "all_negative_prompts": [sampling.negative or ""] * count,
        "seed": job.seed,
        "all_seeds": [each.job.seed for each in images],
        "subseed": subseed,
        "all_subseeds": [(each.job.sampling.variation or (-1,))[0] for each in images],
        "subseed_strength": subseed_strength,
        "styles": [],
        "restore_faces": False,
        "width": width,
        "height": height,
        "steps": sampling.steps,
        "batch_size": body.batch_size,
        **a1111_guidance(intake.model, sampling),
        "sampler_name": body.sampler_name or body.sampler_index or SAMPLERS.get(intake.sampler),
        "denoising_strength": sampling.passes[-1].strength,
        "clip_skip": intake.assembly.options.clip_skip or 1,
        "sd_model_name": intake.name,
        "index_of_first_image": 0,
        "infotexts": [parameters_of(each.record) for each in images],
        "interrupted": count < asked.count,
        "notes": asked.notes,
    }


def _png_info(content: bytes) -> dict[str, Any]:
    try:
        items = text_in(content)
    except BadImageError as error:
        raise RefusedError(400, f"the image {error}", "image") from None
    if sum(len(key) + len(text) for key, text in items.items()) > _LONGEST_PNG_TEXT:
        raise RefusedError(400, f"the image's texts have over {_LONGEST_PNG_TEXT:,} characters", "image")
    text = items.pop("parameters", "")
    return {"info": text, "items": items, "parameters": parse_parameters(text)}
