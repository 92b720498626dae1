"""The networks of a model. The class of a spec is the network's role, which decides how it is placed and changed."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from PIL.Image import Image
from torch import Tensor, nn

from diffloom.kernels.attention import Kernel
from diffloom.runtime.stock import Config, Network, Tokenizer
from diffloom.split.group import Group
from diffloom.split.stages import count_weights
from diffloom.split.tensor import TensorSharder
from diffloom.weights.adapters import OriginalNames
from diffloom.weights.loose import LooseFile, Place
from diffloom.weights.original_layout import original_places
from diffloom.weights.source import CONTROLNET

Condition = dict[str, Tensor]
"""The outputs of text encoders, under names that the family chooses."""
Encode = Callable[[Network, Tokenizer, Sequence[str], Config], Condition]


def paths_of(network: nn.Module, modules: Collection[nn.Module]) -> list[str]:
    paths = {module: path for path, module in network.named_modules()}
    return [paths[module] for module in modules]


def _layers_of_encoder(network: Network) -> list[str]:
    lists = (each for each in network.modules() if isinstance(each, nn.ModuleList))
    return paths_of(network, [*sorted(lists, key=count_weights)[-1]])


def _spellings(layer: str) -> list[str]:
    """diffusers once kept an attention's adapters in its processor, and had one output layer there."""
    parent, _, leaf = re.sub(r"(to_out)\.0$", r"\1", layer).rpartition(".")
    return [layer, f"{parent}.{leaf}".lstrip("."), f"{parent}.processor.{leaf}"]


@dataclass(frozen=True, kw_only=True, eq=False)
class ComponentSpec:
    """A network with no particular role, which every rank holds whole."""

    on_lead: ClassVar[tuple[str, ...]] = ()
    """The methods that the first rank of a replica runs for all the others."""

    name: str
    """Its name in `model_index.json`."""
    checkpoint_prefixes: tuple[str, ...] = ()
    """How its keys start in a single-file checkpoint."""
    file_keys: str | None = None
    """A pattern of its keys in the files that are read in place. Any other file is converted by diffusers first."""
    places: Callable[[Network, Collection[str]], dict[str, Place]] = original_places
    """Finds each parameter among the keys of a file that is read in place."""
    overflows_fp16: Callable[[Config], bool] = lambda config: False
    """Tells from its config whether it must run in fp32 when the model runs in fp16."""
    tune: Callable[[Network, Config], None] = lambda network, index: None
    """Makes the loaded network faster, without changing its results."""
    unread: Callable[[Network, Config], list[str]] | None = None
    """Lists the modules that no pipeline of this model runs. Their weights stay on disk."""

    def unread_prefixes(self, network: Network, index: Config) -> tuple[str, ...]:
        return tuple(f"{path}." for path in (self.unread(network, index) if self.unread else ()))

    def streamed_blocks(self, network: Network) -> list[str]:
        """Return the modules whose weights can be fetched ahead of need, in the order in which they run."""
        return []


@dataclass(frozen=True, kw_only=True, eq=False)
class AdaptedSpec(ComponentSpec):
    """A network that takes adapters, and that the tensor axis may divide."""

    adapter_prefixes: tuple[str, ...]
    """How other tools start its keys in an adapter. kohya's comes first."""
    lora_targets: tuple[str, ...] = ()
    """The endings of the layers that a LoRA adapts by default. Without any, the network cannot be trained."""
    spellings: Callable[[str], list[str]] = _spellings
    """Lists the names that a layer has in adapters. The first is the one to write."""
    original_names: Callable[[Network], OriginalNames] = lambda network: {}
    """Maps the layers' names in the authors' own code to diffusers' layers."""
    divide: Callable[[Network, TensorSharder], None] | None = None
    """Applies tensor parallelism."""

    def quantized_modules(self, network: Network) -> list[str]:
        """Return the modules whose layers may be quantized. Embeddings and the output are too sensitive."""
        return self.streamed_blocks(network)


@dataclass(frozen=True, kw_only=True, eq=False)
class TextEncoderSpec(AdaptedSpec):
    on_lead = ("forward",)

    checkpoint_prefixes: tuple[str, ...] = ("cond_stage_model.", "conditioner.", "text_encoders.")
    name: str = "text_encoder"
    tokenizer: str = "tokenizer"
    encode: Encode
    """Computes what the pipeline would, from the network, its tokenizer, captions and the model's index."""
    from_tokens: Callable[[Network, Tensor], Condition] | None = None
    """Does the same from token ids. Weighted prompts need it."""
    processor: str | None = None
    encode_with_picture: Callable[[Network, Tokenizer, str, Image, Config], Condition] | None = None
    """Does the same with the `processor`, for an encoder that is also shown the image to edit."""
    joins_chunks: bool = False
    """Whether the denoiser can take the states of several windows of tokens, one after the other."""
    skip_layers: Callable[[Network, int], None] | None = None
    """Makes the pipeline read the layer with this number, counted from the end."""
    usual_layer: int = 1
    """The layer that the pipeline reads by default. A call's `clip_skip` counts on from there."""
    embedding_keys: tuple[str, ...] = ()
    """The names of its vectors in a textual inversion's file."""
    most_tokens: int | None = None
    """The length at which captions are cut off, if that is not the tokenizer's own limit."""
    count_tokens: Callable[[Tokenizer, str], int] = lambda tokenizer, text: len(tokenizer.encode(text, verbose=False))
    """Counts the tokens up to the end of a caption that are held against that length."""
    preamble_tokens: int = 0
    """About how many more tokens the pipeline puts before a caption."""
    keep_preamble: Callable[[Network, Tokenizer], None] | None = None
    """Makes a network whose weights never change compute those tokens only once."""

    def streamed_blocks(self, network: Network) -> list[str]:
        return _layers_of_encoder(network)


@dataclass(frozen=True, kw_only=True, eq=False)
class ImageEncoderSpec(ComponentSpec):
    """A network that describes an input image to the denoiser, once in a call."""

    on_lead = ("forward",)

    processor: str
    encode: Callable[[Network, Tokenizer, Image], Condition]
    """Computes what the pipeline would, from the network, its processor and an image."""

    def streamed_blocks(self, network: Network) -> list[str]:
        return _layers_of_encoder(network)


@dataclass(frozen=True, kw_only=True, eq=False)
class AutoencoderSpec(ComponentSpec):
    on_lead = ("encode", "decode")

    name: str = "vae"
    checkpoint_prefixes: tuple[str, ...] = ("first_stage_model.", "vae.")
    overflows_fp16: Callable[[Config], bool] = lambda config: bool(config.get("force_upcast", True))
    encode: Callable[[Network, Tensor], tuple[Tensor, Tensor]]
    """Returns the mean and the deviation of the pixels' latents, in the denoiser's scale."""
    encode_first_frame: Callable[[Network, Tensor], Tensor] | None = None
    """Returns what a model that animates an image is told of the clip with these pixels."""
    share_decoding: Callable[[Network, Group], None] | None = None
    """Makes the ranks of the sequence axis decode together. Each of them then holds the network."""
    channels: Callable[[Config], int] = lambda config: config["latent_channels"]
    tile_side: Callable[[Network], int] = lambda vae: vae.tile_sample_min_size


@dataclass(frozen=True, kw_only=True, eq=False)
class CheckerSpec(ComponentSpec):
    """A network that may black out a finished image."""

    on_lead = ("forward",)

    verdicts: str
    """The attribute of the pipeline's output that tells which images it blacked out."""
    settings_without: Mapping[str, object] = field(default_factory=dict)
    """What the pipeline must be told if the checker is left out."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ControlNetSpec(ComponentSpec):
    """Stands for all the ControlNets that a model is given."""

    name: str = CONTROLNET
    stackable: tuple[str, ...] = ()
    """The classes of which a pipeline takes more than one."""
    encodes_picture: bool = True
    """Whether a control image passes through the autoencoder."""
    config_of_file: Callable[[Config, LooseFile], Config | None] = lambda denoiser, file: None
    """Makes a single file's config from the denoiser's. It returns None if that is no ControlNet of this family."""
    set_attention: Callable[[Network, Kernel], None] = lambda network, kernel: None

    def streamed_blocks(self, network: Network) -> list[str]:
        lists = (each for each in network.children() if isinstance(each, nn.ModuleList))
        return paths_of(network, [block for each in lists for block in each])
