"""Giving each HTTP request an id, and recording it in the log and the metrics."""

import json
import logging
import re
import time
import uuid
from contextvars import ContextVar
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from diffloom.io.logs import log
from diffloom.serving.http.errors import ApiError
from diffloom.serving.queue.metrics import Metrics
from diffloom.serving.settings import ServerSettings

ID_HEADER = "X-Request-Id"
_METHODS = "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; media-src blob:; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
}


@dataclass
class RequestContext:
    """The values for one request's log line, which the routes fill in as they serve it."""

    id: str
    key: str = ""
    """The name of the request's API key."""
    model: str = ""
    status: int = 499
    """The HTTP status to log. 499 means that the client disconnected, and a stream that fails replaces its 200."""
    images: int = 0
    queue_seconds: float = 0
    generation_seconds: float = 0
    prompt: str | None = None


current_request: ContextVar[RequestContext] = ContextVar("request")


@dataclass(eq=False)
class LoggingMiddleware:
    """The outermost middleware, which gives each request an id, logs it, and turns a crash into a 500 response.

    It also adds the root path to the request's path, so that it does not matter whether a proxy has stripped it.
    """

    app: ASGIApp
    settings: ServerSettings
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        sent_id = Headers(scope=scope).get(ID_HEADER, "")
        context = RequestContext(sent_id if re.fullmatch(r"[A-Za-z0-9_.-]{8,64}", sent_id) else uuid.uuid4().hex)
        current_request.set(context)
        root = scope["root_path"] = self.settings.root_path
        if not f"{scope['path']}/".startswith(f"{root}/"):
            scope["path"] = root + scope["path"]
        has_started = has_ended = False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_started, has_ended
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS | {ID_HEADER: context.id})
                MutableHeaders(scope=message).setdefault("Cache-Control", "no-cache")
                context.status = message["status"]
                has_started = True
            elif not message.get("more_body"):
                has_ended = True
                self._count(context, scope)  # Before sending, so that the client finds its request in /metrics.
            await send(message)

        try:
            await self.app(scope, receive, send_with_headers)
            context.status = context.status if has_ended else 499
        except Exception:
            log.exception("the request %s failed", context.id)
            if not has_started:
                error = ApiError(500, "the server failed; its log has the details under this request's id")
                await error.response(context.id)(scope, receive, send_with_headers)
            context.status = 500
        finally:
            if not has_ended:
                self._count(context, scope)
            self._log(context, scope, time.monotonic() - started)

    def _count(self, context: RequestContext, scope: Scope) -> None:
        self.metrics.requests.labels(_route_of(scope), context.status, context.key, context.model).inc()

    def _log(self, context: RequestContext, scope: Scope, seconds: float) -> None:
        fields = {
            "id": context.id,
            "key": context.key,
            "model": context.model,
            "method": scope["method"] if scope["method"] in _METHODS else "other",
            "route": _route_of(scope),
            "status": context.status,
            "pictures": context.images,
            "waited": round(context.queue_seconds, 3),
            "drew": round(context.generation_seconds, 3),
            "seconds": round(seconds, 3),
        }
        if self.settings.log_prompts and context.prompt is not None:
            fields["prompt"] = context.prompt
        text = " ".join(f"{name}={_quote_if_needed(value)}" for name, value in fields.items())
        level = logging.DEBUG if fields["route"] == "/health" and context.status == 200 else logging.INFO
        log.log(level, "request %s", text, extra={"fields": {"message": "request"} | fields})


def _route_of(scope: Scope) -> str:
    """Return the matched route's pattern. The real path is not logged: it is untrusted, and an image's is secret."""
    return getattr(scope.get("route"), "path", "")


def _quote_if_needed(value: object) -> str:
    return str(value) if re.fullmatch(r"[\w.@+/{}:-]+", str(value), re.ASCII) else json.dumps(value)
