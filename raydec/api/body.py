"""The base classes of every wire format's request bodies. They turn a validation error into a RequestError."""

import codecs
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from types import UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from raydec.core.errors import RequestError

# Each takes a hundred times its two bytes once parsed. A long conversation with the most tools has far fewer.
MAX_JSON_CONTAINERS = 250_000
# A body with more errors than this is refused as a whole, because pydantic would be slow to list them.
_MAX_LISTED_ERRORS = 1000
# A field name or a list index in an error's location. Locations also name union branches, such as `str` or `list[int]`.
_PATH_SEGMENT = re.compile(r"(?!(str|int|bool)$)[a-z_\d]+")
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
# A run of escaped backslashes and whole surrogate pairs, or else half of a pair.
_WHOLE_OR_HALF_PAIR = re.compile(rb"(?i)(?:\\\\|\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2})++|(\\ud[89a-f][\da-f]{2})")

T = TypeVar("T")
# A list whose validation stops at the first bad item. Otherwise a long list of them would take seconds to refuse.
FailFastList = Annotated[list[T], Field(fail_fast=True)]


def _types_of(annotation: Any) -> set[Any]:
    """The outermost type of each branch of a union."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _types_of(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return {each for branch in get_args(annotation) for each in _types_of(branch)}
    return set(map(type, get_args(annotation))) if origin is Literal else {origin or annotation}


@cache
def _field_types(model: type[BaseModel]) -> dict[str, tuple[set[Any], bool]]:
    """Each field's types, and whether it is optional, by its key."""
    return {
        field.alias or name: (_types_of(field.annotation), not field.is_required())
        for name, field in model.model_fields.items()
    }


def _converted(value: Any, types: set[Any]) -> Any:
    """Returns the value in a JSON form that the field takes, where it has one that means the same."""
    if isinstance(value, str) and not types & {str, Any}:
        with suppress(ValueError):
            value = _parse_json(value.lower() if value in ("True", "False") else value)
    if type(value) is float and value.is_integer() and int in types and float not in types:
        return int(value)
    if type(value) is int and value in (0, 1) and bool in types and int not in types:
        return bool(value)
    return value


class JsonObject(BaseModel):
    """A JSON object whose numbers are finite.

    Front ends write values in several ways, so `"100"` and `100.0` are both 100, and JSON may come inside a string.
    An optional field that is null or empty is taken to be unset.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    may_be_empty: ClassVar[tuple[str, ...]] = ()  # the fields for which an empty value has a meaning

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = dict(values)
        for key, (types, is_optional) in _field_types(cls).items():
            if key in values:
                value = values[key] = _converted(values[key], types)
                if is_optional and (value is None or (value in ("", [], {}) and key not in cls.may_be_empty)):
                    del values[key]
        return cls.translate(values)

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A subclass may rewrite other servers' spellings of its fields here, before they are validated."""
        return values


class RequestBody(JsonObject, extra="allow"):
    """The whole body of a POST request. Unknown keys are accepted, and kept in `model_extra`."""

    # Fields that would change the output if they were honoured. Where a body doesn't declare one, it is refused unless
    # it is unset or has one of these values, which ask for nothing.
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        """Validates JSON. Raises a RequestError that names the first bad field, as in `messages.0.role`."""
        check_container_count(raw)
        try:
            body = cls.model_validate_json(_without_half_pairs(raw.removeprefix(codecs.BOM_UTF8)))
        except ValidationError as error:
            raise as_request_error(error) from None
        for name, value in (body.model_extra or {}).items():
            if name in cls.unsupported and value not in (None, "", [], *cls.unsupported[name]):
                raise RequestError(name, "is not supported")
        return body

    def stored_keys(self) -> list[str]:
        """Returns the keys of what the body refers to in the response store."""
        return []

    def with_stored(self, stored: Mapping[str, bytes]) -> Self:
        """Returns the body with those references filled in. `stored` lacks any that wasn't found."""
        return self


def as_request_error(error: ValidationError, *parents: str | int) -> RequestError:
    """`parents` is the path to the value that was validated. Of a union's branches, the furthest counts."""
    if error.error_count() > _MAX_LISTED_ERRORS:
        return RequestError("body", f"has {error.error_count()} wrong values")
    errors = error.errors(include_input=False)
    paths = [[part for part in map(str, (*parents, *each["loc"])) if _PATH_SEGMENT.fullmatch(part)] for each in errors]
    index = 0
    for later, path in enumerate(paths):
        if len(path) > len(paths[index]) and path[: len(paths[index])] == paths[index]:
            index = later
    return RequestError(".".join(paths[index]) or "body", errors[index]["msg"])


def check_container_count(raw: bytes) -> None:
    """Refuses JSON with too many arrays and objects, without parsing it. Brackets inside strings don't count."""
    if raw.count(b"[") + raw.count(b"{") <= MAX_JSON_CONTAINERS:
        return
    without_escapes = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets_and_quotes = without_escapes.translate(None, bytes(set(range(256)) - set(b'[{"')))
    outside_strings = brackets_and_quotes.replace(b'""', b"").split(b'"')[::2]
    if sum(map(len, outside_strings)) > MAX_JSON_CONTAINERS:
        raise RequestError("body", f"is over the limit of {MAX_JSON_CONTAINERS} JSON arrays and objects")


def _without_half_pairs(raw: bytes) -> bytes:
    """JavaScript writes half of a surrogate pair when it has cut a text inside an emoji. That becomes U+FFFD."""
    if not _SURROGATE_ESCAPE.search(raw):
        return raw
    return _WHOLE_OR_HALF_PAIR.sub(lambda found: rb"\ufffd" if found[1] else found[0], raw)


def _parse_json(text: str) -> Any:
    raw = text.encode()
    check_container_count(raw)
    return from_json(_without_half_pairs(raw), allow_inf_nan=False)


def parse_json_object(text: str) -> dict[str, Any] | None:
    """Parses JSON that came inside a string, with the body's own limits. Returns None unless an object."""
    try:
        value = _parse_json(text)
    except RequestError:
        raise
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
