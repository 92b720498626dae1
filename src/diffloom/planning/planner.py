"""Choosing among the splits that fit, and saying what would fit when none does."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from diffloom.assembly.validation import check_options, check_sampling
from diffloom.core.errors import InputError
from diffloom.core.options import LoadOptions, Split, format_amount
from diffloom.families.base import Sampling
from diffloom.planning.estimates import Estimate, Estimator, Job
from diffloom.planning.hardware import Hardware
from diffloom.planning.profile import ModelProfile

_MOST_DEVICES_SUGGESTED = 8


@dataclass(frozen=True)
class Planner:
    profile: ModelProfile
    options: LoadOptions
    job: Job
    hardware: Hardware
    samplings: Sequence[Sampling]
    """One for each kind of picture."""

    def estimates(self) -> list[Estimate]:
        """Every split that can work, fastest first. One that does not fit is also tried with offloading."""
        found, refusal = [], None
        for split in self._splits():
            try:
                check_options(replace(self.options, split=split))
                for sampling in self.samplings:
                    check_sampling(self.profile.model, split, sampling)
                found.append(self._estimate(split, self.options.offload))
            except InputError as error:
                refusal = refusal or error
                continue
            if not self.fits(found[-1]) and self._may_offload:
                found.append(self._estimate(split, True))
        if not found:
            assert refusal is not None
            raise refusal
        return sorted(found, key=lambda each: (each.seconds, each.peak))

    @property
    def _may_offload(self) -> bool:
        return not (self.options.offload or self.options.quantize or self.options.engine == "onnx")

    def fits(self, estimate: Estimate) -> bool:
        return estimate.peak <= self.hardware.memory

    def fitting(self) -> list[Estimate]:
        if fitting := list(filter(self.fits, self.estimates())):
            return fitting
        raise InputError(
            f"nothing fits in {format_amount(self.hardware.memory)} a rank on {self.hardware.devices} device(s); "
            f"{self.advice()}"
        )

    def advice(self) -> str:
        """What would fit in the hardware's memory. Of the remedies that need no more memory, each is tried alone."""
        least = min(self.estimates(), key=lambda each: each.peak)
        remedies = [f"{format_amount(least.peak)} a rank, with {options_of(least)}"]
        for change, planner in self._variations():
            try:
                best = next(filter(planner.fits, planner.estimates()), None)
            except InputError:
                continue
            if best and not (change.startswith("--devices") and any("--devices" in each for each in remedies)):
                remedies.append(f"{change} {options_of(best)} ({format_amount(best.peak)})")
        return "by estimate, this would fit: " + "; or ".join(remedies)

    def _variations(self) -> Iterator[tuple[str, "Planner"]]:
        options, job, hardware = self.options, self.job, self.hardware
        if (job.batch_size or 0) != 1 and job.pictures > 1:
            yield "--batch-size 1", replace(self, job=replace(job, batch_size=1))
        if not options.vae_tiling:
            yield "--vae-tiling", replace(self, options=replace(options, vae_tiling=True))
        if hardware.dtype == "fp32":
            yield "--dtype bf16", replace(self, hardware=replace(hardware, dtype="bf16"))
        multiple = self.profile.model.latent_space.multiple
        width, height = (max(1, side // 2 // multiple) * multiple for side in (job.width, job.height))
        yield f"--size {width}x{height}", replace(self, job=replace(job, width=width, height=height))
        count = hardware.devices * 2
        while count <= _MOST_DEVICES_SUGGESTED and not self.profile.model.source.shards:
            unsplit = replace(options, split=None, cuts=())
            yield f"--devices {count}", replace(self, options=unsplit, hardware=replace(hardware, devices=count))
            count *= 2

    def _splits(self) -> Iterator[Split]:
        """All use every device. `data` is the split that leaves the model whole."""
        if self.options.split:
            yield self.options.split
            return
        devices = self.hardware.devices
        divisors = [degree for degree in range(1, devices + 1) if devices % degree == 0]
        axes = self.profile.family.axes
        for degrees in itertools.product(divisors, repeat=len(axes) - 1):
            if devices % (used := math.prod(degrees)) == 0:
                yield Split(**dict(zip(axes, (devices // used, *degrees), strict=True)))

    def _estimate(self, split: Split, offload: bool) -> Estimate:
        options = replace(self.options, split=split, dtype=self.hardware.dtype, offload=offload)
        return Estimator(self.profile, options, self.job, self.hardware).estimate()


def options_of(estimate: Estimate) -> str:
    return f"--split {estimate.split}" + " --offload" * estimate.offload
