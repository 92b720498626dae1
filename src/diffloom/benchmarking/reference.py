"""The benchmark's reference: repeating each side's recorded denoiser call in higher precision, and counting FLOPs."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from diffloom.assembly.model import Model
from diffloom.baseline.stock import StockWeights
from diffloom.benchmarking.options import Case
from diffloom.benchmarking.recording import RECORDED_CALL, prediction_of
from diffloom.device.capabilities import choose_device
from diffloom.runtime.stock import Network


def check_calls(case: Case, folders: Mapping[str, Path]) -> dict[str, tuple[float | None, int]]:
    """Return the relative error, or None if it is not finite, and the FLOPs of each side's recorded call."""
    device = choose_device(case.device)
    wide = torch.float64 if case.dtype == "fp32" else torch.float32
    model = Model.open(case.model)
    denoiser = _streamed_denoiser(model, wide, device)
    if case.part != "train":  # Those calls come from a stock pipeline.
        model.family.pipelines.mend_stock(model.pipeline_of({model.family.denoiser.name: denoiser}))

    def widened(tensor: Tensor) -> Tensor:
        return tensor.to(device, wide if tensor.is_floating_point() else tensor.dtype)

    checked = {}
    for side, folder in folders.items():
        call = tree_map_only(Tensor, widened, torch.load(folder / RECORDED_CALL, weights_only=True))
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False), _FlopCounter() as counter:
            expected = prediction_of(denoiser(*call["args"], **call["kwargs"]))
        flops = counter.layers + counter.attention
        if case.part == "train":  # Going backward, a frozen layer computes one gradient, and attention computes two.
            flops += counter.layers + 2 * counter.attention
        checked[side] = _relative_error(call["prediction"], expected), flops
    return checked


def _relative_error(found: Tensor, expected: Tensor) -> float | None:
    distance = float((found - expected).norm())
    size = float(expected.norm())
    return distance / size if math.isfinite(distance) and 0 < size < math.inf else None


def _streamed_denoiser(model: Model, dtype: torch.dtype, device: torch.device) -> Network:
    """Load a stock denoiser that holds a block's weights only while the block runs, so that it fits any device."""
    spec = model.family.denoiser
    weights = StockWeights(model, spec.name, dtype, device)
    resident = set(weights.shapes)
    for path in spec.streamed_blocks(weights.network):
        keys = [key for key in weights.shapes if key.startswith(f"{path}.")]
        resident -= set(keys)
        block = weights.network.get_submodule(path)
        block.register_forward_pre_hook(lambda *_, keys=keys: weights.fill(keys))
        block.register_forward_hook(lambda *_, keys=keys: weights.drop(keys))
    weights.fill(resident)
    return weights.network


class _FlopCounter(TorchFunctionMode):
    """Counts the floating-point operations of linear layers and convolutions, and of attention, as they run."""

    layers = 0
    attention = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function in (F.linear, F.conv2d):
            weight = args[1]
            self.layers += 2 * result.numel() * weight.shape[1:].numel()
        elif function is F.scaled_dot_product_attention:
            key = args[1] if len(args) > 1 else kwargs["key"]
            self.attention += 4 * result.numel() * key.shape[-2]
        return result
