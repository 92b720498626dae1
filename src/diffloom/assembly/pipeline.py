"""Assembling a stock pipeline from prepared components."""

import copy
import functools
import gc
from collections.abc import Collection, Mapping
from typing import Any

import torch

from diffloom.assembly.builder import NetworkBuilder, open_weights
from diffloom.assembly.denoiser import BatchingHook, DenoiserTuner
from diffloom.assembly.embeddings import read_embeddings
from diffloom.assembly.guards import Guards
from diffloom.assembly.model import Model
from diffloom.assembly.onnx_stages import Graphs
from diffloom.assembly.other_pipelines import guard_other_pipelines
from diffloom.assembly.parking import Parked
from diffloom.assembly.plan import Plan, Storage, resident_plan
from diffloom.assembly.preset_calls import PresetCalls
from diffloom.assembly.prompts import PromptReader
from diffloom.assembly.schedulers import make_scheduler
from diffloom.assembly.sharding import decodes_with_lead, shard_network
from diffloom.assembly.switching import AdapterLoader, require_switchable
from diffloom.assembly.tags import TaggedLoras
from diffloom.assembly.validation import check_components, check_split
from diffloom.assembly.vocabulary import hint_at_unknown_words
from diffloom.data.adapter_folder import TagFolder
from diffloom.device.capabilities import choose_dtype, quantized_matmuls
from diffloom.device.memory import as_own_phase, release_memory
from diffloom.device.streams import release_pinned_memory
from diffloom.errors import DiffloomError, InputError
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.kernels.attention import sliced
from diffloom.kernels.backends import choose_attention
from diffloom.kernels.choices import faster_formats
from diffloom.kernels.measuring import choose_kernels
from diffloom.kernels.trials import operations_for
from diffloom.layers.layer import Layer
from diffloom.onnx.runtime import OnnxDenoiser, choose_provider
from diffloom.optimize.compile import CompiledBlocks
from diffloom.optimize.offload import Streamer, offloadable
from diffloom.optimize.precision import Cast, cast_at_autoencoder, cast_at_controlnet, sample_noise_in_fp32
from diffloom.optimize.replay import LastingReplay
from diffloom.options import LoadOptions, Split
from diffloom.runtime.stock import Network, Pipeline
from diffloom.runtime.wrapping import call_locked, forbid, is_wrapped, wrap
from diffloom.spec import DenoiserSpec, FewStepSettings
from diffloom.split.lead import ResultFromLead
from diffloom.split.mesh import Mesh
from diffloom.split.stages import Block
from diffloom.split.world import World
from diffloom.weights.adapters import read_adapter
from diffloom.weights.files import WeightFiles
from diffloom.weights.networks import NetworkReader, assign, empty_network, shapes_of
from diffloom.weights.shards import position_name

_CLOSED = "this model has been closed; load it again"


def choose_kernels_for(options: LoadOptions, world: World, dtype: torch.dtype) -> None:
    """Choose the GPU kernels that a model with these options may need. Every rank must call this."""
    formats = [name for name in quantized_matmuls(world.device) if options.fast or name == options.quantize]
    choose_kernels(operations_for(formats, trains=False), world.device, dtype, world.ranks.all_gather_object)


class Assembly:
    """One rank's part of a model. The constructor reads configs and headers, and refuses bad input; `build` loads."""

    def __init__(
        self, model: Model, options: LoadOptions, world: World, mesh: Mesh, given: Mapping[str, Any] | None = None
    ) -> None:
        self.model, self.options, self.world, self.mesh = model, options, world, mesh
        self.split, self.dtype = options.split or Split(), choose_dtype(options.dtype, world.device)
        self.graphs: Graphs | None = None
        self.batching_hook: BatchingHook | None = None
        """Set before `build`, it lets several pipeline calls share the denoiser's runs."""
        self.is_single_job = False
        """Set before `build`, it says that the pipelines end with one job."""
        self._asked, self._is_closed = options, False
        self._compiled: list[CompiledBlocks] = []
        self._replays: list[LastingReplay] = []
        self._blocks: list[Block] = []
        self._streamers: dict[str, Streamer] = {}
        self.ready = dict(given or {})
        """The components that need no loading: the caller's, tokenizers and the scheduler."""
        self._has_own_scheduler = "scheduler" in self.ready
        self._tags = TaggedLoras(model, TagFolder(options.loras))
        self._sources: dict[str, NetworkReader | WeightFiles] = {}
        self._cuts: tuple[str, ...] = ()
        with world.ranks.sync_input_errors():
            check_components(model, options, self.ready)
            self._prepare()
        shards = model.source.shards
        if len(set(world.ranks.all_gather_object(shards and shards.identity))) > 1:
            raise InputError("the processes have shards of different models; copy one shard folder to every machine")

    def _prepare(self) -> None:
        model, source, options, denoiser = self.model, self.model.source, self.options, self.model.family.denoiser.name
        if options.scheduler or options.spacing or options.shift or "scheduler" not in self.ready:
            self.ready["scheduler"] = make_scheduler(
                model, options.scheduler, options.spacing, options.shift, preset=model.preset
            )
        self._networks = {name: empty_network(source, name) for name in source.networks if name not in self.ready}
        if options.engine == "onnx":
            self.graphs = Graphs(model, options)
            self.dtype, self._provider = self.graphs.dtype, choose_provider(options.provider)
        elif denoiser in self._networks:
            self._cuts = check_split(model, self._networks[denoiser], self.split, options.cuts)
        device = self.world.device
        self._attend = sliced(choose_attention(options.attention_backend, device, self.dtype), options.attention_slice)
        products = faster_formats(quantized_matmuls(device), device, self.dtype)
        self.plan = resident_plan(model, options, self.dtype, device.type, products)
        if options.offload and not options.max_memory:
            self.plan = self.plan.offloading({name: offloadable(each) for name, each in self._networks.items()})
        if denoiser in self._networks and (self._cuts or options.step_cache):
            self._blocks = model.family.denoiser.blocks(self._networks[denoiser])
        present = {name: each for name in model.adaptable if (each := (self._networks | self.ready)[name]) is not None}
        self.adapter_target = model.adapter_target(present)
        updates = model.read_adapters(options.adapters, self.adapter_target)
        for name in updates.keys() & self.ready.keys():
            raise InputError(
                f"an adapter would change the {name} that was passed in already loaded; "
                "call load_lora_weights on the returned pipeline instead"
            )
        position = position_name(self.mesh.stages.index, self.mesh.tensor.index)
        if source.shards:
            source.shards.verify(position)
        for name, network in self._networks.items():
            shapes = shapes_of(network)
            held = shard_network(model, name, network, self.mesh, self._cuts)
            if held and not (name == denoiser and self.graphs):
                self._sources[name] = open_weights(model, name, network, shapes, held, updates.get(name), position)
        for name in source.components:
            if name not in self._networks and name not in self.ready:
                self.ready[name] = model.load_helper(name)
        self._embeddings = read_embeddings(model, options.embeddings, self.ready, present)

    @property
    def words(self) -> dict[str, int]:
        """The words of the textual inversions, each with its number of vectors."""
        return {word: count for _, embedding in self._embeddings for word, count in embedding.words.items()}

    def scheduler(self, name: str | None, shift: float | None, preset: FewStepSettings | None) -> Any:
        """Return a new scheduler for an image that may have its own name, shift or few-step LoRA."""
        if name is None and shift is None and preset == self.model.preset:
            return copy.deepcopy(self.ready["scheduler"])
        options = self.options
        return make_scheduler(
            self.model, name or options.scheduler, options.spacing, shift or options.shift, preset=preset
        )

    def check_switchable(self, choices: Collection[AdapterChoice]) -> None:
        if choices and self.graphs:
            raise InputError(
                "ONNX stages cannot switch adapters; give every prompt the same adapters, or use --engine eager"
            )
        for path in {choice.path for choice in choices}:
            require_switchable(read_adapter(AdapterChoice(path), self.adapter_target), self._networks | self.ready)

    @property
    def weight_bytes(self) -> int:
        """Estimate the bytes of weights that this rank will hold, before any is quantized or offloaded."""
        total = 0.0
        for name in self._sources:
            network, plan = self._networks[name], self.plan.components[name]
            widths = Storage.of(self.model, name, network, plan).packed
            for key, weight in network.named_parameters():
                total += weight.numel() * widths.get(key.removesuffix(".weight"), plan.dtype.itemsize)
        return round(total / self.split.stages)

    @property
    def prompts_together(self) -> int:
        """Return how many prompts to encode in one pass, or 0 if no rank of the replica fetches a text encoder."""
        is_offloaded = any(each.name in self._streamers for each in self.model.family.text_encoders)
        return self.plan.prompts_together * any(self.mesh.replica.all_gather_object(is_offloaded))

    @property
    def compiled_runs(self) -> int:
        """Count how often a compiled block has run."""
        return sum(each.runs for each in self._compiled)

    def follow(self, options: LoadOptions, plan: Plan) -> None:
        """Take what the planner has added to the options, and its plan for this rank."""
        self.options, self.plan = options, self.plan if self.graphs else plan

    def build(self, task: str | None = None, prompt_syntax: str | None = None) -> Any:
        """Return the stock pipeline for a task, by default the model's own. All pipelines share one set of weights."""
        if self._is_closed:
            raise DiffloomError(_CLOSED)
        self.model.pipeline_class(task)
        components, family, options = self._components, self.model.family, self.options
        pipeline = self.model.pipeline_of(components, task)
        sample_noise_in_fp32(pipeline)
        family.pipelines.tune(pipeline)
        reads_weights = (prompt_syntax or options.prompt_syntax) == "a1111"
        PromptReader(pipeline, self.model, self._tags, reads_weights, options.truncate, tuple(self.words)).install()
        if not self.batching_hook:  # A server tells its clients, and keeps their words out of its log.
            hint_at_unknown_words(pipeline, self.model.tokenizer_of(pipeline))
        self._guards.on_pipeline(pipeline)
        if self._embeddings:
            reason = "the model was loaded with embeddings; load it without them"
            forbid(pipeline, ("save_pretrained", "load_textual_inversion"), reason)
        if self.graphs:
            forbid(
                pipeline,
                ("load_lora_weights",),
                "ONNX stages cannot switch adapters; give the adapters to diffloom.load as lora=",
            )
        else:
            self.adapter_loader(pipeline).install(has_merged=bool(options.adapters))
        return pipeline

    def build_for_program(self, task: str | None) -> Any:
        """Return a pipeline that a program will call itself, and which must so find out what each call needs."""
        pipeline = self.build(task)
        presets = PresetCalls(self.model, self.options, self._tags, self.mesh.replica)
        presets.install(pipeline, has_own_scheduler=self._has_own_scheduler)
        guard_other_pipelines(presets, pipeline)
        return pipeline

    def adapter_loader(self, pipeline: Pipeline) -> AdapterLoader:
        adapted = () if self._guards.has_plain_layers else self._networks.keys() & self.adapter_target.networks.keys()
        readers: Any = {name: self._sources.get(name) for name in adapted}
        return AdapterLoader(pipeline, self.adapter_target, readers, self._sources)

    def again(self) -> "Assembly":
        """Return an assembly that loads the same model anew, by the same plan."""
        other = Assembly(self.model, self._asked, self.world, self.mesh)
        other.follow(self.options, self.plan)
        return other

    def park(self) -> Parked:
        """Move the weights to the host. Nothing may run until they are restored."""
        for replay in self._replays:
            replay.forget()
        for streamer in self._streamers.values():
            streamer.make_way(lambda: None)
        parked = Parked(self._networks.values())
        release_memory(self.world.device)
        return parked

    def close(self) -> None:
        """Give back the model's memory, even while a program still holds a pipeline. Ready components stay whole."""
        self._is_closed = True
        for streamer in self._streamers.values():
            streamer.close()
        for name, network in self._networks.items():
            for module in network.modules():
                vars(module).pop("forward", None)  # Its wrappers hold graphs and caches.
                vars(module).pop("dither", None)  # A switchable layer's noise for merging.
                if isinstance(module, Layer):
                    module.stored = None
            network.to_empty(device="meta")
            forbid(network, ("forward", *self.model.family.component(name).on_lead), _CLOSED)
        for source in self._sources.values():
            source.close()
        self._compiled.clear()
        self._replays.clear()
        gc.collect()
        release_memory(self.world.device)
        release_pinned_memory(self.world.device)

    @functools.cached_property
    def _components(self) -> dict[str, Any]:
        model, family, device = self.model, self.model.family, self.world.device
        with self.world.ranks.sync_input_errors():
            # The denoisers run most often, so they have the first claim on the host's memory.
            for name in sorted(self._networks, key=lambda name: name not in model.denoisers):
                self._load(name)
            for streamer in self._streamers.values():
                streamer.keep_visitors_on_host()
        components = self._networks | self.ready
        for component in self.ready.values():
            if isinstance(component, torch.nn.Module):
                component.to(device)
        self._prepare_text(components)
        for spec in family.with_role(DenoiserSpec):
            self._prepare_denoiser(spec, components.get(spec.name))
        for name in model.source.controlnets:
            if name in self._networks:
                family.controlnet.set_attention(components[name], self._attend)
            cast_at_controlnet(components[name], family.denoiser.interface)
        if (vae := components.get(family.autoencoder.name)) is not None:
            spec_of_vae, is_own = family.autoencoder, family.autoencoder.name in self._networks
            if is_own and spec_of_vae.share_decoding and decodes_with_lead(spec_of_vae, self.mesh):
                spec_of_vae.share_decoding(vae, self.mesh.sequence)
            cast_at_autoencoder(vae)
            if self.options.vae_tiling:
                vae.enable_tiling()
        self._take_turns({name: each for name, each in components.items() if isinstance(each, Network)})
        if self.mesh.replica.size > 1:
            self._leave_to_lead()
        self._guards = self._make_guards()
        self._guards.on_networks()
        release_memory(device)  # Laying weights out anew leaves holes in the heap.
        return components

    def _take_turns(self, networks: Mapping[str, Network]) -> None:
        """Make room on the device for each network as it starts to run."""
        visitors = [name for name in self._streamers if self.plan.components[name].visiting]
        for name, network in networks.items():
            once_a_call = self.model.family.component(name).on_lead
            for method in once_a_call if self.plan.releases_cache else ():
                wrap(network, method, functools.partial(as_own_phase, self.world.device))
            for method in ("forward",) if name in self.model.denoisers else once_a_call:
                for visitor in (each for each in visitors if each != name):
                    wrap(network, method, self._streamers[visitor].make_way)

    def _leave_to_lead(self) -> None:
        replica, device, family = self.mesh.replica, self.world.device, self.model.family
        for name, network in self._networks.items():
            for method in family.component(name).on_lead:
                wrap(network, method, ResultFromLead(replica, device, runs=name in self._sources))
        # A pipeline may itself read the autoencoder's statistics, on every rank.
        if (vae := self._networks.get(family.autoencoder.name)) is not None:
            for key, buffer in replica.broadcast_object(dict(vae.named_buffers()), device).items():
                assign(vae, key, buffer)

    def _prepare_text(self, components: Mapping[str, Any]) -> None:
        for name, embedding in self._embeddings:
            embedding.add_to(components[name])
        for encoder in self.model.family.text_encoders:
            if hasattr(tokenizer := components.get(encoder.tokenizer), "_encode_plus"):
                wrap(tokenizer, "_encode_plus", call_locked)  # It keeps each call's padding and limit on itself.
            if self.options.clip_skip and encoder.skip_layers and (network := components.get(encoder.name)) is not None:
                encoder.skip_layers(network, self.options.clip_skip)

    def _load(self, name: str) -> None:
        parts = self._networks[name], self._sources.get(name), self.plan.components[name], self.world.device
        builder = NetworkBuilder(self.model, name, *parts, is_single_job=self.is_single_job)
        if self.world.device.type == "cuda":
            builder.fill_for_joined_matmuls()
        self._networks[name] = builder.finish()
        if builder.streamer:
            self._streamers[name] = builder.streamer
            if name not in self.model.denoisers:
                builder.streamer.install()

    def _prepare_denoiser(self, spec: DenoiserSpec, denoiser: Network | None) -> None:
        if denoiser is None:
            return
        if spec.name not in self._networks:
            if not is_wrapped(denoiser, "forward"):
                spec.interface.wrap(denoiser, [Cast(spec.interface, denoiser)])
            return
        tuner = DenoiserTuner(
            options=self.options,
            plan=self.plan,
            mesh=self.mesh,
            device=self.world.device,
            attend=self._attend,
            blocks=self._blocks,
            cuts=self._cuts,
            must_compile=self._asked.engine == "compile",
            is_single_job=self.is_single_job,
            batching_hook=self.batching_hook,
            lasting_replays=self._replays,
            onnx=OnnxDenoiser(spec.interface, self.graphs, self.mesh.stages, self._provider) if self.graphs else None,
        )
        self._compiled += filter(None, [tuner.tune(spec, denoiser, self._streamers.get(spec.name))])

    def _make_guards(self) -> Guards:
        changes = {
            "quantize": self.options.quantize,
            "quantize_text": self.options.quantize_text,
            "offload": self._streamers and (self._asked.offload or self._asked.max_memory),
            'engine="onnx"': self.graphs,
        }
        is_packed = any(self.plan.components[name].keeps_halves or self.model.is_packed(name) for name in self._sources)
        option, is_split = next(filter(changes.get, changes), None), self.mesh.replica.size > 1
        return Guards(self._networks, self.model.denoisers, self._streamers, option, is_split, is_packed)
