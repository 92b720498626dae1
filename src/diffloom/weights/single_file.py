"""Opening single-file checkpoints, and standalone files of one component.

A component that its family can read directly is read in place. Any other is converted once by diffusers, and cached.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from diffloom.errors import InputError, describe, some_of
from diffloom.io import hub
from diffloom.io.cache import cached
from diffloom.io.logs import log
from diffloom.io.storage import cache_folder, copy_file, key_of, read_json, remembered_sha256, write_json
from diffloom.layers.formats.fp8 import Fp8
from diffloom.loras.experts import EXPERTS, expert_in, identifying_name, partner_of
from diffloom.runtime.pipelines import is_component
from diffloom.runtime.stock import Config
from diffloom.weights.files import files_without_weights, read_tensors, stored_variants, write_weights
from diffloom.weights.index import (
    components_elsewhere,
    components_in,
    fetch_index,
    index_file,
    index_in,
    names_modular_pipeline,
    read_index,
    subfolders_of,
    without_unused,
    write_index,
)
from diffloom.weights.loose import LooseFile
from diffloom.weights.prediction import scheduler_changes

_SCHEDULER_NAME = "scheduler_config.json"
_CACHE = "converted-v2"


@dataclass(frozen=True)
class SingleFileLayout:
    """How a model family's components are stored in a single-file checkpoint."""

    components: Collection[str]
    """The components that a checkpoint's pipeline has. Any other is left out, as it is by diffusers."""
    prefixes: Mapping[str, tuple[str, ...]]
    """The key prefixes of each component other than the denoiser."""
    in_place: Callable[[str, LooseFile], bool]
    """Returns whether the family can read a component directly from a file, without converting it."""
    settings: Mapping[str, Any]
    """The entries of `model_index.json` that a pipeline needs when the other components are left out."""
    denoisers: Sequence[str]
    unlisted: Mapping[str, Sequence[str]] = field(default_factory=dict)
    left_out: Collection[str] = ()

    def completed(self, index: Config, folder: Path, given: Collection[str]) -> dict[str, Any]:
        """Return an index without the components that are left out, and with the unlisted ones that are there."""
        found = (name for name in self.unlisted if name in given or (folder / name / "config.json").is_file())
        used = without_unused(index, index.keys() - {*self.left_out})
        return used | {name: list(self.unlisted[name]) for name in found}


Recognise = Callable[[dict[str, Any]], SingleFileLayout]
"""Returns the family's layout for a `model_index.json`, or raises `InputError` if the model is not supported."""


def fetch_model(
    repository: str,
    revision: str | None,
    variants: Sequence[str | None],
    recognise: Recognise,
    without: Collection[str],
) -> tuple[Path, str | None]:
    """Download a model without the components in `without`, and return its folder and the variant that was chosen.

    `recognise` can refuse it before any weight is downloaded. A modular model takes the last of `variants`.
    """
    path = fetch_index(repository, revision)
    index = read_index(path)
    layout = recognise(index)
    if unlisted := layout.unlisted.keys() - {*without}:
        hub.fetch_subfolders(repository, revision, unlisted, None)
    if not names_modular_pipeline(index):
        left_out = index.keys() & {*layout.left_out}
        return hub.fetch_pipeline(repository, revision, variants, {*without, *left_out} - layout.unlisted.keys())
    wanted = {*components_in(index)} & {*layout.components} - {*without, *layout.left_out}
    return hub.fetch_subfolders(repository, revision, subfolders_of(path, wanted), variants[-1]), variants[-1]


def original_layout_checkpoint(folder: Path) -> Path | None:
    """Return the denoiser's weight file or index in a folder of Wan's original layout, or None for other folders."""
    import diffusers

    for place in () if index_file(folder) else (folder, folder / "high_noise_model"):
        if (weights := stored_variants(place).get(None)) and (place / "config.json").is_file():
            class_name = read_json(place / "config.json").get("_class_name")
            return None if class_name is None or hasattr(diffusers, str(class_name)) else weights
    return None


def open_checkpoint(
    path: Path, base: str, recognise: Recognise, without: Collection[str]
) -> tuple[Path, dict[str, Path]]:
    """Open a single-file checkpoint, and return a folder of its configs and the path of each network's weights.

    The model `base` supplies the configs, and any network that the file lacks and that is not in `without`.
    """
    file = LooseFile(path)
    try:
        configs = hub.local_path(base) or hub.fetch_configs(base)
    except InputError as error:
        raise InputError.about(
            "{path} needs its base model's configs, but {error}; or name the base model with $base",
            path=path,
            error=error,
        ) from None
    index = index_in(configs)
    layout = recognise(index)
    index = layout.completed(index, configs, ())
    entries = [name for name, entry in index.items() if is_component(entry)]
    names = [name for name in entries if name in layout.components and all(index[name])]
    folders = {name: configs / name for name in names} | components_elsewhere(configs, names, None, weights=False)
    networks = [name for name in names if (folders[name] / "config.json").exists() and not _reads_text(index[name])]
    index |= {name: [None, None] for name in entries if name not in names} | dict(layout.settings)
    changes = scheduler_changes(file, configs / "scheduler" / _SCHEDULER_NAME)
    copied = [
        (name, config)
        for name in names
        for config in ([folders[name] / "config.json"] if name in networks else files_without_weights(folders[name]))
    ]

    def copy_configs(folder: Path) -> None:
        write_index(folder, index)
        for name, config in copied:
            copy_file(config, folder / name / config.name)
        if changes:
            scheduler = folder / "scheduler" / _SCHEDULER_NAME
            write_json(scheduler, read_json(scheduler) | changes)

    denoisers = [name for name in layout.denoisers if name in names]
    files = dict.fromkeys(networks, file) | _other_expert(path, denoisers, without)
    found = {
        name: weights_of(name, files[name], index, configs, layout, base) for name in networks if name not in without
    }
    parts = {name: place for name, place in found.items() if place}
    if lacking := [name for name in found if name not in parts]:
        log.info("%s has no %s; using that of %s", path, ", ".join(lacking), base)
        source = hub.local_path(base) or fetch_model(base, None, [None], recognise, {*entries} - {*lacking})[0]
        in_base = {name: source / name for name in lacking} | components_elsewhere(source, lacking, None, weights=True)
        for name in lacking:
            if not stored_variants(in_base[name]):
                raise InputError.about(
                    "neither {path} nor {base} has a {name}; give one with $part {name}=FILE",
                    path=path,
                    base=base,
                    name=name,
                )
            parts[name] = in_base[name]
    key = key_of(index, changes, [(name, config.name, remembered_sha256(config)) for name, config in copied])
    return cached(cache_folder() / _CACHE / key, copy_configs), parts


def _reads_text(entry: Sequence[str]) -> bool:
    """Return whether an index's entry is a tokenizer or a processor, which may share a text encoder's folder."""
    return "Tokenizer" in entry[1] or "Processor" in entry[1]


def _other_expert(path: Path, experts: Sequence[str], without: Collection[str]) -> dict[str, LooseFile]:
    """Find the file of a two-expert model's other denoiser beside the checkpoint, unless the user gave it."""
    if len(experts) < 2:
        return {}
    is_low = expert_in(identifying_name(path)) == EXPERTS[1] or (experts[0] in without and experts[1] not in without)
    other = 0 if is_low else 1
    if experts[other] in without:
        return {}
    partner = partner_of(path)
    if partner is None:
        raise InputError.about(
            "{path} holds one of this model's two experts; give the one for {level} noise with $part {name}=FILE",
            path=path,
            level=EXPERTS[other],
            name=experts[other],
        )
    log.info("the expert for %s noise is read from %s", EXPERTS[other], partner)
    return {experts[other]: LooseFile(partner)}


def adjusted_scheduler(file: LooseFile, scheduler: Path) -> Path | None:
    """Return a cached copy of the scheduler's folder, changed as a checkpoint requires, such as for v-prediction.

    Return None if the checkpoint needs no change.
    """
    changes = scheduler_changes(file, scheduler / _SCHEDULER_NAME)
    if not changes:
        return None
    config = read_json(scheduler / _SCHEDULER_NAME) | changes
    return cached(cache_folder() / _CACHE / key_of(config), lambda folder: write_json(folder / _SCHEDULER_NAME, config))


def weights_of(
    name: str,
    file: LooseFile,
    index: Config,
    configs: Path,
    layout: SingleFileLayout,
    base: str,
    *,
    is_part: bool = False,
) -> Path | None:
    """Return where to read a component's weights from: the file itself, or a converted folder in the cache.

    Return None if the file does not hold the component. With `is_part`, the whole file is that one component.
    """
    if layout.in_place(name, file):
        return file.path
    prefixes = layout.prefixes.get(name, ("",))
    entries = [entry for key, entry in file.entries.items() if is_part or key.startswith(prefixes)]
    if not entries or (file.is_gguf and name in layout.prefixes):
        return None
    if file.is_gguf:
        raise _mismatch(file.path, name, base, "the file has no such weights")
    if any(entry.format not in (None, Fp8) for entry in entries):
        raise InputError.about(
            "diffloom cannot read a quantized {name} from {path}; give an unquantized one with $part",
            name=name,
            path=file.path,
        )
    usual = Counter(entry.kind for entry in entries if "F" in entry.kind).most_common(1)
    dtype = {"F32": torch.float32, "F16": torch.float16}.get(usual[0][0] if usual else "", torch.bfloat16)
    key = key_of(remembered_sha256(file.path), name, read_json(configs / name / "config.json"))
    try:
        return cached(
            cache_folder() / _CACHE / key, functools.partial(_convert, file.path, name, index, configs, dtype, base)
        )
    except LookupError:
        if name in layout.prefixes:
            return None
        raise _mismatch(file.path, name, base, "the file has no such weights") from None


def _convert(path: Path, name: str, index: Config, configs: Path, dtype: torch.dtype, base: str, folder: Path) -> None:
    """Convert a component with diffusers' single-file loader. `LookupError` means that the file lacks it."""
    from diffusers import pipelines
    from diffusers.loaders.single_file import load_single_file_sub_model
    from diffusers.loaders.single_file_utils import SingleFileComponentError

    library, class_name = index[name]
    if library not in ("diffusers", "transformers"):
        raise InputError.about(
            "the {name} of {base} is from neither diffusers nor transformers; give another $base", name=name, base=base
        )
    log.info("converting the %s of %s, once", name, path)
    try:
        network = load_single_file_sub_model(
            library, class_name, name, read_tensors(path), pipelines, False, str(configs), torch_dtype=dtype
        )
    except SingleFileComponentError as error:
        raise LookupError from error
    except (KeyError, ValueError, RuntimeError, IndexError) as error:
        raise _mismatch(path, name, base, describe(error)[:300]) from error
    state = network.state_dict()
    if empty := [key for key, tensor in state.items() if tensor.is_meta]:
        raise _mismatch(path, name, base, f"the file lacks {some_of(empty)}")
    write_weights(folder, library, ((key, tensor.clone()) for key, tensor in state.items()))
    copy_file(configs / name / "config.json", folder / "config.json")


def _mismatch(path: Path, name: str, base: str, detail: str) -> InputError:
    return InputError.about(
        "{path} does not fit the {name} of {base} ({detail}); name its base model with $base",
        path=path,
        name=name,
        base=base,
        detail=detail,
    )
