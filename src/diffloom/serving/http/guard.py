"""What every request passes first: who may ask, from where, and with how large a body."""

import base64
import ipaddress
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from diffloom.serving.http.context import current_context
from diffloom.serving.http.errors import RefusedError
from diffloom.serving.http.keys import ANONYMOUS, METRICS, Keys
from diffloom.serving.settings import MAX_BODIES, MAX_BODY, MAX_JSON_VALUES, ServerSettings

_OPEN_PATHS, _OPEN_FOLDERS = ("/", "/health", "/openapi.json"), ("/page/", "/v1/images/files/")
_TOO_LARGE = f"the body has over {MAX_BODY >> 20} MiB"
_SMALL_BODY = 64 << 10  # Uploads must not shut out requests that have none.


class Guard:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app, self._keys = app, Keys(settings.keys, settings.api_key, settings.metrics_key)
        self._held, self._origins, self._guards_metrics = 0, settings.allow_origin, bool(settings.metrics_key)
        names = "localhost", settings.host, socket.gethostname(), *settings.allow_host
        self._names = {name.lower() for name in names}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        received = values = 0
        is_form = Headers(scope=scope).get("content-type", "").startswith("multipart/form-data")

        async def limited() -> Message:
            nonlocal received, values
            message = await receive()
            body = message.get("body", b"")
            received, self._held = received + len(body), self._held + len(body)
            # Parsed and checked, each value of a JSON body takes a hundred times its bytes.
            values += 0 if is_form else sum(map(body.count, b",[{"))
            if received > MAX_BODY:
                raise HTTPException(413, _TOO_LARGE)
            if values > MAX_JSON_VALUES:
                raise HTTPException(400, f"the body has over {MAX_JSON_VALUES:,} values")
            if body and self._held > MAX_BODIES and received > _SMALL_BODY:
                raise HTTPException(429, "the server holds too many uploads; try again shortly", {"Retry-After": "1"})
            return message

        try:
            self._check(Headers(scope=scope), scope["path"].removeprefix(scope["root_path"]) or "/")
        except RefusedError as error:
            return await error.response()(scope, receive, send)
        try:
            return await self._app(scope, limited, send)
        finally:
            self._held -= received

    def _check(self, headers: Headers, path: str) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        allowed = f"http://{host}", f"https://{host}", *self._origins
        if origin is not None and origin.lower() not in allowed and "*" not in allowed:
            raise RefusedError(403, "pages of other sites may not use this server, unless --allow-origin names them")
        # A site can point its own name at this machine, but it cannot know a key.
        if not self._keys.are_needed and not self._is_own(host):
            raise RefusedError(
                403, "the Host header is not a name of this server; start the server with --allow-host or --api-key"
            )
        name, is_metrics = self._keys.name_of(_key_in(headers)), path == "/metrics"
        is_open = path in _OPEN_PATHS or path.startswith(_OPEN_FOLDERS)
        needs_key = not is_open and (self._keys.are_needed or (is_metrics and self._guards_metrics))
        current_context().key = name or ("" if self._keys.are_needed else ANONYMOUS)
        if needs_key and name is None:
            challenge = {"WWW-Authenticate": "Bearer"}
            problem = "this API key is not valid" if "authorization" in headers else "this server needs an API key"
            raise RefusedError(
                401, f"{problem}; send one as `Authorization: Bearer KEY`", None, "invalid_api_key", challenge
            )
        if name == METRICS and not (is_open or is_metrics):
            raise RefusedError(403, "this key may only read /metrics")
        if int(headers.get("content-length", 0)) > MAX_BODY:
            raise RefusedError(413, _TOO_LARGE)

    def _is_own(self, host: str) -> bool:
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or bool(ipaddress.ip_address(name))
        return False


def _key_in(headers: Headers) -> bytes:
    """A1111's clients send a user and a password, which is then the key."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode() if scheme.lower() == "bearer" else b""
