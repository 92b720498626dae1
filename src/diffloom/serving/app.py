"""The FastAPI application: the OpenAI and A1111 APIs, the web page, /health and /metrics."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from diffloom.serving.a1111 import routes as a1111
from diffloom.serving.http.context import ID_HEADER, LoggingMiddleware, current_request
from diffloom.serving.http.errors import ApiError, ErrorBody, client_disconnected, from_validation_errors
from diffloom.serving.http.guard import AccessMiddleware
from diffloom.serving.openai import routes as openai
from diffloom.serving.openai import videos
from diffloom.serving.requests.service import Service

_PAGE = Path(__file__).with_name("page")


async def _error_response(request: Request, error: Any) -> Response:
    """Answer with our own error body, for FastAPI's and Starlette's errors too."""
    if isinstance(error, RequestValidationError):
        error = from_validation_errors(error.errors())
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail, headers=dict(error.headers or {}))
    elif isinstance(error, ClientDisconnect):
        error = client_disconnected()
    return error.response(current_request.get().id)


def make_app(service: Service) -> FastAPI:
    """Build the application, with its middleware and all its routes."""
    app = FastAPI(
        title="diffloom",
        version="1",
        docs_url=None,  # FastAPI's documentation pages would load scripts from other sites.
        redoc_url=None,
        responses={"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}},
        exception_handlers=dict.fromkeys(
            (ApiError, RequestValidationError, HTTPException, ClientDisconnect), _error_response
        ),
    )
    app.add_middleware(AccessMiddleware, settings=service.settings)  # Each middleware wraps those added before it.
    if service.settings.allow_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=service.settings.allow_origin,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=[ID_HEADER, "Retry-After"],
        )
    app.add_middleware(LoggingMiddleware, settings=service.settings, metrics=service.dispatcher.metrics)
    for api in (openai, videos, a1111):
        app.include_router(api.routes(service))
    app.mount("/page", StaticFiles(directory=_PAGE))

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_PAGE / "index.html")

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answer 200 while the server is ready for requests, and 503 once it has been told to stop."""
        if service.is_draining:
            raise ApiError(503, "the server is shutting down; try again once it has restarted")
        return {"status": "ok"}

    @app.get("/metrics", response_class=PlainTextResponse, responses={"4XX": {"content": {"application/json": {}}}})
    async def metrics() -> Response:
        """Return the server's metrics in Prometheus' text format."""
        service.dispatcher.update_gauges()
        return Response(generate_latest(service.dispatcher.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
