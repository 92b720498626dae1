"""The settings of `objective=distillation`, which `diffloom distill` runs."""

# ruff: noqa: RUF012 - pydantic copies mutable defaults.

from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, model_validator

from diffloom.errors import InputError
from diffloom.loras.choice import AdapterChoice
from diffloom.training.sections import Section, Setting
from diffloom.training.settings import Settings


class Student(Section):
    """The few-step model that is being trained."""

    steps: Annotated[int, Setting("Denoising steps of the distilled model", ge=1, le=8, fixed=True)] = 4
    shift: Annotated[
        float | None,
        Setting("A flow model's shift for its few steps", unset="the model's", ge=0.01, le=100, fixed=True),
    ] = None
    warmup: Annotated[
        int | None,
        Setting("Training steps in which the first step only imitates the teacher", unset="steps / 4, up to 750", ge=0),
    ] = None


class Teacher(Section):
    """The frozen model that the student learns from."""

    guidance: Annotated[
        float | None, Setting("The guidance to distil", unset="the pipeline's; less under 4 steps", ge=0)
    ] = None
    negative: Annotated[str, Setting("The teacher's negative prompt")] = ""
    adapters: Annotated[list[str], Setting("LoRAs that the result includes, as --lora", is_private=True)] = []
    anchor: Annotated[float, Setting("Ties the first step to the teacher's, which keeps variety", ge=0)] = 0.15
    unbiased_merge: Annotated[bool, Setting("Merge the teacher's LoRAs with unbiased rounding", fixed=True)] = True


class Critic(Section):
    """The second LoRA, which learns to denoise what the student generates."""

    updates: Annotated[int, Setting("Critic updates for each student update", ge=1, le=100)] = 1
    lr_ratio: Annotated[float, Setting("The critic's learning rate, as a multiple", gt=0)] = 1.0


class DistillationSettings(Settings):
    """The settings of a run that distils a model to a few steps."""

    command = "diffloom distill"
    lora_key = "teacher.adapters"
    unused = (
        "helper_adapter",
        "lora.text_encoder*",
        "lora.*dropout",
        "lora.factor",
        "data.crop*",
        "data.flip",
        "data.references",
        "data.masks",
        "prior.*",
        "validation.*",
        "sample.steps",
        "sample.guidance",
        "sample.negative",
    )
    kept_on_resuming = (
        *Settings.kept_on_resuming,
        "steps",
        "lr",
        "batch_size",
        "lora.rank",
        "lora.targets",
        "data.trigger",
        "schedule.name",
        "student.warmup",
        "teacher.guidance",
        "teacher.anchor",
        "teacher.unbiased_merge",
        "critic.updates",
    )

    student: Student = Field(default_factory=Student)
    teacher: Teacher = Field(default_factory=Teacher)
    critic: Critic = Field(default_factory=Critic)

    @model_validator(mode="after")
    def _check_lora(self) -> Self:
        if self.teacher.adapters and self.lora.init:
            raise InputError.about(
                "a LoRA from an earlier distillation already includes $lora, so starting from one with lora.init "
                "would add it twice; leave out one of the two"
            )
        if self.method != "lora":
            raise InputError("distilling trains a plain LoRA; leave out method")
        return self

    @property
    def merged_adapters(self) -> list[AdapterChoice]:
        choices = list(map(AdapterChoice.parse, self.teacher.adapters))
        return choices if self.teacher.unbiased_merge else [replace(choice, version=1) for choice in choices]


SETTINGS = DistillationSettings
