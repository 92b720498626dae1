"""What diffloom is measured against. Run as a program, it is the plain peft loop.

python benchmarks/peers.py MODEL DTYPE STEPS      # prints each step's seconds
"""

import json
import sys
import time

import diffusers
import torch
from published import folder_of
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from diffloom.assembly.model import Model
from diffloom.baseline.lora import add_lora, training_steps
from diffloom.device.capabilities import TORCH_DTYPES
from diffloom.device.memory import HOST
from diffloom.options import ModelChoice


def load_stock(folder, dtype, device):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype).to(device)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def in_openvino(denoiser, call, dtype):
    """The stock denoiser, converted for fixed shapes, and the precision in which OpenVINO really runs it."""
    import openvino

    leaves, packaging = tree_flatten(call)
    tensors = tuple(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))

    class Flat(torch.nn.Module):
        def forward(self, *given):
            given = iter(given)
            args, kwargs = tree_unflatten(
                [next(given) if torch.is_tensor(each) else each for each in leaves], packaging
            )
            return self.denoiser(*args, **kwargs)[0].float()

    flat = Flat()
    flat.denoiser = denoiser
    traced = torch.jit.trace(flat.eval(), tensors, check_trace=False)
    model = openvino.convert_model(traced, example_input=tensors, input=[list(each.shape) for each in tensors])
    precision = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}[dtype]
    settings = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
    compiled = openvino.compile_model(model, "CPU", settings | {"INFERENCE_NUM_THREADS": torch.get_num_threads()})
    feed = [(each.float() if each.is_floating_point() else each).numpy() for each in tensors]

    def run(*args, **kwargs):
        return (torch.from_numpy(compiled(feed)[0]),)

    return run, compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()


def peft_steps(name, dtype, steps, device=HOST, size=512):
    """As diffusers' example trainers step once latents and text are cached, with the text padded."""
    model = Model.open(ModelChoice(str(folder_of(name))))
    family, side = model.family, size // model.latent_space.factor
    denoiser = (
        model.source.class_of(family.denoiser.name)
        .from_pretrained(model.source.folder_of(family.denoiser.name), dtype=dtype)
        .to(device)
    )
    weights = add_lora(denoiser, family.denoiser)
    call = tree_map_only(
        torch.Tensor,
        lambda each: torch.rand_like(each).to(device, dtype),
        family.denoiser.blank_call(denoiser.config, 1, side, side),
    )
    if "encoder_attention_mask" in call:
        call["encoder_attention_mask"].zero_()[:, :20] = 1

    def compute_loss():
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            prediction = denoiser(**call)[0].float()
        return torch.nn.functional.mse_loss(prediction, torch.randn_like(prediction))

    loop = training_steps(weights, compute_loss)
    for _ in range(steps):
        started = time.perf_counter()
        next(loop)
        yield time.perf_counter() - started


if __name__ == "__main__":
    print(json.dumps(list(peft_steps(sys.argv[1], TORCH_DTYPES[sys.argv[2]], int(sys.argv[3])))))
