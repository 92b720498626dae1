"""A model on disk: its index, and the class, config and files of each component."""

import importlib
import inspect
import re
import shutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from diffloom.errors import InputError
from diffloom.io import hub
from diffloom.io.storage import read_json, write_json
from diffloom.options import VAE, ModelChoice
from diffloom.weights.files import WeightFiles, stored_variants
from diffloom.weights.index import (
    components_elsewhere,
    components_in,
    default_scheduler,
    fetch_index,
    index_file,
    index_in,
    index_name,
    names_modular_pipeline,
    read_index,
    without_unused,
)
from diffloom.weights.loose import LooseFile
from diffloom.weights.processors import load_processor, processor_class_in
from diffloom.weights.seeded import SEEDED_NAME, SeededWeights
from diffloom.weights.shards import Shards
from diffloom.weights.single_file import (
    Recognise,
    SingleFileLayout,
    adjusted_scheduler,
    fetch_model,
    open_checkpoint,
    original_layout_checkpoint,
    weights_of,
)

_REPLACED_CLASSES = {
    # Published models still name classes that transformers has since removed.
    "CLIPFeatureExtractor": "CLIPImageProcessor",
    # This processor needs torchvision, which seldom fits a vendor's torch. Pipelines use only its tokenizer, which it
    # loads with this class. AutoTokenizer may follow the class in the tokenizer's config, which drops the spaces.
    "PixtralProcessor": "TokenizersBackend",
}
CONTROLNET = "controlnet"
"""The component name of the first ControlNet. Further ones have a number after it."""
SCHEDULER = "scheduler"
GENERATION_CONFIG = "generation_config.json"
"""The file with a language model's settings for generating tokens, which some pipelines do."""


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    """Return a network's config without the entries that bitsandbytes added when it quantized the weights."""
    return {
        key: value for key, value in config.items() if key not in ("quantization_config", "_pre_quantization_dtype")
    }


@dataclass(frozen=True)
class Source:
    """A model's files on disk: its `model_index.json`, and where each component's config and weights are."""

    choice: ModelChoice
    folder: Path
    index: dict[str, Any]
    shards: Shards | None = None
    parts: dict[str, Path] = field(default_factory=dict)
    """The path of each component that is not in `folder`: another folder, or a file that is read in place."""
    changes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Overrides of each component's stored config."""
    configs: dict[str, Path] = field(default_factory=dict)
    """The folder of each config that was generated for a standalone weight file."""

    @classmethod
    def open(
        cls,
        choice: ModelChoice,
        recognise: Recognise,
        find_base: Callable[[Path, str | None], str],
        without: Collection[str] = (),
        *,
        weights: bool = True,
        variants: Sequence[str] = (),
    ) -> "Source":
        """Find a model on disk or download it, leaving out the components in `without`.

        `recognise` can refuse it before any weight is downloaded. Unless the user chose a variant,
        a download takes the first of `variants` that the repository has.
        """
        parts: dict[str, Path] = {}
        without = {*without, *choice.replaced}
        folder = hub.local_model(choice.name)
        if folder is None:
            if without or not weights:
                recognise(read_index(fetch_index(choice.name, choice.revision)))
                folder = hub.fetch_configs(choice.name, choice.revision)
            if weights:
                wanted = [choice.variant] if choice.variant else [*variants, None]
                folder, variant = fetch_model(choice.name, choice.revision, wanted, recognise, without)
                choice = replace(choice, variant=variant)
        elif choice.revision is not None:
            raise InputError.about(
                "{folder} is a local path, which has no revisions; leave out $revision", folder=folder
            )
        assert folder
        file = folder if folder.is_file() and folder.suffix != ".json" else original_layout_checkpoint(folder)
        if file:
            folder, parts = open_checkpoint(file, find_base(file, choice.base), recognise, without)
        elif choice.base is not None:
            raise InputError.about(
                "{model} has its own configs; $base is only for a single-file checkpoint, so leave it out",
                model=choice.name,
            )
        index = index_in(folder)
        layout = recognise(index)
        index = layout.completed(index, folder, choice.replaced)
        if names_modular_pipeline(index):
            index = without_unused(index, layout.components)
            wanted_parts = {*components_in(index)} - without - parts.keys()
            parts |= components_elsewhere(folder, wanted_parts, choice.variant, weights=weights)
            if SCHEDULER not in components_in(index) and (scheduler_of_blocks := default_scheduler(index)):
                index[SCHEDULER], parts[SCHEDULER] = scheduler_of_blocks
        source = cls(choice, folder, index, Shards.open(folder), parts)
        parts |= {name: source._find_part(name, place, layout) for name, place in choice.replaced.items()}
        for name, place in choice.replaced.items():
            path = hub.local_model(place)
            if name not in layout.prefixes and path and path.is_file():  # A denoiser's file may need v-prediction.
                scheduler = adjusted_scheduler(LooseFile(path), source.folder_of(SCHEDULER))
                parts |= {SCHEDULER: scheduler} if scheduler else {}
        if weights:
            source._check_folders(without)
        return source

    def _find_part(self, name: str, place: str, layout: SingleFileLayout) -> Path:
        """Return the path of the weights that the user gave to replace a component, fetching or converting them."""
        replaceable = [network for network in self.networks if network in layout.components]
        if name not in replaceable:
            raise InputError.about(
                "unknown component for $part {name!r}; choose from {names}", name=name, names=", ".join(replaceable)
            )
        if self.shards and name != VAE:
            raise InputError(f"the {name} of {self.folder} is sharded; replace it with `diffloom shard --part` instead")
        path = hub.local_model(place) or hub.fetch_component(place)
        if path.is_file():
            found = weights_of(name, LooseFile(path), self.index, self.folder, layout, self.choice.name, is_part=True)
            if found is None:
                raise InputError(
                    f"{path} does not hold a {name} for {self.choice.name}; check which component the file holds"
                )
            return found
        path = path / name if index_file(path) else path
        if not (path / "config.json").is_file():
            raise InputError(f"the {name} {place} has no config.json; give its file, diffusers folder or Hub id")
        return path

    def _check_folders(self, without: Collection[str]) -> None:
        """Refuse a model that lacks a component's folder, or the variant that the user asked for."""
        for name in self.components:
            if name not in without and not any(self.folder_of(name).glob("*")):
                raise InputError(
                    f"{self.folder_of(name)} is missing or empty, though {index_name(self.index)} lists it; "
                    "download the model again"
                )
        variant = self.choice.variant
        if variant and not any(variant in stored_variants(self.folder_of(name)) for name in self.components):
            raise InputError.about(
                "{model} has no {name!r} variant; leave out $variant", model=self.choice.name, name=variant
            )

    @property
    def components(self) -> list[str]:
        """The names of the components that the model has."""
        return components_in(self.index)

    @property
    def networks(self) -> list[str]:
        """The names of the components that have weights."""
        return [name for name in self.components if hasattr(self.class_of(name), "state_dict")]

    @property
    def controlnets(self) -> list[str]:
        """The names of the components that are ControlNets."""
        return [name for name in self.components if name.startswith(CONTROLNET)]

    def folder_of(self, name: str) -> Path:
        """Return the folder that holds a component's config."""
        part = self.parts.get(name)
        return part if part and part.is_dir() else self.configs.get(name, self.folder / name)

    def library_of(self, name: str) -> str:
        """Return the library, `diffusers` or `transformers`, whose file layout a component uses."""
        return "diffusers" if hasattr(self.class_of(name), "config_name") else "transformers"

    def class_of(self, name: str) -> Any:
        """Return a component's class from diffusers or transformers. Code in a model's folder is refused."""
        if name not in self.components:
            raise InputError(f"{self.choice.name} has no {name}; give a complete text-to-image model")
        library, class_name = map(str, self.index[name][:2])
        if class_name == "AutoProcessor":
            class_name = processor_class_in(self.folder_of(name)) or "AutoTokenizer"
        class_name = _REPLACED_CLASSES.get(class_name, class_name)
        if library in ("diffusers", "transformers"):
            module: Any = importlib.import_module(library)
        else:
            module = getattr(importlib.import_module("diffusers.pipelines"), library, None)
        if not hasattr(module, class_name) or (self.folder / name / f"{library}.py").exists():
            raise InputError(
                f"the {name} of {self.choice.name} is {library}.{class_name}, which diffusers and transformers "
                "do not have; code from a model's folder is never run, so use a stock model"
            )
        if re.search("^Auto(Model|Backbone|Pipeline)|Pipeline$", class_name):  # These would read pickles themselves.
            raise InputError(
                f"the {name} of {self.choice.name} is listed as {class_name}; name the network's own class in its index"
            )
        return getattr(module, class_name)

    def config_of(self, name: str) -> dict[str, Any]:
        """Return a diffusers component's config, with its class's defaults for the keys that the file lacks."""
        cls = self.class_of(name)
        parameters = inspect.signature(cls.__init__).parameters.values()
        defaults = {option.name: option.default for option in parameters if option.default is not option.empty}
        return defaults | read_json(self.folder_of(name) / cls.config_name) | self.changes.get(name, {})

    def known_config_of(self, name: str) -> dict[str, Any] | None:
        """Return a component's config, or None if it has no file because the caller passes in that component."""
        return self.config_of(name) if (self.folder_of(name) / "config.json").is_file() else None

    def is_four_bit(self, name: str) -> bool:
        """Return whether a network's folder was saved after bitsandbytes had quantized it."""
        path = self.folder_of(name) / "config.json"
        quantization = path.is_file() and read_json(path).get("quantization_config")
        return isinstance(quantization, dict) and bool(quantization.get("load_in_4bit"))

    def copy_config(self, name: str, folder: Path) -> None:
        """Copy a network's `config.json` into `folder`, without the entries of bitsandbytes' quantization.

        The weights in that folder will be unquantized.
        """
        path = self.folder_of(name) / "config.json"
        if self.is_four_bit(name):
            write_json(folder / path.name, without_quantization(read_json(path)))
        else:
            shutil.copyfile(path, folder / path.name)
        if path.with_name(GENERATION_CONFIG).is_file():
            shutil.copyfile(path.with_name(GENERATION_CONFIG), folder / GENERATION_CONFIG)

    def load_helper(self, name: str, cls: Any = None) -> Any:
        """Load a component that has no weights: a tokenizer, a scheduler or an image processor."""
        cls = cls or self.class_of(name)
        for path in self.folder_of(name).glob("*config.json"):
            read_json(path)  # For the clearer error.
        try:
            if hasattr(cls, "get_attributes"):
                helper = load_processor(cls, self.folder_of(name))
            else:
                helper = cls.from_pretrained(self.folder_of(name), trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises plain exceptions.
            raise InputError(f"{self.folder_of(name)} is damaged ({error}); download it again") from None
        # Without its files, a tokenizer loads all the same, and turns every prompt into the same tokens.
        if hasattr(helper, "get_vocab") and len(helper.get_vocab().keys() - {*helper.all_special_tokens}) < 2:
            raise InputError(f"{self.folder_of(name)} has no vocabulary; download it again")
        return helper

    def files_of(self, name: str, position: str | None = None) -> WeightFiles:
        """Open a component's weight files. For a shard folder, open those of the rank at `position`."""
        if self.shards and position and name not in self.parts:
            return WeightFiles(self.shards.folder_of(position, name))
        if (self.folder_of(name) / SEEDED_NAME).is_file():
            return SeededWeights(self.folder_of(name))
        return WeightFiles(self.folder_of(name), self.choice.variant)
