"""Reading the metadata in which a ComfyUI file names each layer's quantization format."""

import functools
import json
from typing import Any

from diffloom.layers.formats.base import StoredFile


def layer_options(file: StoredFile, key: str) -> dict[str, Any]:
    """Return a weight's quantization `format` and options, from its `comfy_quant` tensor or the file's header."""
    layer = key.removesuffix(".weight")
    if f"{layer}.comfy_quant" in file.header.types:
        options = json.loads(file.stored(f"{layer}.comfy_quant").numpy().tobytes())
    else:  # The header leaves out the prefix that keys have in a full checkpoint, so try every suffix of the path.
        layers = _parse_layers(file.header.metadata.get("_quantization_metadata", "{}"))
        suffixes = (layer.split(".", count)[-1] for count in range(layer.count(".") + 1))
        options = next(filter(None, map(layers.get, suffixes)), {})
    return {"format": options} if isinstance(options, str) else options.get("params", {}) | options


def may_quantize_inputs(file: StoredFile, key: str) -> bool:
    """Return whether a layer's inputs may be quantized. A file flags the layers that need full precision."""
    return not layer_options(file, key).get("full_precision_matrix_mult")


@functools.lru_cache(4)
def _parse_layers(metadata: str) -> dict[str, Any]:
    return json.loads(metadata).get("layers", {})
