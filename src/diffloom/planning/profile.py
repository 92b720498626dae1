"""What a model weighs and computes, from its configs alone."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from diffloom.assembly.model import Model
from diffloom.assembly.plan import ComponentPlan, Storage
from diffloom.assembly.sharding import shard_network
from diffloom.device.capabilities import ACCELERATOR_KINDS
from diffloom.errors import InputError
from diffloom.kernels.products import is_pointwise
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
"""A causal autoencoder needs as much memory for these as for any more."""


@dataclass(frozen=True)
class Share:
    """One network, as the first rank of a tensor group holds it. No other rank holds more."""

    network: Network
    sizes: dict[str, int]
    """Elements, by parameter."""
    summed: frozenset[str]
    """The layers whose results the group adds up."""


class ModelProfile:
    def __init__(self, model: Model, given: Mapping[str, object] | None = None) -> None:
        """`given` are the components that a program brings itself."""
        self.model, self.family, given = model, model.family, given or {}
        self.networks = [name for name in model.source.networks if name not in given]
        modules = [each for each in given.values() if isinstance(each, nn.Module)]
        self.given_bytes = {
            kind: sum(each.nbytes for module in modules for each in module.parameters() if each.device.type != kind)
            for kind in ("cpu", *ACCELERATOR_KINDS)
        }
        """By kind of device, what has yet to move there."""
        # Each is asked for once for every split that is considered.
        self.share, self.denoising = functools.cache(self._share), functools.cache(self._denoising)
        self.decoding, self.encoding = functools.cache(self._decoding), functools.cache(self._encoding)
        self.storage, self.footprint = functools.cache(self._storage), functools.cache(self._footprint)
        self.vae = model.family.autoencoder.name
        self.denoiser = self.share(model.family.denoiser.name, 1).network

    def _share(self, name: str, tensor: int) -> Share:
        if tensor > 1 and name not in self.model.adaptable:
            return self.share(name, 1)
        network, held = empty_network(self.model.source, name), {}
        if name == self.vae or name in self.model.denoisers:  # Tuning changes what some networks keep.
            self.family.component(name).tune(network, self.model.source.index)
        if tensor > 1:
            held = shard_network(self.model, name, network, Mesh.unconnected(Split(tensor=tensor), 0), ())
        twins, unread = (
            tied_keys(network),
            self.family.component(name).unread_prefixes(network, self.model.source.index),
        )
        parameters = network.named_parameters(remove_duplicate=False)
        return Share(
            network,
            {key: each.numel() for key, each in parameters if key not in twins and not key.startswith(unread)},
            frozenset(key.removesuffix(".weight") for key, part in held.items() if part and part.dim == 1),
        )

    def _storage(self, name: str, tensor: int, plan: ComponentPlan) -> Storage:
        return Storage.of(self.model, name, self.share(name, tensor).network, plan)

    def _footprint(
        self, name: str, tensor: int, hardware: Hardware, plan: ComponentPlan, elsewhere: tuple[str, ...] = ()
    ) -> Footprint:
        """`elsewhere` has the prefixes of other stages' layers."""
        spec, share, storage = self.family.component(name), self.share(name, tensor), self.storage(name, tensor, plan)
        network, layers, by_block = share.network, offloadable(share.network), plan.by_block
        sizes, unpacking, in_pieces = {}, 0, storage.in_arena(plan.quantization)
        for key, count in share.sizes.items():
            if key.startswith(elsewhere):
                continue
            path, plain = key.removesuffix(".weight"), dtype_of_weight(network, key, plan.dtype).itemsize
            sizes[key] = round(count * storage.packed.get(path, plain))
            restored = min(count, piece_size(hardware.kind)) if path in in_pieces else 0
            if plan.quantization and path in storage.quantized:
                kind, facts = plan.quantization.format, (layers[path], hardware.kind, plan.quantization)
                sizes[key], sizes[f"{path}.scales"] = kind.nbytes(*facts)
                restored = restored or (0 if kind.multiplies(*facts) else count)
            if restored:  # It passes through fp32.
                unpacking = max(unpacking, (4 + plain) * restored)
            elif hardware.is_emulated and isinstance(layers.get(path), nn.Conv2d):  # oneDNN lays the fp32 out anew.
                unpacking = max(unpacking, 4 * count)
        names, together = {module: path for path, module in network.named_modules()}, dict[str, Part]()
        for module in names if by_block else ():
            for group in spec.tuning.read_together(module) if isinstance(spec, DenoiserSpec) else ():
                paths = tuple(f"{names[module]}.{each}" for each in group)
                together |= dict.fromkeys(paths, paths)
        for pair in tied_keys(network).items():  # They count once.
            paths = tuple(key.removesuffix(".weight") for key in pair)
            together |= dict.fromkeys(paths, paths)
        parts = {
            part: sum(aligned(sizes.pop(f"{path}.weight", 0)) for path in part)
            for part in dict.fromkeys(together.get(path, (path,)) for path in layers if f"{path}.weight" in sizes)
        }
        blocks: dict[str, list[Part]] = {path: [] for path in spec.streamed_blocks(network) if by_block}
        for part in parts:
            if block := enclosing(part[0], blocks):
                blocks[block].append(part)
        fixed = sum(sizes.values()) + sum(each.nbytes for each in network.buffers())
        blocks = {block: own for block, own in blocks.items() if own}
        return Footprint(fixed, parts, blocks, unpacking, bool(spec.on_lead and blocks))

    def never_paged_in(self, dtype: torch.dtype, width: int, height: int) -> int:
        """Return the bytes of the autoencoder that decoding does not read, which a CPU's job leaves in the file."""
        try:
            stored = self.model.files_of(self.vae).dtypes
        except InputError:  # The planner may have only the configs.
            return 0
        dtype, ran = self.model.dtype_of(self.vae, dtype), self.decoding(width, height, False).outputs
        layers = offloadable(self.share(self.vae, 1).network).items()
        unused = {f"{path}.weight": each.weight for path, each in layers if path not in ran and is_pointwise(each)}
        return sum(each.numel() * dtype.itemsize for key, each in unused.items() if stored.get(key) == dtype)

    def _encoding(self, name: str) -> Trace:
        """Trace one text of the greatest length."""
        network, encoder = self.share(name, 1).network, self.family.component(name)
        assert isinstance(encoder, TextEncoderSpec)
        length = encoder.most_tokens or network.config.max_position_embeddings
        tokens = torch.zeros(1, length + encoder.preamble_tokens, dtype=torch.int64, device="meta")
        if encoder.unread:  # It then computes only what is read.
            encoder.tune(network, self.model.source.index)
        keeps_states = bool(encoder.skip_layers or encoder.unread)
        return trace(network, lambda: network(input_ids=tokens, output_hidden_states=keeps_states))

    def _denoising(
        self, width: int, height: int, references: tuple[tuple[int, int], ...] = (), frames: int | None = None
    ) -> Trace:
        """Trace one row. A reference's tokens count as if they made the image taller."""
        stride = self.model.latent_space.stride
        height += math.ceil(sum(map(math.prod, references)) / width / stride) * stride
        call = self.family.denoiser.blank_call(
            self.denoiser.config, 1, *self.model.latent_space.sides(width, height, frames)
        )
        call = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), call)
        return trace(self.denoiser, lambda: self.denoiser(**call))

    def _decoding(self, width: int, height: int, in_tiles: bool, frames: int | None = None) -> Trace:
        """Trace one image or the start of a clip, or one tile of it."""
        frames = min(frames or self.model.latent_space.native_frames, TRACED_FRAMES)
        vae = self.share(self.vae, 1).network
        most = self.family.autoencoder.tile_side(vae) if in_tiles else MAX_SIDE
        shape = self.model.latent_space.shape(min(width, most), min(height, most), frames)
        return trace(vae, lambda: vae.decode(torch.empty(shape, device="meta")))
