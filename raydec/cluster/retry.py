"""Retries a start that the hub or a disk has failed. Serve itself gives up for good after three quick tries."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ray.exceptions import RayTaskError

from raydec.core.errors import StorageError
from raydec.telemetry.logs import log

_FIRST_DELAY_SECONDS = 2
_MAX_DELAY_SECONDS = 300

T = TypeVar("T")


async def retry_storage_errors(start: Callable[[], Awaitable[T]], **who: str) -> T:
    """Calls `start` until it returns or fails for another reason, with a delay that doubles. `who` is for the log."""
    delay = _FIRST_DELAY_SECONDS
    attempts = itertools.count(1)
    while True:
        try:
            return await start()
        except Exception as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if not isinstance(cause, StorageError | OSError):
                raise
            log("start_retried", "warning", **who, attempt=next(attempts), cause=str(cause), delay_seconds=delay)
        await asyncio.sleep(delay)
        delay = min(2 * delay, _MAX_DELAY_SECONDS)
