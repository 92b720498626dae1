"""Reading a file of prompts: text with one a line, or a table that may also give negatives, seeds and sizes."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diffloom.core.errors import InputError
from diffloom.core.options import Prompt
from diffloom.data import tables
from diffloom.data.text import read_text

MAX_FILE_BYTES = 256 << 20
_PROMPT_COLUMNS = ("prompt", "prompts", "text", "caption")
_NEGATIVE_COLUMNS = ("negative", "negative_prompt")


def read_prompts(path: Path) -> list[Prompt]:
    text = read_text(path, MAX_FILE_BYTES).replace("\xa0", " ")
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", text)  # The fence around text that was copied from a chat.
    if path.suffix.lower() in tables.SUFFIXES:
        rows = tables.read_table(text, str(path), _PROMPT_COLUMNS)
    else:
        rows = [(number, {"prompt": line}) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not rows:
        raise InputError(f"{path} holds no prompt; write one on each line")
    prompts = []
    for line, row in rows:
        try:
            prompts.append(_prompt_of(row))
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    return prompts


def _prompt_of(row: Mapping[str, Any]) -> Prompt:
    def cell(*columns: str) -> str | None:
        value = next((row[column] for column in columns if column in row), None)
        if isinstance(value, list | dict):
            raise InputError(f"its {columns[0]} should be a single value")
        return tables.as_text(value) or None

    if (text := cell(*_PROMPT_COLUMNS)) is None:
        raise InputError("it has no prompt; fill in the column `prompt`, or remove the line")
    seed, width, height = (_whole_number(name, cell(name)) for name in ("seed", "width", "height"))
    if (width is None) != (height is None):
        raise InputError("it needs both a width and a height, or neither")
    return Prompt(text, cell(*_NEGATIVE_COLUMNS), seed, cell("size") or (f"{width}x{height}" if width else None))


def _whole_number(name: str, text: str | None) -> int | None:
    """Spreadsheets write 42 as 42.0 or 4.2E+01. Their 1.2E+11 has lost digits, and 1.000 is ambiguous."""
    if text is None:
        return None
    if (match := re.fullmatch(r"([1-9])[.,](\d+)[eE]\+?(\d\d?)", text)) and len(match[2].rstrip("0")) == int(match[3]):
        return int(match[1] + match[2].rstrip("0"))
    if not (match := re.fullmatch(r"\+?(\d{1,20})(?:[.,]00?)?", text)):
        raise InputError(f"its {name} is {text!r}; write a whole number in plain digits")
    return int(match[1])
