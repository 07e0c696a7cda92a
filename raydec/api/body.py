"""The base classes of every wire format's request bodies. They turn a validation error into a RequestError."""

import codecs
import re
from contextlib import suppress
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from raydec.core.errors import RequestError

# Each takes a hundred times its two bytes once parsed. A long conversation with the most tools has far fewer.
MAX_JSON_CONTAINERS = 250_000
# A body with more errors than this is refused as a whole, because pydantic would be slow to list them.
_MAX_LISTED_ERRORS = 1000
# A field name or a list index in an error's location. Locations also name union branches, such as `str` or `list[int]`.
_PATH_SEGMENT = re.compile(r"(?!str$)[a-z_\d]+")

T = TypeVar("T")
# A list whose validation stops at the first bad item. Otherwise a long list of them would take seconds to refuse.
FailFastList = Annotated[list[T], Field(fail_fast=True)]


class StrictModel(BaseModel):
    """A JSON object whose values are never converted to another type, and whose numbers are finite."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class RequestBody(StrictModel, extra="allow"):
    """The whole body of a POST request. Unknown keys are accepted, and kept in `model_extra`."""

    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        """Validates JSON. Raises a RequestError that names the first bad field, as in `messages.0.role`."""
        check_container_count(raw)
        try:
            return cls.model_validate_json(raw.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            if error.error_count() > _MAX_LISTED_ERRORS:
                raise RequestError("body", f"has {error.error_count()} wrong values") from None
            first = error.errors(include_input=False)[0]
            path = [segment for segment in map(str, first["loc"]) if _PATH_SEGMENT.fullmatch(segment)]
            raise RequestError(".".join(path) or "body", first["msg"]) from None


def check_container_count(raw: bytes) -> None:
    """Refuses JSON with too many arrays and objects, without parsing it. Brackets inside strings don't count."""
    if raw.count(b"[") + raw.count(b"{") <= MAX_JSON_CONTAINERS:
        return
    without_escapes = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets_and_quotes = without_escapes.translate(None, bytes(set(range(256)) - set(b'[{"')))
    outside_strings = brackets_and_quotes.replace(b'""', b"").split(b'"')[::2]
    if sum(map(len, outside_strings)) > MAX_JSON_CONTAINERS:
        raise RequestError("body", f"is over the limit of {MAX_JSON_CONTAINERS} JSON arrays and objects")


def parse_json_object(text: str) -> dict[str, Any] | None:
    """Parses JSON that came inside a string, with the body's own limits. Returns None unless an object."""
    check_container_count(text.encode())
    with suppress(ValueError):
        value = from_json(text, allow_inf_nan=False)
        if isinstance(value, dict):
            return value
    return None
