"""Where the server listens, and its limits."""

import ipaddress
import re
from dataclasses import dataclass, field
from pathlib import Path

from diffloom.errors import InputError
from diffloom.io.amounts import parse_amount
from diffloom.io.storage import require_writable_folder
from diffloom.serving.http.keys import read_keys

KEY_VARIABLE, METRICS_KEY_VARIABLE = "DIFFLOOM_API_KEY", "DIFFLOOM_METRICS_KEY"
MAX_BODY = 64 << 20
MAX_BODIES = 256 << 20
"""The bytes of all requests that have not been answered yet."""
MAX_JSON_VALUES = 40_000
MAX_IMAGES = 16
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
    keys: str | None = None
    metrics_key: str | None = field(default=None, repr=False)
    no_api_key: bool = False
    allow_host: tuple[str, ...] = ()
    allow_origin: tuple[str, ...] = ()
    root_path: str = ""
    files: str | None = None
    drain: float = 0
    log_format: str = "text"
    log_prompts: bool = False
    no_metadata: bool = False
    max_ram: str | None = None
    max_batch: int = 8
    queue: int = 64
    max_loras: int = 8
    max_pixels: int = 2048 * 2048
    max_steps: int = 200

    def __post_init__(self) -> None:
        for key in (each for each in (self.api_key, self.metrics_key) if each is not None):
            if not (key.isascii() and key.split() == [key]):
                raise InputError("the API key must be ASCII, without spaces, and not empty")
        if self.metrics_key and self.metrics_key == self.api_key:
            raise InputError("--metrics-key is the key that draws; give it one of its own")
        has_keys = bool(self.api_key or self.keys)
        if has_keys and self.no_api_key:
            raise InputError(
                f"--no-api-key contradicts --keys, --api-key or {KEY_VARIABLE}; give either keys or --no-api-key"
            )
        if not (is_loopback(self.host) or has_keys or self.no_api_key):
            raise InputError(
                f"--host {self.host} lets other machines in; give --keys, --api-key or {KEY_VARIABLE}, "
                "or else --no-api-key"
            )
        if self.keys and (problems := read_keys(Path(self.keys))[1]):
            raise InputError("; ".join(problems[:5]))
        for origin in (each for each in self.allow_origin if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", each)):
            raise InputError(
                f"--allow-origin is {origin!r}; write a scheme and a host, such as https://app.example.com"
            )
        if "*" in self.allow_origin and not has_keys:
            raise InputError("--allow-origin '*' would let any site draw; give keys too, or name the sites")
        if not re.fullmatch(r"(/[\w.~-]+)*", self.root_path, re.ASCII):
            raise InputError(f"--root-path is {self.root_path!r}; write a path such as /diffloom")
        if (first := self.root_path[1:].partition("/")[0]) in ("v1", "sdapi", "page", "health", "metrics"):
            raise InputError(f"--root-path starts with /{first}, as the server's own routes do; choose another")
        if self.files is not None:
            require_writable_folder(Path(self.files))
        if self.max_ram not in (None, "0"):
            parse_amount(self.max_ram)
