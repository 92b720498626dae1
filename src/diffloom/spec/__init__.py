"""What a model family declares about itself, and ready parts for that. docs/families.md shows how to write one."""

from diffloom.runtime.interface import DenoiserInterface, LatentSpace
from diffloom.spec.components import (
    AdaptedSpec,
    AutoencoderSpec,
    CheckerSpec,
    ComponentSpec,
    Condition,
    ControlNetSpec,
    ImageEncoderSpec,
    TextEncoderSpec,
)
from diffloom.spec.denoiser import DenoiserSpec, Parallelism, Tuning
from diffloom.spec.model import AdapterSpec, Flow, ModelSpec
from diffloom.spec.parts.attention import SoftmaxAttention, cross_attention_tuning, divide_attention
from diffloom.spec.parts.autoencoders import SHIFTED_VAE
from diffloom.spec.parts.encoders import t5_encoder
from diffloom.spec.pipelines import PipelineSpec, Sampling
from diffloom.spec.presets import Preset
from diffloom.split.sequence import DividedTokens
from diffloom.split.stages import Block
from diffloom.split.tensor import TensorSharder, divide_feed_forward
from diffloom.weights.few_step_settings import FewStepSettings

__all__ = [
    "SHIFTED_VAE",
    "AdaptedSpec",
    "AdapterSpec",
    "AutoencoderSpec",
    "Block",
    "CheckerSpec",
    "ComponentSpec",
    "Condition",
    "ControlNetSpec",
    "DenoiserInterface",
    "DenoiserSpec",
    "DividedTokens",
    "FewStepSettings",
    "Flow",
    "ImageEncoderSpec",
    "LatentSpace",
    "ModelSpec",
    "Parallelism",
    "PipelineSpec",
    "Preset",
    "Sampling",
    "SoftmaxAttention",
    "TensorSharder",
    "TextEncoderSpec",
    "Tuning",
    "cross_attention_tuning",
    "divide_attention",
    "divide_feed_forward",
    "t5_encoder",
]
