"""The routes under /admin/, which change a running deployment. They take the admin key, and never a client's."""

from typing import Protocol

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response

from raydec.api.body import RequestBody
from raydec.api.body_budget import BodyBudget
from raydec.core.errors import RequestError
from raydec.core.settings import is_drafter_name, normalize_drafter


class Admin(Protocol):
    async def drafters(self) -> dict[str, str]:
        """Returns each drafter as `--drafter` would give it, by name."""

    async def set_drafter(self, name: str, drafter: str | None) -> None:
        """Loads or replaces a drafter, or with None removes it. Returns once every replica has. May raise ApiError."""


class _DrafterBody(RequestBody):
    drafter: str


def add_admin_routes(app: FastAPI, admin: Admin, bodies: BodyBudget) -> None:
    @app.get("/admin/drafters")
    async def list_drafters() -> Response:
        return JSONResponse({"drafters": await admin.drafters()})

    @app.put("/admin/drafters/{name}")
    async def load_drafter(name: str, http_request: Request) -> Response:
        if not is_drafter_name(name):
            raise RequestError("name", "must be up to 64 letters, digits, dots, dashes and underscores")
        async with bodies.read(http_request, caller="") as raw:
            drafter = normalize_drafter(_DrafterBody.parse(raw).drafter.strip())
        if drafter in ("", "none"):
            raise RequestError("drafter", "must be ngram, mtp, a hub id or a folder")
        await admin.set_drafter(name, drafter)
        return await list_drafters()

    @app.delete("/admin/drafters/{name}")
    async def remove_drafter(name: str) -> Response:
        await admin.set_drafter(name, None)
        return await list_drafters()
