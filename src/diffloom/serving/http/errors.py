"""Refusing a request, in the shape that OpenAI's clients read. A1111's read `detail`."""

import math
from typing import Any

from fastapi.responses import JSONResponse
from pydantic import BaseModel

from diffloom.serving.http.context import current_context

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None
    request_id: str


class ErrorBody(BaseModel):
    error: Error
    detail: str


class RefusedError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers or {}

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        message, param = (each and each.encode(errors="replace").decode() for each in (str(self), self.param))
        error = {
            "message": message,
            "type": kind,
            "param": param,
            "code": self.code,
            "request_id": current_context().id,
        }
        return {"error": error, "detail": message}

    def response(self) -> JSONResponse:
        # OpenAI's SDK would otherwise draw an image that fails two more times.
        retry = {"x-should-retry": "true" if self.status == 429 else "false"}
        return JSONResponse(self.body, self.status, retry | self.headers)


def queue_full(seconds: float = 1) -> RefusedError:
    wait = {"Retry-After": str(math.ceil(seconds))}
    return RefusedError(429, "the queue is full; try again shortly", code="queue_full", headers=wait)


def invalid(errors: Any) -> RefusedError:
    """Make a refusal from pydantic's errors. The values are not repeated, as they may be images."""
    first = errors[0]
    name = ".".join(str(each) for each in first["loc"] if each not in ("body", "query"))[:100]
    if first["type"] == "json_invalid" or not name:
        return RefusedError(400, "the body must be a JSON object, sent as application/json")
    if first["type"] == "extra_forbidden":
        return RefusedError(400, f"there is no parameter {name!r}; /openapi.json lists them", name, "unknown_parameter")
    return RefusedError(400, f"{name}: {first['msg']}", name)
