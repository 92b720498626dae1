"""A model that has been found and recognised, but not loaded."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffloom.assembly.controlnets import with_controlnets
from diffloom.data.dataset import Sample
from diffloom.errors import InputError, require_choice
from diffloom.families import family_of
from diffloom.families.base import Family, spellings_of
from diffloom.families.file_kinds import base_of, describe_file
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.io.storage import key_of, remembered_sha256
from diffloom.options import TASKS, ModelChoice
from diffloom.runtime.interface import LatentSpace
from diffloom.weights.adapters import (
    WHOLE_NORM,
    AdaptedNetwork,
    AdapterTarget,
    adapter_file,
    parameter_shapes,
    read_adapter,
)
from diffloom.weights.files import WeightFiles, read_header
from diffloom.weights.folding import Update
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
    family: Family
    control_lora: Path | None = None

    @classmethod
    def open(
        cls,
        choice: ModelChoice,
        without: Mapping[str, Any] | None = None,
        *,
        weights: bool = True,
        variants: Sequence[str] = (),
        adapters: Sequence[AdapterChoice] = (),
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
        model = cls(with_controlnets(source, family, without, weights=weights), family)
        if not {"vae", family.denoiser} & without.keys():
            model._check_autoencoder()
        return model._widened_by(adapters) if family.input_layer and family.denoiser not in without else model

    def _widened_by(self, adapters: Sequence[AdapterChoice]) -> "Model":
        name = self.family.denoiser
        for path in (adapter_file(each.path) for each in adapters):
            if changes := self.family.widened_by(self.source.config_of(name), read_header(path).shapes):
                return Model(replace(self.source, changes={name: changes}), self.family, path)
        return self

    def replaced_weights(self, name: str, network: Any, files: WeightFiles) -> dict[str, Tensor]:
        """A control LoRA brings whole norms, and needs the input layer widened with zeros."""
        if self.control_lora is None or name != self.family.denoiser:
            return {}
        file, key = LooseFile(self.control_lora), f"{self.family.input_layer}.weight"
        norms = {each.removeprefix(f"{name}."): each for each in file.shapes if WHOLE_NORM.search(each)}
        found = {own: file.read(norms[place[0]]) for own, place in self.family.places(name, network, norms).items()}
        narrow = files.read(key, dtype=torch.float32)
        return found | {key: torch.cat([narrow, torch.zeros_like(narrow)], 1)}

    @functools.cached_property
    def tasks(self) -> Mapping[str, str]:
        """The stock pipeline of each."""
        return self.family.tasks(self.source)

    @property
    def own_task(self) -> str:
        """The one that the model was published for."""
        named = (task for task, cls in self.tasks.items() if cls == self.source.index["_class_name"])
        return next(named, next(iter(self.tasks)))

    def pipeline_class(self, task: str | None = None) -> Any:
        task = task or self.own_task
        require_choice("task", task, TASKS)
        if task not in self.tasks:
            subject = (
                f"{self.source.choice.name} ({self.family.title}){' with a ControlNet' * bool(self.source.controlnets)}"
            )
            raise InputError(
                f"diffusers has no pipeline for {TASKS[task]} with {subject}; "
                f"that is for {' or '.join(map(TASKS.__getitem__, self.tasks))}"
            )
        return self.family.pipeline_class(self.tasks[task])

    def load_helper(self, name: str) -> Any:
        return self.family.load_helper(self.source, name)

    def _check_autoencoder(self) -> None:
        needed = self.latent_space.channels
        if (given := self.family.autoencoder_channels(self.source.config_of("vae"))) != needed:
            raise InputError(
                f"{self.source.choice.name} takes {needed} latent channels, but {self.source.folder_of('vae')} "
                f"gives {given}; use a VAE that was made for it"
            )

    def require_complete(self) -> None:
        """Commands need every part. A program may do without some, by bringing its own embeddings."""
        for name in self.family.components:
            self.source.class_of(name)

    def picture_size(self, asked: tuple[int, int] | None) -> tuple[int, int]:
        """Width and height, by default the native ones."""
        space = self.latent_space
        if asked is None:
            return space.native_side, space.native_side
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

    @property
    def adaptable(self) -> list[str]:
        """The denoiser, then the text encoders."""
        return [
            name
            for name in self.family.components
            if name in self.source.components and self.family.role_of(name).is_adapted
        ]

    def is_loose(self, name: str) -> bool:
        """Whether a network is read in place, from a file in another tool's layout."""
        return name in self.source.parts and self.source.parts[name].is_file()

    def files_of(self, name: str, position: str | None = None) -> WeightFiles:
        if not self.is_loose(name):
            return self.source.files_of(name, position)
        file = LooseFile(self.source.parts[name])
        return LooseWeights(file, self.family.places(name, empty_network(self.source, name), file.shapes))

    def bytes_per_weight(self, name: str, dtype: torch.dtype, device_kind: str) -> float:
        """In memory, where a quantized file's weights stay as small as they are, and some half types too."""
        dtype = self.dtype_of(name, dtype)
        return self._packed_widths.get(name) or (2 if self.keeps_halves(name, dtype, device_kind) else dtype.itemsize)

    def is_packed(self, name: str) -> bool:
        """Return whether a component's file holds fp8 or GGUF weights."""
        return bool(self._packed_widths.get(name))

    def keeps_halves(self, name: str, dtype: torch.dtype, device_kind: str) -> bool:
        """Whether a CPU computes in fp32 from the matrices as they are stored. Small networks keep plain weights."""
        return device_kind == "cpu" and dtype == torch.float32 and name in self._large_and_half

    @functools.cached_property
    def _large_and_half(self) -> set[str]:
        found, shards = set(), self.source.shards
        for name in self.adaptable:
            with suppress(InputError):  # The planner may have only the configs.
                files = self.files_of(name, position_name(0, 0) if shards else None)
                held = sum(math.prod(files.shapes[key]) for key in files.halves)
                found |= {name} if held * (shards.split.ranks if shards else 1) >= _FEWEST_KEPT_HALF else set()
        return found

    @functools.cached_property
    def _packed_widths(self) -> dict[str, float]:
        files = {name: self.files_of(name) for name in self.source.parts if self.is_loose(name)}
        return {
            name: each.packed_width for name, each in files.items() if isinstance(each, LooseWeights) and each.packed
        }

    def pipeline_of(self, components: Mapping[str, Any], task: str | None = None) -> Any:
        """`from_pretrained` would load any that are left out, and print each layer of a ready safety checker."""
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
        """The dtype of one component. Those that overflow in fp16 run in fp32."""
        if dtype != torch.float16:
            return dtype
        encoder = self.family.text_encoder(name)
        overflows = self.family.vae_overflows_fp16(self.source) if name == "vae" else encoder and encoder.overflows_fp16
        return torch.float32 if overflows else dtype

    def adapter_target(self, networks: dict[str, Any] | None = None) -> AdapterTarget:
        """`networks` are undivided, and may be without weights."""
        family, adapted = self.family, {}
        for name, network in (networks or {name: empty_network(self.source, name) for name in self.adaptable}).items():
            if encoder := family.text_encoder(name):
                adapted[name] = AdaptedNetwork(parameter_shapes(network), encoder.adapter_prefixes, encoder.spellings)
            else:
                names = family.adapter_prefixes, spellings_of, family.original_names(network)
                adapted[name] = AdaptedNetwork(parameter_shapes(network), *names)
        return AdapterTarget(
            family.title,
            family.denoiser,
            adapted,
            family.kohya_uses_original_names,
            family.adapter_extras,
            describe_file,
            family.input_layer,
            self.control_lora is not None,
        )

    def cut_off(self, samples: Sequence[Sample], max_tokens: int | None = None) -> dict[str, list[str]]:
        """For each tokenizer, the images whose captions are longer than it takes."""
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
