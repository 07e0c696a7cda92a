"""Puts the API's response store in Ray's key-value store, where it outlives any router."""

import asyncio
from contextlib import suppress

from raydec.api.backend import ApiError
from raydec.api.response_store import ResponseStore
from raydec.cluster.deployment import Deployment
from raydec.cluster.ray_internals import ClusterKeyValueStore

_NAMESPACE = b"raydec-responses"
_TIMEOUT_SECONDS = 2.0  # while the head is away, the end of an answer that is to be stored waits this long
_SWEEP_SECONDS = 10.0


def open_response_store(deployment: Deployment) -> ResponseStore | None:
    settings = deployment.settings
    if not settings.response_store_mb:
        return None
    store = ClusterKeyValueStore(_NAMESPACE, _TIMEOUT_SECONDS)
    return ResponseStore(store, f"{deployment.id}/", settings.response_store_mb << 20, settings.response_store_seconds)


async def sweep_forever(store: ResponseStore) -> None:
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        with suppress(ApiError):
            await store.sweep()


def clear_response_store(deployment: Deployment) -> None:
    ClusterKeyValueStore(_NAMESPACE).delete(f"{deployment.id}/", by_prefix=True)
