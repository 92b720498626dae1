from typing import Any

import click

from diffloom.cli.common import (
    cuts_option,
    device_options,
    memory_options,
    model_choice,
    model_options,
    picture_options,
    reporting,
    split_options,
    take_load_options,
)
from diffloom.core.importing import import_name
from diffloom.core.options import Prompt, format_amount
from diffloom.generation.request import Request


@click.command()
@click.argument("model")
@picture_options
@split_options
@cuts_option
@device_options
@memory_options
@click.option("--tflops", type=float, help="What one device sustains.  [default: typical of its kind]")
@click.option("--link", type=float, metavar="GB/S", help="The speed between devices.  [default: typical]")
@model_options
@reporting
def plan(devices: int | None, tflops: float | None, link: float | None, **rest: Any) -> Any:
    """List the splits of MODEL that fit, and recommend one. Only configs are read.

    With --max-memory, --device may name hardware that this machine lacks.
    """
    model, options = model_choice(rest), take_load_options(rest)
    request = Request([Prompt("")], **rest)
    figures = {"speed": tflops and tflops * 1e12, "link": link and link * 1e9}
    result = import_name("diffloom.generation.plans:plan")(model, options, request, devices, **figures)
    return result, _as_text(result)


def _as_text(result: dict[str, Any]) -> str:
    job, hardware = result["job"], result["hardware"]
    width = max(len(each["options"]) for each in result["plans"]) + 2
    lines = [
        f"{result['model']} in {hardware['dtype']}: {job['pictures']} picture(s) of {job['width']}x{job['height']} "
        f"in {job['steps']} steps, on {hardware['devices']} {hardware['kind']} rank(s) "
        f"of {format_amount(hardware['memory'])}",
        f"Estimates, for {hardware['speed'] / 1e12:.3g} TFLOP/s a rank and links of {hardware['link'] / 1e9:.3g} GB/s:",
        f"{'':<{width}}{'memory a rank':>14}{'traffic a step':>16}{'time':>11}",
    ]
    lines += [
        f"{each['options']:<{width}}{format_amount(max(each['peak_bytes'])):>14}"
        f"{format_amount(each['traffic_bytes']):>16}{each['seconds']:>9.1f} s"
        for each in result["plans"]
    ]
    return "\n".join([*lines, f"Recommended: {result['options']}"])
