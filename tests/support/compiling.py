"""Compiling on a CPU, with a back end that counts the graphs and runs them as torch has traced them."""

import contextlib
from unittest import mock

import torch
from torch._dynamo.backends.debugging import aot_eager

import diffloom
from diffloom.optimize import compile as compiling
from support.stock import draw


@contextlib.contextmanager
def counting_graphs(backend=aot_eager):
    graphs = []

    def counted(graph, inputs):
        graphs.append(graph)
        return backend(graph, inputs)

    with mock.patch.object(compiling, "BACKEND", counted):
        yield graphs
    torch._dynamo.reset()


def draw_with_adapters(model, size, adapters, **options):
    """Each image, with the number of graphs so far: for two prompts, and then with each adapter."""
    with counting_graphs() as graphs:
        pipeline, found = diffloom.load(model, dtype="fp32", engine="compile", **options), []
        for prompt, seed in (("a red fox", 1), ("a much longer prompt, about a small grey owl", 2)):
            found.append((draw(pipeline, prompt, seed, size, steps=2), len(graphs)))
        for index, (path, _) in enumerate(adapters):
            pipeline.load_lora_weights(path, adapter_name=f"a{index}")
            pipeline.set_adapters(
                [f"a{each}" for each in range(index + 1)], [each for _, each in adapters[: index + 1]]
            )
            found.append((draw(pipeline, size=size, steps=2), len(graphs)))
        return found


def draw_prompts(model, prompts, **options):
    with counting_graphs() as graphs:
        pipeline = diffloom.load(model, dtype="fp32", engine="compile", **options)
        return [(draw(pipeline, prompt, steps=2), len(graphs)) for prompt in prompts]


def train_counting(model, data, run, **settings):
    with counting_graphs() as graphs:
        diffloom.train(model, data, run, engine="compile", **settings)
        return len(graphs)
