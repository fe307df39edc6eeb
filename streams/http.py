"""What every role serves over HTTP: /healthz, /readyz and /metrics, and the token that guards the rest."""

import asyncio
import errno
import hmac
import ipaddress
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from adloom.schemas.errors import AdloomError, UsageError
from adloom.schemas.messages import Health, Problem
from adloom.schemas.settings.worker import HttpSettings
from adloom.schemas.urls import TRACKING_PATH

# An orchestrator's probes carry no token, and these two tell nothing but yes or no.
_OPEN_PATHS = ("/healthz", "/readyz")
SLOW_CLIENT_S = 10  # for the head of a first request, and again for each body
_ACCEPTS_A_TURN = 32
_BACKLOG = 4096  # connections not yet accepted. A caller that finds no room tries again only after a second

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Probes:
    """What a process's readiness and metrics are read from."""

    is_ready: Callable[[], bool]
    intake_url: str | None = None  # a child whose readiness and metrics count as this process's


def url(http: HttpSettings) -> str:
    return f"http://[{http.host}]:{http.port}" if ":" in http.host else f"http://{http.host}:{http.port}"


def choose_address(http: HttpSettings) -> HttpSettings:
    """The settings with a port that is free. Only the default port gives way to another."""
    if not _is_loopback(http.host) and not (http.token and http.token.get_secret_value()):
        raise UsageError(f"HTTP on {http.host} can be reached from other machines; set ADLOOM_HTTP_TOKEN.")
    try:
        port = _try_port(http.host, http.port)
    except OSError as error:
        if error.errno != errno.EADDRINUSE or "port" in http.model_fields_set:
            raise AdloomError(
                f"Cannot listen on {url(http)} ({error.strerror}); choose another --port."
            ) from None
        port = _try_port(http.host, 0)
        log.warning("Port %d is taken, so HTTP listens on %d.", http.port, port)
    return http.model_copy(update={"port": port})


async def listen(runner: web.AppRunner, http: HttpSettings) -> None:
    """Start serving, until the runner's `cleanup`."""
    await runner.setup()
    site: Any = web.TCPSite(runner, http.host, http.port, backlog=_BACKLOG)
    await site.start()
    # uvloop accepts one connection a turn from each socket, and a busy worker gives it few turns.
    for listening in site._server.sockets * _ACCEPTS_A_TURN:
        copy = socket.socket(fileno=os.dup(listening.fileno()))
        await web.SockSite(runner, copy, backlog=_BACKLOG).start()
    _drop_silent(runner, set())


@contextmanager
def serving_probes(http: HttpSettings) -> Iterator[None]:
    """The health checks and metrics from a thread, for a process that has no event loop."""
    http, app, loop = choose_address(http), web.Application(), asyncio.new_event_loop()
    add_common_routes(app, http, Probes(lambda: True))
    runner = web.AppRunner(app, access_log=None)
    loop.run_until_complete(listen(runner, http))
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    log.info("Metrics are on %s/metrics", url(http))
    try:
        yield
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _drop_silent(runner: web.AppRunner, before: set[web.RequestHandler]) -> None:
    """Close the connections that have not finished a first request's head since the last look."""
    connections = runner.server.connections if runner.server else []
    silent = {each for each in connections if not each._request_count}
    for connection in silent & before:
        connection.force_close()
    asyncio.get_running_loop().call_later(SLOW_CLIENT_S, _drop_silent, runner, silent)


async def read_body(http: web.Request, limit: int) -> bytes:
    """Raises HTTPRequestEntityTooLarge past the limit, and TimeoutError for a slow client."""
    is_small = (http.content_length or limit) < min(limit, http.client_max_size)
    is_plain = is_small and "Content-Encoding" not in http.headers  # so it needs no limit of its own
    reading = (http if is_plain else http.clone(client_max_size=limit)).read()
    return await (reading if http.content.is_eof() else asyncio.wait_for(reading, SLOW_CLIENT_S))


def json_response(status: int, message: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(message), status=status, content_type="application/json")


def error_response(status: int, why: str) -> web.Response:
    return json_response(status, Problem(why))


def add_common_routes(app: web.Application, http: HttpSettings, probes: Probes) -> None:
    @web.middleware
    async def check_token(request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        path = resource.canonical if resource else ""
        if http.token and path not in _OPEN_PATHS and not path.startswith(f"{TRACKING_PATH}/"):
            sent = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(sent, f"Bearer {http.token.get_secret_value()}".encode()):
                return error_response(401, "Send the header `Authorization: Bearer TOKEN`.")
        return await handler(request)

    async def healthz(_: web.Request) -> web.Response:
        return json_response(200, Health("ok"))

    async def readyz(_: web.Request) -> web.Response:
        ready = probes.is_ready() and (not probes.intake_url or await _get(f"{probes.intake_url}/readyz"))
        return json_response(200, Health("ready")) if ready else json_response(503, Health("not ready"))

    async def metrics(_: web.Request) -> web.Response:
        text = generate_latest().decode()
        if probes.intake_url:
            text += _own_families(await _get(f"{probes.intake_url}/metrics"))
        return web.Response(body=text.encode(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    if http.token:
        app.middlewares.append(check_token)
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)])


def _own_families(text: str) -> str:
    """adloom's metrics without the process's, whose names would clash with this one's."""
    own = ("adloom_", "# HELP adloom_", "# TYPE adloom_")
    return "".join(line for line in text.splitlines(keepends=True) if line.startswith(own))


async def _get(address: str) -> str:
    """The body of a successful answer, or nothing."""
    try:
        async with aiohttp.request("GET", address, timeout=aiohttp.ClientTimeout(2)) as response:
            return await response.text() if response.ok else ""
    except (aiohttp.ClientError, TimeoutError):
        return ""


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _try_port(host: str, port: int) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as probe:
        return int(probe.getsockname()[1])
