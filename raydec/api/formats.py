"""The wire formats that the server speaks. This is the only module that imports them.

To add one, give it a folder like `openai/`, which parses bodies into a `GenerationRequest` and implements
`ResponseBuilder`, and list it here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from fastapi import FastAPI
from starlette.responses import JSONResponse

from raydec.api.anthropic import response_builder as anthropic_builder
from raydec.api.anthropic import routes as anthropic_routes
from raydec.api.backend import ApiError
from raydec.api.body import RequestBody
from raydec.api.frontend import Frontend
from raydec.api.openai import routes as openai_routes
from raydec.api.response_builder import Json, error_body
from raydec.api.responses import routes as responses_routes
from raydec.api.streaming import json_error_response


@dataclass(frozen=True)
class WireFormat:
    add_routes: Callable[[FastAPI, Frontend], None]
    bodies: Mapping[str, type[RequestBody]]  # the body of each POST route, by its path
    error_body: Callable[[ApiError], Json]


_OPENAI = WireFormat(openai_routes.add_routes, openai_routes.BODIES, error_body)
WIRE_FORMATS = (
    _OPENAI,
    WireFormat(responses_routes.add_routes, responses_routes.BODIES, error_body),
    WireFormat(anthropic_routes.add_routes, anthropic_routes.BODIES, anthropic_builder.error_body),
)


def error_response(error: ApiError, path: str) -> JSONResponse:
    """Renders an error in the wire format that has a POST route at `path`, and in OpenAI's for any other path."""
    wire_format = next((each for each in WIRE_FORMATS if path in each.bodies), _OPENAI)
    return json_error_response(error, wire_format.error_body(error))
