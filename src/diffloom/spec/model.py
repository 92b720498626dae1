"""The description of a whole model family: its components, latent streams, noise schedule, LoRA files and presets."""

import functools
import pkgutil
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, TypeVar

import torch

from diffloom.runtime.interface import LatentSpace
from diffloom.runtime.stock import Config, Pipeline, Shapes
from diffloom.spec.components import (
    AutoencoderSpec,
    CheckerSpec,
    ComponentSpec,
    ControlNetSpec,
    ImageEncoderSpec,
    PromptUpsamplerSpec,
    StreamSpace,
    TextEncoderSpec,
)
from diffloom.spec.denoiser import DenoiserSpec
from diffloom.spec.parts.autoencoders import SHIFTED_VAE
from diffloom.spec.pipelines import PipelineSpec
from diffloom.weights.few_step_settings import FewStepSettings
from diffloom.weights.loose import LooseFile
from diffloom.weights.single_file import SingleFileLayout
from diffloom.weights.source import CONTROLNET, SCHEDULER, Source

Role = TypeVar("Role", bound=ComponentSpec)


def fixed_shift(scheduler: Config, latents: torch.Size) -> float:
    """Return the shift in a flow scheduler's config, which is the same for every image size."""
    return float(scheduler.get("flow_shift", scheduler.get("shift", 1.0)))


@dataclass(frozen=True, kw_only=True)
class Flow:
    """The noise schedule of a rectified-flow model."""

    shift: Callable[[Config, torch.Size], float] = fixed_shift
    """`(scheduler_config, latents_shape)`: Return how far the pipeline shifts σ towards pure noise."""
    authors_shift: Callable[[Source], float | None] = lambda source: None
    """`(source)`: Return the shift that the model's authors use, if its scheduler's config is known to be wrong."""
    shifts_by_size: bool = False
    """Whether the pipeline always passes its scheduler a shift (`mu`) that it computes from the image's size."""
    training_shift: float | Literal["flux", "qwen", "krea"] | None = None
    """The default of training's `timesteps.shift`. Set it if the pipeline's shift would undertrain low noise levels."""


@dataclass(frozen=True, kw_only=True)
class AdapterSpec:
    """How the files of a family's LoRAs and other adapters are recognised, read and labelled."""

    recognises: Callable[[Shapes], bool]
    """`(shapes)`: Return whether a LoRA file with these keys is for this family. Their dots have become underscores."""
    extra_layers: str = r"text_projection|position_ids|logit_scale"
    """A regular expression for the layers that are skipped if a LoRA changes them but this model does not have them."""
    kohya_uses_original_names: bool = True
    """Whether kohya's LoRA files name the denoiser's layers as the authors' code does, and not as diffusers does."""
    architecture: Callable[[Source], str] | None = None
    """`(source)`: Return the `modelspec.architecture` that other trainers write in a LoRA. The default is the title."""
    kohya_header: Callable[[Source], dict[str, str]] = lambda source: {}
    """`(source)`: Return the metadata that tells A1111 a saved LoRA's family. It hides the LoRAs of other families."""
    input_layer: str | None = None
    """The name of the input layer, if some variants widen it to take a mask or a control image beside the latents."""
    widened_by: Callable[[Config, Shapes], Config] = lambda denoiser, shapes: {}
    """`(denoiser_config, shapes)`: Return the changes to the config that a LoRA needs if it widens `input_layer`."""


@dataclass(frozen=True, kw_only=True)
class Preset:
    """How to recognise one kind of few-step checkpoint or LoRA, and the settings that it needs.

    The first of a family's presets that matches a file applies. `checkpoints` and `loras` list phrases of file names,
    which match in any letter case and with any separators. `...` stands for any words. A phrase that ends in `+ Nstep`
    also needs a number of steps anywhere in the name, and one that ends in `+ 4step` needs that number.
    """

    name: str
    """The name by which users choose the preset."""
    settings: FewStepSettings
    """The default settings for a matching model. A number of steps in the file's name replaces the one here."""
    checkpoints: tuple[str, ...] = ()
    """The phrases by which a checkpoint's name matches the preset."""
    loras: tuple[str, ...] = ()
    """The phrases by which a LoRA's name matches the preset."""
    shows_in_configs: Callable[[Source], bool] | None = None
    """`(source)`: Return whether a model's configs show that it needs this preset, whatever its name."""
    lora_scale: float | None = None
    """The scale that a matching LoRA gets if the user gives none."""


@dataclass(frozen=True)
class LatentSpec:
    """One stream of latents that a model generates, such as its video or its audio."""

    autoencoder: str
    """The component name of the autoencoder that encodes and decodes the stream."""
    latent_space: Callable[[Source], StreamSpace]
    """`(source)`: Return the sizes of the stream's latents, from one model's configs."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelSpec:
    """The description of a family of models, with all that diffloom needs to generate, train and serve with them."""

    is_derived: ClassVar[bool] = False
    """Whether the spec was derived for one model that has no family."""

    title: str
    """The family's name in messages, such as "FLUX.1". No other family may have the same."""
    components: tuple[ComponentSpec, ...]
    """Every network that a model of the family may have: at least a denoiser, a text encoder and an autoencoder.

    List the denoisers in the order in which they run, and the image's or video's autoencoder before any other.
    """
    pipelines: PipelineSpec
    """The family's stock diffusers pipelines, and how they are called."""
    adapters: AdapterSpec
    """How the family's LoRA files are recognised and labelled."""
    latent_space: Callable[[Source], LatentSpace]
    """`(source)`: Return the sizes of the latents of the main stream, the image or video, from one model's configs."""
    flow: Flow | None = None
    """The noise schedule of a rectified-flow model. None means a model that predicts noise or v."""
    presets: tuple[Preset, ...] = ()
    """The presets for the family's few-step checkpoints and LoRAs."""
    tiny_pipeline: Callable[[], Pipeline]
    """`()`: Build the stock pipeline at a tiny size with random weights, for `diffloom doctor` and the tests."""
    base_of: Callable[[Shapes, str], str | None] = lambda shapes, name: None
    """`(shapes, file_name)`: Return the Hub id of the model whose configs suit a single-file checkpoint.

    Return None if the file is not of this family, or if diffusers recognises it correctly.
    """
    helpers: Mapping[str, Callable[[Source], object]] = field(default_factory=dict)
    """Loaders, by component name, for further components without weights, or those that their class cannot load."""
    unlisted: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The [library, class] of each optional network that has a subfolder, but that the model's index does not list.

    The pipeline gets it as an attribute.
    """
    left_out: Collection[str] = ()
    """The optional components that diffloom never uses, and so neither downloads nor loads."""
    tuned_layers: Mapping[type, type] = field(default_factory=dict)
    """For each class of stock module, a faster subclass that replaces it on a CPU."""
    untuned: Collection[str] = ()
    """The networks in which only linear layers are made faster, since their code may rely on stock memory layouts."""
    why_no_onnx: str | None = None
    """The reason, for the user, why the denoiser cannot be exported to ONNX. None means that it can be."""

    licence: str | None = None
    """How the licence of the published weights restricts their use, for the manual. None means that it does not."""

    def __post_init__(self) -> None:
        autoencoders = self.with_role(AutoencoderSpec)
        if len(self.streams) < len(autoencoders) or any(spec.latent_space for spec in autoencoders[:1]):
            raise ValueError(
                f"each autoencoder of {self.title} after the first needs a stream and a latent_space of its own; "
                "give the first one's latent_space to the ModelSpec"
            )

    def __reduce__(self) -> tuple[Callable[[str], "ModelSpec"], tuple[str]]:
        """Copy and pickle a family as a reference to its title, since its lambdas cannot be pickled."""
        return _family_titled, (self.title,)

    def component(self, name: str) -> ComponentSpec:
        """Return the spec of the component with this name, or a plain one if the family does not describe it."""
        wanted = CONTROLNET if name.startswith(CONTROLNET) else name
        return next((spec for spec in self.components if spec.name == wanted), None) or ComponentSpec(name=name)

    def with_role(self, role: type[Role]) -> list[Role]:
        """Return the specs of the components that have this role, such as `TextEncoderSpec`."""
        return [spec for spec in self.components if isinstance(spec, role)]

    @functools.cached_property
    def streams(self) -> Mapping[str, LatentSpec]:
        """The streams of latents that the model generates, by name. The first is the main one: the image or video."""
        return {
            spec.stream: LatentSpec(spec.name, space)
            for spec in self.with_role(AutoencoderSpec)
            if (space := self.latent_space if spec is self.autoencoder else spec.latent_space)
        }

    @functools.cached_property
    def denoiser(self) -> DenoiserSpec:
        """The spec of the first denoiser. Any others are built and called in the same way."""
        return self.with_role(DenoiserSpec)[0]

    @functools.cached_property
    def denoisers(self) -> list[DenoiserSpec]:
        return self.with_role(DenoiserSpec)

    @functools.cached_property
    def autoencoder(self) -> AutoencoderSpec:
        """The spec of the main stream's autoencoder, which decodes the image or video.

        For a model that works on pixels, it describes a component that the model does not have.
        """
        return next(iter(self.with_role(AutoencoderSpec)), SHIFTED_VAE)

    @functools.cached_property
    def autoencoders(self) -> dict[str, AutoencoderSpec]:
        """The specs of the autoencoders of all streams, by component name."""
        return {spec.name: spec for spec in self.with_role(AutoencoderSpec)}

    @functools.cached_property
    def text_encoders(self) -> list[TextEncoderSpec]:
        return self.with_role(TextEncoderSpec)

    @functools.cached_property
    def controlnet(self) -> ControlNetSpec:
        """The spec of the family's ControlNets, or one with the defaults if the family has none."""
        return next(iter(self.with_role(ControlNetSpec)), ControlNetSpec())

    @property
    def required(self) -> list[str]:
        """The names of the components that are needed to generate from a prompt."""
        text = [name for encoder in self.text_encoders for name in (encoder.name, encoder.tokenizer)]
        return [self.denoiser.name, *self.autoencoders, SCHEDULER, *text]

    @property
    def upsampling_components(self) -> list[str]:
        """The names of the components that only rewrite prompts."""
        return [name for spec in self.with_role(PromptUpsamplerSpec) for name in (spec.name, spec.processor)]

    @property
    def without_checkers(self) -> dict[str, object]:
        """The arguments that the pipeline's constructor needs when its safety checkers are left out."""
        return {key: value for spec in self.with_role(CheckerSpec) for key, value in spec.settings_without.items()}

    @property
    def single_file(self) -> SingleFileLayout:
        """The layout of the family's single-file checkpoints: which components they hold, and under which prefixes."""
        prefixes = {spec.name: spec.checkpoint_prefixes for spec in self.components if spec.checkpoint_prefixes}
        denoisers = [spec.name for spec in self.denoisers]
        image_encoders = [name for spec in self.with_role(ImageEncoderSpec) for name in (spec.name, spec.processor)]
        processors = [spec.processor for spec in self.text_encoders if spec.processor]
        networks = [spec.name for spec in self.components if not isinstance(spec, CheckerSpec | ControlNetSpec)]
        names = [*self.required, *networks, *image_encoders, *processors, *self.upsampling_components, *self.helpers]
        return SingleFileLayout(
            names, prefixes, self._reads_in_place, self.without_checkers, denoisers, self.unlisted, self.left_out
        )

    def _reads_in_place(self, name: str, file: LooseFile) -> bool:
        """Return whether a component can be read directly from this file, without diffusers converting it first."""
        spec = self.component(name)
        if not isinstance(spec, DenoiserSpec):
            return any(re.match(spec.file_keys, key) for key in file.shapes) if spec.file_keys else False
        other_prefixes = tuple(prefix for other in self.components for prefix in other.checkpoint_prefixes)
        entries = [entry for key, entry in file.entries.items() if not key.startswith(other_prefixes)]
        if spec.needs_conversion:  # diffusers cannot convert a quantized file.
            return file.is_gguf or any(entry.is_packed for entry in entries)
        return bool(entries)


def _family_titled(title: str) -> ModelSpec:
    families = pkgutil.resolve_name("diffloom.families:FAMILIES")
    return next(family for family in families.values() if family.title == title)
