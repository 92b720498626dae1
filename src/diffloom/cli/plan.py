import shlex
from collections.abc import Iterator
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
    shift_option,
    speed_options,
    split_options,
    take_load_options,
)
from diffloom.errors import InputError
from diffloom.io.amounts import format_amount
from diffloom.options import Prompt
from diffloom.planning.cards import CARDS, cards_named
from diffloom.runtime.importing import import_name

_ALSO_SETTINGS = {"device", "dtype", "max_memory", "offload", "quantize", "engine", "batch_size", "steps"}
# The recommended line leaves out what only `plan` takes, and what the planner's own choices say anyway.
_NOT_REPEATED = {"model", "train", "card", "tflops", "link", "as_json", "log_level", "debug", "devices", "offload"}


def _list_cards(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    if value == "help":
        _print_cards()
        context.exit()
    return value


def _print_cards() -> None:
    click.echo(f"{'':<15}{'memory':>9}{'TFLOP/s in a half type':>25}{'memory, GB/s':>15}{'PCIe, GB/s':>13}")
    for name, card in CARDS.items():
        click.echo(f"{name:<15}{card.gib:>6g}GiB{card.half_tflops:>25g}{card.memory_gbs:>15g}{card.pcie_gbs:>13g}")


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
@shift_option
@click.option(
    "--card",
    metavar="NAME[,NAME...]",
    callback=_list_cards,
    is_eager=True,
    help="Plan for these NVIDIA cards, such as rtx4090, in place of this machine's. `help` lists them.",
)
@click.option("--tflops", type=float, help="What one device sustains.  [default: the card's, or typical of its kind]")
@click.option("--link", type=float, metavar="GB/S", help="The speed between devices.  [default: typical]")
@model_options
@reporting
def plan(
    overrides: tuple[str, ...],
    train: bool,
    config: str | None,
    devices: int | None,
    card: str | None,
    tflops: float | None,
    link: float | None,
    **rest: Any,
) -> Any:
    """Say how MODEL fits the devices, and how long it would take. Only configs are read.

    The recommended line has all the options that give `generate` or `train` this plan.
    """
    model, figures = model_choice(rest), {"speed": tflops and tflops * 1e12, "link": link and link * 1e9, "cards": card}
    cards = [] if card is None else cards_named(card)
    devices = devices or (len(cards) if len(cards) > 1 else None)
    is_mixed = len({each.capability for each in cards}) > 1
    if train:
        settings = _training_settings(config, overrides, rest)
        result = import_name("diffloom.training.plans:plan")(model, settings, devices, **figures)
        result["options"] = _line(result, _given_settings(overrides, devices), "dtype={}" * is_mixed)
        return result, _run_as_text(result)
    if overrides or config:
        raise InputError(f"{config or overrides[0]} is for a training run; add --train")
    options = take_load_options(rest)
    result = import_name("diffloom.generation.plans:plan")(
        model, options, request_of([Prompt("")], rest), devices, **figures
    )
    result["options"] = _line(result, _given_flags(), "--dtype {}" * is_mixed)
    return result, _as_text(result)


def _line(result: dict[str, Any], given: Iterator[tuple[str, str]], dtype: str) -> str:
    """Join the planner's choices and the options that it was given. Each of those comes with its name."""
    chosen = {word.partition("=")[0] for word in result["options"].split()}
    kept = [(name, words) for name, words in given if name not in chosen]
    has_dtype = any(name.lstrip("-") == "dtype" for name, _ in kept)
    words = [
        result["options"],
        *(words for _, words in kept),
        dtype.format(result["hardware"]["dtype"]) * (not has_dtype),
    ]
    return " ".join(filter(None, words))


def _given_flags() -> Iterator[tuple[str, str]]:
    context = click.get_current_context()
    for parameter in context.command.params:
        name, flag = parameter.name or "", parameter.opts[0]
        if name in _NOT_REPEATED or context.get_parameter_source(name) is click.core.ParameterSource.DEFAULT:
            continue
        for value in context.params[name] if parameter.multiple else [context.params[name]]:
            if isinstance(parameter, click.Option):
                yield flag, flag if value is True else f"{flag} {shlex.quote(str(value))}"


def _given_settings(overrides: tuple[str, ...], devices: int | None) -> Iterator[tuple[str, str]]:
    """`train` takes as KEY=VALUE some of what `plan` also takes as flags."""
    context, keys = click.get_current_context(), [each.partition("=")[0] for each in overrides]
    for flag, words in _given_flags():
        if (name := flag.lstrip("-").replace("-", "_")) not in _ALSO_SETTINGS:
            yield flag, words
        elif name not in keys:
            yield name, shlex.quote(f"{name}={context.params[name]}")
    yield from zip(keys, map(shlex.quote, overrides), strict=True)
    if devices:
        yield "--devices", f"--devices {devices}"


def _training_settings(config: str | None, overrides: tuple[str, ...], rest: dict[str, Any]) -> Any:
    from diffloom.training.config import parse_overrides, read_settings

    source = click.get_current_context().get_parameter_source
    flags = {name: value for name, value in rest.items() if source(name) is not click.core.ParameterSource.DEFAULT}
    for name in flags.keys() - _ALSO_SETTINGS:
        raise InputError(
            f"--{name.replace('_', '-')} is for pictures; give a run's settings as KEY=VALUE, such as resolution=512"
        )
    return read_settings(None if config is None else Path(config), flags | parse_overrides(overrides))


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
            f"{result['model']} in {hardware['dtype']}: method={job['method']} at {job['resolution']} px in batches of "
            f"{job['batch_size']}, on {hardware['devices']} {hardware['kind']} rank(s) "
            f"of {format_amount(hardware['memory'])}",
            f"Estimates for a rank, at {hardware['speed'] / 1e12:.3g} TFLOP/s{_basis(hardware)}:",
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
        f"Estimates, for {hardware['speed'] / 1e12:.3g} TFLOP/s a rank{_basis(hardware)} "
        f"and links of {hardware['link'] / 1e9:.3g} GB/s:",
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
