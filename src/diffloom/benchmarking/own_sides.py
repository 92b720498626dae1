"""Benchmarking diffloom itself: its real `generate`, `train` and `serve` jobs, run until the stopwatch ends them.

The planner is told of a long job, since the time that counts here is that of a warm one.
"""

import http.client
import itertools
import json
import secrets
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from diffloom.baseline.inputs import NOISE_LEVEL, prompt_number, write_dataset
from diffloom.baseline.lora import LORA_RANK
from diffloom.benchmarking.options import Case
from diffloom.benchmarking.stopwatch import Stopwatch
from diffloom.errors import DiffloomError
from diffloom.generation import job as generation
from diffloom.generation.request import GenerationRequest
from diffloom.options import MAX_STEPS, LoadOptions, Prompt
from diffloom.serving.models import ServedModel
from diffloom.serving.settings import ServerSettings
from diffloom.training import job as training
from diffloom.training.config import read_settings

_PLANNED_IMAGES = 100
_PLANNED_STEPS = 1000
_POLLING_SECONDS = 0.05
_UNTIMED_ROUNDS = 10
"""An upper bound on the rounds that a side spends on warming up and profiling."""


def _load_options(case: Case, fast: bool) -> LoadOptions:
    """Return the options with which diffloom loads the model for a benchmark.

    The step cache stays off, since what it skips depends on trained weights.
    """
    return LoadOptions(device=case.device, dtype=case.dtype, engine=case.engine, fast=fast, step_cache=0)


def _request(case: Case, prompts: list[Prompt], seed: int | None = None) -> GenerationRequest:
    return GenerationRequest(
        prompts, size=case.size, frames=case.frames, steps=case.steps, guidance=case.guidance, seed=seed
    )


def generate(case: Case, watch: Stopwatch, scratch: Path, *, fast: bool) -> None:
    count = max(_PLANNED_IMAGES, case.rounds + _UNTIMED_ROUNDS)
    prompts = [Prompt(prompt_number(number)) for number in range(count)]
    request = _request(case, prompts, seed=0)
    generation.generate(case.model, _load_options(case, fast), request, str(scratch), around_batch=watch.round)


def train(case: Case, watch: Stopwatch, scratch: Path, *, fast: bool) -> None:
    settings = {
        "device": case.device,
        "dtype": case.dtype,
        "engine": case.engine,
        "steps": max(_PLANNED_STEPS, case.rounds + _UNTIMED_ROUNDS),
        "resolution": case.width,
        "lora.rank": LORA_RANK,
        "timesteps.min": NOISE_LEVEL,
        "timesteps.max": NOISE_LEVEL + 1e-6,
        "checkpoint.every": 0,
    }
    if fast:
        settings["fast"] = True
    if case.frames:
        settings["data.frames"] = [case.frames]

    def on_step(metrics: dict[str, Any]) -> None:
        watch.end_round()
        watch.start_round()

    write_dataset(scratch / "data", [prompt_number(0)], case.width, case.frames or 1, case.fps or 1)
    training.train(case.model, str(scratch / "data"), str(scratch / "run"), read_settings(None, settings), on_step)


def serve(case: Case, watch: Stopwatch, scratch: Path, *, fast: bool) -> None:
    """Start a server in this process, and send it each round's requests at once. It stops when the process does."""
    server = _Server(case, _load_options(case, fast))
    server.wait_until_ready()
    request = server.request_video if case.frames else server.request_image
    with ThreadPoolExecutor(case.batch) as clients:
        for first in itertools.count(0, case.batch):
            with watch.round():
                list(clients.map(request, range(first, first + case.batch)))


class _Server:
    """A diffloom server in a background thread, on the loopback interface and with a random API key."""

    def __init__(self, case: Case, options: LoadOptions) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self._settings = ServerSettings(
            port=port, api_key=secrets.token_hex(), max_pixels=case.width * case.height, max_steps=MAX_STEPS
        )
        self._model = ServedModel(case.name, case.model, options, _request(case, [Prompt("")]), None)
        self._ended: Future[None] = Future()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        try:
            from diffloom.serving import job  # Only this part needs the web libraries.

            job.serve(self._model.choice, self._model.options, self._model, [], self._settings)
            raise DiffloomError("the benchmark's server stopped before the timing had finished")
        except Exception as error:
            self._ended.set_exception(error)

    def wait_until_ready(self) -> None:
        while not wait([self._ended], timeout=0.1).done:
            with suppress(ConnectionError):
                self._ask("GET", "/health")
                return
        self._ended.result()

    def request_image(self, number: int) -> None:
        self._post("/v1/images/generations", number)

    def request_video(self, number: int) -> None:
        """Start a video's job, and poll it until it ends."""
        video = json.loads(self._post("/v1/videos", number))
        while not video["completed_at"]:
            time.sleep(_POLLING_SECONDS)
            video = json.loads(self._ask("GET", f"/v1/videos/{video['id']}"))
        if error := video["error"]:
            raise _failure(int(error["code"]), error["message"])

    def _post(self, route: str, number: int) -> bytes:
        return self._ask("POST", route, json.dumps({"prompt": prompt_number(number), "seed": number}))

    def _ask(self, method: str, route: str, body: str | None = None) -> bytes:
        headers = {"Authorization": f"Bearer {self._settings.api_key}", "Content-Type": "application/json"}
        with closing(http.client.HTTPConnection(self._settings.host, self._settings.port)) as connection:
            connection.request(method, route, body, headers)
            response = connection.getresponse()
            content = response.read()
        if response.status != http.HTTPStatus.OK:
            raise _failure(response.status, content.decode())
        return content


def _failure(status: int, message: str) -> Exception:
    """Return the error for a request that the server could not carry out."""
    if status == http.HTTPStatus.INSUFFICIENT_STORAGE:
        return MemoryError("the server had too little memory for a request")
    return DiffloomError(f"the server answered {status}: {message[:300]}")
