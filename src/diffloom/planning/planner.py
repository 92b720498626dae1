"""Choosing among the splits that fit, and saying what would fit when none does."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from diffloom.assembly.validation import check_options, check_sampling
from diffloom.errors import InputError
from diffloom.families.base import Sampling
from diffloom.io.amounts import exact_amount, format_amount
from diffloom.options import LoadOptions, Split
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
    may_compile: bool = True
    """Whether `auto` may, which needs to know how long the job is."""

    def estimates(self) -> list[Estimate]:
        """Every split that can work, fastest first."""
        found, refusal = [], None
        for split in self._splits():
            try:
                check_options(replace(self.options, split=split))
                for sampling in self.samplings:
                    check_sampling(self.profile.model, split, sampling)
                choices = [
                    Estimator(self.profile, each, self.job, self.hardware).estimate() for each in self._choices(split)
                ]
            except InputError as error:
                refusal = refusal or error
                continue
            found.append(
                min(choices, key=lambda each: (not self.fits(each), each.seconds if self.fits(each) else each.peak))
            )
        if not found:
            assert refusal is not None
            raise refusal
        return sorted(found, key=lambda each: (each.seconds, each.peak))

    def _choices(self, split: Split) -> Iterator[LoadOptions]:
        """What `auto` and `fast` leave open on an accelerator."""
        options, hardware = replace(self.options, split=split), self.hardware
        may_compile = options.engine == "auto" and hardware.compiles and self.may_compile
        may_quantize = options.fast and not options.quantize and hardware.has_own_memory
        for engine in (options.engine, *["compile"] * may_compile):
            for quantize in (options.quantize, *[self._best_8_bits] * may_quantize):
                yield replace(options, engine=engine, quantize=quantize)

    @property
    def _best_8_bits(self) -> str:
        return "fp8" if "fp8" in self.hardware.products else "int8"

    def lossy_gain(self, chosen: Estimate) -> str | None:
        """What quantizing would gain, or what it costs where it was asked for, if that is worth saying."""
        if self.options.engine == "onnx":
            return None
        if chosen.options.quantize:
            return self._lossy_cost(chosen)
        lossy = replace(self, options=replace(self.options, split=chosen.options.split, quantize=self._best_8_bits))
        best = lossy.estimates()[0]
        if not self.fits(best) or best.seconds > 0.9 * chosen.seconds or chosen.seconds < 1:
            return None
        return (
            f"--quantize {self._best_8_bits}, which is lossy, would take about {best.seconds:.0f} s "
            f"instead of {chosen.seconds:.0f} s"
        )

    def _lossy_cost(self, chosen: Estimate) -> str | None:
        plain = replace(self, options=replace(self.options, split=chosen.options.split, quantize=None, fast=False))
        best = plain.estimates()[0]
        if not self.fits(best) or best.seconds > 0.98 * chosen.seconds or chosen.seconds < 1:
            return None
        return (
            f"--quantize {chosen.options.quantize} saves memory here, but no time: without it, the job fits too, "
            f"and would take about {best.seconds:.1f} s instead of {chosen.seconds:.1f} s"
        )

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
        remedies = [f"{format_amount(least.peak)} a rank, with {self.options_of(least)}"]
        for change, planner in self._variations():
            try:
                best = next(filter(planner.fits, planner.estimates()), None)
            except InputError:
                continue
            if best and not (change.startswith("--devices") and any("--devices" in each for each in remedies)):
                remedies.append(f"{change} {planner.options_of(best)} ({format_amount(best.peak)})")
        return "by estimate, this would fit: " + "; or ".join(remedies)

    def _variations(self) -> Iterator[tuple[str, "Planner"]]:
        options, job, hardware = self.options, self.job, self.hardware
        if (job.batch_size or 0) != 1 and job.pictures > 1:
            yield "--batch-size 1", replace(self, job=replace(job, batch_size=1))
        if not options.vae_tiling:
            yield "--vae-tiling", replace(self, options=replace(options, vae_tiling=True))
        if not options.quantize and options.engine != "onnx":
            yield "--quantize int8", replace(self, options=replace(options, quantize="int8"))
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

    def options_of(self, estimate: Estimate) -> str:
        """The command's options that give this estimate."""
        chosen, words = estimate.options, [f"--split {estimate.options.split}"]
        if estimate.offloads:
            is_least = not self.fits(estimate) or (chosen.offload and not chosen.max_memory)
            words += ["--offload", *[f"--max-memory {exact_amount(self.hardware.memory)}"] * (not is_least)]
        words += [
            f"--{name} {value}"
            for name in ("engine", "quantize")
            if (value := getattr(chosen, name)) != getattr(self.options, name)
        ]
        return " ".join(words)
