"""Work for forked ranks, which can only run functions that they can import."""

import os

import torch

import diffloom
from diffloom.generation.start import start
from support.stock import draw


def generate(model, output, options, request):
    return start({"name": str(model)}, options, request, str(output), None)


def load_and_draw(model, size, **options):
    """Each rank has its own seed, as in a program that gives none."""
    pipeline = diffloom.load(model, dtype="fp32", **options)
    held = {
        name: sum(parameter.numel() for parameter in component.parameters())
        for name, component in pipeline.components.items()
        if isinstance(component, torch.nn.Module)
    }
    refused = []
    for method in ("save_pretrained", "load_lora_weights"):
        try:
            getattr(pipeline, method)("unused")
        except diffloom.DiffloomError:
            refused.append(method)
    return draw(pipeline, seed=1 + int(os.environ["RANK"]), size=size), held, refused


def train_with_own_disk(model, data, folder, **settings):
    """As on machines that share no file system."""
    from diffloom.training import state

    state._ONE_MESSAGE_BYTES = 0  # As for a large model's checkpoint.
    own = folder / f"machine{os.environ['RANK']}"
    os.environ.update(DIFFLOOM_CACHE=str(own / "cache"), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    return diffloom.train(model, data, own / "run", **settings)


def train_counting_weights(model, data, run, **settings):
    """The most base weights that this rank held at any time while loading, as a share of all."""
    from diffloom.training.trainee import Trainee

    fill_blocks, shares = Trainee.fill_blocks, []

    def held(parameter):
        if hasattr(parameter, "ds_tensor"):
            return parameter.ds_tensor.numel()
        return 0 if parameter.is_meta else getattr(parameter, "_local_tensor", parameter).numel()

    def counting(self, restored):
        total = sum(parameter.numel() for parameter in self.parameters())
        for block in fill_blocks(self, restored):
            shares.append(sum(map(held, self.parameters())) / total)
            yield block

    Trainee.fill_blocks = counting
    diffloom.train(model, data, run, **settings)
    return max(shares)


def examine(families):
    from diffloom.doctor import job

    job.BUILDERS = families
    return job.examine("cpu")


def train_in_two_legs(model, data, run, **settings):
    for steps in (1, 2):
        diffloom.train(model, data, run, **settings | {"steps": steps})


def add_a_stray_tensor():
    return torch.ones(2, device="npu") + torch.ones(2)


def bytes_of_a_step(model, split):
    from diffloom.assembly.model import Model
    from diffloom.assembly.pipeline import Assembly
    from diffloom.core.options import LoadOptions, ModelChoice
    from diffloom.split.mesh import Mesh
    from diffloom.split.world import join

    options, world, marks = LoadOptions.parse(split=split, dtype="fp32"), join("cpu", 120), []
    mesh = Mesh.of(world, options.split)
    pipeline = Assembly(Model.open(ModelChoice(str(model))), options, world, mesh).build()
    draw(pipeline, size=(64, 64), steps=2, callback_on_step_end=lambda *call: marks.append(mesh.sent_bytes) or {})
    return marks[1] - marks[0]
