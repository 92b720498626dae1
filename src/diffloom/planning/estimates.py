"""The memory, traffic and time of one job on one split."""

import functools
import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from diffloom.assembly.validation import check_split, quantizing_method
from diffloom.device.capabilities import TORCH_DTYPES
from diffloom.optimize.offload import Schedule
from diffloom.optimize.quantize import Method
from diffloom.options import LoadOptions, Split
from diffloom.planning.allowances import allowances_of
from diffloom.planning.hardware import Hardware
from diffloom.planning.profile import ModelProfile
from diffloom.planning.residency import Footprint, Part, layers_in
from diffloom.planning.speeds import COMPILING_SECONDS, Speeds
from diffloom.split.mesh import Mesh
from diffloom.split.stages import reading_stages, stage_of_layers

# What an eager 8-bit layer holds on an accelerator for each element of its input or output, as it scales them.
_SCALING_BYTES = {"int8": 5, "fp8": 1}


@dataclass(frozen=True)
class Job:
    width: int
    height: int
    steps: int
    branches: int
    """2 with guidance, else 1."""
    pictures: int = 1
    batch_size: int | None = None
    encodings: int = 1
    """2 if the text encoders also read a negative prompt."""
    references: tuple[tuple[int, int], ...] = ()
    encodes_pictures: bool = False
    is_server: bool = False
    """Whether it goes on drawing, so that compiling is repaid and graphs are kept."""
    is_single_job: bool = False
    """Whether the model ends with the job, so that a CPU computes from the files' own pages."""
    switches_adapters: bool = False


@dataclass(frozen=True)
class Placement:
    """One rank's schedule, and what follows from it."""

    schedule: Schedule
    peak: int
    calls: tuple[float, float]
    """The seconds of a batch's first pass through the denoiser, and of a later one."""
    streamed: int
    """The bytes that come to the device for each run of the denoiser."""
    visiting: int
    once_a_batch: int
    once_for_prompts: int
    host: int


@dataclass(frozen=True)
class Estimate:
    options: LoadOptions
    placements: list[Placement]
    """By rank."""
    traffic_bytes: int
    """What all ranks send in one step of one batch."""
    streamed_bytes: int
    """What the first rank fetches in one step of one batch."""
    moved_bytes: int
    """What it fetches in the whole job."""
    seconds: float

    @property
    def peak(self) -> int:
        return max(each.peak for each in self.placements)

    @property
    def offloads(self) -> bool:
        return any(each.schedule.offloaded for each in self.placements)


class Estimator:
    """Estimates for `options` with a definite split and engine. The constructor refuses a split that cannot work."""

    def __init__(self, profile: ModelProfile, options: LoadOptions, job: Job, hardware: Hardware) -> None:
        self._profile, self._options, self._job, self._hardware = profile, options, job, hardware
        self._split = split = options.split or Split()
        self._dtype, family = TORCH_DTYPES[hardware.dtype], profile.family
        cuts = check_split(profile.model, profile.denoiser, split, options.cuts)
        self._layers = family.layers(profile.denoiser) if cuts else []
        self._stage_of, self._readers = stage_of_layers(self._layers, cuts), reading_stages(self._layers, cuts)
        self._step = profile.denoising(job.width, job.height, job.references)
        self._batch = split.batch_size(job.pictures, job.batch_size)
        in_calls, branches = family.interface.branches == "calls", job.branches / split.cfg
        self._calls = math.ceil(branches) if in_calls else 1
        self._rows = self._batch if in_calls else math.ceil(self._batch * branches)
        self._controlnets = [name for name in profile.networks if name in profile.model.source.controlnets]
        self._passes = self._rows if cuts else 1
        """Stages take a call's rows one by one."""
        self._encoders = [name for name in profile.networks if family.text_encoder(name)]
        self._slack = allowances_of(hardware.kind, is_sliced=split.tensor > 1)
        self._batches = math.ceil(math.ceil(job.pictures / self._batch) / split.data)

    def estimate(self) -> Estimate:
        split, job, hardware = self._split, self._job, self._hardware
        meshes = [Mesh.unconnected(split, rank, separate_replicas=True) for rank in range(split.ranks // split.data)]
        placements, (sent, waiting) = list(map(self._place, meshes)), self._exchanges()
        lead, runs = placements[0], job.steps * self._calls
        first, later = (self._call_seconds(meshes, [each.calls[turn] for each in placements]) for turn in (0, 1))
        work: float = self._batch * self._profile.decoding(job.width, job.height, False).total_work
        work += self._batch * job.encodings * sum(self._profile.encoding(name).total_work for name in self._encoders)
        for_prompts = lead.once_for_prompts * job.encodings * math.ceil(self._batches / self._batches_together())
        work += job.steps * self._step.total_work * self._control_rows * sum(map(self._share_of, self._controlnets))
        if job.encodes_pictures:  # An encoder does about half of a decoder's work.
            sizes = job.references or [(job.width, job.height)]
            work += self._batch * sum(self._profile.decoding(*size, False).total_work for size in sizes) // 2
        seconds = self._batches * (first + (runs - 1) * later + runs * waiting + work / hardware.speed)
        seconds += (for_prompts + self._batches * lead.once_a_batch) / hardware.offload_rate
        streamed = lead.streamed * self._passes * self._calls
        return Estimate(
            self._options,
            placements * split.data,
            round(sent * self._calls),
            streamed,
            self._batches * (job.steps * streamed + lead.visiting + lead.once_a_batch) + for_prompts,
            seconds + COMPILING_SECONDS * (self._options.engine == "compile" and not job.is_server),
        )

    def working_bytes(self) -> tuple[float, float]:
        """The activations of decoding, and of a step."""
        denoiser = self._profile.family.denoiser
        return self._activations("vae", is_offloaded=False), self._activations(denoiser, is_offloaded=False)

    @functools.cached_property
    def _prompts_together(self) -> int:
        """As many as an offloaded text encoder can take in the memory that the picture needs anyway."""
        if self._options.prompt_syntax != "plain":
            return 1
        one = max((self._activations(name, is_offloaded=False) / self._batch for name in self._encoders), default=1)
        room = max(self._activations(name, is_offloaded=False) for name in ("vae", self._profile.family.denoiser))
        return max(1, min(Schedule.prompts_together, int(room / one)))

    @property
    def _control_rows(self) -> int:
        """Every rank runs a ControlNet whole, once a step."""
        return self._batch * (self._job.branches if self._profile.family.interface.branches == "batch" else 1)

    def _share_of(self, controlnet: str) -> float:
        """It repeats this share of the denoiser's blocks."""
        weights = (
            sum(self._profile.share(name, 1).sizes.values()) for name in (controlnet, self._profile.family.denoiser)
        )
        return min(1.0, next(weights) / next(weights))

    def _batches_together(self) -> int:
        return max(1, self._prompts_together // self._batch)

    def _method(self, name: str) -> Method | None:
        return quantizing_method(
            self._options, self._profile.family, name, self._hardware.products, self._hardware.kind
        )

    def _footprint(self, name: str, mesh: Mesh) -> Footprint:
        profile, tensor = self._profile, self._split.tensor
        takes_part = mesh.leads or (profile.share(name, tensor).summed and mesh.shares_leads_tensors)
        if profile.family.role_of(name).on_lead and not takes_part:
            return Footprint(0, {}, {})
        stage_of = self._stage_of if name == profile.family.denoiser else {}
        elsewhere = tuple(f"{layer}." for layer, stage in stage_of.items() if stage != mesh.stages.index)
        by_block = self._options.streams_blocks(self._hardware.kind)
        return profile.footprint(name, tensor, self._hardware, self._method(name), by_block, elsewhere)

    def _activations(self, name: str, *, is_offloaded: bool) -> float:
        profile, job, split = self._profile, self._job, self._split
        width = profile.model.dtype_of(name, self._dtype).itemsize
        if name == "vae":
            size = max([(job.width, job.height), *job.references], key=math.prod)
            return self._slack.decoding * profile.decoding(*size, self._options.vae_tiling).peak * width * self._batch
        if name in self._controlnets:
            return self._slack.step * self._step.peak * self._control_rows * width
        if name in self._encoders:
            texts = self._batch * (min(self._batches, self._batches_together()) if is_offloaded else 1)
            return self._slack.encoding * profile.encoding(name).peak * width * texts
        if name != profile.family.denoiser:
            return 0
        # Only the parts between a pair of divided layers shrink on the tensor axis.
        portion = self._rows / self._passes * (0.5 + 0.5 / split.tensor) / split.sequence
        paths = {module: path for path, module in profile.denoiser.named_modules()}
        text = sum(self._step.outputs[paths[layer]] for layer in profile.family.text_projections(profile.denoiser))
        widest = max(self._step.outputs[path] for path in self._step.work)
        is_fused = self._options.engine == "compile" or self._hardware.kind == "cpu"
        scaling = 0 if is_fused else widest * _SCALING_BYTES.get(self._method(name) or "", 0)
        return (
            self._slack.step * (self._step.peak * width + scaling) * portion + text * self._rows / split.tensor * width
        )

    def _place(self, mesh: Mesh) -> Placement:
        """The other networks leave first, since they run once. Then as little of the denoiser as must."""
        profile, hardware, options, denoiser = (
            self._profile,
            self._hardware,
            self._options,
            self._profile.family.denoiser,
        )
        held = {name: each for name in profile.networks if (each := self._footprint(name, mesh)).total}
        everything = {name: {*each.parts} for name, each in held.items()}
        if options.offload and not options.max_memory:
            return self._placement(mesh, held, everything)
        encoders = {name: parts for name, parts in everything.items() if name in self._encoders}
        others = {name: parts for name, parts in everything.items() if name != denoiser}
        for streamed in ({}, encoders, others)[options.offload :]:
            if (placement := self._placement(mesh, held, streamed)).peak <= hardware.memory:
                return placement
        own, needs = held[denoiser], self._needs(held, others | {denoiser: set()})
        room = hardware.memory - self._always(held, others) + own.size_of(own.parts)
        each_step = own.to_stream(room - needs.pop(denoiser), hardware)
        excess, visiting = own.size_of(own.parts.keys() - each_step) + max(needs.values(), default=0) - room, set()
        for part, size in own.parts.items():
            if excess > 0 and part not in each_step:
                visiting.add(part)
                excess -= size
        return self._placement(mesh, held, others | {denoiser: each_step}, visiting)

    def _always(self, held: Mapping[str, Footprint], offloaded: Mapping[str, set[Part]]) -> float:
        resident = sum(each.total - each.size_of(offloaded.get(name, ())) for name, each in held.items())
        holes, job = self._slack.beside(resident), self._job
        holes += self._slack.adapters * job.switches_adapters * held[self._profile.family.denoiser].total
        is_mapped = self._hardware.kind == "cpu" and job.is_single_job and "vae" in held and not offloaded.get("vae")
        if is_mapped and not job.encodes_pictures:
            resident -= self._profile.never_paged_in(self._dtype, job.width, job.height)
        return self._hardware.idle_bytes + self._profile.given_bytes[self._hardware.kind] + resident + holes

    def _needs(self, held: Mapping[str, Footprint], streamed: Mapping[str, set[Part]]) -> dict[str, float]:
        """What each network takes beside the resident weights, while it runs."""
        needs = {
            name: self._activations(name, is_offloaded=name in streamed)
            + each.unpacking
            + each.window(streamed.get(name, ()), self._hardware)
            for name, each in held.items()
        }
        if self._controlnets:  # They run within a step, and their results last through it and into the next.
            family, denoiser = self._profile.family, self._profile.denoiser
            states = sum(self._step.outputs[layer.name] for layer in family.layers(denoiser)) * self._dtype.itemsize
            results = 3 * states * self._control_rows * max(map(self._share_of, self._controlnets))
            needs[family.denoiser] = results + max(needs[family.denoiser], *map(needs.pop, self._controlnets))
        if self._keeps_graphs(streamed):  # Their memory serves nothing else, not even a step that is not yet recorded.
            graphs = self._activations(self._profile.family.denoiser, is_offloaded=False)
            needs = {name: each + graphs for name, each in needs.items()}
        return needs

    def _keeps_graphs(self, streamed: Collection[str]) -> bool:
        options, is_alone = self._options, self._split.ranks == self._split.data
        is_wanted = self._job.is_server and self._hardware.has_graphs and options.engine != "eager"
        return is_wanted and is_alone and not options.step_cache and self._profile.family.denoiser not in streamed

    def _placement(
        self,
        mesh: Mesh,
        held: Mapping[str, Footprint],
        streamed: Mapping[str, set[Part]],
        visiting: Collection[Part] = (),
    ) -> Placement:
        profile, job, hardware, denoiser = self._profile, self._job, self._hardware, self._profile.family.denoiser
        own, each_step, needs = held[denoiser], streamed.get(denoiser, set()), self._needs(held, streamed)
        offloaded = {**streamed, denoiser: each_step | {*visiting}}
        needs[denoiser] += own.size_of(visiting)
        moved = Counter({name: held[name].size_of(parts) for name, parts in offloaded.items()})
        host = moved.total() * hardware.has_own_memory
        for name in self._controlnets:
            moved[name] *= job.steps
        if "vae" in streamed and not job.encodes_pictures:  # Only the decoder runs.
            ran = profile.decoding(job.width, job.height, False).outputs
            moved["vae"] = held["vae"].size_of(part for part in streamed["vae"] if part[0] in ran)
        for_prompts, computing = sum(moved.pop(name, 0) for name in self._encoders), self._computing(own, mesh)
        layers = {name: layers_in(parts) for name, parts in offloaded.items() if parts}
        peak = round(self._always(held, offloaded) + max(needs.values()))
        by_block, is_roomy = self._options.streams_blocks(hardware.kind), job.is_server and 2 * peak < hardware.memory
        habits = self._keeps_graphs(streamed), hardware.kind == "cuda" and not is_roomy
        return Placement(
            Schedule(layers, layers_in(visiting), by_block, self._prompts_together, *habits),
            peak,
            (own.seconds(offloaded[denoiser], computing, hardware), own.seconds(each_step, computing, hardware)),
            own.size_of(each_step),
            own.size_of(visiting),
            moved.total() - moved[denoiser],
            for_prompts,
            host,
        )

    def _computing(self, own: Footprint, mesh: Mesh) -> dict[str, float]:
        """The seconds of one pass on one rank: in each block, and under "" elsewhere."""
        profile, split, name, step = self._profile, self._split, self._profile.family.denoiser, self._step
        whole, sizes = profile.share(name, 1).sizes, profile.share(name, split.tensor).sizes
        heads, stride = profile.family.most_heads(profile.denoiser), profile.model.latent_space.stride
        units = profile.family.sequence_units(-(-self._job.height // stride), -(-self._job.width // stride))
        rows = self._rows / self._passes * math.ceil(units / split.sequence) / units
        products = {key: each * sizes[f"{key}.weight"] / whole[f"{key}.weight"] for key, each in step.work.items()}
        quantized = profile.family.quantized_layers(name, profile.share(name, split.tensor).network)
        speeds = Speeds(self._hardware, self._method(name), quantized, self._options.engine == "compile")
        seconds = speeds.by_block(step, products, math.ceil(heads / split.tensor) / heads, own.blocks, rows)
        if self._layers:  # What is outside this stage's blocks is mostly the other stages'.
            others = sum(layer.cost for layer in self._layers if self._stage_of[layer.name] != mesh.stages.index)
            seconds[""] = max(
                0, seconds[""] - sum(seconds.values()) * others / sum(layer.cost for layer in self._layers)
            )
        return seconds

    def _call_seconds(self, meshes: list[Mesh], passes: list[float]) -> float:
        """Of one denoiser call, from each rank's for a pass. Stages overlap only if it has several rows."""
        by_stage: dict[int, float] = {}
        for mesh, seconds in zip(meshes, passes, strict=True):
            by_stage[mesh.stages.index] = max(by_stage.get(mesh.stages.index, 0), seconds)
        return sum(by_stage.values()) + (self._passes - 1) * max(by_stage.values())

    def _exchanges(self) -> tuple[float, float]:
        """The bytes that all ranks send in one denoiser call, and the seconds for which that holds one up."""
        profile, split, outputs = self._profile, self._split, self._step.outputs
        summed = profile.share(profile.family.denoiser, split.tensor).summed
        # Elements of one row, and messages. A ring sends each element twice to every other rank.
        elements = 2.0 * (split.tensor - 1) * sum(outputs[name] for name in summed)
        messages = len(summed)
        if split.sequence > 1:
            stride = profile.model.latent_space.stride
            grid = self._job.height // stride, self._job.width // stride
            sent, count = profile.family.sequence_traffic(profile.denoiser, *grid, split.sequence)
            elements, messages = elements + sent, messages + count
        within = elements / (split.tensor * split.sequence)
        between = sum(outputs[name] * len(stages) for name, stages in self._readers.items())
        messages += sum(map(len, self._readers.values())) + split.cfg - 1
        rows, width = self._rows * split.cfg, self._dtype.itemsize
        total = rows * (elements + between * split.tensor + outputs[""] * (split.cfg - 1)) * width
        on_path = (self._rows * (within + outputs[""] * (split.cfg - 1)) + between / split.sequence) * width
        return total, on_path / self._hardware.link + messages * self._hardware.latency
