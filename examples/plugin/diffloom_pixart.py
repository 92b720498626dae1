"""PixArt-Sigma as a diffloom family. Install this folder with pip, and run `diffloom doctor --family pixart`."""

import math
import string

import diffusers
import torch
import transformers
from diffusers.models.modeling_outputs import Transformer2DModelOutput

from diffloom import spec

TEXT_TOKENS = 300


def encode(network, tokenizer, captions, index):
    """Encode captions for training exactly as the pipeline does."""
    pipeline = diffusers.PixArtSigmaPipeline(tokenizer, network, None, None, None)
    states, mask, *_ = pipeline.encode_prompt(list(captions), False, device=network.device, clean_caption=True)
    return {"states": states, "mask": mask}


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


def blocks(denoiser):
    """List the transformer's blocks. All cost the same, and each one's output has the shape of its first argument."""
    names = (f"transformer_blocks.{index}" for index in range(len(denoiser.transformer_blocks)))
    return [spec.Block(name, 1, lambda block, states, *args, **kwargs: states) for name in names]


def set_attention(denoiser, sequence, kernel):
    """Install diffloom's attention. Under a sequence split, self-attention reaches across the devices' tokens."""
    across = kernel
    if sequence.size > 1:
        across = spec.DividedTokens(sequence, kernel)
        across.divide_at(denoiser.transformer_blocks, {"hidden_states": 1}, ["hidden_states"])
        across.gather_after(denoiser.transformer_blocks[-1])
    for block in denoiser.transformer_blocks:
        block.attn1.set_processor(spec.SoftmaxAttention(across))
        block.attn2.set_processor(spec.SoftmaxAttention(kernel))


def sequence_traffic(denoiser, grid, ranks):
    """Count the elements and the exchanges of a sequence split: each block sends Q, K and V, and gets the result."""
    count = denoiser.config.num_layers
    return 4 * count * math.prod(grid) * denoiser.inner_dim * (ranks - 1) / ranks, 2 * count


def divide(denoiser, sharder):
    """Apply tensor parallelism to each block's attentions and MLP."""
    for block in denoiser.transformer_blocks:
        spec.divide_attention(sharder, block.attn1)
        spec.divide_attention(sharder, block.attn2)
        spec.divide_feed_forward(sharder, [block.ff.net[0].proj], block.ff.net[2])


def latent_space(source):
    """Return the sizes of a model's latents, from its configs."""
    config = source.config_of("transformer")
    factor = 2 ** (len(source.config_of("vae")["block_out_channels"]) - 1)
    stride = factor * config["patch_size"]
    side = config["sample_size"] * factor
    return spec.LatentSpace(config["in_channels"], factor, stride, multiple=math.lcm(8, stride), native_side=side)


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
        spec.DenoiserSpec(
            name="transformer",
            interface=spec.DenoiserInterface(
                latents="hidden_states",
                time="timestep",
                text="encoder_hidden_states",
                output=Transformer2DModelOutput,
                exact=("encoder_attention_mask", "added_cond_kwargs"),
            ),
            predict=predict,
            blank_call=blank_call,
            blocks=blocks,
            lora_targets=("to_q", "to_k", "to_v", "to_out.0"),
            divide=divide,
            parallelism=spec.Parallelism(
                most_heads=lambda denoiser: denoiser.config.num_attention_heads,
                sequence_by="tokens",
                sequence_traffic=sequence_traffic,
            ),
            tuning=spec.cross_attention_tuning(set_attention=set_attention),
        ),
        spec.t5_encoder(("lora_te_",), encode=encode, most_tokens=TEXT_TOKENS),
        spec.SHIFTED_VAE,
    ),
    pipelines=spec.PipelineSpec(
        classes={"": {"text": "PixArtSigmaPipeline"}},
        fixed_arguments={"use_resolution_binning": False},
        embeds=lambda condition: {"prompt_embeds": condition["states"], "prompt_attention_mask": condition["mask"]},
    ),
    adapters=spec.AdapterSpec(recognises=lambda shapes: False),
    latent_space=latent_space,
    tiny_pipeline=tiny_pipeline,
)
