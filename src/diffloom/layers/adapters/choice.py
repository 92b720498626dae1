"""The active adapters and their scales, which each thread chooses separately.

peft keeps them in attributes of its layers, which all threads share. Here those attributes are per-thread properties.
A thread that has never chosen follows the main thread, or the first thread that chose if the main one has not.
"""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from diffloom.layers.adapters.scales import scales_for_entries
from diffloom.runtime import calls

Scales = Iterator[tuple[str, float, Sequence[float] | Tensor]]
"""For each active adapter: its name, its scale, and extra factors by prompt or batch entry. One factor means all."""


@dataclass
class Choice:
    """The active adapters and their scales that one thread has chosen for one layer."""

    active: str | list[str] = field(default_factory=list)
    is_disabled: bool = False
    scaling: dict[str, float] = field(default_factory=dict)
    by_prompt: dict[str, tuple[float, ...]] = field(default_factory=dict)

    def copy(self) -> "Choice":
        return replace(self, scaling=dict(self.scaling), by_prompt=dict(self.by_prompt))


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.choices: dict[str, Choice] | None = None
        """The thread's own choices by layer path, or None until it first chooses."""
        self.overrides: dict[str, list[Choice]] = {}
        """For each layer path, a stack of temporary choices, such as the one that a call's LoRA `scale` makes."""


class Choices:
    """Every thread's choice of adapters for each layer of one model. Layers are identified by their paths."""

    def __init__(self) -> None:
        self._default: dict[str, Choice] | None = None
        self._thread = _ThreadState()

    def __getstate__(self) -> dict[str, Any]:
        """Give a copy of the model the choices that the copying thread sees."""
        return {"default": self._visible()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._default = state["default"]
        self._thread = _ThreadState()

    def _visible(self) -> dict[str, Choice]:
        own = self._thread.choices
        return (self._default or {}) if own is None else own

    def read(self, path: str) -> Choice:
        """Return the choice of adapters that applies to a layer in the calling thread. Do not modify it."""
        if overrides := self._thread.overrides.get(path):
            return overrides[-1]
        return self._visible().get(path) or Choice()

    def edit(self, path: str) -> Choice:
        """Return the calling thread's own, modifiable choice for a layer. It starts as a copy of the default one."""
        thread = self._thread
        if thread.choices is None:
            thread.choices = {name: choice.copy() for name, choice in list(self._visible().items())}
            if self._default is None or threading.current_thread() is threading.main_thread():
                self._default = thread.choices
        thread.overrides.pop(path, None)
        return thread.choices.setdefault(path, Choice())

    def push(self, path: str, choice: Choice) -> None:
        """Override a layer's choice of adapters in the calling thread, until `pop` or `edit` is called."""
        self._thread.overrides.setdefault(path, []).append(choice)

    def pop(self, path: str) -> None:
        if overrides := self._thread.overrides.get(path):
            overrides.pop()


class ChosenByThread(BaseTunerLayer):
    """A peft layer whose active adapters and scales are kept per thread, in a `Choices` object."""

    choices: Choices
    path: str
    r: dict[str, int]
    lora_alpha: dict[str, int]
    use_rslora: dict[str, bool]

    @property
    def _active_adapter(self) -> str | list[str]:
        return self.choices.read(self.path).active

    @_active_adapter.setter
    def _active_adapter(self, names: str | list[str]) -> None:
        choice = self.choices.edit(self.path)
        choice.active = names if isinstance(names, str) else list(names)
        for name in self.r:  # An adapter that another thread has loaded has no scale in this one yet.
            choice.scaling.setdefault(name, self._alpha_scale(name))

    @property
    def _disable_adapters(self) -> bool:
        return self.choices.read(self.path).is_disabled

    @_disable_adapters.setter
    def _disable_adapters(self, is_disabled: bool) -> None:
        self.choices.edit(self.path).is_disabled = is_disabled

    @property
    def scaling(self) -> dict[str, float]:
        return self.choices.read(self.path).scaling

    @property
    def row_scales(self) -> dict[str, tuple[float, ...]]:
        """The scales of those adapters that were given one scale for each prompt."""
        return self.choices.read(self.path).by_prompt

    def _alpha_scale(self, name: str) -> float:
        return self.lora_alpha[name] / (self.r[name] ** 0.5 if self.use_rslora.get(name) else self.r[name])

    def set_scale(self, adapter: str, scale: Any) -> None:
        """Set an adapter's scale, which may be a list with one number for each prompt."""
        choice = self.choices.edit(self.path)
        choice.by_prompt.pop(adapter, None)
        if adapter not in self.r:
            return
        if isinstance(scale, list | tuple):
            choice.by_prompt[adapter] = tuple(map(float, scale))
            scale = 1.0
        choice.scaling[adapter] = scale * self._alpha_scale(adapter)

    def scale_layer(self, scale: float) -> None:
        """Multiply the active adapters' scales until `unscale_layer`. diffusers does this around each call."""
        scaled = self.choices.read(self.path).copy()
        for name in scaled.scaling.keys() & set(self.active_adapters):
            scaled.scaling[name] *= scale
        self.choices.push(self.path, scaled)

    def unscale_layer(self, scale: float | None = None) -> None:
        """Undo `scale_layer`. Without a `scale`, reset the active adapters' scales to 1, as peft does."""
        if scale is not None:
            self.choices.pop(self.path)
            return
        for name in self.active_adapters:
            self.set_scale(name, 1.0)

    def scales_by_prompt(self) -> Scales:
        """Yield each active adapter's name, its scale, and its extra multiplier for each prompt.

        Adapters that were chosen for the current pipeline call override those that the thread has chosen.
        """
        by_call = None
        if call := calls.current():
            by_call = call.adapters if call.device_scales is None else call.device_scales
        if by_call is not None:
            yield from ((name, self._alpha_scale(name), factors) for name, factors in by_call.items() if name in self.r)
            return
        choice = self.choices.read(self.path)
        for name in self.active_adapters:
            if name in self.r and name in choice.scaling:
                yield name, choice.scaling[name], choice.by_prompt.get(name, (1.0,))

    def scales_by_entry(self, batch_size: int) -> Scales:
        """Yield each active adapter's name, its scale, and its extra multiplier for each batch entry.

        An adapter counts as active if it is so for any entry.
        """
        for name, scale, factors in self.scales_by_prompt():
            if isinstance(factors, Tensor):  # A layer whose batch is not the call's gets one scale for all entries.
                yield name, scale, factors[: batch_size if batch_size == len(factors) else 1]
                continue
            by_entry = factors if len(factors) == 1 else scales_for_entries(name, factors, batch_size, calls.current())
            if any(by_entry):
                yield name, scale, by_entry if len(set(by_entry)) > 1 else by_entry[:1]
