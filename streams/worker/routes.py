"""The worker's own HTTP routes: `POST /rank` and `GET /state`."""

import asyncio
import uuid
from collections.abc import Callable

import msgspec
from aiohttp import web

from adloom.schemas.requests import MAX_REQUEST_BYTES, parse_request
from adloom.schemas.settings import Settings
from adloom.storage.clock import now_ms
from adloom.streams.http import error_response
from adloom.streams.worker.agent import RequestAgent
from adloom.streams.worker.feed import Job

_HTTP_STATUS = {"ok": 200, "invalid": 400, "error": 500, "expired": 503}
_NOT_READY = "The worker is not ready; wait for /readyz."


def worker_routes(
    settings: Settings, agent: RequestAgent, is_ready: Callable[[], bool]
) -> list[web.RouteDef]:
    async def rank(http: web.Request) -> web.Response:
        try:
            body = await http.clone(client_max_size=MAX_REQUEST_BYTES).read()
        except web.HTTPRequestEntityTooLarge:
            return error_response(413, f"The body is over {MAX_REQUEST_BYTES} bytes; send fewer ids.")
        if not is_ready():
            return error_response(503, _NOT_READY)
        if agent.pending >= 2 * settings.worker.max_pending:
            return error_response(503, "The worker has too many requests waiting; try again or add workers.")
        request = parse_request(body, uuid.uuid4().hex, settings.attributes, settings.retrieval.k)
        answered: asyncio.Queue[tuple[str, bytes]] = asyncio.Queue()
        agent.submit(Job(request, now_ms(), lambda *reply: answered.put_nowait(reply)))
        status, result = await answered.get()
        return web.Response(body=result, status=_HTTP_STATUS[status], content_type="application/json")

    async def state(_: web.Request) -> web.Response:
        if not is_ready():
            return error_response(503, _NOT_READY)
        described = await asyncio.to_thread(agent.state.describe)
        return web.Response(body=msgspec.json.encode(described), content_type="application/json")

    return [web.post("/rank", rank), web.get("/state", state)]
