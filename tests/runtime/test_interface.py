"""Casts, splits and caches on a denoiser that no family has: Z-Image's takes lists, and its time rises."""

import pytest
import torch
from diffusers import DiffusionPipeline, FlowMatchEulerDiscreteScheduler

from diffloom.optimize.precision import Cast
from diffloom.optimize.step_cache import StepCache
from support import jobs
from support.ranks import on_ranks


@pytest.mark.slow
def test_rows_that_come_as_lists_are_divided_over_ranks():
    expected = jobs.list_denoiser()(*jobs.list_inputs(0)).sample
    for rows, seen in on_ranks(2, jobs.divide_lists):
        assert seen in ([2], [1])
        torch.testing.assert_close(rows, expected)


@torch.no_grad()
def test_lists_are_cast():
    denoiser = jobs.list_denoiser()
    expected = denoiser(*jobs.list_inputs(0)).sample
    jobs.LISTS.wrap(denoiser.bfloat16(), [Cast(jobs.LISTS, denoiser)])
    torch.testing.assert_close(denoiser(*jobs.list_inputs(0), return_dict=False)[0], expected, atol=0.1, rtol=0.1)


class RisingTime(DiffusionPipeline):
    def __init__(self):
        self.register_modules(scheduler=FlowMatchEulerDiscreteScheduler())

    def __call__(self, denoiser, latents, text):
        self.scheduler.set_timesteps(7)
        for step, time in enumerate(self.scheduler.timesteps):
            self.step = step
            flow = denoiser(latents, torch.full((3,), step / 7), text).sample
            latents = list(self.scheduler.step(-torch.stack(flow), time, torch.stack(latents)).prev_sample)


@torch.no_grad()
def test_the_step_cache_works_while_time_rises():
    denoiser, computed, (latents, _, text) = jobs.list_denoiser(), [], jobs.list_inputs(0)
    pipeline = RisingTime()
    denoiser.layers[1].feed_forward.register_forward_hook(lambda *call: computed.append(pipeline.step))
    layers = [(layer, lambda block, states, *rest: states) for layer in denoiser.layers]
    jobs.LISTS.wrap(denoiser, [StepCache(jobs.LISTS, layers, 100, is_residual=True, agree=lambda verdict: verdict)])
    pipeline(denoiser, latents, text)
    assert computed == [0, 1, 4]
