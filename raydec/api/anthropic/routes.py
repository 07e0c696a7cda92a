"""Anthropic's routes."""

from functools import partial

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response

from raydec.api.anthropic.parsing import parse_chat, parse_messages
from raydec.api.anthropic.response_builder import MessageBuilder
from raydec.api.anthropic.schemas import MessagesBody
from raydec.api.body import RequestBody
from raydec.api.frontend import Frontend
from raydec.inputs.processor import InputProcessor

BODIES: dict[str, type[RequestBody]] = {"/v1/messages": MessagesBody, "/v1/messages/count_tokens": MessagesBody}


def _count(input_processor: InputProcessor, body: MessagesBody) -> Response:
    return JSONResponse({"input_tokens": len(input_processor.tokenize(parse_chat(body)))})


def add_routes(app: FastAPI, frontend: Frontend) -> None:
    builder = partial(MessageBuilder, model_name=frontend.model_name)

    @app.post("/v1/messages")
    async def messages(http_request: Request) -> Response:
        return await frontend.generate(http_request, MessagesBody, parse_messages, builder)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(http_request: Request) -> Response:
        return await frontend.respond(http_request, MessagesBody, partial(_count, frontend.input_processor))
