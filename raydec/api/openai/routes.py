"""OpenAI's routes, and vLLM's /tokenize and /detokenize."""

from datetime import UTC, datetime
from functools import partial

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response

from raydec.api.body import RequestBody
from raydec.api.frontend import Frontend
from raydec.api.openai.chat_schemas import ChatBody, TokenizeBody
from raydec.api.openai.parsing import parse_chat, parse_completion, parse_tokenize
from raydec.api.openai.response_builder import ChatResponseBuilder, CompletionResponseBuilder
from raydec.api.openai.schemas import CompletionBody, DetokenizeBody
from raydec.inputs.processor import InputProcessor

# The body of each POST route, by its path.
BODIES: dict[str, type[RequestBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}


def add_routes(app: FastAPI, frontend: Frontend) -> None:
    _add_generation_routes(app, frontend)
    _add_tokenizer_routes(app, frontend)
    _add_model_routes(app, frontend)


def _add_generation_routes(app: FastAPI, frontend: Frontend) -> None:
    tokenizer = frontend.input_processor.tokenizer
    chat_builder = partial(ChatResponseBuilder, model_name=frontend.model_name, tokenizer=tokenizer)
    completion_builder = partial(CompletionResponseBuilder, model_name=frontend.model_name, tokenizer=tokenizer)

    @app.post("/v1/chat/completions")
    async def chat(http_request: Request) -> Response:
        return await frontend.generate(http_request, ChatBody, parse_chat, chat_builder)

    @app.post("/v1/completions")
    async def completions(http_request: Request) -> Response:
        return await frontend.generate(http_request, CompletionBody, parse_completion, completion_builder)


def _encode(input_processor: InputProcessor, body: TokenizeBody) -> Response:
    tokens = input_processor.tokenize(parse_tokenize(body), body.add_special_tokens)
    return JSONResponse({"count": len(tokens), "max_model_len": input_processor.limits.max_model_len, "tokens": tokens})


def _decode(input_processor: InputProcessor, body: DetokenizeBody) -> Response:
    return JSONResponse({"prompt": input_processor.detokenize(body.tokens)})


def _add_tokenizer_routes(app: FastAPI, frontend: Frontend) -> None:
    @app.post("/tokenize")
    async def tokenize(http_request: Request) -> Response:
        return await frontend.respond(http_request, TokenizeBody, partial(_encode, frontend.input_processor))

    @app.post("/detokenize")
    async def detokenize(http_request: Request) -> Response:
        return await frontend.respond(http_request, DetokenizeBody, partial(_decode, frontend.input_processor))


def _add_model_routes(app: FastAPI, frontend: Frontend) -> None:
    """Anthropic's clients call the same paths, so each answer also has the fields that they read."""
    now = datetime.now(UTC)
    max_model_len = frontend.input_processor.limits.max_model_len
    ours = {"object": "model", "created": int(now.timestamp()), "owned_by": "raydec", "max_model_len": max_model_len}
    theirs = {"type": "model", "created_at": now.isoformat(), "lifecycle": "active", "max_input_tokens": max_model_len}
    cards = {name: {"id": name, "display_name": name} | ours | theirs for name in frontend.model_names}

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": list(cards.values()), "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        frontend.check_model(name)
        return JSONResponse(cards.get(name, cards[frontend.model_name]))
