"""Named API keys: their file, their limits, and what each one's requests share."""

import hashlib
import json

import openai
import pytest

from raydec.api.keys import ApiKeys, key_digest, read_keys_file
from raydec.core.errors import SetupError
from raydec.core.routing.caller import DEFAULT_CALLER, Caller
from tests.clients import client_of
from tests.local_server import LocalServer

KEYS = f"""\
version: 1
keys:
  alice: hunter2-a
  batch:
    key: [hunter2-new, "sha256:{hashlib.sha256(b"hunter2-old").hexdigest()}"]
    share: 0.5
    best_priority: 3
    tokens_per_minute: 100000
  trial: {{key: 0123, requests-per-minute: 2}}
"""
BATCH = Caller("batch", share=0.5, best_priority=3, tokens_per_minute=100000)
CALLERS = {
    "hunter2-a": Caller("alice"),
    "hunter2-new": BATCH,
    "hunter2-old": BATCH,
    "0123": Caller("trial", requests_per_minute=2),
}


@pytest.mark.parametrize(
    "content",
    [KEYS.encode(), KEYS.replace("\n", " \r\n").encode("utf-16"), KEYS.replace("  ", "\xa0 ").encode("utf-8-sig")],
    ids=["plain", "from Windows", "from a web page"],
)
def test_the_file_gives_each_key_its_caller(tmp_path, content):
    (tmp_path / "keys").write_bytes(content)
    assert read_keys_file(tmp_path / "keys", set()) == {key_digest(key): caller for key, caller in CALLERS.items()}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no `keys:` section"),
        ("alice: hunter2", "line 1: expected one of version, keys"),
        ("version: 2\nkeys:", "reads version 1"),
        ("keys: [hunter2]", "NAME: KEY"),
        ("keys:\n  a: hunter2\n  b: hunter2", "line 3: this key is also another"),
        ("keys:\n  a: hunter2-admin", "the admin_key"),
        ("keys:\n  a: hunter2\n  a: hunter3", "name is taken"),
        ("keys:\n  default: hunter2", "api_key's"),
        ("keys:\n  a b: hunter2", "a name must be"),
        ("keys:\n  a:", "printable ASCII"),
        ("keys:\n  a: hunter2 hunter2", "without spaces"),
        ("keys:\n  a: sha256:hunter2", "64 hexadecimal"),
        ("keys:\n  a: {hunter2}", "expected one of key, share"),
        ("keys:\n  a: {share: 2}", "has no `key`"),
        ("keys:\n  a: {key: hunter2, share: 0.0}", "share must be a number above 0"),
        ("keys:\n  a: {key: hunter2, share: .nan}", "share must be"),
        ("keys:\n  a: {key: hunter2, requests_per_minute: 0}", "at least 1"),
        ("keys:\n  a: 'hunter2", "not valid YAML"),
    ],
)
def test_a_bad_file_is_refused_without_showing_a_key(tmp_path, text, message):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(SetupError, match=message) as error:
        read_keys_file(tmp_path / "keys", {key_digest("hunter2-admin")})
    assert "hunter" not in str(error.value)


def test_a_broken_file_changes_nothing_and_an_empty_list_lets_nobody_in(tmp_path):
    path = tmp_path / "keys"
    path.write_text(KEYS)
    keys = ApiKeys(None, str(path))
    path.write_text("keys: [")
    with pytest.raises(SetupError):
        keys.reload()
    assert keys.caller("hunter2-a") == Caller("alice")
    path.write_text("keys:")
    assert keys.reload()
    assert [keys.caller(key) for key in ("hunter2-a", "", None)] == [None] * 3
    assert ApiKeys(None).caller(None) == DEFAULT_CALLER


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.yaml"
    path.write_text(KEYS)
    with LocalServer.of(tiny(), api_key="plain", api_keys_file=str(path), separate_caches=True) as running:
        yield running


def complete(server, key, prompt="a", **extra):
    client = client_of(server, api_key=key)
    return client.completions.create(model=server.model, prompt=prompt, max_tokens=2, extra_body=extra)


def test_each_name_has_a_cache_of_its_own_that_no_salt_reaches(server):
    def num_cached(key, **extra):
        return complete(server, key, [7] * 40, **extra).usage.prompt_tokens_details.cached_tokens

    assert [num_cached(key) for key in ("hunter2-new", "hunter2-old", "hunter2-a", "plain")] == [0, 32, 0, 0]
    assert [num_cached("hunter2-a", cache_salt=salt) for salt in ("batch", "batch\0", "batch")] == [0, 0, 32]


def test_a_priority_is_held_to_the_keys_best(server, monkeypatch):
    priorities = []
    add = server.engine.add
    monkeypatch.setattr(server.engine, "add", lambda request: (priorities.append(request.priority), add(request)))
    for key, priority in [("hunter2-new", -5), ("hunter2-new", 7), ("hunter2-a", -5)]:
        complete(server, key, priority=priority)
    assert priorities == [3, 7, -5]


def test_a_rate_limit_refuses_only_its_own_key_and_says_how_long_to_wait(server):
    complete(server, "0123")
    complete(server, "0123")
    with pytest.raises(openai.RateLimitError, match="trial has reached its requests_per_minute of 2") as error:
        complete(server, "0123")
    assert json.loads(error.value.response.text)["error"]["code"] == "rate_limit_exceeded"
    assert 2 < int(error.value.response.headers["Retry-After"]) <= 30
    complete(server, "hunter2-a")
    with pytest.raises(openai.AuthenticationError):
        complete(server, "alice")
