"""Builds the ASGI application: each wire format's routes, the operator's routes, the console and the middleware."""

from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, PlainTextResponse, Response

from raydec.api.access import ApiKeyMiddleware
from raydec.api.admin import Admin, add_admin_routes
from raydec.api.backend import ApiError, Backend
from raydec.api.console import add_console
from raydec.api.formats import WIRE_FORMATS, error_response
from raydec.api.frontend import Frontend, InputWorkers
from raydec.api.keys import ApiKeys
from raydec.api.openapi import describe_bodies
from raydec.api.response_store import ResponseStore
from raydec.core.errors import RequestError
from raydec.core.settings import ServeSettings
from raydec.inputs.processor import InputProcessor

REPLICAS_HEADER = "x-raydec-replicas"


def create_app(
    backend: Backend,
    settings: ServeSettings,
    input_processor: InputProcessor,
    workers: InputWorkers,
    keys: ApiKeys,
    store: ResponseStore | None,
    admin: Admin | None = None,
) -> FastAPI:
    """`admin` carries out the routes under /admin/."""
    frontend = Frontend(backend, settings, input_processor, workers, store)
    error_types = (RequestError, ApiError, HTTPException, Exception)
    handlers: dict[Any, Any] = dict.fromkeys(error_types, partial(_handle_error, frontend))
    app = FastAPI(title="raydec", docs_url=None, redoc_url=None, exception_handlers=handlers)
    for wire_format in WIRE_FORMATS:
        wire_format.add_routes(app, frontend)
    describe_bodies(app, {path: body for each in WIRE_FORMATS for path, body in each.bodies.items()})
    _add_operator_routes(app, backend)
    add_console(app)

    if admin:
        add_admin_routes(app, admin, backend, frontend.bodies)
    app.add_middleware(ApiKeyMiddleware, keys=keys, on_refusal=frontend.report_refusal)
    if settings.origins:  # added last so that it runs first, because a browser's preflight request has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after", "x-raydec-warnings"],
        )
    return app


def _add_operator_routes(app: FastAPI, backend: Backend) -> None:
    @app.get("/health")
    async def health() -> Response:
        response: Response = JSONResponse({"status": "ok"})
        if not backend.accepting():
            error = ApiError(503, "not_ready", "the server is starting or stopping, or its queue is full")
            response = error_response(error, "/health")
        response.headers[REPLICAS_HEADER] = str(backend.num_replicas())
        return response

    @app.get("/status")
    async def status() -> Response:
        return JSONResponse(backend.status())

    @app.get("/metrics")
    async def metrics() -> Response:
        return PlainTextResponse(await backend.metrics(), media_type="text/plain; version=0.0.4")


async def _handle_error(frontend: Frontend, http_request: Request, error: Exception) -> Response:
    """Answers with an error body. The client never sees the message of an unexpected exception."""
    if isinstance(error, ApiError):
        api_error = error
    elif isinstance(error, RequestError):
        api_error = ApiError.of(error)
    elif isinstance(error, HTTPException):  # no route has this path, or this method
        message = f"{error.detail}: {http_request.method} {http_request.url.path}"
        api_error = ApiError(error.status_code, "unknown_route", message)
    else:
        api_error = ApiError(500, "internal_error", "internal error")
    frontend.report_refusal(http_request, api_error)
    return error_response(api_error, http_request.scope["path"])
