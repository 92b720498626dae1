"""Work for a simulated accelerator, with what the device counted."""

import dataclasses
import gc
import logging

import torch
from diffusers import DiffusionPipeline

import diffloom
from diffloom.families import FAMILIES
from diffloom.families.shared.seeded import save_tiny_pipeline
from diffloom.generation.planner import plan
from diffloom.generation.request import GenerationRequest
from diffloom.optimize import compile as compiling
from diffloom.optimize import offload
from diffloom.options import LoadOptions, ModelChoice, Prompt
from diffloom.training import workload
from diffloom.training.config import read_settings
from support import jobs
from support.npu import state
from support.servers import draw_together
from support.stock import denoiser_of, draw, draw_all

# So that weights outweigh activations, as they do in real models.
_WIDER = {
    "sd": {"block_out_channels": (80, 160)},
    "sdxl": {"block_out_channels": (80, 160)},
    "sana": {"num_attention_heads": 32, "attention_head_dim": 16, "num_cross_attention_heads": 4, "num_layers": 6}
    | {"cross_attention_head_dim": 128, "cross_attention_dim": 512},
    "flux": {"num_attention_heads": 8, "attention_head_dim": 32, "axes_dims_rope": (8, 12, 12), "num_layers": 4}
    | {"num_single_layers": 4},
    "zimage": {"dim": 384, "n_heads": 12, "n_kv_heads": 12, "axes_dims": (8, 12, 12), "n_layers": 6},
    "klein": {"num_attention_heads": 8, "attention_head_dim": 32, "axes_dims_rope": (8,) * 4, "num_layers": 4}
    | {"num_single_layers": 4},
    "qwen": {"num_attention_heads": 8, "attention_head_dim": 32, "axes_dims_rope": (8, 12, 12)},
    "krea": {"num_attention_heads": 12, "attention_head_dim": 32, "axes_dims_rope": (8, 12, 12), "num_layers": 6}
    | {"intermediate_size": 1024},
}
_WIDER |= {"chroma": _WIDER["flux"], "flux2": _WIDER["klein"]}


def save_wide_pipeline(name, folder):
    save_tiny_pipeline(FAMILIES[name], folder)
    denoiser = denoiser_of(DiffusionPipeline.from_pretrained(folder))
    torch.manual_seed(0)
    type(denoiser).from_config(denoiser.config, **_WIDER[name]).save_pretrained(folder / FAMILIES[name].denoiser.name)


def _start_counting(limit=1 << 40):
    gc.collect()
    vars(state).update(limit=limit + state.in_use, peak=0, received=0, streamed=0, reads=0)
    return state.in_use


class _Said(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []
        logging.getLogger("diffloom").addHandler(self)
        logging.getLogger("diffloom").setLevel(logging.INFO)

    def emit(self, record):
        self.lines.append(record.getMessage())


def generate_within(model, output, options, request, shares, controlnets=()):
    """With no flags, on devices whose memory is these shares of the way from the least that fits to all."""
    asked = GenerationRequest(**request | {"prompts": [Prompt(**prompt) for prompt in request["prompts"]]})

    def planned(**more):
        return plan(ModelChoice(str(model), controlnets=controlnets), LoadOptions.parse(**options | more), asked, None)

    most, least = (max(planned(offload=each)["peak_bytes"]) for each in (False, True))
    found, said = [], _Said()
    for share in shares:
        budget = round(least + share * (most - least))
        before, said.lines = _start_counting(budget), []
        expected, result = planned(), jobs.generate(model, output / str(share), options, request, controlnets)
        counts = dataclasses.asdict(state) | {"peak": state.peak - before}
        found.append(counts | {"budget": budget, "plan": expected, "result": result, "said": said.lines})
    return found


def generate_with_a_full_host(model, output, request):
    offload.spare_host_memory, said = lambda: 0, _Said()
    result = jobs.generate(model, output, {"dtype": "fp32", "offload": True}, request)
    return result["images"][0]["path"], state.streamed, said.lines


def generate_with_little_pinning(model, output, request):
    state.may_pin, said = 100_000, _Said()
    result = jobs.generate(model, output, {"dtype": "fp32", "offload": True}, request)
    return result["images"][0]["path"], said.lines


def serve_with_graphs(model, loras, wishes):
    """With blocks as they are, and in the form in which they are compiled."""
    compiling._compiled = lambda *kind: compiling._forward
    found = []
    for engine in ("auto", "compile"):
        state.replays = 0
        found.append((draw_together(model, {"loras": loras, "engine": engine}, wishes)[0], state.replays))
    return found


def count_by_step(model, **options):
    """What the host read and sent within each run of the denoiser."""
    pipeline, counts = diffloom.load(model, dtype="fp32", **options), []
    denoiser = denoiser_of(pipeline)
    denoiser.register_forward_pre_hook(lambda *call: counts.append((state.reads, state.received - state.streamed)))
    denoiser.register_forward_hook(lambda *call: counts.append((state.reads, state.received - state.streamed)))
    draw(pipeline, steps=3)
    return [
        (after[0] - before[0], after[1] - before[1]) for before, after in zip(counts[::2], counts[1::2], strict=True)
    ]


def draw_each(model, variants, adapter=None):
    """A batch for each set of options. Blocks take the form in which they are compiled, which this device cannot be."""
    compiling._compiled = lambda *kind: compiling._forward
    found = []
    for options in variants:
        pipeline, state.replays = diffloom.load(model, dtype="fp32", **options), 0
        if adapter:
            pipeline.load_lora_weights(adapter, adapter_name="style")
            pipeline.set_adapters(["style"], [[1.0, 0.5]])
        found.append((draw_all(pipeline, 2, steps=4), state.replays))
    return found


def fuse_after_offloading(model, adapter):
    """The planner chooses to offload, and then the device turns out to have room."""
    options = LoadOptions.parse(dtype="fp32", offload=True)
    _start_counting(max(plan(ModelChoice(str(model)), options, GenerationRequest(), None)["peak_bytes"]) + 10_000)
    pipeline = diffloom.load(model, dtype="fp32")
    was_empty, state.limit = any(not each.numel() for each in denoiser_of(pipeline).parameters()), 1 << 40
    stored = {key: each.cpu() for key, each in denoiser_of(pipeline).state_dict().items()}
    pipeline.load_lora_weights(adapter)
    pipeline.fuse_lora()
    return was_empty, stored, draw(pipeline)


def train_within(model, data, folder, settings, shares):
    def planned(**more):
        return workload.plan(ModelChoice(str(model)), read_settings(None, settings | more), None)

    most, least, found = planned()["peak_bytes"][0], planned(offload=True)["peak_bytes"][0], []
    for share in shares:
        budget = round(least + share * (most - least))
        before, expected = _start_counting(budget), planned()
        diffloom.train(model, data, folder / str(share), **settings)
        found.append({"budget": budget, "plan": expected, "peak": state.peak - before, "streamed": state.streamed})
    return found


def train_with_and_without_a_break(model, data, folder, **settings):
    for is_deterministic in (False, True):
        own = settings | {"deterministic": is_deterministic}
        diffloom.train(model, data, folder / f"unbroken-{is_deterministic}", **own)
        jobs.train_in_two_legs(model, data, folder / f"resumed-{is_deterministic}", **own)
    return torch.are_deterministic_algorithms_enabled()


def decode_without_room(model, output):
    from diffusers import AutoencoderDC

    decode = AutoencoderDC._decode

    def without_room(vae, latents):
        state.limit = state.limit if latents.is_meta else state.in_use
        return decode(vae, latents)

    AutoencoderDC._decode = without_room
    request = {"prompts": [{"text": "a fox"}], "steps": 1}
    return jobs.generate(model, output, {"dtype": "fp32"}, request)
