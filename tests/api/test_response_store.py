"""The store behind `previous_response_id`: its bound, its expiry, and who sees what."""

import asyncio
import random
import time
import zlib

import pytest

from raydec.api.backend import ApiError
from raydec.api.response_store import ResponseStore
from tests.clients import post_ok
from tests.local_server import DictionaryStore, LocalServer

VALUE = random.Random(0).randbytes(100_000)  # which doesn't compress


def save(store, caller, response_id):
    asyncio.run(store.save(caller, response_id, {"input": VALUE}))


def has(store, caller, response_id):
    found = asyncio.run(store.load(caller, [f"{response_id}/input"]))
    return [zlib.decompress(value) for value in found.values()] == [VALUE]


def test_routers_share_one_bound_and_a_flood_evicts_only_its_own_callers():
    shared = DictionaryStore()
    routers = [ResponseStore(shared, "a/", 1 << 20, 3600) for _ in range(2)]
    save(routers[0], "quiet", "first")
    for index in range(40):
        save(routers[index % 2], "flooder", index)
        assert sum(map(len, shared.values())) <= 1 << 20
    assert has(routers[1], "quiet", "first")
    assert not has(routers[1], "flooder", "first")
    assert [index for index in range(40) if has(routers[0], "flooder", index)] == list(range(31, 40))


def test_a_response_expires_even_if_its_router_is_gone(monkeypatch):
    shared = DictionaryStore()
    save(ResponseStore(shared, "a/", 1 << 30, 60), "caller", "old")
    survivor = ResponseStore(shared, "a/", 1 << 30, 60)
    asyncio.run(survivor.sweep())
    assert has(survivor, "caller", "old")
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    asyncio.run(survivor.sweep())
    assert not shared


def test_an_unreachable_store_costs_no_answer(tiny, monkeypatch):
    def fail(*arguments):
        raise ConnectionError

    monkeypatch.setattr(DictionaryStore, "put", fail)
    monkeypatch.setattr(DictionaryStore, "get_many", fail)
    with LocalServer.of(tiny()) as server:
        assert post_ok(server, "/v1/responses", input="a", max_output_tokens=1)["output"]
        with pytest.raises(ApiError, match="try again"):
            has(server.store, "caller", "any")
