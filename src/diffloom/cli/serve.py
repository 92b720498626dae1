from typing import Any

import click

from diffloom.cli.common import (
    controlnet_option,
    loading_options,
    model_choice,
    reporting,
    sampling_options,
    take_load_options,
    together,
)
from diffloom.generation.request import Request
from diffloom.options import MAX_SIDE, MAX_STEPS, Prompt
from diffloom.runtime.importing import import_name
from diffloom.serving.settings import KEY_VARIABLE, ServerSettings

_limit_options = together(
    *(
        click.option(
            f"--{name.replace('_', '-')}",
            type=click.IntRange(least, most),
            default=getattr(ServerSettings, name),
            show_default=True,
            metavar="N",
            help=text,
        )
        for name, least, most, text in (
            ("port", 0, 65535, "0 takes a free one."),
            ("max_batch", 1, 1024, "Pictures that share a step."),
            ("queue", 0, 100_000, "Requests that may wait; more get 429."),
            ("max_loras", 1, 1024, "Adapters that stay on the device."),
            ("max_pixels", 1, MAX_SIDE**2, "Of a picture."),
            ("max_steps", 1, MAX_STEPS, "Of a picture."),
        )
    )
)


@click.command()
@click.argument("model")
@click.option("--host", default=ServerSettings.host, show_default=True, help="Any but loopback needs --api-key.")
@click.option("--api-key", envvar=KEY_VARIABLE, metavar="KEY", help=f"What clients must send.  [or ${KEY_VARIABLE}]")
@click.option("--no-api-key", is_flag=True, help="Let anyone who reaches --host draw.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="Without a key, a further name of this server.")
@_limit_options
@click.option("--negative", metavar="TEXT", help="This and the next four apply where a request is silent.")
@sampling_options
@controlnet_option
@loading_options
@reporting
def serve(devices: int | None, **rest: Any) -> Any:
    """Keep MODEL loaded, and draw for OpenAI's and A1111's clients and for a page in the browser."""
    settings = ServerSettings(**{name: rest.pop(name) for name in ServerSettings.__dataclass_fields__})
    model, options = model_choice(rest), take_load_options(rest)
    arguments = {"settings": settings, "defaults": Request([Prompt("")], **rest)}

    start = import_name("diffloom.generation.start:start")
    result = start("diffloom.serving.job:serve", model, options, devices, finishes_first=True, **arguments)
    return result, f"drew {result['pictures']} picture(s)"
