"""The listener that saves checkpoints."""

from dataclasses import dataclass

from diffloom.loras.saved import ADAPTER_NAME
from diffloom.training.events import Event, Saved, SaveDue
from diffloom.training.prepared import PreparedRun
from diffloom.training.run.checkpoints import Checkpoint
from diffloom.training.state import TrainingState


@dataclass(frozen=True)
class CheckpointWriter:
    """Saves a checkpoint when one is due, and prunes the old ones. Every rank needs one, to gather sharded weights."""

    run: PreparedRun
    state: TrainingState

    def __call__(self, event: Event) -> Saved | None:
        if not isinstance(event, SaveDue):
            return None
        self.state.save(self.run.folder.checkpoints, self.run.record, self._add_adapter)
        if self.run.world.is_main:
            self.run.folder.tidy(self.run.settings, event.step)
        return Saved(event.step)

    def _add_adapter(self, checkpoint: Checkpoint) -> None:
        if self.run.settings.trains_adapter:
            header = self.run.publication.header(self.state.step)
            weights = self.state.result_in(checkpoint)
            self.run.objective.write_adapter(self.run.trainable, weights, checkpoint.folder / ADAPTER_NAME, header)
