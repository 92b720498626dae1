"""The routes of A1111's API that apps use to draw."""

import asyncio
import functools
import json
import time
from dataclasses import dataclass, field, replace
from typing import Any

from fastapi import APIRouter, Request
from PIL import ImageChops, ImageFilter, ImageOps
from PIL.Image import Image, Resampling
from pydantic import BaseModel, ConfigDict, Field

from diffloom.core.errors import InputError
from diffloom.core.options import MAX_SEED, MAX_SIDE, MAX_STEPS
from diffloom.core.parameters import SAMPLERS
from diffloom.data.images import decode_mask
from diffloom.data.prompt_syntax import has_weights, without_weights
from diffloom.generation.inputs import InputPictures
from diffloom.serving.dispatch import Ticket
from diffloom.serving.errors import RefusedError
from diffloom.serving.intake import Intake, Wish, from_base64
from diffloom.serving.service import Encoding, Picture, Service, as_base64
from diffloom.serving.settings import MAX_PICTURES, MAX_PROMPT, MAX_SCALE

_USUAL_SCHEDULES = "automatic", "normal", "uniform", "simple"
# Clients send these in every request. diffloom can do only what they mean when they are off.
_MUST_BE_OFF = (
    "enable_hr",
    "restore_faces",
    "tiling",
    "subseed_strength",
    "script_name",
    "alwayson_scripts",
    "refiner_checkpoint",
    "styles",
)
_NO_LISTS = "sd-vae", "sd-modules", "latent-upscale-modes", "prompt-styles", "hypernetworks", "face-restorers"
_PREVIEWS = 8


class Txt2Img(BaseModel):
    model_config = ConfigDict(extra="allow")
    prompt: str = Field("", max_length=MAX_PROMPT)
    negative_prompt: str | None = Field(None, max_length=MAX_PROMPT)
    seed: int | None = Field(-1, ge=-1, le=MAX_SEED)
    steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    cfg_scale: float | None = Field(None, ge=0, le=MAX_SCALE)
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
    mask_blur: int = Field(4, ge=0, le=256)
    inpainting_mask_invert: bool = False
    resize_mode: int = Field(0, ge=0, le=1, description="0 stretches the picture, and 1 crops it.")


class Answer(BaseModel):
    images: list[str]
    parameters: dict[str, Any]
    info: str


@dataclass(eq=False)
class _Watched:
    """`progress` and `interrupt` name no request, so they concern those from the same address."""

    client: str | None
    ticket: Ticket
    started: float = field(default_factory=time.monotonic)
    shares: dict[int, float] = field(default_factory=dict)
    preview: Image | None = None


def _client_of(request: Request) -> str | None:
    return request.client.host if request.client else None


def routes(service: Service) -> APIRouter:
    router, intake = APIRouter(prefix="/sdapi/v1", tags=["A1111"]), service.intake
    watched: list[_Watched] = []
    samplers = {name: own for name, own in SAMPLERS.items() if own in intake.schedulers}

    async def draw(body: Txt2Img, request: Request) -> Answer:
        wish, notes = await asyncio.to_thread(_wish_of, body, intake, samplers)
        found: dict[int, Picture] = {}
        async with service.queued(wish, request) as ticket:
            watched.append(own := _Watched(_client_of(request), ticket))
            try:
                async for index, news in service.follow(ticket, Encoding()):
                    if isinstance(news, Picture):
                        found[index] = news
                    else:
                        own.shares[index], own.preview = news.share, news.preview or own.preview
            finally:
                watched.remove(own)
        pictures, sampling = [found[index] for index in sorted(found)], ticket.jobs[0].sampling
        info = {"prompt": body.prompt, "negative_prompt": sampling.negative or "", "seed": ticket.jobs[0].seed}
        info |= {"all_seeds": [each.job.seed for each in pictures], "all_prompts": [body.prompt] * len(pictures)}
        info |= {"width": sampling.width, "height": sampling.height, "steps": sampling.steps}
        info |= {"cfg_scale": sampling.guidance, "sd_model_name": intake.name, "notes": notes}
        info |= {"sampler_name": body.sampler_name or body.sampler_index, "interrupted": len(found) < wish.count}
        parameters = body.model_dump(include={*Txt2Img.model_fields} - {"override_settings"})
        return Answer(
            images=[as_base64(each.content) for each in pictures], parameters=parameters, info=json.dumps(info)
        )

    @router.post("/txt2img")
    async def txt2img(body: Txt2Img, request: Request) -> Answer:
        return await draw(body, request)

    @router.post("/img2img")
    async def img2img(body: Img2Img, request: Request) -> Answer:
        return await draw(body, request)

    @router.get("/progress")
    async def progress(request: Request, skip_current_image: bool = False) -> dict[str, Any]:
        own = [each for each in watched if each.client == _client_of(request)]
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
        own = [each for each in watched if each.client == _client_of(request)]
        if len(own) > 1:  # Behind a proxy or an app, they may be different people's.
            raise RefusedError(409, f"{len(own)} requests are from this address; close the connection of one to end it")
        for each in own:
            service.dispatcher.cancel(each.ticket)
        return {}

    @router.get("/options")
    async def options() -> dict[str, Any]:
        skip = intake.assembly.options.clip_skip or 1
        return {
            "sd_model_checkpoint": intake.name,
            "sd_vae": "Automatic",
            "CLIP_stop_at_last_layers": skip,
            "samples_format": "png",
        }

    @router.post("/options")
    async def set_options(body: dict[str, Any]) -> None:
        """Clients may set what is set already."""
        if notes := _notes_on(body, intake):
            raise RefusedError(400, notes[0])

    @router.get("/loras")
    def loras() -> list[dict[str, Any]]:
        return [{"name": name, "alias": name, "path": name, "metadata": {}} for name in intake.adapters()]

    lists: dict[str, Any] = {name: [] for name in _NO_LISTS} | {
        "sd-models": [{"title": intake.name, "model_name": intake.name, "filename": intake.name, "hash": None}],
        "samplers": [{"name": name, "aliases": [own], "options": {}} for name, own in samplers.items()],
        "schedulers": [
            {"name": each.lower(), "label": each}
            for each in ("Automatic", *["Karras"] * ("DPM++ 2M Karras" in samplers))
        ],
        "upscalers": [{"name": "None", "scale": 1}],
        "scripts": {"txt2img": [], "img2img": []},
    }
    for name, content in lists.items():
        router.add_api_route(f"/{name}", _answering(content), name=name)
    return router


def _answering(content: Any) -> Any:
    async def listing() -> Any:
        return content

    return listing


def _notes_on(settings: dict[str, Any], intake: Intake) -> list[str]:
    """On those that are fixed while the server runs. Another model would be no picture of what was asked for."""
    if settings.get("sd_model_checkpoint") not in (None, "", intake.name):
        raise RefusedError(400, f"this server has only the model {intake.name!r}", "sd_model_checkpoint")
    fixed = {"CLIP_stop_at_last_layers": (intake.assembly.options.clip_skip or 1,), "sd_vae": ("Automatic", "None", "")}
    return [
        f"{name} is fixed when the server starts, and stays {usual[0]}"
        for name, usual in fixed.items()
        if settings.get(name) not in (None, *usual)
    ]


def _scheduler_of(body: Txt2Img, samplers: dict[str, str]) -> str | None:
    name, schedule = body.sampler_name or body.sampler_index, (body.scheduler or "automatic").lower()
    if name and schedule == "karras" and not name.lower().endswith("karras"):
        name += " Karras"
    elif schedule not in (*_USUAL_SCHEDULES, "karras") or (schedule == "karras" and not name):
        raise RefusedError(400, f"there is no schedule {body.scheduler!r} for this sampler; use Automatic", "scheduler")
    known = {spelling.lower(): own for title, own in samplers.items() for spelling in (title, own)}
    if name and name.lower() not in known:
        raise RefusedError(
            400, f"this model has no sampler {name!r}; choose from {', '.join(samplers)}", "sampler_name"
        )
    return known[name.lower()] if name else None


def _wish_of(body: Txt2Img, intake: Intake, samplers: dict[str, str]) -> tuple[Wish, list[str]]:
    """With notes on what is done otherwise than A1111 would."""
    extra, count = body.model_extra or {}, body.batch_size * body.n_iter
    for name in (name for name in _MUST_BE_OFF if extra.get(name)):
        raise RefusedError(400, f"diffloom has no {name}; turn it off", name)
    if count > MAX_PICTURES:
        raise RefusedError(400, f"batch_size × n_iter is {count}; the limit is {MAX_PICTURES}", "batch_size")
    usual, notes = intake.usual, _notes_on(body.override_settings or {}, intake)
    size = (body.width or usual.width, body.height or usual.height) if body.width or body.height else None
    settings = {"seed": None if body.seed == -1 else body.seed, "negative": body.negative_prompt or None}
    settings |= {"steps": body.steps, "guidance": body.cfg_scale, "size": size and "{}x{}".format(*size)}  # type: ignore[dict-item]
    wish = Wish(body.prompt, count, settings, scheduler=_scheduler_of(body, samplers), prompt_syntax="a1111")
    wish.previews, wish.reports_steps = _PREVIEWS, True
    if not all(encoder.from_tokens for encoder in intake.model.family.text_encoders):
        notes += _drop_weights(wish)
    if isinstance(body, Img2Img):
        wish.image, wish.settings["strength"] = from_base64(body.init_images[0], "init_images"), body.denoising_strength
        if body.mask:
            wish.mask, wish.read_mask = from_base64(body.mask, "mask"), functools.partial(_read_mask, body)
            notes += ["inpaint_full_res is ignored: the whole picture is drawn"] * bool(extra.get("inpaint_full_res"))
            notes += ["inpainting_fill is always 1, the original"] * (extra.get("inpainting_fill") not in (None, 1))
        if body.resize_mode and size and size[0] * size[1] <= intake.settings.max_pixels:
            wish.adjust = functools.partial(_cropped, size)
    return wish, notes


def _drop_weights(wish: Wish) -> list[str]:
    """These clients put brackets around words unasked, so a model that takes no weights could never serve them."""
    texts = wish.prompt, wish.settings["negative"] or ""
    try:
        if not any(map(has_weights, texts)):
            return []
    except InputError as error:
        raise RefusedError(400, str(error), "prompt") from None
    wish.prompt, wish.settings["negative"] = without_weights(texts[0]), without_weights(texts[1]) or None
    return ["this model takes no weights in a prompt, so they were left out"]


def _read_mask(body: Img2Img, content: bytes) -> Image:
    mask = ImageOps.invert(decode_mask(content)) if body.inpainting_mask_invert else decode_mask(content)
    # The blur only reaches outwards, so that a thin stroke is still redrawn whole.
    return ImageChops.lighter(mask, mask.filter(ImageFilter.GaussianBlur(body.mask_blur)))


def _cropped(size: tuple[int, int], pictures: InputPictures) -> InputPictures:
    image, mask = (each and ImageOps.fit(each, size, Resampling.LANCZOS) for each in (pictures.image, pictures.mask))
    return replace(pictures, image=image, mask=mask)
