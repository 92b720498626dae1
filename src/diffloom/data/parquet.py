"""Parquet files, read a few rows at a time: as metadata, or with the images inside them."""

import functools
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffloom.data.columns import caption_column, caption_of
from diffloom.data.files import File
from diffloom.data.tables import Row, column_name
from diffloom.errors import InputError

_BATCH_ROWS = 32


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name} is cut off or is not a Parquet file ({error}); download it again") from None


def _open(path: str) -> Any:
    import pyarrow.parquet

    # Without a buffer size, a whole row group's images would be read at once.
    return pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)


def _values(table: Any, columns: list[str]) -> Iterator[dict[str, Any]]:
    for batch in table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
        yield from batch.to_pylist()


def _image_bytes(value: Any) -> bytes:
    return (value.get("bytes") if isinstance(value, dict) else value) or b""


class _Cursor:
    """Rows are asked for in rising order, so the file is read on from where the last one was."""

    def __init__(self, path: str, column: str) -> None:
        self._path, self._column, self._lock = path, column, threading.Lock()
        self._rows: Iterator[dict[str, Any]] = iter(())
        self._last, self._value = -1, b""

    def read(self, row: int) -> bytes:
        with self._lock:
            if row < self._last or self._last < 0:
                self._rows, self._last = _values(_open(self._path), [self._column]), -1
            while self._last < row:
                self._value = _image_bytes(next(self._rows, {}).get(self._column))
                self._last += 1
            return self._value


_cursor = functools.lru_cache(3)(lambda path, column, modified: _Cursor(path, column))


@dataclass(frozen=True, slots=True)
class Cell:
    """An image inside a Parquet file."""

    name: str
    path: str
    column: str
    row: int

    def read(self) -> bytes:
        with _explaining(self.name):
            return _cursor(self.path, self.column, Path(self.path).stat().st_mtime_ns).read(self.row)

    def beside(self, column: str | None) -> "Cell | None":
        return None if column is None else Cell(f"{self.name} ({column})", self.path, column, self.row)


def _image_columns(schema: Any) -> list[str]:
    def holds_bytes(kind: object) -> bool:
        return "binary" in str(kind) and not str(kind).startswith(("list", "large_list"))

    return [field.name for field in schema if holds_bytes(field.type)]


def has_images(file: File) -> bool:
    with _explaining(file.name):
        return bool(_image_columns(_open(file.path).schema_arrow))


def read_rows(file: File) -> list[Row]:
    with _explaining(file.name):
        table = _open(file.path)
        rows = _values(table, table.schema_arrow.names)
        return [(number, {column_name(key): value for key, value in row.items()}) for number, row in enumerate(rows, 1)]


def paired_columns(file: File, references: str | None, *, masks: bool) -> tuple[str | None, str | None]:
    """Return the columns of the references and of the masks."""
    with _explaining(file.name):
        images = {column_name(name): name for name in _image_columns(_open(file.path).schema_arrow)}
    if references is not None and column_name(references) not in images:
        raise InputError(
            f"data.references is {references!r}, which is neither a folder nor among the image columns of "
            f"{file.name}: " + ", ".join(images)
        )
    mask = next((name for key, name in images.items() if masks and "mask" in key), None)
    return images.get(column_name(references or "")), mask


def embedded_images(
    file: File,
    image_column: str | None,
    asked_captions: str | None,
    *,
    captions: bool,
    others: Collection[str | None] = (),
) -> Iterator[tuple[Cell, str]]:
    with _explaining(file.name):
        table = _open(file.path)
        schema, images = table.schema_arrow, _image_columns(table.schema_arrow)
        targets = [name for name in images if name not in others]
        likely = [name for name in targets if column_name(name) == column_name(image_column or "image")]
        likely = likely if likely or image_column else targets
        if len(likely) != 1:
            raise InputError(
                f"{file.name} has images in {' and '.join(images)}; choose with data.image_column "
                "(for `diffloom data`, --image-column)"
            )
        names = {column_name(name): name for name in schema.names if name not in images}
        texts = [key for key, name in names.items() if "string" in str(schema.field(name).type)]
        chosen = caption_column(list(names), texts, asked_captions, file.name) if captions else None
        values = _values(table, [names[chosen]]) if chosen else ({} for _ in range(table.metadata.num_rows))
        for row, value in enumerate(values):
            yield (Cell(f"{file.name}#{row}", file.path, likely[0], row), caption_of(next(iter(value.values()), None)))
