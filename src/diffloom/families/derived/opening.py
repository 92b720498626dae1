"""Checking that a model without a family is a stock text-to-image or text-to-video pipeline, and getting its facts."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import pydantic
import torch
import transformers

from diffloom.errors import InputError, describe
from diffloom.families.derived.derivation import derive
from diffloom.families.derived.facts import Facts
from diffloom.families.derived.trial import HollowModel
from diffloom.io.cache import cached
from diffloom.io.storage import cache_folder, key_of, remembered_sha256
from diffloom.options import ModelChoice
from diffloom.runtime.pipelines import BLOCKS_KEY, build_pipeline, call_defaults, is_modular, text_to_image_blocks
from diffloom.spec import Config, Source
from diffloom.weights.files import files_without_weights
from diffloom.weights.index import components_in
from diffloom.weights.networks import LOADING
from diffloom.weights.single_file import SingleFileLayout

_NEEDED_ARGUMENTS = "prompt", "width", "height", "generator"
_NO_CUSTOM_CODE = "code from a model's folder is never run, so upgrade diffusers or use a stock model"
_CACHE = "derived-v1"
_FACTS = "facts.json"


def _refusal(model: str, index: Config, reason: str) -> InputError:
    return InputError(f"{model} is a {index.get('_class_name')}, {reason}")


def stock_class(model: str, index: Config) -> Any:
    """Return diffusers' class for the pipeline that an index names. Code in a model's folder is refused."""
    name = index.get("_class_name")
    cls = getattr(diffusers, name, None) if isinstance(name, str) else None
    is_pipeline = isinstance(cls, type) and (is_modular(cls) or issubclass(cls, diffusers.DiffusionPipeline))
    blocks = index.get(BLOCKS_KEY) or getattr(cls, "default_blocks_name", None)
    if is_pipeline and is_modular(cls) and not hasattr(getattr(diffusers, str(blocks), None), "init_pipeline"):
        raise _refusal(model, index, f"whose blocks ({blocks}) diffusers does not have; {_NO_CUSTOM_CODE}")
    if not is_pipeline:
        raise _refusal(model, index, f"which diffusers {diffusers.__version__} does not have; {_NO_CUSTOM_CODE}")
    return cls


def stock_layout(choice: ModelChoice, index: Config) -> SingleFileLayout:
    """Return the components that a pipeline needs to generate from a prompt, or refuse one that cannot do that."""
    model = choice.name
    cls = stock_class(model, index)
    if Path(model).is_file():
        raise _refusal(model, index, "which has no family in diffloom to read single files; give a diffusers folder")
    if choice.controlnets:
        raise _refusal(model, index, "which has no family in diffloom to add a ControlNet; leave the ControlNet out")
    names = components_in(index)
    pipeline = build_pipeline(cls, index, {}) if is_modular(cls) else cls
    if lacking := [name for name in _NEEDED_ARGUMENTS if name not in call_defaults(pipeline)]:
        raise _refusal(model, index, f"which takes no {lacking[0]}; give a text-to-image or text-to-video model")
    if is_modular(cls):
        needed = {spec.name for spec in text_to_image_blocks(pipeline).expected_components}
        names = [name for name in names if name in needed]
    return SingleFileLayout(names, {}, lambda name, file: False, {}, ())


def facts_of(source: Source, hollow: Callable[[], HollowModel]) -> Facts:
    """Return the facts about a model from the cache, or derive them. They depend only on its configs."""
    configs = [
        (name, path.name, remembered_sha256(path))
        for name in source.components
        for path in files_without_weights(source.folder_of(name))
        if name not in source.networks or path.name.endswith("config.json")
    ]
    index = {name: entry for name, entry in source.index.items() if name != "_name_or_path"}
    key = key_of(index, configs, diffusers.__version__, transformers.__version__, _own_version())
    adapter = pydantic.TypeAdapter(Facts)

    def write(folder: Path) -> None:
        (folder / _FACTS).write_bytes(adapter.dump_json(_derive_or_refuse(source, hollow)))

    return adapter.validate_json((cached(cache_folder() / _CACHE / key, write) / _FACTS).read_bytes())


@functools.cache
def _own_version() -> list[str]:
    """Return the hashes of the derivation's own code, so that a change to it never meets stale facts."""
    return [remembered_sha256(path) for path in sorted(Path(__file__).parent.glob("*.py"))]


def _derive_or_refuse(source: Source, hollow: Callable[[], HollowModel]) -> Facts:
    name = source.choice.name
    reason = "which has no family in diffloom and cannot be run without one"
    remedy = "give a model that generates from a prompt alone, or add a family for it as docs/extending.md shows"
    with LOADING, torch.random.fork_rng(devices=[]):
        for component in source.components:
            source.class_of(component)
        try:
            model = hollow()
            return derive(model)
        except InputError as error:
            raise _refusal(name, source.index, f"{reason}: {error}") from None
        except Exception as error:
            cause = " ".join(describe(error).split())[:300]
            raise _refusal(name, source.index, f"{reason}: a trial call failed ({cause}); {remedy}") from error
