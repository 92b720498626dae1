"""Choosing a GPU's kernels: each candidate is checked against the reference and timed, once for each kind of GPU."""

import functools
import math
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib import metadata, util
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor
from torch.utils._pytree import tree_leaves

from diffloom.device.capabilities import device_name, has_compiler
from diffloom.device.memory import is_out_of_memory, release_memory
from diffloom.device.timing import gpu_seconds
from diffloom.errors import DiffloomError, InputError, describe, require_choice
from diffloom.io.cache import lock_of
from diffloom.io.logs import log
from diffloom.io.storage import cache_folder, key_of, sha256_of, write_text
from diffloom.kernels import choices
from diffloom.kernels.choices import NATIVE, PIN, TORCH
from diffloom.kernels.dispatch import Kernel
from diffloom.kernels.trials import TRIALS, Case, Operands, Trial, kernels_of

_LIBRARIES = "torch", "triton", "diffusers", "flash_attn_3", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"
# A candidate may take this share of the reference's time: in all, and in any one case.
_MOST_IN_ALL, _MOST_IN_A_CASE = 0.97, 1.03
_LEAST_BOUND = 1e-4

Gather = Callable[[Any], list[Any]]
"""Returns every rank's value."""


class Outcome(BaseModel):
    """How one kernel did on an operation's cases."""

    seconds: list[float] = []
    failure: str | None = None


class _CacheFile(BaseModel):
    version: Literal[1] = 1
    outcomes: dict[str, dict[str, Outcome]] = {}
    """By operation and kernel."""


def choose_kernels(
    operations: Sequence[str], device: torch.device, dtype: torch.dtype, gather: Gather, earlier: str = ""
) -> None:
    """Choose a kernel for each operation, the same on all ranks. `earlier` has the choices of a run that resumes."""
    if device.type != "cuda":
        return
    of_run = choices.parse(earlier)
    before = of_run | dict(choices.of(device, dtype))
    rankings = {}
    for operation in operations:
        if pinned := _pinned(operation, device):
            rankings[operation] = [pinned, TORCH]
        else:
            outcomes = outcomes_of(operation, device, dtype)
            if of_run.get(operation) == NATIVE and NATIVE not in outcomes:
                raise DiffloomError(
                    f"this run multiplies in 8 bits, and {operation} could not be checked on this GPU; "
                    f"free its memory and run the command again, or skip the check with {PIN}={operation}={NATIVE}"
                )
            rankings[operation] = ranking(outcomes, before.get(operation))
        choices.adopt(device, dtype, {operation: rankings[operation][0]})  # A layer is measured with its parts.
    agreed = _agreed(gather(rankings))
    choices.adopt(device, dtype, agreed)
    for operation, name in agreed.items():
        if before.get(operation, name) != name:
            log.info("%s now runs by %s instead of %s", operation, name, before[operation])


def ranking(outcomes: Mapping[str, Outcome], earlier: str | None = None) -> list[str]:
    """List the kernels that are right and faster than the reference, the fastest first, and then the reference.

    An `earlier` choice leads the list if it is right, however fast it is now.
    """
    baseline = outcomes[TORCH].seconds
    right = {name: outcome.seconds for name, outcome in outcomes.items() if not outcome.failure}
    faster = [name for name, seconds in right.items() if not baseline or _beats(seconds, baseline)]
    names = [*sorted(faster, key=lambda name: sum(right[name])), TORCH]
    return [earlier, *names] if earlier in right else names


def _beats(seconds: Sequence[float], baseline: Sequence[float]) -> bool:
    keeps_up = all(own <= _MOST_IN_A_CASE * other for own, other in zip(seconds, baseline, strict=True))
    return keeps_up and sum(seconds) < _MOST_IN_ALL * sum(baseline)


def _agreed(by_rank: Sequence[Mapping[str, list[str]]]) -> dict[str, str]:
    """Take the first rank's favourite among the kernels that every rank may use."""
    agreed = {}
    for operation in dict.fromkeys(name for rankings in by_rank for name in rankings):
        first, *others = (rankings.get(operation, [TORCH]) for rankings in by_rank)
        agreed[operation] = next(name for name in first if all(name in other for other in others))
    return agreed


def _available(operation: str, device: torch.device) -> list[str]:
    """List the kernels of an operation whose libraries this machine has."""
    has = {"triton": has_compiler(device), "flash_3": util.find_spec("flash_attn_3") is not None}
    return [name for name in kernels_of(operation) if has.get(name.removesuffix("_large"), True)]


def _pinned(operation: str, device: torch.device) -> str | None:
    """Return the kernel that the environment names. A name alone applies to each operation that has such a kernel."""
    text = os.environ.get(PIN, "")
    by_operation = choices.parse(text)
    for each, name in by_operation.items():
        require_choice(f"operation in {PIN}", each, TRIALS)
        require_choice(f"kernel for {each} in {PIN}", name, _available(each, device))
    general = [entry.strip() for entry in text.split(",") if entry.strip() and "=" not in entry]
    for name in general:
        require_choice(f"kernel in {PIN}", name, dict.fromkeys(name for each in TRIALS for name in kernels_of(each)))
    return by_operation.get(operation) or next(
        (name for name in general if name in _available(operation, device)), None
    )


def outcomes_of(operation: str, device: torch.device, dtype: torch.dtype) -> dict[str, Outcome]:
    """Return how an operation's kernels do on this GPU, from the cache or by measuring them."""
    path = _cache_path(device, dtype)
    with ExitStack() as stack:
        with suppress(InputError, OSError):  # A read-only cache costs time only.
            stack.enter_context(lock_of(path))  # Ranks with equal GPUs then read what the first has measured.
        try:
            cached = _CacheFile.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            cached = _CacheFile()
        if operation in cached.outcomes:
            return cached.outcomes[operation]
        _announce(device_name(device))
        try:
            outcomes = measure(operation, Operands(device, dtype))
        except Exception as error:
            # Nothing is cached, since another job may find more memory.
            log.info("%s could not be measured, so torch's own runs (%s)", operation, _first_line(error))
            return {TORCH: Outcome()}
        finally:
            release_memory(device)
        cached.outcomes[operation] = outcomes
        with suppress(InputError, OSError):
            write_text(path, cached.model_dump_json(indent=2))
        return outcomes


@functools.cache  # Once for a process.
def _announce(gpu: str) -> None:
    log.info("checking and timing kernels on the %s; later jobs reuse the result", gpu)


@functools.cache
def _identity(device: torch.device) -> str:
    """Return a key of all that may change the outcomes: the GPU, the libraries, and the kernels' own source."""
    versions = {}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    sources = [sha256_of(path) for path in sorted(Path(__file__).parent.rglob("*.py"))]
    has_c_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))  # Triton needs one.
    gpu = device_name(device), torch.version.cuda
    return key_of(gpu, versions, sources, has_c_compiler)


def _cache_path(device: torch.device, dtype: torch.dtype) -> Path:
    return cache_folder() / "kernels-v1" / f"{key_of(_identity(device), str(dtype))[:32]}.json"


@torch.inference_mode(False)
@torch.no_grad()
def measure(operation: str, make: Operands) -> dict[str, Outcome]:
    """Check and time each kernel of an operation."""
    trial = TRIALS[operation]
    kernels = {name: kernels_of(operation)[name] for name in _available(operation, make.device)}
    outcomes = {name: Outcome() for name in kernels}
    cases = trial.cases(make)
    for case in cases:
        _check(trial, kernels, case, make.dtype, outcomes)
    for name, outcome in outcomes.items():
        if not outcome.failure:
            outcome.seconds = [_seconds(trial.run, kernels[name], case, make.device) for case in cases]
    log.debug("%s: %s", operation, outcomes)
    return outcomes


def _check(
    trial: Trial, kernels: Mapping[str, Kernel], case: Case, dtype: torch.dtype, outcomes: Mapping[str, Outcome]
) -> None:
    """Note a failure for each kernel that raises on a case, or whose result is wrong.

    A candidate's error against fp32 may be twice the reference's, or one step of the dtype, or what its format needs.
    """
    truth = trial.truth(kernels[TORCH], case)
    bound = max(trial.tolerance, torch.finfo(dtype).eps, _LEAST_BOUND)
    results = {}  # All are kept, or a kernel that writes nothing could find another's result in its memory.
    for name, outcome in outcomes.items():
        if outcome.failure:
            continue
        try:
            results[name] = trial.run(kernels[name], *case)
        except Exception as failure:
            if is_out_of_memory(failure):
                raise
            outcome.failure = _first_line(failure)
            continue
        error = worst_error(trial.values_of(results[name]), truth)
        if name == TORCH and math.isfinite(error):
            bound = max(bound, 2 * error)
        elif not error <= bound:
            outcome.failure = f"its error is {error:.1e}, and the bound {bound:.1e}"


def _seconds(run: Kernel, kernel: Kernel, case: Case, device: torch.device) -> float:
    return gpu_seconds(lambda: run(kernel, *case), device)


def worst_error(result: Any, truth: Any) -> float:
    """Return the error of the worst row among all outputs, relative to a usual row. A NaN gives a NaN."""
    errors: list[Tensor] = []
    for own, exact in zip(tree_leaves(result), tree_leaves(truth), strict=True):
        if own.shape != exact.shape:
            return math.inf
        rows = exact.float().flatten(2) if exact.ndim > 3 else exact.float()
        distances = (own.float().reshape(rows.shape) - rows).norm(dim=-1)
        lengths = rows.norm(dim=-1)
        errors.append((distances / torch.maximum(lengths, lengths.mean())).max())
    return torch.stack(errors).max().item()


def _first_line(error: BaseException) -> str:
    return describe(error).splitlines()[0][:300]
