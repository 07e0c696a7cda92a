"""Keeps responses for later requests to refer to. It is bounded, they expire, and each caller sees only their own.

A response has a few named values, under `data/OWNER/ID/NAME`. Its entry under `index/` has its age and its size in
the key itself, so that any router can evict without reading a value.
"""

import asyncio
import hashlib
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, TypeVar

from raydec.api.backend import ApiError

_MIN_ENTRY_BYTES = 16 << 10  # a smaller response counts as this much, which bounds the number of keys
_SWEEPS_PER_FILL = 16  # a router sweeps whenever it has written this fraction of the store

T = TypeVar("T")


class KeyValueStore(Protocol):
    """Something that every router can reach. Its methods block."""

    def put(self, key: str, value: bytes) -> None: ...

    def list_keys(self, prefix: str) -> list[bytes]: ...

    def get_many(self, keys: list[bytes]) -> dict[bytes, bytes]: ...

    def delete(self, key: str, by_prefix: bool) -> None: ...


class _Entry(NamedTuple):
    owner: str
    id: str
    written_at: float
    num_bytes: int


def _owner(caller: str) -> str:
    return hashlib.sha256(caller.encode()).hexdigest()[:32]


def _to_evict(entries: list[_Entry], expired_before: float, max_bytes: int) -> list[_Entry]:
    """Returns those that have expired, and then the oldest of whichever caller holds most, until the rest fit."""
    evicted = [entry for entry in entries if entry.written_at < expired_before]
    by_owner: defaultdict[str, list[_Entry]] = defaultdict(list)  # newest first
    held = Counter[str]()
    for entry in sorted(set(entries) - set(evicted), key=lambda each: -each.written_at):
        by_owner[entry.owner].append(entry)
        held[entry.owner] += entry.num_bytes
    while held.total() > max_bytes:
        ((owner, _),) = held.most_common(1)
        evicted.append(by_owner[owner].pop())
        held[owner] -= evicted[-1].num_bytes
    return evicted


class ResponseStore:
    """A key is `ID/NAME`. Values come back compressed with zlib, so that an input process can unpack them."""

    def __init__(self, store: KeyValueStore, prefix: str, max_bytes: int, keep_seconds: float) -> None:
        self._store = store
        self._prefix = prefix
        self._max_bytes = max_bytes
        self._keep_seconds = keep_seconds
        self._unswept_bytes = 0

    async def save(self, caller: str, response_id: str, values: Mapping[str, bytes]) -> None:
        await self._call(self._save, _owner(caller), response_id, values)

    async def load(self, caller: str, keys: list[str]) -> dict[str, bytes]:
        """Returns the values of those keys that exist."""
        start = f"{self._prefix}data/{_owner(caller)}/"
        found = await self._call(self._store.get_many, [(start + key).encode() for key in keys])
        return {key.decode().removeprefix(start): value for key, value in found.items()}

    async def delete(self, caller: str, response_id: str) -> None:
        await self._call(self._delete, _owner(caller), response_id)

    async def sweep(self) -> None:
        """Each router calls this every few seconds."""
        await self._call(self._sweep)

    async def _call(self, function: Callable[..., T], *arguments: object) -> T:
        try:
            return await asyncio.to_thread(function, *arguments)
        except Exception as error:  # Ray raises several types when its head is away
            raise ApiError(503, "store_unreachable", "the stored responses can't be reached; try again soon") from error

    def _save(self, owner: str, response_id: str, values: Mapping[str, bytes]) -> None:
        packed = {name: zlib.compress(value, level=1) for name, value in values.items()}
        num_bytes = max(sum(map(len, packed.values())), _MIN_ENTRY_BYTES)
        # The index comes first, so that a router's death leaves nothing that a sweep can't find.
        self._store.put(f"{self._prefix}index/{owner}/{response_id}/{time.time():.6f}/{num_bytes}", b"1")
        for name, value in packed.items():
            self._store.put(f"{self._prefix}data/{owner}/{response_id}/{name}", value)
        self._unswept_bytes += num_bytes
        if self._unswept_bytes * _SWEEPS_PER_FILL > self._max_bytes:
            self._sweep()

    def _delete(self, owner: str, response_id: str) -> None:
        for section in ("data", "index"):
            self._store.delete(f"{self._prefix}{section}/{owner}/{response_id}/", by_prefix=True)

    def _sweep(self) -> None:
        self._unswept_bytes = 0
        entries = []
        for key in self._store.list_keys(f"{self._prefix}index/"):
            *_, owner, response_id, written_at, num_bytes = key.decode().split("/")
            entries.append(_Entry(owner, response_id, float(written_at), int(num_bytes)))
        for entry in _to_evict(entries, time.time() - self._keep_seconds, self._max_bytes):
            self._delete(entry.owner, entry.id)
