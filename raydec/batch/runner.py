"""Sends a batch's rows to a server, several at a time, and writes each answer as it comes."""

import asyncio
import json
from collections.abc import Callable, Iterator
from typing import Any

import aiohttp

from raydec.batch.files import BatchOutput, BatchRow
from raydec.core.errors import SetupError

_MAX_ATTEMPTS = 5  # for a row whose connection fails, or that gets a 502 or a 503
_RETRY_SECONDS = 2
_CONNECT_TIMEOUT_SECONDS = 10


class _Stop(Exception):
    """Ends the run, for a reason that every other row would meet too."""


async def _send(session: aiohttp.ClientSession, url: str, row: BatchRow) -> dict[str, Any]:
    """Waits for as long as the server says that it is busy. Returns the row's `response`."""
    body = json.dumps(row.body | {"stream": False}).encode()
    num_failures = 0
    while True:
        try:
            async with session.post(url + row.url, data=body, headers={"x-request-id": row.id}) as response:
                text = await response.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            problem = f"no raydec server answers at {url}: {str(error) or type(error).__name__}"
        else:
            if response.status == 401:
                raise _Stop(f"{url} answered 401; give its key with --api-key or RAYDEC_API_KEY")
            if response.status == 429:
                retry_after = response.headers.get("Retry-After", "")
                await asyncio.sleep(int(retry_after) if retry_after.isdecimal() else _RETRY_SECONDS)
                continue
            if response.status not in (502, 503):
                return {"status_code": response.status, "request_id": row.id, "body": _decoded(text)}
            problem = f"{url} answered {response.status}: {text:.200}"
        num_failures += 1
        if num_failures == _MAX_ATTEMPTS:
            raise _Stop(problem)
        await asyncio.sleep(_RETRY_SECONDS * num_failures)


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # a proxy's own error page
        return {"error": {"message": text}}


async def answer_rows(
    rows: list[BatchRow], output: BatchOutput, url: str, key: str | None, concurrency: int, on_row: Callable[[], None]
) -> None:
    """`url` is the server's root. Raises SetupError if the server can't be used, or the output can't be written."""

    async def work(session: aiohttp.ClientSession, queue: Iterator[BatchRow]) -> None:
        for row in queue:
            if row.problem:
                output.write(row, None, {"code": "invalid_row", "message": row.problem})
            else:
                output.write(row, await _send(session, url, row))
            on_row()

    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_SECONDS)
    connector = aiohttp.TCPConnector(limit=0)
    queue = iter(rows)
    try:
        session = aiohttp.ClientSession(headers=headers, timeout=timeout, connector=connector)
        async with session, asyncio.TaskGroup() as workers:
            for _ in range(min(concurrency, len(rows))):
                workers.create_task(work(session, queue))
    except* (_Stop, SetupError) as errors:
        raise SetupError(str(errors.exceptions[0])) from None
