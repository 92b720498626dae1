"""Running a job on several processes of one machine, through torch's launcher, and ending them together."""

import json
import logging
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from subprocess import Popen
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from diffloom.device.capabilities import choose_device, loopback_environment
from diffloom.errors import DiffloomError, InputError, Message, StoppedError
from diffloom.io import logs
from diffloom.launch.exits import describe_exit
from diffloom.runtime.importing import import_name
from diffloom.runtime.signals import catching_signals
from diffloom.split.world import RENDEZVOUS_VARIABLE, launched_ranks

_POLL_SECONDS = 0.05
_REPORTING_SECONDS = 1.0
Callback = Callable[[Any], object]


class _Relay:
    """A proxy that lets a rank call a callback in the launcher process, by appending each argument to a file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0
        path.touch()

    def __call__(self, value: object) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(value) + "\n")

    def deliver(self, callback: Callback) -> None:
        """Call the real callback, in the launcher, with each argument that has arrived since the last time."""
        with self._path.open("rb") as file:
            file.seek(self._position)
            for line in file:
                if not line.endswith(b"\n"):  # A rank is still writing it.
                    break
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

    For one rank, or in a job that a launcher has already started, this is a plain call. Otherwise the result must fit
    JSON. If the job `saves` its state when stopped, the first signal is forwarded to it; a second Ctrl-C kills it.
    `callbacks` are further keyword arguments. They run in this process, and their argument must fit JSON too.
    """
    callbacks = callbacks or {}
    existing = launched_ranks()
    if existing is not None and count not in (None, existing):
        raise InputError(
            f"the job needs {count} process(es), but its launcher started {existing}; "
            "start as many processes as the job needs"
        )
    if existing is not None or count is None or count == 1:
        return import_name(job)(**arguments, **callbacks)
    choose_device(device, local_ranks=count)
    with tempfile.TemporaryDirectory(prefix="diffloom-") as name, catching_signals() as (caught, catch):
        folder = Path(name)
        relays = {name: _Relay(folder / f"{name}.jsonl") for name in callbacks}
        description = {
            "function": job,
            "arguments": arguments | relays,
            "log_level": logs.console_level(),
            "launcher": os.getpid(),
            "path": sys.path,
        }
        (folder / "job.pickle").write_bytes(pickle.dumps(description))
        context = _start(folder, count)
        catch()  # torch has just put its own handlers in place.
        try:
            processes = [context.subprocess_handlers[rank].proc for rank in range(count)]
            return _supervise(processes, folder, caught, saves, {relays[name]: callbacks[name] for name in callbacks})
        finally:
            context.close(getattr(signal, "SIGKILL", signal.SIGTERM), timeout=5)


def _start(folder: Path, count: int) -> Any:
    logging.getLogger("torch.distributed.elastic").setLevel(logging.ERROR)  # It logs each signal it sends.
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
    processes: list[Popen], folder: Path, caught: list[int], saves: bool, callbacks: Mapping[_Relay, Callback]
) -> Any:
    """Wait for all ranks and return rank 0's result. Raise the original error, or `StoppedError` after a signal."""
    forwarded = False
    while True:
        codes = [process.poll() for process in processes]
        for relay, callback in callbacks.items():
            relay.deliver(callback)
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
    """Return the error that made a job fail, as opposed to the broken connections that the other ranks then report.

    That is a rank that died without a report, or else the earliest error that a rank raised itself.
    """
    for rank, code in enumerate(codes):
        if code and rank not in reports:
            return DiffloomError(f"process {rank} {describe_exit(code)}")
    failures = {rank: report for rank, report in reports.items() if "error" in report}
    rank = min(failures, key=lambda rank: (failures[rank]["relayed"], failures[rank]["time"]))
    report = failures[rank]
    message = Message.from_parts(report["error"])
    if report["bad_input"]:
        return InputError(message)
    if report["timed_out"]:
        silent = [str(other) for other, code in enumerate(codes) if code is None and other not in reports]
        culprit = f"process {', '.join(silent)}" if silent else "another process"
        message = Message(
            "{culprit} did not answer process {rank} in time; if it was only slow, raise the timeout",
            culprit=culprit,
            rank=rank,
        )
    elif not report["stopped"]:
        message = Message("process {rank} failed: {message}", rank=rank, message=message)
    error = DiffloomError(message)
    error.exit_code = report["exit_code"]
    error.add_note(report["traceback"])
    return error
