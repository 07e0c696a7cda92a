"""Serves the web console. Its static files say nothing about the deployment, so they need no API key."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

_FOLDER = Path(__file__).parents[1] / "console"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
FILES_BY_URL = {"/": _FOLDER / "index.html"} | {
    f"/console/{path.name}": path for path in _FOLDER.iterdir() if path.suffix in (".css", ".js")
}


def _static_route(path: Path) -> Callable[[Request], Awaitable[Response]]:
    content = path.read_bytes()

    async def route(request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])

    return route


def add_console(app: FastAPI) -> None:
    for url, path in FILES_BY_URL.items():
        app.add_route(url, _static_route(path), include_in_schema=False)


def add_roofline(app: FastAPI, compute_data: Callable[[], dict[str, Any]]) -> FastAPI:
    """Serves the data of the console's roofline view. `compute_data` is slow, so it runs once, on first use."""
    lock = asyncio.Lock()
    content = ""

    async def route(request: Request) -> Response:
        nonlocal content
        async with lock:
            if not content:
                content = json.dumps(await asyncio.to_thread(compute_data))
        return Response(content, media_type="application/json")

    app.add_route("/console/roofline.json", route, include_in_schema=False)
    return app
