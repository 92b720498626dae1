"""Finding and reading an adapter file, and keeping only the networks, expert and rank that the user asked for."""

from dataclasses import replace
from pathlib import Path

from diffloom.errors import InputError
from diffloom.io import hub
from diffloom.io.logs import log
from diffloom.layers.adapters.base import Update
from diffloom.layers.adapters.dora import Dora
from diffloom.layers.adapters.lora import LowRank
from diffloom.loras.choice import AdapterChoice, Portion
from diffloom.loras.experts import BOTH, EXPERT_KEY, EXPERTS, expert_of_adapter
from diffloom.loras.saved import ADAPTER_NAME, is_run, saved_adapters
from diffloom.weights.adapter_parsing import parse_adapter, read_peft_config
from diffloom.weights.adapter_target import (
    Adapter,
    AdapterTarget,
)
from diffloom.weights.files import read_header, read_tensors


def adapter_file(name: str) -> Path:
    """Return the adapter file for a file's path, a run's folder, a peft folder or a Hub id, fetching it if needed."""
    path = Path(name)
    if not path.is_dir():
        return path if path.exists() else hub.fetch_adapter(name, ADAPTER_NAME)
    for candidate in (ADAPTER_NAME, "adapter_model.safetensors"):
        if (path / candidate).is_file():
            return path / candidate
    if is_run(path) and (steps := saved_adapters(path)):
        raise InputError(f"the run {path} has not finished; name a saved step, as in {path}@{max(steps)}")
    raise InputError(f"the folder {path} holds no {ADAPTER_NAME}; give the LoRA's file")


def read_adapter(choice: AdapterChoice, target: AdapterTarget) -> Adapter:
    """Read an adapter for a model, at the user's scale and with only the networks, expert and rank that they chose."""
    path = adapter_file(choice.path)
    adapter = read_as_stored(path, target, choice.scale, choice.version)
    portion = choice.portion
    if portion.expert is None and names_no_expert(adapter, target):
        portion = replace(portion, expert=expert_of_file(path, choice.version))
    adapter = portion_of(adapter, portion, target, path.name)
    for updates in adapter.values():
        for update in updates.values():
            update.rounds_to_nearest = choice.version == 1
    return adapter


def read_as_stored(path: Path, target: AdapterTarget, scale: float = 1.0, version: int | None = None) -> Adapter:
    """Read a whole adapter file into updates of a model's parameters.

    If its header names one of two expert denoisers, the other gets an empty entry.
    """
    header = read_header(path).metadata
    tensors = read_tensors(path)
    if version == 1:
        tensors = {key: tensor for key, tensor in tensors.items() if not key.endswith(".diff_m")}
    adapter = parse_adapter(str(path), tensors, read_peft_config(path, header), target, scale)
    if names_no_expert(adapter, target) and header.get(EXPERT_KEY) in EXPERTS:
        denoiser = target.denoisers[EXPERTS.index(header[EXPERT_KEY])]
        return adapter | {name: {} for name in target.denoisers} | {denoiser: adapter[target.denoisers[0]]}
    return adapter


def names_no_expert(adapter: Adapter, target: AdapterTarget) -> bool:
    """Return whether the model has two expert denoisers, and the adapter's keys do not say which one they change."""
    first, *others = target.denoisers
    return bool(others) and first in adapter and others[0] not in adapter


def expert_of_file(path: Path, version: int | None = None) -> str | None:
    """Return the expert, `high` or `low`, that an adapter file's header or name says it is for, or else None."""
    return expert_of_adapter(path, read_header(path).metadata, version)


def portion_of(adapter: Adapter, portion: Portion, target: AdapterTarget, name: str) -> Adapter:
    """Return an adapter reduced to the networks, the expert and the rank that `portion` asks for."""
    return {
        component: {key: _truncated(update, portion.rank) for key, update in updates.items()}
        for component, updates in _for_expert(adapter, portion.expert, target, name).items()
        if portion.networks in (None, "denoiser" if component in target.denoisers else "text")
    }


def _truncated(update: Update, rank: int | None) -> Update:
    """Return a LoRA or DoRA update cut to its first `rank` components. Other kinds stay as they are."""
    if isinstance(update, Dora):
        return replace(update, direction=_truncated(update.direction, rank))
    if rank is None or not isinstance(update, LowRank):
        return update
    return replace(update, down=update.down[:rank], up=update.up[:, :rank].contiguous())


def _for_expert(adapter: Adapter, expert: str | None, target: AdapterTarget, name: str) -> Adapter:
    """Return an adapter with its updates assigned to the model's high-noise or low-noise denoiser, as `expert` says.

    Without `expert`, an adapter whose keys name neither denoiser is applied to both.
    """
    first, *others = target.denoisers
    if not others:
        if expert:
            raise InputError(f"this {target.title} model has only one denoiser; leave out @{expert} after {name}")
        return adapter
    expert = None if expert == BOTH else expert
    if names_no_expert(adapter, target):
        adapter = adapter | {others[0]: adapter[first]}
        log.info("%s adapts %s", name, f"the expert for {expert} noise" if expert else "both experts")
    if expert and not adapter.get(target.denoisers[EXPERTS.index(expert)]):
        raise InputError(f"the LoRA {name} has nothing for the expert for {expert} noise; leave out @{expert}")
    other_expert = expert and target.denoisers[1 - EXPERTS.index(expert)]
    return {component: updates for component, updates in adapter.items() if updates and component != other_expert}
