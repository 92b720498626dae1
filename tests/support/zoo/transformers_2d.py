"""Tiny text-to-image pipelines whose denoiser is a transformer."""

import string

import diffusers
import torch
import transformers
from diffusers.pipelines.ideogram4.pipeline_ideogram4 import QWEN3_VL_ACTIVATION_LAYERS
from transformers.models.t5gemma.modeling_t5gemma import T5GemmaEncoder

from diffloom.families.shared import seeded
from diffloom.weights.processors import build_processor
from support.zoo import parts
from support.zoo.parts import HEADS, LATENTS, T5_WIDTH, TEXT_WIDTH, WIDTH

_LINEAR_SHIFT = {"use_dynamic_shifting": True, "time_shift_type": "linear", "base_shift": 0.25, "max_shift": 0.75}


def sd3():
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(
            sample_size=8,
            num_layers=3,
            joint_attention_dim=T5_WIDTH,
            caption_projection_dim=WIDTH,
            pooled_projection_dim=4 + 8,
            pos_embed_max_size=32,
            qk_norm="rms_norm",
            **HEADS,
            **LATENTS,
        ),
        vae=seeded.flux_vae(),
        scheduler=parts.flow(shift=3.0),
        **parts.clip_parts("", 4),
        **parts.clip_parts("_2", 8),
        **parts.t5_parts("_3"),
    )


def pixart():
    return diffusers.PixArtAlphaPipeline(
        transformer=diffusers.PixArtTransformer2DModel(
            sample_size=8, num_layers=3, cross_attention_dim=WIDTH, caption_channels=T5_WIDTH, **HEADS
        ),
        vae=seeded.vae(),
        scheduler=diffusers.DPMSolverMultistepScheduler(),
        **parts.t5_parts(),
    )


def auraflow():
    return diffusers.AuraFlowPipeline(
        transformer=diffusers.AuraFlowTransformer2DModel(
            sample_size=8,
            num_mmdit_layers=2,
            num_single_dit_layers=2,
            joint_attention_dim=T5_WIDTH,
            caption_projection_dim=WIDTH,
            **HEADS,
        ),
        vae=seeded.vae(),
        scheduler=parts.flow(shift=1.73),
        **parts.t5_parts(cls=transformers.UMT5EncoderModel),
    )


def lumina2():
    return diffusers.Lumina2Pipeline(
        transformer=diffusers.Lumina2Transformer2DModel(
            sample_size=8,
            in_channels=4,
            hidden_size=WIDTH,
            num_layers=3,
            num_refiner_layers=1,
            num_attention_heads=3,
            num_kv_heads=1,
            multiple_of=8,
            axes_dim_rope=(4, 2, 2),
            cap_feat_dim=TEXT_WIDTH,
        ),
        vae=parts.vae_by_8(scaling_factor=0.3611, shift_factor=0.1159),
        scheduler=parts.flow(shift=6.0),
        **parts.gemma_parts(),
    )


def cogview4():
    return diffusers.CogView4Pipeline(
        transformer=diffusers.CogView4Transformer2DModel(
            in_channels=4,
            out_channels=4,
            num_layers=3,
            text_embed_dim=TEXT_WIDTH,
            time_embed_dim=16,
            condition_dim=4,
            sample_size=8,
            **HEADS,
        ),
        vae=seeded.vae(scaling_factor=1.0, shift_factor=0.0),
        scheduler=parts.flow(**_LINEAR_SHIFT),
        **parts.gemma_parts(transformers.GlmModel),
    )


def hunyuan_dit():
    letters = string.ascii_lowercase
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    bert = transformers.BertConfig(
        vocab_size=len(tokens), hidden_size=12, intermediate_size=37, num_hidden_layers=2, num_attention_heads=2
    )
    return diffusers.HunyuanDiTPipeline(
        transformer=diffusers.HunyuanDiT2DModel(
            sample_size=8,
            in_channels=4,
            patch_size=2,
            hidden_size=WIDTH,
            num_layers=4,
            cross_attention_dim=bert.hidden_size,
            cross_attention_dim_t5=T5_WIDTH,
            pooled_projection_dim=8,
            **HEADS,
        ),
        vae=parts.vae_by_8(),
        text_encoder=transformers.BertModel(bert),
        tokenizer=transformers.BertTokenizer(vocab=vocabulary, model_max_length=77),
        scheduler=diffusers.DDPMScheduler(prediction_type="v_prediction", clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
        **parts.t5_parts("_2"),
    )


def lumina():
    pipeline = diffusers.LuminaPipeline(
        transformer=diffusers.LuminaNextDiT2DModel(
            sample_size=8,
            hidden_size=WIDTH,
            num_layers=3,
            num_attention_heads=3,
            num_kv_heads=1,
            multiple_of=8,
            cross_attention_dim=TEXT_WIDTH,
        ),
        vae=parts.vae_by_8(),
        scheduler=parts.flow(),
        **parts.gemma_parts(transformers.GemmaModel),
    )
    torch.nn.init.normal_(pipeline.transformer.pad_token)  # It starts uninitialised.
    return pipeline


def cogview3():
    return diffusers.CogView3PlusPipeline(
        transformer=diffusers.CogView3PlusTransformer2DModel(
            num_layers=3,
            text_embed_dim=T5_WIDTH,
            time_embed_dim=16,
            condition_dim=4,
            pos_embed_max_size=32,
            sample_size=8,
            **HEADS,
            **LATENTS,
        ),
        vae=seeded.vae(scaling_factor=1.0),
        scheduler=diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction", timestep_spacing="trailing"),
        **parts.t5_parts(),
    )


def glm_image():
    codes = 32
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=seeded.qwen_tokenizer().get_vocab(),
        merges=[],
        bos_token="<|im_start|>",
        extra_special_tokens={
            "image_token": "<|image_pad|>",
            "grid_bos_token": "<|vision_start|>",
            "grid_eos_token": "<|vision_end|>",
        },
    )
    rope = {"rope_type": "default", "mrope_section": [1, 1, 1]}
    config = transformers.GlmImageConfig(
        text_config=seeded.qwen_sizes(
            1,
            vision_vocab_size=codes,
            rope_parameters=rope,
            pad_token_id=tokenizer.pad_token_id,
            eos_token_id=None,
            initializer_range=0.5,  # With smaller weights, every prompt samples the same codes.
        ),
        vision_config={"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "image_size": 32},
        vq_config={"embed_dim": 8, "num_embeddings": codes, "latent_channels": 8},
        image_token_id=tokenizer.image_token_id,
        image_start_token_id=tokenizer.bos_token_id,
        image_end_token_id=tokenizer.convert_tokens_to_ids("<|im_end|>"),
    )
    images = transformers.GlmImageImageProcessorPil()
    template = "{{ messages[0].content[-1].text }}"
    return diffusers.GlmImagePipeline(
        transformer=diffusers.GlmImageTransformer2DModel(
            num_layers=3,
            text_embed_dim=T5_WIDTH,
            time_embed_dim=16,
            condition_dim=4,
            prior_vq_quantizer_codebook_size=codes,
            **HEADS,
            **LATENTS,
        ),
        vae=parts.vae_by_8(latents_mean=[0.1, -0.1, 0.2, 0.0], latents_std=[1.1, 0.9, 1.0, 1.2]),
        vision_language_encoder=transformers.GlmImageForConditionalGeneration(config),
        processor=build_processor(transformers.GlmImageProcessor, images, tokenizer, chat_template=template),
        scheduler=parts.flow(**_LINEAR_SHIFT),
        **parts.t5_parts(),
    )


def ideogram4():
    def transformer():
        return diffusers.Ideogram4Transformer2DModel(
            in_channels=16,
            num_layers=3,
            intermediate_size=37,
            adaln_dim=16,
            llm_features_dim=len(QWEN3_VL_ACTIVATION_LAYERS) * TEXT_WIDTH,
            mrope_section=(2, 1, 1),
            **HEADS,
        )

    one_head = {"num_attention_heads": 1, "num_key_value_heads": 1}  # Each prompt is padded to 2,048 tokens.
    return diffusers.Ideogram4Pipeline(
        transformer=transformer(),
        unconditional_transformer=transformer(),
        vae=parts.flux2_vae(),
        text_encoder=parts.qwen3_vl(transformers.Qwen3VLModel, max(QWEN3_VL_ACTIVATION_LAYERS) + 1, **one_head),
        tokenizer=parts.chat_tokenizer(),
        scheduler=parts.flow(),
    )


def ideogram46():
    base = ideogram4()
    transformer = parts.shaped_like(base.transformer, diffusers.Ideogram46Transformer2DModel, ref_in_channels=64)
    return parts.recast(base, diffusers.Ideogram46Pipeline, transformer=transformer, min_image_side=16)


def ernie_image():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Mistral3Config(
        vision_config=vision | {"model_type": "pixtral"},
        text_config=seeded.qwen_sizes(3, head_dim=8, model_type="mistral"),
    )
    return diffusers.ErnieImagePipeline(
        transformer=diffusers.ErnieImageTransformer2DModel(
            hidden_size=WIDTH,
            num_attention_heads=3,
            num_layers=3,
            ffn_hidden_size=37,
            in_channels=16,
            out_channels=16,
            text_in_dim=TEXT_WIDTH,
            rope_axes_dim=(4, 2, 2),
        ),
        vae=parts.flux2_vae(),
        text_encoder=transformers.Mistral3Model(config),
        tokenizer=seeded.qwen_tokenizer(),
        scheduler=parts.flow(shift=3.0),
    )


def nucleus():
    pipeline = diffusers.NucleusMoEImagePipeline(
        transformer=diffusers.NucleusMoEImageTransformer2DModel(
            in_channels=16,
            out_channels=4,
            num_layers=5,  # The first three and the last have no experts.
            joint_attention_dim=TEXT_WIDTH,
            axes_dims_rope=(2, 2, 4),
            num_experts=4,
            moe_intermediate_dim=16,
            capacity_factors=2.0,
            **HEADS,
        ),
        vae=parts.qwen_image_vae(),
        text_encoder=parts.qwen3_vl(transformers.Qwen3VLForConditionalGeneration, 9),
        processor=parts.qwen3_vl_processor(),
        scheduler=parts.flow(),
    )
    for name, parameter in pipeline.transformer.named_parameters():
        if ".experts." in name:  # They start uninitialised.
            torch.nn.init.normal_(parameter, std=0.1)
    return pipeline


def ovis():
    return diffusers.OvisImagePipeline(
        transformer=diffusers.OvisImageTransformer2DModel(
            in_channels=16,
            out_channels=16,
            num_layers=2,
            num_single_layers=2,
            joint_attention_dim=TEXT_WIDTH,
            axes_dims_rope=(2, 2, 4),
            **HEADS,
        ),
        vae=seeded.flux_vae(),
        text_encoder=parts.language_model(transformers.Qwen3Model),
        tokenizer=seeded.qwen_tokenizer(),
        scheduler=parts.flow(shift=3.0, use_dynamic_shifting=True),
    )


def prx():
    tokenizer = seeded.gemma_tokenizer()
    tokenizer.model_max_length = 256
    sizes = seeded.qwen_sizes(2, head_dim=8, vocab_size=len(tokenizer))
    config = transformers.T5GemmaConfig(encoder=sizes, is_encoder_decoder=False, vocab_size=len(tokenizer))
    encoder = T5GemmaEncoder(config.encoder)
    encoder.config = config  # diffusers loads the encoder from the whole model's config.
    return diffusers.PRXPipeline(
        transformer=diffusers.PRXTransformer2DModel(
            in_channels=4, context_in_dim=TEXT_WIDTH, hidden_size=WIDTH, num_heads=3, depth=3, axes_dim=[4, 4]
        ),
        vae=seeded.flux_vae(),
        text_encoder=encoder,
        tokenizer=tokenizer,
        scheduler=parts.flow(shift=3.0),
    )


def _long_clip(width):
    config = seeded.clip(transformers.CLIPTextModelWithProjection, width).config
    config.max_position_embeddings = 128
    return transformers.CLIPTextModelWithProjection(config)


def hidream():
    return diffusers.HiDreamImagePipeline(
        transformer=diffusers.HiDreamImageTransformer2DModel(
            patch_size=2,
            num_layers=2,
            num_single_layers=1,
            num_attention_heads=1,  # The pipeline scales every size to 4,096 tokens.
            attention_head_dim=16,
            caption_channels=[T5_WIDTH, TEXT_WIDTH],
            text_emb_dim=4 + 8,
            axes_dims_rope=(8, 4, 4),
            llama_layers=[0, 1, 2],
            **LATENTS,
        ),
        vae=diffusers.AutoencoderKL(
            block_out_channels=(8,), norm_num_groups=4, mid_block_add_attention=False, shift_factor=0.1159
        ),
        text_encoder_4=parts.language_model(transformers.LlamaForCausalLM, 3),
        tokenizer_4=seeded.qwen_tokenizer(),
        text_encoder=_long_clip(4),
        tokenizer=seeded.clip_tokenizer(),
        text_encoder_2=_long_clip(8),
        tokenizer_2=seeded.clip_tokenizer(),
        scheduler=parts.flow(shift=3.0),
        **parts.t5_parts("_3"),
    )


def z_image_omni():
    base = parts.family("zimage")()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return parts.recast(
        base,
        diffusers.ZImageOmniPipeline,
        transformer=parts.shaped_like(base.transformer, diffusers.ZImageTransformer2DModel, siglip_feat_dim=8),
        siglip=transformers.Siglip2VisionModel(transformers.Siglip2VisionConfig(**sizes)),
        siglip_processor=transformers.Siglip2ImageProcessorPil(),
    )
