"""Tiny text-to-image pipelines whose denoiser is a UNet."""

import io
import string
import tempfile
from pathlib import Path

import diffusers
import sentencepiece
import torch
import transformers
from diffusers.pipelines.kandinsky.text_encoder import MCLIPConfig, MultilingualCLIP
from diffusers.pipelines.kolors.text_encoder import ChatGLMConfig, ChatGLMModel
from diffusers.pipelines.kolors.tokenizer import ChatGLMTokenizer

from diffloom.families.shared import seeded
from support.zoo import parts
from support.zoo.parts import T5_WIDTH, TEXT_WIDTH

_EMBEDDING = 16
"""The width of Kandinsky's image embeddings."""


def _simple_unet(**config):
    """Build the kind of UNet that Kandinsky 2 and DeepFloyd IF have."""
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 24),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"),
        mid_block_type="UNetMidBlock2DSimpleCrossAttn",
        up_block_types=("SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"),
        attention_head_dim=8,
        cross_attention_dim=16,
        resnet_time_scale_shift="scale_shift",
        **config,
    )


def _movq():
    return diffusers.VQModel(
        block_out_channels=(32,) * 4,  # The spatial norm always has 32 groups.
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        latent_channels=4,
        vq_embed_dim=4,
        num_vq_embeddings=16,
        norm_type="spatial",
    )


def _prior_parts():
    """Return the components of Kandinsky's prior, by their names in a combined pipeline."""
    prior = diffusers.PriorTransformer(
        num_attention_heads=3, attention_head_dim=8, num_layers=2, embedding_dim=_EMBEDDING
    )
    torch.nn.init.ones_(prior.clip_std)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, projection_dim=_EMBEDDING, **sizes)
    return {
        "prior_prior": prior,
        "prior_image_encoder": transformers.CLIPVisionModelWithProjection(vision),
        "prior_text_encoder": seeded.clip(transformers.CLIPTextModelWithProjection, _EMBEDDING),
        "prior_tokenizer": seeded.clip_tokenizer(),
        "prior_scheduler": diffusers.UnCLIPScheduler(prediction_type="sample", clip_sample_range=10.0),
        "prior_image_processor": transformers.CLIPImageProcessorPil(size=8, crop_size=8),
    }


def kandinsky22():
    return diffusers.KandinskyV22CombinedPipeline(
        unet=_simple_unet(
            out_channels=8, addition_embed_type="image", encoder_hid_dim=_EMBEDDING, encoder_hid_dim_type="image_proj"
        ),
        scheduler=diffusers.DDPMScheduler(variance_type="learned_range", clip_sample_range=2.0),
        movq=_movq(),
        **_prior_parts(),
    )


def kandinsky():
    pieces = ("<s>", "<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, "<mask>")
    tokenizer = transformers.XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces], model_max_length=77)
    sizes = {"hidden_size": 12, "intermediate_size": 37, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = MCLIPConfig(transformerDimSize=12, imageDimSize=16, vocab_size=len(tokenizer), **sizes)
    return diffusers.KandinskyCombinedPipeline(
        unet=_simple_unet(
            out_channels=8,
            addition_embed_type="text_image",
            encoder_hid_dim=config.hidden_size,
            encoder_hid_dim_type="text_image_proj",
        ),
        text_encoder=MultilingualCLIP(config),
        tokenizer=tokenizer,
        scheduler=diffusers.DDIMScheduler(clip_sample_range=2.0),
        movq=_movq(),
        **_prior_parts(),
    )


def kandinsky3():
    return diffusers.Kandinsky3Pipeline(
        unet=diffusers.Kandinsky3UNet(
            time_embedding_dim=16,
            groups=2,
            attention_head_dim=8,
            layers_per_block=2,
            block_out_channels=(16, 32),
            cross_attention_dim=16,
            encoder_hid_dim=T5_WIDTH,
        ),
        scheduler=diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2"),
        movq=_movq(),
        **parts.t5_parts(),
    )


def deepfloyd_if():
    return diffusers.IFPipeline(
        unet=_simple_unet(
            in_channels=3,
            out_channels=6,
            addition_embed_type="text",
            addition_embed_type_num_heads=2,
            encoder_hid_dim=T5_WIDTH,
        ),
        scheduler=diffusers.DDPMScheduler(
            beta_schedule="squaredcos_cap_v2", thresholding=True, sample_max_value=1.5, variance_type="learned_range"
        ),
        safety_checker=None,
        feature_extractor=None,
        watermarker=None,
        requires_safety_checker=False,
        **parts.t5_parts(),
    )


def lcm():
    base = parts.family("sd")()
    return parts.recast(
        base,
        diffusers.LatentConsistencyModelPipeline,
        unet=parts.shaped_like(base.unet, diffusers.UNet2DConditionModel, time_cond_proj_dim=8),
        scheduler=diffusers.LCMScheduler(),
    )


def _chatglm_tokenizer():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(string.ascii_letters + string.digits + string.punctuation)]),
        model_writer=model,
        model_type="char",
        vocab_size=98,
        minloglevel=2,
    )
    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name) / "tokenizer.model"
    path.write_bytes(model.getvalue())
    tokenizer = ChatGLMTokenizer(str(path))
    tokenizer.folder = folder  # Saving the tokenizer copies its file.
    return tokenizer


def kolors():
    base = parts.family("sdxl")()
    tokenizer = _chatglm_tokenizer()
    config = ChatGLMConfig(
        num_layers=2,
        padded_vocab_size=tokenizer.vocab_size,
        hidden_size=TEXT_WIDTH,
        ffn_hidden_size=37,
        kv_channels=8,
        num_attention_heads=3,
        use_cache=False,
        original_rope=True,
    )
    encoder = ChatGLMModel(config, empty_init=False)
    for name, parameter in encoder.named_parameters():
        if "layernorm" in name:  # Its norms start uninitialised.
            torch.nn.init.ones_(parameter)
    return diffusers.KolorsPipeline(
        unet=parts.shaped_like(base.unet, diffusers.UNet2DConditionModel, encoder_hid_dim=TEXT_WIDTH),
        vae=base.vae,
        text_encoder=encoder,
        tokenizer=tokenizer,
        scheduler=base.scheduler,
    )
