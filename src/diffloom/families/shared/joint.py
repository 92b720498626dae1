"""What the flow transformers since FLUX.1 share: packing latents into tokens, and calling them with those."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom import spec
from diffloom.device.streams import upload
from diffloom.families.shared.files import NameTable
from diffloom.runtime import calls
from diffloom.spec import Condition, Config, DenoiserInterface, Forward, Inputs, LatentSpace, Network, Source, structure
from diffloom.spec.model import fixed_shift
from diffloom.spec.parts.autoencoders import pixels_per_latent
from diffloom.spec.structure import QKV, TEXT_QKV

PATCH = 2
"""The side of the square of latents that one token holds."""
_TEXT_TOKENS = 128
"""The number of text tokens that the planner assumes if the real number depends on the prompt."""
Positions = Callable[[Sequence[Tensor], int], Inputs]
"""`(images_latents, text_tokens)`: Return the arguments from which a transformer builds its rotary embedding."""
ATTENTION_LAYERS = *QKV, "to_out.0", *TEXT_QKV, "to_add_out"


def _shift_by_size(scheduler: Config, latents: torch.Size) -> float:
    """Return the shift that FLUX.1's pipeline computes from the number of image tokens."""
    from diffusers.pipelines.flux.pipeline_flux import calculate_shift

    if not scheduler.get("use_dynamic_shifting"):
        return fixed_shift(scheduler, latents)
    names = "base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift"
    settings = [scheduler[name] for name in names if name in scheduler]
    return math.exp(calculate_shift(latents[-2:].numel() // PATCH**2, *settings))


FLOW = spec.Flow(shift=_shift_by_size, shifts_by_size=True)


def patched_latents(channels: int, factor: int, temporal_factor: int | None = None) -> LatentSpace:
    """Return the latent space of a model that packs 2×2 latents into a token, and was trained on 128×128 latents."""
    stride = PATCH * factor
    return LatentSpace(
        channels, factor, stride=stride, multiple=stride, native_side=128 * factor, temporal_factor=temporal_factor
    )


def packed_latents(source: Source) -> LatentSpace:
    """Return the latent space of a model with an `AutoencoderKL`, whose transformer takes packed latents."""
    config = source.config_of("transformer")
    return patched_latents((config["out_channels"] or config["in_channels"]) // PATCH**2, pixels_per_latent(source))


def with_reference(noisy: Tensor, condition: Condition) -> list[Tensor]:
    """Return the noisy latents, followed by those of the image to edit if the condition has one."""
    return [noisy, condition["reference"]] if "reference" in condition else [noisy]


def pack_latents(images: Iterable[Tensor]) -> Tensor:
    """Pack latents of [batch, channels, height, width] into one sequence of tokens, one image after the other."""
    return torch.cat([F.pixel_unshuffle(latents, PATCH).flatten(2).mT for latents in images], 1)


def unpack_latents(tokens: Tensor, height: int, width: int) -> Tensor:
    """Return the latents of the first image in a sequence of tokens. Latents that are not packed pass unchanged."""
    if tokens.ndim != 3:
        return tokens
    grid = height // PATCH, width // PATCH
    return F.pixel_shuffle(tokens[:, : math.prod(grid)].mT.unflatten(2, grid), PATCH)


def positions(frame: int, latents: Tensor) -> Tensor:
    """Return the frame, row and column of each of an image's tokens, for the rotary embedding."""
    grid = (torch.arange(side // PATCH) for side in latents.shape[2:])
    return upload(torch.cartesian_prod(torch.tensor([frame]), *grid).float(), latents.device)


def position_ids(images: Sequence[Tensor], text_tokens: int) -> Inputs:
    """Return FLUX.1's position ids, in which each image is a frame of its own, and all of the text is at 0."""
    image_ids = torch.cat([positions(frame, latents) for frame, latents in enumerate(images)])
    return {"img_ids": image_ids, "txt_ids": image_ids.new_zeros(text_tokens, 3)}


@dataclass(frozen=True)
class _PackedCall:
    """The call of a transformer that takes packed latents, for training and for the planner."""

    interface: DenoiserInterface
    positions_of: Positions
    text_tokens: int | None
    text_shape: Callable[[Any], Sequence[int]]

    def predict(self, denoiser: Network, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
        prediction = denoiser(**self._arguments(denoiser.config, noisy, time, condition)).sample
        return unpack_latents(prediction, *noisy.shape[2:])

    def blank(self, config: Any, batch_size: int, height: int, width: int) -> Inputs:
        condition = {"states": torch.zeros(batch_size, self.text_tokens or _TEXT_TOKENS, *self.text_shape(config))}
        if "pooled_projections" in self.interface.embeddings:
            condition["pooled"] = torch.zeros(batch_size, config.pooled_projection_dim)
        latents = torch.zeros(batch_size, config.in_channels // PATCH**2, height, width)
        return self._arguments(config, latents, torch.zeros(batch_size), condition)

    def _arguments(self, config: Config, noisy: Tensor, time: Tensor, condition: Condition) -> Inputs:
        images = with_reference(noisy, condition)
        inputs = {"hidden_states": pack_latents(images), "encoder_hidden_states": condition["states"]}
        if "pooled" in condition:
            inputs["pooled_projections"] = condition["pooled"]
        inputs["timestep"] = time
        if "guidance" in self.interface.exact and config.get("guidance_embeds"):
            # At a guidance of 1, the distilled model predicts the unguided flow, which the loss expects.
            inputs["guidance"] = condition.get("guidance", torch.ones_like(time))
        if "mask" in condition and len(noisy) > 1:  # A single caption has no padding.
            inputs[_mask_of(self.interface)] = condition["mask"]
        return inputs | self.positions_of(images, condition["states"].shape[1])


def _mask_of(interface: DenoiserInterface) -> str:
    """Return the name of the denoiser's argument that masks the text's padding."""
    return next(name for name in interface.exact if name.endswith("_mask"))


def packed_denoiser(
    cls: type,
    *,
    text_tokens: int | None = None,
    text_shape: Callable[[Any], Sequence[int]] = lambda config: [config.joint_attention_dim],
    positions_of: Positions = position_ids,
    names: NameTable | None = None,
    **fields: Any,
) -> spec.DenoiserSpec:
    """Return the spec of a transformer that attends over text and packed latents, and is called once for each branch.

    Without `text_tokens`, the text has a mask, and its padding is dropped. `text_shape` gives the shape of one text
    token from the config. `names` are those of the original code. `fields` go to `transformer_denoiser`.
    """
    interface = structure.interface_of(cls)
    call = _PackedCall(interface, positions_of, text_tokens, text_shape)
    derived: dict[str, Any] = {
        "branches": "calls",
        "predict": call.predict,
        "blank_call": call.blank,
        "lora_targets": ATTENTION_LAYERS,
        "prediction_width": lambda denoiser: denoiser.out_channels * denoiser.config.get("patch_size", 1) ** 2,
    }
    if names:
        derived |= {"original_names": names.original_names, "places": names.places}
    if text_tokens is None:
        derived["wrappers"] = (functools.partial(skip_padding, _mask_of(interface)),)
    return spec.transformer_denoiser(cls, text_tokens=text_tokens or _TEXT_TOKENS, **derived | fields)


def layers_named(*patterns: str) -> Callable[[Network], list[Network]]:
    """Return a function that lists a denoiser's layers at these paths, in which `*` stands for each block's number."""
    paths = [pattern.split(".*.") for pattern in patterns]
    return lambda denoiser: [block.get_submodule(layer) for name, layer in paths for block in getattr(denoiser, name)]


def replace_class(network: Network, stock: type, subclass: type) -> None:
    """Turn every module of exactly the `stock` class within a network into an instance of the subclass."""
    for module in network.modules():
        if type(module) is stock:
            module.__class__ = subclass


def skip_padding(mask_name: str, forward: Forward, inputs: Inputs) -> Tensor:
    """Run the denoiser without the text's padding, and without the position ids for that, all of which are 0."""
    inputs = without_padding(inputs, mask_name)
    length = inputs["encoder_hidden_states"].shape[1]
    if "txt_ids" in inputs:
        inputs = inputs | {"txt_ids": inputs["txt_ids"][:length]}
    if "position_ids" in inputs:
        inputs = inputs | {"position_ids": inputs["position_ids"][-length - inputs["hidden_states"].shape[1] :]}
    return forward(inputs)


def without_padding(inputs: Inputs, mask_name: str) -> Inputs:
    """Return a denoiser's arguments with the text's padding dropped, as far as the batch's longest prompt allows.

    If all prompts then have one length, the mask becomes None, and attention is faster. The mask is copied to the CPU
    once for each pipeline call. Any part of it that follows the text is dropped.
    """
    if (mask := inputs.get(mask_name)) is None or torch.compiler.is_compiling():
        return inputs
    text = inputs["encoder_hidden_states"]
    call = calls.current() or calls.Call()
    indices, new_mask = call.get_or_compute(without_padding, mask, lambda: _unpadded(mask[:, : text.shape[1]]))
    kept = text.flatten(0, 1).index_select(0, indices).unflatten(0, (len(text), -1))
    return inputs | {"encoder_hidden_states": kept, mask_name: new_mask}


def _unpadded(mask: Tensor) -> Sequence[Any]:
    """Return the indices of the text tokens that remain after dropping padding, and their new attention mask.

    The indices are into the flattened batch. The mask is None if it would hide nothing.
    """
    is_token = mask.cpu().bool()
    order = is_token.logical_not().argsort(dim=1, stable=True)[:, : max(1, int(is_token.sum(1).max()))]
    new_mask = is_token.gather(1, order)
    indices = order + mask.shape[1] * torch.arange(len(mask))[:, None]
    return upload(indices.flatten(), mask.device), None if new_mask.all() else upload(new_mask, mask.device)
