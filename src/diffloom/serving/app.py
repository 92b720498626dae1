"""The web application: both APIs, the page, health and metrics."""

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
from diffloom.serving.http.context import ID_HEADER, Logbook
from diffloom.serving.http.errors import ErrorBody, RefusedError, invalid
from diffloom.serving.http.guard import Guard
from diffloom.serving.openai import routes as openai
from diffloom.serving.openai import videos
from diffloom.serving.requests.service import Service

_PAGE = Path(__file__).with_name("page")


async def _refuse(request: Request, error: Any) -> Response:
    if isinstance(error, RequestValidationError):
        error = invalid(error.errors())
    elif isinstance(error, HTTPException):
        error = RefusedError(error.status_code, error.detail, headers=dict(error.headers or {}))
    elif isinstance(error, ClientDisconnect):
        error = RefusedError(499, "the client has left")
    return error.response()


def make_app(service: Service) -> FastAPI:
    errors: Any = {status: {"model": ErrorBody} for status in ("4XX", "5XX")}
    # FastAPI's own pages for the schema would load scripts from elsewhere.
    app = FastAPI(title="diffloom", version="1", docs_url=None, redoc_url=None, responses=errors)
    settings = service.settings
    app.add_middleware(Guard, settings=settings)  # Each one that is added encloses those before it.
    if settings.allow_origin:
        sent = {
            "allow_methods": ["GET", "POST", "DELETE"],
            "allow_headers": ["*"],
            "expose_headers": [ID_HEADER, "Retry-After"],
        }
        app.add_middleware(CORSMiddleware, allow_origins=settings.allow_origin, **sent)  # type: ignore[arg-type]
    app.add_middleware(Logbook, settings=settings, metrics=service.dispatcher.metrics)
    for kind in (RefusedError, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    app.include_router(openai.routes(service))
    app.include_router(videos.routes(service))
    app.include_router(a1111.routes(service))
    app.mount("/page", StaticFiles(directory=_PAGE))

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_PAGE / "index.html")

    @app.get("/health")
    async def health() -> dict[str, str]:
        """The server listens only once it can draw. It answers 503 once it has been told to stop."""
        if service.is_draining:
            raise RefusedError(503, "the server is stopping")
        return {"status": "ok"}

    @app.get("/metrics", response_class=PlainTextResponse, responses={"4XX": {"content": {"application/json": {}}}})
    async def metrics() -> Response:
        return Response(generate_latest(service.dispatcher.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
