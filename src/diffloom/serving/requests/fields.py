"""The fields of `GenerationRequest` that HTTP requests can set, and their names there. This imports no torch.

A field that is added to `GenerationRequest` becomes an HTTP field, unless it is excluded here.
"""

from diffloom.generation.request import GenerationRequest, as_http_field
from diffloom.options import InputFiles, LoadOptions
from diffloom.schema import options_of

PER_REQUEST_OPTIONS = "scheduler", "shift", "prompt_syntax"
"""The `LoadOptions` that a request may override."""
_ONLY_FOR_THE_COMMAND = {"batch_size", "format", "hires_loras", "no_metadata", "opaque"}
_DECLARED_BY_THE_API = {"size", "hires", "variation"}
"""The fields that have another form in HTTP, such as `hires_scale` and `hires_strength` for `hires`."""

HTTP_OPTIONS = {
    name: option
    for name, option in options_of(GenerationRequest).items()
    if name not in _ONLY_FOR_THE_COMMAND | _DECLARED_BY_THE_API
} | {name: options_of(LoadOptions)[name] for name in PER_REQUEST_OPTIONS}
"""The help and the valid values of each field that HTTP takes as it is, by its name in the dataclass."""

HTTP_NAMES = {
    keyword: as_http_field(keyword)
    for keyword in (
        *(str(option.keyword) for option in (*HTTP_OPTIONS.values(), *options_of(InputFiles).values())),
        *_DECLARED_BY_THE_API,
        "lora",
        "model",
        "prompt",
    )
} | {"variation": "variation_seed"}
"""The HTTP field name for each keyword that a request can set, such as `num_inference_steps` for `steps`."""
