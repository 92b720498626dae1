"""Building and calling both kinds of stock pipeline in one way: a `DiffusionPipeline` and a `ModularPipeline`."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from diffloom.io.logs import libraries_silenced
from diffloom.runtime.stock import Config, Pipeline
from diffloom.runtime.wrapping import wrap

GUIDANCE = "guidance_scale"
"""The argument for the guidance. diffloom's modular pipelines take it too, and pass it to their guider."""
BLOCKS_KEY = "_blocks_class_name"
"""The key of a modular pipeline's index that names its blocks."""
ON_FROM_PIPE = "_diffloom_on_from_pipe"
"""The attribute for a function that gets each pipeline that `from_pipe` makes of one whose call is wrapped."""
NOT_FINITE = "the model produced values that are not finite; try $dtype fp32, or a lower guidance or LoRA scale"
_CALL = "_diffloom_call"


def is_modular(pipeline: Pipeline) -> bool:
    """Return whether a pipeline, or its class, is a `ModularPipeline`."""
    return hasattr(pipeline, "default_blocks_name")


def is_component(entry: object) -> bool:
    """Return whether a value in a model's index is a component's [library, class], and not a setting."""
    return isinstance(entry, list) and all(item is None or isinstance(item, str) for item in entry)


def build_pipeline(cls: Any, index: Config, components: Mapping[str, object]) -> Pipeline:
    """Build a stock pipeline from loaded components and the settings in a model's index. Other components are None."""
    settings = {name: value for name, value in index.items() if not is_component(value)}
    if is_modular(cls):
        with libraries_silenced():  # diffusers would warn of each guider, every time.
            pipeline = cls(modular_config_dict={BLOCKS_KEY: cls.default_blocks_name} | settings)
            pipeline._blocks = pipeline.blocks  # That is a copy. Some blocks are shared by all pipelines of a class.
            pipeline.update_components(
                **{name: components[name] for name in pipeline.component_names if name in components}
            )
        if _has_guider(pipeline):
            wrap_call(pipeline, functools.partial(_with_guidance, pipeline))
        return pipeline
    modules, options = cls._get_signature_keys(cls)
    taken = {name: component for name, component in components.items() if name in (*modules, *options)}
    stored = {name: settings[name] for name in options if name in settings}
    return cls(**dict.fromkeys(modules) | stored | taken)


def constructor_names(cls: Any, index: Config) -> set[str]:
    """Return the names of the components and settings that a pipeline class can be built with."""
    if is_modular(cls):
        return {*build_pipeline(cls, index, {}).component_names}
    return {name for names in cls._get_signature_keys(cls) for name in names}


def text_to_image_blocks(pipeline: Pipeline) -> Any:
    """Return the blocks of a modular pipeline that run when it is given only a prompt."""
    blocks = pipeline._blocks
    return blocks.get_execution_blocks(prompt=True) if hasattr(blocks, "get_execution_blocks") else blocks


def call_defaults(pipeline: Pipeline) -> dict[str, Any]:
    """Return each argument that a pipeline's call takes, with its default. A classic pipeline's class will do too."""
    if not is_modular(pipeline):
        cls = pipeline if isinstance(pipeline, type) else type(pipeline)
        _, *parameters = inspect.signature(cls.__call__).parameters.values()
        named = (parameter for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD)
        return {
            parameter.name: None if parameter.default is parameter.empty else parameter.default for parameter in named
        }
    # An input has no common default if the workflows disagree on it.
    inputs = [*pipeline._blocks.inputs, *text_to_image_blocks(pipeline).inputs]
    defaults = {declared.name: declared.default for declared in inputs if declared.name}
    return defaults | ({GUIDANCE: _guidance_of(pipeline.guider)} if _has_guider(pipeline) else {})


def _has_guider(pipeline: Pipeline) -> bool:
    """Return whether a modular pipeline takes its guidance from a guider, and not from an input of its own."""
    has_input = any(declared.name == GUIDANCE for declared in pipeline._blocks.inputs)
    return hasattr(getattr(pipeline, "guider", None), GUIDANCE) and not has_input


def guidance_is_off_at(guider: Any) -> float:
    """Return the scale at which a modular pipeline's guider runs only the conditional branch."""
    return 0.0 if getattr(guider, "use_original_formulation", False) else 1.0


def _guidance_of(guider: Any) -> float:
    return guider.guidance_scale if guider._enabled else guidance_is_off_at(guider)


def _with_guidance(pipeline: Pipeline, call: Callable[..., object], /, *args: object, **kwargs: Any) -> object:
    """Call a modular pipeline with a guider for the call's `guidance_scale`. A scale below 1 turns guidance off."""
    scale = kwargs.pop(GUIDANCE, None)
    guider = pipeline.guider
    if scale in (None, _guidance_of(guider)):
        return call(*args, **kwargs)
    with libraries_silenced():
        pipeline.guider = guider.new(guidance_scale=max(scale, guidance_is_off_at(guider)), enabled=True)
    try:
        return call(*args, **kwargs)
    finally:
        pipeline.guider = guider


def blocks_in(blocks: Any) -> Iterator[Any]:
    """Yield a modular pipeline's blocks, and all those within them."""
    yield blocks
    for inner in blocks.sub_blocks.values():
        yield from blocks_in(inner)


def parts_with(pipeline: Pipeline, method: str) -> list[Any]:
    """List the objects that have a method such as `prepare_latents`: a classic pipeline, or a modular one's blocks."""
    parts = blocks_in(pipeline._blocks) if is_modular(pipeline) else [pipeline]
    return [part for part in parts if hasattr(part, method)]


def noise_methods(pipeline: Pipeline) -> list[tuple[Any, str]]:
    """List the methods that sample a pipeline's initial noise, each as its owner and its name, ready to be wrapped.

    In a modular pipeline they are the calls of the blocks that prepare latents, not all of which have that method.
    """
    if not is_modular(pipeline):
        return [(part, "prepare_latents") for part in parts_with(pipeline, "prepare_latents")]
    steps = [block for block in blocks_in(pipeline._blocks) if not block.sub_blocks]
    makers = [block for block in steps if "PrepareLatents" in type(block).__name__ or hasattr(block, "prepare_latents")]
    for block in makers:
        wrap_call(block)
    return [(block, _CALL) for block in makers]


def hide_progress(pipeline: Pipeline) -> None:
    """Turn off a pipeline's own progress bars."""
    for part in parts_with(pipeline, "set_progress_bar_config"):
        part.set_progress_bar_config(disable=True)


def named_arguments(pipeline: Pipeline, args: tuple[object, ...], kwargs: Mapping[str, object]) -> dict[str, Any]:
    """Return all arguments of a pipeline's call by name."""
    _, *names = inspect.signature(type(pipeline).__call__).parameters
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def output_named(output: Any, *names: str) -> Any:
    """Return the first of these results that a pipeline's output or a modular pipeline's state has, or None."""
    return next((value for name in names if (value := getattr(output, name, None)) is not None), None)


def pixels_of(output: Any) -> Any:
    """Return the videos or the images in a pipeline's output, or None if it has neither."""
    return output_named(output, "videos", "frames", "images", "video", "image")


def wrap_call(pipeline: Pipeline, *wrappers: Callable[..., object]) -> None:
    """Put wrappers around one pipeline's calls. That needs a subclass, as Python finds `__call__` on the class."""
    if not hasattr(type(pipeline), _CALL):
        stock: Any = type(pipeline)
        pipeline.__class__ = _wrappable(stock)
    wrap(pipeline, _CALL, *wrappers)


@functools.cache
def _wrappable(stock: Any) -> type:
    """Return a subclass of a stock pipeline class whose call is a method that can be wrapped.

    It keeps the stock name and signature, so that diffusers treats and saves it as the stock class.
    """

    @functools.wraps(stock.__call__)
    def call(self: Pipeline, *args: object, **kwargs: object) -> object:
        return getattr(self, _CALL)(*args, **kwargs)

    def stock_call(self: Pipeline, *args: object, **kwargs: object) -> object:
        return stock.__call__(self, *args, **kwargs)

    def from_pipe(cls: type, pipeline: Pipeline, **kwargs: object) -> Pipeline:
        other = stock.from_pipe(pipeline, **kwargs)
        if adopt := vars(pipeline).get(ON_FROM_PIPE):
            adopt(other)
        return other

    def reduce(self: Pipeline, protocol: int) -> tuple[object, ...]:
        return _empty_pipeline, (stock,), vars(self)

    members: dict[str, Any] = {"__call__": call, _CALL: stock_call, "__reduce_ex__": reduce}
    if hasattr(stock, "from_pipe"):
        members["from_pipe"] = classmethod(from_pipe)
    return type(stock.__name__, (stock,), members | {"__module__": stock.__module__, "__doc__": stock.__doc__})


def _empty_pipeline(stock: type) -> object:
    """Return a blank instance of the subclass for pickle to fill in, since pickle cannot find the subclass by name."""
    return object.__new__(_wrappable(stock))
