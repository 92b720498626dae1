"""Building the spec of a model that has no family from the facts that were derived about it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

from torch import Tensor
from torch.utils._pytree import tree_leaves

from diffloom import spec
from diffloom.errors import DiffloomError
from diffloom.families.derived.dataflow import BlockFacts
from diffloom.families.derived.facts import Facts
from diffloom.families.derived.interface import stock_interface
from diffloom.families.derived.opening import facts_of, stock_class
from diffloom.families.derived.recording import arguments_by_key
from diffloom.families.derived.settings import StockSettings
from diffloom.families.derived.trial import HollowModel
from diffloom.runtime import calls
from diffloom.runtime.pipelines import NOT_FINITE
from diffloom.runtime.wrapping import wrap
from diffloom.spec.parts.encoders import clip_encoder
from diffloom.spec.pipelines import READS_CONTROL
from diffloom.spec.structure import repeated_blocks
from diffloom.split.stages import count_weights
from diffloom.weights.source import CONTROLNET

_NO_LIMIT = 10**9
_TUNED_CLASSES = "AutoencoderKL", "AutoencoderKLFlux2"
"""The networks with convolutions whose code is known to work with diffloom's faster layers and weight layout."""


@dataclass(frozen=True, kw_only=True, eq=False)
class DerivedSpec(spec.ModelSpec):
    """The spec of one model that has no family. Its pipeline and denoiser run as they are, one image at a time."""

    is_derived: ClassVar[bool] = True
    source: spec.Source
    facts: Facts
    hollow: Callable[[], HollowModel]
    """Returns the model without weights, on which further trial calls can be made."""

    def __reduce__(self) -> Any:
        return derived_spec, (self.source,)

    @property
    def required(self) -> list[str]:
        return [self.denoiser.name]

    @property
    def lacks(self) -> str:
        """One line that says what the model cannot do without a family."""
        splits = [
            axis for axis in ("cfg", "stages", "sequence", "tensor") if axis not in self.denoiser.parallelism.axes
        ]
        return (
            f"{self.title} has no family in diffloom, so it lacks training, input images, batching, other schedulers, "
            f"previews, the step cache, and the {', '.join(splits[:-1])} and {splits[-1]} splits"
        )


@dataclass(frozen=True, kw_only=True)
class _StockParallelism(spec.Parallelism):
    has_stages: bool

    @property
    def axes(self) -> tuple[str, ...]:
        return ("data", "stages") if self.has_stages else ("data",)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Network(spec.ComponentSpec):
    """A network of which only its repeated blocks are known."""

    def streamed_blocks(self, network: spec.Network) -> list[str]:
        return repeated_blocks(network)


@dataclass(frozen=True, kw_only=True, eq=False)
class _TextEncoder(spec.TextEncoderSpec):
    def streamed_blocks(self, network: spec.Network) -> list[str]:
        unread = self.unread_prefixes(network, {})
        return [path for path in repeated_blocks(network) if not f"{path}.".startswith(unread)]


@dataclass(frozen=True, kw_only=True, eq=False)
class _ReplicatedTextEncoder(_TextEncoder):
    """A text encoder whose parts the pipeline calls directly, so that every rank must hold it."""

    on_lead = ()  # type: ignore[assignment]


@dataclass(frozen=True, kw_only=True, eq=False)
class _ReplicatedAutoencoder(spec.AutoencoderSpec):
    """An autoencoder whose parts the pipeline calls directly, so that every rank must hold it."""

    on_lead = ()  # type: ignore[assignment]


def derived_spec(source: spec.Source) -> DerivedSpec:
    """Derive the spec of a model that has no family, or refuse the model. This needs no weights."""
    cls = stock_class(source.choice.name, source.index)
    hollow = functools.cache(functools.partial(HollowModel, source, cls))
    facts = facts_of(source, hollow)
    settings = StockSettings(cls.__name__, facts, hollow)
    sample_rate = facts.output.sample_rate
    tasks = {"text": cls.__name__}
    classes = {source.index[CONTROLNET][1] if source.controlnets else "": tasks}
    if facts.conventions.control_argument and not source.controlnets:
        classes[READS_CONTROL] = tasks
    return DerivedSpec(
        title=cls.__name__,
        components=_components(source, facts),
        pipelines=spec.PipelineSpec(
            classes=classes,
            call_names=settings.call_names,
            fixed_arguments=dict(facts.conventions.fixed_arguments),
            more_arguments=settings.more_arguments,
            embeds=_needs_a_family,
            sample_rate=(lambda pipeline, output: sample_rate or 0) if sample_rate else None,
            defaults=settings.defaults,
            adjust=settings.adjust,
            ignores_guidance=lambda source: not settings.takes_guidance and "guider" not in source.components,
            unbatched_tasks=("text",),
        ),
        adapters=spec.AdapterSpec(recognises=lambda shapes: False, kohya_uses_original_names=False),
        latent_space=lambda source: _latent_space(facts),
        tiny_pipeline=_needs_a_family,
        untuned=[name for name in facts.networks if source.class_of(name).__name__ not in _TUNED_CLASSES],
        why_no_onnx="it has no family in diffloom",
        source=source,
        facts=facts,
        hollow=hollow,
    )


def _needs_a_family(*args: object, **kwargs: object) -> NoReturn:
    raise DiffloomError("this model has no family in diffloom, which this needs; see docs/extending.md")


def _latent_space(facts: Facts) -> spec.LatentSpace:
    output = facts.output
    return spec.LatentSpace(
        channels=0,
        factor=output.factor,
        stride=output.multiple,
        multiple=output.multiple,
        native_side=math.isqrt(math.prod(output.size)),
        temporal_factor=output.temporal_factor,
        native_frames=output.frames or 1,
        fps=output.fps,
        native_size=output.size,
    )


def _components(source: spec.Source, facts: Facts) -> tuple[spec.ComponentSpec, ...]:
    specs: list[spec.ComponentSpec] = [_denoiser(facts, name) for name in facts.denoiser.names]
    specs += [_text_encoder(source, facts, name) for name in facts.text_encoders]
    if facts.autoencoder:
        specs.append(_autoencoder(facts, facts.autoencoder))
    if "safety_checker" in facts.networks:
        specs.append(spec.CheckerSpec(name="safety_checker", verdicts="nsfw_content_detected"))
    described = {component.name for component in specs}
    others = (name for name in facts.networks if name not in described)
    return *specs, *(_Network(name=name, read_directly=facts.networks[name].read_directly) for name in others)


def _denoiser(facts: Facts, name: str) -> spec.DenoiserSpec:
    denoiser = facts.denoiser
    is_first = name == denoiser.names[0]
    read_directly = {path for other in denoiser.names for path in facts.networks[other].read_directly}

    def smallest_blocks(network: spec.Network) -> list[spec.Network]:
        paths = [block.path for block in denoiser.blocks] or repeated_blocks(network)
        return list(map(network.get_submodule, paths))

    return spec.DenoiserSpec(
        name=name,
        adapter_prefixes=spec.DenoiserSpec.adapter_prefixes if is_first else (f"lora_{name}_",),
        interface=stock_interface(denoiser.latents, denoiser.branches, denoiser.by_entry),
        predict=_needs_a_family,
        blank_call=_needs_a_family,
        lora_targets=(),
        divide=None,
        blocks=lambda network: [_block(network, block) for block in denoiser.blocks],
        smallest_blocks=smallest_blocks,
        read_directly=read_directly,
        tune=_refuse_non_finite("forward") if facts.autoencoder is None else lambda network, index: None,
        parallelism=_StockParallelism(most_heads=lambda network: 1, has_stages=len(denoiser.blocks) > 1),
        tuning=spec.Tuning(set_attention=lambda network, group, kernel: None, read_together=lambda module: []),
    )


def _block(network: spec.Network, facts: BlockFacts) -> spec.Block:
    cost = count_weights(network.get_submodule(facts.path))
    return spec.Block(facts.path, cost, functools.partial(_stand_in, facts.outputs), skips_to=facts.readers)


def _stand_in(keys: str | tuple[str | None, ...], block: spec.Network, /, *args: object, **kwargs: object) -> Any:
    given = arguments_by_key(args, kwargs)
    return given[keys] if isinstance(keys, str) else tuple(key and given[key] for key in keys)


def _text_encoder(source: spec.Source, facts: Facts, name: str) -> spec.TextEncoderSpec:
    network = facts.networks[name]
    text = facts.text_encoders[name]
    number = name.removeprefix("text_encoder").lstrip("_") or "1"
    prefixes = (f"lora_te{number}_", "lora_te_") if number == "1" else (f"lora_te{number}_",)
    is_clip = source.class_of(name).__name__.startswith("CLIPText")
    spellings: Any = {"spellings": clip_encoder(prefixes, encode=_needs_a_family).spellings} if is_clip else {}
    return (_TextEncoder if network.runs_through_entries else _ReplicatedTextEncoder)(
        name=name,
        tokenizer=text.tokenizer,
        adapter_prefixes=prefixes,
        encode=_needs_a_family,
        most_tokens=text.room or _NO_LIMIT,
        count_tokens=lambda tokenizer, prompt: len(tokenizer.encode(prompt, add_special_tokens=False, verbose=False)),
        read_directly=network.read_directly,
        unread=lambda encoder, index: list(network.unread),
        **spellings,
    )


def _autoencoder(facts: Facts, name: str) -> spec.AutoencoderSpec:
    network = facts.networks[name]
    return (spec.AutoencoderSpec if network.runs_through_entries else _ReplicatedAutoencoder)(
        name=name,
        stream="video" if facts.output.frames else "image",
        encode=_needs_a_family,
        channels=lambda config: 0,
        read_directly=network.read_directly,
        tune=_refuse_non_finite("decode"),
    )


def _refuse_non_finite(method: str) -> Callable[[spec.Network, spec.Config], None]:
    """Return a `tune` that checks a method's result. The pipeline would turn NaN into black pixels."""
    return lambda network, index: wrap(network, method, _check_finite)


def _check_finite(method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    result = method(*args, **kwargs)
    tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
    if calls.in_declared_call() and not all(tensor.isfinite().all() for tensor in tensors):
        raise DiffloomError.about(NOT_FINITE)
    return result
