"""What the routes of both APIs share: queueing a request, following its images, and encoding them."""

import asyncio
import base64
import contextvars
import functools
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import Request
from PIL import Image

from diffloom.errors import InputError
from diffloom.media.encoding import encode_image, encode_png, encode_video
from diffloom.media.videos import Video
from diffloom.serving.http.context import current_context
from diffloom.serving.http.errors import RefusedError, queue_full
from diffloom.serving.queue.dispatch import Dispatcher, Ticket
from diffloom.serving.queue.messages import Drawn, Failed, ImageJob, Progress
from diffloom.serving.requests.validation import ImageRequest, RequestValidator
from diffloom.serving.settings import ServerSettings

T = TypeVar("T")


@dataclass(frozen=True)
class Encoding:
    format: str = "png"
    quality: int = 100

    def of(self, image: Image.Image | Video, record: dict[str, Any] | None = None) -> bytes:
        if isinstance(image, Video):
            return encode_video(image, record, self.format)
        if self.format == "png":
            return encode_png(image, record, compress_level=1)  # Several times as fast, and a tenth larger.
        return encode_image(image, record, self.format, self.quality)

    def of_preview(self, preview: Image.Image, job: ImageJob) -> bytes:
        return self.of(preview.resize((job.sampling.width, job.sampling.height), Image.Resampling.BICUBIC))


def as_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


@dataclass(frozen=True)
class EncodedImage:
    job: ImageJob
    content: bytes
    record: dict[str, Any]


class Service:
    def __init__(
        self,
        names: Sequence[str],
        intakes: Mapping[str, RequestValidator],
        dispatcher: Dispatcher,
        settings: ServerSettings,
    ) -> None:
        """`names` has every model, with the default first. One that cannot be served has no intake."""
        self.names, self.intakes, self.dispatcher, self.settings = names, intakes, dispatcher, settings
        self.is_draining = False
        self._decoder, self._decoder_is_free, self._to_decode = ThreadPoolExecutor(1), asyncio.Lock(), 0

    def intake(self, name: str | None = None) -> RequestValidator:
        """Return the intake of one of the `names`, by default the first. The request is logged under that model."""
        current_context().model = name = name or self.names[0]
        if name not in self.intakes:
            message = f"the model {name!r} could not be opened when the server started; its log has the reason"
            raise RefusedError(503, message, "model", "model_unavailable")
        return self.intakes[name]

    async def decoding(self, request: Request, work: Callable[[], T]) -> T:
        """Do work that decodes uploads for one request at a time, so that memory does not grow with their number."""
        if self._to_decode > self.settings.queue + self.settings.max_batch:
            raise queue_full()
        self._to_decode += 1
        try:
            async with self._decoder_is_free:
                await _require_client(request)
                return await asyncio.wrap_future(self._decoder.submit(contextvars.copy_context().run, work))
        finally:
            self._to_decode -= 1

    async def jobs(self, asked: ImageRequest, request: Request) -> list[ImageJob]:
        visit = current_context()
        make_jobs, visit.prompt = functools.partial(self.intake(asked.model).jobs, asked, visit.key), asked.prompt
        jobs = await (self.decoding(request, make_jobs) if asked.uploads else asyncio.to_thread(make_jobs))
        await _require_client(request)
        return jobs

    @asynccontextmanager
    async def queued(self, asked: ImageRequest, request: Request) -> AsyncIterator[Ticket]:
        """The ticket is cancelled when the client leaves. The request's body must have been read."""
        visit, jobs = current_context(), await self.jobs(asked, request)
        with self.dispatcher.queued(jobs) as ticket:

            async def watch() -> None:
                while (await request.receive())["type"] != "http.disconnect":
                    pass
                visit.status = 499
                self.dispatcher.cancel(ticket)

            watcher = asyncio.create_task(watch())
            try:
                yield ticket
            finally:
                watcher.cancel()
                now = time.monotonic()
                visit.waited, visit.drew = (ticket.started or now) - ticket.queued, now - (ticket.started or now)

    async def follow(
        self, asked: ImageRequest, ticket: Ticket, encoding: Encoding
    ) -> AsyncIterator[tuple[int, Progress | EncodedImage]]:
        """Yield what happens to each image, by its index. One failure ends the request."""
        indices, left = {job.number: index for index, job in enumerate(ticket.jobs)}, len(ticket.jobs)
        while left and (report := await ticket.reports.get()):
            index = indices[report.number]
            if isinstance(report, Failed):
                raise RefusedError(report.status, self.intakes[ticket.jobs[0].model].for_client(report.message))
            if isinstance(report, Progress):
                yield index, report
            else:
                left -= 1
                current_context().images += 1
                pool, work = (
                    self._decoder if asked.uploads.image else None,
                    (asked, ticket.jobs[index], report, encoding),
                )
                yield index, await asyncio.get_running_loop().run_in_executor(pool, self._finish, *work)

    def _finish(self, asked: ImageRequest, job: ImageJob, drawn: Drawn, encoding: Encoding) -> EncodedImage:
        image, record = self.intakes[job.model].finish(asked, job, drawn)
        try:
            return EncodedImage(job, encoding.of(image, None if self.settings.no_metadata else record), record)
        except InputError as error:
            raise RefusedError(400, str(error), "output_format") from None


async def _require_client(request: Request) -> None:
    if await request.is_disconnected():
        raise RefusedError(499, "the client has left")
