"""Describing how a child process ended."""

import signal
from contextlib import suppress


def describe_exit(code: int) -> str:
    """Return what a process's return code means, such as "exited with status 3" or "was killed by SIGSEGV"."""
    with suppress(ValueError):
        name = signal.Signals(-code).name
        hint = ", as happens when memory runs out (for images, `diffloom plan` says what would fit)"
        return f"was killed by {name}{hint if name == 'SIGKILL' else ''}"
    return f"exited with status {code}"
