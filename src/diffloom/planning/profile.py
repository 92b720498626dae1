"""The sizes and operation counts of a model's networks, found from its configs alone."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from diffloom.assembly.model import Model
from diffloom.assembly.plan import ComponentPlan, Storage
from diffloom.assembly.sharding import shard_network
from diffloom.device.capabilities import ACCELERATOR_KINDS
from diffloom.errors import InputError
from diffloom.kernels.matmul import is_pointwise
from diffloom.layers.formats.base import piece_size
from diffloom.optimize.offload import aligned, enclosing, offloadable
from diffloom.options import MAX_SIDE, Split
from diffloom.planning.hardware import Hardware
from diffloom.planning.residency import Footprint, Part
from diffloom.planning.tracing import Trace, trace
from diffloom.runtime.stock import Network
from diffloom.spec import DenoiserSpec, TextEncoderSpec
from diffloom.split.mesh import Mesh
from diffloom.weights.networks import dtype_of_weight, empty_network, tied_keys

TRACED_FRAMES = 9
"""The number of frames at which a video's decoding is traced. A causal autoencoder needs no more memory for more."""
_MOST_TRACED_TOKENS = 1024
"""Some encoders take far longer prompts, but do not pad to that length."""
_CACHED = "share", "storage", "footprint", "encoding", "denoising", "decoding", "other_decodings"


@dataclass(frozen=True)
class Share:
    """A network without weights, sharded as on the first rank of a tensor-parallel group. No other rank holds more."""

    network: Network
    sizes: dict[str, int]
    """The number of elements in each parameter."""
    summed: frozenset[str]
    """The layers whose partial results the tensor group adds up."""


class ModelProfile:
    """Measure the sizes and operation counts of a model's networks on the meta device.

    `given` holds the components that the caller has already loaded.
    """

    def __init__(self, model: Model, given: Mapping[str, object] | None = None) -> None:
        given = given or {}
        self.model = model
        self.family = model.family
        self.networks = [name for name in model.source.networks if name not in given]
        weights = [weight for part in given.values() if isinstance(part, nn.Module) for weight in part.parameters()]
        self.given_bytes = {
            kind: sum(weight.nbytes for weight in weights if weight.device.type != kind)
            for kind in ("cpu", *ACCELERATOR_KINDS)
        }
        """For each kind of device, the bytes of the given components that have yet to move there."""
        # The planner asks the same questions for every split. A cache on the class would keep the profile alive.
        for method in _CACHED:
            setattr(self, method, functools.cache(getattr(self, method)))
        self.vae = model.family.autoencoder.name
        self.denoiser = self.share(model.family.denoiser.name, 1).network

    def share(self, name: str, tensor: int) -> Share:
        """Return the named network without weights, sharded for this degree of tensor parallelism."""
        if tensor > 1 and name not in self.model.adaptable:
            return self.share(name, 1)
        spec = self.family.component(name)
        network = empty_network(self.model.source, name)
        if name in self.family.autoencoders or name in self.model.denoisers:  # Tuning changes what some networks keep.
            spec.tune(network, self.model.source.index)
        held = (
            shard_network(self.model, name, network, Mesh.unconnected(Split(tensor=tensor), 0), ())
            if tensor > 1
            else {}
        )
        tied = tied_keys(network)
        unread = spec.unread_prefixes(network, self.model.source.index)
        parameters = network.named_parameters(remove_duplicate=False)
        return Share(
            network,
            {key: weight.numel() for key, weight in parameters if key not in tied and not key.startswith(unread)},
            frozenset(key.removesuffix(".weight") for key, part in held.items() if part and part.dim == 1),
        )

    def storage(self, name: str, tensor: int, plan: ComponentPlan) -> Storage:
        """Return how a plan stores each layer of the named network."""
        return Storage.of(self.model, name, self.share(name, tensor).network, plan)

    def footprint(
        self, name: str, tensor: int, hardware: Hardware, plan: ComponentPlan, elsewhere: tuple[str, ...] = ()
    ) -> Footprint:
        """Return the sizes of the weights that one rank holds of a network.

        `elsewhere` lists the prefixes of the layers that belong to other pipeline-parallel stages.
        """
        spec = self.family.component(name)
        share = self.share(name, tensor)
        storage = self.storage(name, tensor, plan)
        layers = spec.offloadable(share.network)
        unpacked_in_pieces = storage.in_arena(plan.quantization)
        sizes = {}
        unpacking = 0
        for key, count in share.sizes.items():
            if key.startswith(elsewhere):
                continue
            path = key.removesuffix(".weight")
            width = dtype_of_weight(share.network, key, plan.dtype).itemsize
            sizes[key] = round(count * storage.packed.get(path, width))
            unpacked = min(count, piece_size(hardware.kind)) if path in unpacked_in_pieces else 0
            if plan.quantization and path in storage.quantized:
                facts = layers[path], hardware.kind, plan.quantization
                sizes[key], sizes[f"{path}.scales"] = plan.quantization.format.nbytes(*facts)
                unpacked = unpacked or (0 if plan.quantization.format.multiplies(*facts) else count)
            if unpacked:  # Dequantizing passes through fp32.
                unpacking = max(unpacking, (4 + width) * unpacked)
            elif hardware.is_emulated and isinstance(layers.get(path), nn.Conv2d):  # oneDNN makes an fp32 copy.
                unpacking = max(unpacking, 4 * count)
        part_of = {path: part for part in self._inseparable(name, share.network, plan) for path in part}
        parts = {
            part: sum(aligned(sizes.pop(f"{path}.weight", 0)) for path in part)
            for part in dict.fromkeys(part_of.get(path, (path,)) for path in layers if f"{path}.weight" in sizes)
        }
        blocks: dict[str, list[Part]] = {path: [] for path in spec.streamed_blocks(share.network) if plan.by_block}
        for part in parts:
            if block := enclosing(part[0], blocks):
                blocks[block].append(part)
        blocks = {block: members for block, members in blocks.items() if members}
        fixed = sum(sizes.values()) + sum(buffer.nbytes for buffer in share.network.buffers())
        return Footprint(fixed, parts, blocks, unpacking, is_sequential=bool(spec.on_lead and blocks))

    def _inseparable(self, name: str, network: Network, plan: ComponentPlan) -> Iterator[Part]:
        """Yield the groups of layers that must be offloaded together: those of one fused matmul, and tied ones."""
        spec = self.family.component(name)
        if plan.by_block and isinstance(spec, DenoiserSpec):
            for path, module in network.named_modules():
                for group in spec.tuning.read_together(module):
                    yield tuple(f"{path}.{layer}" for layer in group)
        for pair in tied_keys(network).items():
            yield tuple(key.removesuffix(".weight") for key in pair)

    def never_paged_in(self, dtype: torch.dtype, width: int, height: int, frames: int | None) -> int:
        """Return the bytes of the autoencoder that decoding never reads, which a single CPU job leaves on disk."""
        try:
            stored = self.model.files_of(self.vae).dtypes
        except InputError:  # The planner may have only the configs.
            return 0
        dtype = self.model.dtype_of(self.vae, dtype)
        used = self.decoding(width, height, False, frames).outputs
        return sum(
            layer.weight.numel() * dtype.itemsize
            for path, layer in offloadable(self.share(self.vae, 1).network).items()
            if path not in used and is_pointwise(layer) and stored.get(f"{path}.weight") == dtype
        )

    def encoding(self, name: str) -> Trace:
        """Count a text encoder's operations and activations for one prompt of the maximum length."""
        network = self.share(name, 1).network
        encoder = self.family.component(name)
        assert isinstance(encoder, TextEncoderSpec)
        length = min(encoder.most_tokens or network.config.max_position_embeddings, _MOST_TRACED_TOKENS)
        tokens = torch.zeros(1, length + encoder.preamble_tokens, dtype=torch.int64, device="meta")
        if encoder.unread:  # Once tuned, it computes only the layers that are read.
            encoder.tune(network, self.model.source.index)
        keeps_states = bool(encoder.skip_layers or encoder.unread)
        return trace(network, lambda: network(input_ids=tokens, output_hidden_states=keeps_states))

    def denoising(
        self, width: int, height: int, references: tuple[tuple[int, int], ...] = (), frames: int | None = None
    ) -> Trace:
        """Count the denoiser's operations and activations for one batch entry.

        The tokens of reference images count as if the image were taller.
        """
        space = self.model.latent_space
        height += math.ceil(sum(map(math.prod, references)) / width / space.stride) * space.stride
        call = self.family.denoiser.blank_call(self.denoiser.config, 1, *space.sides(width, height, frames))
        call = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), call)
        return trace(self.denoiser, lambda: self.denoiser(**call))

    def decoding(self, width: int, height: int, in_tiles: bool, frames: int | None = None) -> Trace:
        """Count the operations and activations of decoding one image, a video's first frames, or one tile."""
        frames = min(frames or self.model.latent_space.native_frames, TRACED_FRAMES)
        most = self.family.autoencoder.tile_side(self.share(self.vae, 1).network) if in_tiles else MAX_SIDE
        return self._decode(self.vae, self.model.latent_space.shape(min(width, most), min(height, most), frames))

    def decoding_work(self, width: int, height: int, frames: int | None) -> float:
        """Return the floating-point operations of decoding a whole image or video."""
        return self.decoding(width, height, False, frames).total_work * max(1, (frames or 1) / TRACED_FRAMES)

    def other_decodings(self, width: int, height: int, frames: int | None) -> dict[str, Trace]:
        """Count the operations and activations of decoding further outputs, such as audio, by autoencoder name."""
        return {
            stream.autoencoder: self._decode(
                stream.autoencoder, stream.latent_space(self.model.source).shape(width, height, frames)
            )
            for stream in self.family.streams.values()
            if stream.autoencoder != self.vae and stream.autoencoder in self.networks
        }

    def _decode(self, name: str, shape: tuple[int, ...]) -> Trace:
        vae = self.share(name, 1).network
        return trace(vae, lambda: vae.decode(torch.empty(shape, device="meta")))
