from typing import Any

import click

from diffloom.cli.common import device_options, given_on_command_line, reporting


@click.command()
@click.argument("data")
@click.option(
    "--model", metavar="MODEL", help="A vision-language model's Hub id or folder.  [default: Qwen/Qwen3-VL-2B-Instruct]"
)
@click.option("--prompt", metavar="TEXT", help='What to ask, such as "Describe everything but the style."')
@click.option("--trigger", metavar="WORD", help="A word to put before each new caption.")
@click.option("--overwrite", is_flag=True, help="Replace the captions that exist.")
@click.option("--batch-size", type=int, help="Files described at once.  [default: 4]")
@click.option("--max-tokens", type=int, help="The longest answer.  [default: 128]")
@click.option(
    "--resolution", type=int, help="The longest side at which the model sees an image.  [default: the model's]"
)
@device_options
@reporting
def caption(data: str, **rest: Any) -> Any:
    """Write a .txt caption beside each image and clip in the folder DATA that has none.

    If it is stopped, the same command goes on.
    """
    from diffloom.commands import caption as command

    result = command.caption(data, **given_on_command_line(rest))
    lines = [f"{path}: {text}" for path, text in result["captions"].items()]
    counts = len(result["captions"]), result["kept"], len(result["problems"])
    return result, "\n".join([*lines, "{} written, {} kept, {} problem(s)".format(*counts)])
