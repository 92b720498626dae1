"""The settings that a few-step adapter was made for, as its header records them."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from diffloom.errors import InputError
from diffloom.options import MAX_SHIFT, MAX_STEPS


class DrawingSettings(BaseModel, strict=True, frozen=True):
    """The fields are options of `generate`. None leaves one to the model."""

    steps: int | None = Field(default=None, ge=1, le=MAX_STEPS)
    guidance: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    scheduler: str | None = Field(default=None, pattern=r"^[\w-]{1,60}$")
    shift: float | None = Field(default=None, ge=0.01, le=MAX_SHIFT)

    @property
    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    @classmethod
    def of_header(cls, header: Mapping[str, str], name: str) -> "DrawingSettings":
        try:
            return cls.model_validate(json.loads(header.get("diffloom", "{}")).get("drawing", {}))
        except (ValidationError, ValueError, AttributeError, RecursionError):
            raise InputError(f"the header of the adapter {name} is damaged; export or download it again") from None
