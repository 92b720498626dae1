"""Kill training runs at seeded random moments, and check that each ends as an unbroken run does.

python tests/soak.py [--kills 50] [--seed 0]
"""

import functools
import itertools
import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import click

from diffloom.families.shared.seeded import save_tiny_pipeline
from support.commands import wait_until
from support.datasets import write_photos
from support.runs import EVERYTHING, assert_identical, metrics, start_training

ENGINES = ("ddp", "fsdp", "zero1", "zero2", "zero3")
METHODS = ({"lora": {"text_encoder": True}}, {"method": "full", "lr": 1e-3})
KILLS_PER_RUN = 5


def kill_once(job, run, chance):
    """Kill one rank or all: at any time, soon after a step, or as soon as a save has begun."""
    moment, steps, stale = (chance.choice(["any", "step", "save"]), metrics(run)[-1:], set(run.glob("checkpoints/.*")))
    if moment == "save":
        wait_until(lambda: set(run.glob("checkpoints/.*")) - stale or not job.is_running)
    elif moment == "step":
        wait_until(lambda: metrics(run)[-1:] not in (steps, []) or not job.is_running)
    time.sleep(chance.uniform(0, {"any": 3, "step": 0.5, "save": 0.05}[moment]))
    was_running = all(process.is_alive() for process in job.processes)
    if chance.random() < 0.5:
        chance.choice(job.processes).kill()
        time.sleep(0.2)  # The other rank finds its peer gone, as it would before a launcher ends it.
    job.kill()
    if not was_running:
        return None
    return "inside a save" if set(run.glob("checkpoints/.*")) - stale else "elsewhere"


@click.command(help=__doc__)
@click.option("--kills", default=50)
@click.option("--seed", default=0)
def main(kills, seed):
    chance, landed = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ.update(DIFFLOOM_CACHE=str(scratch / "cache"), TRANSFORMERS_VERBOSITY="error", TQDM_DISABLE="1")
        save_tiny_pipeline("sd", scratch / "model")
        data = write_photos(scratch / "photos")
        for number, (method, engine) in enumerate(itertools.cycle(itertools.product(METHODS, ENGINES))):
            if landed.total() >= kills:
                break
            settings = EVERYTHING | method | {"steps": 12, "parallel": engine}
            start = functools.partial(start_training, 2, scratch / "model", data, **settings)
            start(unbroken := scratch / f"unbroken{number}").results()
            run = scratch / f"killed{number}"
            landed.update(filter(None, (kill_once(start(run), run, chance) for _ in range(KILLS_PER_RUN))))
            start(run).results()
            assert_identical(run, unbroken)
            print(
                f"{engine}, {settings.get('method', 'lora')}: bit-identical; kills so far: {dict(landed)}", flush=True
            )


if __name__ == "__main__":
    main()
