"""An objective with a second learner, which makes the same update first, and so must end as the result does."""

from diffloom.training.adapters import RESULT
from diffloom.training.objectives.denoising import Denoising


class WithTwin(Denoising):
    @classmethod
    def learners(cls, settings):
        return {RESULT: 1.0, "twin": 1.0}

    def updates(self, examples, step):
        return [(learner, examples.of_step(step)) for learner in ("twin", RESULT)]


OBJECTIVE = WithTwin
