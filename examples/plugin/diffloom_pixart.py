"""PixArt-Sigma as a diffloom family. Install this folder with pip, and run `diffloom doctor --family pixart`."""

import string

import diffusers
import torch
import transformers

from diffloom import spec

TEXT_TOKENS = 300
encode = spec.encoded_by_pipeline(
    "PixArtSigmaPipeline", "states", "mask", do_classifier_free_guidance=False, clean_caption=True
)


def predict(denoiser, noisy, time, condition):
    """Call the denoiser for training exactly as the pipeline does."""
    prediction = denoiser(
        noisy, encoder_hidden_states=condition["states"], encoder_attention_mask=condition["mask"], timestep=time
    ).sample
    return prediction[:, : noisy.shape[1]]  # The further channels are a learnt variance.


def blank_call(config, batch_size, height, width):
    """Return zeros in the shapes of the denoiser's arguments, with which the planner traces it."""
    return {
        "hidden_states": torch.zeros(batch_size, config.in_channels, height, width),
        "encoder_hidden_states": torch.zeros(batch_size, TEXT_TOKENS, config.caption_channels),
        "encoder_attention_mask": torch.zeros(batch_size, TEXT_TOKENS),
        "timestep": torch.zeros(batch_size),
    }


def tiny_pipeline():
    """Build a tiny stock pipeline for the doctor to compare with. Its odd number of heads exposes a wrong split."""
    vocabulary = [(token, -1.0) for token in ("<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase)]
    text = transformers.T5Config(vocab_size=len(vocabulary), d_model=16, d_kv=4, d_ff=37, num_layers=1, num_heads=3)
    return diffusers.PixArtSigmaPipeline(
        tokenizer=transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0),
        text_encoder=transformers.T5EncoderModel(text),
        vae=diffusers.AutoencoderKL(
            block_out_channels=(8, 8, 16),
            down_block_types=("DownEncoderBlock2D",) * 3,
            up_block_types=("UpDecoderBlock2D",) * 3,
            norm_num_groups=4,
        ),
        transformer=diffusers.PixArtTransformer2DModel(
            num_attention_heads=5,
            attention_head_dim=8,
            num_layers=3,
            cross_attention_dim=40,
            caption_channels=16,
            sample_size=8,
            use_additional_conditions=False,
        ),
        scheduler=diffusers.DPMSolverMultistepScheduler(),
    )


SPEC = spec.ModelSpec(
    title="PixArt-Sigma",
    components=(
        spec.transformer_denoiser(
            diffusers.PixArtTransformer2DModel,
            predict=predict,
            blank_call=blank_call,
            set_attention=spec.install_attention,
        ),
        spec.t5_encoder(("lora_te_",), encode=encode, most_tokens=TEXT_TOKENS),
        spec.SHIFTED_VAE,
    ),
    pipelines=spec.PipelineSpec(
        classes={"": {"text": "PixArtSigmaPipeline"}},
        fixed_arguments={"use_resolution_binning": False},
        embeds=spec.embeds_named(prompt_embeds="states", prompt_attention_mask="mask"),
    ),
    adapters=spec.AdapterSpec(recognises=lambda shapes: False),
    latent_space=spec.transformer_latents,
    tiny_pipeline=tiny_pipeline,
)
