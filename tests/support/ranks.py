"""Real ranks without the cost of imports: each is forked from a server that has made them once."""

import gc
import logging
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

import torch

from diffloom.device.capabilities import loopback_environment
from diffloom.split.world import RENDEZVOUS_VARIABLE

_CONTEXT = multiprocessing.get_context("forkserver")
_PIPELINES = ("flux.pipeline_flux", "sana.pipeline_sana", "stable_diffusion.pipeline_stable_diffusion")
_PIPELINES += (
    "z_image.pipeline_z_image",
    "flux2.pipeline_flux2_klein",
    "qwenimage.pipeline_qwenimage",
    "krea2.pipeline_krea2",
    "wan.pipeline_wan",
)
_CONTEXT.set_forkserver_preload(
    [
        *(
            "diffloom.training.job",
            "diffloom.generation.job",
            "diffloom.serving.job",
            "deepspeed",
            "matplotlib.figure",
            "pytest",
        ),
        *(f"diffusers.pipelines.{name}" for name in _PIPELINES),
    ]
)


def _rank(work, rank, count, folder, environment):
    os.environ.pop("DIFFLOOM_API_KEY", None)  # The server that forks may have started in a test that sets it.
    os.environ.update(environment)
    if count > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
        os.environ.update({RENDEZVOUS_VARIABLE: f"file://{folder}/rendezvous", **loopback_environment()})
    torch.set_num_threads(1)
    gc.freeze()  # A collection would copy every page that is shared with the server.
    logging.basicConfig()
    try:
        outcome = work()
    except BaseException as error:
        outcome = RankFailure(f"rank {rank}: {traceback.format_exc()}", getattr(error, "exit_code", 1))
    (Path(folder) / f"{rank}.pickle").write_bytes(pickle.dumps(outcome))
    os._exit(isinstance(outcome, RankFailure))


class RankFailure(Exception):
    def __str__(self):
        return self.args[0]


class Ranks:
    """Runs `work`, which must be importable, on each of `count` ranks."""

    def __init__(self, count, work):
        self._folder = tempfile.TemporaryDirectory()
        arguments = [(work, rank, count, self._folder.name, dict(os.environ)) for rank in range(count)]
        self.processes = [_CONTEXT.Process(target=_rank, args=each) for each in arguments]
        for process in self.processes:
            process.start()

    @property
    def is_running(self):
        return any(process.is_alive() for process in self.processes)

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def results(self, seconds=600):
        deadline = time.monotonic() + seconds
        try:
            while self.is_running and time.monotonic() < deadline:
                if any(process.exitcode for process in self.processes):
                    deadline = min(deadline, time.monotonic() + 3)
                time.sleep(0.02)
        finally:
            self.kill()
        paths = sorted(Path(self._folder.name).glob("*.pickle"))
        outcomes = [pickle.loads(path.read_bytes()) for path in paths]
        if failures := [each for each in outcomes if isinstance(each, RankFailure)]:
            raise RankFailure("\n".join(failure.args[0] for failure in failures), failures[0].args[1])
        assert len(outcomes) == len(self.processes), "a rank died or hung"
        return outcomes


def on_ranks(count, work):
    return Ranks(count, work).results()
