"""One denoising step: stock diffusers against `diffloom.load`, alternating in one process.

python benchmarks/step.py [sd] [sana] [flux] [zimage] ... [--also openvino] [--also int8] [--dtype auto] [--device auto]
"""

import gc
import logging
import statistics
import time

import click
import torch
from peers import in_openvino, load_stock
from published import TARGETED, TITLES, denoiser_of, first_denoiser_call, folder_of
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import diffloom
from diffloom.assembly.model import Model
from diffloom.benchmarking.peak import matmul_peak
from diffloom.device.capabilities import (
    choose_device,
    choose_dtype,
    device_name,
    dtype_name,
    has_fast_matmul,
    synchronize,
)
from diffloom.io import logs
from diffloom.options import ModelChoice
from diffloom.planning.profile import ModelProfile
from diffloom.planning.tracing import trace

OPTIONS = {"int8": {"quantize": "int8"}, "compile": {"engine": "compile"}}
# A switchable adapter of rank 16 on every layer of the denoiser whose kernel is at most this wide.
ADAPTED = {"lora": 1, "locon": 3}


def with_adapter(pipeline, widest):
    denoiser, tensors = denoiser_of(pipeline), {}
    for name, layer in denoiser.named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and getattr(layer, "groups", 1) == 1:
            outputs, *inputs = layer.weight.shape
            if max(inputs[1:], default=1) <= widest:
                tensors[f"{name}.lora_A.weight"] = torch.randn(16, *inputs) * 1e-2
                tensors[f"{name}.lora_B.weight"] = torch.randn(outputs, 16) * 1e-2
    pipeline.load_lora_weights(tensors)
    return denoiser


def timed(denoiser, call, device):
    synchronize(device)
    start = time.perf_counter()
    output = denoiser(*call[0], **call[1])[0]
    synchronize(device)
    return time.perf_counter() - start, torch.stack([*output]).float()


class LogitMeter(TorchFunctionMode):
    """Measures the deviation of the logits in each softmax attention of a stock denoiser."""

    def __init__(self, denoiser):
        self.deviations, self._running = {}, None
        for name, module in denoiser.named_modules():
            if hasattr(module, "to_q"):
                module.register_forward_pre_hook(lambda module, args, name=name: setattr(self, "_running", name))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention:
            query, key = args[:2] or (kwargs["query"], kwargs["key"])
            logits = query[:, :, ::16] @ key.mT * query.shape[-1] ** -0.5
            self.deviations[self._running] = logits.std(-1).mean().item()
        return function(*args, **kwargs)


def sharpen(denoisers, deviations, dtype):
    """Scale queries so that logits have a deviation of 3, as in trained models. Seeded ones are near uniform."""
    for denoiser in denoisers:
        for name, deviation in deviations.items():
            attention = denoiser.get_submodule(name)
            scaling = [attention.norm_q or attention.to_q, getattr(attention, "norm_added_q", None)]
            for parameter in (each for layer in filter(None, scaling) for each in layer.parameters()):
                parameter.copy_((parameter.float() * 3 / deviation).to(dtype))


def report_error(folder, denoisers, outputs, call, dtype, device):
    exact = denoiser_of(load_stock(folder, torch.float32, device))
    exact_call = tree_map_only(torch.Tensor, lambda each: each.float() if each.is_floating_point() else each, call)
    meter = LogitMeter(exact)
    for is_sharp in (False, True):
        if is_sharp:
            sharpen([exact, *denoisers], meter.deviations, dtype)
            outputs = [timed(denoiser, call, device)[1] for denoiser in denoisers]
        with meter:
            truth = timed(exact, exact_call, device)[1]
        stock, ours = (((output - truth).norm() / truth.norm()).item() for output in outputs)
        deviation = statistics.median(meter.deviations.values())
        print(
            f"  error at logit deviation {deviation:.2f}: stock {stock:.2e}, diffloom {ours:.2e}, {ours / stock:.2f}x"
        )


def needed_work(folder, call):
    """The operations of a step, computed directly and without masked text."""
    args, kwargs = tree_map_only(torch.Tensor, lambda each: each.float().to("meta"), call)
    if (mask := call[1].get("encoder_attention_mask")) is not None:
        kwargs |= {name: kwargs[name][:, : mask.sum(1).max()] for name in kwargs if name.startswith("encoder_")}
        if "position_ids" in kwargs:
            kwargs["position_ids"] = kwargs["position_ids"][mask.shape[1] - mask.sum(1).max() :]
    denoiser = ModelProfile(Model.open(ModelChoice(str(folder)))).denoiser
    return trace(denoiser, lambda: denoiser(*args, **kwargs)).total_work


def compare(name, others, dtype, device, size, rounds, error):
    folder = folder_of(name)

    def ours(**options):
        return denoiser_of(diffloom.load(folder, dtype=dtype, device=device, **options))

    stock = load_stock(folder, dtype, device)
    call, sides = first_denoiser_call(stock, denoiser_of(stock), size), {"stock": denoiser_of(stock)}
    del stock
    if "openvino" in others:
        converted, precision = in_openvino(sides["stock"], call, dtype)
        sides[f"OpenVINO ({precision})"] = converted
    if "torch.compile" in others:
        sides["torch.compile"] = torch.compile(sides["stock"], options={"freezing": True})
    peers = list(sides)
    sides["diffloom"] = ours(engine="eager" if "compile" in others else "auto")
    sides |= {other: ours(**OPTIONS[other]) for other in others if other in OPTIONS}
    for other in filter(ADAPTED.__contains__, others):
        sides[other] = with_adapter(diffloom.load(folder, dtype=dtype, device=device), ADAPTED[other])
    outputs = {side: timed(denoiser, call, device)[1] for side, denoiser in sides.items()}  # Also the warm-up.
    times = [{side: timed(denoiser, call, device)[0] for side, denoiser in sides.items()} for _ in range(rounds)]
    rate = needed_work(folder, call) / (peak := matmul_peak(dtype, device))
    print(f"{TITLES[name]}, with a matrix peak of {peak / 1e9:.0f} GFLOP/s:")
    for side in sides:
        seconds, ratios = (
            statistics.median(each[side] for each in times),
            [each["stock"] / each[side] for each in times],
        )
        distance = (outputs[side] - outputs["stock"]).norm() / outputs["stock"].norm()
        print(
            f"  {side}: {seconds:.3f} s, {statistics.median(each['stock'] for each in times) / seconds:.2f}x stock "
            f"(rounds from {min(ratios):.2f}x to {max(ratios):.2f}x), {rate / seconds:.0%} of the peak, "
            f"output {distance:.1e} from stock's",
            flush=True,
        )
    medians = {side: statistics.median(each[side] for each in times) for side in sides}
    fastest = min(peers, key=medians.get)
    print(f"  diffloom is {medians[fastest] / medians['diffloom']:.2f}x the fastest peer, {fastest}")
    for side in filter(ADAPTED.__contains__, sides):
        print(f"  {side} adds {statistics.median(each[side] / each['diffloom'] for each in times) - 1:.1%} to a step")
    if error:
        pair = "stock", "diffloom"
        report_error(folder, [sides[side] for side in pair], [outputs[side] for side in pair], call, dtype, device)


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Choice(list(TITLES)))
@click.option(
    "--also",
    "others",
    multiple=True,
    type=click.Choice(["openvino", "torch.compile", *OPTIONS, *ADAPTED]),
    help="Repeatable.",
)
@click.option("--dtype", "dtype_choice", default="auto")
@click.option("--device", "device_choice", default="auto")
@click.option("--size", default=512)
@click.option("--rounds", default=3)
@click.option("--error", is_flag=True, help="Also compare stock's and diffloom's outputs with fp32.")
@torch.no_grad()
def main(models, others, dtype_choice, device_choice, size, rounds, error):
    logs.configure(logging.WARNING)
    logs.quiet_libraries()
    dtype = choose_dtype(dtype_choice, device := choose_device(device_choice))
    support = "native" if has_fast_matmul(dtype, device) else "emulated"
    print(f"{device_name(device)}, {torch.get_num_threads()} threads, {dtype_name(dtype)} ({support}), {size} px")
    for name in models or TARGETED:
        compare(name, others, dtype, device, size, rounds, error)
        gc.collect()


if __name__ == "__main__":
    main()
