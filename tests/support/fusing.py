"""The fused blocks on a CPU, against stock diffusers."""

import collections
import contextlib
from unittest import mock

import torch

import diffloom
from diffloom.kernels import choices, dispatch
from support.stock import difference, draw_all, load_stock

FUSED = "normalize", "normalize_and_rotate", "activate"
# What each family's blocks fuse.
OPERATIONS = dict.fromkeys(("flux", "chroma", "zimage", "klein", "flux2", "krea"), set(FUSED))  # noqa: RUF024
OPERATIONS |= {"qwen": {"normalize", "normalize_and_rotate"}, "sd": {"activate"}, "sdxl": {"activate"}}


@contextlib.contextmanager
def fusing(kernel):
    """Choose this kernel for the fused operations, and count their runs. An unknown name leaves the references."""
    runs, run = collections.Counter(), dispatch.run_first_supported

    def counted(operation, *operands):
        runs[operation] += 1
        return run(operation, *operands)

    with choices.apart(), mock.patch.object(dispatch, "run_first_supported", counted):
        choices.adopt(torch.device("cpu"), torch.float32, dict.fromkeys(FUSED, kernel))
        yield runs


def assert_fused_blocks_match_stock(family, model, kernel, **options):
    expected = draw_all(load_stock(model), 2, **options)
    with fusing(kernel) as runs:
        images = draw_all(diffloom.load(model, dtype="fp32", device="cpu"), 2, **options)
    assert runs.keys() & set(FUSED) == OPERATIONS[family]
    assert max(map(difference, images, expected)) <= 1
