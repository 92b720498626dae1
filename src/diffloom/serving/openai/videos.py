"""The routes of OpenAI's video API. A clip takes minutes, so it is a job that its client asks after."""

import asyncio
import contextlib
import functools
import io
import secrets
import time
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from PIL import ImageOps
from pydantic import BaseModel, Field

from diffloom.generation.inputs import cropped
from diffloom.io.logs import log
from diffloom.media.videos import overview
from diffloom.options import MAX_FPS, MAX_FRAMES, MAX_SEED, MAX_SHIFT, MAX_STEPS
from diffloom.serving.http.context import current_context
from diffloom.serving.http.errors import RefusedError
from diffloom.serving.openai.files import KEPT_SECONDS, Files
from diffloom.serving.openai.requests import (
    Fields,
    Guidance,
    LoraField,
    Name,
    Upload,
    adapters_of,
    chosen_model,
    form_schema,
    read_body,
    size_of,
)
from diffloom.serving.queue.dispatch import Ticket
from diffloom.serving.requests.service import EncodedImage, Encoding, Service
from diffloom.serving.requests.sizes import deliver_size
from diffloom.serving.requests.validation import ImageRequest
from diffloom.serving.settings import MAX_PROMPT

_MOST_JOBS = 1000
_LARGEST_SPRITE = 320, 320


class VideoRequest(Fields):
    prompt: str = Field(max_length=MAX_PROMPT)
    model: Name | None = Field(None, description="A served model, or an adapter to use at scale 1.")
    seconds: float | None = Field(
        None, gt=0, le=MAX_FRAMES, description="It is rounded to a length that the model has."
    )
    size: Name | None = Field(None, description="WIDTHxHEIGHT.")
    input_reference: Upload | None = Field(None, description="The first frame.")

    last_image: Upload | None = None
    num_frames: int | None = Field(None, ge=1, le=MAX_FRAMES, description="In place of seconds.")
    fps: int | None = Field(None, ge=1, le=MAX_FPS)
    seed: int | None = Field(None, ge=0, le=MAX_SEED)
    negative_prompt: str | None = Field(None, max_length=MAX_PROMPT)
    num_inference_steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    guidance_scale: Guidance = None
    guidance_scale_2: Guidance = None
    scheduler: Name | None = None
    shift: float | None = Field(None, ge=0.01, le=MAX_SHIFT)
    lora: list[LoraField] = Field([], max_length=64)


class Problem(BaseModel):
    code: str
    message: str


class VideoStatus(BaseModel):
    id: str
    object: Literal["video"] = "video"
    model: str
    prompt: str
    size: str
    seconds: str
    seed: int
    status: Literal["queued", "in_progress", "completed", "failed"] = "queued"
    progress: int = 0
    created_at: int
    completed_at: int | None = None
    expires_at: int | None = None
    error: Problem | None = None
    remixed_from_video_id: None = None
    notes: list[str]


@dataclass
class _Job:
    video: VideoStatus
    key: str
    ticket: Ticket | None
    file: str = ""
    task: asyncio.Task[None] = field(init=False)


def _request_of(body: VideoRequest, service: Service) -> ImageRequest:
    videos = [name for name, intake in service.intakes.items() if intake.model.latent_space.is_video]
    is_unnamed = not body.model or (body.model.startswith("sora") and body.model not in service.names)
    intake, named = chosen_model(next(iter(videos), None) if is_unnamed else body.model, service)
    if body.seconds and body.num_frames:
        raise RefusedError(400, "give either seconds or num_frames", "seconds")
    rate, space = body.fps or intake.usual.fps or 1, intake.model.latent_space
    settings = {"seed": body.seed, "negative": body.negative_prompt, "fps": body.fps}
    settings |= {"frames": space.nearest_frames(body.seconds * rate) if body.seconds else body.num_frames}
    numbers = {"steps": body.num_inference_steps, "guidance": body.guidance_scale, "guidance_2": body.guidance_scale_2}
    adapters = adapters_of(body.lora, named)
    asked = ImageRequest(body.prompt, 1, settings | numbers, adapters, body.scheduler, "plain", body.shift)
    asked.model = intake.name
    asked.is_video = True
    asked.reports_steps = True
    asked.uploads.image = body.input_reference
    asked.uploads.last_image = body.last_image
    asked.field_names = {"--image": "input_reference"}
    if size := size_of(body.size):
        if size[0] % 2 or size[1] % 2:
            raise RefusedError(400, "an MP4's sides must be even; give another size", "size")
        deliver_size(asked, size, intake, cropped)
    return asked


def _still_of(video: bytes, variant: str) -> Response:
    """Return a video's first frame as a WebP, or four of its frames as a JPEG."""
    import av

    with av.open(io.BytesIO(video), "r") as container:
        frames = (frame.to_image() for frame in container.decode(video=0))
        if variant == "thumbnail":
            return Response(Encoding("webp", 90).of(next(frames)), media_type="image/webp")
        small = [ImageOps.contain(frame, _LARGEST_SPRITE) for frame in frames]
    return Response(Encoding("jpeg", 90).of(overview(small)), media_type="image/jpeg")


class _Jobs:
    """Each belongs to the key that asked for it. They live in this process, and end with it."""

    def __init__(self, service: Service) -> None:
        self._service, self._jobs, self.files = service, dict[str, _Job](), Files(service.settings.files)

    async def start(self, asked: ImageRequest, request: Request) -> VideoStatus:
        (first,) = jobs = await self._service.jobs(asked, request)
        sampling, place = first.sampling, contextlib.ExitStack()
        video = VideoStatus(
            id=f"video_{secrets.token_hex(16)}",
            model=first.model,
            prompt=first.prompt,
            size="{}x{}".format(*asked.crop or (sampling.width, sampling.height)),
            seconds=f"{(sampling.frames or 1) / (sampling.fps or 1):.3g}",
            seed=first.seed,
            created_at=int(time.time()),
            notes=asked.notes,
        )
        ticket = place.enter_context(self._service.dispatcher.queued(jobs))
        job = self._jobs[video.id] = _Job(video, first.key, ticket)
        job.task = asyncio.create_task(self._follow(job, asked, ticket))
        job.task.add_done_callback(lambda task: place.close())
        return video

    async def _follow(self, job: _Job, asked: ImageRequest, ticket: Ticket) -> None:
        video = job.video
        try:
            async for _, news in self._service.follow(asked, ticket, Encoding("mp4")):
                if isinstance(news, EncodedImage):
                    job.file = await asyncio.to_thread(self.files.add, news.content, "mp4")
                else:
                    video.progress = min(99, int(100 * news.share))
        except RefusedError as error:
            video.error = Problem(code=str(error.status), message=error.body["error"]["message"])
        except Exception:
            log.exception("%s could not be finished", video.id)
        if not (job.file or video.error):
            video.error = Problem(
                code="500", message="the clip could not be finished; the server's log has the details"
            )
        video.status, video.progress = ("completed", 100) if job.file else ("failed", video.progress)
        video.completed_at, video.expires_at = int(time.time()), int(time.time()) + KEPT_SECONDS
        job.ticket = None  # It holds the uploads.
        log.info("%s has %s", video.id, video.status)
        ended = [name for name, each in self._jobs.items() if each.video.expires_at]
        for name in ended[:-_MOST_JOBS]:
            del self._jobs[name]

    def own(self) -> dict[str, _Job]:
        key, now = current_context().key, time.time()
        self._jobs = {name: job for name, job in self._jobs.items() if (job.video.expires_at or now) >= now}
        for job in self._jobs.values():
            if job.ticket and job.ticket.started:
                job.video.status = "in_progress"
        return {name: job for name, job in self._jobs.items() if job.key == key}

    def get(self, name: str) -> _Job:
        if (job := self.own().get(name)) is None:
            raise RefusedError(404, "there is no such video, or it has expired", "video_id")
        return job

    def remove(self, name: str) -> None:
        self.get(name).task.cancel()
        self.files.remove(self._jobs.pop(name).file)


def routes(service: Service) -> APIRouter:
    router, jobs = APIRouter(prefix="/v1/videos", tags=["OpenAI"]), _Jobs(service)

    @router.post("", openapi_extra={"requestBody": form_schema(VideoRequest)})
    async def create(request: Request) -> VideoStatus:
        asked = await asyncio.to_thread(
            functools.partial(_request_of, await read_body(request, VideoRequest, most_files=2), service)
        )
        return await jobs.start(asked, request)

    @router.get("")
    async def list_videos(
        after: str | None = None,
        limit: Annotated[int, Query(ge=0, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> dict[str, Any]:
        names = list(own := jobs.own())[:: 1 if order == "asc" else -1]
        names = names[names.index(jobs.get(after).video.id) + 1 :] if after else names
        page = names[:limit]
        ends = {"first_id": page[0] if page else None, "last_id": page[-1] if page else None}
        return {"object": "list", "data": [own[name].video for name in page], "has_more": len(names) > limit, **ends}

    @router.get("/{video_id}")
    async def retrieve(video_id: str) -> VideoStatus:
        return jobs.get(video_id).video

    @router.delete("/{video_id}")
    async def delete(video_id: str) -> dict[str, Any]:
        """Forget a clip, and stop drawing it if it is not finished."""
        jobs.remove(video_id)
        return {"id": video_id, "object": "video.deleted", "deleted": True}

    @router.get(
        "/{video_id}/content", response_class=Response, responses={200: {"content": {"video/mp4": {}, "image/*": {}}}}
    )
    async def content(video_id: str, variant: Literal["video", "thumbnail", "spritesheet"] = "video") -> Response:
        if not (job := jobs.get(video_id)).file:
            raise RefusedError(409, f"this video has the status {job.video.status}, and so no content", "video_id")
        video = await asyncio.to_thread(jobs.files.get, job.file)
        if variant == "video":
            return Response(video, media_type="video/mp4")
        return await asyncio.to_thread(_still_of, video, variant)

    return router
