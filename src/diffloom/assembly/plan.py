"""The plan for loading a model: how each network is stored, and which passes are applied, in order.

The planner estimates the cost of a plan, and the assembly applies that same plan.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import nn

from diffloom.assembly.model import Model
from diffloom.assembly.validation import check_derived
from diffloom.errors import InputError
from diffloom.io.logs import log
from diffloom.layers.formats.base import Quantization
from diffloom.layers.formats.blocks import Blocks
from diffloom.layers.formats.nf4 import BYTES_PER_WEIGHT
from diffloom.layers.layer import is_layer
from diffloom.options import FAST_STEP_CACHE, LoadOptions, Split
from diffloom.runtime.stock import Network
from diffloom.spec import AdaptedSpec, TextEncoderSpec
from diffloom.weights.files import WeightFiles, stored_variants
from diffloom.weights.networks import stored_keys

PROMPTS_TOGETHER = 8
LOADING_PASSES = "shard", "load"
"""The first passes of every plan, which apply to all networks. The later passes apply to the denoisers only."""


@dataclass(frozen=True)
class ComponentPlan:
    """How one network's weights are stored: their dtype, their quantization format, and which are offloaded."""

    dtype: torch.dtype
    quantization: Quantization | None = None
    keeps_packed: bool = True
    """Whether the weights of a quantized file stay quantized in memory."""
    keeps_halves: bool = False
    """Whether a CPU keeps the weight matrices in their file's 16-bit dtype, although it computes in fp32."""
    by_block: bool = True
    """Whether a block's offloaded layers are prefetched together. Otherwise each layer is fetched when it runs."""
    offloaded: frozenset[str] = frozenset()
    """The layers whose weights are kept in CPU memory, or on disk if the device is the CPU."""
    kept_between_steps: frozenset[str] = frozenset()
    """The offloaded layers that stay on the device from step to step, and leave only when another network runs."""
    requantizes: bool = True
    """Whether `quantization` also applies to the layers that are already quantized in the file."""
    native: frozenset[str] = frozenset()
    """The quantization formats in which a file's layers are multiplied directly, with quantized inputs."""


@dataclass(frozen=True)
class Plan:
    """How one rank loads and runs a model."""

    components: Mapping[str, ComponentPlan]
    split: Split = Split()
    engine: str = "auto"
    step_cache: float | None = None
    """The step cache's threshold, or None for no step cache."""
    is_derived: bool = False
    """Whether the model has no family, so that its denoiser must get exactly what the pipeline gives it."""
    is_server: bool = False
    """Whether the pipeline calls of several requests share the denoiser's runs."""
    has_room_for_graphs: bool = False
    """Whether the device has the memory to keep a server's CUDA graphs beside everything else."""
    uses_graphs: bool = False
    """Whether the denoiser's steps are recorded as CUDA graphs and replayed."""
    prompts_together: int = PROMPTS_TOGETHER
    """How many prompts an offloaded text encoder encodes in one batch."""
    releases_cache: bool = False
    """Whether the allocator's cache is emptied around decoding, which needs other block sizes than a step."""

    @property
    def passes(self) -> tuple[str, ...]:
        """The names of the passes that generation applies, in order. This is the one place that sets the order.

        `shard` shrinks each empty network to this rank's share. `load` reads the weights, merges LoRAs into them, and
        casts or quantizes them. The others are the methods of `DenoiserPasses`. Each wraps what came before it, so
        transfers and the step cache's decisions stay outside compiled code.
        """
        is_onnx = self.engine == "onnx"
        applies = dict.fromkeys(LOADING_PASSES, True) | {
            "fuse": not is_onnx,
            "protect_sums": self.split.tensor > 1,
            "compile": self.engine == "compile",
            "offload": self.offloads,
            "onnx": is_onnx,
            "graph": self.uses_graphs,
            "per_prompt_loras": True,
            "split_stages": self.split.stages > 1 and not is_onnx,
            "split_batch": self.split.ranks > 1,
            "cast": not self.is_derived,
            "text_cache": not (is_onnx or self.engine == "compile" or self.uses_graphs or self.is_derived),
            "family": True,
            "batch_requests": self.is_server,
            "step_cache": bool(self.step_cache),
            "split_guidance": self.split.cfg > 1,
        }
        return tuple(filter(applies.get, applies))

    @property
    def offloads(self) -> bool:
        return any(component.offloaded for component in self.components.values())

    def offloading(
        self, offloaded: Mapping[str, Collection[str]], kept_between_steps: Mapping[str, Collection[str]] | None = None
    ) -> "Plan":
        """Return a copy of the plan that offloads these layers. `offloaded` maps a network's name to layer paths."""
        kept = kept_between_steps or {}
        components = {
            name: replace(
                component,
                offloaded=frozenset(offloaded.get(name, ())),
                kept_between_steps=frozenset(kept.get(name, ())),
            )
            for name, component in self.components.items()
        }
        return replace(self, components=components)

    def for_job(self, *, is_server: bool, is_single_job: bool, can_record: bool) -> "Plan":
        """Return a copy of the plan that says whether to use CUDA graphs, which depends on the kind of caller.

        The caller is a server, a single job, or a Python program. A graph needs every step to run the same kernels. A
        program may change its model between steps, so it gets graphs only if it asks for the compile engine.
        """
        wants_graphs = self.engine == "compile" or (self.engine == "auto" and is_single_job)
        uses_graphs = self.has_room_for_graphs if is_server else wants_graphs and can_record
        return replace(self, is_server=is_server, uses_graphs=uses_graphs and not self.is_derived)


def for_device(options: LoadOptions, model: Model, kind: str, matmul_formats: Collection[str]) -> LoadOptions:
    """Return the options adjusted for a device, with `fast` expanded into quantization and step caching.

    Warn or raise if the device has no matmuls in the format that `quantize` names.
    """
    check_derived(model, options)
    if options.quantize and options.quantize not in matmul_formats:
        if reason := Quantization(options.quantize).format.error_without_matmuls:
            raise InputError.about(
                "this {kind} device cannot multiply in {name}: {reason}",
                kind=kind,
                name=options.quantize,
                reason=reason,
            )
        log.warning(
            "torch cannot multiply in %s on this %s device, so quantizing saves memory, but no time",
            options.quantize,
            kind,
        )
    if not options.fast:
        return options
    # On an accelerator, the planner decides whether quantizing pays.
    fast_format = "int8" if kind == "cpu" and matmul_formats and not options.offload else None
    step_cache = FAST_STEP_CACHE if options.step_cache is None and not model.family.is_derived else options.step_cache
    return replace(options, quantize=options.quantize or fast_format, step_cache=step_cache)


def resident_plan(
    model: Model, options: LoadOptions, dtype: torch.dtype, kind: str, matmul_formats: Collection[str]
) -> Plan:
    """Return the plan that the options describe for a device of this kind, with nothing offloaded."""
    components = {}
    is_compiled = options.engine == "compile"
    for name in model.source.networks:
        quantization = None
        own_dtype = model.dtype_of(name, dtype)
        if name in model.denoisers and options.quantize:
            quantization = Quantization(options.quantize, options.quantize in matmul_formats, is_compiled)
        elif options.quantize_text and isinstance(model.family.component(name), TextEncoderSpec):
            quantization = Quantization("int8")  # For storage only, since the activations have outliers.
        elif options.engine == "onnx" and name not in model.denoisers:
            own_dtype = torch.float32
        components[name] = ComponentPlan(
            own_dtype,
            quantization,
            keeps_halves=kind == "cpu" and own_dtype == torch.float32 and name in model.large_half_networks,
            # A CPU gains nothing by prefetching, and needs least memory when it reads one layer at a time.
            by_block=kind != "cpu" or is_compiled,
            native=frozenset(matmul_formats if options.fast and kind != "cpu" and name in model.denoisers else ()),
        )
    return Plan(components, options.split or Split(), options.engine, options.step_cache, model.family.is_derived)


@dataclass(frozen=True)
class Storage:
    """The layers of one network that are quantized or never loaded, identified by their module paths."""

    quantized: Mapping[str, Network]
    """The layers that are quantized as they are loaded."""
    packed: Mapping[str, float]
    """The layers that stay in their file's format, each with its bytes per weight."""
    unread: frozenset[str]
    """The layers that no pipeline runs, which stay on disk."""
    native: Mapping[str, str]
    """The packed layers that are multiplied without being unpacked, each with its quantization format."""

    def in_arena(self, quantization: Quantization | None) -> set[str]:
        """Return the quantized layers whose weights are stored together in one CUDA allocation."""
        is_in_blocks = quantization and issubclass(quantization.format, Blocks)
        return {*self.packed, *(self.quantized if is_in_blocks else ())}

    @classmethod
    def of(cls, model: Model, name: str, network: Network, plan: ComponentPlan) -> "Storage":
        """Work out how a plan stores each layer of the named network, which need not have its weights yet."""
        spec = model.family.component(name)
        layers = spec.offloadable(network)
        prefixes = spec.unread_prefixes(network, model.source.index)
        unread = frozenset(path for path in layers if f"{path}.".startswith(prefixes))
        is_lossy = plan.quantization or plan.native
        quantizable = {
            path: layer
            for root in (spec.quantized_modules(network) if is_lossy and isinstance(spec, AdaptedSpec) else [])
            for path, layer in network.get_submodule(root).named_modules(prefix=root)
            if path in layers and is_layer(layer) and getattr(layer, "groups", 1) == 1 and path not in unread
        }
        matrices = {
            path: layer for path, layer in layers.items() if _may_stay_packed(path, layer) and path not in unread
        }
        in_file = _packed_in_file(model, name, network, matrices) if plan.keeps_packed else {}
        native = _native_in_file(model, name, network, in_file.keys() & quantizable.keys(), plan.native)
        kept = native if plan.requantizes else in_file
        quantized = {path: layer for path, layer in quantizable.items() if plan.quantization and path not in kept}
        packed = (dict.fromkeys(matrices, 2.0) if plan.keeps_halves else {}) | in_file
        return cls(quantized, {path: size for path, size in packed.items() if path not in quantized}, unread, native)


def _packed_in_file(model: Model, name: str, network: Network, layers: Mapping[str, nn.Module]) -> dict[str, float]:
    """Return the layers that are already quantized in the network's files, each with its bytes per weight."""
    if not model.is_packed(name):
        return {}
    if not (model.is_loose(name) or stored_variants(model.source.folder_of(name))):  # The planner has only configs.
        return {path: BYTES_PER_WEIGHT for path, layer in layers.items() if isinstance(layer, nn.Linear)}
    files = model.files_of(name)
    return {path: files.packed[key] for path, key in _keys(files, network, layers).items() if key in files.packed}


def _native_in_file(
    model: Model, name: str, network: Network, paths: Collection[str], allowed: Collection[str]
) -> dict[str, str]:
    """Return the layers whose quantization format in the file is among `allowed`, each with that format."""
    if not (allowed and paths and model.is_loose(name)):
        return {}
    files = model.files_of(name)
    formats = files.native_formats
    return {path: formats[key] for path, key in _keys(files, network, paths).items() if formats.get(key) in allowed}


def _keys(files: WeightFiles, network: Network, paths: Collection[str]) -> dict[str, str]:
    """Return the key that each of these layers' weights has in the files."""
    keys = stored_keys(network, {f"{path}.weight" for path in paths}, files.shapes, files.folder, optional=("",))
    return {weight.removesuffix(".weight"): key for weight, key in keys.items()}


def _may_stay_packed(path: str, layer: nn.Module) -> bool:
    """Return whether a layer can keep its weight quantized: a linear layer, or a plain token embedding table.

    Other modules read small tables directly, and some subclasses of `nn.Embedding` scale their rows.
    """
    is_token_table = type(layer) is nn.Embedding and path.endswith(("shared", "embed_tokens"))
    return is_token_table or isinstance(layer, nn.Linear)
