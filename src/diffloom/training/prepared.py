"""Everything that a run needs for its steps, built and checked before any weight is loaded."""

from diffloom.assembly.model import Model
from diffloom.assembly.plan import Plan
from diffloom.io.storage import key_of, remembered_sha256
from diffloom.loras.choice import AdapterChoice
from diffloom.split.world import World
from diffloom.training.inputs.encodings import Encodings
from diffloom.training.inputs.examples import Examples
from diffloom.training.objective import objective_class
from diffloom.training.run.folder import RunFolder
from diffloom.training.run.publishing import Publication
from diffloom.training.samples import Sampler
from diffloom.training.settings import Settings
from diffloom.training.stored_runs import RunRecord
from diffloom.training.video import needs_first_frames
from diffloom.weights.adapters import adapter_file


class PreparedRun:
    """The parts of a run that the trainer and its listeners share. Building them checks the input only."""

    def __init__(
        self,
        model: Model,
        examples: Examples,
        folder: RunFolder,
        settings: Settings,
        planned: Settings,
        plan: Plan,
        world: World,
    ) -> None:
        """Build the run's objective, networks, encoding cache and sample generator, without loading weights.

        `planned` is `settings` with `gradient_checkpointing`, `offload` and `engine` chosen for this machine. Those
        choices are not recorded, so that the config suits other machines.
        """
        self.model = model
        self.examples = examples
        self.folder = folder
        self.settings = settings
        self.world = world
        self.objective = objective_class(settings)(model, settings)
        sources = examples.sample_sources(are_first_frames=needs_first_frames(model))
        self.sampler = Sampler(model, settings, world, plan, sources)
        self.trainable = self.objective.trainable_model(planned, plan, world.device)
        frozen = [encoder for encoder in model.family.text_encoders if encoder not in self.trainable.encoders]
        self.encodings = Encodings(model, frozen, settings, world, plan, self.trainable.merged)
        self.publication = Publication(model, settings, folder.path, len(examples.samples), examples.noun)
        fingerprints = _fingerprints(model, settings)
        self.record = RunRecord(settings=settings.flat(), model=fingerprints, data=examples.fingerprint)


def _fingerprints(model: Model, settings: Settings) -> dict[str, str]:
    """Return a hash of each model component and each LoRA that the run builds on, to detect changes on resuming.

    Checkpoints store the dictionary's keys, so those must not be renamed.
    """
    companions = [name for encoder in model.family.text_encoders for name in encoder.companions]
    frozen = (name for name in (*model.family.required, *companions) if name not in model.denoisers)
    keys = {name: model.fingerprint(name) for name in frozen}
    if settings.lora.init:
        keys["starting adapter"] = remembered_sha256(adapter_file(AdapterChoice.parse(settings.lora.init).path))
    helpers = [AdapterChoice.parse(settings.helper_adapter)] if settings.helper_adapter else []
    keys["helper adapter"] = key_of(model.adapters_identity(helpers))
    keys["adapters from --lora"] = key_of(model.adapters_identity(settings.merged_adapters))
    return keys | {name: model.fingerprint(name, weights=settings.method != "scratch") for name in model.denoisers}
