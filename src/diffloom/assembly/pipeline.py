"""Assembling a stock pipeline from prepared components. This module alone owns the order of the steps."""

import copy
import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch

from diffloom.assembly.a1111 import A1111Prompts
from diffloom.assembly.embeddings import read_embeddings
from diffloom.assembly.graphs import Graphs
from diffloom.assembly.guards import Guards
from diffloom.assembly.model import Model
from diffloom.assembly.networks import load_network, source_of
from diffloom.assembly.schedulers import make_scheduler
from diffloom.assembly.sharding import shard_network
from diffloom.assembly.switching import AdapterLoader, require_switchable
from diffloom.assembly.validation import check_components, check_split, quantizing_method
from diffloom.assembly.vocabulary import hint_at_unknown_words
from diffloom.device.capabilities import choose_dtype, quantized_products
from diffloom.device.memory import as_own_phase, release_memory
from diffloom.device.streams import has_graphs
from diffloom.errors import InputError
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.kernels.attention import sliced
from diffloom.kernels.backends import choose_attention
from diffloom.onnx.runtime import OnnxDenoiser, choose_provider
from diffloom.optimize.compile import CompiledBlocks, any_are_cached
from diffloom.optimize.offload import Schedule, Streamer, offloadable
from diffloom.optimize.precision import Cast, cast_at_autoencoder, cast_at_controlnet, draw_noise_in_fp32
from diffloom.optimize.replay import LastingReplay, Replay
from diffloom.optimize.step_cache import StepCache
from diffloom.optimize.switchable import RowsApart
from diffloom.optimize.text_cache import TextCache
from diffloom.optimize.whole_blocks import WholeBlocks
from diffloom.options import LoadOptions, Split
from diffloom.runtime.interface import Wrapper
from diffloom.runtime.wrapping import forbid, in_turn, is_wrapped, wrap
from diffloom.split.batch import DivideBranches, DivideRows
from diffloom.split.lead import FollowLead, ResultFromLead
from diffloom.split.mesh import Mesh
from diffloom.split.stages import Stages, count_weights
from diffloom.split.tensor import sum_with_headroom
from diffloom.split.world import World
from diffloom.weights.adapters import read_adapter
from diffloom.weights.files import WeightFiles
from diffloom.weights.networks import NetworkReader, assign, empty_network, shapes_of
from diffloom.weights.shards import position_name


class Assembly:
    """One rank's part of a model. The constructor reads configs and headers, and refuses bad input; `build` loads."""

    def __init__(
        self, model: Model, options: LoadOptions, world: World, mesh: Mesh, given: Mapping[str, Any] | None = None
    ) -> None:
        self.model, self.options, self.world, self.mesh = model, options, world, mesh
        self.split, self.dtype = options.split or Split(), choose_dtype(options.dtype, world.device)
        self.graphs: Graphs | None = None
        self.batching_hook: Wrapper | None = None
        """Set before `build`, it lets several pipeline calls share the denoiser's runs."""
        self.is_single_job = False
        """Set before `build`, it says that the pipelines end with one job."""
        self.compiled: CompiledBlocks | WholeBlocks | None = None
        self._asked, self._schedule = options, Schedule()
        self._streamers: dict[str, Streamer] = {}
        self.ready = dict(given or {})
        """The components that need no loading: the caller's, tokenizers and the scheduler."""
        self._sources: dict[str, NetworkReader | WeightFiles] = {}
        self._cuts: tuple[str, ...] = ()
        with world.ranks.sync_input_errors():
            check_components(model, options, self.ready)
            self._prepare()
        shards = model.source.shards
        if len(set(world.ranks.all_gather_object(shards and shards.identity))) > 1:
            raise InputError("the ranks have shards of different models; copy one shard folder to every machine")

    def _prepare(self) -> None:
        model, source, options, denoiser = self.model, self.model.source, self.options, self.model.family.denoiser
        if options.scheduler or options.spacing or options.shift or "scheduler" not in self.ready:
            self.ready["scheduler"] = make_scheduler(model, options.scheduler, options.spacing, options.shift)
        self._networks = {name: empty_network(source, name) for name in source.networks if name not in self.ready}
        if options.engine == "onnx":
            self.graphs = Graphs(model, options)
            self.dtype, self._provider = self.graphs.dtype, choose_provider(options.provider)
        elif denoiser in self._networks:
            self._cuts = check_split(model, self._networks[denoiser], self.split, options.cuts)
        self._attend = choose_attention(options.attention_backend, self.world.device, self.dtype)
        if denoiser in self._networks and (self._cuts or options.step_cache):
            self._layers = model.family.layers(self._networks[denoiser])
        present = {name: each for name in model.adaptable if (each := (self._networks | self.ready)[name]) is not None}
        self.adapter_target = model.adapter_target(present)
        updates = model.read_adapters(options.adapters, self.adapter_target)
        for name in updates.keys() & self.ready.keys():
            raise InputError(f"an adapter would change the ready {name}; call load_lora_weights on the result")
        position = position_name(self.mesh.stages.index, self.mesh.tensor.index)
        if source.shards:
            source.shards.verify(position)
        for name, network in self._networks.items():
            shapes = shapes_of(network)
            held = shard_network(model, name, network, self.mesh, self._cuts)
            if held and not (name == denoiser and self.graphs):
                files = model.files_of(name, position)
                self._sources[name] = source_of(model, name, network, files, shapes, held, updates.get(name))
        for name in source.components:
            if name not in self._networks and name not in self.ready:
                self.ready[name] = model.load_helper(name)
        self._embeddings = read_embeddings(model, options.embeddings, self.ready, present)

    @property
    def words(self) -> dict[str, int]:
        """The words of the textual inversions, each with its number of vectors."""
        return {word: count for _, embedding in self._embeddings for word, count in embedding.words.items()}

    def scheduler(self, name: str | None, shift: float | None) -> Any:
        """Return a new scheduler for a picture that may have chosen its own name or shift."""
        if name is None and shift is None:
            return copy.deepcopy(self.ready["scheduler"])
        options = self.options
        return make_scheduler(self.model, name or options.scheduler, options.spacing, shift or options.shift)

    def check_switchable(self, choices: Collection[AdapterChoice]) -> None:
        if choices and self.graphs:
            raise InputError(
                "ONNX stages cannot switch adapters; give every prompt the same ones, or use --engine eager"
            )
        for path in {choice.path for choice in choices}:
            require_switchable(read_adapter(AdapterChoice(path), self.adapter_target), self._networks | self.ready)

    @property
    def weight_bytes(self) -> int:
        """About what this rank will read."""
        sizes = (
            count_weights(self._networks[name]) * self.model.bytes_per_weight(name, self.dtype, self.world.device.type)
            for name in self._sources
        )
        return round(sum(sizes) / self.split.stages)

    @property
    def prompts_together(self) -> int:
        """How many to encode in one pass, or 0 if no rank of the replica fetches a text encoder for it."""
        is_offloaded = any(
            self.mesh.replica.all_gather_object(any(map(self.model.family.text_encoder, self._streamers)))
        )
        return self._schedule.prompts_together * is_offloaded

    def follow(self, options: LoadOptions, schedule: Schedule) -> None:
        """Take what the planner has added to the options, and its schedule for this rank."""
        self.options, self._schedule = options, schedule

    def build(self, task: str | None = None, prompt_syntax: str | None = None) -> Any:
        """The stock pipeline for a task, by default the model's own. All share the components, which load once."""
        self.model.pipeline_class(task)
        components, family, options = self._components, self.model.family, self.options
        pipeline = self.model.pipeline_of(components, task)
        draw_noise_in_fp32(pipeline)
        family.tune_pipeline(pipeline)
        if (prompt_syntax or options.prompt_syntax) == "a1111":
            A1111Prompts(pipeline, self.model, options.loras).install(warns=prompt_syntax is None)
        hint_at_unknown_words(pipeline)
        self._guards.on_pipeline(pipeline)
        if self._embeddings:
            reason = "it was loaded with embeddings; leave those out"
            forbid(pipeline, ("save_pretrained", "load_textual_inversion"), reason)
        if self.graphs:
            forbid(pipeline, ("load_lora_weights",), "ONNX stages hold no plain weights; give adapters as lora=")
        else:
            self.adapter_loader(pipeline).install(has_folded=bool(options.adapters))
        return pipeline

    def adapter_loader(self, pipeline: Any) -> AdapterLoader:
        adapted = () if self._guards.has_plain_layers else self._networks.keys() & self.adapter_target.networks.keys()
        readers: Any = {name: self._sources.get(name) for name in adapted}
        return AdapterLoader(pipeline, self.adapter_target, readers, self._sources)

    @functools.cached_property
    def _components(self) -> dict[str, Any]:
        family, device = self.model.family, self.world.device
        if self._asked.offload and not self._schedule.offloaded and not self._asked.max_memory:
            everything = {name: {*offloadable(network)} for name, network in self._networks.items()}
            self._schedule = Schedule(everything, by_block=self.options.streams_blocks(device.type))
        with self.world.ranks.sync_input_errors():
            # The denoiser runs most often, so it has the first claim on the host's memory.
            order = sorted(self._networks, key=family.denoiser.__ne__)
            networks = {name: self._load(name, self._networks[name]) for name in order}
        components = networks | self.ready
        for component in self.ready.values():
            if isinstance(component, torch.nn.Module):
                component.to(device)
        self._prepare_text(components)
        if family.denoiser in networks:
            family.interface.wrap(networks[family.denoiser], self._tune_denoiser(networks[family.denoiser]))
        elif (denoiser := components.get(family.denoiser)) is not None and not is_wrapped(denoiser, "forward"):
            family.interface.wrap(denoiser, [Cast(family.interface, denoiser)])
        for name in self.model.source.controlnets:
            if name in networks:
                family.tune_controlnet(networks[name], sliced(self._attend, self.options.attention_slice))
            cast_at_controlnet(components[name], family.interface)
        if (vae := components.get("vae")) is not None:
            cast_at_autoencoder(vae)
            if self.options.vae_tiling:
                vae.enable_tiling()
        for name, network in components.items() if self._schedule.releases_cache else ():
            for method in family.role_of(name).on_lead if network is not None else ():
                wrap(network, method, functools.partial(as_own_phase, device))
        for name, network in components.items() if self._schedule.visiting else ():
            for method in family.role_of(name).on_lead if network is not None else ():
                wrap(network, method, self._streamers[family.denoiser].make_way)
        if self.mesh.replica.size > 1:
            self._leave_to_lead(networks)
        self._guards = self._guards_of(networks)
        self._guards.on_networks()
        release_memory(device)  # Laying weights out anew leaves holes in the heap.
        return components

    def _leave_to_lead(self, networks: Mapping[str, Any]) -> None:
        replica, device = self.mesh.replica, self.world.device
        for name, network in networks.items():
            for method in self.model.family.role_of(name).on_lead:
                wrap(network, method, ResultFromLead(replica, device, runs=name in self._sources))
        # A pipeline may itself read the autoencoder's statistics, on every rank.
        if (vae := networks.get("vae")) is not None:
            for key, buffer in replica.broadcast_object(dict(vae.named_buffers()), device).items():
                assign(vae, key, buffer)

    def _prepare_text(self, components: Mapping[str, Any]) -> None:
        for name, embedding in self._embeddings:
            embedding.add_to(components[name])
        for encoder in self.model.family.text_encoders:
            if hasattr(tokenizer := components.get(encoder.tokenizer), "_encode_plus"):
                wrap(tokenizer, "_encode_plus", in_turn)  # It keeps each call's padding and limit on itself.
            if self.options.clip_skip and encoder.skip_layers and (network := components.get(encoder.name)) is not None:
                encoder.skip_layers(network, self.options.clip_skip)

    def _load(self, name: str, network: Any) -> Any:
        family, device = self.model.family, self.world.device
        is_beside_graphs = self.graphs is not None and name != family.denoiser
        dtype = torch.float32 if is_beside_graphs else self.model.dtype_of(name, self.dtype)
        method = quantizing_method(self.options, family, name, quantized_products(device), device.type)
        source = self._sources.get(name)
        network, streamer = load_network(
            self.model, name, network, source, dtype, device, method, self._schedule, is_single_job=self.is_single_job
        )
        if streamer:
            self._streamers[name] = streamer
            if name != family.denoiser:
                streamer.install()
        return network

    def _compile(self, denoiser: Any) -> None:
        family, options, device = self.model.family, self.options, self.world.device
        blocks, text = family.transformer_blocks(denoiser), family.block_text_arguments
        varying = family.dynamic_dims
        is_whole = self.split.tensor * self.split.sequence == 1
        if options.compiles_whole_blocks(device.type):
            is_asked = self._asked.engine == "compile"
            self.compiled = WholeBlocks(blocks, varying, read_together=family.read_together, is_required=is_asked)
        elif options.engine == "compile":
            self.compiled = CompiledBlocks(blocks, text, device, builds=True)
        elif options.engine == "auto" and device.type == "cpu" and is_whole and any_are_cached():
            self.compiled = CompiledBlocks(blocks, text, device, builds=False)

    def _tune_denoiser(self, denoiser: Any) -> list[Wrapper]:
        """Tune its blocks, and list all that wraps it, outermost first."""
        family, options, mesh, device = self.model.family, self.options, self.mesh, self.world.device
        interface, shortcuts = family.interface, family.denoiser_optimizations(denoiser)
        in_calls = interface.branches == "calls"
        rows = mesh.data if in_calls else mesh.batch
        if not self.graphs:
            family.tune(denoiser, mesh.sequence, sliced(self._attend, options.attention_slice))
        replay = self._replay(denoiser)
        if not (self.graphs or replay or options.compiles_whole_blocks(device.type)):
            shortcuts.append(TextCache(interface, family.text_projections(denoiser)))
            shortcuts += family.skip_needless_work(denoiser) if device.type == "cpu" else []
        for layer in (
            family.overflowing_layers(denoiser) if mesh.tensor.size > 1 and self.dtype == torch.float16 else ()
        ):
            sum_with_headroom(layer)
        self._compile(denoiser)
        if streamer := self._streamers.get(family.denoiser):
            streamer.install()
        # A layer's wrappers nest in the order in which they are made, so the step cache also skips transfers.
        stages = self._cuts and Stages(denoiser, interface, self._layers, self._cuts, mesh.stages)
        wrappers = [
            in_calls and mesh.cfg.size > 1 and DivideBranches(interface, mesh.cfg, family.prediction_width(denoiser)),
            options.step_cache and self._step_cache(denoiser, options.step_cache),
            self.batching_hook,
            *shortcuts,
            Cast(interface, denoiser),
            mesh.replica.size > 1 and FollowLead(interface, mesh.replica),
            rows.size > 1 and DivideRows(interface, rows),
            stages,
            (mixing := family.modules_without_rows(denoiser)) and RowsApart(interface, mixing),
            replay,
            self.graphs and OnnxDenoiser(interface, self.graphs, mesh.stages, self._provider),
        ]
        return list(filter(None, wrappers))  # type: ignore[arg-type]

    def _replay(self, denoiser: Any) -> Replay | None:
        """Graphs need every step to be the same kernels. A program may change its model, so it must compile too."""
        options, family = self.options, self.model.family
        if self.batching_hook:
            return LastingReplay(denoiser, family.interface) if self._schedule.keeps_graphs else None
        is_fixed = self.mesh.replica.size == 1 and not (family.denoiser in self._streamers or options.step_cache)
        is_wanted = options.engine == "compile" or (options.engine == "auto" and self.is_single_job)
        return Replay(denoiser) if is_fixed and is_wanted and has_graphs(self.world.device) else None

    def _step_cache(self, denoiser: Any, threshold: float) -> StepCache:
        family = self.model.family
        layers = [(denoiser.get_submodule(layer.name), layer.stand_in) for layer in family.deep_layers(denoiser)]
        traits = {"is_residual": family.deep_layers_are_residual, "text_is_last": family.text_in_deep_layers == "after"}
        return StepCache(family.interface, layers, threshold, agree=self.mesh.replica.broadcast_object, **traits)

    def _guards_of(self, networks: Mapping[str, Any]) -> Guards:
        changes: dict[str, Any] = {
            "quantize": self.options.quantize,
            "quantize_text": self.options.quantize_text,
            "offload": self._streamers and (self._asked.offload or self._asked.max_memory),
            'engine="onnx"': self.graphs,
        }
        return Guards(
            networks,
            self.model.family.denoiser,
            self._streamers,
            option=next(filter(changes.get, changes), None),
            is_split=self.mesh.replica.size > 1,
            is_packed=any(
                isinstance(each, NetworkReader) and (each.files.packed or each.halves)
                for each in self._sources.values()
            ),
        )
