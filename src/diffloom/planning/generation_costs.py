"""Estimating a generation job's memory, transfers and time for one way of splitting it across devices.

Each estimate comes with the loading plans that it assumes.
"""

import functools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from diffloom.assembly.plan import PROMPTS_TOGETHER, Plan, resident_plan
from diffloom.assembly.sharding import decodes_with_lead
from diffloom.assembly.validation import check_split
from diffloom.device.capabilities import TORCH_DTYPES
from diffloom.options import LoadOptions, Split
from diffloom.planning.allowances import allowances_of
from diffloom.planning.hardware import Hardware
from diffloom.planning.planner import Estimate
from diffloom.planning.profile import ModelProfile
from diffloom.planning.residency import Footprint, Part, layers_in
from diffloom.planning.speeds import COMPILING_SECONDS, Fusion, Speeds
from diffloom.planning.tracing import Trace
from diffloom.split.mesh import Mesh
from diffloom.split.stages import reading_stages, stage_of_layers

_UPSAMPLING_SHARE = 0.05
"""An allowance for a prompt upsampler's activations and key-value cache, as a share of its weights."""
Parts = Mapping[str, set[Part]]
"""A selection of the offloadable parts of each network, by the network's name."""


@dataclass(frozen=True)
class GenerationSize:
    """The facts about a generation job that decide its memory and time."""

    width: int
    height: int
    steps: int
    branches: int
    """The number of guidance branches: 2 with classifier-free guidance, else 1."""
    images: int = 1
    batch_size: int | None = None
    encodings: int = 1
    """The number of texts that are encoded for each image: 2 with a negative prompt, else 1."""
    references: tuple[tuple[int, int], ...] = ()
    """The width and height of each reference image."""
    encodes_images: bool = False
    """Whether the autoencoder also encodes input images."""
    is_server: bool = False
    """Whether the job is a server, which runs long enough to repay compiling and keeps its CUDA graphs."""
    is_single_job: bool = False
    """Whether the model is closed after the job, so that a CPU can compute from the memory-mapped files."""
    switches_adapters: bool = False
    """Whether LoRAs are loaded beside the weights, for single prompts."""
    frames: int | None = None
    further_passes: int = 0
    """The denoiser's runs in each step beyond the guidance branches, which no split divides."""
    lora_bytes: int = 0
    """The size of the LoRAs that only one pass uses, which are loaded beside the weights."""


@dataclass(frozen=True, kw_only=True)
class Placement:
    """One rank's plan, with the memory, time and transfers that follow from it. Sizes are in bytes."""

    plan: Plan
    phases: Mapping[str, int]
    """The peak memory in each phase of the job."""
    first_pass_seconds: float
    """The time of a batch's first pass through the denoiser, which also fetches the weights that then stay."""
    later_pass_seconds: float
    fetched_each_pass: int
    fetched_for_first_pass: int
    """The denoiser's further weights, which a batch's first pass fetches and which stay until its last."""
    fetched_each_batch: int
    """The weights of the autoencoders, the ControlNets and any further denoiser."""
    fetched_for_prompts: int
    """The text encoders' weights, which are fetched once for several batches' prompts."""
    cpu_bytes: int

    @property
    def peak(self) -> int:
        return max(self.phases.values())


class Estimator:
    """Estimate a generation job's memory and time, for one engine and one way of splitting it across devices.

    The constructor raises if the split cannot work.
    """

    def __init__(self, profile: ModelProfile, options: LoadOptions, job: GenerationSize, hardware: Hardware) -> None:
        self._profile = profile
        self._options = options
        self._job = job
        self._hardware = hardware
        self._split = split = options.split or Split()
        self._dtype = TORCH_DTYPES[hardware.dtype]
        self._plan = resident_plan(profile.model, options, self._dtype, hardware.kind, hardware.products)
        self._spec = profile.family.denoiser
        self._denoisers = profile.model.denoisers
        self._encoders = [spec.name for spec in profile.family.text_encoders if spec.name in profile.networks]
        self._controlnets = [name for name in profile.networks if name in profile.model.source.controlnets]
        self._grid = profile.model.latent_space.grid(job.width, job.height, job.frames)
        self._cuts = check_split(profile.model, profile.denoiser, split, options.cuts)
        self._blocks = self._spec.blocks(profile.denoiser) if self._cuts else []
        self._stage_of = stage_of_layers(self._blocks, self._cuts)
        self._step = profile.denoising(job.width, job.height, job.references, job.frames)
        self._other_decodings = profile.other_decodings(job.width, job.height, job.frames)
        self._allowances = allowances_of(hardware.kind, is_sliced=split.tensor > 1, is_video=bool(job.frames))
        self._batch = split.batch_size(job.images, job.batch_size)
        self._batches = math.ceil(math.ceil(job.images / self._batch) / split.data)
        stacks_branches = self._spec.interface.branches == "batch"
        self._calls = 1 if stacks_branches else math.ceil(job.branches / split.cfg)
        """How many times each step calls the denoiser."""
        self._entries = math.ceil(self._batch * job.branches / split.cfg) if stacks_branches else self._batch
        """The batch entries that one rank computes in each of those calls."""
        self._passes = self._entries if self._cuts else 1
        """The passes through the denoiser in each call. Stages take the batch entries one by one."""
        self._control_entries = self._batch * job.branches if stacks_branches else self._batch
        """The batch entries for a ControlNet, which every rank runs whole, once a step."""

    def estimate(self) -> Estimate[LoadOptions]:
        """Decide which weights each rank offloads, and return the job's resulting memory, time and transfers."""
        split = self._split
        job = self._job
        meshes = [Mesh.unconnected(split, rank, separate_replicas=True) for rank in range(split.ranks // split.data)]
        placements = list(map(self._place, meshes))
        lead = placements[0]
        sent_bytes, waiting = self._exchanges()
        calls = job.steps * self._calls
        first = self._call_seconds(meshes, [placement.first_pass_seconds for placement in placements])
        later = self._call_seconds(meshes, [placement.later_pass_seconds for placement in placements])
        for_prompts = lead.fetched_for_prompts * job.encodings * math.ceil(self._batches / self._batches_together)
        fetched_outside_steps = for_prompts + self._batches * lead.fetched_each_batch
        seconds = self._batches * (first + (calls - 1) * later + calls * waiting + self._other_seconds())
        one_branch = later * self._batch / self._entries
        fetching = lead.fetched_each_pass / self._hardware.offload_rate
        seconds += self._batches * job.steps * job.further_passes * (max(one_branch, fetching) + waiting)
        seconds += fetched_outside_steps / self._hardware.offload_rate
        if self._options.engine == "compile" and not job.is_server:
            seconds += COMPILING_SECONDS
        streamed = lead.fetched_each_pass * self._passes * (self._calls + job.further_passes)
        return Estimate(
            choice=self._options,
            plans=[placement.plan for placement in placements] * split.data,
            peaks=[placement.peak for placement in placements] * split.data,
            phases=lead.phases,
            seconds=seconds,
            host_bytes=sum(placement.cpu_bytes for placement in placements) * split.data,
            streamed_bytes=streamed,
            moved_bytes=self._batches * (job.steps * streamed + lead.fetched_for_first_pass) + fetched_outside_steps,
            traffic_bytes=round(sent_bytes * self._calls),
        )

    def _other_seconds(self) -> float:
        """Return the seconds that all networks but the denoiser compute for one batch."""
        job = self._job
        profile = self._profile
        work = profile.decoding_work(job.width, job.height, job.frames)
        work /= self._split.sequence if profile.family.autoencoder.share_decoding else 1
        work += sum(decoding.total_work for decoding in self._other_decodings.values())
        work += job.encodings * sum(profile.encoding(name).total_work for name in self._encoders)
        if job.encodes_images:  # An encoder does about half of a decoder's work.
            sizes = job.references or [(job.width, job.height)]
            work += sum(profile.decoding(*size, False).total_work for size in sizes) / 2
        control = job.steps * self._step.total_work * sum(map(self._relative_size, self._controlnets))
        return (self._batch * work + self._control_entries * control) / self._hardware.speed

    def working_bytes(self) -> tuple[float, float]:
        """Return the bytes of activations that decoding needs, and those that a step needs."""
        return max(map(self._activations, self._profile.family.autoencoders), default=0), self._activations(
            self._spec.name
        )

    def _decoding(self) -> Trace:
        return self._profile.decoding(self._job.width, self._job.height, False, self._job.frames)

    @functools.cached_property
    def _prompts_together(self) -> int:
        """How many prompts an offloaded text encoder can encode at once without raising the job's peak memory."""
        if self._options.prompt_syntax != "plain":
            return 1
        for_one = max([1, *(self._activations(name) / self._batch for name in self._encoders)])
        return max(1, min(PROMPTS_TOGETHER, int(max(self.working_bytes()) / for_one)))

    @property
    def _batches_together(self) -> int:
        """How many batches have their prompts encoded at once."""
        return max(1, self._prompts_together // self._batch)

    def _relative_size(self, controlnet: str) -> float:
        """Return a ControlNet's size as a fraction of the denoiser's, which is the share of blocks that it repeats."""
        own = sum(self._profile.share(controlnet, 1).sizes.values())
        return min(1.0, own / sum(self._profile.share(self._spec.name, 1).sizes.values()))

    def _footprint(self, name: str, mesh: Mesh) -> Footprint:
        """Return the sizes of the weights that one rank holds of the named network."""
        spec = self._profile.family.component(name)
        takes_part = mesh.leads or (self._profile.share(name, self._split.tensor).summed and mesh.shares_leads_tensors)
        if spec.on_lead and not (takes_part or decodes_with_lead(spec, mesh)):
            return Footprint(0, {}, {})
        stage_of = self._stage_of if name in self._denoisers else {}
        elsewhere = tuple(f"{block}." for block, stage in stage_of.items() if stage != mesh.stages.index)
        return self._profile.footprint(name, self._split.tensor, self._hardware, self._plan.components[name], elsewhere)

    def _activations(self, name: str, *, is_offloaded: bool = False) -> float:
        """Return the bytes that a network's activations need at their peak, with the allocator's overhead."""
        job = self._job
        width = self._plan.components[name].dtype.itemsize if name in self._plan.components else self._dtype.itemsize
        if name == self._profile.vae:
            size = max([(job.width, job.height), *job.references], key=math.prod)
            decoding = self._profile.decoding(*size, self._options.vae_tiling, job.frames)
            return self._allowances.decoding * decoding.peak * width * self._batch
        if name in self._other_decodings:
            return self._allowances.decoding * self._other_decodings[name].peak * width * self._batch
        if name in self._profile.model.upsamplers:
            return _UPSAMPLING_SHARE * sum(self._profile.share(name, 1).sizes.values()) * width
        if name in self._controlnets:
            return self._allowances.step * self._step.peak * self._control_entries * width
        if name in self._encoders:
            texts = self._batch * (min(self._batches, self._batches_together) if is_offloaded else 1)
            return self._allowances.encoding * self._profile.encoding(name).peak * width * texts
        return self._denoiser_activations(name, width) if name in self._denoisers else 0

    def _denoiser_activations(self, name: str, width: int) -> float:
        denoiser = self._profile.denoiser
        peak = self._step.peak * width
        is_fused = self._options.engine == "compile" or self._hardware.kind == "cpu" or self._hardware.fuses
        quantization = self._plan.components[name].quantization
        if quantization and quantization.multiplies and not is_fused:  # Rescaling a matmul's result needs a copy.
            peak += max(self._step.outputs[path] for path in self._step.work) * quantization.format.scaling_bytes
        # Only the activations between a pair of sharded layers shrink on the tensor axis.
        share = self._entries / self._passes * (0.5 + 0.5 / self._split.tensor) / self._split.sequence
        paths = {module: path for path, module in denoiser.named_modules()}
        cached_text = sum(self._step.outputs[paths[layer]] for layer in self._spec.tuning.text_projections(denoiser))
        cached = cached_text / self._split.tensor + self._cached_for_references()
        return self._allowances.step * peak * share + cached * self._entries * width

    def _cached_for_references(self) -> float:
        """Return the values that one rank keeps between steps in a key-value cache of one batch entry's references."""
        profile = self._profile
        split = self._split
        tokens = sum(map(math.prod, self._job.references)) / profile.model.latent_space.stride**2
        values = tokens * profile.family.pipelines.kept_per_reference_token(profile.denoiser)
        return values * self._calls / (split.tensor * split.sequence * split.stages)

    def _place(self, mesh: Mesh) -> Placement:
        """Choose the weights that one rank offloads so that the job fits in memory.

        The text encoders go first, then the other networks apart from the denoisers, and then as little of the
        denoisers as is needed.
        """
        held = {name: footprint for name in self._profile.networks if (footprint := self._footprint(name, mesh)).total}
        everything = {name: {*footprint.parts} for name, footprint in held.items()}
        if self._options.offload and not self._options.max_memory:
            return self._placement(mesh, held, everything, {})
        encoders = {name: parts for name, parts in everything.items() if name in self._encoders}
        # These run many times in a row, so they should stay on the device meanwhile.
        repeated = [*self._denoisers, *(name for name in self._profile.model.upsamplers if name in held)]
        others = {name: parts for name, parts in everything.items() if name not in repeated}
        for streamed in (encoders, others) if self._options.offload else ({}, encoders, others):
            placement = self._placement(mesh, held, streamed, {})
            if placement.peak <= self._hardware.memory:
                return placement
        each_step = {}
        kept: dict[str, set[Part]] = {name: set() for name in repeated}
        for name in repeated:
            own = held[name]
            needs = self._needs(held, others | {other: set() for other in repeated})
            room = self._hardware.memory - self._baseline(held, everything | {name: set()}) + own.size_of(own.parts)
            each_step[name] = own.to_stream(room - needs.pop(name), self._hardware)
            # What is not streamed stays between steps, but as much as another network needs must leave for it.
            excess = own.size_of(own.parts.keys() - each_step[name]) + max(needs.values(), default=0) - room
            for part, size in own.parts.items():  # Of several such networks, only the running one is on the device.
                if (excess > 0 or len(repeated) > 1) and part not in each_step[name]:
                    kept[name].add(part)
                    excess -= size
        return self._placement(mesh, held, others | each_step, kept)

    def _baseline(self, held: Mapping[str, Footprint], offloaded: Parts) -> float:
        """Return the bytes that are in use throughout the job: the resident weights, and the process itself."""
        job = self._job
        vae = self._profile.vae
        resident = sum(footprint.total - footprint.size_of(offloaded.get(name, ())) for name, footprint in held.items())
        overhead = self._allowances.beside(resident) + job.lora_bytes
        if job.switches_adapters:
            overhead += self._allowances.adapters * held[self._spec.name].total
        is_mapped = self._hardware.kind == "cpu" and job.is_single_job and vae in held and not offloaded.get(vae)
        if is_mapped and not job.encodes_images:
            resident -= self._profile.never_paged_in(self._dtype, job.width, job.height, job.frames)
        return self._hardware.idle_bytes + self._profile.given_bytes[self._hardware.kind] + resident + overhead

    def _needs(self, held: Mapping[str, Footprint], streamed: Parts) -> dict[str, float]:
        """Return the bytes that each network needs beyond the resident weights, while it runs."""
        denoiser = self._spec.name
        needs = {
            name: self._activations(name, is_offloaded=name in streamed)
            + footprint.unpacking
            + footprint.window(streamed.get(name, ()), self._hardware)
            for name, footprint in held.items()
        }
        if self._controlnets:  # They run within a step, and their results last through it and into the next.
            states = sum(self._step.outputs[block.name] for block in self._spec.blocks(self._profile.denoiser))
            share = max(map(self._relative_size, self._controlnets))
            results = 3 * states * self._dtype.itemsize * self._control_entries * share
            needs[denoiser] = results + max(needs[denoiser], *map(needs.pop, self._controlnets))
        # The graphs' memory serves nothing else, not even a step that is not yet recorded.
        graphs = self._activations(denoiser) if self._keeps_graphs(streamed) else 0
        return {name: need + graphs for name, need in needs.items()}

    @property
    def _can_record(self) -> bool:
        """Whether CUDA graphs are possible, for which each replica must be a single GPU."""
        return self._hardware.has_graphs and self._split.ranks == self._split.data and not self._plan.is_derived

    def _keeps_graphs(self, streamed: Parts) -> bool:
        """Return whether a server would keep CUDA graphs from one request to the next."""
        is_wanted = self._job.is_server and self._options.engine != "eager" and not self._options.step_cache
        return is_wanted and self._can_record and streamed.keys().isdisjoint(self._denoisers)

    def _phase_of(self, name: str) -> str:
        """Return the phase of the job in which a network runs, as a message to the user names it."""
        if name in self._profile.family.autoencoders:
            return "decoding"
        return "its steps" if name in self._denoisers else "encoding"

    def _placement(self, mesh: Mesh, held: Mapping[str, Footprint], streamed: Parts, kept: Parts) -> Placement:
        """Estimate one rank's memory and time for a given choice of offloaded layers.

        The `streamed` layers are fetched at each use, and the `kept` ones once for each batch.
        """
        job = self._job
        hardware = self._hardware
        vae = self._profile.vae
        denoiser = self._spec.name
        offloaded = {name: parts | kept.get(name, set()) for name, parts in streamed.items()}
        baseline = self._baseline(held, offloaded)
        phases: dict[str, int] = {}
        for name, need in self._needs(held, streamed).items():
            peak = round(baseline + need + held[name].size_of(kept.get(name, ())))
            phases[self._phase_of(name)] = max(phases.get(self._phase_of(name), 0), peak)
        fetched = Counter({name: held[name].size_of(parts) for name, parts in offloaded.items()})
        cpu_bytes = fetched.total() if hardware.has_own_memory else 0
        for name in self._controlnets:
            fetched[name] *= job.steps
        if vae in streamed and not job.encodes_images:  # Only the decoder runs.
            fetched[vae] = held[vae].size_of(part for part in streamed[vae] if part[0] in self._decoding().outputs)
        for_prompts = sum(fetched.pop(name, 0) for name in self._encoders)
        has_ample_room = job.is_server and 2 * max(phases.values()) < hardware.memory
        plan = replace(
            self._plan.offloading(_layers_by_network(offloaded), _layers_by_network(kept)),
            prompts_together=self._prompts_together,
            has_room_for_graphs=self._keeps_graphs(streamed),
            releases_cache=hardware.kind == "cuda" and not has_ample_room,
        )
        own = held[denoiser]
        computing = self._computing(own, mesh)
        return Placement(
            plan=plan.for_job(is_server=job.is_server, is_single_job=job.is_single_job, can_record=self._can_record),
            phases=phases,
            first_pass_seconds=own.seconds(offloaded.get(denoiser, ()), computing, hardware),
            later_pass_seconds=own.seconds(streamed.get(denoiser, ()), computing, hardware),
            fetched_each_pass=own.size_of(streamed.get(denoiser, ())),
            fetched_for_first_pass=own.size_of(kept.get(denoiser, ())),
            fetched_each_batch=fetched.total() - fetched[denoiser],
            fetched_for_prompts=for_prompts,
            cpu_bytes=cpu_bytes,
        )

    def _computing(self, own: Footprint, mesh: Mesh) -> dict[str, float]:
        """Return one rank's compute time for a forward pass of the denoiser, in seconds for each block.

        The key "" holds the time outside the blocks.
        """
        profile = self._profile
        split = self._split
        name = self._spec.name
        whole = profile.share(name, 1).sizes
        held = profile.share(name, split.tensor).sizes
        heads = self._spec.parallelism.most_heads(profile.denoiser)
        units = self._spec.parallelism.sequence_units(self._grid)
        entries = self._entries / self._passes * math.ceil(units / split.sequence) / units
        work = {
            path: flops * held[f"{path}.weight"] / whole[f"{path}.weight"] for path, flops in self._step.work.items()
        }
        plan = self._plan.components[name]
        storage = profile.storage(name, split.tensor, plan)
        speeds = Speeds(self._hardware, profile.denoiser, plan.quantization, storage, self._fusion)
        seconds = speeds.by_block(self._step, work, math.ceil(heads / split.tensor) / heads, own.blocks, entries)
        if self._blocks:  # The time outside this stage's blocks is mostly that of the other stages' blocks.
            elsewhere = sum(block.cost for block in self._blocks if self._stage_of[block.name] != mesh.stages.index)
            total = sum(block.cost for block in self._blocks)
            seconds[""] = max(0, seconds[""] - sum(seconds.values()) * elsewhere / total)
        return seconds

    @property
    def _fusion(self) -> Fusion:
        if self._options.engine == "compile":
            return "compiler"
        return "kernels" if self._hardware.fuses and self._spec.tuning.fused_blocks else "none"

    def _call_seconds(self, meshes: list[Mesh], pass_seconds: list[float]) -> float:
        """Return the seconds of one denoiser call, given the seconds that each rank takes for a forward pass.

        Pipeline-parallel stages overlap only when they work on different passes.
        """
        by_stage: dict[int, float] = {}
        for mesh, seconds in zip(meshes, pass_seconds, strict=True):
            by_stage[mesh.stages.index] = max(by_stage.get(mesh.stages.index, 0), seconds)
        return sum(by_stage.values()) + (self._passes - 1) * max(by_stage.values())

    def _exchanges(self) -> tuple[float, float]:
        """Return the bytes that all ranks send in one denoiser call, and the seconds by which that delays the call."""
        split = self._split
        outputs = self._step.outputs
        summed = self._profile.share(self._spec.name, split.tensor).summed
        # Sizes are in elements for one batch entry. A ring sends each element twice to every other rank.
        within_stages = 2.0 * (split.tensor - 1) * sum(outputs[name] for name in summed)
        messages = len(summed)
        if split.sequence > 1:
            sent, count = self._spec.parallelism.sequence_traffic(self._profile.denoiser, self._grid, split.sequence)
            within_stages += sent
            messages += count
        readers = reading_stages(self._blocks, self._cuts)
        between_stages = sum(outputs[name] * len(stages) for name, stages in readers.items())
        between_branches = outputs[""] * (split.cfg - 1)
        messages += sum(map(len, readers.values())) + split.cfg - 1
        total = self._entries * split.cfg * (within_stages + between_stages * split.tensor + between_branches)
        of_one_rank = within_stages / (split.tensor * split.sequence) + between_branches
        delaying = (self._entries * of_one_rank + between_stages / split.sequence) * self._dtype.itemsize
        return total * self._dtype.itemsize, delaying / self._hardware.link + messages * self._hardware.latency


def _layers_by_network(parts: Parts) -> dict[str, set[str]]:
    return {name: layers_in(selected) for name, selected in parts.items()}
