"""The `caption` command, which writes a folder's missing captions batch by batch, so that stopping loses nothing."""

from pathlib import Path
from typing import Annotated, Any, Literal

from diffloom.io.hub import local_path
from diffloom.io.logs import log, progress_bar
from diffloom.io.storage import key_of
from diffloom.options import DTYPES, AsText, Prompt
from diffloom.runtime.importing import import_name
from diffloom.schema import Job, Option

# This model follows instructions well, has the Apache licence, and fits an 8 GB GPU.
DEFAULT_MODEL = "Qwen/Qwen3-VL-2B-Instruct"
DEFAULT_PROMPT = (
    "Write a caption of one or two sentences. Say what is shown, where, and in what style. "
    "Begin with the subject itself."
)
_VIDEO_PROMPT = "These are frames of one video clip, in their order. Describe the clip as a whole, with its motion. "
_FRAME_SIDE = 512
# Without a limit, some models would turn a large photo into thousands of tokens.
_IMAGE_SIDE = 1024


class CaptionJob(Job):
    """A request to caption the images and videos in the folder `data`."""

    kind: Literal["caption"] = "caption"
    data: str
    model: Annotated[str, Option("A vision-language model's Hub id or folder.", metavar="MODEL")] = DEFAULT_MODEL
    prompt: Annotated[
        str,
        Option('What to ask, such as "Describe everything but the style."', metavar="TEXT", unset="a short caption"),
    ] = DEFAULT_PROMPT
    trigger: Annotated[str | None, Option("A word to put before each new caption.", metavar="WORD")] = None
    overwrite: Annotated[bool, Option("Replace the captions that exist.")] = False
    batch_size: Annotated[int, Option("How many files to caption at once.", ge=1, le=256)] = 4
    max_tokens: Annotated[int, Option("The maximum length of a caption, in tokens.", ge=1, le=2048)] = 128
    resolution: Annotated[
        int | None, Option("The longest side at which the model sees an image.", ge=64, le=4096, unset="the model's")
    ] = None
    device: Annotated[AsText, Option("auto, cpu, cuda, xpu, mps, npu, ...")] = "auto"
    dtype: Annotated[AsText, Option("The precision to compute in.", choices=DTYPES)] = "auto"


def run_captioning(job: CaptionJob) -> dict[str, Any]:
    """Write the captions, and return them by their files' paths, with the number kept and any problems."""
    from diffloom.captioning.folder import CaptionFolder, read_images
    from diffloom.data.videos import has_video_suffix

    Prompt(job.prompt, job.trigger)  # This checks their length and their characters.
    local_path(job.model)  # This refuses a path that does not exist.
    key = key_of(job.model, job.prompt, job.trigger)
    folder = CaptionFolder(Path(job.data).expanduser(), key, overwrite=job.overwrite)
    written = {}
    if folder.wanted:
        captioner = import_name("diffloom.captioning.captioner:Captioner")(job.model, job.device, job.dtype)
    with progress_bar("captioning", len(folder.wanted), shown=bool(folder.wanted), unit="file") as bar:
        for files in folder.batches(job.batch_size):
            is_video = has_video_suffix(files[0].name)
            side = job.resolution or (_FRAME_SIDE if is_video else None)
            prompt = _VIDEO_PROMPT + job.prompt if is_video else job.prompt
            batch = {}
            for file in files:
                with folder.findings.recording_problems():
                    batch[file] = (read_images(file, side or _IMAGE_SIDE), prompt)
            answers = captioner.describe([*batch.values()], job.max_tokens, side) if batch else []
            for file, answer in zip(batch, answers, strict=True):
                text = f"{' '.join(job.trigger.split())}, {answer}" if job.trigger else answer
                if not answer:
                    folder.findings.problems.append(f"the model said nothing about {file.name}; try another prompt")
                elif path := folder.write(file, text):
                    written[str(path)] = text
            bar.update(len(files))
    folder.finish()
    for problem in folder.findings.problems:
        log.warning("%s", problem)
    return {"captions": written, "kept": folder.kept, "problems": folder.findings.problems}
