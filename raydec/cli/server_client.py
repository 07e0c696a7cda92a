"""Calls a running server's routes, for the commands that inspect or change one."""

import json
import urllib.error
import urllib.request
from contextlib import suppress
from typing import Annotated, Any

import typer

from raydec.core.errors import SetupError

DEFAULT_URL = "http://127.0.0.1:8000"
UrlOption = Annotated[str, typer.Option(help="The server's URL.")]
AdminKeyOption = Annotated[str | None, typer.Option(envvar="RAYDEC_ADMIN_KEY", help="The server's admin key.")]


def server_root(url: str) -> str:
    """`url` may lack its scheme, or end in `/v1` as an OpenAI client's does."""
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def require_admin_key(admin_key: str | None) -> str:
    if not admin_key:
        raise SetupError("give the server's admin key, with RAYDEC_ADMIN_KEY or --admin-key")
    return admin_key


def request_bytes(url: str, path: str, key: str | None, *, timeout: float, method: str, body: Any = None) -> bytes:
    """Returns the response's body. Any failure raises `SetupError`."""
    root = server_root(url)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    data = None if body is None else json.dumps(body).encode()
    try:
        request = urllib.request.Request(root + path, data, headers, method=method)
        with urllib.request.urlopen(request, timeout=timeout) as response:
            return bytes(response.read())
    except urllib.error.HTTPError as error:
        raise SetupError(f"{root} answered {error.code}{_explanation(error, path)}") from error
    except (OSError, ValueError) as error:
        cause = getattr(error, "reason", type(error).__name__)
        raise SetupError(f"no raydec server answers at {root}: {cause}") from error


def call_server(
    url: str, path: str, key: str | None, expected: str, *, timeout: float, method: str = "GET", body: Any = None
) -> dict[str, Any]:
    """Returns the JSON answer, which must have the field `expected`. Any failure raises `SetupError`."""
    raw = request_bytes(url, path, key, timeout=timeout, method=method, body=body)
    with suppress(ValueError):
        answer = json.loads(raw)
        if isinstance(answer, dict) and expected in answer:
            return answer
    raise SetupError(f"{server_root(url)} is not a raydec server")


def _explanation(error: urllib.error.HTTPError, path: str) -> str:
    if error.code == 401 and not path.startswith("/admin/"):
        return "; give its key with --api-key or RAYDEC_API_KEY"
    with suppress(ValueError, KeyError, TypeError):
        return f": {json.load(error)['error']['message']}"
    return ""
