from pathlib import Path
from typing import Any

import click

from diffloom.cli.common import (
    cuts_option,
    device_options,
    input_options,
    memory_options,
    model_choice,
    model_options,
    picture_options,
    reporting,
    request_of,
    speed_options,
    split_options,
    take_load_options,
)
from diffloom.core.errors import InputError
from diffloom.core.importing import import_name
from diffloom.core.options import Prompt, format_amount

_ALSO_SETTINGS = {"device", "dtype", "max_memory", "offload", "quantize", "engine", "batch_size", "steps"}


@click.command()
@click.argument("model")
@click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--train", is_flag=True, help="Size a training run, whose settings are --config and KEY=VALUE.")
@click.option("--config", metavar="FILE", help="A YAML file of training settings.")
@picture_options
@input_options
@split_options
@cuts_option
@device_options
@memory_options
@speed_options
@click.option("--tflops", type=float, help="What one device sustains.  [default: typical of its kind]")
@click.option("--link", type=float, metavar="GB/S", help="The speed between devices.  [default: typical]")
@model_options
@reporting
def plan(
    overrides: tuple[str, ...],
    train: bool,
    config: str | None,
    devices: int | None,
    tflops: float | None,
    link: float | None,
    **rest: Any,
) -> Any:
    """Say how MODEL fits the devices, and how long it would take. Only configs are read.

    With --max-memory, --device may name hardware that this machine lacks.
    """
    model, figures = model_choice(rest), {"speed": tflops and tflops * 1e12, "link": link and link * 1e9}
    if train:
        settings = _training_settings(config, overrides, rest)
        result = import_name("diffloom.training.plans:plan")(model, settings, devices, **figures)
        return result, _run_as_text(result)
    if overrides or config:
        raise InputError(f"{config or overrides[0]} is for a training run; add --train")
    options = take_load_options(rest)
    result = import_name("diffloom.generation.plans:plan")(
        model, options, request_of([Prompt("")], rest), devices, **figures
    )
    return result, _as_text(result)


def _training_settings(config: str | None, overrides: tuple[str, ...], rest: dict[str, Any]) -> Any:
    from diffloom.training.config import parse_overrides, read_settings

    source = click.get_current_context().get_parameter_source
    flags = {name: value for name, value in rest.items() if source(name) is not click.core.ParameterSource.DEFAULT}
    for name in flags.keys() - _ALSO_SETTINGS:
        raise InputError(
            f"--{name.replace('_', '-')} is for pictures; give a run's settings as KEY=VALUE, such as resolution=512"
        )
    return read_settings(None if config is None else Path(config), flags | parse_overrides(overrides))


def _run_as_text(result: dict[str, Any]) -> str:
    job, hardware = result["job"], result["hardware"]
    rows = {f"memory for {phase}": format_amount(peak) for phase, peak in result["phases"].items()}
    if result["streamed_bytes"]:
        rows |= {
            "fetched a step": format_amount(result["streamed_bytes"]),
            "on the host": format_amount(result["host_bytes"]),
        }
    rows["a step"] = f"{result['seconds'] / job['steps']:.2f} s"
    return "\n".join(
        [
            f"{result['model']} in {hardware['dtype']}: method={job['method']} at {job['resolution']} px in batches of "
            f"{job['batch_size']}, on {hardware['devices']} {hardware['kind']} rank(s) "
            f"of {format_amount(hardware['memory'])}",
            f"Estimates for a rank, at {hardware['speed'] / 1e12:.3g} TFLOP/s:",
            *(f"{name:<22}{value:>10}" for name, value in rows.items()),
            f"Recommended: {result['options']}",
        ]
    )


def _as_text(result: dict[str, Any]) -> str:
    job, hardware = result["job"], result["hardware"]
    width = max(len(each["options"]) for each in result["plans"]) + 2
    lines = [
        f"{result['model']} in {hardware['dtype']}: {job['pictures']} picture(s) of {job['width']}x{job['height']} "
        f"in {job['steps']} steps, on {hardware['devices']} {hardware['kind']} rank(s) "
        f"of {format_amount(hardware['memory'])}",
        f"Estimates, for {hardware['speed'] / 1e12:.3g} TFLOP/s a rank and links of {hardware['link'] / 1e9:.3g} GB/s:",
        f"{'':<{width}}{'memory a rank':>14}{'traffic a step':>16}{'fetched a step':>16}{'time':>11}",
    ]
    lines += [
        f"{each['options']:<{width}}{format_amount(max(each['peak_bytes'])):>14}"
        f"{format_amount(each['traffic_bytes']):>16}{format_amount(each['streamed_bytes']):>16}"
        f"{each['seconds']:>9.1f} s"
        for each in result["plans"]
    ]
    lines.append(f"Recommended: {result['options']}")
    if result["host_bytes"]:
        lines.append(f"The host holds {format_amount(result['host_bytes'])} of offloaded weights.")
    return "\n".join([*lines, *filter(None, [result["lossy"]])])
