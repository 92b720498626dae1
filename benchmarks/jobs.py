"""Whole commands, as a user types them: their time, and each rank's peak resident memory (Linux).

python benchmarks/jobs.py [CASE]...
"""

import contextlib
import gc
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil
import skimage.data
import torch
from PIL import Image
from published import PROMPT, TARGETED, TITLES, folder_of

from diffloom.baseline.lora import LORA_RANK
from diffloom.device.capabilities import choose_dtype, dtype_name
from diffloom.families import FAMILIES
from diffloom.families.shared.seeded import save_tiny_pipeline

PHOTOS = {
    "astronaut": "an astronaut in an orange suit",
    "chelsea": "a tabby cat",
    "coffee": "a cup of coffee on a red saucer",
    "rocket": "a rocket on its launch pad at dusk",
}


def run(*words, **variables):
    return measure(["-m", "diffloom", *words, "--device=cpu", "--log-level=warning"], subprocess.DEVNULL, **variables)


def measure(words, stdout, **variables):
    """The seconds that a Python program took, and the peak gigabytes of each process that did its work."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command, started, peaks = [sys.executable, *map(str, words)], time.perf_counter(), {}
    process = psutil.Popen(command, env=environment, stdout=stdout)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, TypeError):
            for each in (process, *process.children()):
                name = each.environ().get("RANK") if "diffloom.launch.rank" in each.cmdline() else each.pid
                peaks[name] = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{each.pid}/status").read_text())[1])
        time.sleep(0.1)
    if process.returncode:
        raise click.ClickException(f"{' '.join(command)} failed")
    ranks = [peaks[name] for name in peaks if isinstance(name, str)] or [peaks[process.pid]]
    return time.perf_counter() - started, [kilobytes * 1024 / 1e9 for kilobytes in ranks]


def photos(folder, count):
    folder.mkdir(exist_ok=True)
    for name, caption in list(PHOTOS.items())[:count]:
        Image.fromarray(getattr(skimage.data, name)()).save(folder / f"{name}.jpg", quality=95)
        (folder / f"{name}.txt").write_text(caption)
    return folder


def step_seconds(folder):
    return [json.loads(line)["seconds"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def _share_of_checkpoint(scratch, option):
    model = folder_of("flux-thin-vae")
    save_tiny_pipeline(FAMILIES["flux"], scratch / "tiny")
    options = (PROMPT, "-o", scratch / "out", option, "--dtype=bf16", "--steps=1")
    baseline = max(run("generate", scratch / "tiny", *options, "--size=32")[1])
    peak = max(run("generate", model, *options, "--size=512")[1])
    stored = sum(path.stat().st_size for path in model.rglob("*.safetensors")) / 1e9
    share = (peak - baseline) / stored
    print(f"{option}: peak {peak:.2f} GB, tiny {baseline:.2f} GB, checkpoint {stored:.2f} GB: {share:.2f}")


def tensor_memory(scratch):
    _share_of_checkpoint(scratch, "--split=tensor=2")


def _write_quantized(scratch):
    """Every matrix of the denoiser is quantized. The other networks come from the base."""
    import gguf
    import torch
    from safetensors.torch import load_file, save_file

    base = folder_of("flux-thin-vae")
    save_tiny_pipeline(FAMILIES["flux"], scratch / "tiny")
    tensors = {key: each for path in base.glob("transformer/*.safetensors") for key, each in load_file(path).items()}
    save_file({key: each.to(torch.float8_e4m3fn) for key, each in tensors.items()}, scratch / "fp8.safetensors")
    for name in ("Q8_0", "Q4_0"):
        writer = gguf.GGUFWriter(scratch / f"{name}.gguf", "flux")
        for key, each in tensors.items():
            kind = gguf.GGMLQuantizationType[name if each.ndim == 2 else "F32"]
            writer.add_tensor(key, gguf.quantize(each.float().numpy(), kind), raw_dtype=kind)
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return base, [scratch / name for name in ("fp8.safetensors", "Q8_0.gguf", "Q4_0.gguf")]


def quantized_training_memory(scratch):
    """The same run on the plain bf16 file shows what the adapter's state and the activations take."""
    base, paths = _write_quantized(scratch)
    data, plain = photos(scratch / "photos", 2), sum(each.stat().st_size for each in base.glob("transformer/*"))
    options = "steps=2", "resolution=256", "dtype=bf16", "gradient_checkpointing=true", "offload=false"

    def peak_of(model, *more):
        return max(run("train", model, data, *options, *more, "-o", scratch / f"run-{model.name}")[1])

    baseline = peak_of(scratch / "tiny")
    rest = peak_of(base) - baseline - plain / 1e9
    print(f"bf16: weights {plain / 1e9:.2f} GB, state and activations {rest:.2f} GB, tiny {baseline:.2f} GB")
    for path in paths:
        peak, stored = peak_of(path, "--base", base), path.stat().st_size / 1e9
        print(f"{path.stem}: peak {peak:.2f} GB, file {stored:.2f} GB: {(peak - baseline) / (stored + rest):.2f}")


def quantized_memory(scratch):
    base, paths = _write_quantized(scratch)
    others = sum(path.stat().st_size for path in base.glob("[tv][ea]*/*.safetensors")) / 1e9
    for dtype in ("bf16", "fp32"):
        options = PROMPT, "-o", scratch / "out", f"--dtype={dtype}", "--steps=1"
        baseline = max(run("generate", scratch / "tiny", *options, "--size=32")[1])
        for path in paths:
            seconds, (peak,) = run("generate", path, "--base", base, *options, "--size=256")
            stored = path.stat().st_size / 1e9 + others
            figures = f"peak {peak:.2f} GB, tiny {baseline:.2f} GB, files {stored:.2f} GB"
            print(f"{path.stem} in {dtype}: {figures}: {(peak - baseline) / stored:.2f}; {seconds:.0f} s")


def offload_memory(scratch):
    _share_of_checkpoint(scratch, "--offload")


def image_memory(scratch):
    dtype = choose_dtype("auto", torch.device("cpu"))
    loads = {
        "stock": f"diffusers.DiffusionPipeline.from_pretrained(sys.argv[1], dtype={dtype})",
        "diffloom": "diffloom.load(sys.argv[1], device='cpu')",
        "int8": "diffloom.load(sys.argv[1], device='cpu', quantize='int8')",
    }
    for name in TARGETED:
        extra = ", use_resolution_binning=False" * (name == "sana")
        call = f"({PROMPT!r}, width=512, height=512, num_inference_steps=1{extra})"
        programs = {side: f"import sys, torch, diffusers, diffloom; {load}{call}" for side, load in loads.items()}
        peaks = {
            side: measure(["-c", each, folder_of(name)], subprocess.DEVNULL)[1][0] for side, each in programs.items()
        }
        print(f"{TITLES[name]}: " + ", ".join(f"{side} {peak:.2f} GB" for side, peak in peaks.items()), flush=True)


def compiled_start(scratch):
    """From the command to one step's latents. The stock decoder would only add the same time to both."""
    program = (
        "import sys, diffloom; diffloom.load(sys.argv[1], engine=sys.argv[2], device='cpu')"
        f"({PROMPT!r}, width=512, height=512, num_inference_steps=1, output_type='latent', "
        "use_resolution_binning=False)"
    )

    def start(engine):
        return measure(["-c", program, folder_of("sana"), engine], subprocess.DEVNULL, TORCHINDUCTOR_CACHE_DIR=scratch)[
            0
        ]

    first = start("compile")
    eager, cached = map(statistics.median, zip(*[(start("eager"), start("compile")) for _ in range(2)], strict=True))
    print(
        f"Sana 600M, to the end of the first step: eager {eager:.1f} s, compiling {first:.1f} s, cached {cached:.1f} s"
    )


def lora_speed(scratch):
    """The peaks are those of the second round, when our encodings are cached too."""
    dtype = dtype_name(choose_dtype("auto", torch.device("cpu")))
    for name in TARGETED:
        steps = 7 if name == "sana" else 3  # Short steps are noisier.
        seconds, peaks = {"peft": [], "diffloom": [], "with fast=true": []}, {}
        for attempt in range(2):
            with (scratch / "steps.json").open("w") as printed:
                (peaks["peft"],) = measure([Path(__file__).with_name("peers.py"), name, dtype, steps], printed)[1]
            seconds["peft"] += json.loads((scratch / "steps.json").read_text().splitlines()[-1])[1:]
            for side, fast in (("diffloom", "false"), ("with fast=true", "true")):
                settings = f"steps={steps}", "resolution=512", f"lora.rank={LORA_RANK}", f"fast={fast}"
                folder = scratch / f"{name}-{attempt}-{fast}"
                (peaks[side],) = run("train", folder_of(name), photos(scratch / "photos", 1), "-o", folder, *settings)[
                    1
                ]
                seconds[side] += step_seconds(folder)[1:]
        medians = {side: statistics.median(each) for side, each in seconds.items()}
        cells = (
            f"{side} {own:.2f} s and {peaks[side]:.1f} GB, {medians['peft'] / own:.2f}x"
            for side, own in medians.items()
        )
        print(f"{TITLES[name]}, LoRA in {dtype}: {'; '.join(cells)}", flush=True)


def _cached_sana_run(scratch):
    command = ("train", folder_of("sana"), photos(scratch / "photos", 2), "batch_size=2", "micro_batch_size=1")
    run(*command, "-o", scratch / "warm", "steps=1")
    return command


def ddp_speed(scratch):
    command, seconds = _cached_sana_run(scratch), {1: [], 2: []}
    for attempt in range(2):
        for ranks in seconds:
            run(
                *command,
                "-o",
                folder := scratch / f"{ranks}-{attempt}",
                "steps=3",
                f"--devices={ranks}",
                OMP_NUM_THREADS=1,
            )
            seconds[ranks] += step_seconds(folder)[1:]
    one, two = map(statistics.median, seconds.values())
    print(f"ddp, LoRA, one core a rank: one rank {one:.2f} s a step, two {two:.2f} s, {one / two:.2f}x")


def fsdp_memory(scratch):
    command = (*_cached_sana_run(scratch), "method=full", "steps=2")
    (one,) = run(*command, "-o", scratch / "one")[1]
    two = max(run(*command, "-o", scratch / "two", "parallel=fsdp", "--devices=2")[1])
    print(f"full fine-tune: one process {one:.2f} GB, a rank of fsdp {two:.2f} GB: {two / one:.2f}")


def dataset_memory(scratch):
    save_tiny_pipeline(FAMILIES["sd"], scratch / "tiny")
    (data := scratch / "data").mkdir()
    for count in (1000, 10000):
        for index in range(count):
            Image.new("RGB", (256, 256), (index % 256, index // 256, 0)).save(data / f"{index}.png")
            (data / f"{index}.txt").write_text(f"colour number {index}")
        (peak,) = run(
            "train",
            scratch / "tiny",
            data,
            "-o",
            scratch / f"run{count}",
            "steps=20",
            "resolution=32",
            DIFFLOOM_CACHE=scratch,
        )[1]
        print(f"{count} images: peak {peak * 1000:.0f} MB")


def collector(scratch):
    from diffloom.training import process

    def pause():
        started = time.perf_counter()
        gc.collect()
        return (time.perf_counter() - started) * 1000

    usual = min(pause() for _ in range(3))
    with process.scheduled_collection():
        print(f"a full collection: {usual:.0f} ms, and {pause():.2f} ms inside a run")


CASES = {
    each.__name__.replace("_", "-"): each
    for each in (
        tensor_memory,
        offload_memory,
        quantized_memory,
        quantized_training_memory,
        image_memory,
        compiled_start,
        lora_speed,
        ddp_speed,
        fsdp_memory,
        dataset_memory,
        collector,
    )
}


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
def main(cases):
    for case in cases or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            CASES[case](Path(scratch))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
