"""Adds the request bodies to the OpenAPI document. FastAPI can't find them, because routes parse their own."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema


def describe_bodies(app: FastAPI, bodies: Mapping[str, type[BaseModel]]) -> None:
    """`bodies` maps the path of each POST route to the model of its body."""
    generate_document = app.openapi

    @cache
    def document_with_bodies() -> dict[str, Any]:
        document = generate_document()
        references, definitions = models_json_schema(
            [(body, "validation") for body in bodies.values()], ref_template="#/components/schemas/{model}"
        )
        document.setdefault("components", {}).setdefault("schemas", {}).update(definitions["$defs"])
        for path, body in bodies.items():
            content = {"application/json": {"schema": references[body, "validation"]}}
            document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
        return document

    app.openapi = document_with_bodies  # type: ignore[method-assign]
