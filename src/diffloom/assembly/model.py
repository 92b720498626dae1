"""A model that has been found and recognised, but not loaded."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffloom.assembly.controlnets import with_controlnets
from diffloom.assembly.presets import checkpoint_preset, named_preset, preset_of_file, with_loras
from diffloom.data.dataset import Sample
from diffloom.errors import InputError, require_choice
from diffloom.families import family_of
from diffloom.families.file_kinds import base_of, describe_file
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.io.storage import key_of, read_json, remembered_sha256
from diffloom.layers.adapters.base import Update
from diffloom.options import TASKS, ModelChoice
from diffloom.runtime.interface import LatentSpace
from diffloom.runtime.stock import Network, Pipeline, Tokenizer
from diffloom.spec import AdaptedSpec, DenoiserSpec, FewStepSettings, ModelSpec
from diffloom.spec.pipelines import READS_CONTROL, Tasks
from diffloom.weights.adapters import (
    WHOLE_NORM,
    AdaptedNetwork,
    AdapterTarget,
    adapter_file,
    parameter_shapes,
    read_adapter,
)
from diffloom.weights.files import WeightFiles, read_header
from diffloom.weights.loose import LooseFile, LooseWeights
from diffloom.weights.networks import empty_network
from diffloom.weights.shards import position_name
from diffloom.weights.single_file import is_component
from diffloom.weights.source import CONTROLNET, Source

_FEWEST_KEPT_HALF = 10**9

Updates = dict[str, dict[str, list[Update]]]
"""By component and weight, in the order in which the adapters were given."""


@dataclass(frozen=True)
class Model:
    source: Source
    family: ModelSpec
    control_lora: Path | None = None
    merged: tuple[AdapterChoice, ...] = ()
    """The LoRAs that will be merged into the weights."""
    chosen_preset: str | None = None
    """What `--preset` says."""
    _loose: dict[str, LooseWeights] = field(default_factory=dict, init=False, compare=False)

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
    ) -> "Model":
        """`without` has the components that the caller brings itself. Without `weights`, configs suffice.

        One of the `adapters` may be a control LoRA, which changes what the denoiser takes.
        """
        without = without or {}
        source = Source.open(
            choice,
            lambda index: family_of(choice.name, index).single_file,
            base_of,
            without,
            weights=weights,
            variants=variants,
        )
        family = family_of(choice.name, source.index)
        model = cls(
            with_controlnets(source, family, without, weights=weights),
            family,
            merged=tuple(adapters),
            chosen_preset=preset,
        )
        if not {family.autoencoder.name, family.denoiser.name} & without.keys():
            model._check_autoencoder()
        return (
            model._widened_by(adapters)
            if family.adapters.input_layer and family.denoiser.name not in without
            else model
        )

    def _widened_by(self, adapters: Sequence[AdapterChoice]) -> "Model":
        name = self.family.denoiser.name
        for path in (adapter_file(each.path) for each in adapters):
            if changes := self.family.adapters.widened_by(self.source.config_of(name), read_header(path).shapes):
                return replace(self, source=replace(self.source, changes={name: dict(changes)}), control_lora=path)
        return self

    def replaced_weights(self, name: str, network: Network, files: WeightFiles) -> dict[str, Tensor]:
        """A control LoRA brings whole norms, and needs the input layer widened with zeros."""
        if self.control_lora is None or name != self.family.denoiser.name:
            return {}
        file, key = LooseFile(self.control_lora), f"{self.family.adapters.input_layer}.weight"
        norms = {each.removeprefix(f"{name}."): each for each in file.shapes if WHOLE_NORM.search(each)}
        found = {own: file.read(norms[place[0]]) for own, place in self.family.denoiser.places(network, norms).items()}
        narrow = files.read(key, dtype=torch.float32)
        return found | {key: torch.cat([narrow, torch.zeros_like(narrow)], 1)}

    @functools.cached_property
    def preset(self) -> FewStepSettings:
        """The settings that the checkpoint needs with its merged LoRAs. They are empty for an ordinary model."""
        if self.chosen_preset is not None:
            return named_preset(self.family, self.chosen_preset)
        return self.preset_with(self.merged, checkpoint_preset(self.family, self.source))

    def preset_with(self, adapters: Sequence[AdapterChoice], base: FewStepSettings | None = None) -> FewStepSettings:
        """Return the settings with these further LoRAs, or else `base`, which is by default the model's preset."""
        if self.chosen_preset is not None:
            return self.preset
        in_effect = (each for each in adapters if each.scale > 0 and each.portion.networks != "text")
        return with_loras(base or self.preset, (preset_of_file(self.family, each.path) for each in in_effect))

    @functools.cached_property
    def tasks(self) -> Tasks:
        """The stock pipeline of each task, for this model with its ControlNets."""
        family, source = self.family, self.source
        kinds = {source.index[name][1] for name in source.controlnets}
        if len(kinds) > 1 or (len(source.controlnets) > 1 and not kinds <= {*family.controlnet.stackable}):
            raise InputError(
                f"{family.title}'s stock pipeline cannot take these ControlNets together; give only one ControlNet"
            )
        if (kind := next(iter(kinds), "")) not in family.pipelines.classes:
            raise InputError(f"diffusers has no {family.title} pipeline for a {kind}; give a ControlNet for this model")
        return family.pipelines.narrow_tasks(source, family.pipelines.classes[kind])

    @property
    def own_task(self) -> str:
        """The task that the model was published for."""
        named = (task for task, cls in self.tasks.items() if cls == self.source.index["_class_name"])
        return next(named, next(iter(self.tasks)))

    def task_for(self, inputs_task: str) -> str:
        """A video model takes as its first frame the image that another would redraw."""
        return "animate" if inputs_task == "redraw" and self.latent_space.is_video else inputs_task

    def pipeline_class(self, task: str | None = None) -> Any:
        task = task or self.own_task
        require_choice("task", task, TASKS)
        if task not in self.tasks:
            subject = (
                f"{self.source.choice.name} ({self.family.title}){' with a ControlNet' * bool(self.source.controlnets)}"
            )
            raise InputError(
                f"diffusers has no pipeline for {TASKS[task]} with {subject}; "
                f"this model is for {' or '.join(map(TASKS.__getitem__, self.tasks))}"
            )
        return self.family.pipelines.find_class(self.tasks[task])

    @property
    def control_images(self) -> int:
        """Return how many control images a call needs."""
        return len(self.source.controlnets) or int(self.tasks == self.family.pipelines.classes.get(READS_CONTROL))

    def load_helper(self, name: str) -> Any:
        return self.family.helpers[name](self.source) if name in self.family.helpers else self.source.load_helper(name)

    def _check_autoencoder(self) -> None:
        spec, needed = self.family.autoencoder, self.latent_space.channels
        if (given := spec.channels(self.source.config_of(spec.name))) != needed:
            raise InputError(
                f"{self.source.choice.name} takes {needed} latent channels, but {self.source.folder_of(spec.name)} "
                f"gives {given}; use a VAE that was made for it"
            )

    def require_complete(self) -> None:
        """Commands need every part. A program may do without some, by bringing its own embeddings."""
        for name in self.family.required:
            self.source.class_of(name)

    def image_size(self, asked: tuple[int, int] | None) -> tuple[int, int]:
        """Return the width and the height, which are by default the native ones."""
        space = self.latent_space
        if asked is None:
            side = min(space.native_side, self.preset.side or space.native_side)
            return space.native_size or (side, side)
        if any(side % space.multiple for side in asked):
            fitting = space.nearest(asked)
            raise InputError(
                f"the size {asked[0]}x{asked[1]} does not suit this model, whose sides are multiples of "
                f"{space.multiple}; use {'x'.join(map(str, fitting))}"
            )
        return asked

    @functools.cached_property
    def latent_space(self) -> LatentSpace:
        return self.family.latent_space(self.source)

    @functools.cached_property
    def denoisers(self) -> tuple[str, ...]:
        """The names of this model's denoisers, in the order in which they run."""
        first, *others = (each.name for each in self.family.with_role(DenoiserSpec))
        return first, *(name for name in others if name in self.source.components)

    @property
    def adaptable(self) -> list[str]:
        """The names of the denoisers and the text encoders."""
        return [each.name for each in self.family.with_role(AdaptedSpec) if each.name in self.source.components]

    def is_loose(self, name: str) -> bool:
        """Return whether a network is read in place, from a file in another tool's layout."""
        return name in self.source.parts and self.source.parts[name].is_file()

    def is_packed(self, name: str) -> bool:
        """Return whether a component's files hold quantized weights."""
        return bool(self.files_of(name).packed) if self.is_loose(name) else self.source.is_four_bit(name)

    def files_of(self, name: str, position: str | None = None) -> WeightFiles:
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
    def large_and_half(self) -> set[str]:
        """The networks whose files hold so many weights in a half type that a CPU does not widen them."""
        found, shards = set(), self.source.shards
        for name in self.adaptable:
            with suppress(InputError):  # The planner may have only the configs.
                files = self.files_of(name, position_name(0, 0) if shards else None)
                held = sum(math.prod(files.shapes[key]) for key in files.halves)
                found |= {name} if held * (shards.split.ranks if shards else 1) >= _FEWEST_KEPT_HALF else set()
        return found

    def tokenizer_of(self, pipeline: Pipeline) -> Tokenizer:
        """Return the tokenizer of the first text encoder."""
        return getattr(pipeline, self.family.text_encoders[0].tokenizer)

    def pipeline_of(self, components: Mapping[str, object], task: str | None = None) -> Any:
        """Build the stock pipeline. `from_pretrained` would load what is left out, and print a safety checker."""
        cls, index = self.pipeline_class(task), self.source.index
        modules, settings = cls._get_signature_keys(cls)
        if len(several := [components[name] for name in self.source.controlnets]) > 1:
            components = {**components, CONTROLNET: several}
        components = {name: each for name, each in components.items() if name in (*modules, *settings)}
        stored = {name: index[name] for name in settings if name in index and not is_component(index[name])}
        pipeline = cls(**dict.fromkeys(modules) | stored | dict(components))
        pipeline.register_to_config(_name_or_path=str(self.source.folder))
        return pipeline

    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype of one component. Those that overflow in fp16 run in fp32."""
        config = self.source.folder_of(name) / "config.json"
        if dtype != torch.float16 or not config.is_file():
            return dtype
        return torch.float32 if self.family.component(name).overflows_fp16(read_json(config)) else dtype

    def adapter_target(self, networks: Mapping[str, Network] | None = None) -> AdapterTarget:
        """`networks` are undivided, and may be without weights."""
        own, networks = (
            self.family.adapters,
            networks or {name: empty_network(self.source, name) for name in self.adaptable},
        )
        adapted = {
            each.name: AdaptedNetwork(
                parameter_shapes(network), each.adapter_prefixes, each.spellings, each.original_names(network)
            )
            for each in self.family.with_role(AdaptedSpec)
            if (network := networks.get(each.name)) is not None
        }
        return AdapterTarget(
            self.family.title,
            self.denoisers,
            adapted,
            own.kohya_uses_original_names,
            own.extra_layers,
            describe_file,
            own.input_layer,
            self.control_lora is not None,
        )

    def cut_off(self, samples: Sequence[Sample], max_tokens: int | None = None) -> dict[str, list[str]]:
        """Return, for each tokenizer, the images whose captions are longer than it takes."""
        found = {}
        for encoder in self.family.text_encoders:
            tokenizer = self.source.load_helper(encoder.tokenizer)
            most = encoder.most_tokens or tokenizer.model_max_length
            most = math.ceil((max_tokens or 1) / (most - 2)) * (most - 2) + 2
            long = (each for each in samples if len(tokenizer.encode(each.caption, verbose=False)) > most)
            found[encoder.tokenizer] = list(dict.fromkeys(sample.name for sample in long))
        return found

    def read_adapters(self, choices: Sequence[AdapterChoice], target: AdapterTarget | None = None) -> Updates:
        updates: Updates = defaultdict(lambda: defaultdict(list))
        for choice in choices:
            target = target or self.adapter_target()
            for component, changes in read_adapter(choice, target).items():
                for weight, update in changes.items():
                    updates[component][weight].append(update)
        return {component: dict(changes) for component, changes in updates.items()}

    def adapters_identity(self, choices: Sequence[AdapterChoice]) -> list[tuple[Any, ...]]:
        return [
            (remembered_sha256(adapter_file(each.path)), each.scale, *filter(None, vars(each.portion).values()))
            for each in choices
        ]

    def fingerprint(self, name: str, *, weights: bool = True) -> str:
        """A key of a component's content, wherever it is stored."""
        folder = self.source.folder_of(name)
        if name in self.source.networks:
            paths = [folder / "config.json", *(self.files_of(name).paths if weights else ())]
        else:
            paths = sorted(path for path in folder.glob("[!.]*") if path.is_file())
        with ThreadPoolExecutor(4) as pool:  # Hashing takes a core for each file.
            return key_of(list(pool.map(remembered_sha256, paths)))
