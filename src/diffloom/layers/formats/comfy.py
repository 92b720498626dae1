"""How a file of ComfyUI's says which format a layer has."""

import functools
import json
from typing import Any

from diffloom.layers.formats.base import StoredFile


def layer_options(file: StoredFile, key: str) -> dict[str, Any]:
    """Return a weight's `format` and its options, from the tensor beside it or from the file's header."""
    layer = key.removesuffix(".weight")
    if f"{layer}.comfy_quant" in file.header.types:
        options = json.loads(file.stored(f"{layer}.comfy_quant").numpy().tobytes())
    else:  # The header leaves out the prefix that the keys have in a whole checkpoint.
        layers, words = _layers_in(file.header.metadata.get("_quantization_metadata", "{}")), layer.split(".")
        options = next(filter(None, (layers.get(".".join(words[start:])) for start in range(len(words)))), {})
    return {"format": options} if isinstance(options, str) else options.get("params", {}) | options


def may_quantize_inputs(file: StoredFile, key: str) -> bool:
    """Return whether a layer's inputs may be quantized. A file marks the layers that would suffer from it."""
    return not layer_options(file, key).get("full_precision_matrix_mult")


@functools.lru_cache(4)
def _layers_in(text: str) -> dict[str, Any]:
    return json.loads(text).get("layers", {})
