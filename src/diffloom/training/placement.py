"""Choosing the dtype, quantization and kernels of each network in training, before any offloading is decided."""

from diffloom.assembly.model import Model
from diffloom.assembly.plan import ComponentPlan, Plan, resident_plan
from diffloom.device.capabilities import TORCH_DTYPES, quantized_matmuls
from diffloom.kernels import low_precision
from diffloom.kernels.measuring import choose_kernels
from diffloom.kernels.trials import operations_for
from diffloom.layers.formats.base import Quantization
from diffloom.options import LoadOptions
from diffloom.planning.hardware import Hardware
from diffloom.split.world import World
from diffloom.training.settings import Settings
from diffloom.training.trainable import trained_encoders


def choose_training_kernels(settings: Settings, world: World, earlier: str) -> None:
    """Choose a run's GPU kernels, and keep the `earlier` ones of a run that resumes. Every rank must call this.

    A deterministic run keeps torch's own, since timings differ from one machine to the next.
    """
    if settings.deterministic:
        return
    formats = [name for name in quantized_matmuls(world.device) if settings.fast and name in low_precision.CODES]
    operations = operations_for(formats, trains=True)
    choose_kernels(operations, world.device, TORCH_DTYPES[settings.dtype], world.ranks.all_gather_object, earlier)


def resident_training_plan(model: Model, settings: Settings, hardware: Hardware) -> Plan:
    """Return the plan for these settings with nothing offloaded. Frozen encoders load as they do for generation."""
    dtype = TORCH_DTYPES[settings.dtype]
    plan = resident_plan(model, LoadOptions(), dtype, hardware.kind, ())
    trained = {spec.name: ComponentPlan(dtype, keeps_packed=False) for spec in trained_encoders(model, settings)}
    native = frozenset(name for name in hardware.products if settings.fast and name in low_precision.CODES)
    denoiser = ComponentPlan(
        dtype, _quantization(settings, native), settings.keeps_packed, requantizes=False, native=native
    )
    return Plan({**plan.components, **trained, **dict.fromkeys(model.denoisers, denoiser)})


def _quantization(settings: Settings, native: frozenset[str]) -> Quantization | None:
    """Return how the frozen blocks are quantized, or None if they are not.

    `fast=true` without `quantize` prefers int8, whose rounding is finer than fp8's.
    """
    name = settings.quantize or next((option for option in ("int8", "fp8") if option in native), None)
    if name is None:
        return None
    return Quantization(name, name in native, is_compiled=settings.engine == "compile", trains=True)
