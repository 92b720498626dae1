from typing import Any

import click

from diffloom.cli.common import (
    given_on_command_line,
    image_options,
    input_options,
    loading_options,
    metadata_option,
    reporting,
)
from diffloom.cli.reading_ahead import read_ahead
from diffloom.commands import generate as command
from diffloom.generation.grid import NAMES


@click.command()
@click.argument("model", required=False)
@click.argument("prompts", metavar="[PROMPT]...", nargs=-1)
@click.option(
    "-o", "--output", required=True, metavar="DIR|FILE", help="The folder for the images, or a name such as fox.jpg."
)
@click.option("--prompts", "prompt_file", metavar="FILE", help="One prompt a line, or a CSV, TSV or JSON Lines table.")
@click.option("--negative", metavar="TEXT", help="What to steer away from.")
@click.option(
    "--like", metavar="PICTURE.png", help="Reuse this image's model, prompt and settings, except those given here."
)
@click.option(
    "--vary", multiple=True, metavar="NAME=A,B,C", help=f"Draw a grid over {', '.join(NAMES)}; give it once or twice."
)
@image_options
@input_options
@click.option("--seed", type=int, help="The first image's seed; each further image adds 1.  [default: random]")
@click.option("--variation", metavar="SEED:STRENGTH", help="Turn the noise towards another seed's; try 7:0.1.")
@click.option("--fps", type=int, metavar="N", help="The rate at which a clip plays.  [default: the model's]")
@click.option(
    "--format",
    metavar="png|jpeg|webp|mp4",
    help="For a video, png makes a folder of frames.  [default: png for images, mp4 for videos]",
)
@metadata_option
@click.option("--opaque", is_flag=True, help="Put a cut-out --image on white, in place of keeping its transparency.")
@loading_options
@reporting
def generate(output: str, **rest: Any) -> Any:
    """Draw images or clips with MODEL.

    MODEL is a Hub id, a diffusers or shard folder, a single-file checkpoint, `starter`, `starter-video`, or the
    http:// address of a `diffloom serve`. With --like it may be left out.
    """
    result = command.generate(given_on_command_line(rest), output, read_ahead)
    return result, "\n".join(filter(None, (*(image["path"] for image in result["images"]), result.get("grid"))))
