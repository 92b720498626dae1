"""Published architectures with seeded weights, as stock diffusers folders.

    python benchmarks/published.py sana-full     # prints the folder

Speed and memory depend on shapes only. Text encoders have their published width but one layer, except
for the Gemma of `sana-full` and the T5 of `flux-full`. `flux` has 2 + 4 of the 19 + 38 blocks
so that it fits an ordinary machine.
"""

import json
import sys
from pathlib import Path

import diffusers
import torch
import transformers
from accelerate import init_empty_weights

from diffloom.core.device import choose_device
from diffloom.core.storage import atomically, cache_folder
from diffloom.families import FAMILIES, seeded
from diffloom.weights.files import write_weights

TITLES = {"sd": "SD 1.5", "sdxl": "SDXL", "sana": "Sana 600M", "flux": "FLUX, 2 + 4 blocks"}
TARGETED = "sd", "sana", "flux"
PROMPT = "a red fox asleep on a mossy rock in a misty forest at dawn, soft light"


def _kl_autoencoder(widths=(128, 256, 512, 512), **config):
    return diffusers.AutoencoderKL(
        block_out_channels=widths,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
        **config,
    )


def _clip(cls=transformers.CLIPTextModel, width=768):
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 4 * width}
    return cls(transformers.CLIPTextConfig(**sizes, num_attention_heads=width // 64, num_hidden_layers=1))


def _sd():
    return {
        "unet": diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
        "vae": _kl_autoencoder(),
        "text_encoder": _clip(),
    }


def _sdxl():
    unet = diffusers.UNet2DConditionModel(
        sample_size=128,
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=(5, 10, 20),
        transformer_layers_per_block=(1, 2, 10),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    second = _clip(transformers.CLIPTextModelWithProjection, 1280)
    return {"unet": unet, "vae": _kl_autoencoder(), "text_encoder": _clip(), "text_encoder_2": second}


def _sana(layers=1, vocabulary=4096):
    levels = {
        "block_types": ("ResBlock",) * 3 + ("EfficientViTBlock",) * 3,
        "block_out_channels": (128, 256, 512, 512, 1024, 1024),
        "qkv_multiscales": ((),) * 3 + ((5,),) * 3,
    }
    return {
        "transformer": diffusers.SanaTransformer2DModel(
            num_attention_heads=36,
            num_layers=28,
            num_cross_attention_heads=16,
            cross_attention_head_dim=72,
            cross_attention_dim=1152,
            sample_size=16,
        ),
        "vae": diffusers.AutoencoderDC(
            encoder_layers_per_block=(2, 2, 2, 3, 3, 3),
            decoder_layers_per_block=(3,) * 6,
            downsample_block_type="conv",
            upsample_block_type="interpolate",
            scaling_factor=0.41407,
            **{f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in levels.items()},
        ),
        # The config's defaults are Gemma 2 2B.
        "text_encoder": transformers.Gemma2Model(
            transformers.Gemma2Config(num_hidden_layers=layers, vocab_size=vocabulary)
        ),
    }


_THIN_T5 = {"vocab_size": 128, "d_ff": 1024, "num_heads": 8, "num_layers": 1}
_T5_XXL = {"vocab_size": 32128, "d_ff": 10240, "num_heads": 64, "num_layers": 24}


def _flux(double=2, single=4, text=_THIN_T5, **vae):
    t5 = transformers.T5Config(d_model=4096, feed_forward_proj="gated-gelu", **text)
    return {
        "transformer": diffusers.FluxTransformer2DModel(
            num_layers=double, num_single_layers=single, guidance_embeds=True
        ),
        "vae": _kl_autoencoder(
            latent_channels=16,
            scaling_factor=0.3611,
            shift_factor=0.1159,
            use_quant_conv=False,
            use_post_quant_conv=False,
            **vae,
        ),
        "text_encoder": _clip(),
        "text_encoder_2": transformers.T5EncoderModel(t5),
    }


ARCHITECTURES = {
    "sd": _sd,
    "sdxl": _sdxl,
    "sana": _sana,
    "sana-full": lambda: _sana(26, 256000),
    "flux": _flux,
    "flux-thin-vae": lambda: _flux(widths=(8,) * 4, norm_num_groups=4, mid_block_add_attention=False),
    "flux-full": lambda: _flux(19, 38, _T5_XXL),
}


def _seeded_tensors(network):
    device = choose_device("auto")  # A CPU takes minutes for FLUX.1-dev.
    generator = torch.Generator(device).manual_seed(0)
    for name, empty in network.state_dict().items():
        if name in (getattr(network, "_tied_weights_keys", None) or ()):
            continue
        values = torch.rand(empty.shape, generator=generator, device=device).mul_(2).sub_(1)
        if empty.ndim > 1:
            values *= empty.shape[1:].numel() ** -0.5
        else:
            values = values * 0.02 + name.endswith("weight")
        yield name, values.bfloat16().cpu()


def save(name: str, folder: Path, *, weights: bool = True) -> None:
    """Tokenizers and the scheduler are the tiny pipeline's. Weights are stored in bf16."""
    seeded.save_tiny_pipeline(FAMILIES[name.partition("-")[0]], folder)
    index = json.loads((folder / "model_index.json").read_text())
    with init_empty_weights():
        networks = ARCHITECTURES[name]()
    for component, network in networks.items():
        library = index[component][0]
        for path in (folder / component).iterdir():
            path.unlink()
        save_config = network.save_config if library == "diffusers" else network.config.save_pretrained
        save_config(folder / component)
        if weights:
            write_weights(folder / component, library, _seeded_tensors(network))


def folder_of(name: str) -> Path:
    folder = cache_folder() / "benchmark-models-v1" / name
    if not folder.exists():
        with atomically(folder) as partial:
            save(name, partial)
    return folder


def first_denoiser_call(pipeline, denoiser, size: int, pictures: int = 1):
    """The arguments with which a pipeline calls its denoiser in the first step."""

    class CapturedError(Exception):
        pass

    def capture(module, args, kwargs):
        raise CapturedError(args, kwargs)

    pipeline.set_progress_bar_config(disable=True)
    extra = {"use_resolution_binning": False} if isinstance(pipeline, diffusers.SanaPipeline) else {}
    with denoiser.register_forward_pre_hook(capture, with_kwargs=True, prepend=True):
        try:
            pipeline([PROMPT] * pictures, width=size, height=size, generator=torch.manual_seed(0), **extra)
        except CapturedError as captured:
            return captured.args
    raise AssertionError("the pipeline never called its denoiser")


def denoiser_of(pipeline):
    return getattr(pipeline, "unet", None) or pipeline.transformer


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(folder_of(argument))
