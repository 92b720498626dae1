"""The listener that generates samples and writes them to the run's folder."""

from dataclasses import dataclass
from typing import Any

from PIL import Image

from diffloom.assembly.arguments import a1111_guidance
from diffloom.device.memory import between_phases
from diffloom.io.hub import local_model
from diffloom.io.storage import atomically
from diffloom.media.encoding import encode_png, encode_video
from diffloom.media.videos import Video, overview
from diffloom.training.events import Event, Sampled, SamplesDue
from diffloom.training.prepared import PreparedRun
from diffloom.training.samples import SamplePrompt
from diffloom.training.state import TrainingState


@dataclass(frozen=True)
class SampleWriter:
    """Generates the sample prompts when they are due. Every rank needs one, and the main rank writes the files."""

    run: PreparedRun
    state: TrainingState

    def __call__(self, event: Event) -> Sampled | None:
        if not isinstance(event, SamplesDue):
            return None
        run = self.run
        if run.trainable.replay:
            run.trainable.replay.make_room()  # The plan has room for a step or for samples, and not for both.
        with self.state.for_evaluation(), between_phases(run.world.device):
            samples = run.sampler.generate(run.trainable, self.state.strategy, run.encodings)
        images = []
        for index, (prompt, sample) in enumerate(zip(run.sampler.prompts, samples, strict=False)):
            image = overview(sample.frames) if isinstance(sample, Video) else sample
            images.append((prompt.text, image))
            if run.world.is_main:
                self._write(index, sample, image, self._record(prompt, sample))
        return Sampled(event.step, images)

    def _write(self, index: int, sample: Image.Image | Video, image: Image.Image, record: dict[str, Any]) -> None:
        path = self.run.folder.sample_path(self.state.step, index)
        if isinstance(sample, Video):
            with atomically(path.with_suffix(".mp4")) as partial:
                partial.write_bytes(encode_video(sample, record))
        with atomically(path) as partial:
            partial.write_bytes(encode_png(image, record))

    def _record(self, prompt: SamplePrompt, sample: Image.Image | Video) -> dict[str, Any]:
        """Return the metadata from which `generate --like` makes a sample again. It names no private path."""
        run = self.run
        sampling = prompt.sampling
        name = run.model.source.choice.name
        adapter = {"path": f"{run.folder.path.resolve().name}-{self.state.step}", "scale": 1.0}
        return {
            "prompt": prompt.text,
            "seed": prompt.seed,
            "width": sample.size[0],
            "height": sample.size[1],
            "steps": sampling.steps,
            "guidance": sampling.guidance,
            "a1111": a1111_guidance(run.model, sampling),
            "negative": prompt.negative or None,
            **({"frames": sampling.frames, "fps": sampling.fps} if isinstance(sample, Video) else {}),
            "model": run.publication.own_name if local_model(name) else name,
            "adapters": [adapter] if run.settings.trains_adapter and self.state.step else [],
            "scheduler": run.sampler.preset.scheduler or type(run.sampler.scheduler()).__name__,
            **{key: value for key, value in run.sampler.preset.given.items() if key in ("shift", "spacing")},
            "clip_skip": run.settings.clip_skip,
            "dtype": run.settings.dtype,
            "training_step": self.state.step,
        }
