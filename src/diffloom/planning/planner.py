"""The one search for a plan that fits. Drawing, serving and training differ only in their workload."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from diffloom.assembly.plan import Plan
from diffloom.errors import InputError
from diffloom.io.amounts import format_amount
from diffloom.io.logs import log
from diffloom.planning.hardware import Hardware

Choice = TypeVar("Choice")


@dataclass(frozen=True, kw_only=True)
class Estimate(Generic[Choice]):
    """What a job takes if it is built by these plans."""

    choice: Choice
    """The user's options or settings, with everything chosen that they left open."""
    plans: list[Plan]
    peaks: list[int]
    """These two are by rank."""
    phases: Mapping[str, int]
    """The first rank's peak in each part of the job."""
    seconds: float
    host_bytes: int
    streamed_bytes: int
    """What the first rank fetches in one step."""
    moved_bytes: int = 0
    """What it fetches in the whole job."""
    traffic_bytes: int = 0
    """What all ranks send in one step of one batch."""

    @property
    def peak(self) -> int:
        return max(self.peaks)

    @property
    def offloads(self) -> bool:
        return any(plan.offloads for plan in self.plans)


class Workload(Protocol[Choice]):
    @property
    def hardware(self) -> Hardware: ...

    def candidates(self) -> list[Estimate[Choice]]:
        """Return an estimate for each way to run the job, with the preferred ones first."""

    def remedies(self) -> Iterator[tuple[str, "Workload[Choice]"]]:
        """Yield the changes to the job that may need less memory, each in the user's terms and as a workload."""

    def words_for(self, estimate: Estimate[Choice]) -> str:
        """Return the options or settings that a user would give to get this estimate."""


def fitting(workload: Workload[Choice]) -> list[Estimate[Choice]]:
    return [each for each in workload.candidates() if each.peak <= workload.hardware.memory]


def require_fitting(workload: Workload[Choice]) -> list[Estimate[Choice]]:
    if found := fitting(workload):
        return found
    raise InputError(f"nothing fits in {_memory_of(workload)}; {advice(workload)}")


def choose(workload: Workload[Choice], *, may_exceed: bool = False) -> Estimate[Choice]:
    """Return the preferred estimate that fits. If none does and the job `may_exceed` its memory, the smallest."""
    if not (found := fitting(workload) if may_exceed else require_fitting(workload)):
        log.warning("memory may run out, since the job has only %s; %s", _memory_of(workload), advice(workload))
    best = found[0] if found else _smallest(workload)
    amounts = format_amount(best.peak), _memory_of(workload)
    log.info("the planner chose %s, which needs about %s of %s", workload.words_for(best), *amounts)
    return best


def advice(workload: Workload[Choice]) -> str:
    """Say how much memory the job needs, and which single changes would make it fit in what there is."""
    least, found = _smallest(workload), dict[str, str]()
    for change, changed in workload.remedies():
        with suppress(InputError):
            if (option := re.split("[ =]", change)[0]) not in found and (best := next(iter(fitting(changed)), None)):
                found[option] = f"{change} {changed.words_for(best)} ({format_amount(best.peak)})".strip()
    phase = max(least.phases, key=least.phases.__getitem__)
    needs = f"by estimate, it needs at least {format_amount(least.peak)} for {phase}, with {workload.words_for(least)}"
    return needs + f"; any one of these would fit: {'; or '.join(found.values())}" * bool(found)


def _smallest(workload: Workload[Choice]) -> Estimate[Choice]:
    return min(workload.candidates(), key=lambda each: each.peak)


def _memory_of(workload: Workload[Choice]) -> str:
    amount, count = format_amount(workload.hardware.memory), workload.hardware.devices
    return amount if count == 1 else f"{amount} on each of {count} devices"
