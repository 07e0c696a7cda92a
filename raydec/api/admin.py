"""The routes under /admin/, which change a running deployment. They take the admin key, and never a client's."""

from typing import NamedTuple, Protocol

from fastapi import FastAPI, Request
from pydantic import Field
from starlette.responses import JSONResponse, Response

from raydec.api.backend import Backend
from raydec.api.body import RequestBody
from raydec.api.body_budget import BodyBudget
from raydec.core.errors import RequestError
from raydec.core.settings import is_drafter_name, normalize_drafter

_MAX_PROFILE_STEPS = 100  # a trace grows by thousands of events a step, and the replica pauses to write it


class DrafterControl(Protocol):
    async def drafters(self) -> dict[str, str]:
        """Returns each drafter as `--drafter` would give it, by name."""

    async def set_drafter(self, name: str, drafter: str | None) -> None:
        """Loads or replaces a drafter, or with None removes it. Returns once every replica has. May raise ApiError."""


class ReplicaControl(Protocol):
    """Each method takes a replica's id, and may raise ApiError."""

    async def drain(self, replica: str) -> None:
        """Returns once the replica has stopped taking requests. It is replaced when its streams have left."""

    async def profile(self, replica: str, num_steps: int, wait_seconds: float) -> bytes:
        """Returns a gzipped trace of the replica's next steps, the first of which must come in `wait_seconds`."""


class Admin(NamedTuple):
    drafters: DrafterControl
    replicas: ReplicaControl


class _ProfileBody(RequestBody):
    steps: int = Field(8, ge=1, le=_MAX_PROFILE_STEPS)
    wait_seconds: float = Field(30, gt=0, le=600)


class _DrafterBody(RequestBody):
    drafter: str


def add_admin_routes(app: FastAPI, admin: Admin, backend: Backend, bodies: BodyBudget) -> None:
    @app.get("/admin/drafters")
    async def list_drafters() -> Response:
        return JSONResponse({"drafters": await admin.drafters.drafters()})

    @app.put("/admin/drafters/{name}")
    async def load_drafter(name: str, http_request: Request) -> Response:
        if not is_drafter_name(name):
            raise RequestError("name", "must be up to 64 letters, digits, dots, dashes and underscores")
        async with bodies.read(http_request, caller="") as raw:
            drafter = normalize_drafter(_DrafterBody.parse(raw).drafter.strip())
        if drafter in ("", "none"):
            raise RequestError("drafter", "must be ngram, mtp, a hub id or a folder")
        await admin.drafters.set_drafter(name, drafter)
        return await list_drafters()

    @app.delete("/admin/drafters/{name}")
    async def remove_drafter(name: str) -> Response:
        await admin.drafters.set_drafter(name, None)
        return await list_drafters()

    @app.post("/admin/replicas/{replica}/drain")
    async def drain_replica(replica: str) -> Response:
        await admin.replicas.drain(replica)
        return JSONResponse({"id": replica, "state": "draining"})

    @app.post("/admin/replicas/{replica}/profile")
    async def profile_replica(replica: str, http_request: Request) -> Response:
        async with bodies.read(http_request, caller="") as raw:
            body = _ProfileBody.parse(raw or b"{}")
        trace = await admin.replicas.profile(replica, body.steps, body.wait_seconds)
        return Response(trace, media_type="application/gzip")

    @app.get("/admin/replicas")
    async def list_replicas() -> Response:
        return JSONResponse({"replicas": backend.status()["replicas"]})
