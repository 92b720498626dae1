"""Examples that have a prompt but no image, for an objective that generates its own images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from diffloom.assembly.model import Model
from diffloom.data.dataset import Sample
from diffloom.data.prompts import read_prompts
from diffloom.interop.trainers.datasets.files import is_dataset_file
from diffloom.io.logs import log
from diffloom.options import Prompt, parse_size
from diffloom.training.inputs.captions import check_captions
from diffloom.training.inputs.examples import Cropped, Examples, Text, read_samples
from diffloom.training.settings import Settings
from diffloom.training.video import longest_video


@dataclass(frozen=True)
class _NoImage:
    """Stands in for the file of a sample that is only a prompt."""

    name: str

    def read(self) -> bytes:
        raise LookupError(f"{self.name} has no image")


class PromptExamples(Examples):
    """Examples of which only the captions and the shapes are used."""

    noun = "prompts"
    other_texts: Sequence[str] = ()
    """Further texts that the objective needs encoded, such as a negative prompt."""

    def every_crop(self) -> Iterator[Cropped]:
        return iter(())

    def every_text(self) -> Iterator[Text]:
        yield from super().every_text()
        yield from ((text, None) for text in self.other_texts)


def read_prompt_examples(
    model: Model, data: str, settings: Settings, other_texts: Sequence[str] = ()
) -> PromptExamples:
    """Read a file of prompts as `generate` does, or else the captions of a dataset."""
    path = Path(data).expanduser()
    if path.is_file() and path.suffix.lower() not in (".zip", ".parquet") and not is_dataset_file(data):
        prompts = read_prompts(path)
        side = settings.resolutions[-1]
        if any(prompt != Prompt(prompt.text, size=prompt.size) for prompt in prompts):
            log.warning("only the prompts and the aspect ratios in %s are used; its other columns are ignored", path)
        shapes = (parse_size(prompt.size) if prompt.size else (1, 1) for prompt in prompts)
        samples = [
            Sample(_NoImage(f"prompt {number}"), prompt.text, (width * side, height * side), f"{width}x{height}")
            for number, (prompt, (width, height)) in enumerate(zip(prompts, shapes, strict=True), 1)
        ]
    else:
        samples = read_samples(data, settings)[0]
    samples = [replace(sample, frames=longest_video(settings) or 1) for sample in samples]
    check_captions(model, samples, settings)
    examples = PromptExamples(samples, [], settings, model.latent_space.stride)
    examples.other_texts = other_texts
    return examples
