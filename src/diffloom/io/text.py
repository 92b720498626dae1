"""Reading text files as editors on any system save them."""

import re
import unicodedata
from pathlib import Path

from diffloom.errors import InputError

# With more choices, other code pages would be misread and not refused.
_OLDER_ENCODINGS = ["utf_16", "utf_32", "cp1252"]
# Nearly any bytes are valid cp1252. These are UTF-8 with a stray byte, a word of another alphabet, and UTF-16's mark.
_NOT_WESTERN = re.compile(rb"(?:[\xc2\xc3]|\xe2\x80)[\x80-\xbf]|[\xc0-\xff]{3}|\A(?:\xff\xfe|\xfe\xff)")
_MOST_CHAOS = 0.6  # The library's own limit refuses short captions such as 20°C.


def read_text(path: Path, limit: int) -> str:
    try:
        with path.open("rb") as file:
            content = b""
            # In pieces, since one read would reserve the whole limit.
            while len(content) <= limit and (piece := file.read(max(len(content), 1 << 20))):
                content += piece
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the path") from None
    if len(content) > limit:
        raise InputError(f"{path} is larger than the limit of {limit:,} bytes; check that it is the right file")
    return decode(content, str(path))


def decode(content: bytes, name: str) -> str:
    """Return text with `\\n` line ends and composed accents."""
    try:
        text: str | None = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        import charset_normalizer

        # Asked second: it goes by how likely the text looks, and took rare Chinese words in UTF-8 for cp1252.
        match = charset_normalizer.from_bytes(content, threshold=_MOST_CHAOS, cp_isolation=_OLDER_ENCODINGS).best()
        text = None if match is None or (match.encoding == "cp1252" and _NOT_WESTERN.search(content)) else str(match)
    if text is None or "\0" in text:
        raise InputError(f"{name} is not text in a known encoding; save it as UTF-8")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a"))
