"""What a model family states about itself. Everything else is applied to stock modules from outside."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

import diffusers
import torch
from PIL.Image import Image
from torch import Tensor, nn

from diffloom.errors import InputError
from diffloom.families.attention import KV, QKV
from diffloom.families.original_layout import denoiser_places, encoder_places
from diffloom.kernels.attention import Kernel
from diffloom.optimize.quantize import quantizable
from diffloom.runtime.interface import DenoiserInterface, LatentSpace, Wrapper
from diffloom.split.group import Group
from diffloom.split.stages import Layer, count_weights
from diffloom.split.tensor import TensorSharder
from diffloom.weights.adapters import OriginalNames
from diffloom.weights.loose import LooseFile, Place
from diffloom.weights.single_file import SingleFileLayout
from diffloom.weights.source import CONTROLNET, Source

Condition = dict[str, Tensor]


@dataclass(frozen=True)
class Role:
    """What a network is for, which decides how it is placed and changed."""

    on_lead: tuple[str, ...] = ()
    """The methods that the lead runs for its replica. Without any, every rank holds the network."""
    is_adapted: bool = False
    """Whether adapters and the tensor axis apply."""
    runs_each_step: bool = False


DENOISER = Role(is_adapted=True, runs_each_step=True)
TEXT_ENCODER = Role(("forward",), is_adapted=True)
AUTOENCODER = Role(("encode", "decode"))
CHECKER = Role(("forward",))
CONTROL = Role(runs_each_step=True)
OTHER = Role()


def spellings_of(layer: str) -> list[str]:
    """diffusers once kept an attention's adapters in its processor, and had one output layer there."""
    parent, _, leaf = layer.removesuffix(".0" * ("to_out" in layer)).rpartition(".")
    return [layer, f"{parent}.{leaf}".lstrip("."), f"{parent}.processor.{leaf}"]


def config_like(class_name: str, other: Mapping[str, Any], **own: Any) -> dict[str, Any]:
    """For a class of diffusers, with what it shares of another network's config."""
    taken = inspect.signature(getattr(diffusers, class_name).__init__).parameters
    return {key: value for key, value in other.items() if key in taken} | own | {"_class_name": class_name}


def count_blocks(shapes: Collection[str], prefix: str) -> int:
    return len({key.split(".")[1] for key in shapes if key.startswith(f"{prefix}.")})


@dataclass(frozen=True)
class TextEncoder:
    name: str
    tokenizer: str
    encode: Callable[[Any, Any, Sequence[str], Mapping[str, Any]], Condition]
    """From the network, its tokenizer, captions and the model's index, what the pipeline would compute."""
    adapter_prefixes: tuple[str, ...]
    """How other tools start its keys in an adapter. kohya's comes first."""
    spellings: Callable[[str], list[str]] = spellings_of
    """The names of a layer in adapters. The first is the one to write."""
    lora_targets: tuple[str, ...] = ()
    """Empty if it cannot be trained."""
    file_keys: str | None = None
    """A pattern of its keys in the files that are read in place."""
    gguf_names: Mapping[str, str] = field(default_factory=dict)
    """From llama.cpp's words in a key, transformers'."""
    from_tokens: Callable[[Any, Tensor], Condition] | None = None
    """As `encode`, from token ids. Weighted prompts need it."""
    joins_chunks: bool = False
    """Whether the denoiser can take the states of several windows of tokens, one after the other."""
    skip_layers: Callable[[Any, int], None] | None = None
    """Makes the pipeline read the layer with this number, counted from the end."""
    embedding_keys: tuple[str, ...] = ()
    """The names of its vectors in a textual inversion's file."""
    most_tokens: int | None = None
    """Where captions are cut off, if not at the tokenizer's own limit."""
    preamble_tokens: int = 0
    """About how many more the pipeline puts before a caption."""
    keep_preamble: Callable[[Any, Any], None] | None = None
    """Makes a network whose weights never change compute those tokens once. It gets the tokenizer too."""
    overflows_fp16: bool = False
    divide: Callable[[Any, TensorSharder], None] | None = None
    tune: Callable[[Any, Mapping[str, Any]], None] | None = None
    unread: Callable[[Any, Mapping[str, Any]], list[str]] | None = None
    """From the network and the model's index, the modules that no pipeline runs, whose weights stay on disk."""
    encode_with_picture: Callable[[Any, Any, str, Image, Mapping[str, Any]], Condition] | None = None
    """As `encode`, with the processor for the tokenizer, if it is also shown the picture to edit."""


@dataclass(frozen=True)
class Sampling:
    """The settings of one pipeline call. None leaves one to the pipeline."""

    width: int
    height: int
    steps: Any = None
    guidance: Any = None
    true_cfg: Any = None
    negative: str | None = None
    guidance_rescale: Any = None
    task: str = "text"
    strength: Any = None
    references: tuple[tuple[int, int], ...] = ()
    """The sizes at which the denoiser sees them."""
    control_scales: tuple[float, ...] = ()
    control_modes: tuple[int, ...] = ()


class Family(ABC):
    title: ClassVar[str]
    pipelines: ClassVar[Mapping[str, Mapping[str, str]]]
    """The stock pipeline of each task: under "" without control, or else by the class of the ControlNet."""
    several_controlnets: ClassVar[tuple[str, ...]] = ()
    """The classes of which a pipeline takes more than one."""
    encodes_control: ClassVar[bool] = True
    """Whether a control picture passes through the autoencoder."""
    most_references: ClassVar[int | None] = 1
    denoiser: ClassVar[str]
    interface: ClassVar[DenoiserInterface]
    text_encoders: ClassVar[tuple[TextEncoder, ...]]
    checkers: ClassVar[tuple[str, ...]] = ()
    without_checkers: ClassVar[Mapping[str, Any]] = {}
    """What the pipeline must be told if those are left out."""
    lora_targets: ClassVar[tuple[str, ...]]
    adapter_prefixes: ClassVar[tuple[str, ...]] = ("lora_unet_", "lora_transformer_", "unet.", "transformer.")
    adapter_extras: ClassVar[str] = r"text_projection|position_ids|logit_scale"
    """A pattern of the layers that close relatives have, which an adapter may change and this model do without."""
    kohya_uses_original_names: ClassVar[bool] = True
    is_flow: ClassVar[bool] = False
    shifts_by_size: ClassVar[bool] = False
    """Whether the pipeline always hands its scheduler a shift, computed from the picture's size."""
    axes: ClassVar[tuple[str, ...]] = ("data", "cfg", "stages", "tensor")
    deep_layers_are_residual: ClassVar[bool] = True
    text_in_deep_layers: ClassVar[Literal["before", "after"] | None] = None
    """Where their input has the text's tokens beside the picture's, if the batch decides how many."""
    tuned_layers: ClassVar[Mapping[type, type]] = {}
    block_text_arguments: ClassVar[Mapping[str, str]] = {
        "encoder_hidden_states": "encoder_hidden_states",
        "encoder_attention_mask": "attention_mask",
    }
    """From a block's name for each argument that only its cross-attention reads, that one's name."""
    dynamic_dims: ClassVar[Mapping[str, int]] = {"encoder_hidden_states": 1, "encoder_attention_mask": -1}
    """Maps each argument of a block to its text-length dimension."""
    zero_centred_norms: ClassVar[tuple[type, ...]] = ()
    """The classes of norms that multiply by 1 plus their weight."""
    input_layer: ClassVar[str | None] = None
    """The layer that some variants widen, to take a mask or a control picture beside the latents."""
    why_no_onnx: ClassVar[str | None] = None
    guidance_is_off_at: ClassVar[float] = 1
    reads_originals_in_place: ClassVar[bool] = False
    """Whether `original_names` covers all weights of a single file, so that none needs converting."""
    call_names: ClassVar[Mapping[str, str]] = {"steps": "num_inference_steps", "guidance": "guidance_scale"}
    """The pipeline's name for each number of a `Sampling`."""
    conditions_on_host: ClassVar[tuple[str, ...]] = ()
    """Those of the encoders' results that only the host reads in training, which would otherwise wait for them."""
    fixed_arguments: ClassVar[Mapping[str, Any]] = {}

    @property
    def pipeline(self) -> str:
        return self.pipelines[""]["text"]

    def pipeline_class(self, name: str) -> Any:
        return getattr(diffusers, name)

    def owns(self, pipeline: object) -> bool:
        """Whether a model whose index names this class is of the family."""
        return any(pipeline in each.values() for each in self.pipelines.values())

    def tasks(self, source: Source) -> Mapping[str, str]:
        """The stock pipelines for this model with its ControlNets."""
        kinds = {source.index[name][1] for name in source.controlnets}
        if len(kinds) > 1 or (len(source.controlnets) > 1 and not kinds <= {*self.several_controlnets}):
            raise InputError(f"{self.title}'s stock pipeline cannot take these ControlNets together; give one")
        if (kind := next(iter(kinds), "")) not in self.pipelines:
            raise InputError(f"diffusers has no {self.title} pipeline for a {kind}; give a ControlNet for this model")
        return self.pipelines[kind]

    def control_pictures(self, source: Source) -> int:
        """Return how many control pictures a call needs."""
        return len(source.controlnets)

    def controlnet_config(self, denoiser: Mapping[str, Any], file: LooseFile) -> dict[str, Any] | None:
        """For a single file, from its shapes and the denoiser's config. None if it is no ControlNet for the family."""
        return None

    def control_modes(self, source: Source) -> list[int]:
        """How many kinds of control picture each ControlNet must be told apart. Most need not be told."""
        configs = map(source.known_config_of, source.controlnets)
        return [(each and (each.get("num_mode") or each.get("num_control_type"))) or 0 for each in configs]

    def widened_by(self, denoiser: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        """The changes to the denoiser's config, if an adapter of these shapes gives it further inputs."""
        return {}

    def load_helper(self, source: Source, name: str) -> Any:
        return source.load_helper(name)

    @property
    def components(self) -> list[str]:
        """The names of the components that drawing from a prompt needs."""
        text = [name for encoder in self.text_encoders for name in (encoder.name, encoder.tokenizer)]
        return [self.denoiser, "vae", "scheduler", *text]

    @property
    def single_file(self) -> SingleFileLayout:
        text = "cond_stage_model.", "conditioner.", "text_encoders."
        prefixes = {"vae": ("first_stage_model.", "vae.")} | {encoder.name: text for encoder in self.text_encoders}
        return SingleFileLayout([*self.components, "processor"], prefixes, self._reads_in_place, self.without_checkers)

    def _reads_in_place(self, name: str, file: LooseFile) -> bool:
        if encoder := self.text_encoder(name):
            return any(re.match(encoder.file_keys, key) for key in file.shapes) if encoder.file_keys else False
        others = tuple(prefix for prefixes in self.single_file.prefixes.values() for prefix in prefixes)
        own = (entry for key, entry in file.entries.items() if not key.startswith(others))
        if self.reads_originals_in_place:
            return (
                any(own) if name == self.denoiser else any(re.match(r"(vae\.)?decoder\.", key) for key in file.shapes)
            )
        return name == self.denoiser and (file.is_gguf or any(entry.is_packed for entry in own))

    def places(self, name: str, network: Any, keys: Collection[str]) -> dict[str, Place]:
        """Where each parameter of a network is in a file that is read in place."""
        if encoder := self.text_encoder(name):
            return encoder_places(keys, encoder.adapter_prefixes, encoder.gguf_names)
        if name == "vae":
            return encoder_places(keys, ("vae.",), {})
        return denoiser_places(network, self.original_names(network), keys)

    def base_of(self, shapes: Mapping[str, tuple[int, ...]], name: str) -> str | None:
        """The Hub id of the configs for a single file with these keys and this name, if diffusers cannot tell."""
        return None

    def text_encoder(self, name: str) -> TextEncoder | None:
        return next((encoder for encoder in self.text_encoders if encoder.name == name), None)

    def role_of(self, name: str) -> Role:
        roles = {self.denoiser: DENOISER, "vae": AUTOENCODER} | dict.fromkeys(self.checkers, CHECKER)
        others = CONTROL if name.startswith(CONTROLNET) else OTHER
        return TEXT_ENCODER if self.text_encoder(name) else roles.get(name, others)

    def unread(self, name: str, network: Any, index: Mapping[str, Any]) -> tuple[str, ...]:
        """How the names start of the layers that no pipeline runs."""
        encoder = self.text_encoder(name)
        return tuple(f"{path}." for path in (encoder.unread(network, index) if encoder and encoder.unread else ()))

    @abstractmethod
    def latent_space(self, source: Source) -> LatentSpace: ...

    def autoencoder_channels(self, config: Mapping[str, Any]) -> int:
        return config["latent_channels"]

    def tile_side(self, vae: Any) -> int:
        return vae.tile_sample_min_size

    def vae_overflows_fp16(self, source: Source) -> bool:
        return bool(source.config_of("vae").get("force_upcast", True))

    @abstractmethod
    def recognises_adapter(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """Whether an adapter's keys, with dots as underscores, look like this family's."""

    def original_names(self, denoiser: Any) -> OriginalNames:
        """The layers' names in the model's original code, if adapters use them."""
        return {}

    @abstractmethod
    def tiny_pipeline(self) -> Any:
        """The stock pipeline at a tiny size, for the doctor and the tests."""

    # Drawing

    def complete(self, source: Source, sampling: Sampling) -> Sampling:
        """Fill in the pipeline's defaults, and refuse what it does not take."""
        cls = self.pipeline_class(self.tasks(source)[sampling.task])
        defaults = inspect.signature(cls.__call__).parameters
        names = {ours: theirs for ours, theirs in self.call_names.items() if theirs in defaults}
        if sampling.true_cfg is not None and "true_cfg" not in self.call_names:
            raise InputError(f"{self.title} always runs both guidance branches; use --guidance, not --true-cfg")
        if sampling.true_cfg is not None and "true_cfg" not in names:
            raise InputError(f"{cls.__name__} has one guidance branch; leave out --true-cfg")
        if sampling.guidance_rescale is not None and "guidance_rescale" not in names:
            raise InputError(f"{self.title}'s pipeline does not rescale guidance; leave out --guidance-rescale")
        names |= {"negative": "negative_prompt", "strength": "strength"}
        usual = {ours: defaults[theirs].default for ours, theirs in names.items() if theirs in defaults}
        usual |= self.own_settings(source)
        return replace(sampling, **{name: each for name, each in usual.items() if getattr(sampling, name) is None})

    def call_arguments(self, pipeline: Any, sampling: Sampling, pictures: int) -> dict[str, Any]:
        """Return the pipeline's arguments, apart from the prompts and any input pictures."""
        numbers = {theirs: getattr(sampling, ours) for ours, theirs in self.call_names.items()}
        negative = None if sampling.negative is None else [sampling.negative] * pictures
        rest = {"width": sampling.width, "height": sampling.height, "strength": sampling.strength}
        taken = inspect.signature(pipeline.__call__).parameters
        arguments = {**numbers, **rest, "negative_prompt": negative, **self.fixed_arguments}
        return {name: value for name, value in arguments.items() if name in taken}

    def reference_size(self, source: Source, size: tuple[int, int]) -> tuple[int, int]:
        """Return the size at which the stock pipeline shows a reference of this size to the denoiser."""
        return size

    def largest_area(self, task: str) -> int | None:
        """Return the area in pixels above which the stock pipeline would shrink a picture, if there is one."""
        return None

    def takes_batches(self, task: str) -> bool:
        return True

    def runs_both_branches(self, source: Source, sampling: Sampling) -> bool:
        return sampling.guidance > self.guidance_is_off_at

    def own_settings(self, source: Source) -> Mapping[str, Any]:
        """Return the `Sampling` settings for which the model's index shows that the pipeline's defaults are wrong."""
        return {}

    def few_step_settings(self, source: Source) -> str | None:
        """The options that a model was made for, if it was distilled to a few steps."""
        return None

    def adapter_settings(self, name: str) -> dict[str, Any]:
        """Return the `Prompt` settings that a well-known few-step adapter needs, going by its file's name."""
        return {}

    def a1111_guidance(self, source: Source, sampling: Sampling) -> dict[str, float]:
        """Return the guidance as A1111 counts it: `cfg_scale` is the second branch's, and 1 turns that off."""
        if "true_cfg" in self.call_names:
            return {"cfg_scale": max(1.0, sampling.true_cfg or 1), "distilled_cfg_scale": sampling.guidance}
        is_on = self.runs_both_branches(source, sampling)
        return {"cfg_scale": round(sampling.guidance + 1 - self.guidance_is_off_at, 6) if is_on else 1.0}

    def as_latents(self, sample: Tensor, rows: int, columns: int) -> Tensor:
        """What the pipeline hands its scheduler, laid out as `encode_image` returns it."""
        return sample

    def flagged(self, output: Any) -> Sequence[bool]:
        """For each picture, whether a checker blacked it out."""
        return getattr(output, "nsfw_content_detected", None) or ()

    def embeds_for_negative(self, index: Mapping[str, Any], negative: str | None) -> str | None:
        """The text that the unconditional branch encodes, or None if the pipeline needs none."""
        return negative or ""

    # Training

    def architecture(self, source: Source) -> str:
        """Its name in an adapter's `modelspec.architecture`, as other trainers write it."""
        return self.title.replace(" ", "-")

    def kohya_header(self, source: Source) -> dict[str, str]:
        """Return the keys by which A1111 tells an adapter's family. It hides the adapters of any other."""
        return {}

    @abstractmethod
    def encode_image(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior's mean and deviation, in the denoiser's scale."""

    @abstractmethod
    def predict(self, denoiser: Any, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
        """Call the denoiser as the pipeline does. `time` is σ for a flow, else the timestep's number.

        Beside the text encoders' outputs, `condition` has `frame`: each picture's original height and
        width, its crop's top and left, and its final height and width. To learn an edit, it has the
        latents of the `reference` too.
        """

    @abstractmethod
    def pipeline_embeds(self, condition: Condition) -> Condition:
        """The text encoders' outputs, under the names by which the pipeline takes them."""

    def flow_shift(self, scheduler_config: Mapping[str, Any], latent_shape: torch.Size) -> float:
        """How far sampling shifts σ towards noise."""
        return float(scheduler_config.get("flow_shift", scheduler_config.get("shift", 1.0)))

    # Speed and splits

    @abstractmethod
    def tune(self, denoiser: Any, sequence: Group, kernel: Kernel) -> None:
        """Install the attention processors, and the sequence split if the group has several ranks."""

    def skip_needless_work(self, denoiser: Any) -> list[Wrapper]:
        """Install the exact shortcuts that read the inputs' values, and return those that wrap the denoiser.

        They are for a CPU, as an accelerator would have to wait for the host.
        """
        return []

    def denoiser_optimizations(self, denoiser: Any) -> list[Wrapper]:
        """Return the wrappers that speed up the denoiser on any device."""
        return []

    def modules_without_rows(self, denoiser: Any) -> list[Any]:
        """Return the modules whose layers see the tokens of all rows as one batch."""
        return []

    def tune_pipeline(self, pipeline: Any) -> None:
        return

    def tune_controlnet(self, controlnet: Any, kernel: Kernel) -> None:
        return

    def prediction_width(self, denoiser: Any) -> int:
        """Return the output channels per token, for the cfg axis when each guidance branch has a call of its own."""
        raise NotImplementedError

    def tune_autoencoder(self, vae: Any) -> None:
        return

    def read_together(self, module: Any) -> list[tuple[str, ...]]:
        """The groups of a module's layers that its processor hands to `project_together`."""
        return [KV if module.is_cross_attention else QKV] if hasattr(module, "is_cross_attention") else []

    def text_projections(self, denoiser: Any) -> list[Any]:
        """The layers whose results depend on the text alone."""
        attentions = (each for each in denoiser.modules() if getattr(each, "is_cross_attention", False))
        return [layer for attention in attentions for layer in (attention.to_k, attention.to_v)]

    @abstractmethod
    def blank_call(self, config: Any, rows: int, height: int, width: int) -> dict[str, Any]:
        """Zeros shaped like the pipeline's arguments to the denoiser, for latents of this size."""

    @abstractmethod
    def divide(self, denoiser: Any, sharder: TensorSharder) -> None:
        """Apply the tensor axis."""

    def overflowing_layers(self, denoiser: Any) -> list[Any]:
        """The row-parallel layers whose results may overflow fp16, and are then clamped."""
        return []

    @abstractmethod
    def most_heads(self, denoiser: Any) -> int: ...

    @abstractmethod
    def layers(self, denoiser: Any) -> list[Layer]:
        """What the stages axis distributes, in the order in which it runs."""

    def blocks(self, denoiser: Any) -> list[str]:
        """The modules between the embeddings and the output, which do nearly all the work."""
        return [layer.name for layer in self.layers(denoiser)]

    def transformer_blocks(self, denoiser: Any) -> list[Any]:
        return [denoiser.get_submodule(name) for name in self.blocks(denoiser)]

    def smallest_blocks(self, denoiser: Any) -> list[Any]:
        """What gradient checkpointing recomputes at a time, in the order in which it runs."""
        return self.transformer_blocks(denoiser)

    def streamed_blocks(self, name: str, network: Any) -> list[str]:
        """The parts of a network that can be fetched ahead of need, in the order in which they run."""
        blocks: Any = ()
        if name == self.denoiser:
            blocks = self.smallest_blocks(network)
        elif self.text_encoder(name):
            blocks = max((each for each in network.modules() if isinstance(each, nn.ModuleList)), key=count_weights)
        elif self.role_of(name) is CONTROL:
            blocks = [block for each in network.children() if isinstance(each, nn.ModuleList) for block in each]
        paths = {module: path for path, module in network.named_modules()}
        return [paths[block] for block in blocks]

    def quantized_layers(self, name: str, network: Any) -> dict[str, Any]:
        return quantizable(
            network, self.blocks(network) if name == self.denoiser else self.streamed_blocks(name, network)
        )

    def deep_layers(self, denoiser: Any) -> list[Layer]:
        """Return the layers that the step cache may skip."""
        return self.layers(denoiser)

    def sequence_traffic(self, denoiser: Any, rows: int, columns: int, ranks: int) -> tuple[float, int]:
        """The elements that the sequence axis sends for one picture's grid of tokens, and in how many exchanges."""
        return 0, 0

    def sequence_limit(self, denoiser: Any, tensor: int) -> int | None:
        """The largest sequence degree that the heads allow, if they limit it."""
        return None

    def sequence_units(self, rows: int, columns: int) -> int:
        """Into how many parts the sequence axis can divide a grid of tokens."""
        return rows * columns
