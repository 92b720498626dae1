"""The routes of OpenAI's video API. A video takes minutes, so it is a background job that the client polls."""

import asyncio
import contextlib
import io
import secrets
import time
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from PIL import ImageOps
from pydantic import BaseModel

from diffloom.io.logs import log
from diffloom.media.videos import overview
from diffloom.serving.http.context import current_request
from diffloom.serving.http.errors import ApiError
from diffloom.serving.openai.bodies import VideoRequest, form_schema, read_body
from diffloom.serving.openai.files import KEPT_SECONDS, FileStore
from diffloom.serving.openai.requests import translate_video_request
from diffloom.serving.queue.dispatch import QueuedRequest
from diffloom.serving.requests.results import EncodedImage, Encoding
from diffloom.serving.requests.service import Service
from diffloom.serving.requests.validation import ClientRequest

_MAX_ENDED_JOBS = 1000
_MAX_SPRITE_SIZE = 320, 320


class VideoError(BaseModel):
    code: str
    message: str


class VideoStatus(BaseModel):
    """The state of a video job, as OpenAI's clients read it."""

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
    error: VideoError | None = None
    remixed_from_video_id: None = None
    notes: list[str]


@dataclass
class _VideoJob:
    video: VideoStatus
    key: str
    """The name of the API key that owns the job."""
    queued: QueuedRequest | None
    file: str = ""
    task: asyncio.Task[None] = field(init=False)


def routes(service: Service) -> APIRouter:
    """Return the router for OpenAI's video API. Its jobs are kept in memory, so they end with the server."""
    router = APIRouter(prefix="/v1/videos", tags=["OpenAI"])
    files = FileStore(service.settings.files)
    jobs: dict[str, _VideoJob] = {}

    def own_jobs() -> dict[str, _VideoJob]:
        """Return the jobs of the request's API key, after dropping expired jobs and updating the status of others."""
        for video_id, job in list(jobs.items()):
            if job.video.expires_at and job.video.expires_at < time.time():
                del jobs[video_id]
            elif job.queued and job.queued.started_at:
                job.video.status = "in_progress"
        return {video_id: job for video_id, job in jobs.items() if job.key == current_request.get().key}

    def own_job(video_id: str) -> _VideoJob:
        if (job := own_jobs().get(video_id)) is None:
            raise ApiError(
                404, "there is no such video, or it has expired; /v1/videos lists the current ones", "video_id"
            )
        return job

    async def run(job: _VideoJob, request: ClientRequest, queued: QueuedRequest) -> None:
        """Keep a job's status up to date until it ends, and store its MP4."""
        video = job.video
        error = VideoError(code="500", message="the video could not be finished; the server's log has the details")
        try:
            async for _, event in service.events(request, queued, Encoding("mp4")):
                if isinstance(event, EncodedImage):
                    job.file = await asyncio.to_thread(files.add, event.content, "mp4")
                video.progress = 100 if isinstance(event, EncodedImage) else min(99, int(100 * event.fraction))
        except ApiError as failure:
            error = VideoError(code=str(failure.status), message=failure.body(video.id)["detail"])
        except Exception:
            log.exception("%s could not be finished", video.id)
        video.status = "completed" if job.file else "failed"
        video.error = None if job.file else error
        video.completed_at = int(time.time())
        video.expires_at = video.completed_at + KEPT_SECONDS
        job.queued = None  # This frees the uploads.
        log.info("%s has %s", video.id, video.status)
        ended = [video_id for video_id, other in jobs.items() if other.video.expires_at]
        for video_id in ended[:-_MAX_ENDED_JOBS]:
            del jobs[video_id]

    @router.post("", openapi_extra=form_schema(VideoRequest))
    async def create(http: Request) -> VideoStatus:
        body = await read_body(http, VideoRequest, max_files=2)
        request = await asyncio.to_thread(translate_video_request, body, service)
        (image_job,) = await service.make_jobs(request, http)
        sampling = image_job.sampling.passes[-1]
        video = VideoStatus(
            id=f"video_{secrets.token_hex(16)}",
            model=image_job.model,
            prompt=image_job.prompt,
            size="{}x{}".format(*request.crop or (sampling.width, sampling.height)),
            seconds=f"{(sampling.frames or 1) / (sampling.fps or 1):.3g}",
            seed=image_job.seed,
            created_at=int(time.time()),
            notes=request.notes,
        )
        # The job is queued now, so that a full queue gives a 429, and leaves the queue when its task ends.
        in_queue = contextlib.ExitStack()
        queued = in_queue.enter_context(service.dispatcher.queued([image_job]))
        job = jobs[video.id] = _VideoJob(video, image_job.key, queued)
        job.task = asyncio.create_task(run(job, request, queued))
        job.task.add_done_callback(lambda task: in_queue.close())
        return video

    @router.get("")
    async def list_videos(
        after: str | None = None,
        limit: Annotated[int, Query(ge=0, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> dict[str, Any]:
        videos = [job.video for job in own_jobs().values()]
        if order == "desc":
            videos.reverse()
        if after:
            videos = videos[videos.index(own_job(after).video) + 1 :]
        page = videos[:limit]
        return {
            "object": "list",
            "data": page,
            "has_more": len(videos) > limit,
            "first_id": page[0].id if page else None,
            "last_id": page[-1].id if page else None,
        }

    @router.get("/{video_id}")
    async def retrieve(video_id: str) -> VideoStatus:
        return own_job(video_id).video

    @router.delete("/{video_id}")
    async def delete(video_id: str) -> dict[str, Any]:
        """Delete a video, and cancel it if it is not finished."""
        own_job(video_id).task.cancel()
        files.remove(jobs.pop(video_id).file)
        return {"id": video_id, "object": "video.deleted", "deleted": True}

    @router.get(
        "/{video_id}/content", response_class=Response, responses={200: {"content": {"video/mp4": {}, "image/*": {}}}}
    )
    async def content(video_id: str, variant: Literal["video", "thumbnail", "spritesheet"] = "video") -> Response:
        job = own_job(video_id)
        if not job.file:
            raise ApiError(409, f"only a completed video can be downloaded; this one is {job.video.status}", "video_id")
        video = await asyncio.to_thread(files.get, job.file)
        if variant == "video":
            return Response(video, media_type="video/mp4")
        return await asyncio.to_thread(_still_image, video, variant)

    return router


def _still_image(video: bytes, variant: str) -> Response:
    """Return a video's first frame as a WebP thumbnail, or four of its frames as a JPEG sprite sheet."""
    import av

    with av.open(io.BytesIO(video), "r") as container:
        frames = (frame.to_image() for frame in container.decode(video=0))
        if variant == "thumbnail":
            return Response(Encoding("webp", 90).encode(next(frames)), media_type="image/webp")
        sprites = [ImageOps.contain(frame, _MAX_SPRITE_SIZE) for frame in frames]
    return Response(Encoding("jpeg", 90).encode(overview(sprites)), media_type="image/jpeg")
