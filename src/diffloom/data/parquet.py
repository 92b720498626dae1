"""Reading Parquet files a few rows at a time, either as tables of captions or with the images inside them."""

import functools
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffloom.data.files import File
from diffloom.data.tables import Row, caption_column, caption_of, column_name
from diffloom.errors import InputError

_BATCH_ROWS = 32


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    """Turn pyarrow's errors into an `InputError` that names the file."""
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


class _Cursor:
    """A reader of one image column that continues from its last row, since rows are usually asked for in order."""

    def __init__(self, path: str, column: str) -> None:
        self._path = path
        self._column = column
        self._lock = threading.Lock()
        self._rows: Iterator[dict[str, Any]] = iter(())
        self._last = -1
        self._value: Any = None

    def read(self, row: int) -> bytes:
        with self._lock:
            if row < self._last or self._last < 0:
                self._rows = _values(_open(self._path), [self._column])
                self._last = -1
            while self._last < row:
                self._value = next(self._rows, {}).get(self._column)
                self._last += 1
            return (self._value.get("bytes") if isinstance(self._value, dict) else self._value) or b""


@functools.lru_cache(3)
def _cursor(path: str, column: str, modified: int) -> _Cursor:
    """Return the shared cursor for a column. `modified` is only a cache key, so that a changed file gets a new one."""
    return _Cursor(path, column)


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

    def in_column(self, column: str | None) -> "Cell | None":
        """Return the cell of the same row in another column, or None if no column is given."""
        return None if column is None else Cell(f"{self.name} ({column})", self.path, column, self.row)


def _image_columns(file: File) -> list[str]:
    with _explaining(file.name):
        types = {field.name: str(field.type) for field in _open(file.path).schema_arrow}
    return [name for name, kind in types.items() if "binary" in kind and not kind.startswith(("list", "large_list"))]


def has_images(file: File) -> bool:
    """Return whether a file is a Parquet table with a column of images."""
    return file.suffix == ".parquet" and bool(_image_columns(file))


def read_rows(file: File) -> list[Row]:
    """Return all rows of a Parquet table of captions."""
    with _explaining(file.name):
        table = _open(file.path)
        rows = _values(table, table.schema_arrow.names)
        return [(number, {column_name(key): value for key, value in row.items()}) for number, row in enumerate(rows, 1)]


def paired_columns(file: File, references: str | None, *, masks: bool) -> tuple[str | None, str | None]:
    """Return the names of a Parquet file's source image column and mask column, or None for one not asked for."""
    images = {column_name(name): name for name in _image_columns(file)}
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
    with_captions: bool,
    other_columns: Collection[str | None] = (),
) -> Iterator[tuple[Cell, str]]:
    """Yield each training image in a Parquet file with its caption. `other_columns` hold source images or masks."""
    with _explaining(file.name):
        table = _open(file.path)
        schema = table.schema_arrow
        images = _image_columns(file)
        targets = [name for name in images if name not in other_columns]
        likely = [name for name in targets if column_name(name) == column_name(image_column or "image")]
        likely = likely if likely or image_column else targets
        if len(likely) != 1:
            raise InputError(
                f"{file.name} has images in {' and '.join(images)}; choose with data.image_column, "
                "or with `diffloom data DATA --image-column NAME`"
            )
        names = {column_name(name): name for name in schema.names if name not in images}
        texts = [key for key, name in names.items() if "string" in str(schema.field(name).type)]
        chosen = caption_column(list(names), texts, asked_captions, file.name) if with_captions else None
        values = _values(table, [names[chosen]]) if chosen else ({} for _ in range(table.metadata.num_rows))
        for row, value in enumerate(values):
            yield (Cell(f"{file.name}#{row}", file.path, likely[0], row), caption_of(next(iter(value.values()), None)))
