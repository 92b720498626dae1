"""Loading a model by its plan, and building stock pipelines around the loaded networks."""

import copy
import functools
import gc
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from diffloom.assembly.builder import NetworkBuilder, open_weights
from diffloom.assembly.embeddings import read_embeddings
from diffloom.assembly.guards import Guards
from diffloom.assembly.model import Model
from diffloom.assembly.onnx_stages import Graphs
from diffloom.assembly.other_pipelines import guard_other_pipelines
from diffloom.assembly.parking import Parked
from diffloom.assembly.passes import BatchingHook, DenoiserPasses
from diffloom.assembly.plan import Plan, Storage, resident_plan
from diffloom.assembly.preset_calls import PresetCalls
from diffloom.assembly.prompts import PromptReader
from diffloom.assembly.schedulers import make_scheduler
from diffloom.assembly.sharding import decodes_with_lead, shard_network
from diffloom.assembly.switching import AdapterLoader, require_switchable
from diffloom.assembly.tags import TaggedLoras
from diffloom.assembly.validation import check_components, check_split
from diffloom.assembly.vocabulary import install_unknown_word_warning
from diffloom.data.lora_folder import TagFolder
from diffloom.device.capabilities import choose_dtype, quantized_matmuls
from diffloom.device.memory import as_own_phase, release_memory
from diffloom.device.streams import has_graphs, release_pinned_memory
from diffloom.errors import DiffloomError, InputError
from diffloom.kernels.attention import sliced
from diffloom.kernels.backends import choose_attention
from diffloom.kernels.choices import faster_formats
from diffloom.layers.layer import Layer
from diffloom.loras.choice import AdapterChoice
from diffloom.onnx.runtime import OnnxDenoiser, choose_provider
from diffloom.optimize.offload import Streamer
from diffloom.optimize.precision import Cast, cast_at_autoencoder, cast_at_controlnet, sample_noise_in_fp32
from diffloom.optimize.replay import ServerReplay
from diffloom.options import LoadOptions, Split
from diffloom.runtime.stock import Network, Pipeline, Scheduler
from diffloom.runtime.wrapping import call_locked, forbid, is_wrapped, wrap, wrap_present
from diffloom.spec import DenoiserSpec, FewStepSettings
from diffloom.split.lead import ResultFromLead
from diffloom.split.mesh import Mesh
from diffloom.split.world import World
from diffloom.weights.adapters import read_adapter
from diffloom.weights.files import WeightFiles
from diffloom.weights.networks import NetworkReader, assign, empty_network, shapes_of
from diffloom.weights.processors import tokenizer_in
from diffloom.weights.shards import position_name

_CLOSED = "this model has been closed; load it again"


class Assembly:
    """Load the part of a model that one rank holds, and build diffusers pipelines around it.

    The constructor reads only configs and headers, and raises on bad input. The first `build` loads the weights.
    """

    def __init__(
        self, model: Model, options: LoadOptions, world: World, mesh: Mesh, given: Mapping[str, Any] | None = None
    ) -> None:
        self.model = model
        self.options = options
        self.world = world
        self.mesh = mesh
        self.split = options.split or Split()
        self.dtype = choose_dtype(options.dtype, world.device)
        self.graphs: Graphs | None = None
        """The ONNX stages, if the engine is `onnx`."""
        self.batching_hook: BatchingHook | None = None
        """A server sets this before `build`, so that several pipeline calls share the denoiser's runs."""
        self.is_single_job = False
        """Whether the model is closed after one job. Set it before `build`."""
        self.ready = dict(given or {})
        """The components that need no weights loaded: the caller's own, the tokenizers and the scheduler."""
        self._asked = options
        """The options as the user gave them, before the planner completed them."""
        self._is_closed = False
        self._has_own_scheduler = "scheduler" in self.ready
        self._tags = TaggedLoras(model, TagFolder(options.loras))
        self._sources: dict[str, NetworkReader | WeightFiles] = {}
        """Where the weights come from, for each network of which this rank holds any part."""
        self._streamers: dict[str, Streamer] = {}
        self._passes: list[DenoiserPasses] = []
        self._cuts: tuple[str, ...] = ()
        with world.ranks.sync_input_errors():
            check_components(model, options, self.ready)
            self._make_plan()
            self._open_files()
        shards = model.source.shards
        if len(set(world.ranks.all_gather_object(shards and shards.identity))) > 1:
            raise InputError("the processes have shards of different models; copy one shard folder to every machine")

    def _make_plan(self) -> None:
        """Create the scheduler, the networks without their weights, and a default loading plan without offloading.

        `follow` may later replace that plan by one that fits the device's memory.
        """
        model = self.model
        options = self.options
        device = self.world.device
        if options.scheduler or options.spacing or options.shift or "scheduler" not in self.ready:
            self.ready["scheduler"] = make_scheduler(
                model, options.scheduler, options.spacing, options.shift, preset=model.preset
            )
        self._networks = {
            name: empty_network(model.source, name) for name in model.source.networks if name not in self.ready
        }
        denoiser = self._networks.get(model.family.denoiser.name)
        if options.engine == "onnx":
            self.graphs = Graphs(model, options)
            self.dtype = self.graphs.dtype
            self._provider = choose_provider(options.provider)
        elif denoiser is not None:
            self._cuts = check_split(model, denoiser, self.split, options.cuts)
        self._attend = sliced(choose_attention(options.attention_backend, device, self.dtype), options.attention_slice)
        matmul_formats = faster_formats(quantized_matmuls(device), device, self.dtype)
        self.plan = resident_plan(model, options, self.dtype, device.type, matmul_formats)
        if options.offload and not options.max_memory:
            self.plan = self.plan.offloading(
                {name: model.family.component(name).offloadable(network) for name, network in self._networks.items()}
            )
        needs_blocks = self._cuts or options.step_cache
        self._blocks = model.family.denoiser.blocks(denoiser) if denoiser is not None and needs_blocks else []

    def _open_files(self) -> None:
        """Shard the empty networks for this rank, and check that the weight, LoRA and embedding files fit them."""
        model = self.model
        components = self._networks | self.ready
        adaptable = {name: components[name] for name in model.adaptable if components[name] is not None}
        self.adapter_target = model.adapter_target(adaptable)
        updates = model.read_adapters(self.options.adapters, self.adapter_target)
        if changed := updates.keys() & self.ready.keys():
            raise InputError(
                f"a LoRA would change the {min(changed)} that was passed in already loaded; "
                "call load_lora_weights on the returned pipeline instead"
            )
        position = position_name(self.mesh.stages.index, self.mesh.tensor.index)
        if model.source.shards:
            model.source.shards.verify(position)
        for name, network in self._networks.items():
            shapes = shapes_of(network)
            held = shard_network(model, name, network, self.mesh, self._cuts)
            if held and not (name == model.family.denoiser.name and self.graphs):
                self._sources[name] = open_weights(model, name, network, shapes, held, updates.get(name), position)
        self.ready |= {name: model.load_helper(name) for name in model.source.components if name not in components}
        self._embeddings = read_embeddings(model, self.options.embeddings, self.ready, adaptable)

    @property
    def words(self) -> dict[str, int]:
        """The trigger words of the textual inversions, each with its number of vectors."""
        return {word: count for _, embedding in self._embeddings for word, count in embedding.words.items()}

    def scheduler(self, name: str | None, shift: float | None, preset: FewStepSettings | None) -> Scheduler:
        """Return a new scheduler for one image, which may have its own sampler, shift or few-step preset."""
        if name is None and shift is None and preset == self.model.preset:
            return copy.deepcopy(self.ready["scheduler"])
        return make_scheduler(
            self.model, name or self.options.scheduler, self.options.spacing, shift or self.options.shift, preset=preset
        )

    def check_switchable(self, choices: Collection[AdapterChoice]) -> None:
        """Raise unless each of these LoRAs can be switched on for single prompts."""
        if choices and self.graphs:
            raise InputError.about(
                "ONNX stages cannot switch LoRAs; give every prompt the same LoRAs, or use $engine eager"
            )
        for path in {choice.path for choice in choices}:
            require_switchable(read_adapter(AdapterChoice(path), self.adapter_target), self._networks | self.ready)

    @property
    def weight_bytes(self) -> int:
        """An estimate of the bytes of weights that this rank will hold, before any is quantized or offloaded."""
        total = 0.0
        for name in self._sources:
            plan = self.plan.components[name]
            widths = Storage.of(self.model, name, self._networks[name], plan).packed
            for key, weight in self._networks[name].named_parameters():
                total += weight.numel() * widths.get(key.removesuffix(".weight"), plan.dtype.itemsize)
        return round(total / self.split.stages)

    @property
    def prompts_together(self) -> int:
        """The batch size for encoding prompts with an offloaded text encoder.

        It is 0 if none of the ranks that share this copy of the model has one.
        """
        is_offloaded = any(encoder.name in self._streamers for encoder in self.model.family.text_encoders)
        return self.plan.prompts_together if any(self.mesh.replica.all_gather_object(is_offloaded)) else 0

    @property
    def compiled_runs(self) -> int:
        """How many times a compiled block has run."""
        return sum(passes.compiled.runs for passes in self._passes if passes.compiled)

    def follow(self, options: LoadOptions, plan: Plan) -> None:
        """Adopt the options and the loading plan that were chosen to fit the device's memory.

        The ONNX engine keeps its existing plan.
        """
        self.options = options
        if not self.graphs:
            self.plan = plan

    def build(self, task: str | None = None, prompt_syntax: str | None = None) -> Pipeline:
        """Return a diffusers pipeline for a task, or for the model's default task. All pipelines share the weights."""
        if self._is_closed:
            raise DiffloomError(_CLOSED)
        self.model.pipeline_class(task)  # An unknown task must raise before any weight is loaded.
        pipeline = self.model.pipeline_of(self._components, task)
        if not self.model.family.is_derived:
            sample_noise_in_fp32(pipeline)
        self.model.family.pipelines.tune(pipeline)
        reads_weights = (prompt_syntax or self.options.prompt_syntax) == "a1111"
        PromptReader(
            pipeline, self.model, self._tags, reads_weights, self.options.truncate, tuple(self.words)
        ).install()
        if not self.batching_hook:  # A server tells its clients instead, and keeps their words out of its log.
            install_unknown_word_warning(pipeline, self.model.tokenizer_of(pipeline))
        self._guards.on_pipeline(pipeline)
        if self._embeddings:
            reason = "the model was loaded with embeddings; load it without them"
            forbid(pipeline, ["save_pretrained", "load_textual_inversion"], reason)
        if self.graphs:
            reason = "ONNX stages cannot switch LoRAs; give the LoRAs to diffloom.load as lora="
            forbid(pipeline, ["load_lora_weights"], reason)
        else:
            self.adapter_loader(pipeline).install(has_merged=bool(self.options.adapters))
        return pipeline

    def build_for_program(self, task: str | None) -> Pipeline:
        """Return the pipeline for `diffloom.load`, which also applies few-step presets to the user's own calls."""
        pipeline = self.build(task)
        presets = PresetCalls(self.model, self.options, self._tags, self.mesh.replica)
        presets.install(pipeline, has_own_scheduler=self._has_own_scheduler)
        guard_other_pipelines(presets, pipeline)
        return pipeline

    def adapter_loader(self, pipeline: Pipeline) -> AdapterLoader:
        """Return the object that loads switchable LoRAs into one of this assembly's pipelines."""
        adapted = () if self._guards.has_plain_layers else self._networks.keys() & self.adapter_target.networks.keys()
        readers: Any = {name: self._sources.get(name) for name in adapted}
        return AdapterLoader(pipeline, self.adapter_target, readers, self._sources)

    def again(self) -> "Assembly":
        """Return a new `Assembly` for the same model and loading plan, with no weights loaded yet."""
        other = Assembly(self.model, self._asked, self.world, self.mesh)
        other.follow(self.options, self.plan)
        return other

    def park(self) -> Parked:
        """Move the weights to CPU memory. Nothing may run until the result's `restore` is called."""
        for passes in self._passes:
            if isinstance(passes.replay, ServerReplay):
                passes.replay.drop_graphs()
        for streamer in self._streamers.values():
            streamer.evict()
        parked = Parked(self._networks.values())
        release_memory(self.world.device)
        return parked

    def close(self) -> None:
        """Free the model's memory, even if a program still holds a pipeline. The caller's own components are kept."""
        self._is_closed = True
        for streamer in self._streamers.values():
            streamer.close()
        for name, network in self._networks.items():
            for module in network.modules():
                vars(module).pop("forward", None)  # Its wrappers hold graphs and caches.
                vars(module).pop("dither", None)  # The rounding noise that a switchable layer keeps for merging.
                if isinstance(module, Layer):
                    module.stored = None
            network.to_empty(device="meta")
            forbid(network, ("forward", *self.model.family.component(name).on_lead), _CLOSED)
        for source in self._sources.values():
            source.close()
        self._passes.clear()
        gc.collect()
        release_memory(self.world.device)
        release_pinned_memory(self.world.device)

    @functools.cached_property
    def _components(self) -> dict[str, Any]:
        """The components that all pipelines share. The first access loads their weights and optimizes them."""
        device = self.world.device
        self.plan = self.plan.for_job(
            is_server=self.batching_hook is not None,
            is_single_job=self.is_single_job,
            can_record=has_graphs(device) and self.mesh.replica.size == 1,
        )
        with self.world.ranks.sync_input_errors():
            # The denoisers run most often, so they get the first claim on CPU memory.
            for name in sorted(self._networks, key=lambda name: name not in self.model.denoisers):
                self._load(name)
            for streamer in self._streamers.values():
                streamer.cache_remaining()
        components = self._networks | self.ready
        networks = {name: component for name, component in components.items() if isinstance(component, Network)}
        for name in networks.keys() & self.ready.keys():
            networks[name].to(device)
        self._prepare_text_encoders(components)
        for spec in self.model.family.with_role(DenoiserSpec):
            if spec.name in self._networks:
                self._apply_passes(spec)
            elif (given := components.get(spec.name)) is not None and not is_wrapped(given, "forward"):
                spec.interface.wrap(given, [] if self.plan.is_derived else [Cast(spec.interface, given)])
        for name in () if self.plan.is_derived else self.model.source.controlnets:
            if name in self._networks:
                self.model.family.controlnet.set_attention(components[name], self._attend)
            cast_at_controlnet(components[name], self.model.family.denoiser.interface)
        self._prepare_autoencoders(components)
        self._free_memory_between(networks)
        if self.mesh.replica.size > 1:
            self._run_on_lead()
        self._guards = self._make_guards()
        self._guards.on_networks()
        release_memory(device)  # Changing the weights' layout leaves holes in the heap.
        return components

    def _load(self, name: str) -> None:
        """Load one network's weights, quantized and offloaded as the plan says."""
        builder = NetworkBuilder(
            self.model,
            name,
            self._networks[name],
            self._sources.get(name),
            self.plan.components[name],
            self.world.device,
            is_single_job=self.is_single_job,
        )
        if self.world.device.type == "cuda":
            builder.fill_for_joined_matmuls()
        self._networks[name] = builder.finish(fuses=False)
        if builder.streamer:
            self._streamers[name] = builder.streamer
            if name not in self.model.denoisers:
                builder.streamer.install()

    def _apply_passes(self, spec: DenoiserSpec) -> None:
        streamer = self._streamers.get(spec.name)
        # Only loading shows whether the offloaded weights got the pinned memory that a graph needs.
        can_record = streamer is None or streamer.is_recordable
        run_onnx = OnnxDenoiser(spec.interface, self.graphs, self.mesh.stages, self._provider) if self.graphs else None
        passes = DenoiserPasses(
            spec=spec,
            denoiser=self._networks[spec.name],
            plan=self.plan if can_record else replace(self.plan, uses_graphs=False),
            mesh=self.mesh,
            device=self.world.device,
            attend=self._attend,
            streamer=streamer,
            blocks=self._blocks,
            cuts=self._cuts,
            must_compile=self._asked.engine == "compile",
            batching_hook=self.batching_hook,
            run_onnx=run_onnx,
        )
        passes.apply()
        self._passes.append(passes)

    def _prepare_text_encoders(self, components: Mapping[str, Any]) -> None:
        for name, embedding in self._embeddings:
            embedding.add_to(components[name])
        for encoder in self.model.family.text_encoders:
            # A tokenizer stores each call's padding and length limit on itself, so threads must take turns.
            wrap_present(tokenizer_in(components.get(encoder.tokenizer)), ["_encode_plus"], call_locked)
            if self.options.clip_skip and encoder.skip_layers and components.get(encoder.name) is not None:
                encoder.skip_layers(components[encoder.name], self.options.clip_skip)

    def _prepare_autoencoders(self, components: Mapping[str, Any]) -> None:
        for name, spec in self.model.family.autoencoders.items():
            if (vae := components.get(name)) is None:
                continue
            if name in self._networks and spec.share_decoding and decodes_with_lead(spec, self.mesh):
                spec.share_decoding(vae, self.mesh.sequence)
            cast_at_autoencoder(vae)
            if self.options.vae_tiling and spec is self.model.family.autoencoder:
                vae.enable_tiling()

    def _free_memory_between(self, networks: Mapping[str, Network]) -> None:
        """Wrap each network so that, before it runs, the offloaded networks' weights leave the device.

        If the plan asks for it, CUDA's cache is also emptied around the networks that run once for each call.
        """
        evictable = [name for name in self._streamers if self.plan.components[name].kept_between_steps]
        for name, network in networks.items():
            once_per_call = self.model.family.component(name).on_lead
            for method in once_per_call if self.plan.releases_cache else ():
                wrap(network, method, functools.partial(as_own_phase, self.world.device))
            for other in evictable:
                for module, method in self._entries_of(name, network) if other != name else ():
                    wrap(module, method, self._streamers[other].evict_before)

    def _entries_of(self, name: str, network: Network) -> list[tuple[Network, str]]:
        """List the methods by which a network starts to run. A ControlNet has none, as it runs beside the denoiser."""
        spec = self.model.family.component(name)
        if name in self.model.denoisers:
            return [(network, "forward")]
        if spec.on_lead or name in self.model.source.controlnets:
            return [(network, method) for method in spec.on_lead]
        # The pipeline may skip the network's own methods, and run its blocks itself.
        first_block = [(network.get_submodule(path), "forward") for path in spec.streamed_blocks(network)[:1]]
        return [
            (network, method) for method in ("forward", "encode", "decode") if hasattr(network, method)
        ] + first_block

    def _run_on_lead(self) -> None:
        """Make networks such as text encoders and autoencoders run on the first rank only, and broadcast their results.

        This holds for each group of ranks that shares one copy of the model. A rank that holds a part of such a network
        runs it too.
        """
        replica = self.mesh.replica
        for name, network in self._networks.items():
            for method in self.model.family.component(name).on_lead:
                wrap(network, method, ResultFromLead(replica, self.world.device, runs=name in self._sources))
            if name in self.model.family.autoencoders:  # A pipeline may read its latent statistics, on every rank.
                for key, buffer in replica.broadcast_object(dict(network.named_buffers()), self.world.device).items():
                    assign(network, key, buffer)

    def _make_guards(self) -> Guards:
        changes = {
            "quantize": self.options.quantize,
            "quantize_text": self.options.quantize_text,
            "offload": self._streamers and (self._asked.offload or self._asked.max_memory),
            'engine="onnx"': self.graphs,
        }
        return Guards(
            self._networks,
            self.model.denoisers,
            self._streamers,
            option=next(filter(changes.get, changes), None),
            is_split=self.mesh.replica.size > 1,
            has_own_attention=not self.plan.is_derived,
            is_packed=any(
                self.plan.components[name].keeps_halves or self.model.is_packed(name) for name in self._sources
            ),
        )
