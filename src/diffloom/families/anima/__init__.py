"""The Anima family: Base, Aesthetic and Turbo. diffusers has it only as a modular pipeline."""

from dataclasses import replace
from typing import Any

import diffusers
import torch
import transformers
from diffusers.models.transformers.transformer_cosmos import CosmosTransformerBlock
from torch import Tensor

from diffloom import spec
from diffloom.families.anima import names, transformer
from diffloom.families.anima.padding_mask import resize_mask_with_torch
from diffloom.families.anima.text import CONDITIONER, TEXT_ENCODER, TOKENIZERS
from diffloom.families.shared import qwen_autoencoder, seeded
from diffloom.families.shared.language_models import MAX_TOKENS
from diffloom.options import MAX_SIDE
from diffloom.spec import Condition, Config, Inputs, LatentSpace, Network, Pipeline, Source

_PIPELINE = "AnimaModularPipeline"


def _latent_space(source: Source) -> LatentSpace:
    return replace(qwen_autoencoder.latent_space(source), channels=source.config_of("transformer")["in_channels"])


def _predict(denoiser: Network, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
    resize_mask_with_torch(denoiser)  # The benchmark's peft loop passes a stock denoiser.
    prediction = denoiser(
        hidden_states=noisy.unsqueeze(2),
        timestep=time,
        encoder_hidden_states=condition["states"],
        padding_mask=noisy.new_zeros(1, 1, *noisy.shape[2:]),
    ).sample
    return prediction.squeeze(2)


def _blank_call(config: Any, batch_size: int, height: int, width: int) -> Inputs:
    return {
        "hidden_states": torch.zeros(batch_size, config.in_channels, 1, height, width),
        "timestep": torch.zeros(batch_size),
        "encoder_hidden_states": torch.zeros(batch_size, MAX_TOKENS, config.text_embed_dim),
        "padding_mask": torch.zeros(1, 1, height, width),
    }


def _tune(denoiser: Network, index: Config) -> None:
    resize_mask_with_torch(denoiser)
    transformer.keep_residual_in_fp32(denoiser)
    # The stock rotary embedding runs out of positions above 2048 pixels, which a hires fix soon reaches.
    denoiser.rope.max_size = [*denoiser.rope.max_size, MAX_SIDE]


def _mend(pipeline: Pipeline) -> None:
    if pipeline.transformer is not None:
        resize_mask_with_torch(pipeline.transformer)


def _tiny_pipeline() -> Pipeline:
    t5_tokenizer = seeded.t5_tokenizer()
    pipeline = diffusers.AnimaAutoBlocks().init_pipeline()
    pipeline.update_components(
        transformer=diffusers.CosmosTransformer3DModel(
            in_channels=4,
            out_channels=4,
            num_attention_heads=5,
            attention_head_dim=12,
            num_layers=4,
            mlp_ratio=1.25,
            text_embed_dim=16,
            adaln_lora_dim=8,
            rope_scale=(1.0, 4.0, 4.0),
            extra_pos_embed_type=None,
        ),
        text_conditioner=diffusers.AnimaTextConditioner(
            source_dim=24,
            target_dim=16,
            model_dim=16,
            num_layers=2,
            num_attention_heads=2,
            target_vocab_size=len(t5_tokenizer),
            min_sequence_length=48,
        ),
        text_encoder=transformers.Qwen3Model(transformers.Qwen3Config(**seeded.qwen_sizes(2, head_dim=8))),
        tokenizer=seeded.qwen_tokenizer(),
        t5_tokenizer=t5_tokenizer,
        vae=qwen_autoencoder.tiny_autoencoder(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )
    return pipeline


SPEC = spec.ModelSpec(
    title="Anima",
    components=(
        spec.transformer_denoiser(
            diffusers.CosmosTransformer3DModel,
            branches="calls",
            predict=_predict,
            blank_call=_blank_call,
            tune=_tune,
            overflows_fp16=lambda config: True,
            original_names=names.NAMES.original_names,
            places=names.transformer_places,
            set_attention=transformer.set_attention,
            fused_blocks={CosmosTransformerBlock: transformer.fused_block},
            dynamic_dims={"encoder_hidden_states": 1, "attention_mask": -1},
        ),
        TEXT_ENCODER,
        CONDITIONER,
        qwen_autoencoder.QWEN_VAE,
    ),
    pipelines=spec.PipelineSpec(
        classes={"": {"text": _PIPELINE, "redraw": _PIPELINE}},
        tune=_mend,
        mend_stock=_mend,
        embeds=spec.embeds_named(prompt_embeds="states"),
        as_latents=lambda sample, height, width: sample.squeeze(2),
    ),
    adapters=spec.AdapterSpec(
        recognises=names.recognises,
        architecture=lambda source: "anima-preview",
        kohya_header=lambda source: {"ss_network_module": "networks.lora_anima", "ss_base_model_version": "anima"},
    ),
    latent_space=_latent_space,
    flow=spec.Flow(training_shift=1.0),
    presets=(
        spec.Preset(
            name="turbo",
            settings=spec.FewStepSettings(steps=8, guidance=1),
            checkpoints=("turbo",),
            loras=("anima ... turbo", "turbo + Nstep"),
        ),
    ),
    base_of=names.base_of,
    helpers=TOKENIZERS,
    licence="CircleStone Labs Non-Commercial License",
    tiny_pipeline=_tiny_pipeline,
)
