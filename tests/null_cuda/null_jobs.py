"""diffloom's commands and their stock peers on a null card, with what each step cost. Each needs a new process."""

import contextlib
import itertools
import json
import logging
import os
import re
import signal
import socket
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from unittest import mock

import httpx
import null_card
import null_values
import peft
import torch
from diffusers import DiffusionPipeline

from diffloom.cli import main
from diffloom.device.streams import Transfer, start_download
from diffloom.io.amounts import parse_amount
from diffloom.optimize.step_cache import _Drift
from diffloom.runtime import loops
from diffloom.runtime.importing import claim_process
from diffloom.serving.worker.engine import Engine
from diffloom.training.steps import Stepper
from diffloom.weights.files import WeightFiles


@dataclass
class Step:
    seconds: float
    counts: null_card.Counts


@dataclass
class Job:
    steps: list = field(default_factory=list)
    said: str = ""
    result: dict | None = None
    counts: null_card.Counts | None = None
    allocated: int = 0
    retries: int = 0
    """How often the allocator had to give up its cache to make room."""

    @property
    def planned(self):
        """The bytes that the planner said the job would need."""
        found = re.search(r"the planner chose .*, which needs about (\S+)", self.said)
        return found and parse_amount(found[1])

    def usual(self, name):
        """The median over the later half of the steps, of `seconds` or of a count."""
        later = self.steps[len(self.steps) // 2 :]
        return statistics.median_low(getattr(each if name == "seconds" else each.counts, name) for each in later)

    def finish(self):
        self.counts, (self.allocated, self.retries) = null_card.counts(), null_card.allocator_statistics()
        return self


class _Stopwatch:
    """A step lasts from one mark to the next."""

    def __init__(self, job):
        self._job, self._last = job, None

    def mark(self, *, is_last=False):
        now = time.perf_counter(), null_card.counts()
        if self._last:
            self._job.steps.append(Step(now[0] - self._last[0], now[1] - self._last[1]))
        else:
            null_values.suspend()
        if is_last:
            null_values.resume()
        self._last = None if is_last else (time.perf_counter(), null_card.counts())

    def around(self, method):
        def timed(*args):
            self.mark()
            try:
                return method(*args)
            finally:
                self.mark(is_last=True)

        return timed


def _run(job, words):
    lines = []
    logging.getLogger("diffloom").addFilter(lambda record: lines.append(record.getMessage()) or True)
    claim_process()
    with tempfile.TemporaryFile("w+") as printed, contextlib.redirect_stdout(printed):
        try:
            main([*map(str, words), "--json", "--debug"], standalone_mode=False)
        except SystemExit as ending:
            raise ending.__context__ or ending from None
        printed.seek(0)
        job.result, job.said = json.loads(printed.read() or "null"), "\n".join(lines)
    return job.finish()


def command(card, *words, **settings):
    """Any but `serve`. An image's first step is not among the job's, since it cannot be told from the encoding."""
    null_card.insert(card, **settings)
    watch, end_step, done = _Stopwatch(job := Job()), loops._end_step, itertools.count(1)

    def end_and_mark(call, *rest):
        watch.mark(is_last=next(done) % call.loop.total == 0)
        return end_step(call, *rest)

    with (
        mock.patch.object(loops, "_end_step", end_and_mark),
        mock.patch.object(Stepper, "train", watch.around(Stepper.train)),
        # While a step is timed, its losses are whatever the memory held.
        mock.patch("diffloom.training.steps.start_download", lambda losses: start_download(losses).nan_to_num(0, 0, 0)),
    ):
        return _run(job, words)


def sanitized(*args, **settings):
    """A command under torch's stream sanitizer, which raises at a race between streams."""
    from torch.cuda._sanitizer import enable_cuda_sanitizer  # Importing it already slows every allocation.

    enable_cuda_sanitizer()
    return command(*args, **settings)


def sanitized_without_waiting(*args, **settings):
    with mock.patch.object(Transfer, "wait", lambda transfer: transfer._buffer):
        return sanitized(*args, **settings)


def failing_to_record(*args, **settings):
    """A command whose captures become invalid while the next block's weights are on their way."""
    wait = Transfer.wait

    def wait_on_the_host(transfer):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
        return wait(transfer)

    with mock.patch.object(Transfer, "wait", wait_on_the_host):
        return command(*args, **settings)


def reusing(*args, run=command, **settings):
    """A command whose step cache reuses its features as often as it may, since this card computes no drift."""
    with mock.patch.object(_Drift, "is_below", lambda drift, *rest: drift._reuses < 2):
        return run(*args, **settings)


def without_reading(*args, **settings):
    """A command on a hollow model, without the minutes that reading, hashing and staging its zeros would take."""

    def read(files, key, part=None, dtype=None):
        header = files.headers[files._homes[key]]
        blank = torch.empty(header.shapes[key], dtype=dtype or torch.bfloat16)
        return blank.long().zero_() if header.types[key] == "I64" else blank

    with (
        mock.patch.object(WeightFiles, "read", read),
        mock.patch("diffloom.optimize.offload._write", lambda *copy: None),
        mock.patch("diffloom.assembly.model.remembered_sha256", str),
    ):
        return command(*args, **settings)


def serve(card, words, rounds, **settings):
    """A round's requests are sent at once. The job has the last round's steps, but for those that decode an image."""
    null_card.insert(card, **settings)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    job, step = Job(), Engine._step

    def timed_step(engine):
        before, started, counts = len(engine._running), time.perf_counter(), null_card.counts()
        step(engine)
        if 0 < before == len(engine._running):
            job.steps.append(Step(time.perf_counter() - started, null_card.counts() - counts))

    def ask():
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=3600, trust_env=False) as client:
            while job.counts is None and not _is_up(client):
                time.sleep(0.1)
            try:
                for requests in rounds if job.counts is None else ():
                    job.steps.clear()
                    for answer in pool.map(lambda each: client.post("/v1/images/generations", json=each), requests):
                        assert answer.status_code == 200, answer.text
            finally:
                if job.counts is None:
                    os.kill(os.getpid(), signal.SIGTERM)

    with ThreadPoolExecutor(16) as pool, mock.patch.object(Engine, "_step", timed_step):
        asking = pool.submit(ask)
        try:
            _run(job, ["serve", *words, f"--port={port}"])
        finally:
            job.finish()
        asking.result()
    return job


def _is_up(client):
    with contextlib.suppress(httpx.TransportError):
        return client.get("/health").status_code == 200


def _stock_pipeline(model):
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    pipeline = DiffusionPipeline.from_pretrained(model, dtype=dtype).to("cuda")
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def stock_generation(card, model, **arguments):
    null_card.insert(card)
    pipeline, watch = _stock_pipeline(model), _Stopwatch(job := Job())

    def mark(pipeline, index, timestep, tensors):
        watch.mark(is_last=index + 1 == pipeline.num_timesteps)
        return tensors

    pipeline(callback_on_step_end=mark, **arguments)
    return job.finish()


def peft_training(card, model, family, size, rows, steps, *, checkpoints):
    """The loop of diffusers' LoRA scripts at its leanest: all inputs are on the device already."""
    null_card.insert(card)
    pipeline, watch = _stock_pipeline(model), _Stopwatch(job := Job())
    denoiser, dtype = getattr(pipeline, family.denoiser.name).requires_grad_(False), pipeline.dtype
    del pipeline
    denoiser.add_adapter(peft.LoraConfig(r=16, lora_alpha=16, target_modules=list(adapted_layers(denoiser, family))))
    weights = [each for each in denoiser.parameters() if each.requires_grad]
    for each in weights:
        each.data = each.data.float()
    if checkpoints:
        denoiser.enable_gradient_checkpointing()
    optimizer, call = (
        torch.optim.AdamW(weights, fused=True),
        family.denoiser.blank_call(denoiser.config, rows, size, size),
    )
    call = torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.to("cuda", dtype), call)

    def step():
        with torch.autocast("cuda", dtype):
            prediction = denoiser(**call, return_dict=False)[0]
        loss = torch.stack(list(prediction)).float().square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    for _ in range(steps):
        watch.around(step)()
    return job.finish()


def adapted_layers(denoiser, family):
    endings = tuple(f".{each}" for each in family.denoiser.lora_targets)
    return (
        name for name, each in denoiser.named_modules() if isinstance(each, torch.nn.Linear) and name.endswith(endings)
    )
