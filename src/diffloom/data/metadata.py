"""Captions from `metadata.jsonl`, `.csv` or `.parquet`, matched with the files that a dataset has."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote

from diffloom.data import parquet, tables
from diffloom.data.columns import FILE_COLUMNS, caption_column, caption_of, is_named_like_a_caption, text_columns
from diffloom.data.files import File
from diffloom.errors import InputError
from diffloom.io.text import decode

SUFFIXES = (*tables.SUFFIXES, ".parquet")


def is_metadata(file: File) -> bool:
    stem, suffix = posixpath.splitext(posixpath.basename(file.name).lower())
    return stem == "metadata" and suffix in SUFFIXES and suffix != ".json"


@dataclass
class Metadata:
    captions: dict[File, str] = field(default_factory=dict)
    companions: set[File] = field(default_factory=set)
    """Masks and conditioning images, which other `*_file_name` columns point to."""
    masks: dict[File, File] = field(default_factory=dict)
    references: dict[File, File] = field(default_factory=dict)


class _Finder:
    """Paths are looked up among the dataset's own files, and so can never lead outside it."""

    def __init__(self, images: Sequence[File]) -> None:
        self._exact = {file.name: file for file in images}
        self._loose: dict[str, list[File]] = defaultdict(list)
        for file in images:
            self._loose[_loosely(file.name)].append(file)

    def find(self, folder: str, written: str) -> File:
        path = written.strip().strip('"').removeprefix("file://").replace("\\", "/")
        is_absolute = re.match(r"/|[A-Za-z]:/|~/", path)
        if is_absolute:  # As on the machine that wrote it: only its end can still be right.
            parts = posixpath.normpath(path).split("/")
            names = [posixpath.join(folder, *parts[start:]) for start in range(1, len(parts))]
        else:
            names = [posixpath.normpath(posixpath.join(folder, each)) for each in (path, unquote(path))]
            if names[0].partition("/")[0] == "..":
                raise InputError(f"{written!r} points outside the dataset")
            names.append(posixpath.normpath(path))
        for name in names:
            matches = [self._exact[name]] if name in self._exact else self._loose.get(_loosely(name), [])
            if len(matches) > 1:
                raise InputError(f"{written!r} could be {' or '.join(file.name for file in matches)}")
            if matches:
                return matches[0]
        raise InputError(f"{written!r} " + ("points outside the dataset" if is_absolute else "is not among its images"))


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def read_metadata(
    sheets: Sequence[File],
    images: Sequence[File],
    asked: str | None,
    problems: list[str],
    *,
    guess: bool,
    references: str | None = None,
) -> Metadata:
    """With `guess`, a sheet's only column of text is the caption, whatever its name."""
    found, finder = Metadata(), _Finder(images)
    for sheet in sheets:
        if sheet.name.lower().endswith(".parquet"):
            rows, unit = parquet.read_rows(sheet), "row"
        else:
            rows, unit = tables.read_table(decode(sheet.read(), sheet.name), sheet.name, FILE_COLUMNS), "line"
        columns = list(dict.fromkeys(column for _, row in rows for column in row))
        paired = _reference_column(columns, references, sheet.name)
        file_column = next((column for column in FILE_COLUMNS if column in columns and column != paired), None)
        if file_column is None:
            raise InputError(f"{sheet.name} has no rows with a file_name; add that column, or remove the file")
        texts = [
            column for column in text_columns([row for _, row in rows]) if guess or is_named_like_a_caption(column)
        ]
        chosen = caption_column(columns, [each for each in texts if each != paired], asked, sheet.name)
        folder = posixpath.dirname(sheet.name)
        for number, row in rows:
            try:
                if not (written := tables.as_text(row.get(file_column))):
                    raise InputError(f"its {file_column} is empty")
                file, caption = finder.find(folder, written), caption_of(row.get(chosen or ""))
                if found.captions.setdefault(file, caption).split() != caption.split():
                    raise InputError(f"{file.name} already has a different caption")
                for key in (
                    key for key in row if (key.endswith("_file_name") or key == paired) and tables.as_text(row[key])
                ):
                    found.companions.add(other := finder.find(folder, tables.as_text(row[key])))
                    if key == paired or "mask" in key:
                        (found.references if key == paired else found.masks)[file] = other
            except InputError as error:
                problems.append(f"{sheet.name}, {unit} {number}: {error}")
    return found


def _reference_column(columns: Sequence[str], asked: str | None, name: str) -> str | None:
    if asked is None:
        return None
    spellings = tables.column_name(asked), f"{tables.column_name(asked)}_file_name"
    if (found := next((each for each in spellings if each in columns), None)) is None:
        raise InputError(
            f"data.references is {asked!r}, which is neither a folder nor among the columns of {name}: "
            f"{', '.join(columns)}"
        )
    return found
