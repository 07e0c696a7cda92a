"""The API key. Only its digest leaves the process that was given it."""

import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from raydec.api.backend import ApiError
from raydec.api.console import FILES

_OPEN_PATHS = {"/health", *FILES}


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


class RequireKey:
    def __init__(self, app: ASGIApp, digest: bytes) -> None:
        self._app, self._digest = app, digest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in _OPEN_PATHS:
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key_digest(key.strip()), self._digest):
                error = ApiError(401, "invalid_api_key", "send the API key as `Authorization: Bearer KEY`")
                app = JSONResponse(error.body(), 401, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send)
