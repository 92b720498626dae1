"""Softmax attention: torch's fused kernel, or blocks of queries on CPUs where those are faster.

On some CPUs the fused kernel reaches a fraction of the matrix units' rate, and on others it cannot be
beaten. So each kind of shape is timed once, and the verdict is stored to keep later pictures the same.
"""

import functools
import time
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.core.device import device_name
from diffloom.core.storage import cache_folder, key_of, write_text

_FEWEST_KEYS = 512
_TRIAL_QUERIES = 1024
_BLOCK_SIZES = (128, 256, 512)
_REQUIRED_GAIN = 1.1

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def in_slices(
    heads_at_once: int, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    """Fewer heads at a time need less memory where torch has no fused kernel, and so holds all scores."""
    queries, keys, values = (tensor.split(heads_at_once, 2) for tensor in (query, key, value))
    has_heads = mask is not None and mask.ndim > 2 and mask.shape[-3] > 1
    masks = mask.split(heads_at_once, -3) if mask is not None and has_heads else [mask] * len(queries)
    return torch.cat(list(map(kernel, queries, keys, values, masks)), 2)


def sliced(kernel: Kernel, heads_at_once: int | None) -> Kernel:
    return kernel if heads_at_once is None else functools.partial(in_slices, heads_at_once, kernel)


def once_for_both_branches(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """For an attention that comes before any text, where the two guidance branches may still be the same."""
    half, operands = len(query) // 2, (query, key, value)
    if mask is None and not torch.compiler.is_compiling() and all(each[:half].equal(each[half:]) for each in operands):
        return kernel(query[:half], key[:half], value[:half], None).repeat(2, 1, 1, 1)
    return kernel(*operands, mask)


def block_size(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> int:
    """How many queries to take at a time, or 0 where the fused kernel is faster."""
    is_inference = not torch.is_grad_enabled() and not torch.compiler.is_compiling()
    if (
        mask is None
        and query.is_cpu
        and is_inference
        and key.shape[1] >= _FEWEST_KEYS
        and torch.backends.mkldnn.is_available()
    ):
        return _fastest_block(1 << (key.shape[1] - 1).bit_length(), value.shape[-1], value.dtype)
    return 0


def attend_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    query, key, value = (tensor.to(value.dtype).transpose(1, 2) for tensor in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, attn_mask=mask).transpose(1, 2)


def attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, block: int) -> Tensor:
    """Scores stay in fp32: in bf16, logits with a deviation of 3 would have six times the error."""
    batch, tokens, heads, width = query.shape
    output = value.new_empty(batch, tokens, heads, value.shape[-1])
    for row in range(batch):
        for head in range(heads):
            queries = (query[row, :, head].float() * width**-0.5).contiguous()
            keys = key[row, :, head].float().contiguous()
            values = value[row, :, head].T.contiguous()
            for start in range(0, tokens, block):
                scores = _product(queries[start : start + block], keys)
                weights = torch.softmax(scores, -1, out=scores).to(values.dtype)
                output[row, start : start + block, head] = _product(weights, values)
    return output


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`. torch would give fp32 to MKL, which is under half as fast on some CPUs."""
    if left.dtype != torch.float32:
        return F.linear(left, right)
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


@functools.cache
def _fastest_block(keys: int, width: int, dtype: torch.dtype) -> int:
    """The best number of queries per block, or 0 for the fused kernel."""
    machine = device_name(torch.device("cpu")), torch.get_num_threads(), torch.__version__
    verdict = cache_folder() / "attention-v1" / key_of(machine, keys, width, str(dtype))
    with suppress(OSError, ValueError):
        if (block := int(verdict.read_text())) in (0, *_BLOCK_SIZES):
            return block
    generator = torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, 1, keys, 2, width, generator=generator).to(dtype)
    query = query[:, :_TRIAL_QUERIES]
    trials = {size: functools.partial(attend_in_blocks, query, key, value, size) for size in _BLOCK_SIZES}
    trials[0] = functools.partial(attend_fused, query, key, value)
    rounds = [{size: _seconds(trial) for size, trial in trials.items()} for _ in range(4)]
    block = min(trials, key=lambda size: min(times[size] for times in rounds) * (_REQUIRED_GAIN if size else 1))
    with suppress(OSError):  # A read-only cache costs time only.
        write_text(verdict, str(block))
    return block


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
