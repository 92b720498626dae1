"""A model whose files have been found and whose family is known, but whose weights are not loaded."""

import functools
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffloom.assembly.controlnets import with_controlnets
from diffloom.assembly.presets import checkpoint_preset, named_preset, preset_of_file, with_loras, with_preset_scale
from diffloom.data.dataset import Sample
from diffloom.errors import InputError, Message, require_choice
from diffloom.families import family_of
from diffloom.families.derived.opening import stock_layout
from diffloom.families.derived.spec import derived_spec
from diffloom.families.file_kinds import base_of, describe_file
from diffloom.io.hub import local_model
from diffloom.io.storage import key_of, read_json, remembered_sha256
from diffloom.layers.adapters.base import Update
from diffloom.loras.choice import AdapterChoice
from diffloom.options import NO_PRESET, TASKS, ModelChoice
from diffloom.runtime.interface import LatentSpace
from diffloom.runtime.pipelines import build_pipeline, call_defaults, is_modular
from diffloom.runtime.stock import Network, Pipeline, Tokenizer
from diffloom.spec import AdaptedSpec, Config, DenoiserSpec, FewStepSettings, LatentSpec, ModelSpec, PromptUpsamplerSpec
from diffloom.spec.pipelines import READS_CONTROL, Tasks
from diffloom.weights.adapter_keys import WHOLE_NORM
from diffloom.weights.adapter_target import AdaptedNetwork, AdapterTarget, parameter_shapes
from diffloom.weights.adapters import adapter_file, read_adapter
from diffloom.weights.files import WeightFiles, files_without_weights, read_header
from diffloom.weights.loose import LooseFile, LooseWeights
from diffloom.weights.networks import empty_network
from diffloom.weights.processors import tokenizer_in
from diffloom.weights.shards import position_name
from diffloom.weights.single_file import SingleFileLayout
from diffloom.weights.source import CONTROLNET, Source

_FEWEST_KEPT_HALF = 10**9
"""The number of 16-bit weights from which a CPU leaves a network's weights in 16 bits, to save memory."""

Updates = dict[str, dict[str, list[Update]]]
"""The changes that LoRAs make, by component and then by weight, in the order in which the LoRAs were given."""


@dataclass(frozen=True)
class Model:
    """A model's files together with its family. It answers questions about the model from configs and headers."""

    source: Source
    family: ModelSpec
    control_lora: Path | None = None
    """A LoRA that widens the denoiser's input layer to take a control image, if one was given."""
    merged: tuple[AdapterChoice, ...] = ()
    """The LoRAs that will be merged into the weights."""
    chosen_preset: str | None = None
    """The name of the preset that the user chose, or None to detect the preset."""
    _loose: dict[str, LooseWeights] = field(default_factory=dict, init=False, compare=False)
    _defaults: dict[type, dict[str, Any]] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def open(
        cls,
        choice: ModelChoice,
        without: Mapping[str, object] | None = None,
        *,
        weights: bool = True,
        variants: Sequence[str] = (),
        adapters: Sequence[AdapterChoice] = (),
        preset: str | None = None,
        raw_prompts: bool = False,
    ) -> "Model":
        """Find or download a model, detect its family, and check that its parts fit together.

        Args:
            without: The components that the caller brings itself, by name.
            weights: Whether the weight files are needed. Otherwise the configs are enough.
            variants: The weight variants to prefer, such as `fp16`.
            adapters: The LoRAs to merge. One may be a control LoRA, which changes the denoiser's inputs.
            preset: The name of a few-step preset, in place of the one that would be detected.
            raw_prompts: Whether to leave out the model's prompt upsampler, if it has one.
        """
        without = without or {}

        def recognise(index: Config) -> SingleFileLayout:
            family = family_of(index)
            if family:
                unused = family.upsampling_components if raw_prompts else []
                return replace(family.single_file, left_out=[*family.left_out, *unused])
            layout = stock_layout(choice, index)
            if weights and local_model(choice.name) is None:  # The trial call may refuse it before the download.
                cls.open(choice, without, weights=False)
            return layout

        source = Source.open(choice, recognise, base_of, without, weights=weights, variants=variants)
        family = family_of(source.index) or derived_spec(source)
        source = with_controlnets(source, family, without, weights=weights)
        model = cls(source, family, merged=tuple(adapters), chosen_preset=preset)
        if family.denoiser.name in without:
            return model
        for stream in family.streams.values():
            if stream.autoencoder not in without:
                model._check_autoencoder(stream)
        return model._with_control_lora() if family.adapters.input_layer else model

    def _check_autoencoder(self, stream: LatentSpec) -> None:
        name = stream.autoencoder
        needed = stream.latent_space(self.source).channels
        given = self.family.autoencoders[name].channels(self.source.config_of(name))
        if given != needed:
            raise InputError(
                f"{self.source.choice.name} takes {needed} latent channels, but {self.source.folder_of(name)} "
                f"gives {given}; use a VAE that was made for this model"
            )

    def _with_control_lora(self) -> "Model":
        """Return the model with a wider input layer if one of its merged LoRAs is a control LoRA, or else unchanged."""
        name = self.family.denoiser.name
        for path in (adapter_file(lora.path) for lora in self.merged):
            if changes := self.family.adapters.widened_by(self.source.config_of(name), read_header(path).shapes):
                return replace(self, source=replace(self.source, changes={name: dict(changes)}), control_lora=path)
        return self

    def replaced_weights(self, name: str, network: Network, files: WeightFiles) -> dict[str, Tensor]:
        """Return the weights that a control LoRA replaces: its own norms, and the input layer padded with zeros."""
        if self.control_lora is None or name != self.family.denoiser.name:
            return {}
        file = LooseFile(self.control_lora)
        norm_keys = {key.removeprefix(f"{name}."): key for key in file.shapes if WHOLE_NORM.search(key)}
        places = self.family.denoiser.places(network, norm_keys)
        norms = {weight: file.read(norm_keys[place[0]]) for weight, place in places.items()}
        input_key = f"{self.family.adapters.input_layer}.weight"
        narrow = files.read(input_key, dtype=torch.float32)
        return norms | {input_key: torch.cat([narrow, torch.zeros_like(narrow)], 1)}

    @functools.cached_property
    def preset(self) -> FewStepSettings:
        """The few-step settings that the checkpoint needs with its merged LoRAs. Empty for an ordinary model."""
        if self.chosen_preset is not None:
            return named_preset(self.family, self.chosen_preset)
        return self.preset_with(self.merged, checkpoint_preset(self.family, self.source))

    def preset_with(self, adapters: Sequence[AdapterChoice], base: FewStepSettings | None = None) -> FewStepSettings:
        """Return the few-step settings that these further LoRAs need, or else `base`, by default the model's own."""
        if self.chosen_preset is not None:
            return self.preset
        in_effect = (lora for lora in adapters if lora.scale > 0 and lora.portion.networks != "text")
        return with_loras(base or self.preset, (preset_of_file(self.family, lora.path) for lora in in_effect))

    def with_preset_scales(self, adapters: Sequence[AdapterChoice]) -> tuple[AdapterChoice, ...]:
        """Return the LoRAs, each few-step one at the scale that it was published with unless the user chose a scale."""
        if self.chosen_preset == NO_PRESET:
            return tuple(adapters)
        return tuple(with_preset_scale(self.family, lora) for lora in adapters)

    @functools.cached_property
    def tasks(self) -> Tasks:
        """The name of the stock pipeline class for each task that this model can do with its ControlNets."""
        family = self.family
        kinds = {self.source.index[name][1] for name in self.source.controlnets}
        if len(kinds) > 1 or (len(self.source.controlnets) > 1 and not kinds <= {*family.controlnet.stackable}):
            raise InputError(
                f"{family.title}'s stock pipeline cannot take these ControlNets together; give only one ControlNet"
            )
        kind = next(iter(kinds), "")
        if kind not in family.pipelines.classes:
            raise InputError(f"diffusers has no {family.title} pipeline for a {kind}; give a ControlNet for this model")
        return family.pipelines.narrow_tasks(self.source, family.pipelines.classes[kind])

    @property
    def own_task(self) -> str:
        """The default task, such as text-to-image: that of the pipeline class in `model_index.json`, else the first."""
        named = (task for task, cls in self.tasks.items() if cls == self.source.index["_class_name"])
        return next(named, next(iter(self.tasks)))

    def task_for(self, inputs_task: str) -> str:
        """Return the task to run for a request, turning image-to-image into image-to-video on a video model."""
        return "animate" if inputs_task == "redraw" and self.latent_space.is_video else inputs_task

    def pipeline_class(self, task: str | None = None) -> Any:
        """Return the diffusers pipeline class for a task, or for the model's default task. Raise if there is none."""
        task = task or self.own_task
        require_choice("task", task, TASKS)
        if task not in self.tasks and self.family.is_derived:
            raise InputError.about(
                "{title} has no family in diffloom, so it lacks {task}; give no input image",
                title=self.family.title,
                task=TASKS[task],
            )
        if task not in self.tasks:
            raise InputError.about(
                "diffusers has no pipeline for {task} with {name} ({title}){controlnet}; this model is for {tasks}",
                task=TASKS[task],
                name=self.source.choice.name,
                title=self.family.title,
                controlnet=" with a ControlNet" if self.source.controlnets else "",
                tasks=Message.join(" or ", [TASKS[name] for name in self.tasks]),
            )
        return self.family.pipelines.find_class(self.tasks[task])

    def call_defaults(self, task: str | None = None) -> Mapping[str, Any]:
        """Return each argument that the pipeline for a task takes, with its default."""
        cls = self.pipeline_class(task)
        if cls not in self._defaults:
            self._defaults[cls] = call_defaults(build_pipeline(cls, self.source.index, {}) if is_modular(cls) else cls)
        return self._defaults[cls]

    @property
    def control_images(self) -> int:
        """The number of control images that a call needs."""
        return len(self.source.controlnets) or int(self.tasks == self.family.pipelines.classes.get(READS_CONTROL))

    def load_helper(self, name: str) -> Any:
        """Load a component that has no weights, such as a tokenizer or an image processor."""
        return self.family.helpers[name](self.source) if name in self.family.helpers else self.source.load_helper(name)

    def require_complete(self) -> None:
        """Raise if a component is missing. Commands need them all, while a program may pass its own embeddings."""
        for name in self.family.required:
            self.source.class_of(name)

    def require_tiling(self) -> None:
        """Raise unless the model has an autoencoder that can decode in tiles."""
        name = self.family.autoencoder.name
        if name not in self.source.components or not hasattr(self.source.class_of(name), "enable_tiling"):
            raise InputError.about("{title} cannot decode in tiles; leave out $vae_tiling", title=self.family.title)

    def image_size(self, asked: tuple[int, int] | None) -> tuple[int, int]:
        """Return the width and height that were asked for, or the model's native size. Raise if they do not suit it."""
        space = self.latent_space
        if asked is None:
            side = min(space.native_side, self.preset.side or space.native_side)
            return space.native_size or (side, side)
        if any(side % space.multiple for side in asked):
            raise InputError(
                f"the size {asked[0]}x{asked[1]} does not suit this model, whose sides are multiples of "
                f"{space.multiple}; use {'x'.join(map(str, space.nearest(asked)))}"
            )
        return asked

    @functools.cached_property
    def latent_space(self) -> LatentSpace:
        """The description of the image or video latents, as opposed to any others, such as those of audio."""
        return self.family.latent_space(self.source)

    @functools.cached_property
    def denoisers(self) -> tuple[str, ...]:
        """The names of this model's denoisers, in the order in which they run."""
        first, *others = (spec.name for spec in self.family.with_role(DenoiserSpec))
        return first, *(name for name in others if name in self.source.components)

    @property
    def upsamplers(self) -> list[str]:
        """The names of this model's prompt upsamplers."""
        return [spec.name for spec in self.family.with_role(PromptUpsamplerSpec) if spec.name in self.source.components]

    @property
    def adaptable(self) -> list[str]:
        """The names of the networks that LoRAs can change: the denoisers and the text encoders."""
        return [spec.name for spec in self.family.with_role(AdaptedSpec) if spec.name in self.source.components]

    def is_loose(self, name: str) -> bool:
        """Return whether a network is read from a single file in another tool's layout, such as ComfyUI's."""
        return name in self.source.parts and self.source.parts[name].is_file()

    def is_packed(self, name: str) -> bool:
        """Return whether a network's files hold quantized weights."""
        return bool(self.files_of(name).packed) if self.is_loose(name) else self.source.is_four_bit(name)

    def files_of(self, name: str, position: str | None = None) -> WeightFiles:
        """Return a network's weight files, under diffusers' keys. `position` chooses a rank's folder of shards."""
        if name in self._loose:  # Reading a GGUF file's header takes a second.
            return self._loose[name]
        if self.is_loose(name):
            file = LooseFile(self.source.parts[name])
            places = self.family.component(name).places(empty_network(self.source, name), file.shapes)
        elif self.source.is_four_bit(name):
            file = LooseFile(self.source.folder_of(name), self.source.files_of(name).paths)
            places = {key: (key, None) for key in file.shapes}
        else:
            return self.source.files_of(name, position)
        self._loose[name] = LooseWeights(file, places)
        return self._loose[name]

    @functools.cached_property
    def large_half_networks(self) -> set[str]:
        """The networks whose files hold so many 16-bit weights that a CPU does not convert them to fp32."""
        found = set()
        shards = self.source.shards
        for name in self.adaptable:
            with suppress(InputError):  # The planner may have only the configs.
                files = self.files_of(name, position_name(0, 0) if shards else None)
                count = sum(math.prod(files.shapes[key]) for key in files.halves)
                if count * (shards.split.ranks if shards else 1) >= _FEWEST_KEPT_HALF:
                    found.add(name)
        return found

    def tokenizer_of(self, pipeline: Pipeline) -> Tokenizer:
        """Return a pipeline's tokenizer for the first text encoder."""
        return getattr(pipeline, self.family.text_encoders[0].tokenizer)

    def pipeline_of(self, components: Mapping[str, object], task: str | None = None) -> Pipeline:
        """Build the stock pipeline for a task from loaded components.

        `from_pretrained` would also load the components that are left out, and print a safety checker.
        """
        if len(self.source.controlnets) > 1:
            components = {**components, CONTROLNET: [components[name] for name in self.source.controlnets]}
        pipeline = build_pipeline(self.pipeline_class(task), self.source.index, components)
        for name in components.keys() & self.family.unlisted.keys():
            setattr(pipeline, name, components[name])
        pipeline.register_to_config(_name_or_path=str(self.source.folder))
        return pipeline

    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype for one component: `dtype`, or fp32 if that is fp16 and the component overflows in it."""
        config = self.source.folder_of(name) / "config.json"
        if (
            dtype == torch.float16
            and config.is_file()
            and self.family.component(name).overflows_fp16(read_json(config))
        ):
            return torch.float32
        return dtype

    def adapter_target(self, networks: Mapping[str, Network] | None = None) -> AdapterTarget:
        """Return the parameter names and shapes of the model's networks, against which a LoRA file's keys are matched.

        `networks` must be unsharded. By default, empty ones are built from the configs.
        """
        networks = networks or {name: empty_network(self.source, name) for name in self.adaptable}
        adapted = {
            spec.name: AdaptedNetwork(
                parameter_shapes(network), spec.adapter_prefixes, spec.spellings, spec.original_names(network)
            )
            for spec in self.family.with_role(AdaptedSpec)
            if (network := networks.get(spec.name)) is not None
        }
        return AdapterTarget(
            self.family.title,
            self.denoisers[:1] if self.family.is_derived else self.denoisers,  # Only a family knows of experts.
            adapted,
            self.family.adapters.kohya_uses_original_names,
            self.family.adapters.extra_layers,
            describe_file,
            self.family.adapters.input_layer,
            self.control_lora is not None,
        )

    def cut_off(self, samples: Sequence[Sample], max_tokens: int | None = None) -> dict[str, list[str]]:
        """Return, for each tokenizer, the names of the images whose captions are too long for it."""
        found = {}
        for encoder in self.family.text_encoders:
            tokenizer = tokenizer_in(self.load_helper(encoder.tokenizer))
            room = (encoder.most_tokens or tokenizer.model_max_length) - 2  # Without the start and end tokens.
            limit = math.ceil((max_tokens or 1) / room) * room + 2
            too_long = (sample for sample in samples if len(tokenizer.encode(sample.caption, verbose=False)) > limit)
            found[encoder.tokenizer] = list(dict.fromkeys(sample.name for sample in too_long))
        return found

    def read_adapters(self, choices: Sequence[AdapterChoice], target: AdapterTarget | None = None) -> Updates:
        """Read LoRA files, and return their changes to each weight."""
        updates: Updates = {}
        for choice in choices:
            target = target or self.adapter_target()
            for component, changes in read_adapter(choice, target).items():
                for weight, update in changes.items():
                    updates.setdefault(component, {}).setdefault(weight, []).append(update)
        return updates

    def adapters_identity(self, choices: Sequence[AdapterChoice]) -> list[tuple[Any, ...]]:
        """Return what identifies these LoRAs in a cache key: each file's hash, its scale, and the part that is used."""
        return [
            (remembered_sha256(adapter_file(lora.path)), lora.scale, *filter(None, vars(lora.portion).values()))
            for lora in choices
        ]

    def fingerprint(self, name: str, *, weights: bool = True) -> str:
        """Return a hash of a component's files, which does not depend on where they are stored."""
        folder = self.source.folder_of(name)
        if name in self.source.networks:
            paths = [folder / "config.json", *(self.files_of(name).paths if weights else ())]
        else:
            paths = files_without_weights(folder)
        with ThreadPoolExecutor(4) as pool:  # Hashing takes a core for each file.
            return key_of(list(pool.map(remembered_sha256, paths)))
