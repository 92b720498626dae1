"""`generate`: from its options to a job on this machine's devices, or to requests to a server."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffloom.commands.keywords import GenerateKeywords, Given, checked, model_choice, request_of, take_load_options
from diffloom.data.prompts import read_prompts
from diffloom.errors import InputError
from diffloom.generation.grid import Grid
from diffloom.generation.metadata import ImageMetadata
from diffloom.generation.output import divide_output
from diffloom.io.adapter_choice import AdapterChoice, is_pair, split_scale
from diffloom.options import OPTION_NAMES, ModelChoice, Prompt, listed_adapters
from diffloom.runtime.importing import import_name

_CHOSEN_BY_REQUEST = {"lora", "scheduler", "shift", "prompt_syntax", "timeout"}
_FIXED = {*OPTION_NAMES, *vars(ModelChoice("")), "part", "controlnet", "devices"} - _CHOSEN_BY_REQUEST


def generate(given: Given, output: str, before_loading: Callable[[ModelChoice], None] | None = None) -> dict[str, Any]:
    """`given` has the `model` and the `prompts` beside the options."""
    rest = dict(given)
    if is_remote := given.get("model", "").startswith(("http://", "https://")):
        for name in (each for each in given if each in _FIXED):
            raise InputError(f"--{name.replace('_', '-')} is fixed when the server starts; give it to `diffloom serve`")
        for name in given.keys() & {"frames", "fps", "guidance_2", "last_image"}:
            raise InputError(f"--{name.replace('_', '-')} is for video, which a server draws only at /v1/videos")
    if likeness := (ImageMetadata.read(rest.pop("like"), given) if "like" in rest else None):
        rest |= {name: each for name, each in _recorded(likeness).items() if not (is_remote and name in _FIXED)}
        if is_remote and "#" not in rest["model"] and (served := likeness.record.get("served_as")):
            rest["model"] += f"#{served}"
    if "model" not in rest:
        raise InputError("there is no MODEL; give a Hub id, a folder or a file, or an image with --like")
    prompts, prompt_file, devices, varied = (
        rest.pop(key, None) for key in ("prompts", "prompt_file", "devices", "vary")
    )
    parse_adapter = _named_adapter if is_remote else AdapterChoice.parse
    adapters = tuple(map(parse_adapter, listed_adapters(rest.pop("lora", None))))
    if likeness and "lora" not in given:
        adapters = likeness.as_recorded(adapters)
    switched = likeness and likeness.switched_adapters
    folded = max(0, len(adapters) - (switched or 0))
    model, options = model_choice(rest), replace(take_load_options(rest), adapters=adapters[:folded])
    listed = read_prompts(Path(prompt_file), options.prompt_syntax, is_remote=is_remote) if prompt_file else ()
    every = [
        replace(each, adapters=adapters[folded:] + each.adapters) for each in (*map(Prompt, prompts or ()), *listed)
    ]
    rest |= {"keeps_switchable": bool(switched), "reads_tags": not (likeness and likeness.has_settled_tags)}
    rest["crop"] = likeness and likeness.crop
    output, request = divide_output(output, request_of(every, rest))
    grid = None
    if varied:
        grid, options = Grid.parse(varied, options, parse_adapter)
        grid.expand(request, request.seed or 0)  # It refuses bad values before any rank starts.

    if is_remote:
        result = import_name("diffloom.serving.client:generate")(model.name, options, request, output, grid)
    else:
        if before_loading:
            before_loading(model)
        start, job = import_name("diffloom.generation.start:start"), "diffloom.generation.job:generate"
        result = start(job, model, options, devices, request=request, output=output, grid=grid, like=likeness)
    if grid and result["images"]:  # Under a launcher, only the first rank has any.
        result["grid"] = str(grid.draw(result["images"], Path(output)))
    return result


def _named_adapter(value: Any) -> AdapterChoice:
    """A server knows its adapters by name, so nothing is looked for on this machine."""
    name, scale = value if is_pair(value) else split_scale(value)
    return AdapterChoice(name, scale, has_own_scale=name != value)


def _recorded(likeness: ImageMetadata) -> Given:
    recorded, texts = likeness.options(), Sequence[str]
    try:
        others = {"model": str, **dict.fromkeys(("prompts", "part", "lora", "embedding"), texts), "dtype": str}
        return checked(recorded, GenerateKeywords, others)
    except InputError:
        raise InputError(f"the record in {likeness.path} is damaged; give the image's settings as options") from None
