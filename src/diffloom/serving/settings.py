"""Where the server listens, and its limits."""

import ipaddress
from dataclasses import dataclass, field
from pathlib import Path

from diffloom.errors import InputError

KEY_VARIABLE = "DIFFLOOM_API_KEY"
MAX_BODY = 64 << 20
MAX_BODIES = 256 << 20
"""The bytes of all requests that have not been answered yet."""
MAX_JSON_VALUES = 40_000
MAX_PICTURES = 16
MAX_PROMPT = 8000
MAX_WINDOWS = 60
MAX_INPUTS = 16
MAX_INPUT_PIXELS = 64_000_000
MAX_SCALE = 100


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    no_api_key: bool = False
    allow_host: tuple[str, ...] = ()
    loras: str | None = None
    max_batch: int = 8
    queue: int = 64
    max_loras: int = 8
    max_pixels: int = 2048 * 2048
    max_steps: int = 200

    def __post_init__(self) -> None:
        if self.loras is not None and not Path(self.loras).is_dir():
            raise InputError(f"--loras {self.loras} is not a folder; give the one that holds the adapters")
        if self.api_key is not None and not (self.api_key.isascii() and self.api_key.split() == [self.api_key]):
            raise InputError("the API key must be ASCII, without spaces, and not empty")
        if self.api_key and self.no_api_key:
            raise InputError(f"--no-api-key contradicts the key in --api-key or {KEY_VARIABLE}; leave one out")
        if not (is_loopback(self.host) or self.api_key or self.no_api_key):
            raise InputError(
                f"--host {self.host} lets other machines in; give --api-key or {KEY_VARIABLE}, or else --no-api-key"
            )
