"""API key authentication. Routers receive only the keys' SHA-256 digests, so no key passes through Ray."""

import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from raydec.api.backend import ApiError
from raydec.api.console import FILES_BY_URL
from raydec.api.formats import error_response

_PUBLIC_PATHS = {"/health", *FILES_BY_URL}
_ADMIN_PREFIX = "/admin/"


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


class ApiKeyMiddleware:
    """Answers 401 unless a request has the right key as its bearer token, or needs none.

    With no `digest` the clients' routes are open. With no `admin_digest`, nobody may use those under /admin/.
    """

    def __init__(self, app: ASGIApp, digest: bytes | None, admin_digest: bytes | None) -> None:
        self._app = app
        self._digest = digest
        self._admin_digest = admin_digest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(scope) if scope["type"] == "http" else None
        if error is None:
            await self._app(scope, receive, send)
            return
        response = error_response(error, scope["path"])
        response.headers["WWW-Authenticate"] = "Bearer"
        await response(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        if not scope["path"].removeprefix(scope.get("root_path", "")).startswith(_ADMIN_PREFIX):
            if self._digest is None or scope["path"] in _PUBLIC_PATHS or _has_key(scope, self._digest):
                return None
            return ApiError(401, "invalid_api_key", "send the API key as `Authorization: Bearer KEY`")
        if self._admin_digest is None:
            return ApiError(401, "invalid_admin_key", "this server was started without an admin_key")
        if _has_key(scope, self._admin_digest):
            return None
        return ApiError(401, "invalid_admin_key", "send the admin key as `Authorization: Bearer KEY`")


def _has_key(scope: Scope, digest: bytes) -> bool:
    scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(key_digest(key.strip()), digest)
