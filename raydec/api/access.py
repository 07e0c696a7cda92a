"""API key authentication."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from raydec.api.backend import ApiError
from raydec.api.console import FILES_BY_URL
from raydec.api.formats import error_response
from raydec.api.keys import ApiKeys, key_digest

_PUBLIC_PATHS = {"/health", *FILES_BY_URL}
_ADMIN_PREFIX = "/admin/"


class ApiKeyMiddleware:
    """Answers 401 unless a request has the right key as its bearer token or its `x-api-key`, or needs none.

    A client's route finds who sent it in `request.state.caller`. With no admin key, nobody may use those under /admin/.
    """

    def __init__(self, app: ASGIApp, keys: ApiKeys, on_refusal: Callable[[Request, ApiError], None]) -> None:
        self._app = app
        self._keys = keys
        self._on_refusal = on_refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._authenticate(scope) if scope["type"] == "http" else None
        if error is None:
            await self._app(scope, receive, send)
            return
        self._on_refusal(Request(scope), error)
        response = error_response(error, scope["path"])
        response.headers["WWW-Authenticate"] = "Bearer"
        await response(scope, receive, send)

    def _authenticate(self, scope: Scope) -> ApiError | None:
        key = _bearer_token(scope)
        if not scope["path"].removeprefix(scope.get("root_path", "")).startswith(_ADMIN_PREFIX):
            caller = self._keys.caller(key) or self._keys.caller(Headers(scope=scope).get("x-api-key"))
            Request(scope).state.caller = caller
            if caller or scope["path"] in _PUBLIC_PATHS:
                return None
            return ApiError(401, "invalid_api_key", "send the API key as `Authorization: Bearer KEY` or `x-api-key`")
        if self._keys.admin_digest is None:
            return ApiError(401, "invalid_admin_key", "this server was started without an admin_key")
        if key and key_digest(key) == self._keys.admin_digest:
            return None
        return ApiError(401, "invalid_admin_key", "send the admin key as `Authorization: Bearer KEY`")


def _bearer_token(scope: Scope) -> str | None:
    scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else None
