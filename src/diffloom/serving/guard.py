"""What every request passes first: who may ask, from where, and with how large a body."""

import base64
import ipaddress
import secrets
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from diffloom.serving.errors import RefusedError
from diffloom.serving.metrics import Metrics
from diffloom.serving.settings import MAX_BODIES, MAX_BODY, MAX_JSON_VALUES, ServerSettings

_OPEN_PATHS, _OPEN_FOLDERS = ("/", "/health", "/openapi.json"), ("/page/", "/v1/images/files/")
_TOO_LARGE = f"the body has over {MAX_BODY >> 20} MiB"
_SMALL_BODY = 64 << 10  # Uploads must not shut out requests that have none.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    def __init__(self, app: ASGIApp, settings: ServerSettings, metrics: Metrics) -> None:
        self._app, self._key, self._metrics = app, settings.api_key, metrics
        self._held = 0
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

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
                # By the route and not the path, of which a client could invent any number.
                self._metrics.requests.labels(getattr(scope.get("route"), "path", ""), message["status"]).inc()
            await send(message)

        try:
            self._check(Headers(scope=scope), scope["path"])
        except RefusedError as error:
            return await error.response()(scope, receive, counted)
        try:
            return await self._app(scope, limited, counted)
        finally:
            self._held -= received

    def _check(self, headers: Headers, path: str) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise RefusedError(403, "pages of other sites may not use this server")
        # A site can point its own name at this machine, but it cannot know the key.
        if not self._key and not self._is_own(host):
            raise RefusedError(
                403, "the Host header is no name of this server; start it with --allow-host or --api-key"
            )
        is_open = path in _OPEN_PATHS or path.startswith(_OPEN_FOLDERS)
        if self._key and not is_open and not secrets.compare_digest(_key_in(headers), self._key.encode()):
            challenge = {"WWW-Authenticate": "Bearer"}
            raise RefusedError(
                401, "send the API key as `Authorization: Bearer KEY`", None, "invalid_api_key", challenge
            )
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
