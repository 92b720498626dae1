"""The generation settings that a few-step model or LoRA was distilled for."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from diffloom.errors import InputError
from diffloom.options import MAX_SHIFT, MAX_SIDE, MAX_STEPS
from diffloom.weights.training_record import read_training_record


class FewStepSettings(BaseModel, strict=True, frozen=True):
    """The generation settings of a few-step preset. A setting that is None keeps the model's default."""

    steps: int | None = Field(default=None, ge=1, le=MAX_STEPS)
    guidance: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    scheduler: str | None = Field(default=None, pattern=r"^[\w-]{1,60}$")
    shift: float | None = Field(default=None, ge=0.01, le=MAX_SHIFT)
    spacing: Literal["leading", "trailing", "linspace"] | None = None
    prediction_type: Literal["epsilon", "sample", "v_prediction"] | None = None
    timesteps: tuple[Annotated[int, Field(ge=0, lt=1000)], ...] | None = None
    """The exact timesteps to denoise at. They apply only with the preset's own scheduler and number of steps."""
    sigmas: tuple[Annotated[float, Field(gt=0, le=1)], ...] | None = None
    """The exact noise levels of a flow model, before its shift. They apply when `timesteps` would."""
    eta: float | None = Field(default=None, ge=0, le=1)
    """How much noise the preset's own scheduler adds at each step."""
    side: int | None = Field(default=None, ge=8, le=MAX_SIDE)
    """The side, in pixels, of the images that the model was trained on. Its config may state a larger one."""

    @property
    def given(self) -> dict[str, Any]:
        """The settings that are not None, by name."""
        return self.model_dump(exclude_none=True)

    @classmethod
    def of_json(cls, stored: object, origin: str) -> "FewStepSettings":
        """Validate settings that were read from JSON. `origin` names their file in the error."""
        try:
            return cls.model_validate_json(json.dumps(stored))
        except (ValueError, RecursionError):
            raise InputError(f"{origin} is damaged; export or download it again") from None

    @classmethod
    def of_header(cls, header: Mapping[str, str], name: str) -> "FewStepSettings":
        """Return the settings that `diffloom distill` recorded in a LoRA's header, or empty ones."""
        stored = read_training_record(header, name).get("drawing", {})
        return cls.of_json(stored, f"the header of the LoRA {name}")
