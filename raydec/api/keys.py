"""The API keys that a server accepts, and the file of named ones. Only their SHA-256 digests are kept."""

import hashlib
import re
from pathlib import Path
from typing import Any

import yaml

from raydec.core.errors import SetupError
from raydec.core.routing.caller import DEFAULT_CALLER, Caller
from raydec.text.yaml_files import is_null, option_name, read_yaml_entries

KEYS_FILE_VERSION = "1"
_NAME_PATTERN = r"[\w.@-]{1,64}"
_DIGEST_PREFIX = "sha256:"
# By option: the pattern of its value, its type, and how to describe that.
_POSITIVE_INTEGER = (r"[1-9]\d{0,11}", int, "an integer of at least 1")
_OPTIONS: dict[str, tuple[str, type, str]] = {
    "share": (r"(?=.*[1-9])(\d{1,6}|\d{0,6}\.\d{1,6})", float, "a number above 0"),
    "best_priority": (r"[-+]?\d{1,9}", int, "an integer"),
    "requests_per_minute": _POSITIVE_INTEGER,
    "tokens_per_minute": _POSITIVE_INTEGER,
}


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


class _NodeError(Exception):
    def __init__(self, node: Any, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def _options(entries: list[tuple[Any, Any]], known: list[str]) -> dict[str, Any]:
    """Returns a mapping's value nodes by name. An unknown name isn't quoted, since it may be a misplaced key."""
    options = {}
    for key, value in entries:
        name = option_name(key)
        if name not in known:
            raise _NodeError(key, f"expected one of {', '.join(known)}")
        if name in options:
            raise _NodeError(key, f"{name} is set twice")
        options[name] = value
    return options


def _read_digest(node: Any) -> bytes:
    text = node.value.strip() if isinstance(node, yaml.ScalarNode) and not is_null(node) else ""
    if text.lower().startswith(_DIGEST_PREFIX):
        if not re.fullmatch(r"[\da-fA-F]{64}", text[len(_DIGEST_PREFIX) :], re.ASCII):
            raise _NodeError(node, f"{_DIGEST_PREFIX} must be followed by 64 hexadecimal digits")
        return bytes.fromhex(text[len(_DIGEST_PREFIX) :])
    if not re.fullmatch(r"[!-~]+", text):
        raise _NodeError(node, "a key must be printable ASCII, without spaces")
    return key_digest(text)


def _read_caller(name: str, node: Any) -> tuple[Caller, list[Any]]:
    """Returns one entry's caller, and the nodes of its keys."""
    options = _options(node.value, ["key", *_OPTIONS]) if isinstance(node, yaml.MappingNode) else {"key": node}
    keys = options.pop("key", None)
    if keys is None:
        raise _NodeError(node, "this entry has no `key`")
    limits = {}
    for option, value in options.items():
        pattern, value_type, description = _OPTIONS[option]
        if is_null(value):
            continue
        if not isinstance(value, yaml.ScalarNode) or not re.fullmatch(pattern, value.value.strip(), re.ASCII):
            raise _NodeError(value, f"{option} must be {description}")
        limits[option] = value_type(value.value)
    return Caller(name, **limits), keys.value if isinstance(keys, yaml.SequenceNode) else [keys]


def _read_callers(keys: Any, taken: set[bytes]) -> dict[bytes, Caller]:
    if not is_null(keys) and not isinstance(keys, yaml.MappingNode):
        raise _NodeError(keys, "`keys` must hold `NAME: KEY` lines")
    callers: dict[bytes, Caller] = {}
    names = {DEFAULT_CALLER.name}
    for name_node, node in [] if is_null(keys) else keys.value:
        name = str(name_node.value).strip()
        if not re.fullmatch(_NAME_PATTERN, name, re.ASCII):
            raise _NodeError(name_node, "a name must be up to 64 letters, digits, dots, dashes, underscores and @")
        if name in names:
            raise _NodeError(name_node, f"this name is taken, or is `{DEFAULT_CALLER.name}`, which is api_key's")
        names.add(name)
        caller, key_nodes = _read_caller(name, node)
        for key_node in key_nodes:
            digest = _read_digest(key_node)
            if digest in callers or digest in taken:
                raise _NodeError(key_node, "this key is also another entry's, the api_key or the admin_key")
            callers[digest] = caller
    return callers


def read_keys_file(path: Path, taken: set[bytes]) -> dict[bytes, Caller]:
    """Returns the callers by their keys' digests, none of which may be in `taken`. Raises SetupError."""
    try:
        top = _options(read_yaml_entries(path), ["version", "keys"])
        if "version" in top and top["version"].value != KEYS_FILE_VERSION:
            raise _NodeError(top["version"], f"this raydec reads version {KEYS_FILE_VERSION}")
        if "keys" not in top:
            raise SetupError(f"{path} has no `keys:` section")
        return _read_callers(top["keys"], taken)
    except _NodeError as error:
        raise SetupError(f"{path}, {error}") from None


class ApiKeys:
    """Tells whose a key is. With neither a `digest` nor a `file`, the server is open, and everyone is one caller."""

    def __init__(self, digest: bytes | None, file: str | None = None, admin_digest: bytes | None = None) -> None:
        self.admin_digest = admin_digest
        self._digest = digest
        self._file = file
        self._named: dict[bytes, Caller] = {}
        self.reload()

    @property
    def named_callers(self) -> list[Caller]:
        return list(dict.fromkeys(self._named.values()))

    def reload(self) -> bool:
        """Reads the file again, and returns whether that changed anything. After a SetupError, nothing has changed."""
        if not self._file:
            return False
        before = self._named
        self._named = read_keys_file(Path(self._file), {each for each in (self._digest, self.admin_digest) if each})
        return self._named != before

    def caller(self, key: str | None) -> Caller | None:
        """Digests are compared, so the time that this takes says nothing about a key."""
        if not self._digest and not self._file:
            return DEFAULT_CALLER
        if key is None:
            return None
        digest = key_digest(key)
        return DEFAULT_CALLER if digest == self._digest else self._named.get(digest)
