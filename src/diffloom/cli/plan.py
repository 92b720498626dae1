"""The command line of `plan`, and its tables."""

from typing import Any

import click

from diffloom.cli.common import flags_of, reporting, take_names
from diffloom.commands.plan import PlanKeywords, run_plan
from diffloom.io.amounts import format_amount
from diffloom.planning.gpus import GPUS
from diffloom.training.config import parse_overrides

_BASES = {"measured": " (measured)", "data sheet": " (from the data sheet)"}


@click.command()
@click.argument("words", metavar="MODEL [KEY=VALUE]...", nargs=-1)
@click.option("--train", is_flag=True, help="Size a training run, whose settings are --config and KEY=VALUE.")
@click.option("--config", metavar="FILE", help="A run's config, as for `train`.")
@flags_of(PlanKeywords)
@reporting
def plan(words: tuple[str, ...], train: bool, config: str | None, **options: Any) -> Any:
    """Say how MODEL fits the devices, and how long it would take. Only configs are read.

    The recommended line has all the options that give `generate` or `train` this plan.
    """
    if options["card"] == "help":
        return {"cards": list(GPUS)}, _gpu_table()
    (model,), overrides = take_names(words, 1, has_config=config is not None)
    keywords = PlanKeywords.parse(options | {"model": model})
    result = run_plan(keywords, train=train, config=config, overrides=parse_overrides(overrides))
    return result, _training_table(result) if train else _generation_table(result)


def _gpu_table() -> str:
    lines = [f"{'':<15}{'memory':>9}{'TFLOP/s in fp16 or bf16':>25}{'memory, GB/s':>15}{'PCIe, GB/s':>13}"]
    lines += [
        f"{name:<15}{gpu.gib:>6g}GiB{gpu.half_tflops:>25g}{gpu.memory_gbs:>15g}{gpu.pcie_gbs:>13g}"
        for name, gpu in GPUS.items()
    ]
    return "\n".join(lines)


def _devices(hardware: dict[str, Any]) -> str:
    return f"{hardware['devices']} {hardware['kind']} device(s) of {format_amount(hardware['memory'])}"


def _training_table(result: dict[str, Any]) -> str:
    job = result["job"]
    hardware = result["hardware"]
    rows = {f"memory for {phase}": format_amount(peak) for phase, peak in result["phases"].items()}
    if result["streamed_bytes"]:
        rows["fetched a step"] = format_amount(result["streamed_bytes"])
        rows["in CPU memory"] = format_amount(result["host_bytes"])
    rows["a step"] = f"{result['seconds'] / job['steps']:.2f} s"
    return "\n".join(
        [
            f"{result['model']} in {hardware['dtype']}: method={job['method']} at {job['resolution']} px in batches "
            f"of {job['batch_size']}, on {_devices(hardware)}",
            f"Estimates for each device, at {hardware['speed'] / 1e12:.3g} TFLOP/s{_BASES.get(hardware['basis'], '')}:",
            *(f"{name:<22}{value:>10}" for name, value in rows.items()),
            f"Recommended: {result['options']}",
        ]
    )


def _generation_table(result: dict[str, Any]) -> str:
    job = result["job"]
    hardware = result["hardware"]
    width = max(len(plan["options"]) for plan in result["plans"]) + 2
    lines = [
        f"{result['model']} in {hardware['dtype']}: {job['pictures']} image(s) of {job['width']}x{job['height']} in "
        f"{job['steps']} steps, on {_devices(hardware)}",
        f"Estimates, for {hardware['speed'] / 1e12:.3g} TFLOP/s a device{_BASES.get(hardware['basis'], '')} "
        f"and links of {hardware['link'] / 1e9:.3g} GB/s:",
        f"{'':<{width}}{'memory a device':>16}{'traffic a step':>16}{'fetched a step':>16}{'time':>11}",
        *(
            f"{plan['options']:<{width}}{format_amount(max(plan['peak_bytes'])):>16}"
            f"{format_amount(plan['traffic_bytes']):>16}{format_amount(plan['streamed_bytes']):>16}"
            f"{plan['seconds']:>9.1f} s"
            for plan in result["plans"]
        ),
        f"Recommended: {result['options']}",
    ]
    if result["host_bytes"]:
        lines.append(f"CPU memory holds {format_amount(result['host_bytes'])} of offloaded weights.")
    if result["lossy"]:
        lines.append(result["lossy"])
    return "\n".join(lines)
