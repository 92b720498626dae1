"""A family of models, as data about its components."""

import functools
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import torch

from diffloom.runtime.interface import LatentSpace
from diffloom.runtime.stock import Config, Pipeline, Shapes
from diffloom.spec.components import (
    AutoencoderSpec,
    CheckerSpec,
    ComponentSpec,
    ControlNetSpec,
    ImageEncoderSpec,
    TextEncoderSpec,
)
from diffloom.spec.denoiser import DenoiserSpec
from diffloom.spec.pipelines import PipelineSpec
from diffloom.spec.presets import Preset
from diffloom.weights.loose import LooseFile
from diffloom.weights.single_file import SingleFileLayout
from diffloom.weights.source import CONTROLNET, SCHEDULER, Source

Role = TypeVar("Role", bound=ComponentSpec)
EXTRA_LAYERS = r"text_projection|position_ids|logit_scale"


def fixed_shift(scheduler: Config, latents: torch.Size) -> float:
    return float(scheduler.get("flow_shift", scheduler.get("shift", 1.0)))


@dataclass(frozen=True, kw_only=True)
class Flow:
    """The noise schedule of a rectified-flow model."""

    shift: Callable[[Config, torch.Size], float] = fixed_shift
    """Returns how far sampling shifts σ towards noise, from the scheduler's config and the shape of the latents."""
    authors_shift: Callable[[Source], float | None] = lambda source: None
    """Returns the shift for drawing, if the model's scheduler is known to have a wrong one."""
    shifts_by_size: bool = False
    """Whether the pipeline always hands its scheduler a shift that it has computed from the image's size."""
    training_shift: float | Literal["flux", "qwen", "krea"] | None = None
    """The default of `timesteps.shift`, where sampling's shift would leave the low noise levels nearly untrained."""


@dataclass(frozen=True, kw_only=True)
class AdapterSpec:
    """What the adapter files for a family have in common."""

    recognises: Callable[[Shapes], bool]
    """Tells whether an adapter's keys, with underscores for dots, look like this family's."""
    extra_layers: str = EXTRA_LAYERS
    """A pattern of the layers that close relatives have, which an adapter may change and this model can do without."""
    kohya_uses_original_names: bool = True
    architecture: Callable[[Source], str] | None = None
    """Returns the model's name in `modelspec.architecture`, as other trainers write it. By default it is the title."""
    kohya_header: Callable[[Source], dict[str, str]] = lambda source: {}
    """Returns the keys by which A1111 tells an adapter's family. It hides the adapters of any other."""
    input_layer: str | None = None
    """The layer that some variants widen, to take a mask or a control image beside the latents."""
    widened_by: Callable[[Config, Shapes], Config] = lambda denoiser, shapes: {}
    """Returns the changes to the denoiser's config, if an adapter of these shapes gives it further inputs."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelSpec:
    title: str
    components: tuple[ComponentSpec, ...]
    """Every network that a model of the family may have, with the denoisers in the order in which they run."""
    pipelines: PipelineSpec
    adapters: AdapterSpec
    latent_space: Callable[[Source], LatentSpace]
    flow: Flow | None = None
    """None for a model that predicts noise."""
    presets: tuple[Preset, ...] = ()
    """The family's few-step checkpoints and LoRAs."""
    tiny_pipeline: Callable[[], Pipeline]
    """Builds the stock pipeline at a tiny size, for the doctor and the tests."""
    base_of: Callable[[Shapes, str], str | None] = lambda shapes, name: None
    """Returns the Hub id of the configs for a single file with these keys and this name, if diffusers cannot tell."""
    helpers: Mapping[str, Callable[[Source], object]] = field(default_factory=dict)
    """Loaders for the components without weights that their own class cannot load."""
    tuned_layers: Mapping[type, type] = field(default_factory=dict)
    """Faster classes for stock modules on a CPU."""
    why_no_onnx: str | None = None

    def __reduce__(self) -> tuple[Callable[[str], "ModelSpec"], tuple[str]]:
        """A family holds functions, so copies and pickles refer to it by its title."""
        return _titled, (self.title,)

    def component(self, name: str) -> ComponentSpec:
        own = CONTROLNET if name.startswith(CONTROLNET) else name
        return next((each for each in self.components if each.name == own), None) or ComponentSpec(name=name)

    def with_role(self, role: type[Role]) -> list[Role]:
        return [each for each in self.components if isinstance(each, role)]

    @functools.cached_property
    def denoiser(self) -> DenoiserSpec:
        """The first denoiser. Any others are built and called alike."""
        return self.with_role(DenoiserSpec)[0]

    @functools.cached_property
    def denoisers(self) -> list[DenoiserSpec]:
        return self.with_role(DenoiserSpec)

    @functools.cached_property
    def autoencoder(self) -> AutoencoderSpec:
        return self.with_role(AutoencoderSpec)[0]

    @functools.cached_property
    def text_encoders(self) -> list[TextEncoderSpec]:
        return self.with_role(TextEncoderSpec)

    @functools.cached_property
    def controlnet(self) -> ControlNetSpec:
        return next(iter(self.with_role(ControlNetSpec)), ControlNetSpec())

    @property
    def required(self) -> list[str]:
        """The names of the components that drawing from a prompt needs."""
        text = [name for encoder in self.text_encoders for name in (encoder.name, encoder.tokenizer)]
        return [self.denoiser.name, self.autoencoder.name, SCHEDULER, *text]

    @property
    def without_checkers(self) -> dict[str, object]:
        return {key: value for each in self.with_role(CheckerSpec) for key, value in each.settings_without.items()}

    @property
    def single_file(self) -> SingleFileLayout:
        prefixes = {each.name: each.checkpoint_prefixes for each in self.components if each.checkpoint_prefixes}
        denoisers = [each.name for each in self.with_role(DenoiserSpec)]
        images = [name for each in self.with_role(ImageEncoderSpec) for name in (each.name, each.processor)]
        names = [*self.required, *denoisers[1:], *images, *self.helpers]
        return SingleFileLayout(names, prefixes, self._reads_in_place, self.without_checkers, denoisers)

    def _reads_in_place(self, name: str, file: LooseFile) -> bool:
        if not isinstance(spec := self.component(name), DenoiserSpec):
            return any(re.match(spec.file_keys, key) for key in file.shapes) if spec.file_keys else False
        others = tuple(prefix for each in self.components for prefix in each.checkpoint_prefixes)
        own = [entry for key, entry in file.entries.items() if not key.startswith(others)]
        return file.is_gguf or any(entry.is_packed for entry in own) if spec.needs_conversion else bool(own)


def _titled(title: str) -> ModelSpec:
    return next(each for each in pkgutil.resolve_name("diffloom.families:FAMILIES").values() if each.title == title)
