"""Finding the caption in a record."""

from collections.abc import Mapping, Sequence

from diffloom.data.tables import column_name
from diffloom.errors import InputError

FILE_COLUMNS = ("file_name", "filename", "file", "image", "image_path", "file_path", "path")
_CAPTION_COLUMNS = ("caption", "captions", "text", "txt", "prompt", "description")


def caption_column(columns: Sequence[str], text_columns: Sequence[str], asked: str | None, name: str) -> str | None:
    """The column that was asked for, or the only likely one. None if there is no text at all."""
    if asked is not None:
        if column_name(asked) not in columns:
            raise InputError(f"{name} has no column {asked!r}; its columns are {', '.join(columns)}")
        return column_name(asked)
    others = [column for column in text_columns if column not in FILE_COLUMNS and not column.endswith("file_name")]
    likely = (
        [column for column in columns if column in _CAPTION_COLUMNS]
        or [column for column in others if is_named_like_a_caption(column)]
        or [column for column in others if column not in ("id", "key", "url", "split") and "__" not in column]
    )
    if len(likely) > 1:
        raise InputError(
            f"the captions in {name} could be {' or '.join(likely)}; choose with data.caption_column "
            "(for `diffloom data`, --caption-column)"
        )
    return next(iter(likely), None)


def is_named_like_a_caption(column: str) -> bool:
    return any(word in column for word in _CAPTION_COLUMNS)


def text_columns(rows: Sequence[Mapping[str, object]]) -> list[str]:
    """The columns that hold words somewhere."""
    return list(dict.fromkeys(key for row in rows for key, value in row.items() if _has_words(value)))


def _has_words(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_has_words, value))
    return isinstance(value, str) and any(map(str.isalpha, value))


def caption_of(value: object) -> str:
    """A cell as a caption. Of a list of alternatives, the first is taken."""
    while isinstance(value, list):
        value = value[0] if value else None
    return "" if value is None or value != value else str(value)  # pandas writes a missing text as NaN.
