"""Examples without images, for an objective that makes its own."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from diffloom.assembly.model import Model
from diffloom.data.dataset import Sample
from diffloom.data.prompts import read_prompts
from diffloom.interop.trainers.datasets.files import is_dataset_file
from diffloom.io.logs import log
from diffloom.options import Prompt, parse_size
from diffloom.training.inputs.captions import check_captions
from diffloom.training.inputs.examples import Examples, Picture, Text, read_samples
from diffloom.training.settings import Settings
from diffloom.training.video import longest_video


@dataclass(frozen=True)
class _NoPicture:
    name: str

    def read(self) -> bytes:
        raise LookupError(f"{self.name} has no image")


class PromptExamples(Examples):
    """A sample gives only its caption, and by its shape a bucket."""

    noun = "prompts"

    def every_crop(self) -> Iterator[Picture]:
        return iter(())

    def every_text(self) -> Iterator[Text]:
        yield from super().every_text()
        yield self._settings.teacher.negative, None


def read_prompt_examples(model: Model, data: str, settings: Settings) -> PromptExamples:
    """Read a file of prompts as `generate` does, or else the captions of a dataset."""
    path = Path(data).expanduser()
    if path.is_file() and path.suffix.lower() not in (".zip", ".parquet") and not is_dataset_file(data):
        prompts, side = read_prompts(path), settings.resolutions[-1]
        if any(each != Prompt(each.text, size=each.size) for each in prompts):
            log.warning("of the columns in %s, only the prompts and the shapes of their sizes are used", path)
        shapes = (parse_size(each.size) if each.size else (1, 1) for each in prompts)
        samples = [
            Sample(_NoPicture(f"prompt {number}"), each.text, (width * side, height * side), f"{width}x{height}")
            for number, (each, (width, height)) in enumerate(zip(prompts, shapes, strict=True), 1)
        ]
    else:
        samples = read_samples(data, settings)[0]
    samples = [replace(each, frames=longest_video(settings) or 1) for each in samples]
    check_captions(model, samples, settings)
    return PromptExamples(samples, [], settings, model.latent_space.stride)
