"""A dataset as a list of checked samples. Only this index is held in memory, never the images."""

import hashlib
import os
import unicodedata
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from PIL import Image

from diffloom.data import videos as clips
from diffloom.data.buckets import BucketGrid, Crop, bucket_of
from diffloom.data.files import File, find_dataset, list_files
from diffloom.data.images import BadImageError, checked_size, decode_image, have_one_shape
from diffloom.data.layouts import MAX_CAPTION_BYTES, Entry, Findings, Reading, find_entries, find_images
from diffloom.data.pairs import Partners, reference_folder
from diffloom.errors import DiffloomError, InputError, some_of
from diffloom.interop.trainers.datasets import subsets
from diffloom.interop.trainers.datasets.buckets import Bucketing
from diffloom.interop.trainers.datasets.files import is_dataset_file
from diffloom.interop.trainers.datasets.frames import Cutting
from diffloom.io.logs import log
from diffloom.io.storage import remembered_sha256

_IMAGES_AT_ONCE, _BYTES_AT_ONCE = 16, 64 << 20


class Stored(Protocol):
    @property
    def name(self) -> str: ...

    def read(self) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Sample:
    """An image and its caption travel as one record, so they cannot be mixed up."""

    stored: Stored
    caption: str
    size: tuple[int, int]
    digest: str
    repeats: int = 1
    reference: "Sample | None" = None
    """The image from which an edit makes this one."""
    mask: "Sample | None" = None
    lines: tuple[str, ...] = ()
    """Those of the caption, if it had several."""
    channel: str = "any"
    """Of a mask, where its weights are: `red`, `alpha`, or `any` that it has."""
    resolutions: tuple[int, ...] = ()
    """Those of the run's resolutions that are for this image, if not all are."""
    frames: int = 1
    playback: clips.Playback | None = None
    """Of a video, how its `frames` are taken."""
    starts: tuple[int, ...] = (0,)
    """Of a video, the first frame of each window."""
    cuts: tuple[clips.Playback, ...] = ()
    """Of a video in another trainer's dataset file, the windows that take the place of those."""
    bucketing: Bucketing | None = None
    """How another trainer's dataset file wants it scaled."""

    @property
    def name(self) -> str:
        return self.stored.name

    def windows(self) -> list["Sample"]:
        """Return a sample for each window of a video. A still has one."""
        if self.cuts:
            return [replace(self, playback=cut, frames=len(cut.times), cuts=()) for cut in self.cuts]
        return [replace(self, starts=(start,)) for start in self.starts]

    def crop(self, resolution: int, grid: BucketGrid, position: float = 0.5, flip: bool = False) -> Crop:
        """Return the window in which it is trained on. `position` runs from 0 to 1 along the side that sticks out."""
        shape = {"keeps_shape": grid.keeps_shape, "enlarges": grid.enlarges}
        if not self.bucketing:
            return Crop.at(self.size, bucket_of(*self.size, resolution, grid.stride, **shape), position, flip)
        if self.playback and self.bucketing.trainer == "musubi":  # It heeds those two options only for images.
            shape = dict.fromkeys(shape, True)
        return self.bucketing.crop(self.size, resolution, grid.multiple, position, flip, **shape)

    def image(self, decode: Callable[[bytes], Image.Image] = decode_image) -> Image.Image:
        """Return the image, or a clip's first frame."""
        if self.playback:
            return next(self.images())
        content = self.stored.read()
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise DiffloomError(f"{self.name} changed while it was being read; start again")
        try:
            return decode(content)
        except BadImageError as error:
            raise InputError(f"{self.name} {error}") from None

    def images(self) -> Iterator[Image.Image]:
        """Return the frames of a video's first window, or the one image."""
        if not (self.playback and isinstance(self.stored, File)):
            return iter([self.image()])
        if remembered_sha256(Path(self.stored.path)) != self.digest:
            raise DiffloomError(f"{self.name} changed while it was being read; start again")
        return clips.window(self.stored, self.playback, self.starts[0], self.frames)


def scan_dataset(name: str, reading: Reading) -> tuple[list[Sample], Findings]:
    """Decode every image, and collect all that is wrong. A dataset without a usable image is refused."""
    findings = Findings()
    samples: list[Sample] = []
    short: list[str] = []
    entries = (subsets.find_entries if reading.folders or is_dataset_file(name) else find_entries)(
        name, reading, findings
    )
    if not reading.display:
        entries = (each for each in entries if not each.image.name.lower().endswith(clips.RARER_SUFFIXES))
    if reading.references:
        entries = _with_references(entries, name, reading.references, findings)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for batch in _batches(entries, findings):
            # Reading stays in order, which Parquet needs. Decoding is what takes the time.
            results = pool.map(lambda pair: _check(pair[0], pair[1], reading), batch)
            for (entry, _), result in zip(batch, results, strict=True):
                if isinstance(result, Sample):
                    samples.append(result)
                elif result:
                    findings.problems.append(result)
                else:
                    short.append(entry.image.name)
    if short:
        message = f"{len(short)} video(s) have fewer frames than target_frames asks for: {some_of(short)}"
        (findings.notes if samples else findings.problems).append(f"{message}; musubi-tuner leaves those out too")
    if not samples and findings.problems:
        raise InputError(f"the dataset {name} has no usable image:{_listing(findings.problems)}")
    if not samples:
        kinds = "MP4, JPEG or PNG" if reading.frames else "JPEG or PNG"
        raise InputError(f"the dataset {name} is empty: it holds no images; give a folder of {kinds} files")
    if reading.masks and (whole := [sample.name for sample in samples if not sample.mask]):
        if len(whole) == len(samples):
            raise InputError(
                f"data.masks is set, but {name} has no masks; name them as in fox_mask.png or masks/fox.png"
            )
        findings.notes.append(
            f"{len(whole)} image(s) have no mask, so all their pixels count in the loss: {some_of(whole)}"
        )
    if unlike := [
        each.name for each in samples if each.reference and not have_one_shape(each.size, each.reference.size)
    ]:
        findings.notes.append(
            f"the references of {some_of(unlike)} differ in shape from their images, and are cropped at the centre"
        )
    if reading.shared_caption is None and (bare := [sample.name for sample in samples if not sample.caption]):
        findings.notes.append(
            f"{len(bare)} of {len(samples)} images have no caption, or an empty one: {some_of(bare, 20)}; "
            "`diffloom caption` can write them"
        )
    return samples, findings


def read_dataset(name: str, reading: Reading, *, skip_bad: bool = False) -> list[Sample]:
    samples, findings = scan_dataset(name, reading)
    if (problems := findings.problems) and not skip_bad:
        raise InputError(
            f"the dataset {name} has {len(problems)} problem(s); mend them, or set data.skip_bad=true:"
            + _listing(problems)
        )
    if problems:
        log.warning("skipping what cannot be used in %s:%s", name, _listing(problems))
    if strays := findings.stray_captions:
        log.warning("%s: %d caption(s) have no image: %s", name, len(strays), some_of(strays))
    for line in findings.information:
        log.info("%s: %s", name, line)
    for note in findings.notes:
        log.warning("%s: %s", name, note)
    return samples


def _with_references(entries: Iterator[Entry], dataset: str, references: str, findings: Findings) -> Iterator[Entry]:
    folder = reference_folder(find_dataset(dataset), references)
    listed = list(entries) if folder else []
    files = find_images(list_files(folder, findings.problems), (), findings) if folder else ()
    partners = Partners(files, numbered_after=[each.image.name for each in listed], prefers_own_name=True)
    for entry in listed or entries:
        try:
            if reference := entry.reference or partners.of(entry.image.name):
                yield replace(entry, reference=reference)
            else:
                where = folder or f"{references!r}, which is not a folder"
                raise InputError(f"{entry.image.name} has no reference in {where}")
        except InputError as error:
            findings.problems.append(str(error))


def _listing(problems: list[str]) -> str:
    return "".join(f"\n  {problem}" for problem in problems)


def _batches(entries: Iterator[Entry], findings: Findings) -> Iterator[list[tuple[Entry, list[bytes]]]]:
    """Yield each entry with the contents of its image, reference and mask."""
    batch: list[tuple[Entry, list[bytes]]] = []
    for entry in entries:
        try:
            image = None if entry.image.name.lower().endswith(clips.SUFFIXES) else entry.image  # A clip is streamed.
            batch.append((entry, [each.read() if each else b"" for each in (image, entry.reference, entry.mask)]))
        except InputError as error:
            findings.problems.append(str(error))
        if len(batch) == _IMAGES_AT_ONCE or sum(sum(map(len, contents)) for _, contents in batch) > _BYTES_AT_ONCE:
            yield batch
            batch.clear()
    yield batch


def _check(entry: Entry, contents: list[bytes], reading: Reading) -> Sample | str | None:
    """Return a sample, or what is wrong with it. None is for a video that its trainer would leave out."""
    name, caption = (entry.image.name, entry.caption if reading.shared_caption is None else reading.shared_caption)
    written = entry.lines if entry.lines and reading.shared_caption is None else caption.split("\n")
    caption, lines = _tidied(caption), tuple(filter(None, map(_tidied, written)))
    try:
        if len(caption.encode()) > MAX_CAPTION_BYTES:
            return f"{name} has a caption of more than {MAX_CAPTION_BYTES:,} bytes"
        is_video_file = reading.frames and clips.is_video_file(entry.image, display=reading.display)
        sample = (
            _checked_clip(entry.image, entry.cutting, reading) if is_video_file else _checked(entry.image, contents[0])
        )
        reference, mask = (
            _checked(each, content) if each else None
            for each, content in zip((entry.reference, entry.mask), contents[1:], strict=True)
        )
    except _TooShortError:
        return None
    except UnicodeEncodeError:
        return f"{name} has a caption with a character that is not valid Unicode"
    except InputError as error:
        return str(error)
    if mask and not have_one_shape(mask.size, sample.size):
        return "{} is {}x{}, but its mask is {}x{}".format(name, *sample.size, *mask.size)
    mask = mask and replace(mask, channel=entry.mask_channel)
    own = {"repeats": entry.repeats, "resolutions": entry.resolutions, "lines": lines * (len(lines) > 1)}
    sample = replace(sample, bucketing=entry.bucketing if reading.follows_trainer else None)
    return replace(sample, caption=caption, reference=reference, mask=mask, **own)  # type: ignore[arg-type]


def _tidied(caption: str) -> str:
    return unicodedata.normalize("NFC", " ".join(caption.replace("\ufeff", "").split()))


class _TooShortError(Exception):
    """A video gives none of the windows that its dataset file asks for."""


def _checked_clip(file: Any, cutting: Cutting | None, reading: Reading) -> Sample:
    if cutting:
        size, cuts = cutting.cuts(file, reading.frames, reading.fps, reading.windows)
        if not cuts:
            raise _TooShortError
        longest = max(cuts, key=lambda cut: len(cut.times))
        digest = remembered_sha256(Path(file.path))
        return Sample(file, "", size, digest, frames=len(longest.times), playback=longest, cuts=tuple(cuts))
    playback = clips.Playback(reading.fps, reading.display)
    size, frames = clips.measure(file, playback, reading.frames)
    starts = clips.window_starts(file, reading.fps, frames, reading.windows)
    return Sample(file, "", size, remembered_sha256(Path(file.path)), frames=frames, playback=playback, starts=starts)


def _checked(stored: Stored, content: bytes) -> Sample:
    try:
        return Sample(stored, "", checked_size(content), hashlib.sha256(content).hexdigest())
    except BadImageError as error:
        raise InputError(f"{stored.name} {error}") from None
