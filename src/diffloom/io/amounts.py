"""Parsing and formatting amounts of memory, such as 12GiB."""

import math
import re

from diffloom.errors import InputError


def parse_amount(value: str | int) -> int:
    """Return the number of bytes in `12GB` (powers of 1000), `12GiB` or `12G` (powers of 1024), or a plain number."""
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(ib|i|b)?|b)?\s*", str(value), re.IGNORECASE)
    if not match:
        raise InputError(f"{value!r} is not an amount of memory; write 12GiB, 12GB or 500MiB")
    base = 1000 if (match[3] or "").lower() == "b" else 1024
    amount = round(float(match[1]) * base ** " kmgt".index((match[2] or " ").lower()))
    if amount < 1 or (match[2] is None and amount < 1 << 20):
        raise InputError(f"{value!r} is only {amount} bytes of memory; give an amount with a unit, such as 12GiB")
    return amount


def format_amount(amount: float) -> str:
    """Format bytes as GiB or MiB, rounded up, so that a memory budget copied from a message is enough."""
    if amount >= 1 << 30:
        return f"{math.ceil(amount / 2**30 * 10) / 10}GiB"
    return f"{math.ceil(amount / 2**20)}MiB"


def exact_amount(amount: int) -> str:
    """Return the shortest text that `parse_amount` reads as exactly this number of bytes."""
    units = {"GiB": 1 << 30, "GB": 10**9, "MiB": 1 << 20, "MB": 10**6, "KiB": 1 << 10}
    texts = (
        f"{amount / size:.{digits}f}{unit}" for unit, size in units.items() for digits in range(4) if amount >= size
    )
    return min((text for text in texts if parse_amount(text) == amount), key=len, default=f"{amount / 1024:.3f}KiB")
