"""Starting the ranks of a single-machine job on torch's launcher, and ending them together."""

import functools
import json
import logging
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import Popen
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from diffloom.device.capabilities import choose_device, loopback_environment
from diffloom.errors import DiffloomError, InputError, Message, StoppedError
from diffloom.io import logs
from diffloom.runtime.importing import import_name
from diffloom.runtime.signals import catching_signals
from diffloom.split.world import RENDEZVOUS_VARIABLE, launched_ranks

_POLL_SECONDS = 0.05
_REPORTING_SECONDS = 1.0
_OUT_OF_MEMORY_HINT = " (the system does so when memory runs out; for images, `diffloom plan` says what would fit)"
Callback = Callable[[Any], object]


class _Relay:
    """Stands in for a callback in a rank, and passes its argument to the launcher through a file."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0
        path.touch()

    def __call__(self, value: object) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(value) + "\n")

    def deliver(self, callback: Callback) -> None:
        with self._path.open("rb") as file:
            file.seek(self._position)
            for line in (each for each in file if each.endswith(b"\n")):
                self._position += len(line)
                callback(json.loads(line))


def run_on_ranks(
    job: str,
    arguments: dict[str, Any],
    count: int | None,
    device: str,
    *,
    saves: bool = False,
    callbacks: Mapping[str, Callback] | None = None,
) -> Any:
    """Call the function that `job` names (`module:name`) on `count` ranks and return the first rank's result.

    The result travels as JSON. Inside a job that exists, and for one rank, this is a plain
    call. A job that `saves` is passed the first signal and given time; a second Ctrl-C kills it.
    `callbacks` are further arguments. Their calls are carried out in this process, and travel as JSON too.
    """
    callbacks = callbacks or {}
    existing = launched_ranks()
    if existing is not None and count not in (None, existing):
        raise InputError(
            f"the job needs {count} process(es), but its launcher started {existing}; "
            "start as many processes as the job needs"
        )
    if existing is not None or count in (None, 1):
        return import_name(job)(**arguments, **callbacks)
    assert count is not None
    choose_device(device, local_ranks=count)
    with tempfile.TemporaryDirectory(prefix="diffloom-") as name, catching_signals() as (caught, catch):
        folder = Path(name)
        relays = {name: _Relay(folder / f"{name}.jsonl") for name in callbacks}
        order: dict[str, Any] = {"job": job, "arguments": arguments | relays}
        order |= {"log_level": logs.console_level(), "launcher": os.getpid(), "path": sys.path}
        (folder / "job.pickle").write_bytes(pickle.dumps(order))
        context = _start(folder, count)
        catch()  # torch has just put its own handlers in place.
        try:
            processes = [context.subprocess_handlers[rank].proc for rank in range(count)]
            deliveries = [functools.partial(relays[name].deliver, each) for name, each in callbacks.items()]
            return _supervise(processes, folder, caught, saves, deliveries)
        finally:
            context.close(getattr(signal, "SIGKILL", signal.SIGTERM), timeout=5)


def _start(folder: Path, count: int) -> Any:
    logging.getLogger("torch.distributed.elastic").setLevel(logging.ERROR)  # It narrates each signal it sends.
    shared = {
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count)),
        # Ranks meet through a file, so there is no port to collide on.
        RENDEZVOUS_VARIABLE: f"file://{(folder / 'rendezvous').as_posix()}",
        **loopback_environment(),
    }
    if logs.console_level() > logging.DEBUG:  # DDP would advise against a setting that exact resuming needs.
        shared["TORCH_CPP_LOG_LEVEL"] = os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR")
    return start_processes(
        name="diffloom",
        entrypoint=sys.executable,
        args=dict.fromkeys(range(count), ("-P", "-m", "diffloom.launch.rank", str(folder))),
        envs={rank: {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)},
        logs_specs=DefaultLogsSpecs(log_dir=str(folder / "logs")),
    )


def _supervise(
    processes: list[Popen], folder: Path, caught: list[int], saves: bool, deliveries: Sequence[Callable[[], None]]
) -> Any:
    forwarded = False
    while True:
        codes = [process.poll() for process in processes]
        for deliver in deliveries:
            deliver()
        if all(code == 0 for code in codes):
            return _reports(folder)[0]["result"]
        if any(codes):
            deadline = time.monotonic() + _REPORTING_SECONDS
            while time.monotonic() < deadline and any(process.poll() is None for process in processes):
                time.sleep(_POLL_SECONDS)
            reports = _reports(folder)
            if caught and not any(report.get("stopped") for report in reports.values()):
                raise StoppedError(caught[0])
            raise _first_cause([process.poll() for process in processes], reports)
        # Schedulers send SIGTERM more than once, and only a person presses Ctrl-C again.
        if caught and (not saves or signal.SIGINT in caught[1:]):
            raise StoppedError(caught[0])
        if caught and not forwarded:
            forwarded = True
            for process in processes:
                process.send_signal(signal.SIGINT if caught[0] == signal.SIGINT else signal.SIGTERM)
        time.sleep(_POLL_SECONDS)


def _reports(folder: Path) -> dict[int, dict[str, Any]]:
    return {int(path.stem): json.loads(path.read_text()) for path in folder.glob("[0-9]*.json")}


def _first_cause(codes: list[int | None], reports: dict[int, dict[str, Any]]) -> DiffloomError:
    """A rank that died without a word is the cause; its peers only report the broken connection."""
    for rank, code in enumerate(codes):
        if code and rank not in reports:
            return DiffloomError(f"process {rank} {_describe_exit(code)}")
    failures = {rank: report for rank, report in reports.items() if "error" in report}
    rank = min(failures, key=lambda rank: (failures[rank]["relayed"], failures[rank]["time"]))
    report = failures[rank]
    message = report["error"]
    if report["parts"]:
        return InputError(Message.from_parts(report["parts"]))
    if report["timed_out"]:
        silent = [str(other) for other, code in enumerate(codes) if code is None and other not in reports]
        culprit = f"process {', '.join(silent)}" if silent else "another process"
        message = f"{culprit} did not answer process {rank} in time; if it was only slow, raise the timeout"
    elif not report["stopped"]:
        message = f"process {rank} failed: {message}"
    error = DiffloomError(message)
    error.exit_code = report["exit_code"]
    error.add_note(report["traceback"])
    return error


def _describe_exit(code: int) -> str:
    with suppress(ValueError):
        name = signal.Signals(-code).name
        return f"was killed by {name}" + (_OUT_OF_MEMORY_HINT * (name == "SIGKILL"))
    return f"exited with status {code}"
