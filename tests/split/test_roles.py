"""Every network is right on every rank, whatever it is for and however its call ends."""

import functools

import diffusers
import pytest
import torch
import transformers

from support import jobs, npu
from support.commands import succeed
from support.marks import matrix
from support.ranks import on_ranks
from support.stock import SIZES, difference, draw, load_stock

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("is_sharded", [False, True])
def test_networks_that_the_family_did_not_foresee(is_sharded, tiny, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPVisionConfig(**sizes, image_size=32, patch_size=16, projection_dim=8)
    stock = load_stock(tiny("sd"), image_encoder=transformers.CLIPVisionModelWithProjection(config).eval())
    stock.save_pretrained(model := tmp_path / "model")
    controlnet = diffusers.ControlNetModel.from_unet(stock.unet, conditioning_embedding_out_channels=(4, 4, 4))
    for parameter in controlnet.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    controlnet.save_pretrained(tmp_path / "controlnet")
    if is_sharded:
        succeed("shard", model, "--split=tensor=2", "-o", model := tmp_path / "shards")

    controlled = diffusers.StableDiffusionControlNetPipeline.from_pipe(stock, controlnet=controlnet)
    expected = draw(controlled, image=torch.ones(1, 3, 32, 32))
    assert difference(expected, draw(stock)) > 4
    for embeds, image in on_ranks(2, functools.partial(jobs.use_other_networks, model, tmp_path / "controlnet")):
        torch.testing.assert_close(embeds, stock.image_encoder(torch.ones(1, 3, 32, 32)).image_embeds)
        assert difference(image, expected) <= 1


def test_the_leads_error_is_every_ranks_and_they_can_go_on(tiny):
    (message, _), (relayed, image) = on_ranks(2, functools.partial(jobs.fail_on_the_lead_then_draw, tiny("sd")))
    assert relayed == message
    assert difference(image, draw(load_stock(tiny("sd")))) <= 1


def test_an_encoded_image_reaches_each_rank_on_its_own_device(tiny):
    expected = load_stock(tiny("sd")).vae.encode(torch.ones(1, 3, 32, 32)).latent_dist.mean
    for device, mean in on_ranks(
        2, functools.partial(npu.run, functools.partial(jobs.device_of_encoded_image, tiny("sd")))
    ):
        assert device == "npu"
        torch.testing.assert_close(mean, expected, atol=1e-4, rtol=1e-4)


def test_no_tensor_travels_with_its_device():
    from diffloom.split.group import _pack, _unpack

    class Elsewhere(torch.Tensor):
        is_cpu = False

    distribution = diffusers.models.autoencoders.vae.DiagonalGaussianDistribution(torch.ones(1, 2, 1, 1))
    distribution.mean = distribution.mean.as_subclass(Elsewhere)
    received = _unpack(*_pack(distribution), torch.device("meta"))
    assert (received.mean.device.type, received.std.device.type) == ("meta", "cpu")


@pytest.mark.parametrize(("name", "split"), [("flux", "sequence=2,tensor=2"), *matrix(("sana", "sequence=2,stages=2"))])
def test_a_split_model_can_be_copied_but_not_pickled(name, split, tiny):
    for image, message in on_ranks(4, functools.partial(jobs.copy_and_pickle, tiny(name), SIZES[name], split)):
        assert difference(image, draw(load_stock(tiny(name)), size=SIZES[name])) <= 1
        assert "cannot be pickled" in message
