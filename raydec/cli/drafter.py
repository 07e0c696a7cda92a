"""`raydec drafter`: lists, loads and removes the drafters of a running server."""

import os
from typing import Annotated, Any
from urllib.parse import quote

import typer

from raydec.cli.server_client import DEFAULT_URL, AdminKeyOption, UrlOption, call_server, require_admin_key

_TIMEOUT_SECONDS = 1900  # the server answers once every replica has made the change, or gives up sooner than this

app = typer.Typer(help="List, load and remove the drafters of a running server.", no_args_is_help=True)

_Name = Annotated[str, typer.Argument(help="The name that requests select it by. `--drafter`'s is `default`.")]


def _call(url: str, admin_key: str | None, method: str, name: str = "", body: Any = None) -> None:
    admin_key = require_admin_key(admin_key)
    path = f"/admin/drafters/{quote(name, safe='')}".rstrip("/")
    answer = call_server(url, path, admin_key, "drafters", method=method, body=body, timeout=_TIMEOUT_SECONDS)
    for each, drafter in answer["drafters"].items():
        print(f"{each}={drafter}")


@app.command("list")
def list_drafters(url: UrlOption = DEFAULT_URL, admin_key: AdminKeyOption = None) -> None:
    """Print each drafter as NAME=DRAFTER."""
    _call(url, admin_key, "GET")


@app.command()
def load(
    name: _Name,
    drafter: Annotated[str, typer.Argument(help="ngram, mtp, a hub id, or a folder that the replicas can read.")],
    url: UrlOption = DEFAULT_URL,
    admin_key: AdminKeyOption = None,
) -> None:
    """Load a drafter on every replica, in place of any that has this name. If one can't load it, nothing changes."""
    _call(url, admin_key, "PUT", name, {"drafter": os.path.abspath(drafter) if os.path.isdir(drafter) else drafter})


@app.command()
def remove(name: _Name, url: UrlOption = DEFAULT_URL, admin_key: AdminKeyOption = None) -> None:
    """Remove a drafter. Its running requests go on with the default one."""
    _call(url, admin_key, "DELETE", name)
