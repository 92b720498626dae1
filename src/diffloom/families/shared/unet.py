"""The UNet, its ControlNets and its pipelines, which Stable Diffusion and SDXL share."""

import functools
import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

import diffusers
import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput
from torch import Tensor, nn

from diffloom import spec
from diffloom.errors import InputError
from diffloom.families.shared.files import config_like, has_key, last_dim
from diffloom.families.shared.unet_names import of_unet
from diffloom.kernels.attention import once_for_both_branches
from diffloom.spec import Config, Group, Inputs, Kernel, Network, Shapes, Source, Tasks
from diffloom.spec.parts.autoencoders import pixels_per_latent
from diffloom.spec.structure import interface_of
from diffloom.split.stages import count_weights
from diffloom.split.tensor import scaled
from diffloom.weights.original_layout import original_places

SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
_CLIP_TOKENS = 77
_PLAIN_BLOCKS = {"DownBlock2D", "CrossAttnDownBlock2D", "UpBlock2D", "CrossAttnUpBlock2D", "UNetMidBlock2DCrossAttn"}


def pipelines_named(prefix: str, *further_controls: str) -> dict[str, dict[str, str]]:
    """Return a UNet family's `PipelineSpec.classes`: the plain pipelines, and those for each kind of ControlNet."""
    with_control = {f"{kind}Model": spec.usual_tasks(prefix + kind) for kind in ("ControlNet", *further_controls)}
    return {"": spec.usual_tasks(prefix), **with_control}


def latent_space(source: Source) -> spec.LatentSpace:
    """Return the latent space of a model with a UNet, from its configs."""
    unet = source.config_of("unet")
    factor = pixels_per_latent(source)
    stride = factor * 2 ** (len(unet["block_out_channels"]) - 1)
    return spec.LatentSpace(
        unet["out_channels"], factor, stride, multiple=max(8, factor), native_side=_side(unet["sample_size"]) * factor
    )


def _narrow_tasks(source: Source, tasks: Tasks) -> Tasks:
    """Allow only inpainting for a UNet whose input also has the mask and the masked image's latents."""
    if (unet := source.known_config_of("unet")) and unet["in_channels"] != unet["out_channels"]:
        if unet["in_channels"] != 2 * unet["out_channels"] + 1:
            raise InputError(
                f"{source.choice.name} takes {unet['in_channels']} latent channels, for a task that diffloom "
                "does not have; use a text-to-image or inpainting model"
            )
        return {"inpaint": tasks["inpaint"]}
    return tasks


def _controlnet_config(denoiser: Config, file: spec.LooseFile) -> Config | None:
    """Return the config of a single-file ControlNet for a UNet, from its shapes, or None for any other file."""
    if not has_key("zero_convs|controlnet_down_blocks", file.shapes):
        return None
    if text_width := last_dim(r"attn2\.to_k\.weight$", file.shapes):
        denoiser = {**denoiser, "cross_attention_dim": text_width}
    convolutions = sorted(
        (int(match[1]), shape[0])
        for key, shape in file.shapes.items()
        if (match := re.search(r"(?:input_hint_block|cond_embedding\.blocks)\.(\d+)\.weight", key))
    )
    widths = [width for _, width in convolutions]
    # The original code numbers the control image's first and last convolutions among these, and diffusers does not.
    widths = widths[:-1:2] if has_key("input_hint_block", file.shapes) else [widths[0], *widths[1::2]]
    own = {"in_channels": denoiser["out_channels"], "conditioning_embedding_out_channels": widths}
    if "task_embedding" in file.shapes:
        kinds, width = file.shapes["task_embedding"]
        own |= {"num_control_type": kinds, "num_trans_channel": width, "num_proj_channel": width}
    return config_like("ControlNetUnionModel" if "num_control_type" in own else "ControlNetModel", denoiser, **own)


def _set_attention(denoiser: Network, sequence: Group, kernel: Kernel) -> None:
    for attention in _attentions(denoiser):
        attention.set_processor(spec.SoftmaxAttention(kernel))


def _skip_on_cpu(denoiser: Network) -> list[spec.Wrapper]:
    """Compute the first self-attention once for both guidance branches, which differ only after it."""
    if first := next(_attentions(denoiser), None):
        first.processor.kernel = functools.partial(once_for_both_branches, first.processor.kernel)
    return []


def _blank_call(config: Any, batch_size: int, height: int, width: int) -> Inputs:
    call: dict[str, Any] = {
        "sample": torch.zeros(batch_size, config.in_channels, height, width),
        "timestep": torch.zeros(batch_size),
        "encoder_hidden_states": torch.zeros(batch_size, _CLIP_TOKENS, config.cross_attention_dim),
        "timestep_cond": torch.zeros(batch_size, config.time_cond_proj_dim) if config.time_cond_proj_dim else None,
    }
    if config.addition_embed_type == "text_time":
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        call["added_cond_kwargs"] = {
            "text_embeds": torch.zeros(batch_size, pooled),
            "time_ids": torch.zeros(batch_size, 6),
        }
    return call


def _smallest_blocks(denoiser: Network) -> list[Network]:
    """List the UNet's ResNet blocks and transformer blocks, in the order in which they run."""
    found = []
    for level in filter(None, (*denoiser.down_blocks, denoiser.mid_block, *denoiser.up_blocks)):
        for resnet, attention in itertools.zip_longest(level.resnets, getattr(level, "attentions", ())):
            found += [resnet, *(_transformer_blocks(attention) if attention else ())]
    return found


def _divide(denoiser: Network, sharder: spec.TensorSharder) -> None:
    for attention in _attentions(denoiser):
        spec.divide_attention(sharder, attention)
    for module in denoiser.modules():
        if isinstance(module, BasicTransformerBlock):
            spec.divide_feed_forward(sharder, [module.ff.net[0].proj], module.ff.net[2])
        elif isinstance(module, ResnetBlock2D):
            _divide_residual_block(module, sharder)


def _blocks(denoiser: Network) -> list[spec.Block]:
    """List the UNet's ResNets, attentions and samplers in running order, with their costs and skip connections."""
    levels = [*denoiser.down_blocks, denoiser.mid_block, *denoiser.up_blocks]
    if unknown := {type(level).__name__ for level in levels if level is not None} - _PLAIN_BLOCKS:
        raise InputError(
            f"a UNet with {', '.join(sorted(unknown))} cannot be cut into pipeline stages or use the step cache; "
            "split it by tensor instead, and leave out the step cache"
        )
    names = {module: name for name, module in denoiser.named_modules()}
    order: list[Network] = []
    skips: list[nn.Module | None] = [None]  # The first comes from conv_in, which every stage has.
    readers: dict[nn.Module | None, str] = {}  # The up block that reads each skip connection.
    for block in denoiser.down_blocks:
        for step in (*_steps(block), *([sampler] for sampler in block.downsamplers or ())):
            order += step
            skips.append(step[-1])
    if (middle := denoiser.mid_block) is not None:
        order.append(middle.resnets[0])
        order += [module for pair in zip(middle.attentions, middle.resnets[1:], strict=True) for module in pair]
    for block in denoiser.up_blocks:
        for step in _steps(block):
            order += step
            readers[skips.pop()] = names[step[0]]
        order += block.upsamplers or ()
    blocks = []
    positions = float(_side(denoiser.config.sample_size) ** 2)
    last_step = _steps(denoiser.up_blocks[-1])[-1]  # It joins the deep features to the skip connection from the input.
    for module in order:
        kind = names[module].split(".")[-2]
        positions *= {"downsamplers": 0.25, "upsamplers": 4}.get(kind, 1)
        scores = sum(2 * positions**2 * block.attn1.inner_dim for block in _transformer_blocks(module))
        cost = count_weights(module) * positions + scores
        stand_in = functools.partial(_stand_in, kind)
        may_be_skipped = module not in last_step
        blocks.append(spec.Block(names[module], cost, stand_in, readers.get(module), may_be_skipped=may_be_skipped))
    return blocks


def _controlnet_places(controlnet: Network, keys: Collection[str]) -> dict[str, spec.Place]:
    from diffusers.loaders.single_file_utils import convert_controlnet_checkpoint

    return convert_controlnet_checkpoint({key: (key, None) for key in keys}, controlnet.config)


def tiny_unet(**config: object) -> Any:
    """Build a tiny UNet with random weights. `config` must name its block types."""
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(20, 40),
        layers_per_block=1,
        norm_num_groups=5,
        attention_head_dim=5,
        **config,
    )


def lora_text_width(shapes: Shapes) -> int | None:
    """Return the width of the text states that a LoRA's cross-attention takes, or None if it does not change that."""
    return last_dim("attn2.*to_k.*(lora_A_weight|down_weight|hada_w1_b)$", shapes)


def is_unet_lora(shapes: Shapes) -> bool:
    """Return whether a LoRA file changes a UNet, under diffusers' names or the original ones."""
    return has_key("down_blocks|up_blocks|put_blocks|mid_block", shapes)


def _side(sample_size: Any) -> int:
    """Return the height and width of a UNet's native, square latents, from its config's `sample_size`."""
    return (min(sample_size) if isinstance(sample_size, list | tuple) else sample_size) or 64


def _transformer_blocks(module: Network) -> list[Network]:
    return [block for block in module.modules() if isinstance(block, BasicTransformerBlock)]


def _attentions(denoiser: Network) -> Iterator[Network]:
    for block in _transformer_blocks(denoiser):
        yield from filter(None, (block.attn1, block.attn2))


def _steps(block: Network) -> list[list[Network]]:
    """Group each ResNet of a down or up block with the attention after it. Each group has one skip connection."""
    attentions = getattr(block, "attentions", ())
    return [[resnet, *attentions[index : index + 1]] for index, resnet in enumerate(block.resnets)]


def _divide_residual_block(block: Network, sharder: spec.TensorSharder) -> None:
    """Apply tensor parallelism to a ResNet block, by whole norm groups, so that its GroupNorm needs no exchange."""
    groups = sharder.share(block.norm2.num_groups)
    if groups is None or block.time_embedding_norm != "default":
        return
    channels = scaled(groups, block.norm2.num_channels // block.norm2.num_groups)
    for layer in (block.conv1, block.time_emb_proj, block.norm2):
        sharder.column_parallel(layer, channels)
    sharder.row_parallel(block.conv2, channels)


def _stand_in(kind: str, block: Network, states: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Return a placeholder with the shape of a block's output, for a rank that does not run the block."""
    if kind == "attentions":
        return (states,)
    size = list(states.shape[2:])
    if kind == "downsamplers":
        size = [(side + min(block.padding, 1)) // 2 for side in size]
    elif kind == "upsamplers":
        size = (args and args[0]) or [2 * side for side in size]
    return states.new_zeros(len(states), *size, block.out_channels).movedim(-1, 1)


unet_pipelines = functools.partial(
    spec.PipelineSpec,
    narrow_tasks=_narrow_tasks,
    call_names=spec.CALL_NAMES | {"guidance_rescale": "guidance_rescale"},
    ignores_guidance=lambda source: source.config_of("unet")["time_cond_proj_dim"] is not None,
)
unet_denoiser = functools.partial(
    spec.DenoiserSpec,
    name="unet",
    interface=interface_of(
        diffusers.UNet2DConditionModel, output=UNet2DConditionOutput, text_mask="encoder_attention_mask"
    ),
    blank_call=_blank_call,
    blocks=_blocks,
    smallest_blocks=_smallest_blocks,
    blocks_are_residual=False,
    lora_targets=("to_q", "to_k", "to_v", "to_out.0"),
    original_names=of_unet,
    places=functools.partial(original_places, names_of=of_unet),
    needs_conversion=True,
    divide=_divide,
    parallelism=spec.Parallelism(most_heads=lambda unet: max((attn.heads for attn in _attentions(unet)), default=1)),
    tuning=spec.cross_attention_tuning(
        set_attention=_set_attention, skip_on_cpu=_skip_on_cpu, uncompiled_blocks=(ResnetBlock2D,)
    ),
)
UNET_CONTROLNET = spec.ControlNetSpec(
    stackable=("ControlNetModel", "ControlNetUnionModel"),
    encodes_picture=False,
    config_of_file=_controlnet_config,
    places=_controlnet_places,
    set_attention=lambda controlnet, kernel: _set_attention(controlnet, Group(), kernel),
)
