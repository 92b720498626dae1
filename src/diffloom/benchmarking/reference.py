"""Measuring each benchmarked implementation's error and FLOPs, by repeating one denoiser call in higher precision."""

import inspect
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from diffloom.assembly.model import Model
from diffloom.baseline.stock import StockWeights
from diffloom.benchmarking.options import Case
from diffloom.device.capabilities import choose_device
from diffloom.device.memory import HOST
from diffloom.runtime.hollow import Hollow
from diffloom.runtime.stock import Network

_RECORDED_CALL = "denoiser_call.pt"


def _prediction_of(output: Any) -> list[Tensor]:
    """Return the tensors that a denoiser predicts. Some have one for each batch entry, or for each stream."""
    return [leaf for leaf in tree_leaves(output[:]) if isinstance(leaf, Tensor)]


def _is_plain(arguments: object) -> bool:
    """Return whether a call's arguments are only tensors and simple values, and no objects such as a cache."""
    return all(isinstance(leaf, Tensor | int | float | str | None) for leaf in tree_leaves(arguments))


class Recorder:
    """A forward hook that counts a denoiser's calls, and records the inputs and output of the last one before `stop`.

    It follows the first instance of `denoiser_class` that runs. If the calls share an object such as a cache, the first
    one is kept, since the later ones depend on it.

    The commands hand out no networks, so a hook on all modules finds the denoiser. That hook is gone before any of the
    denoiser's blocks runs, and so is never compiled.
    """

    def __init__(self, denoiser_class: Any, *, only_first_call: bool) -> None:
        self.calls = 0
        self._class = denoiser_class
        self._only_first_call = only_first_call
        self._call: dict[str, Any] | None = None
        self._hook = register_module_forward_pre_hook(self._find)

    def _find(self, module: nn.Module, args: object) -> None:
        if not isinstance(module, self._class):
            return
        weight = next(module.parameters())
        if not (weight.is_meta or isinstance(weight, Hollow)):  # The planner and trial calls run one without weights.
            self._hook.remove()
            self._hook = module.register_forward_hook(self._keep, with_kwargs=True)

    def _keep(self, module: nn.Module, args: object, kwargs: dict[str, object], output: object) -> None:
        if self._call is None or _is_plain((args, kwargs)):
            call = {"args": args, "kwargs": self._stock_keywords(kwargs), "prediction": _prediction_of(output)}
            self._call = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), call)
        self.calls += 1
        if self._only_first_call:
            self.stop()

    def _stock_keywords(self, kwargs: dict[str, object]) -> dict[str, object]:
        """Leave out the keywords that only a family's own version of `forward` takes."""
        taken = inspect.signature(self._class.forward).parameters
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in taken.values())
        return {name: value for name, value in kwargs.items() if takes_any or name in taken}

    def stop(self) -> None:
        self._hook.remove()

    def save(self, folder: Path) -> None:
        """Save the recorded denoiser call's arguments and prediction as a file in `folder`."""
        folder.mkdir(exist_ok=True)
        torch.save(tree_map_only(Tensor, Tensor.cpu, self._call), folder / _RECORDED_CALL)


def check_calls(case: Case, folders: Mapping[str, Path]) -> dict[str, tuple[float | None, int]]:
    """Repeat each implementation's recorded denoiser call in higher precision, and return its error and FLOPs.

    The error is relative, and None if it is not finite.
    """
    device = choose_device(case.device)
    wide = torch.float64 if case.dtype == "fp32" else torch.float32
    model = Model.open(case.model)
    denoiser = _streamed_denoiser(model, wide, device)
    helpers = {name: model.load_helper(name) for name in model.source.components if name not in model.source.networks}
    model.family.pipelines.mend_stock(model.pipeline_of(helpers | {model.family.denoiser.name: denoiser}))

    def widened(tensor: Tensor) -> Tensor:
        return tensor.to(device, wide if tensor.is_floating_point() else tensor.dtype)

    checked = {}
    for side, folder in folders.items():
        recorded = torch.load(folder / _RECORDED_CALL, HOST, weights_only=False)  # Only this user can write there.
        call = tree_map_only(Tensor, widened, recorded)
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False), _FlopCounter() as counter:
            expected = _prediction_of(denoiser(*call["args"], **call["kwargs"]))
        flops = counter.layers + counter.attention
        if case.part == "train":  # Going backward, a frozen layer computes one gradient, and attention computes two.
            flops += counter.layers + 2 * counter.attention
        checked[side] = _relative_error(call["prediction"], expected), flops
    return checked


def _relative_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float | None:
    """Return a prediction's relative error. It may lack the leading tokens, such as the text's, that no one reads."""
    pairs = [(part, whole[:, -part.shape[1] :]) for part, whole in zip(found, expected, strict=True)]
    distance = math.hypot(*((part - exact).norm() for part, exact in pairs))
    size = math.hypot(*(exact.norm() for _, exact in pairs))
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
        if function in (F.linear, F.conv2d, F.conv3d):
            weight = args[1]
            self.layers += 2 * result.numel() * weight.shape[1:].numel()
        elif function is F.scaled_dot_product_attention:
            key = args[1] if len(args) > 1 else kwargs["key"]
            self.attention += 4 * result.numel() * key.shape[-2]
        return result
