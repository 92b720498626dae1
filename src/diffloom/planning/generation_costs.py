"""The memory, traffic and time of drawing on one split, and the plan that they are for."""

import functools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from diffloom.assembly.plan import PROMPTS_TOGETHER, Plan, resident_plan
from diffloom.assembly.sharding import decodes_with_lead
from diffloom.assembly.validation import check_split
from diffloom.device.capabilities import TORCH_DTYPES
from diffloom.options import LoadOptions, Split
from diffloom.planning.allowances import allowances_of
from diffloom.planning.hardware import Hardware
from diffloom.planning.planner import Estimate
from diffloom.planning.profile import TRACED_FRAMES, ModelProfile
from diffloom.planning.residency import Footprint, Part, layers_in
from diffloom.planning.speeds import COMPILING_SECONDS, Fusion, Speeds
from diffloom.planning.tracing import Trace
from diffloom.split.mesh import Mesh
from diffloom.split.stages import reading_stages, stage_of_layers

Parts = Mapping[str, set[Part]]
"""Some parts of each network, by its name."""


@dataclass(frozen=True)
class GenerationSize:
    width: int
    height: int
    steps: int
    branches: int
    """2 with guidance, else 1."""
    images: int = 1
    batch_size: int | None = None
    encodings: int = 1
    """2 if the text encoders also read a negative prompt."""
    references: tuple[tuple[int, int], ...] = ()
    encodes_images: bool = False
    is_server: bool = False
    """Whether it goes on drawing, so that compiling is repaid and graphs are kept."""
    is_single_job: bool = False
    """Whether the model ends with the job, so that a CPU computes from the files' own pages."""
    switches_adapters: bool = False
    frames: int | None = None


@dataclass(frozen=True)
class Placement:
    """One rank's plan, and what follows from it."""

    plan: Plan
    phases: Mapping[str, int]
    calls: tuple[float, float]
    """The seconds of a batch's first pass through the denoiser, and of a later one."""
    streamed: int
    """The bytes that come to the device for each run of the denoiser."""
    visiting: int
    once_a_batch: int
    once_for_prompts: int
    host: int

    @property
    def peak(self) -> int:
        return max(self.phases.values())


class Estimator:
    """Estimates for `options` with a definite split and engine. The constructor refuses a split that cannot work."""

    def __init__(self, profile: ModelProfile, options: LoadOptions, job: GenerationSize, hardware: Hardware) -> None:
        self._profile, self._options, self._job, self._hardware = profile, options, job, hardware
        self._split = split = options.split or Split()
        self._dtype, family = TORCH_DTYPES[hardware.dtype], profile.family
        self._plan = resident_plan(profile.model, options, self._dtype, hardware.kind, hardware.products)
        self._spec, self._denoiser, self._denoisers = family.denoiser, family.denoiser.name, profile.model.denoisers
        self._grid = profile.model.latent_space.grid(job.width, job.height, job.frames)
        cuts = check_split(profile.model, profile.denoiser, split, options.cuts)
        self._layers = self._spec.blocks(profile.denoiser) if cuts else []
        self._stage_of, self._readers = stage_of_layers(self._layers, cuts), reading_stages(self._layers, cuts)
        self._step = profile.denoising(job.width, job.height, job.references, job.frames)
        self._batch = split.batch_size(job.images, job.batch_size)
        in_calls, branches = self._spec.interface.branches == "calls", job.branches / split.cfg
        self._calls = math.ceil(branches) if in_calls else 1
        self._rows = self._batch if in_calls else math.ceil(self._batch * branches)
        self._controlnets = [name for name in profile.networks if name in profile.model.source.controlnets]
        self._passes = self._rows if cuts else 1
        """Stages take a call's rows one by one."""
        self._encoders = [each.name for each in family.text_encoders if each.name in profile.networks]
        self._slack = allowances_of(hardware.kind, is_sliced=split.tensor > 1, is_video=bool(job.frames))
        self._batches = math.ceil(math.ceil(job.images / self._batch) / split.data)

    def estimate(self) -> Estimate[LoadOptions]:
        split, job, hardware = self._split, self._job, self._hardware
        meshes = [Mesh.unconnected(split, rank, separate_replicas=True) for rank in range(split.ranks // split.data)]
        placements, (sent, waiting) = list(map(self._place, meshes)), self._exchanges()
        lead, runs = placements[0], job.steps * self._calls
        first, later = (self._call_seconds(meshes, [each.calls[turn] for each in placements]) for turn in (0, 1))
        work: float = self._batch * self._decoding().total_work * max(1, (job.frames or 1) / TRACED_FRAMES)
        work /= split.sequence if self._profile.family.autoencoder.share_decoding else 1
        work += self._batch * job.encodings * sum(self._profile.encoding(name).total_work for name in self._encoders)
        for_prompts = lead.once_for_prompts * job.encodings * math.ceil(self._batches / self._batches_together())
        work += job.steps * self._step.total_work * self._control_rows * sum(map(self._share_of, self._controlnets))
        if job.encodes_images:  # An encoder does about half of a decoder's work.
            sizes = job.references or [(job.width, job.height)]
            work += self._batch * sum(self._profile.decoding(*size, False).total_work for size in sizes) // 2
        seconds = self._batches * (first + (runs - 1) * later + runs * waiting + work / hardware.speed)
        seconds += (for_prompts + self._batches * lead.once_a_batch) / hardware.offload_rate
        streamed = lead.streamed * self._passes * self._calls
        return Estimate(
            choice=self._options,
            plans=[each.plan for each in placements] * split.data,
            peaks=[each.peak for each in placements] * split.data,
            phases=lead.phases,
            seconds=seconds + COMPILING_SECONDS * (self._options.engine == "compile" and not job.is_server),
            host_bytes=sum(each.host for each in placements) * split.data,
            streamed_bytes=streamed,
            moved_bytes=self._batches * (job.steps * streamed + lead.visiting + lead.once_a_batch) + for_prompts,
            traffic_bytes=round(sent * self._calls),
        )

    def working_bytes(self) -> tuple[float, float]:
        """Return the activations of decoding, and of a step."""
        return self._activations(self._profile.vae), self._activations(self._denoiser)

    def _decoding(self) -> Trace:
        return self._profile.decoding(self._job.width, self._job.height, False, self._job.frames)

    @functools.cached_property
    def _prompts_together(self) -> int:
        """Count the prompts that an offloaded text encoder can take in the memory that the image needs anyway."""
        if self._options.prompt_syntax != "plain":
            return 1
        one = max((self._activations(name) / self._batch for name in self._encoders), default=1)
        room = max(self.working_bytes())
        return max(1, min(PROMPTS_TOGETHER, int(room / one)))

    @property
    def _control_rows(self) -> int:
        """Every rank runs a ControlNet whole, once a step."""
        return self._batch * (self._job.branches if self._spec.interface.branches == "batch" else 1)

    def _share_of(self, controlnet: str) -> float:
        """Return the share of the denoiser's blocks that a ControlNet repeats."""
        weights = (sum(self._profile.share(name, 1).sizes.values()) for name in (controlnet, self._denoiser))
        return min(1.0, next(weights) / next(weights))

    def _batches_together(self) -> int:
        return max(1, self._prompts_together // self._batch)

    def _footprint(self, name: str, mesh: Mesh) -> Footprint:
        profile, tensor = self._profile, self._split.tensor
        takes_part = mesh.leads or (profile.share(name, tensor).summed and mesh.shares_leads_tensors)
        if (spec := profile.family.component(name)).on_lead and not (takes_part or decodes_with_lead(spec, mesh)):
            return Footprint(0, {}, {})
        stage_of = self._stage_of if name in self._denoisers else {}
        elsewhere = tuple(f"{layer}." for layer, stage in stage_of.items() if stage != mesh.stages.index)
        return profile.footprint(name, tensor, self._hardware, self._plan.components[name], elsewhere)

    def _activations(self, name: str, *, is_offloaded: bool = False) -> float:
        profile, job, split = self._profile, self._job, self._split
        width = self._plan.components[name].dtype.itemsize if name in self._plan.components else self._dtype.itemsize
        if name == profile.vae:
            size = max([(job.width, job.height), *job.references], key=math.prod)
            return (
                self._slack.decoding
                * profile.decoding(*size, self._options.vae_tiling, job.frames).peak
                * width
                * self._batch
            )
        if name in self._controlnets:
            return self._slack.step * self._step.peak * self._control_rows * width
        if name in self._encoders:
            texts = self._batch * (min(self._batches, self._batches_together()) if is_offloaded else 1)
            return self._slack.encoding * profile.encoding(name).peak * width * texts
        if name not in self._denoisers:
            return 0
        # Only the parts between a pair of divided layers shrink on the tensor axis.
        portion = self._rows / self._passes * (0.5 + 0.5 / split.tensor) / split.sequence
        paths = {module: path for path, module in profile.denoiser.named_modules()}
        text = sum(self._step.outputs[paths[layer]] for layer in self._spec.tuning.text_projections(profile.denoiser))
        widest = max(self._step.outputs[path] for path in self._step.work)
        is_fused = self._options.engine == "compile" or self._hardware.kind == "cpu" or self._hardware.fuses
        quantization = self._plan.components[name].quantization
        scaling = (
            widest * quantization.format.scaling_bytes
            if quantization and quantization.multiplies and not is_fused
            else 0
        )
        return (
            self._slack.step * (self._step.peak * width + scaling) * portion + text * self._rows / split.tensor * width
        )

    def _place(self, mesh: Mesh) -> Placement:
        """The other networks leave first, since they run once. Then as little of the denoisers as must."""
        hardware, options = self._hardware, self._options
        held = {name: each for name in self._profile.networks if (each := self._footprint(name, mesh)).total}
        everything = {name: {*each.parts} for name, each in held.items()}
        if options.offload and not options.max_memory:
            return self._placement(mesh, held, everything, {})
        encoders = {name: parts for name, parts in everything.items() if name in self._encoders}
        others = {name: parts for name, parts in everything.items() if name not in self._denoisers}
        for streamed in ({}, encoders, others)[options.offload :]:
            if (placement := self._placement(mesh, held, streamed, {})).peak <= hardware.memory:
                return placement
        each_step, visiting = {}, dict[str, set[Part]]()
        for name in self._denoisers:
            own, needs = held[name], self._needs(held, others | {each: set() for each in self._denoisers})
            room = hardware.memory - self._always(held, everything | {name: set()}) + own.size_of(own.parts)
            each_step[name], visiting[name] = own.to_stream(room - needs.pop(name), hardware), set()
            excess = own.size_of(own.parts.keys() - each_step[name]) + max(needs.values(), default=0) - room
            for part, size in own.parts.items():  # Of several denoisers, only the one at work is on the device.
                if (excess > 0 or len(self._denoisers) > 1) and part not in each_step[name]:
                    visiting[name].add(part)
                    excess -= size
        return self._placement(mesh, held, others | each_step, visiting)

    def _always(self, held: Mapping[str, Footprint], offloaded: Parts) -> float:
        resident = sum(each.total - each.size_of(offloaded.get(name, ())) for name, each in held.items())
        holes, job, vae = self._slack.beside(resident), self._job, self._profile.vae
        holes += self._slack.adapters * job.switches_adapters * held[self._denoiser].total
        is_mapped = self._hardware.kind == "cpu" and job.is_single_job and vae in held and not offloaded.get(vae)
        if is_mapped and not job.encodes_images:
            resident -= self._profile.never_paged_in(self._dtype, job.width, job.height)
        return self._hardware.idle_bytes + self._profile.given_bytes[self._hardware.kind] + resident + holes

    def _needs(self, held: Mapping[str, Footprint], streamed: Parts) -> dict[str, float]:
        """Return what each network takes beside the resident weights, while it runs."""
        needs = {
            name: self._activations(name, is_offloaded=name in streamed)
            + each.unpacking
            + each.window(streamed.get(name, ()), self._hardware)
            for name, each in held.items()
        }
        if self._controlnets:  # They run within a step, and their results last through it and into the next.
            states = (
                sum(self._step.outputs[layer.name] for layer in self._spec.blocks(self._profile.denoiser))
                * self._dtype.itemsize
            )
            results = 3 * states * self._control_rows * max(map(self._share_of, self._controlnets))
            needs[self._denoiser] = results + max(needs[self._denoiser], *map(needs.pop, self._controlnets))
        if self._keeps_graphs(streamed):  # Their memory serves nothing else, not even a step that is not yet recorded.
            graphs = self._activations(self._denoiser)
            needs = {name: each + graphs for name, each in needs.items()}
        return needs

    def _keeps_graphs(self, streamed: Parts) -> bool:
        options, is_alone = self._options, self._split.ranks == self._split.data
        is_wanted = self._job.is_server and self._hardware.has_graphs and options.engine != "eager"
        return is_wanted and is_alone and not options.step_cache and streamed.keys().isdisjoint(self._denoisers)

    def _placement(self, mesh: Mesh, held: Mapping[str, Footprint], streamed: Parts, visiting: Parts) -> Placement:
        job, hardware, vae = self._job, self._hardware, self._profile.vae
        offloaded = {name: parts | visiting.get(name, set()) for name, parts in streamed.items()}
        needs = {
            name: need + held[name].size_of(visiting.get(name, ()))
            for name, need in self._needs(held, streamed).items()
        }
        moved = Counter({name: held[name].size_of(parts) for name, parts in offloaded.items()})
        host = moved.total() * hardware.has_own_memory
        for name in self._controlnets:
            moved[name] *= job.steps
        if vae in streamed and not job.encodes_images:  # Only the decoder runs.
            moved[vae] = held[vae].size_of(part for part in streamed[vae] if part[0] in self._decoding().outputs)
        for_prompts = sum(moved.pop(name, 0) for name in self._encoders)
        phases: dict[str, int] = {}
        for name, need in needs.items():
            phase = "decoding" if name == vae else "its steps" if name in self._denoisers else "encoding"
            phases[phase] = max(phases.get(phase, 0), round(self._always(held, offloaded) + need))
        is_roomy = job.is_server and 2 * max(phases.values()) < hardware.memory
        plan = self._plan.offloading(
            *({name: layers_in(parts) for name, parts in each.items()} for each in (offloaded, visiting))
        )
        habits: dict[str, Any] = {
            "keeps_graphs": self._keeps_graphs(streamed),
            "releases_cache": hardware.kind == "cuda" and not is_roomy,
        }
        own, each_step = held[self._denoiser], streamed.get(self._denoiser, set())
        computing, arriving = self._computing(own, mesh), offloaded.get(self._denoiser, set())
        return Placement(
            replace(plan, prompts_together=self._prompts_together, **habits),
            phases,
            (own.seconds(arriving, computing, hardware), own.seconds(each_step, computing, hardware)),
            own.size_of(each_step),
            own.size_of(arriving - each_step),
            moved.total() - moved[self._denoiser],
            for_prompts,
            host,
        )

    def _computing(self, own: Footprint, mesh: Mesh) -> dict[str, float]:
        """Return the seconds of one pass on one rank: in each block, and under "" elsewhere."""
        profile, split, name, step = self._profile, self._split, self._denoiser, self._step
        whole, sizes = profile.share(name, 1).sizes, profile.share(name, split.tensor).sizes
        heads, units = (
            self._spec.parallelism.most_heads(profile.denoiser),
            self._spec.parallelism.sequence_units(self._grid),
        )
        rows = self._rows / self._passes * math.ceil(units / split.sequence) / units
        products = {key: each * sizes[f"{key}.weight"] / whole[f"{key}.weight"] for key, each in step.work.items()}
        plan = self._plan.components[name]
        storage = profile.storage(name, split.tensor, plan)
        speeds = Speeds(self._hardware, profile.denoiser, plan.quantization, storage, self._fusion)
        seconds = speeds.by_block(step, products, math.ceil(heads / split.tensor) / heads, own.blocks, rows)
        if self._layers:  # What is outside this stage's blocks is mostly the other stages'.
            others = sum(layer.cost for layer in self._layers if self._stage_of[layer.name] != mesh.stages.index)
            seconds[""] = max(
                0, seconds[""] - sum(seconds.values()) * others / sum(layer.cost for layer in self._layers)
            )
        return seconds

    @property
    def _fusion(self) -> Fusion:
        if self._options.engine == "compile":
            return "compiler"
        return "kernels" if self._hardware.fuses and self._spec.tuning.fused_blocks else "none"

    def _call_seconds(self, meshes: list[Mesh], passes: list[float]) -> float:
        """Return a denoiser call's seconds, from each rank's for a pass. Stages overlap only over several rows."""
        by_stage: dict[int, float] = {}
        for mesh, seconds in zip(meshes, passes, strict=True):
            by_stage[mesh.stages.index] = max(by_stage.get(mesh.stages.index, 0), seconds)
        return sum(by_stage.values()) + (self._passes - 1) * max(by_stage.values())

    def _exchanges(self) -> tuple[float, float]:
        """Return the bytes that all ranks send in one denoiser call, and the seconds for which that holds one up."""
        profile, split, outputs = self._profile, self._split, self._step.outputs
        summed = profile.share(self._denoiser, split.tensor).summed
        # Elements of one row, and messages. A ring sends each element twice to every other rank.
        elements = 2.0 * (split.tensor - 1) * sum(outputs[name] for name in summed)
        messages = len(summed)
        if split.sequence > 1:
            sent, count = self._spec.parallelism.sequence_traffic(profile.denoiser, self._grid, split.sequence)
            elements, messages = elements + sent, messages + count
        within = elements / (split.tensor * split.sequence)
        between = sum(outputs[name] * len(stages) for name, stages in self._readers.items())
        messages += sum(map(len, self._readers.values())) + split.cfg - 1
        rows, width = self._rows * split.cfg, self._dtype.itemsize
        total = rows * (elements + between * split.tensor + outputs[""] * (split.cfg - 1)) * width
        on_path = (self._rows * (within + outputs[""] * (split.cfg - 1)) + between / split.sequence) * width
        return total, on_path / self._hardware.link + messages * self._hardware.latency
