"""The benchmark's baselines: a stock diffusers pipeline and a peft training loop, run until the stopwatch ends them."""

import gc
import itertools

import torch

from diffloom.assembly.arguments import with_defaults
from diffloom.assembly.model import Model
from diffloom.baseline.inputs import NOISE_LEVEL, prompt_number
from diffloom.baseline.lora import add_lora, denoising_loss, encode_example, training_steps
from diffloom.baseline.stock import call_with_seeds, load_network, load_pipeline
from diffloom.benchmarking.options import Case
from diffloom.benchmarking.stopwatch import Stopwatch
from diffloom.device.capabilities import TORCH_DTYPES
from diffloom.device.memory import free_memory, is_out_of_memory, release_memory
from diffloom.errors import InputError
from diffloom.io.amounts import format_amount
from diffloom.io.logs import log
from diffloom.runtime.stock import Network
from diffloom.spec import Sampling
from diffloom.split.stages import count_weights
from diffloom.weights.networks import empty_network


def generate(case: Case, model: Model, watch: Stopwatch, *, compiled: bool) -> None:
    """Call the stock pipeline, with a round's images as one batch if it can take several prompts."""
    _require_room(case, model, model.source.networks)
    pipeline = load_pipeline(model, TORCH_DTYPES[case.dtype], torch.device(case.device))
    if compiled:
        _compile(getattr(pipeline, model.family.denoiser.name))
    sampling = Sampling(case.width, case.height, case.steps, case.guidance, frames=case.frames, fps=case.fps)
    sampling = with_defaults(model, sampling)

    def run(batch_size: int) -> None:
        for first in itertools.count(0, case.batch):
            with watch.round():
                for start in range(first, first + case.batch, batch_size):
                    prompts = [prompt_number(number) for number in range(start, start + batch_size)]
                    call_with_seeds(pipeline, model, sampling, prompts, start)

    if case.batch > 1 and "text" not in model.family.pipelines.unbatched_tasks:
        try:
            run(case.batch)
        except ValueError as error:
            log.warning("the stock pipeline refused a batch, so it gets one prompt at a time (%s)", error)
    run(1)


def _compile(denoiser: Network) -> None:
    """Compile each kind of block once, as diffusers advises, or the whole denoiser if it names no blocks."""
    try:
        denoiser.compile_repeated_blocks()
    except ValueError:
        denoiser.forward = torch.compile(denoiser.forward)


def train(case: Case, model: Model, watch: Stopwatch) -> None:
    """Run a peft training loop. If memory runs out, turn on gradient checkpointing and try again, as a user would."""
    dtype = TORCH_DTYPES[case.dtype]
    device = torch.device(case.device)
    spec = model.family.denoiser
    _require_room(case, model, [spec.name])
    example = encode_example(model, prompt_number(0), (case.width, case.height), dtype, device, case.frames or 1)
    _release(device)
    denoiser = load_network(model, spec.name, dtype, device)
    weights = add_lora(denoiser, spec)

    def compute_loss() -> torch.Tensor:
        return denoising_loss(model, denoiser, example, torch.randn_like(example.latents), NOISE_LEVEL)

    def run() -> None:
        steps = training_steps(weights, compute_loss)
        while True:
            with watch.round():
                next(steps)

    try:
        run()
    except RuntimeError as error:
        if not is_out_of_memory(error) or watch.seconds:
            raise
    log.warning("memory ran out, so the peft baseline was timed with gradient checkpointing")
    denoiser.zero_grad()
    denoiser.enable_gradient_checkpointing()
    _release(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    run()


def _release(device: torch.device) -> None:
    gc.collect()
    release_memory(device)


def _require_room(case: Case, model: Model, names: list[str]) -> None:
    """Refuse networks whose weights exceed the device's free memory. On a CPU, the system would kill the process."""
    needed = TORCH_DTYPES[case.dtype].itemsize * sum(count_weights(empty_network(model.source, name)) for name in names)
    free = free_memory(torch.device(case.device))
    if needed > free:
        raise InputError(
            f"the model does not fit: its weights need {format_amount(needed)}, and {format_amount(free)} is free; "
            "benchmark a smaller model, or free some memory"
        )
