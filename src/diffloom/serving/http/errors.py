"""Error responses. OpenAI's clients read their `error` object, and A1111's clients read their `detail`."""

import math
from dataclasses import dataclass, field
from typing import Any

from fastapi.responses import JSONResponse
from pydantic import BaseModel

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None
    request_id: str


class ErrorBody(BaseModel):
    """The body of every error response."""

    error: Error
    detail: str


@dataclass(eq=False)
class ApiError(Exception):
    """An error that is sent to the client with an HTTP status. `param` is the request field that caused it."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def body(self, request_id: str) -> dict[str, Any]:
        """Return the error as the JSON body of a response."""
        error = Error(
            message=_valid_unicode(self.message),
            type=_ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error"),
            param=self.param and _valid_unicode(self.param),
            code=self.code,
            request_id=request_id,
        )
        return ErrorBody(error=error, detail=error.message).model_dump()

    def response(self, request_id: str) -> JSONResponse:
        # Without this header, OpenAI's SDK sends a failed request twice more.
        retry = {"x-should-retry": "true" if self.status == 429 else "false"}
        return JSONResponse(self.body(request_id), self.status, retry | self.headers)


def _valid_unicode(text: str) -> str:
    """Replace lone surrogates, which a client's JSON can contain but UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def client_disconnected() -> ApiError:
    """Return the error that ends a request whose client has closed the connection. 499 is nginx's status for that."""
    return ApiError(499, "the client closed the connection before the response was ready")


def queue_full(retry_seconds: float = 1) -> ApiError:
    """Return the 429 error that asks the client to retry after some seconds."""
    headers = {"Retry-After": str(math.ceil(retry_seconds))}
    return ApiError(429, "the queue is full; try again shortly", code="queue_full", headers=headers)


def from_validation_errors(errors: Any) -> ApiError:
    """Convert the first of pydantic's errors to a 400 error. The bad value is not quoted, since it may be an image."""
    first = errors[0]
    name = ".".join(str(part) for part in first["loc"] if part not in ("body", "query"))[:100]
    if first["type"] == "json_invalid" or not name:
        return ApiError(400, "the body must be a JSON object, sent as application/json")
    if first["type"] == "extra_forbidden":
        return ApiError(400, f"there is no parameter {name!r}; /openapi.json lists them", name, "unknown_parameter")
    return ApiError(400, f"{name}: {first['msg'].removeprefix('Value error, ')}", name)
