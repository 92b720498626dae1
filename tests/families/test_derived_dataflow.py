"""Which blocks of an unknown denoiser may become stages, on toy networks that break the usual pattern."""

import pytest
import torch
from torch import nn

from diffloom.families.derived.dataflow import find_blocks
from diffloom.families.derived.recording import Recording
from diffloom.runtime.hollow import make_hollow


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, states):
        self.inner = self.layer(states)
        return states + self.inner


class Toy(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.run = run

    def forward(self, states):
        return self.run(*self.blocks, states)


def record(run):
    with torch.device("meta"):
        toy = Toy(run).requires_grad_(False)
    make_hollow(toy)
    recording = Recording({"toy": toy})
    with recording.watching():
        for _ in range(2):
            recording.watch("toy", "forward", lambda: toy(torch.ones(2, 4)), (), {}) * 2
    return recording, toy


def readers(run):
    recording, toy = record(run)
    return {block.path[-1]: "".join(path[-1] for path in block.readers) for block in find_blocks(recording, "toy", toy)}


def through_a_real_tensor(a, b, c, states):
    first = a(states)
    buffer = torch.zeros(2, 4)
    buffer[:1] = first[:1]
    return c(b(first) + buffer)


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda a, b, c, states: c(b(a(states))), {"0": "1", "1": "2", "2": ""}),
        (lambda a, b, c, states: a(c(b(states))), {"1": "2", "2": "0", "0": ""}),
        (lambda a, b, c, states: c(b(first := a(states))) + first, {"0": "12", "1": "2", "2": ""}),
        (through_a_real_tensor, {"0": "12", "1": "2", "2": ""}),
        (lambda a, b, c, states: c(b(b(a(states)))), {"0": "2", "2": ""}),
        (lambda a, b, c, states: c(b(a(states)) + b.layer.bias), {"0": "2", "2": ""}),
        (lambda a, b, c, states: c(b(a(states)) + a.inner), {}),
        (lambda a, b, c, states: c(b(first) if (first := a(states)).sum() >= 0 else b(states)), {}),
    ],
    ids=["chain", "order", "skip", "copy", "run twice", "weight read outside", "inner tensor", "branch on a value"],
)
def test_blocks_and_their_readers(run, expected):
    assert readers(run) == expected


def test_a_layer_whose_weight_or_shape_is_read_from_outside_is_noticed():
    recording, _ = record(lambda a, b, c, states: c(b(a(states)) @ a.layer.weight) * b.layer.weight.shape[0])
    assert recording.read_directly["toy"] == {"blocks.0.layer", "blocks.1.layer"}
