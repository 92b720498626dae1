"""Small uses of graphs on a null card. Each needs a new process."""

import contextlib
import functools
import gc
from unittest import mock

import null_card
import torch

from diffloom.device import streams
from diffloom.optimize.graph_cache import GraphCache
from diffloom.runtime.calls import Call

DEVICE = torch.device("cuda", 0)


def replay_after_dropping(shares_pool, *, is_fixed=True):
    """Record two matmuls, drop the first one's graph, give back what memory that frees, and replay the second."""
    null_card.insert("h100")
    matrix = torch.ones(64, 64, device=DEVICE)
    work = functools.partial(torch.mm, matrix, matrix)
    unfixed = mock.patch.object(streams, "_own_cublas_workspaces", contextlib.nullcontext)
    with contextlib.nullcontext() if is_fixed else unfixed:
        first = streams.record_graph(work, DEVICE)[0]
        second = streams.record_graph(work, DEVICE, first if shares_pool else None)[0]
    del first
    gc.collect()
    torch.cuda.empty_cache()
    second.replay()
    del second
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def record_a_transfer(*, starts_before, is_awaited):
    null_card.insert("h100")
    pieces, _ = streams.host_buffers(1 << 20)
    start = functools.partial(streams.Transfer, pieces, DEVICE, is_pinned=True)
    earlier = start() if starts_before else None

    def work():
        transfer = earlier or start()
        return transfer.wait() if is_awaited else None

    streams.record_graph(work, DEVICE)


def record_two_forms(free_share):
    """Return which of them were recorded, if this share of the card is free after the first."""
    null_card.insert("rtx3060")
    graphs, matrix = GraphCache(DEVICE, 2), torch.ones(64, 64, device=DEVICE)

    def is_recorded(key):
        form = graphs.form(key, {}, Call)
        form.has_run = True
        return graphs.recording_of(form, functools.partial(graphs.capture, matrix.neg)) is not None

    first = is_recorded("first")
    free, total = torch.cuda.mem_get_info()
    _filler = torch.empty(free - int(free_share * total), dtype=torch.uint8, device=DEVICE)
    return first, is_recorded("second")
