from typing import Any

import click

from diffloom.cli.common import (
    controlnet_option,
    frames_option,
    given_on_command_line,
    loading_options,
    metadata_option,
    reporting,
    sampling_options,
    together,
)
from diffloom.commands import serve as command
from diffloom.options import MAX_SIDE, MAX_STEPS
from diffloom.serving.settings import KEY_VARIABLE, METRICS_KEY_VARIABLE, ServerSettings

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
            ("port", 0, 65535, "The port to listen on; 0 takes a free one."),
            ("max_batch", 1, 1024, "The most images that are drawn together."),
            ("queue", 0, 100_000, "How many requests may wait; further ones get status 429."),
            ("max_loras", 1, 1024, "How many adapters stay on the device."),
            ("max_pixels", 1, MAX_SIDE**2, "The most pixels that an image may have."),
            ("max_steps", 1, MAX_STEPS, "The most steps that an image may take."),
        )
    )
)


@click.command()
@click.argument("models", metavar="[NAME=]MODEL...", nargs=-1)
@click.option("--config", metavar="FILE", help="A YAML file of further models, each with options of its own.")
@click.option(
    "--host",
    default=ServerSettings.host,
    show_default=True,
    help="The address to listen on. Any but loopback needs keys.",
)
@click.option(
    "--api-key", envvar=KEY_VARIABLE, metavar="KEY", help=f"The key that clients must send.  [or ${KEY_VARIABLE}]"
)
@click.option("--keys", metavar="FILE", help="A file with name:key on each line. Changes count without a restart.")
@click.option(
    "--metrics-key",
    envvar=METRICS_KEY_VARIABLE,
    metavar="KEY",
    help=f"A key that only reads /metrics.  [or ${METRICS_KEY_VARIABLE}]",
)
@click.option("--no-api-key", is_flag=True, help="Let anyone who reaches --host draw.")
@click.option(
    "--allow-host", multiple=True, metavar="NAME", help="A further host name to accept when there is no API key."
)
@click.option(
    "--allow-origin", multiple=True, metavar="ORIGIN", help="A site whose pages may call the server; repeatable."
)
@click.option("--root-path", default="", metavar="/PREFIX", help="The path under which a proxy offers the server.")
@click.option("--files", metavar="DIR", help="Keep the images behind URLs here, where other replicas find them.")
@click.option(
    "--drain",
    type=click.FloatRange(0, 3600),
    default=0,
    metavar="SECONDS",
    help="After SIGTERM, go on accepting requests for this long while /health answers 503.",
)
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text", show_default=True)
@click.option("--log-prompts", is_flag=True, help="Write each request's prompt in its log line.")
@click.option(
    "--max-ram",
    metavar="AMOUNT",
    help="The host's memory for models that have left the GPU.  [default: half of what is free]",
)
@metadata_option
@_limit_options
@click.option(
    "--negative",
    metavar="TEXT",
    help="The default negative prompt. The next five options are defaults for requests too.",
)
@sampling_options
@frames_option
@controlnet_option
@loading_options
@reporting
def serve(models: tuple[str, ...], config: str | None, **rest: Any) -> Any:
    """Keep models loaded, and draw for OpenAI's and A1111's clients and for a page in the browser.

    A request chooses a model by its NAME. The first is the default.
    """
    rest["root_path"] = rest["root_path"].rstrip("/")
    rest["allow_origin"] = tuple(each.lower().rstrip("/") for each in rest["allow_origin"])
    settings = ServerSettings(**{name: rest.pop(name) for name in ServerSettings.__dataclass_fields__})
    result = command.serve(models, config, given_on_command_line(rest), settings)
    return result, f"drew {result['pictures']} image(s)"
