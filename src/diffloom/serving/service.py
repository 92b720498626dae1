"""What the routes of both APIs share: queueing a wish, following its pictures, and encoding them."""

import asyncio
import base64
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from fastapi import Request
from PIL import Image

from diffloom.core.pictures import encode_png
from diffloom.serving.dispatch import Dispatcher, Ticket
from diffloom.serving.errors import RefusedError
from diffloom.serving.intake import Intake, Wish
from diffloom.serving.messages import Drawn, Failed, Job, Progress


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


@dataclass(frozen=True)
class Service:
    intake: Intake
    dispatcher: Dispatcher

    @asynccontextmanager
    async def queued(self, wish: Wish, request: Request) -> AsyncIterator[Ticket]:
        """The ticket is cancelled when the client leaves. The request's body must have been read."""
        jobs = await asyncio.to_thread(self.intake.jobs, wish)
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

    async def follow(self, ticket: Ticket, encoding: Encoding) -> AsyncIterator[tuple[int, Progress | Picture]]:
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
                yield index, await asyncio.to_thread(self._finish, ticket.jobs[index], report, encoding)

    def _finish(self, job: Job, drawn: Drawn, encoding: Encoding) -> Picture:
        image, record = self.intake.finish(job, drawn)
        return Picture(job, encoding.of(image, record), record)
