"""Completes the OpenAPI document. Routes parse their own bodies, so FastAPI doesn't know them."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema


def describe_bodies(app: FastAPI, bodies: Mapping[str, type[BaseModel]]) -> None:
    generate = app.openapi

    @cache
    def document() -> dict[str, Any]:
        described = generate()
        references, shared = models_json_schema(
            [(body, "validation") for body in bodies.values()], ref_template="#/components/schemas/{model}"
        )
        described.setdefault("components", {}).setdefault("schemas", {}).update(shared["$defs"])
        for path, body in bodies.items():
            content = {"application/json": {"schema": references[body, "validation"]}}
            described["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
        return described

    app.openapi = document  # type: ignore[method-assign]
