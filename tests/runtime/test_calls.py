"""Many calls on one model: copies, threads, other pipelines, callbacks and interruptions."""

import contextlib
import copy
import gc
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import diffusers
import pytest
import torch
from PIL import Image

import diffloom
from diffloom.kernels import dispatch
from diffloom.runtime import calls, loops
from support.marks import sampled
from support.stock import PROMPTS, denoiser_of, difference, draw, draw_all, load_stock

FORMS = [{}, {"step_cache": 100}, {"offload": True}, {"quantize": "int8"}]


def view_of(pipeline):
    return type(pipeline).from_pipe(pipeline, scheduler=copy.deepcopy(pipeline.scheduler))


@pytest.mark.parametrize("fused", [0, 1])
@sampled("sd", "flux", "zimage", among=("sana", "qwen"))
def test_a_copy_is_independent(family, fused, tiny, adapter):
    pipeline = diffloom.load(tiny(family), dtype="fp32")
    before, pair = draw(pipeline), [pipeline, copy.deepcopy(pipeline)]
    pair[fused].load_lora_weights(adapter(family))
    pair[fused].fuse_lora()
    assert difference(draw(pair[fused]), draw(load_stock(tiny(family), [(adapter(family), 1)]))) <= 1
    assert difference(draw(pair[1 - fused]), before) == 0


@pytest.mark.parametrize("options", [*FORMS, {"engine": "onnx"}], ids=str)
@pytest.mark.parametrize("name", ["sd", "sana"])
@pytest.mark.exhaustive
def test_copies_and_pickles_hold_their_own_weights(name, options, tiny):
    pipeline = diffloom.load(tiny(name), dtype="fp32", **options)
    expected = draw(pipeline, steps=4)
    twins = copy.deepcopy(pipeline), pickle.loads(pickle.dumps(pipeline))
    for network in (denoiser_of(pipeline), pipeline.text_encoder, pipeline.vae):
        for parameter in network.parameters():
            parameter.fill_(torch.nan)
    assert [difference(draw(twin, steps=4), expected) for twin in twins] == [0, 0]


@pytest.mark.parametrize("options", FORMS[1:3], ids=str)
@sampled("sd", "sana", "qwen", among=("sdxl", "flux", "zimage"))
@pytest.mark.exhaustive
def test_threads_that_share_the_networks(family, options, tiny):
    pipeline, meeting = diffloom.load(tiny(family), dtype="fp32", **options), threading.Barrier(3, timeout=120)
    jobs = [(PROMPTS[index], index, size) for index, size in enumerate([(32, 32), (32, 32), (64, 32)])]

    def work(pipeline, prompt, seed, size):
        try:
            return draw(pipeline, prompt, size=size, steps=5, generator=torch.Generator().manual_seed(seed))
        except threading.BrokenBarrierError:
            return None  # Another thread has failed, and its error says why.
        except Exception:
            meeting.abort()
            raise

    expected = [work(pipeline, *job) for job in jobs]
    views = [view_of(pipeline) for _ in jobs]
    # All three are within the same layer at once, at every step.
    denoiser = denoiser_of(pipeline)
    names = "conv_out", "proj_out", "final_layer", "all_final_layer.2-1"
    last = next(module for name, module in denoiser.named_modules() if name in names)
    last.register_forward_pre_hook(lambda *call: [meeting.wait(), None][1])
    with ThreadPoolExecutor(3) as pool:
        images = list(pool.map(lambda view, job: work(view, *job), views, jobs))
    assert list(map(difference, images, expected)) == [0, 0, 0]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_threads_load_at_once_from_a_cold_start(tiny):
    program = (
        "import sys, diffloom, concurrent.futures as futures\n"
        "pipelines = list(futures.ThreadPoolExecutor(2).map(diffloom.load, sys.argv[1:]))\n"
        "import torch\n"
        "is_empty = any(each.is_meta for one in pipelines for each in one.vae.parameters())\n"
        "print(is_empty, torch.nn.Linear(1, 1).weight.device)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, tiny("sd"), tiny("flux")], capture_output=True, text=True, check=False
    )
    assert done.stdout.endswith("False cpu\n"), done.stderr


def test_threads_that_share_a_tokenizer(tiny):
    tokenizer, interval = diffloom.load(tiny("sd")).tokenizer, sys.getswitchinterval()

    def lengths(padded):
        return {len(tokenizer("a fox", padding="max_length", max_length=padded).input_ids) for _ in range(500)}

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(lengths, (20, 30))) == [{20}, {30}]
    finally:
        sys.setswitchinterval(interval)


def test_loading_leaves_other_threads_layers_alone(tiny, monkeypatch):
    devices, build = [], diffusers.AutoencoderKL.from_config

    def building(config):
        with ThreadPoolExecutor(1) as pool:
            devices.append(pool.submit(lambda: torch.nn.Linear(1, 1).weight.device.type).result())
        return build(config)

    monkeypatch.setattr(diffusers.AutoencoderKL, "from_config", building)
    diffloom.load(tiny("sd"), dtype="fp32")
    assert devices == ["cpu"]


def fuse(pipeline, path):
    pipeline.load_lora_weights(path)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()


@pytest.mark.parametrize("name", ["sd", "sana"])
def test_nothing_outlives_an_interrupted_call(name, tiny, adapter):
    pipeline = diffloom.load(tiny(name), dtype="fp32")

    def interrupt(*call):
        raise KeyboardInterrupt

    with denoiser_of(pipeline).register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        draw(pipeline)
    assert calls.current() is None
    fuse(view := view_of(pipeline), adapter(name))
    assert difference(draw(view), draw(load_stock(tiny(name), [(adapter(name), 1)]))) <= 1


@pytest.mark.parametrize("name", ["sd", "sana"])
def test_an_adapter_that_a_callback_fuses_takes_effect(name, tiny, adapter):
    def callback(pipeline, index, timestep, tensors):
        if index == 0:
            fuse(pipeline, adapter(name))
        return tensors

    ours, stock = diffloom.load(tiny(name), dtype="fp32"), load_stock(tiny(name))
    assert difference(*(draw(each, callback_on_step_end=callback) for each in (ours, stock))) <= 1


def test_text_is_projected_once_a_call(tiny, monkeypatch):
    pipeline, seen, apply = diffloom.load(tiny("sd"), dtype="fp32"), [], dispatch.apply
    monkeypatch.setattr(dispatch, "apply", lambda layer, *operands: seen.append(layer) or apply(layer, *operands))
    draw(pipeline, steps=3), draw(pipeline, steps=3)
    attention = pipeline.unet.mid_block.attentions[0].transformer_blocks[0].attn2
    assert (seen.count(attention.to_q), seen.count(attention.to_v)) == (6, 2)

    seen.clear()
    pipeline.scheduler = diffusers.HeunDiscreteScheduler.from_config(pipeline.scheduler.config)
    draw(pipeline, steps=3)
    assert (seen.count(attention.to_q), seen.count(attention.to_v)) == (5, 1)


def test_two_prompts_with_one_seed_are_not_guidance_branches(tiny):
    """The threshold is between the two images' drifts at the third step, so only one of them skips it."""
    options, drifts = {"steps": 6, "output_type": "latent"}, []
    stock, seen = load_stock(tiny("flux")), []
    stock.transformer.register_forward_hook(
        lambda module, args, kwargs, output: seen.append((kwargs["hidden_states"], output[0])), with_kwargs=True
    )
    draw_all(stock, 2, seeds=[1, 1], **options)
    for row in range(2):
        (x0, y0), (x1, y1), (x2, _) = ((latents[row], flow[row]) for latents, flow in seen[:3])
        drifts.append(float((y1 - y0).norm() / y1.norm() / (x1 - x0).norm() * (x2 - x1).norm()))
    pipeline = diffloom.load(tiny("flux"), dtype="fp32", step_cache=sum(drifts) / 2)
    for prompt, latents in zip(PROMPTS, draw_all(pipeline, 2, seeds=[1, 1], **options), strict=False):
        torch.testing.assert_close(latents, draw(pipeline, prompt, **options), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{"offload": True}, {"quantize": "int8"}], ids=str)
def test_another_task_on_a_model_in_a_half_type(options, tiny):
    """`from_pipe` casts the shared networks to fp32."""
    pipeline, stock = diffloom.load(tiny("sdxl"), dtype="bf16", **options), load_stock(tiny("sdxl"))
    images = [
        diffusers.StableDiffusionXLImg2ImgPipeline.from_pipe(each)(
            "a fox",
            image=Image.new("RGB", (32, 32), "teal"),
            num_inference_steps=4,
            strength=0.5,
            generator=torch.manual_seed(0),
        ).images[0]
        for each in (pipeline, stock)
    ]
    assert difference(*images) <= 16
    assert difference(draw(pipeline), draw(stock)) <= 16


def test_the_state_dict_holds_quantized_and_offloaded_weights(tiny):
    stock = load_stock(tiny("sana")).transformer.state_dict()
    offloaded = diffloom.load(tiny("sana"), dtype="fp32", offload=True).transformer.state_dict()
    torch.testing.assert_close(dict(offloaded), dict(stock), rtol=0, atol=0)

    first, second = (diffloom.load(tiny("sana", seed), dtype="fp32", quantize="int8") for seed in (0, 1))
    for name in ("transformer", "text_encoder", "vae"):
        getattr(second, name).load_state_dict(getattr(first, name).state_dict())
    assert difference(draw(second), draw(first)) == 0


def test_what_wraps_a_denoiser_is_listed_in_order(tiny):
    wrappers = diffloom.load(tiny("sd"), step_cache=0.1).unet.forward.wrappers[1:-1]
    assert [type(each).__name__ for each in wrappers] == ["StepCache", "TextCache", "Cast", "RowsApart"]


@pytest.mark.parametrize("name", ["sd", "flux"])
@pytest.mark.exhaustive
def test_a_users_own_torch_compile_sees_one_graph(name, tiny):
    pipeline, graphs = diffloom.load(tiny(name), dtype="fp32"), []
    expected = draw(pipeline, steps=2)
    denoiser_of(pipeline).compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    assert difference(draw(pipeline, steps=2), expected) <= 1
    assert len(graphs) == 1


@torch.no_grad()
def test_a_users_own_loop_is_not_taken_for_a_pipeline(tiny):
    ours, stock = diffloom.load(tiny("sd"), dtype="fp32").unet, load_stock(tiny("sd")).unet
    latents, text = torch.randn(1, 4, 8, 8), torch.randn(1, 5, ours.config.cross_attention_dim)

    class Sampler:
        scheduler = diffusers.DDIMScheduler()

        def run(self):
            for _ in range(2):
                noise = ours(latents, 5, text).sample
                assert torch.allclose(noise, stock(latents, 5, text).sample, atol=1e-4)
                self.scheduler.step(noise, 5, latents)
                text.neg_()

    Sampler.scheduler.set_timesteps(2)
    Sampler().run()


@pytest.mark.parametrize(
    ("scheduler", "strength", "steps"),
    [("euler", 1, 4), ("euler", 0.5, 2), ("ddim", 0.5, 2), ("heun", 1, 7), ("heun", 0.5, 3), ("pndm", 1, 13)],
)
def test_the_steps_add_up_to_the_call_without_a_progress_bar(scheduler, strength, steps, tiny):
    pipeline = diffloom.load(tiny("sd"), dtype="fp32", scheduler=scheduler, task="redraw")
    pipeline.progress_bar = lambda total: contextlib.nullcontext(mock.Mock())
    shares = []
    call = calls.Call([torch.Generator()], on_step=shares.append)
    with loops.declared(pipeline, call):
        pipeline("a fox", image=Image.new("RGB", (32, 32)), num_inference_steps=4, strength=strength)
        assert call.loop is None
        assert not call.caches
    assert shares == [1 / steps] * steps


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt, "interrupt"])
def test_a_loops_caches_are_freed_without_the_garbage_collector(ending, tiny):
    pipeline = diffloom.load(tiny("sd"), dtype="fp32")
    cached = []

    def add_a_cycle(*arguments):
        call = calls.current()
        tensor = torch.zeros(1)
        call.caches[len(cached)] = call, tensor
        cached.append(weakref.ref(tensor))
        pipeline._interrupt = ending == "interrupt"
        if ending is KeyboardInterrupt:
            raise ending

    pipeline.unet.conv_out.register_forward_hook(add_a_cycle)
    gc.disable()
    try:
        with contextlib.suppress(KeyboardInterrupt):
            draw(pipeline, steps=3)
        assert {reference() for reference in cached} == {None}
    finally:
        gc.enable()


def test_a_call_from_its_own_callback_is_refused_and_a_second_pipeline_is_not(tiny):
    pipeline = diffloom.load(tiny("sd"), dtype="fp32", scheduler="euler")
    expected, second = draw(pipeline), type(pipeline).from_pipe(pipeline, scheduler=copy.deepcopy(pipeline.scheduler))

    def drawing_with(inner):
        def callback(owner, step, time, tensors):
            draw(inner, "an owl", steps=5, generator=torch.Generator())
            return tensors

        return callback

    assert difference(draw(pipeline, callback_on_step_end=drawing_with(second)), expected) == 0
    with pytest.raises(diffloom.DiffloomError, match="its own callback"):
        draw(pipeline, callback_on_step_end=drawing_with(pipeline))
    assert difference(draw(pipeline), expected) == 0


class Community(diffusers.StableDiffusionPipeline):
    """A loop with its own names, in each of the ways in which people write one."""

    @torch.no_grad()
    def __call__(self, prompts, style, says_so):
        text = torch.cat(self.encode_prompt(prompts, "cpu", 1, True)[::-1])
        noise = [torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(seed)) for seed in range(len(prompts))]
        self.scheduler.set_timesteps(3)
        x = torch.cat(noise) * self.scheduler.init_noise_sigma
        if says_so:
            self._guidance_scale = 7.5
        bar = self.progress_bar(self.scheduler.timesteps) if style == "iterated" else self.progress_bar(total=3)
        with bar if style == "with" else contextlib.nullcontext():
            for t in bar if style == "iterated" else self.scheduler.timesteps:
                both = self.scheduler.scale_model_input(torch.cat([x, x]), t)
                plain, guided = self.unet(both, t, text).sample.chunk(2)
                x = self.scheduler.step(plain + 7.5 * (guided - plain), t, x).prev_sample
                if style != "iterated":
                    bar.update()
        return x


@pytest.mark.parametrize("style", ["with", "never closed", "iterated"])
def test_a_loop_of_another_shape_draws_rightly_or_raises(style, tiny, adapter):
    pipeline = diffloom.load(tiny("sd"), dtype="fp32", scheduler="euler")
    pipeline.load_lora_weights(adapter("sd"), adapter_name="ink")
    expected = []
    for row, scale in enumerate((1, 0)):
        stock = load_stock(tiny("sd"), [(adapter("sd"), scale)])
        stock.scheduler = copy.deepcopy(pipeline.scheduler)
        expected.append(Community.from_pipe(stock)(PROMPTS[:2], style, True)[row])
    pipeline.set_adapters(["ink"], [[1, 0]])
    with pytest.raises(diffloom.InputError, match="does not show which batch entries"):
        Community.from_pipe(pipeline)(PROMPTS[:2], style, False)
    community = Community.from_pipe(pipeline)
    for _ in range(2):
        torch.testing.assert_close(community(PROMPTS[:2], style, True), torch.stack(expected), atol=2e-2, rtol=1e-3)
    assert calls.current() is None


def test_two_scales_are_not_taken_for_one_prompts_guidance_branches(tiny, adapter):
    pipeline = diffloom.load(tiny("sana"), dtype="fp32")
    pipeline.load_lora_weights(adapter("sana"), adapter_name="ink")
    pipeline.set_adapters(["ink"], [[1, 0]])
    with pytest.raises(diffloom.InputError, match="has 2 scales"):
        draw(pipeline)
