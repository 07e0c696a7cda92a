"""API key authentication. Routers receive only the key's SHA-256 digest, so the key never passes through Ray."""

import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from raydec.api.backend import ApiError
from raydec.api.console import FILES_BY_URL
from raydec.api.formats import error_response

_PUBLIC_PATHS = {"/health", *FILES_BY_URL}


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


class ApiKeyMiddleware:
    """Answers 401 unless a request has the key as its bearer token, or is for a public path."""

    def __init__(self, app: ASGIApp, digest: bytes) -> None:
        self._app = app
        self._digest = digest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _PUBLIC_PATHS or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        error = ApiError(401, "invalid_api_key", "send the API key as `Authorization: Bearer KEY`")
        response = error_response(error, scope["path"])
        response.headers["WWW-Authenticate"] = "Bearer"
        await response(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(key_digest(key.strip()), self._digest)
