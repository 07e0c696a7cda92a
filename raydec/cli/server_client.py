"""Calls a running server's JSON routes, for the commands that inspect or change one."""

import json
import urllib.error
import urllib.request
from contextlib import suppress
from typing import Any

from raydec.core.errors import SetupError

DEFAULT_URL = "http://127.0.0.1:8000"


def server_root(url: str) -> str:
    """`url` may lack its scheme, or end in `/v1` as an OpenAI client's does."""
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def call_server(
    url: str, path: str, key: str | None, expected: str, *, timeout: float, method: str = "GET", body: Any = None
) -> dict[str, Any]:
    """Returns the answer, which must have the field `expected`. Any failure raises `SetupError`."""
    root = server_root(url)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    data = None if body is None else json.dumps(body).encode()
    try:
        request = urllib.request.Request(root + path, data, headers, method=method)
        with urllib.request.urlopen(request, timeout=timeout) as response:
            answer = json.load(response)
    except urllib.error.HTTPError as error:
        raise SetupError(f"{root} answered {error.code}{_explanation(error, path)}") from error
    except (OSError, ValueError) as error:
        cause = getattr(error, "reason", type(error).__name__)
        raise SetupError(f"no raydec server answers at {root}: {cause}") from error
    if not isinstance(answer, dict) or expected not in answer:
        raise SetupError(f"{root} is not a raydec server")
    return answer


def _explanation(error: urllib.error.HTTPError, path: str) -> str:
    if error.code == 401 and not path.startswith("/admin/"):
        return "; give its key with --api-key or RAYDEC_API_KEY"
    with suppress(ValueError, KeyError, TypeError):
        return f": {json.load(error)['error']['message']}"
    return ""
