"""`POST /rank`, and the routes that describe the worker."""

import asyncio
import os
from collections.abc import Callable

import msgspec
from aiohttp import web

from adloom.schemas.requests import MAX_REQUEST_BYTES, CheckedRequest, parse_request
from adloom.schemas.settings import Settings
from adloom.schemas.shards import Shard
from adloom.schemas.times import parse_duration
from adloom.storage.clock import now_ms
from adloom.streams.http import SLOW_CLIENT_S, error_response, json_response, read_body
from adloom.streams.worker import metrics
from adloom.streams.worker.job import Job, Receipt
from adloom.streams.worker.openapi import openapi
from adloom.streams.worker.peers import (
    CLOCK_HEADER,
    DEADLINE_HEADER,
    LATE,
    MISDIRECTED,
    SHARD_HEADER,
    time_in,
)
from adloom.streams.worker.server import Server

_HTTP_STATUS = {"ok": 200, "invalid": 400, "error": 500, "expired": 503}
_NOT_READY = "The worker is not ready; wait for /readyz."


def worker_routes(settings: Settings, ready_server: Callable[[], Server | None]) -> list[web.RouteDef]:
    own, deadline_ms = settings.worker.own_shard, parse_duration(settings.worker.deadline)

    def parse(body: bytes) -> CheckedRequest:
        return parse_request(body, os.urandom(16).hex(), settings.attributes, settings.retrieval.k)

    async def rank(http: web.Request) -> web.Response:
        response = await answer(http)
        if SHARD_HEADER in http.headers:
            response.headers[CLOCK_HEADER] = str(now_ms())
        return response

    async def answer(http: web.Request) -> web.Response:
        try:
            body = await read_body(http, MAX_REQUEST_BYTES)
        except (TimeoutError, ConnectionError):
            return _refuse("unfinished", 408, f"The body was not all sent within {SLOW_CLIENT_S} seconds.")
        except web.HTTPRequestEntityTooLarge:
            return _refuse("too_large", 413, f"The body is over {MAX_REQUEST_BYTES} bytes; send fewer ids.")
        server, arrived_at = ready_server(), now_ms()
        if (meant := http.headers.get(SHARD_HEADER)) and (server is None or meant != str(own)):
            return error_response(MISDIRECTED, "This worker does not serve that shard.")
        wanted_until = time_in(http.headers, DEADLINE_HEADER) if meant else None
        if wanted_until is not None and wanted_until <= arrived_at:
            return error_response(LATE, "The worker that passed this request on has given it up.")
        # Only routing needs it parsed before the refusals below, which have to cost little.
        peers = server.peers if server and not meant else None
        request = parse(body) if peers else None
        if peers and request and (user_id := request.user_id) and not own.holds(user_id):
            holder = Shard.holding(user_id, own.of)
            if passed := await peers.ask(holder, body, request.allowed_ms(deadline_ms)):
                return web.Response(status=passed[0], body=passed[1], content_type="application/json")
            server = ready_server()
        if server is None:
            return _refuse("not_ready", 503, _NOT_READY)
        if server.is_full:
            why = "The worker has too many requests waiting; try again or add workers."
            return _refuse("queue_full", 503, why)
        reply: asyncio.Future[tuple[str, bytes]] = asyncio.get_running_loop().create_future()
        job = Job(request or parse(body), arrived_at, Receipt(len(body)), reply, wanted_until)
        if refusal := server.refusal(job):  # not published, since shedding load has to cost little
            refusal.result.latency_ms = 0
            status, result = "expired", msgspec.json.encode(refusal.result)
        else:
            server.owner.submit(job)
            status, result = await reply
        return web.Response(body=result, status=_HTTP_STATUS[status], content_type="application/json")

    async def state(_: web.Request) -> web.Response:
        if (server := ready_server()) is None:
            return error_response(503, _NOT_READY)
        return json_response(
            200, server.replica.describe()
        )  # a handler runs between two of the owner's steps

    async def document(_: web.Request) -> web.Response:
        return json_response(200, openapi(settings))

    return [web.post("/rank", rank), web.get("/state", state), web.get("/openapi.json", document)]


def _refuse(reason: str, status: int, why: str) -> web.Response:
    metrics.refusals[reason].inc()
    return error_response(status, why)
