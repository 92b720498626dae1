"""Published architectures with seeded weights, as stock diffusers folders.

    python benchmarks/published.py sana-full     # prints the folder

Speed and memory depend on shapes only. Text encoders have their published width but one layer. `flux` has 2 + 4 of the
19 + 38 blocks so that it fits an ordinary machine, and the later families likewise. The `-full` forms have everything.
"""

import json
import re
import sys
from pathlib import Path

import diffusers
import torch
import transformers
from accelerate import init_empty_weights

from diffloom.device.capabilities import choose_device
from diffloom.families import FAMILIES
from diffloom.families.sana.instruction import usual_instruction
from diffloom.families.shared import seeded
from diffloom.io.storage import atomically, cache_folder
from diffloom.weights.files import WEIGHT_STEMS, write_weights
from diffloom.weights.networks import tied_keys

TITLES = {"sd": "SD 1.5", "sdxl": "SDXL", "sana": "Sana 600M", "flux": "FLUX, 2 + 4 blocks"}
TITLES |= {"zimage": "Z-Image, 2 + 3 blocks", "klein": "klein 4B, 1 + 4 blocks", "qwen": "Qwen-Image, 3 blocks"}
TITLES |= {"krea": "Krea 2, 2 blocks", "wan": "Wan 1.3B, 2 blocks and 29 frames"}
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


def _clip(cls=transformers.CLIPTextModel, width=768, layers=1):
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 4 * width}
    return cls(transformers.CLIPTextConfig(**sizes, num_attention_heads=width // 64, num_hidden_layers=layers))


def _sd(layers=1):
    return {
        "unet": diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
        "vae": _kl_autoencoder(),
        "text_encoder": _clip(layers=layers),
    }


def _sdxl(layers=(1, 1)):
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
    first, second = _clip(layers=layers[0]), _clip(transformers.CLIPTextModelWithProjection, 1280, layers[1])
    return {"unet": unet, "vae": _kl_autoencoder(), "text_encoder": first, "text_encoder_2": second}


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
        "vae": _flux_autoencoder(**vae),
        "text_encoder": _clip(layers=12 if text is _T5_XXL else 1),
        "text_encoder_2": transformers.T5EncoderModel(t5),
    }


def _flux_autoencoder(**config):
    return _kl_autoencoder(
        latent_channels=16,
        scaling_factor=0.3611,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
        **config,
    )


def _qwen(width, layers, is_whole, **more):
    """Unless it is whole, only its width is the published one."""
    sizes = {"intermediate_size": 9728, "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151936}
    thin = {"intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 512}
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "head_dim": 128,
        **sizes,
        **more,
        **({} if is_whole else thin),
    }


def _z_image(is_whole=False):
    blocks = {} if is_whole else {"n_layers": 3, "n_refiner_layers": 1}
    return {
        "transformer": diffusers.ZImageTransformer2DModel(axes_lens=[1536, 512, 512], **blocks),
        "vae": _flux_autoencoder(),
        "text_encoder": transformers.Qwen3Model(transformers.Qwen3Config(**_qwen(2560, 36, is_whole))),
    }


def klein(heads=24, double=1, single=4, width=2560, is_whole=False):
    qwen = _qwen(
        width, 36, is_whole, tie_word_embeddings=width == 2560, intermediate_size=9728 if width == 2560 else 12288
    )
    return {
        "transformer": diffusers.Flux2Transformer2DModel(
            num_layers=double,
            num_single_layers=single,
            num_attention_heads=heads,
            joint_attention_dim=3 * width,
            guidance_embeds=False,
        ),
        "vae": diffusers.AutoencoderKLFlux2(),
        "text_encoder": transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**qwen)),
    }


def _qwen_image(is_whole=False):
    rope = {"rope_type": "default", "mrope_section": [16, 24, 24]}
    text = _qwen(
        3584, 28 if is_whole else 1, is_whole, intermediate_size=18944, vocab_size=152064, rope_parameters=rope
    )
    text |= {"num_attention_heads": 28, "num_key_value_heads": 4}
    vision = {"depth": 32 if is_whole else 1, "hidden_size": 1280, "intermediate_size": 3420}
    return {
        "transformer": diffusers.QwenImageTransformer2DModel(num_layers=60 if is_whole else 3),
        "vae": diffusers.AutoencoderKLQwenImage(),
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(
            transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
        ),
    }


def _krea(is_whole=False):
    rope = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    vision = {"depth": 24 if is_whole else 1, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560}
    vision["deepstack_visual_indexes"] = [5, 11, 17] if is_whole else []
    return {
        "transformer": diffusers.Krea2Transformer2DModel(num_layers=28 if is_whole else 2),
        "vae": diffusers.AutoencoderKLQwenImage(),
        "text_encoder": transformers.Qwen3VLModel(
            transformers.Qwen3VLConfig(
                text_config=_qwen(2560, 36, is_whole, rope_parameters=rope), vision_config=vision
            )
        ),
    }


def _chroma():
    parts = _flux(text=_T5_XXL)
    return {
        "transformer": diffusers.ChromaTransformer2DModel(),
        "vae": parts["vae"],
        "text_encoder": parts["text_encoder_2"],
    }


def _flux2():
    return {
        "transformer": diffusers.Flux2Transformer2DModel(),
        "vae": diffusers.AutoencoderKLFlux2(),
        "text_encoder": transformers.Mistral3ForConditionalGeneration(
            transformers.Mistral3Config(tie_word_embeddings=False)
        ),
    }


_UMT5_XXL = _T5_XXL | {"vocab_size": 256384}
_WAN_22_VAE = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
_WAN_22_VAE |= {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
_WAN_22_VAE |= {"latents_mean": [0] * 48, "latents_std": [1] * 48}


def _wan(heads=12, width=8960, blocks=30, text=_UMT5_XXL, channels=(16, 16), experts=1, **vae):
    sizes = {"num_attention_heads": heads, "ffn_dim": width, "num_layers": blocks}
    sizes |= dict(zip(("in_channels", "out_channels"), channels, strict=True))
    return {
        **{name: diffusers.WanTransformer3DModel(**sizes) for name in ("transformer", "transformer_2")[:experts]},
        "vae": diffusers.AutoencoderKLWan(**vae),
        "text_encoder": transformers.UMT5EncoderModel(transformers.UMT5Config(d_model=4096, **text)),
    }


_SECOND_EXPERT = {"transformer_2": ["diffusers", "WanTransformer3DModel"]}
_INDEXES = {
    "wan-5b": {"expand_timesteps": True},
    "wan-a14b": _SECOND_EXPERT | {"boundary_ratio": 0.875},
    "wan-i2v-a14b": _SECOND_EXPERT | {"boundary_ratio": 0.9, "_class_name": "WanImageToVideoPipeline"},
}
ARCHITECTURES = {
    "sd": _sd,
    "sd-full": lambda: _sd(12),
    "sdxl": _sdxl,
    "sdxl-full": lambda: _sdxl((12, 32)),
    "sana": _sana,
    "sana-full": lambda: _sana(26, 256000),
    "flux": _flux,
    "flux-thin-vae": lambda: _flux(widths=(8,) * 4, norm_num_groups=4, mid_block_add_attention=False),
    "flux-full": lambda: _flux(19, 38, _T5_XXL),
    "zimage": _z_image,
    "zimage-full": lambda: _z_image(True),
    "klein": klein,
    "klein-full": lambda: klein(24, 5, 20, 2560, True),
    "klein-9b": lambda: klein(32, 8, 24, 4096, True),
    "qwen": _qwen_image,
    "qwen-full": lambda: _qwen_image(True),
    "krea": _krea,
    "krea-full": lambda: _krea(True),
    "chroma-full": _chroma,
    "flux2-full": _flux2,
    "wan": lambda: _wan(blocks=2, text=_THIN_T5),
    "wan-full": _wan,
    "wan-5b": lambda: _wan(24, 14336, channels=(48, 48), **_WAN_22_VAE),
    "wan-a14b": lambda: _wan(40, 13824, 40, experts=2),
    "wan-i2v-a14b": lambda: _wan(40, 13824, 40, channels=(36, 16), experts=2),
}


def _seeded_tensors(network):
    device = choose_device("auto")  # A CPU takes minutes for FLUX.1-dev.
    generator = torch.Generator(device).manual_seed(0)
    for name, empty in network.state_dict().items():
        if name in tied_keys(network):
            continue
        if not empty.is_floating_point():
            yield name, torch.zeros(empty.shape, dtype=empty.dtype)
            continue
        values = torch.rand(empty.shape, generator=generator, device=device).mul_(2).sub_(1)
        if name.endswith("gamma"):
            values = values * 0.02 + 1
        elif empty.ndim > 1:
            values *= empty.shape[1:].numel() ** -0.5
        else:
            values = values * 0.02 + name.endswith(("weight", "running_var"))
        yield name, values.bfloat16().cpu()


def _write_holes(folder, library, network):
    """A sparse file, which takes no disk and reads as zeros."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, empty in network.state_dict().items():
        if name not in tied_keys(network):
            kind, width = ("BF16", 2) if empty.is_floating_point() else ("I64", 8)
            start, end = end, end + empty.numel() * width
            header[name] = {"dtype": kind, "shape": list(empty.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / f"{WEIGHT_STEMS[library]}.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def _teach_instruction(folder):
    """With a token for each of its words, Sana's instruction is about as long as it really is."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(sorted({*re.findall(r" ?[A-Za-z]+", usual_instruction())}))
    tokenizer.save_pretrained(folder)


def save(name: str, folder: Path, *, weights: bool = True, hollow: bool = False, networks: dict | None = None) -> None:
    """Tokenizers and the scheduler are the tiny pipeline's. Weights are stored in bf16, or are `hollow`."""
    seeded.save_tiny_pipeline(FAMILIES[name.partition("-")[0]], folder)
    index = json.loads((folder / "model_index.json").read_text())
    index.pop("text_encoder_select_layers", None)  # The pipeline's default is the published choice.
    (folder / "model_index.json").write_text(json.dumps(index := index | _INDEXES.get(name, {})))
    if name.startswith("sana"):
        _teach_instruction(folder / "tokenizer")
    with init_empty_weights():
        networks = networks or ARCHITECTURES[name]()
    for component, network in networks.items():
        library = index[component][0]
        (folder / component).mkdir(exist_ok=True)
        for path in (folder / component).iterdir():
            path.unlink()
        save_config = network.save_config if library == "diffusers" else network.config.save_pretrained
        save_config(folder / component)
        if hollow:
            _write_holes(folder / component, library, network)
        elif weights:
            write_weights(folder / component, library, _seeded_tensors(network))


def folder_of(name: str, *, hollow: bool = False) -> Path:
    folder = cache_folder() / "benchmark-models-v1" / (f"{name}-hollow" if hollow else name)
    if not folder.exists():
        with atomically(folder) as partial:
            save(name, partial, hollow=hollow)
    return folder


def first_denoiser_call(pipeline, denoiser, size: int, pictures: int = 1, *, guided: bool = True):
    """The arguments with which a pipeline calls its denoiser in the first step."""

    class CapturedError(Exception):
        pass

    def capture(module, args, kwargs):
        raise CapturedError(args, kwargs)

    pipeline.set_progress_bar_config(disable=True)
    extra = {"use_resolution_binning": False} if isinstance(pipeline, diffusers.SanaPipeline) else {}
    extra |= {"num_frames": 29} if isinstance(pipeline, diffusers.WanPipeline) else {}  # 8,192 tokens at 512 px.
    extra |= {} if guided else {"guidance_scale": 0}
    with denoiser.register_forward_pre_hook(capture, with_kwargs=True, prepend=True):
        try:
            pipeline(prompt=[PROMPT] * pictures, width=size, height=size, generator=torch.manual_seed(0), **extra)
        except CapturedError as captured:
            return captured.args
    raise AssertionError("the pipeline never called its denoiser")


def denoiser_of(pipeline):
    return getattr(pipeline, "unet", None) or pipeline.transformer


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(folder_of(argument))
