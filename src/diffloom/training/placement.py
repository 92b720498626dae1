"""How a training run holds each network, before the planner offloads anything."""

from diffloom.assembly.model import Model
from diffloom.assembly.plan import ComponentPlan, Plan, resident_plan
from diffloom.device.capabilities import TORCH_DTYPES
from diffloom.layers.formats.base import Quantization
from diffloom.options import LoadOptions
from diffloom.planning.hardware import Hardware
from diffloom.training.settings import Settings
from diffloom.training.trainee import trained_encoders


def resident_training_plan(model: Model, settings: Settings, hardware: Hardware) -> Plan:
    """Return the plan that the settings mean, with every weight on the device. Frozen encoders load as for drawing."""
    dtype = TORCH_DTYPES[settings.dtype]
    plan = resident_plan(model, LoadOptions(), dtype, hardware.kind, ())
    quantization = Quantization(settings.quantize) if settings.quantize else None
    trained = {each.name: ComponentPlan(dtype, keeps_packed=False) for each in trained_encoders(model, settings)}
    trained |= dict.fromkeys(
        model.denoisers, ComponentPlan(dtype, quantization, settings.keeps_packed, requantizes=False)
    )
    return Plan({**plan.components, **trained})
