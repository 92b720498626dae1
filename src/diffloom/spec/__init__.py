"""The classes that describe a model family, the types in their signatures, and ready-made parts.

A plug-in imports nothing else from diffloom. docs/extending.md shows how to write one.
"""

from diffloom.kernels.attention import Kernel
from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs, LatentSpace, Wrapper
from diffloom.runtime.stock import Config, Network, Pipeline, Shapes, Tokenizer
from diffloom.spec.components import (
    AdaptedSpec,
    AutoencoderSpec,
    CheckerSpec,
    ComponentSpec,
    Condition,
    ControlNetSpec,
    ImageEncoderSpec,
    PromptUpsamplerSpec,
    StreamSpace,
    TextEncoderSpec,
)
from diffloom.spec.denoiser import DenoiserSpec, Parallelism, Tuning
from diffloom.spec.model import AdapterSpec, Flow, LatentSpec, ModelSpec, Preset
from diffloom.spec.parts.attention import SoftmaxAttention, cross_attention_tuning, install_attention, set_processors
from diffloom.spec.parts.autoencoders import SHIFTED_VAE, transformer_latents
from diffloom.spec.parts.denoisers import transformer_denoiser
from diffloom.spec.parts.encoders import embeds_named, encoded_by_pipeline, t5_encoder
from diffloom.spec.parts.sharding import divide_attention
from diffloom.spec.pipelines import CALL_NAMES, PipelineSpec, Sampling, Tasks, usual_tasks
from diffloom.split.group import Group
from diffloom.split.sequence import DividedTokens
from diffloom.split.stages import Block
from diffloom.split.tensor import TensorSharder, divide_feed_forward
from diffloom.weights.adapter_target import OriginalNames
from diffloom.weights.few_step_settings import FewStepSettings
from diffloom.weights.loose import LooseFile, Place
from diffloom.weights.source import Source

__all__ = [
    "CALL_NAMES",
    "SHIFTED_VAE",
    "AdaptedSpec",
    "AdapterSpec",
    "AutoencoderSpec",
    "Block",
    "CheckerSpec",
    "ComponentSpec",
    "Condition",
    "Config",
    "ControlNetSpec",
    "DenoiserInterface",
    "DenoiserSpec",
    "DividedTokens",
    "FewStepSettings",
    "Flow",
    "Forward",
    "Group",
    "ImageEncoderSpec",
    "Inputs",
    "Kernel",
    "LatentSpace",
    "LatentSpec",
    "LooseFile",
    "ModelSpec",
    "Network",
    "OriginalNames",
    "Parallelism",
    "Pipeline",
    "PipelineSpec",
    "Place",
    "Preset",
    "PromptUpsamplerSpec",
    "Sampling",
    "Shapes",
    "SoftmaxAttention",
    "Source",
    "StreamSpace",
    "Tasks",
    "TensorSharder",
    "TextEncoderSpec",
    "Tokenizer",
    "Tuning",
    "Wrapper",
    "cross_attention_tuning",
    "divide_attention",
    "divide_feed_forward",
    "embeds_named",
    "encoded_by_pipeline",
    "install_attention",
    "set_processors",
    "t5_encoder",
    "transformer_denoiser",
    "transformer_latents",
    "usual_tasks",
]
