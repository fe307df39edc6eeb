import asyncio
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from adloom.schemas.errors import AdloomError, UsageError
from adloom.schemas.settings import Settings
from adloom.schemas.settings.worker import HttpSettings
from adloom.streams import http
from adloom.streams.http import Probes, add_common_routes, choose_address
from adloom.streams.worker import routes


def statuses(settings, ready, *calls):
    async def call_all():
        app = web.Application()
        add_common_routes(app, settings, Probes(lambda: ready))
        async with TestClient(TestServer(app)) as client:
            return [(await client.get(path, headers=headers)).status for path, headers in calls]

    return asyncio.run(call_all())


def test_listening_beyond_loopback_needs_a_token():
    with pytest.raises(UsageError, match="ADLOOM_HTTP_TOKEN"):
        choose_address(HttpSettings(host="0.0.0.0"))


def test_a_token_guards_all_but_the_probes():
    right, wrong = {"Authorization": "Bearer right"}, {"Authorization": "Bearer wrong"}
    calls = [("/metrics", {}), ("/metrics", wrong), ("/metrics", right), ("/healthz", {}), ("/readyz", {})]
    assert statuses(HttpSettings(token="right"), False, *calls) == [401, 401, 200, 200, 503]


def test_a_chosen_port_that_is_taken_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(AdloomError, match="--port"):
        choose_address(HttpSettings(port=taken.getsockname()[1]))


def test_slow_clients_time_out_and_others_keep_their_connections(monkeypatch, caplog):
    for module in (http, routes):
        monkeypatch.setattr(module, "SLOW_CLIENT_S", 0.1)

    async def heard():
        app, address = web.Application(), choose_address(HttpSettings(port=0))
        app.add_routes(routes.worker_routes(Settings(), lambda: None))
        await http.listen(runner := web.AppRunner(app, shutdown_timeout=0.1), address)
        head = b"POST /rank HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n"
        clients = [await asyncio.open_connection(address.host, address.port) for _ in range(4)]
        for (_, writer), sent in zip(clients, (head[:20], head + b"{", head + b"{}", head), strict=True):
            writer.write(sent)
        clients.pop()[1].close()
        first = [(await asyncio.wait_for(reader.read(4096), 10))[9:12] for reader, _ in clients]
        clients[2][1].write(head + b"{}")
        again = (await clients[2][0].read(4096))[9:12]
        for _, writer in clients:
            writer.close()
        await runner.cleanup()
        return [*first, again]

    assert asyncio.run(heard()) == [b"", b"408", b"503", b"503"]
    assert not [record for record in caplog.records if record.exc_info]
