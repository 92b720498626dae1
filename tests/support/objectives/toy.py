"""The denoising loss times a factor. This one file is all that `objective=toy toy.factor=2` needs."""

from typing import Annotated

from diffloom.training.objectives.denoising import Denoising
from diffloom.training.objectives.denoising_settings import DenoisingSettings
from diffloom.training.sections import Section, Setting


class Toy(Section):
    factor: Annotated[float, Setting("Multiplies the loss", gt=0, fixed=True)] = 1.0
    note: Annotated[str, Setting("Any text")] = ""


class ToySettings(DenoisingSettings):
    toy: Toy = Toy()


class Scaled(Denoising):
    settings_class = ToySettings

    def losses(self, learner, examples, trainable, encodings):
        return self.settings.toy.factor * super().losses(learner, examples, trainable, encodings)


OBJECTIVE = Scaled
