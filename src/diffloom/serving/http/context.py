"""A request's id, its line in the log, and its count in the metrics."""

import json
import logging
import re
import time
import uuid
from contextvars import ContextVar
from dataclasses import dataclass, field

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from diffloom.io.logs import log
from diffloom.serving.metrics import Metrics
from diffloom.serving.settings import ServerSettings

ID_HEADER = "X-Request-Id"
_METHODS = "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; media-src blob:; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
}


@dataclass
class RequestContext:
    """What the routes find out about a request while they serve it."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    key: str = ""
    model: str = ""
    status: int = 499
    """A stream that fails after it has begun replaces its 200. 499 means that the client has left."""
    images: int = 0
    waited: float = 0
    drew: float = 0
    prompt: str | None = None


_current: ContextVar[RequestContext | None] = ContextVar("visit", default=None)


def current_context() -> RequestContext:
    return _current.get() or RequestContext()


class Logbook:
    """The outermost middleware. It also puts the server under its root path, whether or not a proxy strips that."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, metrics: Metrics) -> None:
        self._app, self._settings, self._metrics = app, settings, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given, started, root = Headers(scope=scope).get(ID_HEADER, ""), time.monotonic(), self._settings.root_path
        _current.set(
            visit := RequestContext(given) if re.fullmatch(r"[A-Za-z0-9_.-]{8,64}", given) else RequestContext()
        )
        scope["root_path"], has_answered, has_ended = root, False, False
        if not f"{scope['path']}/".startswith(f"{root}/"):
            scope["path"] = root + scope["path"]

        async def stamped(message: Message) -> None:
            nonlocal has_answered, has_ended
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS | {ID_HEADER: visit.id})
                MutableHeaders(scope=message).setdefault("Cache-Control", "no-cache")
                visit.status, has_answered = message["status"], True
            elif not message.get("more_body"):
                has_ended = True
                self._count(visit, scope)
            await send(message)

        try:
            await self._app(scope, receive, stamped)
            visit.status = visit.status if has_ended else 499
        except Exception as error:
            log.error("the request %s failed", visit.id, exc_info=error)
            if not has_answered:
                message = "the server has failed; its log has the details under this request's id"
                body = {"message": message, "type": "server_error", "param": None, "code": None, "request_id": visit.id}
                await JSONResponse({"error": body, "detail": message}, 500)(scope, receive, stamped)
            visit.status = 500
        finally:
            if not has_ended:
                self._count(visit, scope)
            self._write(visit, scope, time.monotonic() - started)
        return None

    def _count(self, visit: RequestContext, scope: Scope) -> None:
        self._metrics.requests.labels(_route_of(scope), visit.status, visit.key, visit.model).inc()

    def _write(self, visit: RequestContext, scope: Scope, seconds: float) -> None:
        method, route = scope["method"] if scope["method"] in _METHODS else "other", _route_of(scope)
        fields = {"id": visit.id, "key": visit.key, "model": visit.model, "method": method, "route": route}
        counts = {"status": visit.status, "pictures": visit.images}
        times = {
            name: round(each, 3)
            for name, each in (("waited", visit.waited), ("drew", visit.drew), ("seconds", seconds))
        }
        prompt = {"prompt": visit.prompt} if self._settings.log_prompts and visit.prompt is not None else {}
        line = fields | counts | times | prompt
        text = " ".join(f"{name}={_as_word(value)}" for name, value in line.items())
        level = logging.DEBUG if route == "/health" and visit.status == 200 else logging.INFO
        log.log(level, "request %s", text, extra={"fields": {"message": "request"} | line})


def _route_of(scope: Scope) -> str:
    """A path would be the client's text, and that of an image is a secret."""
    return getattr(scope.get("route"), "path", "")


def _as_word(value: object) -> str:
    return str(value) if re.fullmatch(r"[\w.@+/{}:-]+", str(value), re.ASCII) else json.dumps(value)
