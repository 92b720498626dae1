"""How each network of a model is held. The planner estimates a plan, and the builder applies the same one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import nn

from diffloom.assembly.model import Model
from diffloom.errors import InputError
from diffloom.io.logs import log
from diffloom.layers.formats.base import Quantization
from diffloom.layers.formats.blocks import Blocks
from diffloom.layers.formats.nf4 import BYTES_A_WEIGHT
from diffloom.layers.layer import is_layer
from diffloom.optimize.offload import offloadable
from diffloom.options import FAST_STEP_CACHE, LoadOptions
from diffloom.runtime.stock import Network
from diffloom.spec import AdaptedSpec, TextEncoderSpec
from diffloom.weights.files import WeightFiles, stored_variants
from diffloom.weights.networks import stored_keys

PROMPTS_TOGETHER = 8


@dataclass(frozen=True)
class ComponentPlan:
    dtype: torch.dtype
    quantization: Quantization | None = None
    keeps_packed: bool = True
    """Whether the weights of a quantized file stay in that form."""
    keeps_halves: bool = False
    """Whether a CPU computes in fp32 from matrices that stay in their file's half type."""
    by_block: bool = True
    """Whether the offloaded layers of a block are fetched together and ahead of need, or each by itself."""
    offloaded: frozenset[str] = frozenset()
    """The layers whose weights wait on the host, or on disk for a CPU."""
    visiting: frozenset[str] = frozenset()
    """Those of them that stay on the device from step to step, and leave only when another network runs."""
    requantizes: bool = True
    """Whether `quantization` also applies to the layers that are quantized in the file."""
    native: frozenset[str] = frozenset()
    """The formats in which the layers of a quantized file are multiplied as they are, with quantized inputs."""


@dataclass(frozen=True)
class Plan:
    """One rank's plan."""

    components: Mapping[str, ComponentPlan]
    prompts_together: int = PROMPTS_TOGETHER
    """How many prompts an offloaded text encoder takes in one pass."""
    keeps_graphs: bool = False
    """Whether there is room for a server's recorded graphs beside everything else."""
    releases_cache: bool = False
    """Whether the allocator gives back its free blocks around decoding, which needs other sizes than a step."""

    @property
    def offloads(self) -> bool:
        return any(each.offloaded for each in self.components.values())

    def offloading(
        self, offloaded: Mapping[str, Collection[str]], visiting: Mapping[str, Collection[str]] | None = None
    ) -> "Plan":
        def layers(by_name: Mapping[str, Collection[str]] | None, name: str) -> frozenset[str]:
            return frozenset((by_name or {}).get(name, ()))

        components = {
            name: replace(each, offloaded=layers(offloaded, name), visiting=layers(visiting, name))
            for name, each in self.components.items()
        }
        return replace(self, components=components)


def for_device(options: LoadOptions, kind: str, products: Collection[str]) -> LoadOptions:
    """Check `quantize` against the 8-bit types that the device multiplies, and spell out what `fast` selects."""
    if options.quantize and options.quantize not in products:
        if reason := Quantization(options.quantize).format.why_products_are_needed:
            raise InputError(f"this {kind} device cannot multiply in {options.quantize}: {reason}")
        log.warning(
            "torch cannot multiply in %s on this %s device, so --quantize saves memory, but no time",
            options.quantize,
            kind,
        )
    if not options.fast:
        return options
    return replace(
        options,  # On an accelerator, the planner decides whether quantizing pays.
        quantize=options.quantize or ("int8" if kind == "cpu" and products and not options.offload else None),
        step_cache=FAST_STEP_CACHE if options.step_cache is None else options.step_cache,
    )


def resident_plan(model: Model, options: LoadOptions, dtype: torch.dtype, kind: str, products: Collection[str]) -> Plan:
    """Return the plan that the options mean for a device of this kind, with every weight on the device."""
    components, is_compiled = {}, options.engine == "compile"
    for name in model.source.networks:
        quantization, own = None, model.dtype_of(name, dtype)
        if name in model.denoisers and options.quantize:
            quantization = Quantization(options.quantize, options.quantize in products, is_compiled)
        elif options.quantize_text and isinstance(model.family.component(name), TextEncoderSpec):
            quantization = Quantization("int8")  # Only stored so, as its activations have outliers.
        elif options.engine == "onnx" and name not in model.denoisers:
            own = torch.float32
        keeps_halves = kind == "cpu" and own == torch.float32 and name in model.large_and_half
        # A CPU gains nothing by fetching ahead, and needs least memory when it reads a layer at a time.
        by_block = kind != "cpu" or is_compiled
        native = frozenset(products if options.fast and kind != "cpu" and name in model.denoisers else ())
        components[name] = ComponentPlan(own, quantization, True, keeps_halves, by_block, native=native)
    return Plan(components)


@dataclass(frozen=True)
class Storage:
    """The layers of a network that a plan keeps in another form or place than a plain parameter, by their paths."""

    quantized: Mapping[str, Network]
    packed: Mapping[str, float]
    """Those that stay as their file has them, each with its bytes per weight."""
    unread: frozenset[str]
    """Those that no pipeline runs, which stay on disk."""
    native: Mapping[str, str]
    """Those of `packed` that are multiplied without being unpacked, each with its format."""

    def in_arena(self, quantization: Quantization | None) -> set[str]:
        """Return the layers whose weights share one allocation on CUDA."""
        is_in_blocks = quantization and issubclass(quantization.format, Blocks)
        return {*self.packed, *(self.quantized if is_in_blocks else ())}

    @classmethod
    def of(cls, model: Model, name: str, network: Network, plan: ComponentPlan) -> "Storage":
        spec, layers = model.family.component(name), offloadable(network)
        prefixes = spec.unread_prefixes(network, model.source.index)
        unread = frozenset(path for path in layers if f"{path}.".startswith(prefixes))
        is_lossy = plan.quantization or plan.native
        roots = spec.quantized_modules(network) if is_lossy and isinstance(spec, AdaptedSpec) else []
        in_blocks = {
            path: layer
            for root in roots
            for path, layer in network.get_submodule(root).named_modules(prefix=root)
            if is_layer(layer) and getattr(layer, "groups", 1) == 1 and path not in unread
        }
        matrices = {path: each for path, each in layers.items() if _may_stay_packed(path, each) and path not in unread}
        in_file = _packed_in_file(model, name, network, matrices) if plan.keeps_packed else {}
        formats = _native_in_file(model, name, network, in_file.keys() & in_blocks.keys()) if plan.native else {}
        native = {path: kind for path, kind in formats.items() if kind in plan.native}
        kept = native if plan.requantizes else in_file
        quantized = {path: each for path, each in in_blocks.items() if plan.quantization and path not in kept}
        packed = (dict.fromkeys(matrices, 2.0) if plan.keeps_halves else {}) | in_file
        return cls(quantized, {path: each for path, each in packed.items() if path not in quantized}, unread, native)


def _packed_in_file(model: Model, name: str, network: Network, layers: Mapping[str, nn.Module]) -> dict[str, float]:
    if not model.is_packed(name):
        return {}
    if not (model.is_loose(name) or stored_variants(model.source.folder_of(name))):  # The planner has only configs.
        return {path: BYTES_A_WEIGHT for path, layer in layers.items() if isinstance(layer, nn.Linear)}
    files = model.files_of(name)
    return {path: files.packed[key] for path, key in _keys(files, network, layers).items() if key in files.packed}


def _native_in_file(model: Model, name: str, network: Network, paths: Collection[str]) -> dict[str, str]:
    if not (paths and model.is_loose(name)):
        return {}
    files = model.files_of(name)
    formats = files.native_formats
    return {path: formats[key] for path, key in _keys(files, network, paths).items() if key in formats}


def _keys(files: WeightFiles, network: Network, paths: Collection[str]) -> dict[str, str]:
    """Return the key that each of these layers' weights has in the files."""
    keys = stored_keys(network, {f"{path}.weight" for path in paths}, files.shapes, files.folder, optional=("",))
    return {own.removesuffix(".weight"): key for own, key in keys.items()}


def _may_stay_packed(path: str, layer: nn.Module) -> bool:
    """Small tables are read directly by other modules, and some large ones are of a class that scales their rows."""
    is_table = type(layer) is nn.Embedding and path.endswith(("shared", "embed_tokens"))
    return is_table or isinstance(layer, nn.Linear)
