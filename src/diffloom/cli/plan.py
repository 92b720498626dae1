from typing import Any

import click

from diffloom.cli.common import (
    cuts_option,
    device_options,
    given_on_command_line,
    image_options,
    input_options,
    lora_option,
    memory_options,
    model_options,
    preset_option,
    reporting,
    shift_option,
    speed_options,
    split_options,
    take_names,
)
from diffloom.commands import plan as command
from diffloom.io.amounts import format_amount
from diffloom.planning.gpus import GPUS


def _list_cards(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    if value == "help":
        _print_cards()
        context.exit()
    return value


def _print_cards() -> None:
    click.echo(f"{'':<15}{'memory':>9}{'TFLOP/s in a half type':>25}{'memory, GB/s':>15}{'PCIe, GB/s':>13}")
    for name, card in GPUS.items():
        click.echo(f"{name:<15}{card.gib:>6g}GiB{card.half_tflops:>25g}{card.memory_gbs:>15g}{card.pcie_gbs:>13g}")


@click.command()
@click.argument("words", metavar="MODEL [KEY=VALUE]...", nargs=-1)
@click.option("--train", is_flag=True, help="Size a training run, whose settings are --config and KEY=VALUE.")
@click.option("--config", metavar="FILE", help="A run's config, as for `train`.")
@image_options
@input_options
@split_options
@cuts_option
@device_options
@memory_options
@speed_options
@shift_option
@lora_option
@preset_option
@click.option(
    "--card",
    metavar="NAME[,NAME...]",
    callback=_list_cards,
    is_eager=True,
    help="Plan for these NVIDIA cards, such as rtx4090, in place of this machine's. `help` lists them.",
)
@click.option(
    "--tflops", type=float, help="The TFLOP/s that one device sustains.  [default: the card's, or typical of its kind]"
)
@click.option("--link", type=float, metavar="GB/S", help="The speed between devices.  [default: typical]")
@model_options
@reporting
def plan(words: tuple[str, ...], train: bool, config: str | None, **rest: Any) -> Any:
    """Say how MODEL fits the devices, and how long it would take. Only configs are read.

    The recommended line has all the options that give `generate` or `train` this plan.
    """
    from diffloom.training.config import parse_overrides

    model, overrides = take_names(words, 1, has_config=config is not None)
    given = given_on_command_line(rest) | {"model": model[0] or ""}
    result = command.plan(given, train=train, config=config, overrides=parse_overrides(overrides))
    return result, _run_as_text(result) if train else _as_text(result)


def _basis(hardware: dict[str, Any]) -> str:
    return {"measured": " (measured)", "data sheet": " (from the data sheet)"}.get(hardware["basis"], "")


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
            f"{result['model']} in {hardware['dtype']}: method={job['method']} at {job['resolution']} px in batches "
            f"of {job['batch_size']}, on {hardware['devices']} {hardware['kind']} device(s) of "
            f"{format_amount(hardware['memory'])}",
            f"Estimates for each device, at {hardware['speed'] / 1e12:.3g} TFLOP/s{_basis(hardware)}:",
            *(f"{name:<22}{value:>10}" for name, value in rows.items()),
            f"Recommended: {result['options']}",
        ]
    )


def _as_text(result: dict[str, Any]) -> str:
    job, hardware = result["job"], result["hardware"]
    width = max(len(each["options"]) for each in result["plans"]) + 2
    lines = [
        f"{result['model']} in {hardware['dtype']}: {job['pictures']} image(s) of {job['width']}x{job['height']} in "
        f"{job['steps']} steps, on {hardware['devices']} {hardware['kind']} device(s) of "
        f"{format_amount(hardware['memory'])}",
        f"Estimates, for {hardware['speed'] / 1e12:.3g} TFLOP/s a device{_basis(hardware)} and links of "
        f"{hardware['link'] / 1e9:.3g} GB/s:",
        f"{'':<{width}}{'memory a device':>16}{'traffic a step':>16}{'fetched a step':>16}{'time':>11}",
    ]
    lines += [
        f"{each['options']:<{width}}{format_amount(max(each['peak_bytes'])):>16}"
        f"{format_amount(each['traffic_bytes']):>16}{format_amount(each['streamed_bytes']):>16}"
        f"{each['seconds']:>9.1f} s"
        for each in result["plans"]
    ]
    lines.append(f"Recommended: {result['options']}")
    if result["host_bytes"]:
        lines.append(f"The host holds {format_amount(result['host_bytes'])} of offloaded weights.")
    return "\n".join([*lines, *filter(None, [result["lossy"]])])
