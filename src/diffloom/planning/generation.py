"""Drawing and serving as a workload for the planner: the splits, engines and formats that it may choose."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from diffloom.assembly.validation import check_options, check_sampling
from diffloom.errors import InputError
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
    profile: ModelProfile
    options: LoadOptions
    job: GenerationSize
    hardware: Hardware
    samplings: Sequence[Sampling]
    """One for each kind of image."""
    may_compile: bool = True
    """Whether `auto` may, which needs to know how long the job is."""

    def candidates(self) -> list[Estimate[LoadOptions]]:
        """Return an estimate for every split that can work, fastest first."""
        return self._candidates

    @functools.cached_property
    def _candidates(self) -> list[Estimate[LoadOptions]]:
        found, refusals, memory = [], [], self.hardware.memory
        for split in self._splits():
            try:
                check_options(replace(self.options, split=split))
                for sampling in self.samplings:
                    check_sampling(self.profile.model, split, sampling)
                choices = [
                    Estimator(self.profile, each, self.job, self.hardware).estimate() for each in self._choices(split)
                ]
            except InputError as error:
                refusals.append(error)
                continue
            found.append(min(choices, key=lambda each: (max(each.peak, memory), each.seconds)))
        if not found:
            raise refusals[0]
        return sorted(found, key=lambda each: (each.seconds, each.peak))

    def _splits(self) -> Iterator[Split]:
        """List the splits that use every device. `data` is the split that leaves the model whole."""
        if self.options.split:
            yield self.options.split
            return
        devices, axes = self.hardware.devices, self.profile.family.denoiser.parallelism.axes
        divisors = [degree for degree in range(1, devices + 1) if devices % degree == 0]
        for degrees in itertools.product(divisors, repeat=len(axes) - 1):
            if devices % (used := math.prod(degrees)) == 0:
                yield Split(**dict(zip(axes, (devices // used, *degrees), strict=True)))

    def _choices(self, split: Split) -> Iterator[LoadOptions]:
        """Yield what `auto` and `fast` leave open on an accelerator."""
        options, hardware = replace(self.options, split=split), self.hardware
        may_compile = options.engine == "auto" and hardware.compiles and self.may_compile
        may_quantize = options.fast and not options.quantize and hardware.has_own_memory
        for engine in (options.engine, *["compile"] * may_compile):
            for quantize in (options.quantize, *[self._best_8_bits] * may_quantize):
                yield replace(options, engine=engine, quantize=quantize)

    @property
    def _best_8_bits(self) -> str:
        return next((name for name in reversed(self.hardware.products) if name in QUANTIZATIONS), "int8")

    def lossy_gain(self, chosen: Estimate[LoadOptions]) -> str | None:
        """Say what quantizing would gain, or what it costs where it was asked for, if that is worth saying."""
        if self.options.engine == "onnx" or chosen.seconds < 1:
            return None
        asked = chosen.choice.quantize
        other = replace(
            self.options, split=chosen.choice.split, quantize=None if asked else self._best_8_bits, fast=False
        )
        if (
            not (found := fitting(replace(self, options=other)))
            or found[0].seconds > (0.98 if asked else 0.9) * chosen.seconds
        ):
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

    def remedies(self) -> Iterator[tuple[str, "GenerationWorkload"]]:
        options, job, hardware = self.options, self.job, self.hardware
        if (job.batch_size or 0) != 1 and job.images > 1:
            yield "--batch-size 1", replace(self, job=replace(job, batch_size=1))
        if not options.vae_tiling:
            yield "--vae-tiling", replace(self, options=replace(options, vae_tiling=True))
        if not options.quantize and options.engine != "onnx":
            for name in ("int8", "nf4"):
                yield f"--quantize {name}", replace(self, options=replace(options, quantize=name))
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

    def words_for(self, estimate: Estimate[LoadOptions]) -> str:
        chosen, words = estimate.choice, [f"--split {estimate.choice.split}"]
        if estimate.offloads:
            is_least = estimate.peak > self.hardware.memory or (chosen.offload and not chosen.max_memory)
            words += ["--offload", *[f"--max-memory {exact_amount(self.hardware.memory)}"] * (not is_least)]
        changed = (name for name in ("engine", "quantize") if getattr(chosen, name) != getattr(self.options, name))
        return " ".join([*words, *(f"--{name} {getattr(chosen, name)}" for name in changed)])
