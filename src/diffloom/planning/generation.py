"""Listing the ways to run a generation job or a server: its parallelism, its engine and its quantization format."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from diffloom.assembly.validation import check_options, check_sampling
from diffloom.errors import InputError, Message
from diffloom.io.amounts import exact_amount
from diffloom.options import QUANTIZATIONS, LoadOptions, Split
from diffloom.planning.generation_costs import Estimator, GenerationSize
from diffloom.planning.hardware import Hardware
from diffloom.planning.planner import Estimate, fitting
from diffloom.planning.profile import ModelProfile
from diffloom.spec import Sampling

_MOST_DEVICES_SUGGESTED = 8


@dataclass(frozen=True)
class GenerationWorkload:
    """A generation job or a server on given hardware, which lists the ways to run it with their memory and time."""

    profile: ModelProfile
    options: LoadOptions
    job: GenerationSize
    hardware: Hardware
    samplings: Sequence[Sampling]
    """The sampling settings of each kind of image in the job."""
    may_compile: bool = True
    """Whether the `auto` engine may choose to compile. It can decide that only if the job's length is known."""

    def candidates(self) -> list[Estimate[LoadOptions]]:
        """Return a memory and time estimate for each workable way to split the job across devices, fastest first."""
        return self._candidates

    @functools.cached_property
    def _candidates(self) -> list[Estimate[LoadOptions]]:
        found = []
        errors = []
        for split in self._splits():
            try:
                check_options(replace(self.options, split=split))
                for sampling in self.samplings:
                    check_sampling(self.profile.model, split, sampling)
                found.append(self._best_on(split))
            except InputError as error:
                errors.append(error)
        if not found:
            raise errors[0]
        return sorted(found, key=lambda estimate: (estimate.seconds, estimate.peak))

    def _splits(self) -> Iterator[Split]:
        """Yield the ways to split the job across devices: the user's choice, or else all that use every device.

        Data parallelism takes the devices that the other kinds leave.
        """
        if self.options.split:
            yield self.options.split
            return
        devices = self.hardware.devices
        axes = self.profile.family.denoiser.parallelism.axes
        divisors = [degree for degree in range(1, devices + 1) if devices % degree == 0]
        for degrees in itertools.product(divisors, repeat=len(axes) - 1):
            if devices % math.prod(degrees) == 0:
                yield Split(**dict(zip(axes, (devices // math.prod(degrees), *degrees), strict=True)))

    def _best_on(self, split: Split) -> Estimate[LoadOptions]:
        """Choose the engine and quantization for one split across devices, where `auto` and `fast` leave them open.

        Return the estimate of the fastest choice that fits in memory, or else that of the smallest.
        """
        options = replace(self.options, split=split)
        may_compile = options.engine == "auto" and self.hardware.compiles and self.may_compile
        may_quantize = options.fast and not options.quantize and self.hardware.has_own_memory
        estimates = [
            Estimator(
                self.profile, replace(options, engine=engine, quantize=quantize), self.job, self.hardware
            ).estimate()
            for engine in ([options.engine, "compile"] if may_compile else [options.engine])
            for quantize in ([None, self._best_8_bits] if may_quantize else [options.quantize])
        ]
        return min(estimates, key=lambda estimate: (max(estimate.peak, self.hardware.memory), estimate.seconds))

    @property
    def _best_8_bits(self) -> str:
        return next((name for name in reversed(self.hardware.products) if name in QUANTIZATIONS), "int8")

    def lossy_gain(self, chosen: Estimate[LoadOptions]) -> str | None:
        """Return a hint if quantizing would be clearly faster, or if it was asked for and makes the job slower."""
        if self.options.engine == "onnx" or chosen.seconds < 1:
            return None
        asked = chosen.choice.quantize
        other = replace(
            self.options, split=chosen.choice.split, quantize=None if asked else self._best_8_bits, fast=False
        )
        found = fitting(replace(self, options=other))
        if not found or found[0].seconds > (0.98 if asked else 0.9) * chosen.seconds:
            return None
        if asked:
            return (
                f"--quantize {asked} saves memory here, but no time: without it, the job fits too, "
                f"and would take about {found[0].seconds:.1f} s instead of {chosen.seconds:.1f} s"
            )
        return (
            f"--quantize {other.quantize}, which is lossy, would take about {found[0].seconds:.0f} s "
            f"instead of {chosen.seconds:.0f} s"
        )

    def remedies(self) -> Iterator[tuple[Message, "GenerationWorkload"]]:
        options = self.options
        job = self.job
        if job.batch_size != 1 and job.images > 1:
            yield Message("$batch_size 1"), replace(self, job=replace(job, batch_size=1))
        if not options.vae_tiling:
            yield Message("$vae_tiling"), replace(self, options=replace(options, vae_tiling=True))
        if not options.quantize and options.engine != "onnx":
            for name in ("int8", "nf4"):
                yield Message("$quantize {name}", name=name), replace(self, options=replace(options, quantize=name))
        if self.hardware.dtype == "fp32":
            yield Message("$dtype bf16"), replace(self, hardware=replace(self.hardware, dtype="bf16"))
        multiple = self.profile.model.latent_space.multiple
        width, height = (max(1, side // 2 // multiple) * multiple for side in (job.width, job.height))
        halved = replace(self, job=replace(job, width=width, height=height))
        yield Message("$size {width}x{height}", width=width, height=height), halved
        unsplit = replace(self, options=replace(options, split=None, cuts=()))
        count = self.hardware.devices * 2
        while count <= _MOST_DEVICES_SUGGESTED and not self.profile.model.source.shards:
            yield (
                Message("$devices {count}", count=count),
                replace(unsplit, hardware=replace(self.hardware, devices=count)),
            )
            count *= 2

    def words_for(self, estimate: Estimate[LoadOptions]) -> Message:
        chosen = estimate.choice
        words = [Message("$split {split}", split=chosen.split)]
        if estimate.offloads:
            words.append(Message("$offload"))
            # Without a budget, everything is offloaded.
            if estimate.peak <= self.hardware.memory and (chosen.max_memory or not chosen.offload):
                words.append(Message("$max_memory {amount}", amount=exact_amount(self.hardware.memory)))
        if chosen.engine != self.options.engine:
            words.append(Message("$engine {name}", name=chosen.engine))
        if chosen.quantize != self.options.quantize:
            words.append(Message("$quantize {name}", name=chosen.quantize))
        return Message.join(" ", words)
