"""What a server owes a team: a fair share, no long hold-ups, and models that come and go cheaply.

python benchmarks/team.py [fairness] [hold-up] [switches] [coming-back]
"""

import itertools
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import published
from serving import ROUTE, started, timed

import diffloom
from diffloom.generation.loading import assemble
from diffloom.generation.request import GenerationRequest
from diffloom.options import LoadOptions, ModelChoice
from diffloom.serving.worker.engine import Engine
from diffloom.split.world import join

SERVE = "-m", "diffloom", "serve", "--log-level=error"


def fairness(scratch):
    (scratch / "keys").write_text("flood:flood\nsingle:single\n")
    with started(*SERVE, "starter", "--keys", scratch / "keys") as client, ThreadPoolExecutor(60) as pool:

        def generate(key):
            body, headers = {"prompt": "a fox", "num_inference_steps": 20}, {"Authorization": f"Bearer {key}"}
            return timed(lambda: client.post(ROUTE, json=body, headers=headers).raise_for_status())[1]

        rounds = []
        for _ in range(6):
            alone, flood = generate("single"), [pool.submit(generate, "flood") for _ in range(60)]
            time.sleep(1)
            rounds.append((alone, generate("single"), max(each.result() for each in flood)))
        alone, beside, flood = map(statistics.median, zip(*rounds[1:], strict=True))
    print(f"one image: {alone:.3f} s alone, {beside:.3f} s beside 60 of another key, which take {flood:.1f} s")


def hold_up(scratch):
    """A small image's longest wait for a step while a large one is decoded."""
    with started(*SERVE, published.folder_of("sd"), "--guidance=1", "--max-steps=999") as client:
        steps, is_over = [], threading.Event()

        def stream(**fields):
            with client.stream("POST", ROUTE, json={"prompt": "a fox", "stream": True} | fields) as response:
                yield from (time.perf_counter() for line in response.iter_lines() if line.startswith((":", "data")))

        def keep_stepping():
            for moment in stream(size="64", num_inference_steps=900):
                steps.append(moment)
                if is_over.is_set():
                    return

        *_, begun, ended = stream(size="512", num_inference_steps=1)
        (thread := threading.Thread(target=keep_stepping)).start()
        *_, first, last = stream(size="512", num_inference_steps=1)
        is_over.set()
        thread.join()
    longest = max(end - start for start, end in itertools.pairwise(steps) if end > first + 0.01 and start < last)
    print(f"decoding takes {ended - begun:.2f} s alone; beside it, a step waits at most {longest:.2f} s")


def switches(scratch):
    """The budget holds one model, so each request drops one and loads the other."""
    budget = diffloom.plan("starter", engine="eager").peak_bytes[0] + (4 << 20)
    with started(*SERVE, "a=starter", "b=starter", f"--max-memory={budget}") as client:
        memory = []
        for name in "ba" * 100:
            client.post(ROUTE, json={"prompt": "a fox", "model": name, "num_inference_steps": 1}).raise_for_status()
            memory.append(client.process.memory_info().rss >> 20)
        lines = client.get("/metrics").text.splitlines()
    loads = sum(float(line.split()[-1]) for line in lines if line.startswith("diffloom_model_loads_total"))
    print(f"{loads:.0f} loads: {memory[19]} MiB after 20, {memory[99]} after 100 and {memory[-1]} after 200")


def coming_back(scratch):
    """On a CPU, the weights are copied within RAM, which stands in for the way to a GPU."""
    choice, defaults = ModelChoice(str(published.folder_of("sd"))), GenerationRequest()
    assembly = assemble(choice, LoadOptions(), join("auto", 600), {}, defaults, is_server=True)[0]
    engine, rounds = Engine({"sd": assembly}, 8), []
    for _ in range(3):
        cold = timed(engine.load, "sd")[1]
        rounds.append((cold, timed(engine._models["sd"].move_to_cpu)[1], timed(engine.load, "sd")[1]))
        engine._unload("sd")
    cold, leaving, back = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"SD 1.5: loading {cold:.2f} s, leaving {leaving:.2f} s, coming back {back:.2f} s: {back / cold:.2f} of a load"
    )


CASES = {each.__name__.replace("_", "-"): each for each in (fairness, hold_up, switches, coming_back)}


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
def main(cases):
    for case in cases or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            CASES[case](Path(scratch))


if __name__ == "__main__":
    main()
