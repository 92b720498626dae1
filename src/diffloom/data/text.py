"""Reading text files as editors on any system save them."""

import codecs
import unicodedata
from pathlib import Path

from diffloom.core.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, limit: int) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the path") from None
    if len(content) > limit:
        raise InputError(f"{path} is larger than the limit of {limit:,} bytes; check that it is the right file")
    return decode(content, str(path))


def decode(content: bytes, name: str) -> str:
    """Text with `\\n` line ends and composed accents."""
    encoding = next((encoding for mark, encoding in _MARKS if content.startswith(mark)), None) or _guess(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{name} is not text in a known encoding; save it as UTF-8")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a"))


def _guess(content: bytes) -> str:
    if content.count(0) > len(content) // 4:  # Latin text in UTF-16 is half zeros. A stray one is damage.
        return "utf-16-le" if content[1::2].count(0) > content[::2].count(0) else "utf-16-be"
    try:
        content.decode("utf-8")
    except UnicodeDecodeError:
        # Western text has few accents among its letters. Other code pages cannot be told apart.
        accented = sum(byte > 127 for byte in content)
        return "cp1252" if accented <= max(2, len(content) // 4) else "utf-8"
    return "utf-8"
