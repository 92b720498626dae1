"""Descriptions of a model's networks. The class of a spec is the network's role, such as text encoder or autoencoder.

The role decides which ranks hold the network, and whether it takes LoRAs and is quantized. The docstring of a field
that holds a function starts with that function's arguments. `index` is always the content of `model_index.json`.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from PIL.Image import Image
from torch import Tensor, nn

from diffloom.kernels.attention import Kernel
from diffloom.optimize.offload import offloadable
from diffloom.runtime.stock import Config, Network, Pipeline, Tokenizer
from diffloom.split.group import Group
from diffloom.split.stages import count_weights
from diffloom.split.tensor import TensorSharder
from diffloom.weights.adapter_target import OriginalNames
from diffloom.weights.loose import LooseFile, Place
from diffloom.weights.original_layout import original_places
from diffloom.weights.source import CONTROLNET, Source

Condition = dict[str, Tensor]
"""The tensors that condition the denoiser, such as a text encoder's outputs, under names that the family chooses."""


def paths_of(network: nn.Module, modules: Collection[nn.Module]) -> list[str]:
    """Return the dotted path of each of these modules within the network."""
    paths = {module: path for path, module in network.named_modules()}
    return [paths[module] for module in modules]


def _encoder_layers(network: Network) -> list[str]:
    """Return the paths of an encoder's transformer layers, which are its largest `ModuleList`."""
    lists = (module for module in network.modules() if isinstance(module, nn.ModuleList))
    return paths_of(network, [*sorted(lists, key=count_weights)[-1]])


def _spellings(layer: str) -> list[str]:
    """Return the names that a layer can have in LoRA files, including old diffusers' name under `processor`."""
    parent, _, leaf = re.sub(r"(to_out)\.0$", r"\1", layer).rpartition(".")
    return [layer, f"{parent}.{leaf}".lstrip("."), f"{parent}.processor.{leaf}"]


@dataclass(frozen=True, kw_only=True, eq=False)
class ComponentSpec:
    """The description of one network of a model. Unless a subclass says otherwise, every rank holds all of it."""

    on_lead: ClassVar[tuple[str, ...]] = ()
    """The network's methods that only the first rank of a replica runs. It sends the results to the other ranks."""

    name: str
    """The component's name in `model_index.json`, such as "transformer"."""
    checkpoint_prefixes: tuple[str, ...] = ()
    """The prefixes that the component's keys can have in a single-file checkpoint, such as "vae."."""
    file_keys: str | None = None
    """A regular expression for a key that shows that `places` can read a single file directly.

    A file without such a key is first converted by diffusers.
    """
    places: Callable[[Network, Collection[str]], dict[str, Place]] = original_places
    """`(network, keys)`: Map each parameter's name to where it is stored in a single file with these keys."""
    overflows_fp16: Callable[[Config], bool] = lambda config: False
    """`(config)`: Return whether the network overflows in fp16. It then runs in fp32 when the model runs in fp16."""
    tune: Callable[[Network, Config], None] = lambda network, index: None
    """`(network, index)`: Make the loaded network faster in place, without changing its results."""
    unread: Callable[[Network, Config], list[str]] | None = None
    """`(network, index)`: List the paths of the modules that no pipeline runs, whose weights can stay on disk."""

    read_directly: Collection[str] = ()
    """The paths of the layers whose weights other modules read. They are never offloaded or quantized."""

    def offloadable(self, network: Network) -> dict[str, Network]:
        """Return the layers whose weights may leave the device or be quantized, by path."""
        return {path: layer for path, layer in offloadable(network).items() if path not in self.read_directly}

    def unread_prefixes(self, network: Network, index: Config) -> tuple[str, ...]:
        """Return the prefixes of the parameters that no pipeline uses."""
        return tuple(f"{path}." for path in self.unread(network, index)) if self.unread else ()

    def streamed_blocks(self, network: Network) -> list[str]:
        """Return the paths of the modules that offloading can prefetch, in the order in which they run."""
        return []


@dataclass(frozen=True, kw_only=True, eq=False)
class AdaptedSpec(ComponentSpec):
    """The description of a network that takes LoRAs and other adapters, and can use tensor parallelism."""

    adapter_prefixes: tuple[str, ...]
    """The prefixes that this network's keys can have in a LoRA file. The first is kohya's, and is used for saving."""
    lora_targets: tuple[str, ...] = ()
    """The endings of the layers' names that a LoRA trains by default. Without any, the network cannot be trained."""
    spellings: Callable[[str], list[str]] = _spellings
    """`(layer)`: List the names that a layer can have in a LoRA file. Files are saved with the first."""
    original_names: Callable[[Network], OriginalNames] = lambda network: {}
    """`(network)`: Map the layers' names in the model authors' own code to diffusers' layers."""
    divide: Callable[[Network, TensorSharder], None] | None = None
    """`(network, sharder)`: Apply tensor parallelism, by shrinking each layer to this rank's share."""

    def quantized_modules(self, network: Network) -> list[str]:
        """Return the paths of the modules that may be quantized. Embeddings and the output layer are too sensitive."""
        return self.streamed_blocks(network)


@dataclass(frozen=True, kw_only=True, eq=False)
class TextEncoderSpec(AdaptedSpec):
    """The description of a text encoder and its tokenizer."""

    on_lead = ("forward",)

    checkpoint_prefixes: tuple[str, ...] = ("cond_stage_model.", "conditioner.", "text_encoders.")
    name: str = "text_encoder"
    tokenizer: str = "tokenizer"
    """The tokenizer's name in `model_index.json`."""
    encode: Callable[..., Condition]
    """`(network, tokenizer, captions, index)`: Encode captions for training, as the pipeline encodes prompts."""
    from_tokens: Callable[[Network, Tensor], Condition] | None = None
    """`(network, token_ids)`: Encode text that is already tokenized. Without this, prompts cannot have weights."""
    processor: str | None = None
    """The name in `model_index.json` of the processor that `encode_with_picture` is given."""
    encode_with_picture: Callable[..., Condition] | None = None
    """`(network, processor, caption, image, index)`: Encode a caption together with the image that it edits."""
    companions: tuple[str, ...] = ()
    """The names of further components that `encode` and `encode_with_picture` need, and get as keyword arguments.

    Training loads them only while it fills its cache, so an encoder with companions cannot be trained.
    """
    hand_over: Callable[[Pipeline, Condition, Condition], Mapping[str, object]] | None = None
    """`(pipeline, condition, negative)`: Return the arguments for one training sample's encoded prompts.

    Set it where `PipelineSpec.embeds` is not enough. It may change the pipeline, which is used for this one call and
    has neither the text encoder nor its companions.
    """
    joins_chunks: bool = False
    """Whether a prompt over the token limit can be encoded in chunks, whose states are then concatenated."""
    skip_layers: Callable[[Network, int], None] | None = None
    """`(network, number)`: Apply clip skip, so that the pipeline reads this layer's output, counted from the end."""
    usual_layer: int = 1
    """The layer whose output the pipeline reads by default, counted from the end. A call's `clip_skip` adds to it."""
    embedding_keys: tuple[str, ...] = ()
    """The keys under which a textual inversion file can hold the vectors for this encoder."""
    most_tokens: int | None = None
    """The number of tokens at which prompts are truncated. None means the tokenizer's own limit."""
    count_tokens: Callable[[Tokenizer, str], int] = lambda tokenizer, text: len(tokenizer.encode(text, verbose=False))
    """`(tokenizer, text)`: Count how many of `most_tokens` a prompt uses, with any template around it."""
    preamble_tokens: int = 0
    """About how many tokens of instructions the pipeline puts before each prompt. The planner counts their memory."""
    keep_preamble: Callable[[Network, Tokenizer], None] | None = None
    """`(network, tokenizer)`: Make a frozen encoder compute the instructions before the prompts only once."""

    @property
    def is_trainable(self) -> bool:
        return bool(self.lora_targets) and not self.companions

    def streamed_blocks(self, network: Network) -> list[str]:
        return _encoder_layers(network)


@dataclass(frozen=True, kw_only=True, eq=False)
class ImageEncoderSpec(ComponentSpec):
    """The description of a network, such as CLIP's vision model, that encodes an input image for the denoiser."""

    on_lead = ("forward",)

    processor: str
    """The image processor's name in `model_index.json`."""
    encode: Callable[[Network, Tokenizer, Image], Condition]
    """`(network, processor, image)`: Encode an image for training, exactly as the pipeline does."""

    def streamed_blocks(self, network: Network) -> list[str]:
        return _encoder_layers(network)


@dataclass(frozen=True, kw_only=True, eq=False)
class PromptUpsamplerSpec(ComponentSpec):
    """The description of a language model that rewrites each prompt, token by token, before it is encoded."""

    on_lead = ("generate",)

    processor: str
    """The name in the model's index of its processor."""

    def streamed_blocks(self, network: Network) -> list[str]:
        return _encoder_layers(network)


class StreamSpace(Protocol):
    """The sizes of the latents of one kind of output, such as video or audio.

    `LatentSpace` is the implementation for images and videos.
    """

    @property
    def channels(self) -> int:
        """The number of latent channels that the denoiser expects from the stream's autoencoder."""

    def shape(self, width: int, height: int, frames: int | None = None) -> tuple[int, ...]:
        """Return the shape of the latents that the autoencoder decodes for one image or video of this size."""


@dataclass(frozen=True, kw_only=True, eq=False)
class AutoencoderSpec(ComponentSpec):
    """The description of the autoencoder for one kind of output (a "stream"), such as image, video or audio.

    A family's first autoencoder is that of its main stream: the image or the video. Only that one is tiled and
    previewed. Any other, such as one for audio, must have its own `stream` and `latent_space`.
    """

    on_lead = ("encode", "decode")

    name: str = "vae"
    stream: str = "image"
    """The name of the stream that this autoencoder encodes and decodes, such as "image", "video" or "audio"."""
    latent_space: Callable[[Source], StreamSpace] | None = None
    """`(source)`: Return the sizes of this stream's latents. The main stream uses `ModelSpec.latent_space` instead."""
    checkpoint_prefixes: tuple[str, ...] = ("first_stage_model.", "vae.")
    overflows_fp16: Callable[[Config], bool] = lambda config: bool(config.get("force_upcast", True))
    encode: Callable[[Network, Tensor], tuple[Tensor, Tensor]]
    """`(vae, pixels)`: Return the mean and the standard deviation of the latents, scaled as the denoiser takes them."""
    encode_first_frame: Callable[[Network, Tensor], Tensor] | None = None
    """`(vae, pixels)`: Return the condition that an image-to-video model gets from a training video's first frame."""
    has_alpha: bool = False
    """Whether its images are RGBA. `encode` then gets four channels, of which the last is the opacity from -1 to 1."""
    sample_rate: Callable[[Config], int] | None = None
    """`(config)`: Return the samples per second of the sound that it encodes. Training then gives it a video's sound.

    `encode` gets a waveform of [1, 2, samples] in fp32 on the CPU. The denoiser's `predict` takes and returns a pair of
    the video's and the sound's latents, and its condition has the frame rate as `fps`, on the CPU.
    """
    companions: tuple[str, ...] = ()
    """The names of further networks that the pipeline runs on what this one decodes, such as a vocoder."""
    share_decoding: Callable[[Network, Group], None] | None = None
    """`(vae, group)`: Make the ranks of a sequence split decode together. Each of them then holds the autoencoder."""
    channels: Callable[[Config], int] = lambda config: config["latent_channels"]
    """`(config)`: Return the autoencoder's number of latent channels, to check that it suits the denoiser."""
    tile_side: Callable[[Network], int] = lambda vae: vae.tile_sample_min_size
    """`(vae)`: Return the side in pixels of the tiles in which it decodes when tiling is on."""


@dataclass(frozen=True, kw_only=True, eq=False)
class CheckerSpec(ComponentSpec):
    """The description of a safety checker, which may black out a finished image."""

    on_lead = ("forward",)

    verdicts: str
    """The attribute of the pipeline's output that says which images the checker blacked out."""
    settings_without: Mapping[str, object] = field(default_factory=dict)
    """The arguments that the pipeline's constructor needs when the checker is left out."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ControlNetSpec(ComponentSpec):
    """The description of a family's ControlNets. One spec covers all the ControlNets that a model is loaded with."""

    name: str = CONTROLNET
    stackable: tuple[str, ...] = ()
    """The names of the ControlNet classes of which a pipeline can take several at once."""
    encodes_picture: bool = True
    """Whether the pipeline encodes the control image with the autoencoder."""
    config_of_file: Callable[[Config, LooseFile], Config | None] = lambda denoiser, file: None
    """`(denoiser_config, file)`: Return the config for a single-file ControlNet, or None if it is not this family's."""
    set_attention: Callable[[Network, Kernel], None] = lambda network, kernel: None
    """`(controlnet, kernel)`: Install attention processors that compute attention with this kernel."""

    def streamed_blocks(self, network: Network) -> list[str]:
        lists = (child for child in network.children() if isinstance(child, nn.ModuleList))
        return paths_of(network, [block for blocks in lists for block in blocks])
