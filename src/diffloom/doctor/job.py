"""`diffloom doctor`: describing the machine, and testing it with a tiny model of each family. Every rank runs this."""

import os
import platform
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from diffloom.device.capabilities import TORCH_DTYPES, describe_devices, synchronize
from diffloom.device.memory import HOST
from diffloom.doctor.trials import Trials
from diffloom.errors import InputError, require_choice
from diffloom.families import BROKEN_PLUGINS, FAMILIES
from diffloom.io.logs import log, quiet_libraries
from diffloom.kernels.cpu.library import in_use
from diffloom.split.world import World, join

_PACKAGES = "diffloom", "torch", "diffusers", "transformers", "peft", "accelerate"
_EXTRAS = "deepspeed", "onnx", "onnxruntime", "tensorboard", "wandb"
_TIMEOUT = 600
_LARGE_MESSAGE_BYTES = 1 << 24


def examine(device: str, families: Sequence[str] = (), dtype: str = "auto") -> dict[str, Any]:
    """Test this machine with a tiny model of each family, or of those named, and return the report."""
    quiet_libraries()
    world = join(device, _TIMEOUT)
    if world.local_ranks != world.ranks.size:
        raise InputError.about("doctor examines one machine at a time; run it on each with $devices")
    for name in families:
        require_choice("family", name, [*FAMILIES, *BROKEN_PLUGINS])
    trials = [
        {"family": name, "work": "loading the plug-in", "ok": False, "result": reason}
        for name, reason in BROKEN_PLUGINS.items()
        if name in (families or BROKEN_PLUGINS)
    ]
    with _shared_scratch(world) as scratch:
        kernels = {name: in_use(TORCH_DTYPES[name], HOST) for name in ("fp32", "bf16")}
        for name in [name for name in FAMILIES if name in (families or FAMILIES)]:
            log.info("trying %s", name)
            trials += Trials(name, world, scratch / name, dtype).run()
    return {
        "ok": all(trial["ok"] is not False for trial in trials),
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "packages": _versions(_PACKAGES),
        "extras": _versions(_EXTRAS),
        "devices": describe_devices(),
        "cpu_kernels": ", ".join(f"{kernel} for {name}" for name, kernel in kernels.items()),
        "device": world.device.type,
        "ranks": world.ranks.size,
        "link": _time_link(world) if world.ranks.size > 1 else None,
        "trials": trials,
    }


@contextmanager
def _shared_scratch(world: World) -> Iterator[Path]:
    """Yield a temporary folder that all ranks share. It also replaces the user's cache, which should not fill up."""
    before = os.environ.get("DIFFLOOM_CACHE")
    with tempfile.TemporaryDirectory(prefix="diffloom-") as own:
        os.environ["DIFFLOOM_CACHE"] = shared = world.ranks.broadcast_object(own)
        try:
            yield Path(shared)
            world.ranks.all_gather_object(None)
        finally:
            del os.environ["DIFFLOOM_CACHE"]
            os.environ.update({} if before is None else {"DIFFLOOM_CACHE": before})


def _versions(names: tuple[str, ...]) -> dict[str, str | None]:
    versions: dict[str, str | None] = dict.fromkeys(names)
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _time_link(world: World) -> dict[str, float]:
    """Measure the latency and the bandwidth of an all-reduce between the ranks."""

    def seconds(size: int) -> float:
        message = torch.zeros(size // 4, device=world.device)
        times = []
        for _ in range(9):
            started = time.perf_counter()
            world.ranks.sum(message)
            synchronize(world.device)
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    return {"latency_seconds": seconds(4), "bytes_per_second": _LARGE_MESSAGE_BYTES / seconds(_LARGE_MESSAGE_BYTES)}
