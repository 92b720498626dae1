"""Tiny text-to-video pipelines."""

import diffusers
import transformers

from diffloom.families.shared import seeded
from support.zoo import parts
from support.zoo.parts import HEADS, LATENTS, T5_WIDTH, TEXT_WIDTH, WIDTH


def minimax_h3():
    statistics = {"latent_channels": 4, "latents_mean": (0.1, -0.1, 0.2, 0.0), "latents_std": (1.1, 0.9, 1.0, 1.2)}
    return parts.modular(
        diffusers.MiniMaxH3ModularPipeline,
        transformer=diffusers.MiniMaxH3Transformer3DModel(
            hidden_size=WIDTH,
            num_layers=3,
            num_refiner_layers=1,
            ffn_dim=37,
            in_channels=4,
            audio_in_channels=4,
            text_dim=TEXT_WIDTH,
            freq_dim=8,
            time_embed_hidden_dim=16,
            time_embed_dim=16,
            rope_freq_dim=1,
            **HEADS,
        ),
        vae=diffusers.AutoencoderKLMiniMaxH3(
            block_out_channels=(8,) * 4,
            layers_per_block=1,
            spatial_downsample_factors=(2, 2, 2, 2),
            temporal_downsample_factors=(1, 2, 2, 1),
            norm_num_groups=4,
            decoder_num_layers=1,
            decoder_num_attention_heads=2,
            decoder_attention_head_dim=8,
            **statistics,
        ),
        audio_vae=diffusers.AutoencoderKLMiniMaxH3Audio(
            encoder_dim=2,
            encoder_rates=(4, 5, 10),
            latent_dim=8,
            num_attention_heads=2,
            decoder_dim=16,
            decoder_rates=(10, 5, 4),
            decoder_kernel_sizes=(20, 9, 8),
            resblock_kernel_sizes=(3,),
            resblock_dilation_sizes=((1,),),
            sampling_rate=8000,  # The pipeline assumes 40 latents a second.
            **statistics,
        ),
        text_encoder=parts.qwen3_vl(transformers.Qwen3VLForConditionalGeneration, 51),
        tokenizer=seeded.qwen_tokenizer(),
        processor=parts.qwen3_vl_processor(),
        scheduler=diffusers.MiniMaxH3Scheduler(),
        audio_scheduler=diffusers.MiniMaxH3Scheduler(shift=3.0),
    )


def ltx_video():
    levels = {
        "block_out_channels": (8,) * 4,
        "layers_per_block": (1,) * 5,
        "spatio_temporal_scaling": (True, True, False, False),
    }
    return diffusers.LTXPipeline(
        transformer=diffusers.LTXVideoTransformer3DModel(
            num_layers=3, cross_attention_dim=WIDTH, caption_channels=T5_WIDTH, **HEADS, **LATENTS
        ),
        vae=diffusers.AutoencoderKLLTXVideo(
            latent_channels=4, patch_size=2, **levels, **{f"decoder_{name}": value for name, value in levels.items()}
        ),
        scheduler=parts.flow(use_dynamic_shifting=True, shift_terminal=0.1),
        **parts.t5_parts(),
    )


def helios(cls=diffusers.HeliosPipeline, stages=1):
    ends = [end / stages for end in range(stages + 1)]
    return cls(
        transformer=diffusers.HeliosTransformer3DModel(
            text_dim=T5_WIDTH, freq_dim=16, ffn_dim=37, num_layers=3, rope_dim=(4, 2, 2), **HEADS, **LATENTS
        ),
        vae=parts.family("wan")().vae,
        # With the default gamma, the pyramid's noise has a singular covariance, and factoring it can fail.
        scheduler=diffusers.HeliosScheduler(stages=stages, stage_range=ends, gamma=0.3),
        **parts.t5_parts(cls=transformers.UMT5EncoderModel),
    )


def helios_pyramid():
    return helios(diffusers.HeliosPyramidPipeline, stages=3)


def cogvideox():
    return diffusers.CogVideoXPipeline(
        transformer=diffusers.CogVideoXTransformer3DModel(
            num_attention_heads=3,
            attention_head_dim=16,
            num_layers=3,
            time_embed_dim=16,
            text_embed_dim=T5_WIDTH,
            sample_width=8,
            sample_height=4,
            sample_frames=9,
            use_rotary_positional_embeddings=True,
            **LATENTS,
        ),
        vae=diffusers.AutoencoderKLCogVideoX(
            block_out_channels=(8,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=4
        ),
        scheduler=diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction", timestep_spacing="trailing"),
        **parts.t5_parts(),
    )


def hunyuan_video():
    tokenizer = seeded.gemma_tokenizer()
    # The pipeline drops a fixed number of tokens from the start, so the padding must come last.
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    return diffusers.HunyuanVideoPipeline(
        transformer=diffusers.HunyuanVideoTransformer3DModel(
            num_layers=2,
            num_single_layers=2,
            num_refiner_layers=1,
            text_embed_dim=TEXT_WIDTH,
            pooled_projection_dim=8,
            rope_axes_dim=(2, 2, 4),
            **HEADS,
            **LATENTS,
        ),
        vae=diffusers.AutoencoderKLHunyuanVideo(
            latent_channels=4, block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=4
        ),
        text_encoder=parts.language_model(transformers.LlamaModel, 4, vocab_size=len(tokenizer)),
        tokenizer=tokenizer,
        scheduler=parts.flow(shift=7.0),
        **parts.clip_parts("_2", cls=transformers.CLIPTextModel),
    )


def mochi():
    return diffusers.MochiPipeline(
        transformer=diffusers.MochiTransformer3DModel(
            num_layers=3, pooled_projection_dim=16, text_embed_dim=T5_WIDTH, time_embed_dim=8, **HEADS
        ),
        vae=diffusers.AutoencoderKLMochi(
            encoder_block_out_channels=(32,) * 4, decoder_block_out_channels=(32,) * 4, layers_per_block=(1,) * 5
        ),
        scheduler=parts.flow(invert_sigmas=True),
        **parts.t5_parts(),
    )
