"""Trial calls of a stock pipeline whose networks have no weights. They need only a model's configs and tokenizers."""

import copy
import functools
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image

from diffloom.io.logs import libraries_silenced
from diffloom.runtime.hollow import make_hollow
from diffloom.runtime.pipelines import build_pipeline, call_defaults, hide_progress, is_modular
from diffloom.runtime.wrapping import wrap_present, wrapped
from diffloom.spec import Network, Pipeline, Source
from diffloom.weights.networks import empty_network

PROMPT = "a red fox in deep snow"
ENTRIES = "forward", "encode", "decode"
"""The methods through which a pipeline usually runs a network."""
RESOLVED = "width", "height", "num_frames", "num_inference_steps"
FOR_TWO_STEPS = "intermediate_timesteps"
"""An argument whose default fits only two steps, and which must be None for any other number."""

Watcher = Callable[[str, str, Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]
"""`(network_name, method, run, args, kwargs)`: Call `run`, which runs a network's method, and return its result."""


class StopTrial(BaseException):
    """Raised to end a trial call early. No pipeline catches it."""


@dataclass(frozen=True)
class Conventions:
    """How a stock pipeline must be called."""

    control_argument: str | None = None
    """The argument for a control image, if the pipeline cannot generate without one."""
    fixed_arguments: tuple[tuple[str, bool], ...] = ()


class HollowModel:
    """A model's stock pipeline with hollow networks, which can be called to see what it would do."""

    def __init__(self, source: Source, cls: Any) -> None:
        self.networks: dict[str, Network] = {name: empty_network(source, name) for name in source.networks}
        for network in self.networks.values():
            make_hollow(network)
            wrap_present(network, ["generate"], _generate_briefly)
        self.helpers = {name: source.load_helper(name) for name in source.components if name not in self.networks}
        self.schedulers = [name for name, helper in self.helpers.items() if hasattr(helper, "set_timesteps")]
        self._source = source
        self._class = cls
        self._lock = threading.Lock()
        with _quietly():
            self.defaults = call_defaults(self.pipeline())
        """Each argument of the pipeline's call, with its default."""

    def pipeline(self) -> Pipeline:
        """Build a new pipeline with its own schedulers, since a trial that is cut short leaves them in any state."""
        schedulers = {name: copy.deepcopy(self.helpers[name]) for name in self.schedulers}
        pipeline = build_pipeline(self._class, self._source.index, self.networks | self.helpers | schedulers)
        hide_progress(pipeline)
        return pipeline

    @property
    def per_step_arguments(self) -> list[str]:
        """The arguments whose default has a value for each of the default steps, such as a guidance schedule."""
        steps = self.defaults.get("num_inference_steps")
        lists = {name: value for name, value in self.defaults.items() if isinstance(value, list | tuple)}
        return [name for name, values in lists.items() if len(values) == steps and "guidance" in name]

    def arguments(
        self, conventions: Conventions, size: tuple[int, int] | None, frames: int | None, steps: int | None
    ) -> dict[str, Any]:
        """Return the arguments of a trial call. None leaves a setting to the pipeline."""
        arguments: dict[str, Any] = dict(conventions.fixed_arguments)
        if size:
            arguments |= {"width": size[0], "height": size[1]}
        if frames:
            arguments["num_frames"] = frames
        if steps:
            arguments |= {name: steps for name in self.defaults if name.endswith("num_inference_steps")}
            arguments |= {name: [self.defaults[name][0]] * steps for name in self.per_step_arguments}
        if steps not in (None, 2) and FOR_TWO_STEPS in self.defaults:
            arguments[FOR_TWO_STEPS] = None
        if conventions.control_argument:
            arguments[conventions.control_argument] = Image.new("RGB", size or (1024, 1024))
        return arguments

    def call(self, arguments: Mapping[str, object], watch: Watcher) -> Any:
        """Call the pipeline and return its output. `watch` is wrapped around each run of a network."""
        with self._lock, _quietly(), torch.no_grad(), ExitStack() as stack:
            pipeline = self.pipeline()
            for name, network in self.networks.items():
                running: list[str] = []
                for label, owner, method in _entries(network):
                    stack.enter_context(wrapped(owner, method, functools.partial(_enter, watch, running, name, label)))
            generator = torch.Generator("cpu").manual_seed(0)
            return pipeline(**{"prompt": PROMPT, "generator": generator, "output_type": "pil", **arguments})

    def resolve(self, arguments: Mapping[str, object], denoiser: str, *, runs_it: bool = False) -> dict[str, int]:
        """Return the size, frames and steps that the pipeline has settled on by the time it first runs the denoiser.

        With `runs_it`, the denoiser then runs once, so that it can refuse them too.
        """

        def stop_at_denoiser(name: str, method: str, run: Callable[[], Any], *_: object) -> Any:
            if name != denoiser:
                return run()
            if runs_it:
                run()
            raise StopTrial

        resolved: dict[str, int] = {}
        try:
            self.call(arguments, stop_at_denoiser)
        except StopTrial as stop:
            for frame, _ in traceback.walk_tb(stop.__traceback__):
                variables = _variables_of_call(frame.f_code.co_name, frame.f_locals)
                resolved |= {name: variables[name] for name in RESOLVED if type(variables.get(name)) is int}
        return resolved


def _generate_briefly(generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Let a hollow language model generate two tokens, and pad the rest. All of its tokens would be 0 anyway."""
    skipped = (kwargs.get("max_new_tokens") or 0) - 2
    if skipped <= 0 or kwargs.get("return_dict_in_generate"):
        return generate(*args, **kwargs)
    return F.pad(generate(*args, **kwargs | {"max_new_tokens": 2}), (0, skipped))


def _entries(network: Network) -> Iterator[tuple[str, Network, str]]:
    """Yield each method through which a pipeline may run a network: its label, its owner and its name.

    A pipeline may also call the model inside a transformers model, such as a language model without its head.
    """
    for method in ENTRIES:
        if hasattr(network, method):
            yield method, network, method
    if hasattr(network, "generate"):
        yield "generate", network, "generate"
    for path, module in network.named_modules():
        if path and hasattr(module, "config_class"):
            yield f"{path}.forward", module, "forward"


def _enter(
    watch: Watcher, running: list[str], name: str, method: str, stock: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Pass a run of a network's method to the watcher, unless the network itself has called the method."""
    if running:
        return stock(*args, **kwargs)
    running.append(method)
    try:
        return watch(name, method, functools.partial(stock, *args, **kwargs), args, kwargs)
    finally:
        running.clear()


def _variables_of_call(function: str, variables: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a classic pipeline's local variables or a modular pipeline's state, if a frame is the pipeline's call."""
    pipeline = variables.get("self")
    if function != "__call__" or not hasattr(pipeline, "components"):
        return {}
    return getattr(variables.get("state"), "values", {}) if is_modular(pipeline) else variables


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the libraries' warnings about a trial call. The real call repeats those that concern it."""
    with warnings.catch_warnings(action="ignore"), libraries_silenced():
        yield
