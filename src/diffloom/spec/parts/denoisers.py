"""The spec of a diffusers transformer, derived from its class and its modules."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from diffloom.runtime.interface import DenoiserInterface
from diffloom.spec import structure
from diffloom.spec.denoiser import DenoiserSpec, Parallelism, Tuning
from diffloom.spec.parts.attention import BY_TEXT_TOKEN
from diffloom.spec.parts.sharding import divide_transformer


def transformer_denoiser(
    cls: type, *, text_tokens: int = 0, gathered: Sequence[str] = (), **fields: Any
) -> DenoiserSpec:
    """Return the spec of a transformer of this diffusers class, with all that its structure tells filled in.

    `fields` are those of `DenoiserSpec`, `DenoiserInterface`, `Parallelism` and `Tuning`, and replace the derived
    values. They must include `predict`, `blank_call` and `set_attention`, whose processors must meet the demand of
    `Tuning.read_together`. `text_tokens` is the number of text tokens in its self-attention, for a long prompt if that
    varies. `gathered` has the paths of large layers outside the blocks that tensor parallelism should divide too.
    """
    interface = structure.interface_of(cls, **_take_fields(DenoiserInterface, fields))
    blocks = fields.get("blocks", structure.transformer_blocks)
    derived: dict[str, Any] = {
        "name": "transformer",
        "lora_targets": (*structure.QKV, "to_out.0"),
        "divide": functools.partial(divide_transformer, gathered=gathered),
        "prediction_width": lambda denoiser: denoiser.config.out_channels or denoiser.config.in_channels,
        "sequence_by": "tokens",
        "sequence_traffic": functools.partial(structure.token_traffic, text_tokens, blocks),
        "read_together": structure.read_together,
        "dynamic_dims": BY_TEXT_TOKEN if "encoder_attention_mask" in interface.exact else {},
    }
    if not text_tokens:  # The text then enters by cross-attention.
        derived["text_projections"] = structure.text_projections
    fields = derived | fields
    parallelism = Parallelism(**_take_fields(Parallelism, fields))
    tuning = Tuning(**_take_fields(Tuning, fields))
    return DenoiserSpec(interface=interface, parallelism=parallelism, tuning=tuning, **fields)


def _take_fields(cls: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Remove the entries that are fields of this dataclass from `values`, and return them."""
    return {field.name: values.pop(field.name) for field in dataclasses.fields(cls) if field.name in values}
