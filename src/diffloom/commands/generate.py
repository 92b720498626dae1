"""The `generate` command: from its options to a job on this machine's devices, or to requests to a server."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from diffloom.commands.keywords import Devices, Given, model_choice, request_of
from diffloom.data.prompts import read_prompts
from diffloom.errors import InputError, field_named
from diffloom.generation.grid import NAMES, Grid
from diffloom.generation.metadata import ImageMetadata, is_server_address
from diffloom.generation.output import divide_output
from diffloom.generation.request import VIDEO_FIELDS, GenerationRequest
from diffloom.loras.choice import AdapterChoice, is_pair, split_scale
from diffloom.options import InputFiles, LoadOptions, ModelChoice, Prompt
from diffloom.runtime.importing import import_name
from diffloom.schema import Job, Option, Repeatable, keywords_of, take

_Options: Any = keywords_of(GenerationRequest, InputFiles, LoadOptions, ModelChoice)
_SENT_WITH_REQUESTS = {"lora", "scheduler", "shift", "prompt_syntax", "timeout"}
_FIXED_BY_SERVER = {*keywords_of(LoadOptions, ModelChoice, without=_SENT_WITH_REQUESTS).model_fields, "devices"}


class GenerateJob(_Options, Job):
    """A description of a `generate` job, which can be stored as JSON."""

    kind: Literal["generate"] = "generate"
    output: str
    model: str | None = None
    prompts: Repeatable[str] | None = None
    prompt_file: Annotated[
        str | None,
        Option("A file with one prompt a line, or a CSV, TSV or JSON Lines table.", flag="--prompts", metavar="FILE"),
    ] = None
    like: Annotated[
        str | None,
        Option("Reuse this image's model, prompt and settings, except those given here.", metavar="IMAGE.png"),
    ] = None
    vary: Annotated[
        Repeatable[str] | None,
        Option(f"Generate a grid over one or two of {', '.join(NAMES)}.", metavar="NAME=A,B,C"),
    ] = None
    devices: Devices = None


def generate(job: GenerateJob) -> dict[str, Any]:
    """Run a job, and return what `generate --json` prints."""
    given = job.given()
    is_remote = is_server_address(job.model)
    if is_remote:
        _require_remote_support(given)
    like = None if job.like is None else ImageMetadata.read(job.like, job.given())
    if like:
        given |= _recorded_options(like, job.output, is_remote)
    if "model" not in given:
        raise InputError.about("there is no $model; give a Hub id, a folder or a file, or an image with $like")

    parse_adapter = _servers_adapter if is_remote else AdapterChoice.parse
    adapters = tuple(map(parse_adapter, given.pop("lora", ())))
    if like and job.lora is None:
        adapters = like.as_recorded(adapters)
    # Unless a record says otherwise, every LoRA is merged into the weights.
    merged = max(0, len(adapters) - like.switched_adapters) if like else len(adapters)
    model = model_choice(given)
    options = take(LoadOptions, given, adapters=adapters[:merged])

    prompts = [Prompt(text) for text in given.get("prompts", ())]
    if job.prompt_file:
        prompts += read_prompts(Path(job.prompt_file), options.prompt_syntax, is_remote=is_remote)
    if switched := adapters[merged:]:
        prompts = [replace(prompt, adapters=switched + prompt.adapters) for prompt in prompts]
    request = request_of(prompts, given, **like.request_fields() if like else {})
    output, request = divide_output(job.output, request)
    grid = None
    if job.vary:
        grid, options = Grid.parse(job.vary, options, parse_adapter)
        grid.expand(request, request.seed or 0)  # This refuses bad values before any rank starts.

    if is_remote:
        result = import_name("diffloom.serving.client:generate")(model.name, options, request, output, grid)
    else:
        start = import_name("diffloom.generation.start:start")
        arguments = {"request": request, "output": output, "grid": grid, "like": like}
        result = start("diffloom.generation.job:generate", model, options, job.devices, **arguments)
    if grid and result["images"]:  # Under a launcher, only the first rank has any.
        result["grid"] = str(grid.write_sheet(result["images"], Path(output)))
    return result


def _require_remote_support(given: Given) -> None:
    """Refuse the options that a request to a server cannot carry."""
    for name in given:
        if name in _FIXED_BY_SERVER:
            raise InputError.about(
                "{field} is fixed when the server starts; give it to `diffloom serve`", field=field_named(name)
            )
        if name in VIDEO_FIELDS:
            raise InputError.about(
                "{field} is for video, which a server generates only at /v1/videos", field=field_named(name)
            )


def _servers_adapter(value: Any) -> AdapterChoice:
    """Parse a LoRA's name and scale for a request to a server, without looking for its file on this machine."""
    name, scale = value if is_pair(value) else split_scale(value)
    return AdapterChoice(name, scale, has_own_scale=name != value)


def _recorded_options(like: ImageMetadata, output: str, is_remote: bool) -> Given:
    """Return the options that `--like` reads from an image's metadata and that the user did not give, validated."""
    recorded = like.options()
    try:
        options = GenerateJob.parse(recorded | {"output": output}).given()
    except InputError:
        raise like.damaged() from None
    if not is_remote:
        return options
    served_as = like.record.get("served_as")
    if served_as and "#" not in like.given["model"]:
        options["model"] = f"{like.given['model']}#{served_as}"
    return {name: value for name, value in options.items() if name not in _FIXED_BY_SERVER}
