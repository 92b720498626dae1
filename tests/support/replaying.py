"""Work for the simulated accelerator that is done with graphs and without, and what the device counted."""

import dataclasses
import gc

import diffloom
from support import jobs
from support.npu import state


def _counted(work, *args, **kwargs):
    gc.collect()
    before = state.in_use
    vars(state).update(peak=0, streamed=0, reads=0, replays=0, recordings=0)
    result = work(*args, **kwargs)
    return dataclasses.asdict(state) | {"peak": state.peak - before, "result": result}


def train_each(model, data, folder, runs):
    """`runs` has a folder's name and the settings for each run. One that repeats a name resumes."""
    return [_counted(diffloom.train, model, data, folder / name, **settings) for name, settings in runs]


def train_without_graphs(model, data, folder, runs, error):
    """As `train_each`, on a device where each capture of a backward pass fails."""
    from diffloom.training import replay

    def fail(*args):
        raise error

    replay._backward = fail
    return train_each(model, data, folder, runs)


def generate_each(model, folder, variants, request):
    """Run `generate` with each set of options."""
    return [
        _counted(jobs.generate, model, folder / str(index), {"dtype": "fp32"} | options, request)
        for index, options in enumerate(variants)
    ]
