"""Running a request for the routes of either API: validating it, queueing its jobs, and yielding their results."""

import asyncio
import contextvars
import functools
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

from fastapi import Request

from diffloom.errors import InputError
from diffloom.serving.http.context import current_request
from diffloom.serving.http.errors import ApiError, client_disconnected, queue_full
from diffloom.serving.queue.dispatch import Dispatcher, QueuedRequest
from diffloom.serving.queue.messages import Failed, Finished, ImageJob, Progress
from diffloom.serving.requests.results import EncodedImage, Encoding, postprocess
from diffloom.serving.requests.validation import ClientRequest, RequestValidator
from diffloom.serving.settings import ServerSettings

T = TypeVar("T")


@dataclass(eq=False)
class Service:
    """The state that all routes share: the models' validators, the queue and the server's settings."""

    model_names: Sequence[str]
    """The names of all configured models, with the default first."""
    validators: Mapping[str, RequestValidator]
    """The validator of each model, except those that could not be opened."""
    dispatcher: Dispatcher
    settings: ServerSettings
    is_draining: bool = False

    def __post_init__(self) -> None:
        self._decoding_thread = ThreadPoolExecutor(1)
        self._decoding_lock = asyncio.Lock()
        self._decoding_backlog = 0

    def validator(self, name: str | None = None) -> RequestValidator:
        """Return the `RequestValidator` of the named model, or of the first, and log which model was chosen."""
        name = current_request.get().model = name or self.model_names[0]
        if name not in self.validators:
            message = f"the model {name!r} could not be opened when the server started; its log has the reason"
            raise ApiError(503, message, "model", "model_unavailable")
        return self.validators[name]

    async def run_decoding(self, http: Request, work: Callable[[], T]) -> T:
        """Run a function that decodes uploads. Only one runs at a time, so that memory does not grow with the load."""
        if self._decoding_backlog > self.settings.queue + self.settings.max_batch:
            raise queue_full()
        self._decoding_backlog += 1
        try:
            async with self._decoding_lock:
                if await http.is_disconnected():
                    raise client_disconnected()
                return await asyncio.wrap_future(self._decoding_thread.submit(contextvars.copy_context().run, work))
        finally:
            self._decoding_backlog -= 1

    async def make_jobs(self, request: ClientRequest, http: Request) -> list[ImageJob]:
        """Validate a request in a thread, and return its jobs."""
        current_request.get().prompt = request.prompt
        work = functools.partial(self.validator(request.model).make_jobs, request, current_request.get().key)
        jobs = await (self.run_decoding(http, work) if request.uploads else asyncio.to_thread(work))
        if await http.is_disconnected():
            raise client_disconnected()
        return jobs

    @asynccontextmanager
    async def queued(self, request: ClientRequest, http: Request) -> AsyncIterator[QueuedRequest]:
        """Queue a request, and cancel it if the client disconnects. The HTTP body must have been read already."""
        context = current_request.get()
        with self.dispatcher.queued(await self.make_jobs(request, http)) as queued:

            async def cancel_on_disconnect() -> None:
                while (await http.receive())["type"] != "http.disconnect":
                    pass
                context.status = 499
                self.dispatcher.cancel(queued)

            watcher = asyncio.create_task(cancel_on_disconnect())
            try:
                yield queued
            finally:
                watcher.cancel()
                now = time.monotonic()
                context.queue_seconds = (queued.started_at or now) - queued.queued_at
                context.generation_seconds = now - (queued.started_at or now)

    async def events(
        self, request: ClientRequest, queued: QueuedRequest, encoding: Encoding
    ) -> AsyncIterator[tuple[int, Progress | EncodedImage]]:
        """Yield each image's progress and then its file, with the image's index. Raise as soon as one image fails."""
        indices = {job.number: index for index, job in enumerate(queued.jobs)}
        while indices and (report := await queued.reports.get()):
            if isinstance(report, Failed):
                raise self.validators[queued.jobs[0].model].api_error(report.status, report.message, request)
            if isinstance(report, Progress):
                yield indices[report.number], report
                continue
            index = indices.pop(report.number)
            current_request.get().images += 1
            # Restoring an input image decodes it again.
            executor = self._decoding_thread if request.uploads.image else None
            work = functools.partial(self._encode, request, queued.jobs[index], report, encoding)
            yield index, await asyncio.get_running_loop().run_in_executor(executor, work)

    def _encode(self, request: ClientRequest, job: ImageJob, result: Finished, encoding: Encoding) -> EncodedImage:
        image, record = postprocess(self.validators[job.model], request, job, result)
        try:
            return EncodedImage(job, encoding.encode(image, None if self.settings.no_metadata else record), record)
        except InputError as error:
            raise ApiError(400, str(error), "output_format") from None
