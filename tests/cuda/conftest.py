"""These tests need torch's CUDA build on the null card. `make cuda` sets that up and runs them."""

import functools
import os

import null_jobs
import pytest

from support.ranks import on_ranks

# torch counts the cards once, in the process that the jobs are forked from.
os.environ["NULL_CUDA_DEVICES"] = "2"


@pytest.fixture
def on_card(tiny, photos, tmp_path):
    """Runs a command in a new process. `model` is a folder, or a family's name."""

    def run(card, verb, model, *words, ranks=1, work=null_jobs.command, **settings):
        output = tmp_path / f"output-{len([*tmp_path.glob('output-*')])}"
        usual = {
            "generate": ["a fox", "--size=64", "--steps=6", "--seed=0"],
            "train": [photos, "resolution=32", "steps=4"],
        }
        words = verb, tiny(model) if isinstance(model, str) else model, *usual[verb], "-o", output, *words
        return on_ranks(ranks, functools.partial(work, card, *words, **settings))[0]

    return run
