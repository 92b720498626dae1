"""A model on disk: its index, and the class, config and files of each component."""

import importlib
import inspect
import shutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from diffloom.errors import InputError, require_choice
from diffloom.io import hub
from diffloom.io.storage import read_json, write_json
from diffloom.options import VAE, ModelChoice
from diffloom.weights.files import WeightFiles, stored_variants
from diffloom.weights.loose import LooseFile
from diffloom.weights.seeded import SEEDED_NAME, SeededWeights
from diffloom.weights.shards import Shards
from diffloom.weights.single_file import (
    INDEX_NAME,
    Recognise,
    SingleFileLayout,
    authors_checkpoint,
    is_component,
    marked_scheduler,
    open_checkpoint,
    weights_of,
)

# Published models still name classes that transformers has since removed.
_RENAMED = {"CLIPFeatureExtractor": "CLIPImageProcessor"}
# This processor needs torchvision, which seldom fits a vendor's torch. Pipelines use only its tokenizer, which it
# loads with this class. AutoTokenizer may follow the class in the tokenizer's config, which drops the spaces.
_RENAMED |= {"PixtralProcessor": "TokenizersBackend"}
CONTROLNET = "controlnet"
"""The component's name. Further ones have a number after it."""
SCHEDULER = "scheduler"


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in config.items() if key not in ("quantization_config", "_pre_quantization_dtype")}


@dataclass(frozen=True)
class Source:
    choice: ModelChoice
    folder: Path
    index: dict[str, Any]
    shards: Shards | None = None
    parts: dict[str, Path] = field(default_factory=dict)
    """The networks whose weights are elsewhere: in another folder, or in a file that is read where it lies."""
    changes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """To the stored configs."""
    configs: dict[str, Path] = field(default_factory=dict)
    """The folders of the configs that were made for a loose file."""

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
        """Find or fetch a model. `recognise` sees the index before any weight is downloaded.

        Unless the user chose one, a download takes the first of `variants` that the repository has.
        """
        given = choice.replaced
        parts: dict[str, Path] = {}
        folder, without = hub.local_model(choice.name), {*without, *given}
        if folder is None:
            recognise(read_json(hub.fetch_file(choice.name, INDEX_NAME, choice.revision)))
            if without or not weights:
                folder = hub.fetch_configs(choice.name, choice.revision)
            if weights:
                wanted = [choice.variant] if choice.variant else [*variants, None]
                folder, variant = hub.fetch_pipeline(choice.name, choice.revision, wanted, without)
                choice = replace(choice, variant=variant)
        elif choice.revision is not None:
            raise InputError(f"{folder} is a local path, which has no revisions; leave out --revision")
        assert folder
        if file := folder if folder.is_file() and folder.suffix != ".json" else authors_checkpoint(folder):
            folder, parts = open_checkpoint(file, find_base(file, choice.base), recognise, without)
        elif choice.base is not None:
            raise InputError(f"{choice.name} has its own configs; --base is only for a single-file checkpoint")
        if not (folder / INDEX_NAME).is_file():
            raise InputError(f"{folder} is not a diffusers folder; give the folder that holds {INDEX_NAME}")
        layout = recognise(index := read_json(folder / INDEX_NAME))
        source = cls(choice, folder, index, Shards.open(folder), parts)
        parts |= {name: source._find_part(name, place, layout) for name, place in given.items()}
        for name, place in given.items():
            if name not in layout.prefixes and (path := hub.local_model(place)) and path.is_file():
                marked = marked_scheduler(LooseFile(path), source.folder_of("scheduler"))
                parts |= {"scheduler": marked} if marked else {}
        if weights:
            source._check_folders(without)
        return source

    def _find_part(self, name: str, place: str, layout: SingleFileLayout) -> Path:
        require_choice("component for --part", name, [each for each in self.networks if each in layout.components])
        if self.shards and name != VAE:
            raise InputError(f"the {name} of {self.folder} is sharded; give --part to `diffloom shard` instead")
        path = hub.local_model(place) or hub.fetch_component(place)
        if path.is_file():
            found = weights_of(name, LooseFile(path), self.index, self.folder, layout, self.choice.name, is_part=True)
            if found is None:
                raise InputError(
                    f"{path} does not hold a {name} for {self.choice.name}; check which component the file holds"
                )
            return found
        path = path / name if (path / INDEX_NAME).is_file() else path
        if not (path / "config.json").is_file():
            raise InputError(f"the {name} {place} has no config.json; give its file, diffusers folder or Hub id")
        return path

    def _check_folders(self, without: Collection[str]) -> None:
        for name in self.components:
            if name not in without and not any(self.folder_of(name).glob("*")):
                raise InputError(
                    f"{self.folder_of(name)} is missing or empty, though {INDEX_NAME} lists it; "
                    "download the model again"
                )
        variant = self.choice.variant
        if variant and not any(variant in stored_variants(self.folder_of(name)) for name in self.components):
            raise InputError(f"{self.choice.name} has no {variant!r} variant; leave out --variant")

    @property
    def components(self) -> list[str]:
        entries = {name: entry for name, entry in self.index.items() if not name.startswith("_")}
        return [name for name, entry in entries.items() if is_component(entry) and entry and all(entry)]

    @property
    def networks(self) -> list[str]:
        """The components that have weights."""
        return [name for name in self.components if hasattr(self.class_of(name), "state_dict")]

    @property
    def controlnets(self) -> list[str]:
        return [name for name in self.components if name.startswith(CONTROLNET)]

    def folder_of(self, name: str) -> Path:
        return part if (part := self.parts.get(name)) and part.is_dir() else self.configs.get(name, self.folder / name)

    def library_of(self, name: str) -> str:
        return "diffusers" if self.index[name][0] == "diffusers" else "transformers"

    def class_of(self, name: str) -> Any:
        """The class of a component, from the installed libraries only."""
        if name not in self.components:
            raise InputError(f"{self.choice.name} has no {name}; give a complete text-to-image model")
        library, class_name = map(str, self.index[name][:2])
        class_name = _RENAMED.get(class_name, class_name)
        if library in ("diffusers", "transformers"):
            home = importlib.import_module(library)
        else:
            home = getattr(importlib.import_module("diffusers.pipelines"), library, None)  # type: ignore[assignment]
        if not hasattr(home, class_name) or (self.folder / name / f"{library}.py").exists():
            raise InputError(
                f"the {name} of {self.choice.name} is {library}.{class_name}, which diffusers and transformers "
                "do not have; code from a model's folder is never run, so use a stock model"
            )
        return getattr(home, class_name)

    def config_of(self, name: str) -> dict[str, Any]:
        """The config of a diffusers component, with defaults for the keys that older files lack."""
        cls = self.class_of(name)
        parameters = inspect.signature(cls.__init__).parameters.values()
        defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        return defaults | read_json(self.folder_of(name) / cls.config_name) | self.changes.get(name, {})

    def known_config_of(self, name: str) -> dict[str, Any] | None:
        """Return a component's config, or None if the model lacks it because the program brings its own."""
        return self.config_of(name) if (self.folder_of(name) / "config.json").is_file() else None

    def is_four_bit(self, name: str) -> bool:
        """Return whether a network's folder was saved after bitsandbytes had quantized it."""
        path = self.folder_of(name) / "config.json"
        quantization = path.is_file() and read_json(path).get("quantization_config")
        return isinstance(quantization, dict) and bool(quantization.get("load_in_4bit"))

    def copy_config(self, name: str, folder: Path) -> None:
        """Copy a network's config for its weights in plain form."""
        path = self.folder_of(name) / "config.json"
        if self.is_four_bit(name):
            write_json(folder / path.name, without_quantization(read_json(path)))
        else:
            shutil.copyfile(path, folder / path.name)

    def load_helper(self, name: str, cls: Any = None) -> Any:
        """A component without weights: a tokenizer, scheduler or image processor."""
        cls = cls or self.class_of(name)
        for path in self.folder_of(name).glob("*config.json"):
            read_json(path)
        try:
            helper = cls.from_pretrained(self.folder_of(name))
        except Exception as error:  # The tokenizers library raises plain exceptions.
            raise InputError(f"{self.folder_of(name)} is damaged ({error}); download it again") from None
        # Without its files, a tokenizer loads all the same, and turns every prompt into the same tokens.
        if hasattr(helper, "get_vocab") and len(helper.get_vocab().keys() - {*helper.all_special_tokens}) < 2:
            raise InputError(f"{self.folder_of(name)} has no vocabulary; download it again")
        return helper

    def files_of(self, name: str, position: str | None = None) -> WeightFiles:
        """A component's weights in a folder. In a shard folder, those of the rank at `position`."""
        if self.shards and position and name not in self.parts:
            return WeightFiles(self.shards.folder_of(position, name))
        if (self.folder_of(name) / SEEDED_NAME).is_file():
            return SeededWeights(self.folder_of(name))
        return WeightFiles(self.folder_of(name), self.choice.variant)
