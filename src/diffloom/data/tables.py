"""Reading CSV, TSV and JSON Lines as spreadsheets and people save them, and finding a table's caption column."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from diffloom.errors import InputError
from diffloom.io.text import syntax_remedy

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
FILE_COLUMNS = ("file_name", "filename", "file", "image", "image_path", "file_path", "path")
_CAPTION_COLUMNS = ("caption", "captions", "text", "txt", "prompt", "description")
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20
_START_OF_VALUE = re.compile(r"[^\s,\ufeff]")

Row = tuple[int, dict[str, Any]]
"""A table row: the number of the line on which it starts, and its values by column."""


def column_name(header: object) -> str:
    """Normalise a column's header, so that `File Name`, `file-name` and `file_name` are the same."""
    return re.sub(r"[\s\-_]+", "_", str(header).strip(" \t\xa0\ufeff\u200b").casefold())


def read_table(text: str, name: str, required: Collection[str]) -> list[Row]:
    """Parse a table's text into its non-empty rows. The header must have one of the `required` columns."""
    is_json = name.lower().endswith(("json", "jsonl"))
    rows = _json_rows(text, name) if is_json else _delimited_rows(text, name, required)
    return [(line, row) for line, row in rows if any(as_text(value) for value in row.values())]


def as_text(value: object) -> str:
    """Return a table cell as stripped text, which is empty for a missing value."""
    return "" if value is None else str(value).strip()


def _json_rows(text: str, name: str) -> Iterator[Row]:
    """Yield the JSON objects in a text, whether they are one to a line, spread over lines, or in an array."""
    decoder = json.JSONDecoder()
    position = 0
    line = 1
    while found := _START_OF_VALUE.search(text, position):
        start = found.start()
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{name}, line {line}, is not valid JSON ({getattr(error, 'msg', error)}); {syntax_remedy(text)}"
            ) from None
        for record in value if isinstance(value, list) else [value]:
            if not isinstance(record, dict):
                raise InputError(f'{name}, line {line}, should be an object, as in {{"key": "value"}}')
            yield line, {column_name(key): cell for key, cell in record.items()}
        line += text.count("\n", start, position)


def _find_header(lines: list[str], name: str, required: Collection[str]) -> tuple[int, str, list[str]]:
    """Return the header's line index, delimiter and columns.

    Of the lines near the top that name a required column, it is the one with the most columns, since a title has one.
    """
    found = []
    for number, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for delimiter in sorted(
            _DELIMITERS, key=lambda character: (character == "\t") != name.lower().endswith(".tsv")
        ):
            columns = [
                column_name(cell)
                for cell in next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if set(columns) & set(required):
                found.append((number, delimiter, columns))
    if not found:
        raise InputError(f"{name} has no header with a column named {next(iter(required))}; add one as its first line")
    return max(found, key=lambda header: sum(map(bool, header[2])))


def _delimited_rows(text: str, name: str, required: Collection[str]) -> Iterator[Row]:
    """Yield the rows of a CSV or TSV text, skipping any title above the header."""
    lines = text.split("\n")
    number, delimiter, columns = _find_header(lines, name, required)
    if repeated := [column for column in columns if column and columns.count(column) > 1]:
        raise InputError(f"{name} has two columns named {repeated[0]}; rename one")
    body = "\n".join(lines[number + 1 :])
    try:
        records = _records(body, name, number + 1, delimiter, csv.QUOTE_MINIMAL)
    except InputError:
        if delimiter != "\t" and len(columns) > 1:
            raise
        # Most TSV files do not quote, so a quotation mark in them is just text.
        records = _records(body, name, number + 1, delimiter, csv.QUOTE_NONE)
    is_row_a_line = all(line.count("\t") == len(columns) - 1 for line in body.split("\n") if line)
    if delimiter == "\t" and is_row_a_line and any({"\n", "\t"} <= {*cell} for _, cells in records for cell in cells):
        records = _records(body, name, number + 1, delimiter, csv.QUOTE_NONE)  # Two stray quotes had joined rows.
    for line, cells in records:
        if len(columns) == 1:
            cells = [delimiter.join(cells)]
        if any(cell.strip() for cell in cells[len(columns) :]) or (not columns[-1] and any(cells[len(columns) - 1 :])):
            raise InputError(
                f"{name}, line {line}, has more cells than its header; put quotes around text that holds {delimiter!r}"
            )
        if len(columns) == 1 or [column_name(cell) for cell in cells] != columns:  # Joined files repeat the header.
            cells += [""] * (len(columns) - len(cells))
            yield line, {column: cell for column, cell in zip(columns, cells, strict=False) if column}


def _records(body: str, name: str, lines_before: int, delimiter: str, quoting: Any) -> list[tuple[int, list[str]]]:
    """Split the text below a header into rows of cells, each with the number of its first line."""
    # Some writers put a space after each delimiter, before the quote.
    has_spaces = quoting != csv.QUOTE_NONE and f'{delimiter} "' in body and f'{delimiter}"' not in body
    reader = csv.reader(
        io.StringIO(body), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=has_spaces
    )
    records = []
    line = lines_before + 1
    try:
        for cells in reader:
            records.append((line, cells))
            line = lines_before + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line}, cannot be read ({error}); check its quotation marks") from None
    return records


def caption_column(columns: Sequence[str], text_columns: Sequence[str], asked: str | None, name: str) -> str | None:
    """Return the table's caption column: the one `asked` for, or the only likely one, or None if it has no text."""
    if asked is not None:
        if column_name(asked) not in columns:
            raise InputError(f"{name} has no column {asked!r}; choose one of its columns: {', '.join(columns)}")
        return column_name(asked)
    others = [column for column in text_columns if column not in FILE_COLUMNS and not column.endswith("file_name")]
    likely = (
        [column for column in columns if column in _CAPTION_COLUMNS]
        or [column for column in others if is_named_like_a_caption(column)]
        or [column for column in others if column not in ("id", "key", "url", "split") and "__" not in column]
    )
    if len(likely) > 1:
        raise InputError(
            f"the captions in {name} could be {' or '.join(likely)}; choose with data.caption_column, "
            "or with `diffloom data DATA --caption-column NAME`"
        )
    return next(iter(likely), None)


def is_named_like_a_caption(column: str) -> bool:
    """Return whether a column's name contains a word such as `caption`, `text` or `prompt`."""
    return any(word in column for word in _CAPTION_COLUMNS)


def text_columns(rows: Sequence[Mapping[str, object]]) -> list[str]:
    """Return the columns that have letters in at least one row."""
    return list(dict.fromkeys(key for row in rows for key, value in row.items() if _has_words(value)))


def _has_words(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_has_words, value))
    return isinstance(value, str) and any(map(str.isalpha, value))


def caption_of(value: object) -> str:
    """Convert a table cell to a caption. Of a list of alternatives, the first is taken."""
    while isinstance(value, list):
        value = value[0] if value else None
    return "" if value is None or value != value else str(value)  # pandas writes a missing text as NaN.
