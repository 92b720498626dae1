"""Reading captions from a table such as `metadata.jsonl` or `metadata.csv`, and matching its rows with image files."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote

from diffloom.data import parquet, tables
from diffloom.data.files import File
from diffloom.errors import InputError
from diffloom.io.text import decode

SUFFIXES = (*tables.SUFFIXES, ".parquet")


def is_metadata(file: File) -> bool:
    """Return whether a file's name makes it a table of captions that is read without being asked for."""
    stem, suffix = posixpath.splitext(posixpath.basename(file.name).lower())
    return stem == "metadata" and suffix in SUFFIXES and suffix != ".json"


@dataclass
class Metadata:
    """The caption, mask and source image that a dataset's tables give each of its images."""

    captions: dict[File, str] = field(default_factory=dict)
    companions: set[File] = field(default_factory=set)
    """The masks and conditioning images that further `*_file_name` columns name, which are not trained on."""
    masks: dict[File, File] = field(default_factory=dict)
    references: dict[File, File] = field(default_factory=dict)


class _ImageIndex:
    """An index of a dataset's images by path. It knows no other files, so a table's path can never lead outside."""

    def __init__(self, images: Sequence[File]) -> None:
        self._exact = {file.name: file for file in images}
        self._by_casefolded: dict[str, list[File]] = defaultdict(list)
        for file in images:
            self._by_casefolded[_casefolded(file.name)].append(file)

    def find(self, folder: str, written: str) -> File:
        """Return the image file that a path in a metadata table refers to. `folder` is the table's own folder."""
        path = written.strip().strip('"').removeprefix("file://").replace("\\", "/")
        is_absolute = re.match(r"/|[A-Za-z]:/|~/", path)
        if is_absolute:  # It is from the machine that wrote the table, so only its end can still be right.
            parts = posixpath.normpath(path).split("/")
            names = [posixpath.join(folder, *parts[start:]) for start in range(1, len(parts))]
        else:
            names = [posixpath.normpath(posixpath.join(folder, spelling)) for spelling in (path, unquote(path))]
            if names[0].partition("/")[0] == "..":
                raise InputError(f"{written!r} points outside the dataset; move the image into it")
            names.append(posixpath.normpath(path))
        for name in names:
            matches = [self._exact[name]] if name in self._exact else self._by_casefolded.get(_casefolded(name), [])
            if len(matches) > 1:
                raise InputError(
                    f"{written!r} could be {' or '.join(file.name for file in matches)}; write its exact name"
                )
            if matches:
                return matches[0]
        problem = "points outside the dataset" if is_absolute else "is not among its images"
        raise InputError(f"{written!r} {problem}; give a path relative to the table's folder")


def _casefolded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def read_metadata(
    files: Sequence[File],
    images: Sequence[File],
    caption_column: str | None,
    problems: list[str],
    *,
    guess: bool,
    references: str | None = None,
) -> Metadata:
    """Read the tables in `files`, and match their rows with `images`. Bad rows are added to `problems`.

    With `guess`, a table's only column of text is taken for the caption, whatever its name.
    """
    found = Metadata()
    index = _ImageIndex(images)
    for table in files:
        if table.suffix == ".parquet":
            rows = parquet.read_rows(table)
        else:
            rows = tables.read_table(decode(table.read(), table.name), table.name, tables.FILE_COLUMNS)
        columns = list(dict.fromkeys(column for _, row in rows for column in row))
        reference_column = _reference_column(columns, references, table.name)
        file_column = next((name for name in tables.FILE_COLUMNS if name in columns and name != reference_column), None)
        if file_column is None:
            raise InputError(f"{table.name} has no rows with a file_name; add that column, or remove the file")
        candidates = [
            column
            for column in tables.text_columns([row for _, row in rows])
            if column != reference_column and (guess or tables.is_named_like_a_caption(column))
        ]
        chosen = tables.caption_column(columns, candidates, caption_column, table.name)
        folder = posixpath.dirname(table.name)
        for number, row in rows:
            try:
                if not (written := tables.as_text(row.get(file_column))):
                    raise InputError(f"its {file_column} is empty; fill it in, or remove the row")
                image = index.find(folder, written)
                caption = tables.caption_of(row.get(chosen or ""))
                if found.captions.setdefault(image, caption).split() != caption.split():
                    raise InputError(f"{image.name} already has a different caption in this or another table; keep one")
                for column, cell in row.items():
                    if (column.endswith("_file_name") or column == reference_column) and tables.as_text(cell):
                        companion = index.find(folder, tables.as_text(cell))
                        found.companions.add(companion)
                        if column == reference_column:
                            found.references[image] = companion
                        elif "mask" in column:
                            found.masks[image] = companion
            except InputError as error:
                problems.append(f"{table.name}, {'row' if table.suffix == '.parquet' else 'line'} {number}: {error}")
    return found


def _reference_column(columns: Sequence[str], asked: str | None, name: str) -> str | None:
    """Return the column that `data.references` names, which may also have the suffix `_file_name`."""
    if asked is None:
        return None
    spellings = tables.column_name(asked), f"{tables.column_name(asked)}_file_name"
    if not (found := [spelling for spelling in spellings if spelling in columns]):
        raise InputError(
            f"data.references is {asked!r}, which is neither a folder nor among the columns of {name}: "
            f"{', '.join(columns)}"
        )
    return found[0]
