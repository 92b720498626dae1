"""The settings that a few-step model or LoRA was made for, and how files record them."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from diffloom.errors import InputError
from diffloom.options import MAX_SHIFT, MAX_SIDE, MAX_STEPS

HEADER_KEY = "diffloom"


class FewStepSettings(BaseModel, strict=True, frozen=True):
    """The settings of a preset. None leaves one to the model."""

    steps: int | None = Field(default=None, ge=1, le=MAX_STEPS)
    guidance: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    scheduler: str | None = Field(default=None, pattern=r"^[\w-]{1,60}$")
    shift: float | None = Field(default=None, ge=0.01, le=MAX_SHIFT)
    spacing: Literal["leading", "trailing", "linspace"] | None = None
    prediction_type: Literal["epsilon", "sample", "v_prediction"] | None = None
    timesteps: tuple[Annotated[int, Field(ge=0, lt=1000)], ...] | None = None
    """The exact timesteps. They apply with the preset's own scheduler, at this number of steps."""
    sigmas: tuple[Annotated[float, Field(gt=0, le=1)], ...] | None = None
    """The same for a flow model, before its shift."""
    eta: float | None = Field(default=None, ge=0, le=1)
    """How much noise the preset's own scheduler adds at each step."""
    side: int | None = Field(default=None, ge=8, le=MAX_SIDE)
    """The side of the images that the model learnt, where its config may state a larger one."""

    @property
    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    @classmethod
    def of_json(cls, stored: object, owner: str) -> "FewStepSettings":
        try:
            return cls.model_validate_json(json.dumps(stored))
        except (ValueError, RecursionError):
            raise InputError(f"{owner} is damaged; export or download it again") from None

    @classmethod
    def of_header(cls, header: Mapping[str, str], name: str) -> "FewStepSettings":
        try:
            stored = json.loads(header.get(HEADER_KEY, "{}")).get("drawing", {})
        except (ValueError, AttributeError, RecursionError):
            stored = None
        return cls.of_json(stored, f"the header of the adapter {name}")
