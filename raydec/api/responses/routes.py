"""The routes of OpenAI's Responses API."""

import zlib
from functools import partial

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response

from raydec.api.backend import ApiError
from raydec.api.body import RequestBody
from raydec.api.frontend import Frontend
from raydec.api.responses.parsing import parse_response
from raydec.api.responses.response_builder import ResponsesBuilder, failed_stream
from raydec.api.responses.schemas import RESPONSE_ID, ResponsesBody
from raydec.api.streaming import EVENT_STREAM
from raydec.core.errors import ContextLengthError

BODIES: dict[str, type[RequestBody]] = {"/v1/responses": ResponsesBody}


def add_routes(app: FastAPI, frontend: Frontend) -> None:
    builder = partial(ResponsesBuilder, model_name=frontend.model_name, can_store=frontend.store is not None)

    @app.post("/v1/responses")
    async def create_response(http_request: Request) -> Response:
        try:
            return await frontend.generate(http_request, ResponsesBody, parse_response, builder)
        except ContextLengthError as error:
            # Codex accepts only events, and knows this error only as one. Other clients are better served by a 400.
            if http_request.headers.get("accept") != EVENT_STREAM:
                raise
            api_error = ApiError.of(error)
            frontend.report_refusal(http_request, api_error)
            return Response(failed_stream(frontend.model_name, api_error), media_type=EVENT_STREAM)

    async def load(http_request: Request, response_id: str) -> bytes:
        keys = [f"{response_id}/response"] if RESPONSE_ID.fullmatch(response_id) else []
        found = await frontend.load_stored(http_request, keys)
        if not found:
            message = f"response with id {response_id!r:.80} not found; it may have expired"
            raise ApiError(404, "response_not_found", message)
        return found[keys[0]]

    @app.get("/v1/responses/{response_id}")
    async def get_response(http_request: Request, response_id: str) -> Response:
        return Response(zlib.decompress(await load(http_request, response_id)), media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(http_request: Request, response_id: str) -> Response:
        await load(http_request, response_id)
        assert frontend.store
        await frontend.store.delete(http_request.state.caller.name, response_id)
        return JSONResponse({"id": response_id, "object": "response.deleted", "deleted": True})
