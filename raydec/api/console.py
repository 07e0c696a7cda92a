"""The console's routes. Its files hold nothing of the deployment, so they are served without the API key."""

import asyncio
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

_FOLDER = Path(__file__).parents[1] / "console"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
FILES = {"/": _FOLDER / "index.html"} | {
    f"/console/{path.name}": path for path in _FOLDER.iterdir() if path.suffix in (".css", ".js")
}


def _serving(path: Path) -> Callable[[Request], Any]:
    content = path.read_bytes()

    async def route(request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=_TYPES[path.suffix])

    return route


def add_console(app: FastAPI) -> None:
    for url, path in FILES.items():
        app.add_route(url, _serving(path), include_in_schema=False)


def add_roofline(app: FastAPI, count: Callable[[], dict[str, Any]]) -> FastAPI:
    """`count` takes a while, so it is called once, in a thread, when the roofline is first opened."""
    lock, content = asyncio.Lock(), ""

    async def route(request: Request) -> Response:
        nonlocal content
        async with lock:
            content = content or json.dumps(await asyncio.to_thread(count))
        return Response(content, media_type="application/json")

    app.add_route("/console/roofline.json", route, include_in_schema=False)
    return app
