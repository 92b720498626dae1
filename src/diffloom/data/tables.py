"""Reading CSV, TSV and JSON Lines as spreadsheets and people save them."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from diffloom.errors import InputError

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20

Row = tuple[int, dict[str, Any]]
"""The line on which a record starts, and its values by column."""


def column_name(header: object) -> str:
    """Return one spelling for `File Name`, `file-name` and `file_name`."""
    return re.sub(r"[\s\-_]+", "_", str(header).strip(" \t\xa0\ufeff\u200b").casefold())


def read_table(text: str, name: str, required: Collection[str]) -> list[Row]:
    """The records that are not empty. The header is the first line with one of the `required` columns."""
    is_json = name.lower().endswith(("json", "jsonl"))
    rows = _json_rows(text, name) if is_json else _delimited_rows(text, name, required)
    return [(line, row) for line, row in rows if any(as_text(value) for value in row.values())]


def as_text(value: object) -> str:
    return "" if value is None else str(value).strip()


def _json_rows(text: str, name: str) -> Iterator[Row]:
    """Read one object after another, however they are laid out, or an array of them."""
    decoder, separators, position, line = json.JSONDecoder(), re.compile(r"[\s,\ufeff]*"), 0, 1
    while (start := separators.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}, line {line}, is not valid JSON ({getattr(error, 'msg', error)})") from None
        for record in value if isinstance(value, list) else [value]:
            if not isinstance(record, dict):
                raise InputError(f'{name}, line {line}, should be an object, as in {{"key": "value"}}')
            yield line, {column_name(key): each for key, each in record.items()}
        line += text.count("\n", start, position)


def _find_header(lines: list[str], name: str, required: Collection[str]) -> tuple[int, str, list[str]]:
    """Find the header: the candidate line near the top with the most columns, since a title has only one."""
    found = []
    for number, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for delimiter in sorted(_DELIMITERS, key=lambda each: (each == "\t") != name.lower().endswith(".tsv")):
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
        records = _records(body, name, number + 1, delimiter, csv.QUOTE_NONE)  # Two stray marks had joined rows.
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
    # Some writers put a space after each delimiter, before the quote.
    skips = quoting != csv.QUOTE_NONE and f'{delimiter} "' in body and f'{delimiter}"' not in body
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=skips)
    records, line = [], lines_before + 1
    try:
        for cells in reader:
            records.append((line, cells))
            line = lines_before + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line}, cannot be read ({error}); check its quotation marks") from None
    return records
