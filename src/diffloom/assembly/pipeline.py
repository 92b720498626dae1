"""Assembling a stock pipeline from prepared components. This module alone owns the order of the steps."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import diffusers
import torch

from diffloom.assembly import savings
from diffloom.assembly.graphs import Graphs
from diffloom.assembly.model import Model
from diffloom.assembly.schedulers import make_scheduler
from diffloom.assembly.sharding import shard_network
from diffloom.assembly.validation import check_engine, check_split
from diffloom.assembly.vocabulary import hint_at_unknown_words
from diffloom.core.device import choose_dtype, release_memory
from diffloom.core.errors import InputError, nearest
from diffloom.core.options import LoadOptions, ModelChoice
from diffloom.core.wrapping import forbid
from diffloom.kernels.attention import kernel_for
from diffloom.onnx.runtime import OnnxDenoiser, choose_provider
from diffloom.optimize.compile import CompiledBlocks, any_are_cached
from diffloom.optimize.layers import tune_layers
from diffloom.optimize.precision import cast_at_autoencoder, cast_at_denoiser, draw_noise_in_fp32
from diffloom.split.batch import divide_rows
from diffloom.split.lead import follow_leads_latents, take_result_from_lead
from diffloom.split.mesh import Mesh
from diffloom.split.stages import Layer, connect_stages
from diffloom.split.world import World
from diffloom.weights.files import WeightFiles
from diffloom.weights.networks import NetworkReader, empty_network, fill, load_whole, require_shapes, shapes_of
from diffloom.weights.shards import chosen_split, position_name

_NEED_PLAIN_WEIGHTS = (
    *("save_pretrained", "load_lora_weights", "load_lora_adapter", "add_adapter", "load_ip_adapter"),
    *("fuse_qkv_projections", "load_textual_inversion", "enable_sequential_cpu_offload"),
)


class Assembly:
    """Making one checks everything that configs and headers can tell. `build` then reads the weights."""

    def __init__(
        self, model: Model, options: LoadOptions, world: World, mesh: Mesh, given: Mapping[str, Any] | None = None
    ) -> None:
        self.model, self.world, self.mesh = model, world, mesh
        self.options = options = savings.resolve_fast(options, world.device)
        self.dtype = choose_dtype(options.dtype, world.device)
        self._graphs: Graphs | None = None
        self.split = chosen_split(model.source.shards, options)
        self._given = dict(given or {})
        self._networks: dict[str, Any] = {}
        self._readers: dict[str, NetworkReader] = {}
        self._whole_files: dict[str, WeightFiles] = {}
        self._layers: list[Layer] = []
        self._cuts: tuple[str, ...] = ()
        with world.ranks.refusing_together():
            self._check_given()
            self._prepare()
        shards = model.source.shards
        if len(set(world.ranks.from_all(shards and shards.identity))) > 1:
            raise InputError("the ranks have shards of different models; copy one shard folder to every machine")

    def _check_given(self) -> None:
        family = self.model.family
        modules, settings = self._pipeline_class._get_signature_keys(self._pipeline_class)
        options = [field.name for field in (*dataclasses.fields(LoadOptions), *dataclasses.fields(ModelChoice)[1:])]
        known = [*modules, *settings, *("lora" if name == "adapters" else name for name in options)]
        for name in self._given.keys() - {*modules, *settings}:
            raise InputError(f"{name} is no option, nor a component of {family.title}; try {nearest(name, known)}")
        if family.denoiser in self._given and self.split.ranks > 1:
            raise InputError(f"a ready {family.denoiser} cannot be split; save it into the model's folder instead")
        changes = {
            name: getattr(self.options, name) for name in ("attention_slice", "offload", "quantize", "step_cache")
        }
        changes["engine"] = self.options.engine not in ("auto", "eager")
        for name in filter(changes.get, changes) if family.denoiser in self._given else ():
            raise InputError(f"{name} cannot change a ready {family.denoiser}; leave one of the two out")
        if self.options.scheduler:
            self._given["scheduler"] = make_scheduler(self.model, self.options.scheduler)

    def _prepare(self) -> None:
        model, source, mesh = self.model, self.model.source, self.mesh
        denoiser = model.family.denoiser
        self._networks = {name: empty_network(source, name) for name in model.adaptable if name not in self._given}
        if denoiser in self._networks:
            self._cuts = check_split(model, self._networks[denoiser], self.split, self.options.cuts)
            check_engine(self.options.engine, self.split)
            if self._cuts or self.options.step_cache:
                self._layers = model.family.layers(self._networks[denoiser])
        if self.options.engine == "onnx":
            self._graphs, self._cuts = Graphs(model, self.options), ()
            self.dtype, self._provider = self._graphs.dtype, choose_provider(self.options.provider)
        ready = {name: self._given[name] for name in model.adaptable if self._given.get(name) is not None}
        updates = model.read_adapters(self.options.adapters, self._networks | ready)
        for name in updates.keys() & ready.keys():
            raise InputError(f"an adapter would change the ready {name}; call load_lora_weights on the result")
        position = position_name(mesh.stages.index, mesh.tensor.index)
        if source.shards:
            source.shards.verify(position)
        for name, network in self._networks.items():
            shapes = shapes_of(network)
            if name == denoiser and self._graphs:
                continue
            if held := shard_network(model, name, network, mesh, self._cuts):
                files = source.files_of(name, position)
                self._readers[name] = NetworkReader(network, files, shapes, held, updates.get(name))
                if name == denoiser:
                    self._readers[name].warn_of_unused(shapes)
        for name in source.networks:
            if name not in self._networks and name not in self._given:
                self._networks[name] = empty_network(source, name)
                if mesh.leads:
                    self._prepare_whole(name, source.files_of(name, position))
        for name in source.components:
            if name not in self._networks and name not in self._given:
                self._given[name] = source.load_helper(name)

    def _prepare_whole(self, name: str, files: WeightFiles) -> None:
        network = self._networks[name]
        require_shapes(network, files)
        if self.options.offload and shapes_of(network).keys() <= files.shapes.keys():
            self._readers[name] = NetworkReader.of_whole(network, files)
        else:
            self._whole_files[name] = files

    def check_size(self, width: int, height: int) -> None:
        if self._graphs:
            self._graphs.require_shapes(self._graphs.blank_inputs(width, height))

    @property
    def weight_bytes(self) -> int:
        """About what this rank will read."""
        shapes = [shapes_of(self._networks[name]) for name in self._whole_files]
        for name, reader in self._readers.items():
            shapes.append({key: shape for key, shape in shapes_of(self._networks[name]).items() if key in reader.held})
        return sum(math.prod(shape) for each in shapes for shape in each.values()) * self.dtype.itemsize

    @property
    def scheduler(self) -> Any:
        return self._given["scheduler"]

    @property
    def _pipeline_class(self) -> Any:
        return getattr(diffusers, self.model.family.pipeline)

    def build(self) -> Any:
        model, device = self.model, self.world.device
        with self.world.ranks.refusing_together():
            networks = {name: self._load(name, network) for name, network in self._networks.items()}
        pipeline = self._pipeline_class.from_pretrained(model.source.folder, **networks, **self._given)
        for component in self._given.values():
            if isinstance(component, torch.nn.Module):
                component.to(device)
        denoiser = getattr(pipeline, model.family.denoiser)
        self._tune(pipeline, networks)
        hint_at_unknown_words(pipeline)
        if denoiser is not None:
            draw_noise_in_fp32(pipeline)
            cast_at_denoiser(denoiser)
        if pipeline.vae is not None:
            cast_at_autoencoder(pipeline.vae)
            if self.options.vae_tiling:
                pipeline.vae.enable_tiling()
        if self.mesh.replica.size > 1:
            self._connect(pipeline, denoiser)
        if self.options.step_cache:
            savings.cache_steps(pipeline, model.family, self.options.step_cache, self.mesh)
        self._forbid_what_would_mislead(pipeline)
        release_memory(device)  # Laying weights out anew leaves holes in the heap.
        return pipeline

    def _forbid_what_would_mislead(self, pipeline: Any) -> None:
        owners = (pipeline, *(getattr(pipeline, name) for name in self._networks))
        options = {"quantize": self.options.quantize, "offload": self.options.offload, 'engine="onnx"': self._graphs}
        for option in filter(options.get, options):
            for owner in owners:
                forbid(
                    owner,
                    _NEED_PLAIN_WEIGHTS,
                    f"with {option}, the layers hold no plain weights; give adapters as lora=",
                )
        if self.options.adapters:
            switches = "unload_lora_weights", "disable_lora", "unfuse_lora", "set_adapters"
            forbid(pipeline, switches, "the adapters given to diffloom.load are part of the weights; load again")

    def _load(self, name: str, network: Any) -> Any:
        family, device = self.model.family, self.world.device
        is_beside_graphs = self._graphs is not None and name != family.denoiser
        dtype = torch.float32 if is_beside_graphs else self.model.dtype_of(name, self.dtype)
        if name in self._whole_files:
            return load_whole(self.model.source, name, self._whole_files[name], dtype, device)
        keepers = savings.keepers(family, name, network, self.options, device)
        fill(network, self._readers.get(name), dtype, device, keepers)
        return network

    def _tune(self, pipeline: Any, networks: dict[str, Any]) -> None:
        family, device = self.model.family, self.world.device
        for name, network in networks.items():
            _tune_network(self.model, name, network, device)
        if (denoiser := networks.get(family.denoiser)) is None:
            return
        if self._graphs:
            self._run_graphs_as(denoiser, self._graphs)
            return
        family.tune(denoiser, self.mesh.sequence, device, kernel_for(self.options.attention_slice))
        family.skip_needless_work(denoiser, device)
        savings.project_text_once(pipeline, denoiser)
        may_reuse = self.options.engine == "auto" and self.split.tensor * self.split.sequence == 1 and any_are_cached()
        if self.options.engine == "compile" or may_reuse:
            CompiledBlocks(family.transformer_blocks(denoiser), device, builds=not may_reuse)

    def _run_graphs_as(self, denoiser: Any, graphs: Graphs) -> None:
        OnnxDenoiser(
            denoiser,
            graphs.blank_inputs(*self.model.picture_size(None)),
            self.model.family.unbatched_inputs,
            graphs.open_stage,
            stages=len(graphs.cuts) + 1,
            group=self.mesh.stages,
            provider=self._provider,
        )

    def _connect(self, pipeline: Any, denoiser: Any) -> None:
        family, mesh, device = self.model.family, self.mesh, self.world.device
        if self._cuts:
            connect_stages(denoiser, self._layers, self._cuts, mesh.stages, family.unbatched_inputs)
        if mesh.batch.size > 1:
            divide_rows(denoiser, mesh.batch, family.unbatched_inputs)
        follow_leads_latents(denoiser, mesh.replica)
        for encoder in family.text_encoders:
            if encoder.name in self._networks:
                runs = encoder.name in self._readers
                take_result_from_lead(getattr(pipeline, encoder.name), "forward", mesh.replica, device, runs=runs)
        if pipeline.vae is not None:
            for method in ("encode", "decode"):
                take_result_from_lead(pipeline.vae, method, mesh.replica, device, runs=mesh.leads)
        if getattr(pipeline, "safety_checker", None) is not None:
            take_result_from_lead(pipeline, "run_safety_checker", mesh.replica, device, runs=mesh.leads)
        changes = "load_lora_weights", "load_lora_adapter", "add_adapter", "load_textual_inversion", "load_ip_adapter"
        processors = "set_attn_processor", "set_attention_slice", "fuse_qkv_projections"
        for owner in (pipeline, *(getattr(pipeline, name) for name in self._networks)):
            forbid(owner, changes, "this rank holds only part of the model; give adapters to diffloom.load as lora=")
            forbid(owner, processors, "the split relies on the attention that diffloom installed")
            forbid(owner, ("save_pretrained",), "this rank holds only part of the model; use `diffloom merge`")


def _tune_network(model: Model, name: str, network: Any, device: torch.device) -> None:
    tune_layers(network, device)
    for encoder in model.family.text_encoders:
        if encoder.name == name and encoder.tune:
            encoder.tune(network)


def load_alone(model: Model, name: str, dtype: torch.dtype, device: torch.device) -> Any:
    """The autoencoder or a text encoder, whole and without a pipeline."""
    files, dtype = model.source.files_of(name), model.dtype_of(name, dtype)
    network = empty_network(model.source, name)
    if name in model.adaptable:
        fill(network, NetworkReader.of_whole(network, files), dtype, device)
    else:
        require_shapes(network, files)
        network = load_whole(model.source, name, files, dtype, device)
    _tune_network(model, name, network, device)
    return network
