"""The settings and limits of the whole server. The options of `diffloom serve` are derived from them."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from diffloom.errors import InputError
from diffloom.io.amounts import parse_amount
from diffloom.io.storage import require_writable_folder
from diffloom.options import MAX_SIDE, MAX_STEPS
from diffloom.schema import Keywords, Option, Repeatable
from diffloom.serving.http.keys import read_keys

KEY_VARIABLE = "DIFFLOOM_API_KEY"
METRICS_KEY_VARIABLE = "DIFFLOOM_METRICS_KEY"

# The fixed limits on one request.
MAX_BODY = 64 << 20
MAX_IMAGES = 16
MAX_PROMPT = 8000
MAX_INPUTS = 16
MAX_INPUT_PIXELS = 64_000_000
MAX_SCALE = 100
"""The largest guidance, LoRA scale or ControlNet scale."""


def is_loopback(host: str) -> bool:
    """Return whether only this machine can reach an address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class ServerSettings(Keywords):
    """The options of `diffloom serve` that apply to the whole server, and not to one model."""

    host: Annotated[str, Option("The address to listen on. Any but loopback needs API keys.")] = "127.0.0.1"
    port: Annotated[int, Option("The port to listen on; 0 picks a free one.", ge=0, le=65535)] = 8000
    api_key: Annotated[
        str | None, Option("The key that clients must send.", metavar="KEY", unset=f"the variable {KEY_VARIABLE}")
    ] = Field(default=None, repr=False)
    keys: Annotated[
        str | None, Option("A file with name:key on each line. Changes apply without a restart.", metavar="FILE")
    ] = None
    metrics_key: Annotated[
        str | None,
        Option("A key that only reads /metrics.", metavar="KEY", unset=f"the variable {METRICS_KEY_VARIABLE}"),
    ] = Field(default=None, repr=False)
    no_api_key: Annotated[bool, Option("Let anyone who can reach $host generate images.")] = False
    allow_host: Annotated[
        Repeatable[str], Option("Another host name to accept when there is no API key.", metavar="NAME")
    ] = Field(default=[])
    allow_origin: Annotated[
        Repeatable[str], Option("A web site whose pages may call the server.", metavar="ORIGIN")
    ] = Field(default=[])
    root_path: Annotated[str, Option("The path under which a proxy exposes the server.", metavar="/PREFIX")] = ""
    files: Annotated[
        str | None, Option("A folder for the images behind URLs, which several servers can share.", metavar="DIR")
    ] = None
    drain: Annotated[
        float,
        Option(
            "After SIGTERM, keep accepting requests this long while /health fails.", ge=0, le=3600, metavar="SECONDS"
        ),
    ] = 0
    log_format: Annotated[str, Option("The format of the log's lines.", choices=("text", "json"))] = "text"
    log_prompts: Annotated[bool, Option("Include each request's prompt in its log line.")] = False
    no_metadata: Annotated[bool, Option("Leave the prompt and the settings out of the generated files.")] = False
    max_ram: Annotated[
        str | None,
        Option("The CPU memory for models that have left the GPU.", metavar="AMOUNT", unset="half of what is free"),
    ] = None
    max_batch: Annotated[int, Option("The most images in one batch.", ge=1, le=1024)] = 8
    queue: Annotated[int, Option("How many requests may wait; further ones get status 429.", ge=0, le=100_000)] = 64
    max_loras: Annotated[int, Option("How many LoRAs stay on the device.", ge=1, le=1024)] = 8
    max_pixels: Annotated[int, Option("The most pixels that an image may have.", ge=1, le=MAX_SIDE**2)] = 2048 * 2048
    max_steps: Annotated[int, Option("The most steps that an image may take.", ge=1, le=MAX_STEPS)] = 200

    @property
    def has_keys(self) -> bool:
        """Whether clients must send an API key."""
        return bool(self.api_key or self.keys)

    @field_validator("allow_origin")
    @classmethod
    def _normalize_origins(cls, origins: list[str]) -> list[str]:
        origins = [origin.lower().rstrip("/") for origin in origins]
        if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin) for origin in origins):
            raise ValueError("write a scheme and a host, such as https://app.example.com")
        return origins

    @field_validator("root_path")
    @classmethod
    def _normalize_root_path(cls, path: str) -> str:
        path = path.rstrip("/")
        if not re.fullmatch(r"(/[\w.~-]+)*", path, re.ASCII):
            raise ValueError("write a path such as /diffloom")
        if re.match(r"/(v1|sdapi|page|health|metrics)(/|$)", path):
            raise ValueError(
                "the server's own routes start with /v1, /sdapi, /page, /health or /metrics; choose another path"
            )
        return path

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all(key is None or (key.isascii() and key.split() == [key]) for key in (self.api_key, self.metrics_key)):
            raise InputError("an API key must be ASCII, without spaces, and not empty")
        if self.metrics_key and self.metrics_key == self.api_key:
            raise InputError.about("$metrics_key is the same as $api_key; give it a key of its own")
        if self.has_keys and self.no_api_key:
            raise InputError.about(
                "$no_api_key contradicts $keys, $api_key or {variable}; give either keys or $no_api_key",
                variable=KEY_VARIABLE,
            )
        if not (is_loopback(self.host) or self.has_keys or self.no_api_key):
            raise InputError.about(
                "$host {host} lets other machines connect; give $keys, $api_key or {variable}, or else $no_api_key",
                host=self.host,
                variable=KEY_VARIABLE,
            )
        if "*" in self.allow_origin and not self.has_keys:
            raise InputError.about("$allow_origin '*' lets any site use the server; add API keys, or name the sites")
        if self.keys and (problems := read_keys(Path(self.keys))[1]):
            raise InputError("; ".join(problems[:5]))
        if self.files is not None:
            require_writable_folder(Path(self.files))
        if self.max_ram not in (None, "0"):
            parse_amount(self.max_ram)
        return self
