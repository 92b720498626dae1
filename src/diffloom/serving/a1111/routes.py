"""The routes under /sdapi/v1: the part of A1111's API that apps use to generate images."""

import asyncio
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, Request
from PIL.Image import Image

from diffloom.assembly.arguments import a1111_guidance
from diffloom.data.images import BadImageError, text_in
from diffloom.interop.a1111.parameters import parameters_of, parse_parameters
from diffloom.interop.a1111.samplers import SAMPLERS
from diffloom.serving.a1111.bodies import GeneratedImages, Img2Img, PngInfo, Txt2Img, Upscale
from diffloom.serving.a1111.requests import check_fixed_settings, samplers_of, schedules_of, translate
from diffloom.serving.a1111.upscaling import UPSCALERS, upscale
from diffloom.serving.http.context import current_request
from diffloom.serving.http.errors import ApiError
from diffloom.serving.http.keys import ANONYMOUS, SHARED
from diffloom.serving.queue.dispatch import QueuedRequest
from diffloom.serving.queue.messages import ImageJob
from diffloom.serving.requests.results import EncodedImage, Encoding, as_base64
from diffloom.serving.requests.service import Service
from diffloom.serving.requests.uploads import from_base64
from diffloom.serving.requests.validation import ClientRequest, RequestValidator

_EMPTY_LISTS = "sd-vae", "sd-modules", "latent-upscale-modes", "prompt-styles", "hypernetworks", "face-restorers"
_MAX_PNG_TEXT = 1 << 20
_MAX_CALLERS = 4096
Caller = tuple[str, str | None]
"""The name of an API key, and the client's address unless the key identifies one user."""


@dataclass(eq=False)
class _ActiveRequest:
    """An unfinished request, as the `progress` and `interrupt` routes see it."""

    caller: Caller
    queued: QueuedRequest
    fractions: dict[int, float] = field(default_factory=dict)
    preview: Image | None = None


def _caller_of(http: Request) -> Caller:
    """Identify the client. `progress`, `interrupt` and `options` carry no request id, so they apply to a caller."""
    key = current_request.get().key
    return key, http.client.host if http.client and key in (ANONYMOUS, SHARED) else None


def routes(service: Service) -> APIRouter:
    """Return the router for A1111's API."""
    router = APIRouter(prefix="/sdapi/v1", tags=["A1111"])
    active: list[_ActiveRequest] = []
    chosen_models: dict[Caller, str] = {}

    def validator_for(http: Request, settings: Mapping[str, Any] | None = None) -> RequestValidator:
        """Return the `RequestValidator` for the model in `sd_model_checkpoint`, or the client's last choice."""
        if (name := (settings or {}).get("sd_model_checkpoint")) in (None, ""):
            return service.validator(chosen_models.get(_caller_of(http)))
        if name not in service.model_names:
            message = f"this server has no such model; choose from {', '.join(map(repr, service.model_names))}"
            raise ApiError(400, message, "sd_model_checkpoint")
        return service.validator(name)

    def choose_model(http: Request, name: str) -> None:
        chosen_models.pop(_caller_of(http), None)  # The caller moves to the end, and the oldest is forgotten first.
        chosen_models[_caller_of(http)] = name
        if len(chosen_models) > _MAX_CALLERS:
            del chosen_models[next(iter(chosen_models))]

    @router.post("/txt2img")
    async def txt2img(body: Txt2Img, http: Request) -> GeneratedImages:
        validator = validator_for(http, body.override_settings)
        request = await asyncio.to_thread(translate, body, validator)
        if not body.override_settings_restore_afterwards:
            choose_model(http, validator.name)
        finished: dict[int, EncodedImage] = {}
        async with service.queued(request, http) as queued:
            state = _ActiveRequest(_caller_of(http), queued)
            active.append(state)
            try:
                async for index, event in service.events(request, queued, Encoding()):
                    if isinstance(event, EncodedImage):
                        finished[index] = event
                    else:
                        state.fractions[index] = event.fraction
                        state.preview = event.preview or state.preview
            finally:
                active.remove(state)
        images = [finished[index] for index in sorted(finished)]
        parameters = body.model_dump(include={*type(body).model_fields} - {"override_settings", "alwayson_scripts"})
        if isinstance(body, Img2Img) and not body.include_init_images:
            parameters |= {"init_images": None, "mask": None}
        return GeneratedImages(
            images=[as_base64(image.content) for image in images] if body.send_images else [],
            parameters=parameters,
            info=json.dumps(_info(body, request, queued.jobs[0], images, validator)),
        )

    @router.post("/img2img")
    async def img2img(body: Img2Img, http: Request) -> GeneratedImages:
        return await txt2img(body, http)

    @router.post("/png-info")
    async def png_info(body: PngInfo, http: Request) -> dict[str, Any]:
        return await service.run_decoding(http, lambda: _png_info(from_base64(body.image, "image")))

    @router.get("/progress")
    async def progress(http: Request, skip_current_image: bool = False) -> dict[str, Any]:
        """Return the progress and the latest preview of the caller's oldest unfinished request."""
        own = [state for state in active if state.caller == _caller_of(http)]
        fraction = eta = 0.0
        steps = 0
        preview = None
        if own:
            jobs = own[0].queued.jobs
            steps = jobs[0].sampling.steps
            fraction = min(1.0, sum(own[0].fractions.values()) / len(jobs))
            eta = fraction and (time.monotonic() - own[0].queued.queued_at) * (1 / fraction - 1)
            if own[0].preview and not skip_current_image:
                preview = as_base64(await asyncio.to_thread(Encoding().encode_preview, own[0].preview, jobs[0]))
        state = {
            "skipped": False,
            "interrupted": False,
            "job": "",
            "job_count": len(own),
            "job_no": 0,
            "sampling_step": round(fraction * steps),
            "sampling_steps": steps,
        }
        return {"progress": fraction, "eta_relative": eta, "state": state, "current_image": preview, "textinfo": None}

    @router.post("/interrupt")
    async def interrupt(http: Request) -> dict[str, Any]:
        """Cancel the caller's unfinished request."""
        own = [state for state in active if state.caller == _caller_of(http)]
        if len(own) > 1:  # Behind a proxy or an app, they may belong to different people.
            raise ApiError(
                409,
                f"{len(own)} requests are from this key or address, so it is unclear which to interrupt; "
                "to end a request, close its connection",
            )
        if own:
            service.dispatcher.cancel(own[0].queued)
        return {}

    @router.get("/options")
    async def options(http: Request) -> dict[str, Any]:
        validator = validator_for(http)
        return {
            "sd_model_checkpoint": validator.name,
            "sd_vae": "Automatic",
            "CLIP_stop_at_last_layers": validator.assembly.options.clip_skip or 1,
            "samples_format": "png",
        }

    @router.post("/options")
    async def set_options(body: dict[str, Any], http: Request) -> None:
        """Choose the caller's model. The VAE and the clip skip cannot be changed, and other options are ignored."""
        validator = validator_for(http, body)
        check_fixed_settings(body, validator)
        choose_model(http, validator.name)

    @router.post("/extra-single-image")
    async def extra_single_image(body: Upscale, http: Request) -> dict[str, str]:
        content = await service.run_decoding(http, lambda: Encoding().encode(upscale(body)))
        return {"html_info": "", "image": as_base64(content)}

    @router.get("/loras")
    def loras(http: Request) -> list[dict[str, Any]]:
        names = validator_for(http).adapter_names()
        return [{"name": name, "alias": name, "path": name, "metadata": {}} for name in names]

    @router.get("/samplers")
    async def samplers(http: Request) -> list[dict[str, Any]]:
        return [
            {"name": title, "aliases": [name], "options": {}}
            for name, title in samplers_of(validator_for(http)).items()
        ]

    @router.get("/schedulers")
    async def schedulers(http: Request) -> list[dict[str, Any]]:
        return [{"name": name, "label": label} for name, label in schedules_of(validator_for(http)).items()]

    @router.get("/embeddings")
    async def embeddings(http: Request) -> dict[str, Any]:
        words = validator_for(http).assembly.words
        return {"loaded": {word: {"vectors": count} for word, count in words.items()}, "skipped": {}}

    constants: dict[str, Any] = {name: [] for name in _EMPTY_LISTS} | {
        "sd-models": [
            {"title": name, "model_name": name, "filename": name, "hash": None} for name in service.validators
        ],
        "upscalers": [{"name": name, "scale": 1 if name == "None" else 4} for name in UPSCALERS],
        "scripts": {"txt2img": [], "img2img": []},
    }
    for name, content in constants.items():
        router.add_api_route(f"/{name}", _constant_route(content), name=name)
    for name in ("checkpoints", "loras", "vae", "embeddings"):  # The lists are never stale, so these do nothing.
        router.add_api_route(f"/refresh-{name}", _constant_route(None), methods=["POST"], name=f"refresh-{name}")
    return router


def _constant_route(content: object) -> Any:
    async def route() -> Any:
        return content

    return route


def _info(
    body: Txt2Img, request: ClientRequest, job: ImageJob, images: list[EncodedImage], validator: RequestValidator
) -> dict[str, Any]:
    """Return a response's `info`: the keys that A1111's clients read, and diffloom's `notes`."""
    sampling = job.sampling
    width, height = request.crop if request.crop and not sampling.hires else (sampling.width, sampling.height)
    subseed, subseed_strength = sampling.variation or (-1, 0)
    return {
        "prompt": body.prompt,
        "all_prompts": [body.prompt] * len(images),
        "negative_prompt": sampling.negative or "",
        "all_negative_prompts": [sampling.negative or ""] * len(images),
        "seed": job.seed,
        "all_seeds": [image.job.seed for image in images],
        "subseed": subseed,
        "all_subseeds": [(image.job.sampling.variation or (-1,))[0] for image in images],
        "subseed_strength": subseed_strength,
        "styles": [],
        "restore_faces": False,
        "width": width,
        "height": height,
        "steps": sampling.steps,
        "batch_size": body.batch_size,
        **a1111_guidance(validator.model, sampling),
        "sampler_name": body.sampler_name or body.sampler_index or SAMPLERS.get(validator.default_sampler),
        "denoising_strength": sampling.passes[-1].strength,
        "clip_skip": validator.assembly.options.clip_skip or 1,
        "sd_model_name": validator.name,
        "index_of_first_image": 0,
        "infotexts": [parameters_of(image.record) for image in images],
        "interrupted": len(images) < request.settings["count"],
        "notes": request.notes,
    }


def _png_info(content: bytes) -> dict[str, Any]:
    """Return an image's embedded texts, and the A1111 parameters that are parsed from them."""
    try:
        items = text_in(content)
    except BadImageError as error:
        raise ApiError(400, f"the image {error}", "image") from None
    if sum(len(key) + len(text) for key, text in items.items()) > _MAX_PNG_TEXT:
        raise ApiError(
            400,
            f"the image's metadata is over the limit of {_MAX_PNG_TEXT:,} characters; send an image with less",
            "image",
        )
    text = items.pop("parameters", "")
    return {"info": text, "items": items, "parameters": parse_parameters(text)}
