"""Work for forked ranks, which can only run functions that they can import."""

import os
from unittest import mock

import diffusers
import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput

import diffloom
from diffloom.generation.request import GenerationRequest
from diffloom.generation.start import start
from diffloom.options import LoadOptions, ModelChoice, Prompt
from diffloom.runtime.interface import DenoiserInterface
from support.stock import draw, draw_all

LISTS = DenoiserInterface("x", "t", "cap_feats", Transformer2DModelOutput, rows_are_lists=True)


def generate(model, output, options, request, controlnets=()):
    request = GenerationRequest(**request | {"prompts": [Prompt(**prompt) for prompt in request["prompts"]]})
    choice, job = ModelChoice(str(model), controlnets=controlnets), "diffloom.generation.job:generate"
    return start(job, choice, LoadOptions.parse(**options), None, request=request, output=str(output))


def load_and_draw(model, size, **options):
    """Each rank has its own seed, as in a program that gives none."""
    pipeline = diffloom.load(model, dtype="fp32", **options)
    held = {
        name: sum(parameter.numel() for parameter in component.parameters())
        for name, component in pipeline.components.items()
        if isinstance(component, torch.nn.Module)
    }
    refused = []
    for method in filter(lambda name: hasattr(pipeline, name), ("save_pretrained", "load_ip_adapter")):
        try:
            getattr(pipeline, method)("unused")
        except diffloom.DiffloomError:
            refused.append(method)
    return draw(pipeline, seed=1 + int(os.environ["RANK"]), size=size), held, refused


def draw_batch(model, **options):
    return draw_all(diffloom.load(model, dtype="fp32", **options), 3, steps=5)


def train_with_own_disk(model, data, folder, **settings):
    """As on machines that share no file system."""
    from diffloom.training import state

    state._ONE_MESSAGE_BYTES = 0  # As for a large model's checkpoint.
    own = folder / f"machine{os.environ['RANK']}"
    os.environ.update(DIFFLOOM_CACHE=str(own / "cache"), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    return diffloom.train(model, data, own / "run", **settings)


def train_counting_weights(model, data, run, **settings):
    """The most base weights that this rank held at any time while loading, as a share of all."""
    from diffloom.training.trainable import TrainableModel

    fill_blocks, shares = TrainableModel.fill_blocks, []

    def held(parameter):
        if hasattr(parameter, "ds_tensor"):
            return parameter.ds_tensor.numel()
        return 0 if parameter.is_meta else getattr(parameter, "_local_tensor", parameter).numel()

    def counting(self, restored):
        total = sum(parameter.numel() for parameter in self.parameters())
        for block in fill_blocks(self, restored):
            shares.append(sum(map(held, self.parameters())) / total)
            yield block

    TrainableModel.fill_blocks = counting
    diffloom.train(model, data, run, **settings)
    return max(shares)


def examine(families):
    from diffloom.doctor import job

    return job.examine("cpu", families)


def train_in_two_legs(model, data, run, **settings):
    for steps in (1, 2):
        diffloom.train(model, data, run, **settings | {"steps": steps})


def add_a_stray_tensor():
    return torch.ones(2, device="npu") + torch.ones(2)


def bytes_of_a_step(model, split):
    from diffloom.assembly.model import Model
    from diffloom.assembly.pipeline import Assembly
    from diffloom.split.mesh import Mesh
    from diffloom.split.world import join

    options, world, marks = LoadOptions.parse(split=split, dtype="fp32"), join("cpu", 120), []
    mesh = Mesh.of(world, options.split)
    pipeline = Assembly(Model.open(ModelChoice(str(model))), options, world, mesh).build()
    draw(pipeline, size=(64, 64), steps=2, callback_on_step_end=lambda *call: marks.append(mesh.sent_bytes) or {})
    return marks[1] - marks[0]


def list_denoiser():
    torch.manual_seed(0)
    sizes = {"dim": 32, "n_heads": 2, "n_kv_heads": 2, "axes_dims": [8, 4, 4], "cap_feat_dim": 6}
    denoiser = diffusers.ZImageTransformer2DModel(in_channels=4, n_layers=2, n_refiner_layers=1, **sizes)
    return denoiser.requires_grad_(False)


def list_inputs(seed):
    torch.manual_seed(seed)
    return [*torch.randn(3, 4, 1, 8, 8)], torch.tensor([0.1, 0.2, 0.3]), [torch.randn(n, 6) for n in (3, 40, 7)]


def divide_lists():
    from diffloom.split.batch import SplitBatch
    from diffloom.split.lead import FollowLead
    from diffloom.split.world import join

    denoiser, ranks, seen = list_denoiser(), join("cpu", 120).ranks, []
    denoiser.layers[0].register_forward_pre_hook(lambda module, args: seen.append(len(args[0])))
    LISTS.wrap(denoiser, [FollowLead(LISTS, ranks), SplitBatch(LISTS, ranks)])
    return denoiser(list_inputs(ranks.index)[0], *list_inputs(0)[1:]).sample, seen


def switch_adapters(model, size, adapters, scales, **options):
    """Latents before loading and after unloading, and the images with each prompt's own scales."""
    pipeline = diffloom.load(model, dtype="fp32", **options)
    before = draw(pipeline, size=size, output_type="latent")
    for name, path in adapters.items():
        pipeline.load_lora_weights(path, adapter_name=name)
    pipeline.set_adapters(list(adapters), scales)
    images = draw_all(pipeline, len(scales[0]), size)
    pipeline.unload_lora_weights()
    return images, before.equal(draw(pipeline, size=size, output_type="latent"))


def use_other_networks(model, controlnet):
    """With each rank's own seed, and networks that the family does not know."""
    pipeline, seed = diffloom.load(model, dtype="fp32", split="tensor=2"), 1 + int(os.environ["RANK"])
    embeds = pipeline.image_encoder(torch.ones(1, 3, 32, 32)).image_embeds
    network = diffusers.ControlNetModel.from_pretrained(controlnet)
    controlled = diffusers.StableDiffusionControlNetPipeline.from_pipe(pipeline, controlnet=network)
    return embeds, draw(controlled, seed=seed, image=torch.ones(1, 3, 32, 32))


def fail_on_the_lead_then_draw(model):
    pipeline = diffloom.load(model, dtype="fp32", split="tensor=2", timeout=60)
    try:
        pipeline.vae.decode(torch.ones(1, 9, 4, 4))
    except RuntimeError as error:
        return str(error), draw(pipeline)
    return None


def device_of_encoded_image(model):
    pipeline = diffloom.load(model, dtype="fp32", split="tensor=2")
    mean = pipeline.vae.encode(torch.ones(1, 3, 32, 32, device="npu")).latent_dist.mean
    return mean.device.type, mean.cpu()


def copy_and_pickle(model, size, split):
    import copy
    import pickle

    pipeline = diffloom.load(model, dtype="fp32", split=split)
    twin = copy.deepcopy(pipeline)
    for parameter in pipeline.transformer.parameters():
        parameter.zero_()
    try:
        pickle.dumps(twin)
    except diffloom.DiffloomError as error:
        return draw(twin, size=size), str(error)
    return None


def first_blocks_output(model, **options):
    pipeline, seen = diffloom.load(model, dtype="fp16", **options), []
    block = pipeline.transformer.transformer_blocks[0]
    getattr(block, "attn1", block).register_forward_hook(lambda module, args, output: seen.append(output[0]))
    draw(pipeline, steps=1, output_type="latent")
    return seen[0].float()


def count_exchanges(model, size, **options):
    from diffloom.split.group import Group

    pipeline = diffloom.load(model, dtype="fp32", split="sequence=2", **options)
    with mock.patch.object(Group, "exchange", autospec=True, side_effect=Group.exchange) as exchange:
        image = draw(pipeline, size=size, steps=1)
    return image, sum(call.args[1][0].ndim == 4 for call in exchange.call_args_list)


def draw_from_halves(folder, **options):
    with mock.patch("diffloom.assembly.model._FEWEST_KEPT_HALF", 1):
        return draw(diffloom.load(folder, dtype="fp32", split="tensor=2", **options))


def denoiser_weights(model, **options):
    weights = diffloom.load(model, **options).transformer.state_dict()
    return {key: weight.cpu().float().tolist() for key, weight in weights.items()}
