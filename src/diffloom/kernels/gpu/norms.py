"""Triton kernels that fuse a norm with the modulation or the rotary embedding that follows it."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffloom.kernels.gpu.launching import dense_rows, warps_for


@triton.jit
def _load_row(start: tl.tensor, offset: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(start + offset + columns, mask=columns < width, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def _normalize(
    output: tl.tensor,
    weight: tl.tensor,
    states: tl.tensor,
    states_batch: tl.tensor,
    states_token: tl.tensor,
    scale: tl.tensor,
    scale_batch: tl.tensor,
    scale_token: tl.tensor,
    shift: tl.tensor,
    shift_batch: tl.tensor,
    shift_token: tl.tensor,
    gate: tl.tensor,
    gate_batch: tl.tensor,
    gate_token: tl.tensor,
    residual: tl.tensor,
    residual_batch: tl.tensor,
    residual_token: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    IS_CENTRED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Normalize and modulate one token per program. Each input comes with its strides, which are 0 to broadcast."""
    row = tl.program_id(0).to(tl.int64)
    batch = row // tokens
    token = row % tokens
    columns = tl.arange(0, BLOCK)
    values = _load_row(states, batch * states_batch + token * states_token, columns, width)
    if IS_CENTRED:
        values = tl.where(columns < width, values - tl.sum(values) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps)
    if weight is not None:
        values *= _load_row(weight, 0, columns, width)
    if scale is not None:
        values *= 1 + _load_row(scale, batch * scale_batch + token * scale_token, columns, width)
    if shift is not None:
        values += _load_row(shift, batch * shift_batch + token * shift_token, columns, width)
    if gate is not None:
        values *= _load_row(gate, batch * gate_batch + token * gate_token, columns, width)
    if residual is not None:
        values += _load_row(residual, batch * residual_batch + token * residual_token, columns, width)
    tl.store(output + row * width + columns, values, mask=columns < width)


def normalize(
    states: Tensor,
    weight: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    gate: Tensor | None,
    residual: Tensor | None,
    eps: float,
    is_centred: bool,
) -> Tensor:
    """Compute `residual + gate * (norm(states) * weight * (1 + scale) + shift)` in one kernel, skipping None terms."""
    batch, tokens, width = states.shape
    output = states.new_empty(states.shape)
    inputs: list[Tensor | int | None] = []
    for tensor in (states, scale, shift, gate, residual):
        if tensor is None:
            inputs += [None, 0, 0]
        else:
            expanded = dense_rows(tensor.expand(states.shape))
            inputs += [expanded, *expanded.stride()[:2]]
    block = triton.next_power_of_2(width)
    weight = None if weight is None else dense_rows(weight)
    _normalize[(batch * tokens,)](
        output, weight, *inputs, tokens, width, eps, is_centred, block, num_warps=warps_for(block)
    )
    return output


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
) -> None:
    """Apply an RMS norm and a rotary embedding to one token's heads. Without a `weight`, only copy them."""
    heads = tl.arange(0, HEADS_BLOCK)[:, None]
    columns = tl.arange(0, WIDTH_BLOCK)[None, :]
    is_inside = (heads < HEADS) & (columns < WIDTH)
    values = tl.load(source + heads * WIDTH + columns, mask=is_inside, other=0.0).to(tl.float32)
    if weight is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
        values *= _load_row(weight, 0, columns, WIDTH)
        real, imaginary = tl.split(tl.reshape(values, (HEADS_BLOCK, WIDTH_BLOCK // 2, 2)))
        rotated = tl.join(real * cos - imaginary * sin, imaginary * cos + real * sin)
        values = tl.reshape(rotated, (HEADS_BLOCK, WIDTH_BLOCK))
    tl.store(target + heads * WIDTH + columns, values, mask=is_inside)


@triton.jit(do_not_specialize=["tokens", "first_token", "all_tokens"])
def _normalize_and_rotate(
    query: tl.tensor,
    query_batch: tl.tensor,
    query_token: tl.tensor,
    key: tl.tensor,
    key_batch: tl.tensor,
    key_token: tl.tensor,
    value: tl.tensor,
    value_batch: tl.tensor,
    value_token: tl.tensor,
    all_queries: tl.tensor,
    all_keys: tl.tensor,
    all_values: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    table_batch: tl.tensor,
    table_token: tl.tensor,
    table_pair: tl.tensor,
    tokens: tl.tensor,
    first_token: tl.tensor,
    all_tokens: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
) -> None:
    """Normalize and rotate one token of one stream per program, and write it into the concatenation of all streams."""
    row = tl.program_id(0).to(tl.int64)
    batch = row // tokens
    token = row % tokens
    position = batch * all_tokens + first_token + token
    pairs = tl.arange(0, WIDTH_BLOCK // 2)[None, :]
    angles = batch * table_batch + (first_token + token) * table_token + pairs * table_pair
    cos = tl.load(cos_table + angles, mask=pairs < WIDTH // 2, other=0.0).to(tl.float32)
    sin = tl.load(sin_table + angles, mask=pairs < WIDTH // 2, other=0.0).to(tl.float32)

    source = query + batch * query_batch + token * query_token
    target = all_queries + position * HEADS * WIDTH
    _rotate_heads(source, target, query_weight, cos, sin, eps, HEADS, WIDTH, HEADS_BLOCK, WIDTH_BLOCK)
    source = key + batch * key_batch + token * key_token
    target = all_keys + position * KEY_HEADS * WIDTH
    _rotate_heads(source, target, key_weight, cos, sin, eps, KEY_HEADS, WIDTH, HEADS_BLOCK, WIDTH_BLOCK)
    if value is not None:
        source = value + batch * value_batch + token * value_token
        target = all_values + position * KEY_HEADS * WIDTH
        _rotate_heads(source, target, None, cos, sin, eps, KEY_HEADS, WIDTH, HEADS_BLOCK, WIDTH_BLOCK)


def normalize_and_rotate(
    queries: Sequence[Tensor],
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    query_weights: Sequence[Tensor],
    key_weights: Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    eps: float,
) -> list[Tensor]:
    """Concatenate streams of tokens, and apply an RMS norm and a rotary embedding, with one kernel for each stream."""
    batch, _, heads, width = queries[0].shape
    all_tokens = sum(query.shape[1] for query in queries)
    operands = [queries, keys, values] if values else [queries, keys]
    outputs = [streams[0].new_empty(batch, all_tokens, *streams[0].shape[2:]) for streams in operands]
    if cos.stride() != sin.stride():
        cos, sin = torch.stack([cos, sin])
    cos = cos.expand(batch, all_tokens, width // 2)
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(width)
    first_token = 0
    for stream, query in enumerate(queries):
        inputs: list[Tensor | int | None] = []
        for streams in operands:
            flat = dense_rows(streams[stream].flatten(2))
            inputs += [flat, *flat.stride()[:2]]
        if not values:
            inputs += [None, 0, 0]
        tokens = query.shape[1]
        _normalize_and_rotate[(batch * tokens,)](
            *inputs,
            outputs[0],
            outputs[1],
            outputs[2] if values else None,
            dense_rows(query_weights[stream]),
            dense_rows(key_weights[stream]),
            cos,
            sin,
            *cos.stride(),
            tokens,
            first_token,
            all_tokens,
            eps,
            heads,
            keys[0].shape[2],
            width,
            *blocks,
            num_warps=warps_for(blocks[0] * blocks[1]),
        )
        first_token += tokens
    return outputs
