"""The memory, traffic and time of one job on one split."""

import math
from collections import Counter
from dataclasses import dataclass

from diffloom.assembly.validation import check_split
from diffloom.core.device import TORCH_DTYPES
from diffloom.core.options import LoadOptions, Split
from diffloom.planning.hardware import Hardware
from diffloom.planning.profile import ModelProfile, Share
from diffloom.split.mesh import Mesh
from diffloom.split.stages import reading_stages, stage_of_layers

# Allocators keep freed blocks, and kernels need room of their own. These were fitted on a CPU.
_STEP_SLACK, _DECODING_SLACK = 2.0, 1.5
# Cutting slices leaves holes in the host's heap: this share of the weights, up to so many bytes.
_HOLES, _MOST_HOLES = 0.1, 300 << 20


@dataclass(frozen=True)
class Job:
    width: int
    height: int
    steps: int
    branches: int
    """2 with guidance, else 1."""
    pictures: int = 1
    batch_size: int | None = None


@dataclass(frozen=True)
class Estimate:
    split: Split
    offload: bool
    peak_bytes: list[int]
    """By rank."""
    traffic_bytes: int
    """What all ranks send in one step of one batch."""
    seconds: float

    @property
    def peak(self) -> int:
        return max(self.peak_bytes)


class Estimator:
    """Estimates for `options` with a definite split and dtype. The constructor refuses a split that cannot work."""

    def __init__(self, profile: ModelProfile, options: LoadOptions, job: Job, hardware: Hardware) -> None:
        self._profile, self._options, self._job, self._hardware = profile, options, job, hardware
        self._split = split = options.split or Split()
        self._dtype, family = TORCH_DTYPES[options.dtype], profile.family
        cuts = check_split(profile.model, profile.denoiser, split, options.cuts)
        self._layers = family.layers(profile.denoiser) if cuts else []
        self._stage_of, self._readers = stage_of_layers(self._layers, cuts), reading_stages(self._layers, cuts)
        self._step = profile.denoising(job.width, job.height)
        self._batch = split.batch_size(job.pictures, job.batch_size)
        self._calls = job.branches if family.interface.branches == "calls" else 1
        self._rows = math.ceil(self._batch * job.branches / self._calls / split.cfg)

    def estimate(self) -> Estimate:
        split, job = self._split, self._job
        meshes = [Mesh.unconnected(split, rank, separate_replicas=True) for rank in range(split.ranks // split.data)]
        sent, waiting = self._exchanges()
        batches = math.ceil(math.ceil(job.pictures / self._batch) / split.data)
        decoding = self._batch * self._profile.decoding(job.width, job.height, False).total_work / self._hardware.speed
        return Estimate(
            split,
            self._options.offload,
            [self._peak(mesh) for mesh in meshes] * split.data,
            round(sent * self._calls),
            batches * (job.steps * self._calls * (self._computing() + waiting) + decoding),
        )

    def _peak(self, mesh: Mesh) -> int:
        model, split = self._profile.model, self._split
        resident = passing = 0.0
        for name in model.source.networks:
            share, width = self._profile.share(name, split.tensor), model.bytes_per_weight(name, self._dtype)
            for key, size in self._held(name, share, mesh).items():
                if self._options.offload and key in share.offloadable:
                    passing = max(passing, size * width * self._hardware.copies_in_passing)
                else:
                    resident += size * (1 if self._options.quantize and key in share.quantizable else width)
        # Only the parts between a pair of divided layers shrink on the tensor axis.
        portion = (1 if self._layers else self._rows) * (0.5 + 0.5 / split.tensor) / split.sequence
        activations = _STEP_SLACK * self._step.peak * self._dtype.itemsize * portion + passing
        if mesh.leads:
            decoding = self._profile.decoding(self._job.width, self._job.height, self._options.vae_tiling)
            one = _DECODING_SLACK * decoding.peak * model.dtype_of("vae", self._dtype).itemsize
            activations = max(activations, one * self._batch)
        holes = min(_HOLES * resident, _MOST_HOLES) if split.tensor > 1 and self._hardware.kind == "cpu" else 0
        return round(self._hardware.idle_bytes + resident + holes + activations)

    def _held(self, name: str, share: Share, mesh: Mesh) -> dict[str, int]:
        if name == self._profile.family.denoiser:
            elsewhere = tuple(f"{layer}." for layer, stage in self._stage_of.items() if stage != mesh.stages.index)
            return {key: size for key, size in share.sizes.items() if not key.startswith(elsewhere)}
        is_everywhere = not self._profile.family.role_of(name).on_lead
        return share.sizes if is_everywhere or mesh.leads or (share.summed and mesh.shares_leads_tensors) else {}

    def _computing(self) -> float:
        """The seconds of one denoiser call. Stages overlap only if it has several rows."""
        profile, split, name = self._profile, self._split, self._profile.family.denoiser
        whole, own = profile.share(name, 1).sizes, profile.share(name, split.tensor)
        heads = profile.family.most_heads(profile.denoiser)
        work = sum(each * own.sizes[f"{key}.weight"] / whole[f"{key}.weight"] for key, each in self._step.work.items())
        work += self._step.attention_work * math.ceil(heads / split.tensor) / heads
        stride = profile.model.latent_space.stride
        units = profile.family.sequence_units(-(-self._job.height // stride), -(-self._job.width // stride))
        row = work * math.ceil(units / split.sequence) / units / self._hardware.speed
        costs: Counter[int] = Counter()
        for layer in self._layers:
            costs[self._stage_of[layer.name]] += round(layer.cost)
        slowest = max(costs.values()) / costs.total() if costs else 1
        fetching = own.total * self._dtype.itemsize / self._hardware.offload_rate if self._options.offload else 0
        if self._layers:
            return (row + fetching) * (1 + (self._rows - 1) * slowest)
        return row * self._rows + fetching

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
