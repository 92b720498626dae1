"""Real servers on loopback, and the engine by itself."""

import base64
import contextlib
import functools
import io
import json
import os
import shutil
import signal
import socket
from dataclasses import replace
from queue import SimpleQueue

import httpx
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from diffloom.cli import main
from diffloom.generation.loading import assemble
from diffloom.generation.request import GenerationRequest
from diffloom.options import LoadOptions, ModelChoice
from diffloom.planning.capacity import Capacity
from diffloom.serving.queue.messages import Finished, Progress, Stop
from diffloom.serving.requests.results import postprocess
from diffloom.serving.requests.validation import RequestValidator
from diffloom.serving.settings import ServerSettings
from diffloom.serving.worker import engine as engines
from diffloom.serving.worker.engine import Engine
from diffloom.split.world import join
from support.commands import wait_until
from support.ranks import Ranks


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _serve(words, prepare):
    if prepare:
        prepare()
    main(["serve", *words], standalone_mode=False)


class Server:
    def __init__(self, port, headers=None):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False, headers=headers)

    def is_up(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200

    def post(self, **fields):
        return self.http.post("/v1/images/generations", json={"prompt": "a fox"} | fields)

    def image(self, **fields):
        response = self.post(**fields)
        assert response.status_code == 200, response.text
        return decoded(response.json()["data"][0]["b64_json"])

    @contextlib.contextmanager
    def drawing(self, **fields):
        """A request that has taken its first step. It yields the stream's further lines."""
        with self.http.stream(
            "POST", "/v1/images/generations", json={"prompt": "a fox", "stream": True} | fields
        ) as response:
            lines = response.iter_lines()
            assert next(lines).startswith(": progress")
            yield lines

    def metric(self, name, **labels):
        samples = (
            each for family in text_string_to_metric_families(self.http.get("/metrics").text) for each in family.samples
        )
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


@contextlib.contextmanager
def serving(model, *words, ranks=1, prepare=None, headers=None, port=None):
    server = Server(port or free_port(), headers)
    words = [*map(str, (model, *words)), f"--port={server.port}", "--dtype=fp32", "--device=cpu"]
    server.ranks = Ranks(ranks, functools.partial(_serve, words, prepare))
    try:
        wait_until(lambda: server.is_up() or not all(each.is_alive() for each in server.ranks.processes))
        assert server.is_up() or server.ranks.results()
        yield server
    finally:
        server.ranks.kill()
        server.http.close()


def terminate(server):
    for process in server.ranks.processes:
        os.kill(process.pid, signal.SIGTERM)


def decoded(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))


def record_of(image):
    return json.loads(image.info["diffloom"])


def adapter_folder(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, path in files.items():
        shutil.copy(path, folder / f"{name}.safetensors")
    return folder


def draw_together(model, options, wishes, controlnets=(), max_loras=8, slice_seconds=60):
    """On each rank of a replica. The last wish joins after the first one's first step.

    It returns each wish's image or failure, and the mean size of each image's batch. By default no image
    pauses, so that who shares a step does not depend on the clock.
    """
    options, defaults = LoadOptions.parse(dtype="fp32", **options), GenerationRequest()
    choice, world = ModelChoice(str(model), controlnets=controlnets), join(options.torch_device, 120)
    assembly = assemble(choice, replace(options, loras=None), world, {}, defaults, is_server=True)[0]
    validator = RequestValidator(
        "model", assembly, Capacity(1e9, 1, 1, False), ServerSettings(), defaults, options.loras
    )
    engine, inbox, reports = Engine({"model": assembly}, max_loras), SimpleQueue(), {}
    engine.load("model")
    owners = [(wish, job) for wish in wishes for job in validator.make_jobs(wish)]
    *jobs, late = (job for _, job in owners)
    step, steps, engines.SHORTEST_SLICE = engine._step, [], slice_seconds

    def step_and_order():
        step()
        steps.append(None)
        if len(steps) == 2 or not engine._running:
            inbox.put(late if len(steps) <= 2 else Stop())

    engine._step = step_and_order
    for job in jobs:
        inbox.put(job)
    engine.run(inbox, lambda report: isinstance(report, Progress) or reports.update({report.number: report}))
    done = [((wish, job), reports[job.number]) for wish, job in owners if job.number in reports]
    results = [postprocess(validator, *owner, each)[0] if isinstance(each, Finished) else each for owner, each in done]
    return results, [getattr(each, "mean_batch_size", 0) for _, each in done]
