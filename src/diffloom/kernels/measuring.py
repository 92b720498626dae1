"""Choosing GPU kernels by checking each against the torch reference and timing it, once for each GPU model."""

import functools
import math
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib import metadata, util
from itertools import chain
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
# To be chosen, a kernel may take at most these shares of the reference's time, in total and in any one case.
_MAX_TOTAL_TIME = 0.97
_MAX_CASE_TIME = 1.03
_MIN_ERROR_BOUND = 1e-4

Gather = Callable[[Any], list[Any]]
"""A function that takes this rank's value, and returns the values of all ranks."""


class Outcome(BaseModel):
    """The result of measuring one kernel: its time on each case, or the reason why it failed."""

    seconds: list[float] = []
    failure: str | None = None


class _CacheFile(BaseModel):
    version: Literal[1] = 1
    outcomes: dict[str, dict[str, Outcome]] = {}
    """The measured outcomes, by operation and then by kernel name."""


def choose_kernels(
    operations: Sequence[str], device: torch.device, dtype: torch.dtype, gather: Gather, earlier: str = ""
) -> None:
    """Choose a GPU kernel for each operation, the same on all ranks. `earlier` holds the choices of a resumed run."""
    if device.type != "cuda":
        return
    resumed = choices.parse(earlier)
    before = resumed | dict(choices.of(device, dtype))
    rankings = {}
    for operation in operations:
        if pinned := _pinned(operation, device):
            rankings[operation] = [pinned, TORCH]
        else:
            outcomes = outcomes_of(operation, device, dtype)
            if resumed.get(operation) == NATIVE and NATIVE not in outcomes:
                raise DiffloomError(
                    f"this run uses 8-bit matmuls, but the {operation} kernel could not be checked on this GPU; "
                    f"free its memory and run the command again, or skip the check with {PIN}={operation}={NATIVE}"
                )
            rankings[operation] = ranking(outcomes, before.get(operation))
        # Adopt it at once, since a whole layer is later timed with the kernels chosen for its parts.
        choices.adopt(device, dtype, {operation: rankings[operation][0]})
    agreed = _agreed(gather(rankings))
    choices.adopt(device, dtype, agreed)
    for operation, name in agreed.items():
        if before.get(operation, name) != name:
            log.info("%s now uses the %s kernel instead of %s", operation, name, before[operation])


def ranking(outcomes: Mapping[str, Outcome], earlier: str | None = None) -> list[str]:
    """Rank an operation's kernels: those that are correct and beat the reference, fastest first, then the reference.

    An `earlier` choice comes first if it is still correct, however fast it is now.
    """
    baseline = outcomes[TORCH].seconds
    correct = {name: outcome.seconds for name, outcome in outcomes.items() if not outcome.failure}
    faster = [name for name, seconds in correct.items() if not baseline or _beats(seconds, baseline)]
    names = [*sorted(faster, key=lambda name: sum(correct[name])), TORCH]
    return [earlier, *names] if earlier in correct else names


def _beats(seconds: Sequence[float], baseline: Sequence[float]) -> bool:
    keeps_up = all(own <= _MAX_CASE_TIME * other for own, other in zip(seconds, baseline, strict=True))
    return keeps_up and sum(seconds) < _MAX_TOTAL_TIME * sum(baseline)


def _agreed(by_rank: Sequence[Mapping[str, list[str]]]) -> dict[str, str]:
    """For each operation, pick the first rank's best kernel among those that every rank can use."""
    agreed = {}
    for operation in dict.fromkeys(name for rankings in by_rank for name in rankings):
        first, *others = (rankings.get(operation, [TORCH]) for rankings in by_rank)
        agreed[operation] = next(name for name in first if all(name in other for other in others))
    return agreed


def _available(operation: str, device: torch.device) -> list[str]:
    """List those of an operation's kernels whose libraries are installed and work on this GPU."""
    is_installed = {"triton": has_compiler(device), "flash_3": util.find_spec("flash_attn_3") is not None}
    return [name for name in kernels_of(operation) if is_installed.get(name.removesuffix("_large"), True)]


def _pinned(operation: str, device: torch.device) -> str | None:
    """Return the kernel that `DIFFLOOM_KERNELS` selects for an operation, if any.

    An entry is `operation=kernel`, or a bare kernel name that applies to every operation with such a kernel.
    """
    text = os.environ.get(PIN, "")
    by_operation = choices.parse(text)
    for pinned, name in by_operation.items():
        require_choice(f"operation in {PIN}", pinned, TRIALS)
        require_choice(f"kernel for {pinned} in {PIN}", name, _available(pinned, device))
    general = [entry.strip() for entry in text.split(",") if entry.strip() and "=" not in entry]
    for name in general:
        require_choice(f"kernel in {PIN}", name, dict.fromkeys(chain.from_iterable(map(kernels_of, TRIALS))))
    applicable = (name for name in general if name in _available(operation, device))
    return by_operation.get(operation) or next(applicable, None)


def outcomes_of(operation: str, device: torch.device, dtype: torch.dtype) -> dict[str, Outcome]:
    """Return the time or failure of each of an operation's kernels on this GPU, from the cache or by measuring."""
    path = cache_folder() / "kernels-v1" / f"{key_of(_identity(device), str(dtype))[:32]}.json"
    with ExitStack() as stack:
        with suppress(InputError, OSError):  # With a read-only cache, each job just measures again.
            stack.enter_context(lock_of(path))  # Ranks with the same GPU model wait, and read what the first measured.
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
            # Cache nothing, since a later job may have more free memory.
            log.info("the kernels for %s could not be measured, so torch's is used (%s)", operation, _first_line(error))
            return {TORCH: Outcome()}
        finally:
            release_memory(device)
        cached.outcomes[operation] = outcomes
        with suppress(InputError, OSError):
            write_text(path, cached.model_dump_json(indent=2))
        return outcomes


@functools.cache  # Log this only once in a process.
def _announce(gpu: str) -> None:
    log.info("checking and timing kernels on the %s; later jobs reuse the result", gpu)


@functools.cache
def _identity(device: torch.device) -> str:
    """Return a cache key of everything that can change the measurements: GPU, libraries and the kernels' source."""
    versions = {}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    sources = [sha256_of(path) for path in sorted(Path(__file__).parent.rglob("*.py"))]
    has_c_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))  # Triton needs one.
    gpu = device_name(device), torch.version.cuda
    return key_of(gpu, versions, sources, has_c_compiler)


@torch.inference_mode(False)
@torch.no_grad()
def measure(operation: str, make: Operands) -> dict[str, Outcome]:
    """Check and time each available kernel of an operation, on operands from `make`."""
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
    """Run the kernels on one test input, and record a failure for each that raises an error or gives a wrong result.

    The allowed error against fp32 is the largest of: twice the reference's, the dtype's epsilon, and the trial's own.
    """
    truth = trial.truth(kernels[TORCH], case)
    bound = max(trial.tolerance, torch.finfo(dtype).eps, _MIN_ERROR_BOUND)
    results = {}  # Keep them all, or a kernel that writes nothing could inherit a correct result's memory.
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
            outcome.failure = f"its error is {error:.1e}, above the allowed {bound:.1e}"


def _seconds(run: Kernel, kernel: Kernel, case: Case, device: torch.device) -> float:
    return gpu_seconds(lambda: run(kernel, *case), device)


def worst_error(result: Any, truth: Any) -> float:
    """Return the largest error in any row of a kernel's outputs, relative to a typical row's norm. NaN propagates."""
    errors: list[Tensor] = []
    for output, exact in zip(tree_leaves(result), tree_leaves(truth), strict=True):
        if output.shape != exact.shape:
            return math.inf
        rows = exact.float().flatten(2) if exact.ndim > 3 else exact.float()
        distances = (output.float().reshape(rows.shape) - rows).norm(dim=-1)
        norms = rows.norm(dim=-1)
        errors.append((distances / torch.maximum(norms, norms.mean())).max())
    return torch.stack(errors).max().item()


def _first_line(error: BaseException) -> str:
    return describe(error).splitlines()[0][:300]
