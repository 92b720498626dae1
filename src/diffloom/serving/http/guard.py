"""Checking each request's origin, host name, API key and body size before it reaches a route."""

import base64
import ipaddress
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from diffloom.serving.http.context import current_request
from diffloom.serving.http.errors import ApiError
from diffloom.serving.http.keys import ANONYMOUS, METRICS, ApiKeys
from diffloom.serving.settings import MAX_BODY, ServerSettings

_PUBLIC_PATHS = "/", "/health", "/openapi.json"
_PUBLIC_PREFIXES = "/page/", "/v1/images/files/"
_TOO_LARGE = f"the request body is over {MAX_BODY >> 20} MiB; send fewer or smaller images"
_MAX_JSON_VALUES = 40_000
_MAX_HELD_BYTES = 256 << 20
"""The limit on the total size of the bodies of all unanswered requests."""
_SMALL_BODY = 64 << 10
"""Bodies up to this size are exempt from `_MAX_HELD_BYTES`, so that uploads cannot shut out text-only requests."""


class AccessMiddleware:
    """The middleware that rejects requests which are not authorized or are too large."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._settings = settings
        self._keys = ApiKeys(settings.keys, settings.api_key, settings.metrics_key)
        self._held_bytes = 0
        self._host_names = {
            name.lower() for name in ("localhost", settings.host, socket.gethostname(), *settings.allow_host)
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        received = json_values = 0

        async def receive_within_limits() -> Message:
            nonlocal received, json_values
            message = await receive()
            body = message.get("body", b"")
            received += len(body)
            self._held_bytes += len(body)
            # Count JSON values before parsing, since each takes a hundred times its bytes once it is validated.
            if not headers.get("content-type", "").startswith("multipart/form-data"):
                json_values += sum(map(body.count, b",[{"))
            if received > MAX_BODY:
                raise HTTPException(413, _TOO_LARGE)
            if json_values > _MAX_JSON_VALUES:
                raise HTTPException(400, f"the request body has over {_MAX_JSON_VALUES:,} JSON values; send fewer")
            if body and self._held_bytes > _MAX_HELD_BYTES and received > _SMALL_BODY:
                raise HTTPException(429, "the server holds too many uploads; try again shortly", {"Retry-After": "1"})
            return message

        try:
            self._check_headers(headers, scope["path"].removeprefix(scope["root_path"]) or "/")
        except ApiError as error:
            return await error.response(current_request.get().id)(scope, receive, send)
        try:
            return await self._app(scope, receive_within_limits, send)
        finally:
            self._held_bytes -= received

    def _check_headers(self, headers: Headers, path: str) -> None:
        host = headers.get("host", "").lower()
        origins = f"http://{host}", f"https://{host}", *self._settings.allow_origin
        if "origin" in headers and headers["origin"].lower() not in origins and "*" not in origins:
            raise ApiError(403, "pages of other sites may not use this server; start it with --allow-origin")
        # This stops DNS rebinding: a site can point its own name at this machine, but it cannot know a key.
        if not self._settings.has_keys and not self._is_own_host(host):
            raise ApiError(
                403, "the Host header is not a name of this server; start the server with --allow-host or --api-key"
            )
        key_name = self._keys.name_of(_key_in(headers))
        current_request.get().key = key_name or ("" if self._settings.has_keys else ANONYMOUS)
        is_public = path in _PUBLIC_PATHS or path.startswith(_PUBLIC_PREFIXES)
        needs_key = self._settings.has_keys or (path == "/metrics" and self._settings.metrics_key)
        if needs_key and not is_public and key_name is None:
            problem = "this API key is not valid" if "authorization" in headers else "this server needs an API key"
            raise ApiError(
                401,
                f"{problem}; send one as `Authorization: Bearer KEY`",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )
        if key_name == METRICS and not is_public and path != "/metrics":
            raise ApiError(403, "this key may only read /metrics; send an API key")
        if int(headers.get("content-length", 0)) > MAX_BODY:
            raise ApiError(413, _TOO_LARGE)

    def _is_own_host(self, host: str) -> bool:
        """Return whether a Host header is one of the server's names, or an IP address."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._host_names or bool(ipaddress.ip_address(name))
        return False


def _key_in(headers: Headers) -> bytes:
    """Return the API key of a request: its bearer token, or the Basic password that A1111's clients send."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode() if scheme.lower() == "bearer" else b""
