"""The schemas that zod and pydantic write for everyday types. A row is a name, an object's schema and a `value`."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import re
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import BaseModel, Field


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    good: bool


class Node(BaseModel):
    name: str
    children: list["Node"] = []


class Point(NamedTuple):
    x: int
    y: int


_PYDANTIC_TYPES = {
    "decimal": (decimal.Decimal, "12.50"),
    "money": (Annotated[decimal.Decimal, Field(max_digits=6, decimal_places=2, ge=0)], "12.50"),
    "fraction": (fractions.Fraction, "1/3"),
    "complex": (complex, "1+2j"),
    "date": (datetime.date, "2026-02-28"),
    "time": (datetime.time, "12:30:00Z"),
    "datetime": (datetime.datetime, "2026-02-28T12:30:00Z"),
    "timedelta": (datetime.timedelta, "P3DT4H"),
    "uuid": (uuid.UUID, "123e4567-e89b-42d3-a456-426614174000"),
    "uuid4": (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
    "url": (pydantic.HttpUrl, "https://example.com/a"),
    "path": (pathlib.Path, "a/b.txt"),
    "bytes": (bytes, "abc"),
    "base64": (pydantic.Base64Str, "aGk="),
    "secret": (pydantic.SecretStr, "abc"),
    "address": (pydantic.IPvAnyAddress, "10.0.0.1"),
    "network": (ipaddress.IPv4Network, "10.0.0.0/8"),
    "pattern": (re.Pattern, "a+"),
    "json_text": (pydantic.Json[list[int]], "[1]"),
    "json_value": (pydantic.JsonValue, {"a": [1]}),
    "size": (pydantic.ByteSize, "1 MB"),
    "bounded_string": (Annotated[str, Field(min_length=2, max_length=5, pattern="^[a-z]+$")], "abc"),
    "bounded_number": (Annotated[float, Field(gt=0, le=1, multiple_of=0.25)], 0.75),
    "enumeration": (Colour, "blue"),
    "literal": (Literal["a", 1, None], "a"),
    "optional": (int | None, None),
    "union": (int | str | list[int], [1]),
    "set": (set[int], [1, 2]),
    "tuple": (tuple[int, str], [1, "a"]),
    "named_tuple": (Point, [1, 2]),
    "dictionary": (dict[str, int], {"a": 1}),
    "enum_keys": (dict[Colour, int], {"red": 1}),
    "bounded_keys": (Annotated[dict[Annotated[str, Field(max_length=3)], int], Field(min_length=1)], {"a": 1}),
    "discriminated": (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog", "good": True}),
    "recursive": (Node, {"name": "a", "children": [{"name": "b", "children": []}]}),
    "anything": (Any, [1]),
}


def _pydantic_rows():
    for name, (annotation, value) in _PYDANTIC_TYPES.items():
        model = pydantic.create_model("Row", value=annotation)
        model.model_validate_json(json.dumps({"value": value}))
        yield f"pydantic {name}", model.model_json_schema(), value


_OLDER_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
_OLDER_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
_ZOD_ROWS = json.loads(pathlib.Path(__file__).with_name("zod.json").read_text("utf-8"))
# Earlier releases wrote these with lookaheads.
_OLDER_ROWS = [
    (name, {"type": "object", "properties": {"value": schema}, "required": ["value"]}, value)
    for name, schema, value in (
        ("older zod email", {"type": "string", "format": "email", "pattern": _OLDER_EMAIL}, "ada@example.com"),
        ("older pydantic decimal", {"anyOf": [{"type": "number"}, {"type": "string", "pattern": _OLDER_DECIMAL}]}, 1.5),
    )
]
CORPUS = [*_OLDER_ROWS, *((f"zod {name}", schema, value) for name, schema, value in _ZOD_ROWS), *_pydantic_rows()]
