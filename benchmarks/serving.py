"""`diffloom serve` against FastAPI around stock diffusers, with a lock and `set_adapters`, on loopback.

    python benchmarks/serving.py starter
    python benchmarks/serving.py sana --size 512 --steps 4 --requests 8 --rounds 1 --lone 0
    python benchmarks/serving.py starter --soak 2000

Eight clients ask for one image after another, each with one of four adapters. The servers take turns by round.
"""

import argparse
import base64
import io
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import peft
import psutil
import published
import torch
import uvicorn
from diffusers import DiffusionPipeline
from fastapi import FastAPI
from PIL import Image

import diffloom
from diffloom.device.capabilities import choose_device, choose_dtype
from diffloom.families.published.architectures import ARCHITECTURES
from diffloom.io.hub import STARTER

CLIENTS, ADAPTERS, ROUTE = 8, ("a", "b", "c", "d"), "/v1/images/generations"
PROMPTS = [f"a {name} on a blue background" for name in ("fox", "tiger", "panda", "cactus", "snowman")]


def write_adapters(model, folder):
    """Of rank 16, on the attention layers, as `diffloom train` makes them."""
    pipeline, _ = DiffusionPipeline.from_pretrained(model), torch.manual_seed(0)
    denoiser, part = published.denoiser_of(pipeline), "unet" if hasattr(pipeline, "unet") else "transformer"
    for name in ADAPTERS:
        config = peft.LoraConfig(r=16, lora_alpha=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"])
        denoiser.add_adapter(config, name)
        layers = peft.get_peft_model_state_dict(denoiser, adapter_name=name)
        layers = {key: 0.01 * torch.randn_like(each) if "lora_B" in key else each for key, each in layers.items()}
        pipeline.save_lora_weights(folder, weight_name=f"{name}.safetensors", **{f"{part}_lora_layers": layers})


def call(pipeline, fields):
    side, extra = int(fields["size"]), {"use_resolution_binning": False} if "Sana" in type(pipeline).__name__ else {}
    pipeline.set_progress_bar_config(disable=True)
    pipeline.set_adapters([each["name"] for each in fields["lora"]], [each["scale"] for each in fields["lora"]])
    extra |= {"guidance_scale": fields["guidance_scale"], "generator": torch.Generator().manual_seed(fields["seed"])}
    steps = fields["num_inference_steps"]
    return pipeline(prompt=fields["prompt"], width=side, height=side, num_inference_steps=steps, **extra).images[0]


def with_adapters(pipeline, folder):
    for name in ADAPTERS:
        pipeline.load_lora_weights(folder, weight_name=f"{name}.safetensors", adapter_name=name)
    return pipeline


def run_peer(model, folder, port):
    device = choose_device("auto")
    pipeline = DiffusionPipeline.from_pretrained(model, dtype=choose_dtype("auto", device)).to(device)
    app, lock, pipeline = FastAPI(), threading.Lock(), with_adapters(pipeline, folder)
    app.get("/health")(lambda: "ok")

    @app.post(ROUTE)
    def generate(fields: dict):
        with lock:
            image = call(pipeline, fields)
        image.save(buffer := io.BytesIO(), "PNG")
        return {"data": [{"b64_json": base64.b64encode(buffer.getvalue()).decode()}]}

    uvicorn.run(app, port=port, log_level="error")


@contextmanager
def started(*words):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    process = subprocess.Popen([sys.executable, *map(str, words), f"--port={port}"], stdout=subprocess.DEVNULL)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=3600, trust_env=False) as client:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    client.get("/health")
                    break
                time.sleep(0.2)
            client.process = psutil.Process(process.pid)
            yield client
    finally:
        process.terminate()
        process.wait()


def image_of(response):
    return Image.open(io.BytesIO(base64.b64decode(response.raise_for_status().json()["data"][0]["b64_json"])))


def timed(work, *args, **kwargs):
    start = time.perf_counter()
    return work(*args, **kwargs), time.perf_counter() - start


def largest_difference(first, second):
    return int(np.abs(np.asarray(first, int) - np.asarray(second)).max())


def fields_of(number, options):
    fields = {
        "prompt": PROMPTS[number % len(PROMPTS)],
        "seed": number,
        "guidance_scale": 4.5,
        "size": str(options.size),
    }
    return fields | {"num_inference_steps": options.steps, "lora": [{"name": ADAPTERS[number % 4], "scale": 0.8}]}


def compare(servers, options):
    def load(client, count):
        with ThreadPoolExecutor(CLIENTS) as pool:
            return list(
                pool.map(lambda number: timed(client.post, ROUTE, json=fields_of(number, options)), range(count))
            )

    rates, waits, images = ({name: [] for name in servers} for _ in range(3))
    for client in servers.values():
        load(client, max(1, options.requests // 8))
    for _ in range(options.rounds):
        for name, client in servers.items():
            answers, seconds = timed(load, client, options.requests)
            rates[name].append(options.requests / seconds)
            waits[name] += [wait for _, wait in answers]
            images[name] = [image_of(response) for response, _ in answers]
    for name in servers:
        median, slow = np.percentile(waits[name], [50, 95])
        print(f"{name}: {statistics.median(rates[name]):.3f} images/s; wait {median:.2f} s, p95 {slow:.2f} s")
    ratios = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
    print(f"ratio: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"largest difference between their images: {max(map(largest_difference, *images.values()))}/255")


def lone_requests(client, pipeline, options):
    fields = [fields_of(number, options) for number in range(options.lone + 1)]
    pairs = [(timed(client.post, ROUTE, json=each)[1], timed(call, pipeline, each)[1]) for each in fields][1:]
    added, direct = (1000 * statistics.median(each) for each in zip(*((a - b, b) for a, b in pairs), strict=True))
    print(f"a lone request adds {added:.1f} ms to the {direct:.0f} ms of diffloom.load's pipeline")


def soak(client, pipeline, count):
    """Every tenth request is bad, and every tenth is cancelled. The others are compared with stock diffusers'."""
    rng, memory, cases = random.Random(0), [], []
    for seed in range(100):
        lora = [{"name": name, "scale": rng.choice([0.5, 1])} for name in rng.sample(ADAPTERS, rng.randint(1, 2))]
        fields = {"prompt": rng.choice(PROMPTS), "seed": seed, "size": rng.choice(["64", "64", "96"]), "lora": lora}
        fields |= {"num_inference_steps": rng.randint(2, 12), "guidance_scale": rng.choice([1, 2.5, 4.5])}
        cases.append((fields, call(pipeline, fields)))
    faults = [{"size": "33"}, {"lora": [{"name": "damaged"}]}, {"model": "none"}, {"n": 0}, {"scheduler": "none"}]

    def one(number):
        fields, expected = random.Random(number).choice(cases)
        if number in (200, count - 1):
            memory.append(client.process.memory_info().rss)
        if number % 10 == 3:
            assert client.post(ROUTE, json=fields | faults[number // 10 % len(faults)]).is_client_error
        elif number % 10 == 7:
            with client.stream("POST", ROUTE, json=fields | {"stream": True, "partial_images": 3}) as response:
                next(response.iter_lines())
        else:
            return largest_difference(image_of(client.post(ROUTE, json=fields)), expected)
        return None

    with ThreadPoolExecutor(CLIENTS) as pool:
        gaps = [each for each in pool.map(one, range(count)) if each is not None]
    print(f"{len(gaps)} good requests of {count}, at most {max(gaps)}/255 from stock diffusers")
    print(
        f"memory: {memory[0] >> 20} MiB after 200, {memory[1] >> 20} MiB at the end, {memory[1] / memory[0] - 1:+.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=["starter", *ARCHITECTURES])
    for name, default in {"size": 64, "steps": 20, "requests": 32, "rounds": 3, "lone": 32, "soak": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    model = STARTER / "model" if options.model == "starter" else published.folder_of(options.model)
    if options.peer:
        return run_peer(model, options.peer, options.port)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        write_adapters(model, folder)
        words = ["-m", "diffloom", "serve", model, "--loras", folder, "--log-level=error"]
        if options.soak:
            Path(folder, "damaged.safetensors").write_text("{")
            ours = stack.enter_context(started(*words, "--dtype=fp32", "--max-loras=3"))
            return soak(
                ours, with_adapters(DiffusionPipeline.from_pretrained(model, dtype=torch.float32), folder), options.soak
            )
        ours = stack.enter_context(started(*words))
        with started(__file__, options.model, "--peer", folder) as peer:
            compare({"diffloom": ours, "peer": peer}, options)
        return options.lone and lone_requests(ours, with_adapters(diffloom.load(model), folder), options)


if __name__ == "__main__":
    main()
