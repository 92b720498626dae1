"""Reading the text files that users write: captions, prompts, tables and configs."""

import io
import json
import re
import unicodedata
from pathlib import Path

from diffloom.errors import InputError


def read_text(path: Path, limit: int) -> str:
    """Return a file's text, or raise an `InputError` if it cannot be read or has more than `limit` bytes."""
    try:
        with path.open("rb") as file:
            content = b""
            # Read in growing pieces, since a single read would allocate the whole limit.
            while len(content) <= limit and (piece := file.read(max(len(content), 1 << 20))):
                content += piece
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the path") from None
    if len(content) > limit:
        raise InputError(f"{path} is larger than the limit of {limit:,} bytes; check that it is the right file")
    return decode(content, str(path))


def decode(content: bytes, name: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32 into NFC text with `\\n` line ends, and without DOS's end-of-file character.

    Code pages such as Windows-1252 are refused, since a short caption does not show which one it is in.
    """
    try:
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeError:
        raise InputError(f"{name} is not text in a known encoding; save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{name} has NUL characters, so it is not plain text; save it as UTF-8")
    return unicodedata.normalize("NFC", text.rstrip("\x1a"))


def syntax_remedy(text: str) -> str:
    """Return advice for a syntax error in a file, such as removing code fences or no-break spaces pasted into it."""
    if re.search(r"(?m)^```", text):
        return "remove the lines that start with ```"
    return "correct it, and replace its no-break spaces with ordinary ones" if "\xa0" in text else "correct it"
