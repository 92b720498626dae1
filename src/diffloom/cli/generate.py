"""The command line of `generate`."""

from typing import Any

import click

from diffloom.cli.common import flags_of, reporting
from diffloom.commands.generate import GenerateJob
from diffloom.commands.jobs import run_job


@click.command()
@click.argument("model", required=False)
@click.argument("prompts", metavar="[PROMPT]...", nargs=-1)
@click.option(
    "-o", "--output", required=True, metavar="DIR|FILE", help="The folder for the images, or a name such as fox.jpg."
)
@flags_of(GenerateJob)
@reporting
def generate(prompts: tuple[str, ...], **options: Any) -> Any:
    """Generate images or videos with MODEL.

    MODEL is a Hub id, a diffusers or shard folder, a single-file checkpoint, `starter`, `starter-video`, or the
    http:// address of a `diffloom serve`. With --like it may be left out.
    """
    result = run_job(GenerateJob.parse(options | {"prompts": prompts or None}))
    paths = [image["path"] for image in result["images"]]
    if "grid" in result:
        paths.append(result["grid"])
    return result, "\n".join(paths)
