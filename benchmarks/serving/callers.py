"""Callers of `POST /rank` over connections that stay open. They are lean, since they share the machine."""

import asyncio
import re
import time
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

_HEAD = (
    b"POST /rank HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
)
_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Reply(NamedTuple):
    is_ok: bool
    wait_ms: float


def closed_loop(url: str, bodies: Iterator[bytes], callers: int, seconds: float) -> list[Reply]:
    """Each caller sends its next request as soon as it has its last reply."""
    replies: list[Reply] = []

    async def caller(until: float) -> None:
        connection = await _connect(url)
        while (began := time.perf_counter()) < until:
            replies.append(await _call(connection, next(bodies), began))
        connection[1].close()

    async def run() -> None:
        await asyncio.gather(*(caller(time.perf_counter() + seconds) for _ in range(callers)))

    asyncio.run(run())
    return replies


def open_loop(url: str, bodies: list[bytes], rate: float) -> list[Reply]:
    """Requests leave at a steady rate whatever the replies do, and each is timed from when it was due."""
    idle: list[Connection] = []

    async def call(body: bytes, due: float) -> Reply:
        connection = idle.pop() if idle else await _connect(url)
        reply = await _call(connection, body, due)
        idle.append(connection)
        return reply

    async def run() -> list[Reply]:
        idle.extend([await _connect(url) for _ in range(400)])
        began, calls = time.perf_counter(), []
        for number, body in enumerate(bodies):
            due = began + number / rate
            if (early := due - time.perf_counter()) > 0:
                await asyncio.sleep(early)
            calls.append(asyncio.create_task(call(body, due)))
        replies = await asyncio.gather(*calls)
        for _, writer in idle:
            writer.close()
        return replies

    return asyncio.run(run())


async def _connect(url: str) -> Connection:
    address = urlsplit(url)
    return await asyncio.open_connection(address.hostname, address.port)


async def _call(connection: Connection, body: bytes, began: float) -> Reply:
    reader, writer = connection
    writer.write(_HEAD % len(body) + body)
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(_LENGTH.search(head)[1]))
    return Reply(head.startswith(b"HTTP/1.1 200"), (time.perf_counter() - began) * 1000)
