"""A dataset as a list of checked samples. Only this index is held in memory, never the images."""

import hashlib
import os
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from PIL import Image

from diffloom.core.errors import DiffloomError, InputError, some_of
from diffloom.core.logs import log
from diffloom.data import kohya
from diffloom.data.images import BadImageError, checked_size, decode_image
from diffloom.data.layouts import MAX_CAPTION_BYTES, Entry, Findings, Reading, find_entries

_IMAGES_AT_ONCE, _BYTES_AT_ONCE = 16, 64 << 20


class Stored(Protocol):
    @property
    def name(self) -> str: ...

    def read(self) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Sample:
    """A picture and its caption travel as one record, so they cannot be mixed up."""

    stored: Stored
    caption: str
    size: tuple[int, int]
    digest: str
    repeats: int = 1

    @property
    def name(self) -> str:
        return self.stored.name

    def image(self) -> Image.Image:
        content = self.stored.read()
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise DiffloomError(f"{self.name} changed while it was being read; start again")
        try:
            return decode_image(content)
        except BadImageError as error:
            raise InputError(f"{self.name} {error}") from None


def scan_dataset(name: str, reading: Reading) -> tuple[list[Sample], Findings]:
    """Decode every image, and collect all that is wrong. A dataset without a usable image is refused."""
    findings, samples = Findings(), []
    entries = (kohya.find_entries if kohya.is_dataset_file(name) else find_entries)(name, reading, findings)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for batch in _batches(entries, findings):
            # Reading stays in order, which Parquet needs. Decoding is what takes the time.
            for result in pool.map(lambda pair: _check(pair[0], pair[1], reading), batch):
                if isinstance(result, Sample):
                    samples.append(result)
                else:
                    findings.problems.append(result)
    if not samples and findings.problems:
        raise InputError(f"the dataset {name} has no usable image:{_listing(findings.problems)}")
    if not samples:
        raise InputError(f"the dataset {name} is empty: it holds no images; give a folder of JPEG or PNG files")
    if reading.shared_caption is None and (bare := [sample.name for sample in samples if not sample.caption]):
        findings.notes.append(
            f"{len(bare)} of {len(samples)} images have no caption, or an empty one: {some_of(bare, 20)}"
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
    for note in findings.notes:
        log.warning("%s: %s", name, note)
    return samples


def _listing(problems: list[str]) -> str:
    return "".join(f"\n  {problem}" for problem in problems)


def _batches(entries: Iterator[Entry], findings: Findings) -> Iterator[list[tuple[Entry, bytes]]]:
    batch: list[tuple[Entry, bytes]] = []
    for entry in entries:
        try:
            batch.append((entry, entry.image.read()))
        except InputError as error:
            findings.problems.append(str(error))
        if len(batch) == _IMAGES_AT_ONCE or sum(len(content) for _, content in batch) > _BYTES_AT_ONCE:
            yield batch
            batch.clear()
    yield batch


def _check(entry: Entry, content: bytes, reading: Reading) -> Sample | str:
    """A sample, or what is wrong with it."""
    name, caption = (entry.image.name, entry.caption if reading.shared_caption is None else reading.shared_caption)
    caption = unicodedata.normalize("NFC", " ".join(caption.replace("\ufeff", "").split()))
    try:
        if len(caption.encode()) > MAX_CAPTION_BYTES:
            return f"{name} has a caption of more than {MAX_CAPTION_BYTES:,} bytes"
        return Sample(entry.image, caption, checked_size(content), hashlib.sha256(content).hexdigest(), entry.repeats)
    except UnicodeEncodeError:
        return f"{name} has a caption with a broken character"
    except BadImageError as error:
        return f"{name} {error}"
