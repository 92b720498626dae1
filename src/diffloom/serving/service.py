"""What the routes of both APIs share: queueing a request, following its pictures, and encoding them."""

import asyncio
import base64
import functools
import io
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import Request
from PIL import Image

from diffloom.io.pictures import encode_png
from diffloom.serving.dispatch import Dispatcher, Ticket
from diffloom.serving.errors import RefusedError, queue_full
from diffloom.serving.intake import ImageRequest, Intake
from diffloom.serving.messages import Drawn, Failed, Job, Progress

T = TypeVar("T")


@dataclass(frozen=True)
class Encoding:
    format: str = "png"
    quality: int = 100

    def of(self, image: Image.Image, record: dict[str, Any] | None = None) -> bytes:
        if self.format == "png" and record:
            return encode_png(image, record, compress_level=1)  # Several times as fast, and a tenth larger.
        image.save(buffer := io.BytesIO(), self.format, quality=self.quality, compress_level=1)
        return buffer.getvalue()

    def of_preview(self, preview: Image.Image, job: Job) -> bytes:
        return self.of(preview.resize((job.sampling.width, job.sampling.height), Image.Resampling.BICUBIC))


def as_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


@dataclass(frozen=True)
class Picture:
    job: Job
    content: bytes
    record: dict[str, Any]


class Service:
    def __init__(self, intake: Intake, dispatcher: Dispatcher) -> None:
        self.intake, self.dispatcher = intake, dispatcher
        self._decoder, self._decoder_is_free, self._to_decode = ThreadPoolExecutor(1), asyncio.Lock(), 0

    async def decoding(self, request: Request, work: Callable[[], T]) -> T:
        """Do work that decodes uploads for one request at a time, so that memory does not grow with their number."""
        if self._to_decode > self.intake.settings.queue + self.intake.settings.max_batch:
            raise queue_full()
        self._to_decode += 1
        try:
            async with self._decoder_is_free:
                await _require_client(request)
                return await asyncio.wrap_future(self._decoder.submit(work))
        finally:
            self._to_decode -= 1

    @asynccontextmanager
    async def queued(self, asked: ImageRequest, request: Request) -> AsyncIterator[Ticket]:
        """The ticket is cancelled when the client leaves. The request's body must have been read."""
        make_jobs = functools.partial(self.intake.jobs, asked)
        jobs = await (self.decoding(request, make_jobs) if asked.uploads else asyncio.to_thread(make_jobs))
        await _require_client(request)
        with self.dispatcher.queued(jobs) as ticket:

            async def watch() -> None:
                while (await request.receive())["type"] != "http.disconnect":
                    pass
                self.dispatcher.cancel(ticket)

            watcher = asyncio.create_task(watch())
            try:
                yield ticket
            finally:
                watcher.cancel()

    async def follow(
        self, asked: ImageRequest, ticket: Ticket, encoding: Encoding
    ) -> AsyncIterator[tuple[int, Progress | Picture]]:
        """What happens to each picture, by its index. One failure ends the request."""
        indices, left = {job.number: index for index, job in enumerate(ticket.jobs)}, len(ticket.jobs)
        while left and (report := await ticket.reports.get()):
            index = indices[report.number]
            if isinstance(report, Failed):
                raise RefusedError(report.status, self.intake.for_client(report.message))
            if isinstance(report, Progress):
                yield index, report
            else:
                left -= 1
                pool, work = (
                    self._decoder if asked.uploads.mask else None,
                    (asked, ticket.jobs[index], report, encoding),
                )
                yield index, await asyncio.get_running_loop().run_in_executor(pool, self._finish, *work)

    def _finish(self, asked: ImageRequest, job: Job, drawn: Drawn, encoding: Encoding) -> Picture:
        image, record = self.intake.finish(asked, job, drawn)
        return Picture(job, encoding.of(image, record), record)


async def _require_client(request: Request) -> None:
    if await request.is_disconnected():
        raise RefusedError(499, "the client has left")
