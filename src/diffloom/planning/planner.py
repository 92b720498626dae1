"""The search for a plan that fits in memory. Generation, serving and training each supply their own workload."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from diffloom.assembly.plan import Plan
from diffloom.errors import InputError, Message, as_flag
from diffloom.io.amounts import format_amount
from diffloom.io.logs import log
from diffloom.planning.hardware import Hardware

Choice = TypeVar("Choice")


@dataclass(frozen=True, kw_only=True)
class Estimate(Generic[Choice]):
    """The memory and time that one way of running a job needs, with the loading plan of each rank."""

    choice: Choice
    """The user's options or settings, completed with the planner's choices."""
    plans: list[Plan]
    """The plan of each rank."""
    peaks: list[int]
    """The peak memory of each rank."""
    phases: Mapping[str, int]
    """The first rank's peak memory in each phase of the job."""
    seconds: float
    host_bytes: int
    """The CPU memory that the offloaded weights of all ranks take."""
    streamed_bytes: int
    """The offloaded weights that the first rank fetches in one step."""
    moved_bytes: int = 0
    """The offloaded weights that the first rank fetches in the whole job."""
    traffic_bytes: int = 0
    """The bytes that all ranks send to each other in one step of one batch."""

    @property
    def peak(self) -> int:
        return max(self.peaks)

    @property
    def offloads(self) -> bool:
        return any(plan.offloads for plan in self.plans)


class Workload(Protocol[Choice]):
    """A job to be fitted into memory, which lists the ways to run it, and changes that would shrink it."""

    @property
    def hardware(self) -> Hardware: ...

    def candidates(self) -> list[Estimate[Choice]]:
        """Return an estimate for each way to run the job, with the preferred ones first."""

    def remedies(self) -> Iterator[tuple[Message | str, "Workload[Choice]"]]:
        """Yield the option changes that may save memory, each as text for the user and as the resulting workload."""

    def words_for(self, estimate: Estimate[Choice]) -> Message | str:
        """Return the options or settings that a user would give to get this estimate."""


def fitting(workload: Workload[Choice]) -> list[Estimate[Choice]]:
    """Return the estimates that fit in memory, with the preferred ones first."""
    return [estimate for estimate in workload.candidates() if estimate.peak <= workload.hardware.memory]


def require_fitting(workload: Workload[Choice]) -> list[Estimate[Choice]]:
    """Return the estimates that fit in memory. If none does, raise an error that says what would."""
    if found := fitting(workload):
        return found
    raise InputError.about("nothing fits in {memory}; {advice}", memory=_memory_of(workload), advice=advice(workload))


def choose(workload: Workload[Choice], *, may_exceed: bool = False) -> Estimate[Choice]:
    """Return the preferred estimate that fits. If none does and the job `may_exceed` its memory, the smallest."""
    found = fitting(workload) if may_exceed else require_fitting(workload)
    if not found:
        log.warning(
            "memory may run out, since the job has only %s; %s", _memory_of(workload), advice(workload).spelled(as_flag)
        )
    best = found[0] if found else _smallest(workload)
    log.info(
        "the planner chose %s, which needs about %s of %s",
        Message("{options}", options=workload.words_for(best)).spelled(as_flag),
        format_amount(best.peak),
        _memory_of(workload),
    )
    return best


def advice(workload: Workload[Choice]) -> Message:
    """Return a message with the memory that the job needs, and the single changes that would make it fit."""
    remedies: dict[str, Message] = {}
    for change, changed in workload.remedies():
        option = re.split("[ =]", str(change))[0]  # Only the mildest change to each option is suggested.
        with suppress(InputError):
            if option not in remedies and (found := fitting(changed)):
                words = Message.join(" ", filter(None, [change, changed.words_for(found[0])]))
                remedies[option] = Message("{words} ({peak})", words=words, peak=format_amount(found[0].peak))
    least = _smallest(workload)
    return Message(
        "by estimate, it needs at least {peak} for {phase}, with {options}{introduction}{remedies}",
        peak=format_amount(least.peak),
        phase=max(least.phases, key=least.phases.__getitem__),
        options=workload.words_for(least),
        introduction="; any one of these would fit: " if remedies else "",
        remedies=Message.join("; or ", remedies.values()),
    )


def _smallest(workload: Workload[Choice]) -> Estimate[Choice]:
    return min(workload.candidates(), key=lambda estimate: estimate.peak)


def _memory_of(workload: Workload[Choice]) -> str:
    amount = format_amount(workload.hardware.memory)
    count = workload.hardware.devices
    return amount if count == 1 else f"{amount} on each of {count} devices"
