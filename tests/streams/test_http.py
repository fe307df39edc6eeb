import asyncio
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from adloom.schemas.errors import AdloomError, UsageError
from adloom.schemas.settings.worker import HttpSettings
from adloom.streams.http import Probes, add_common_routes, choose_address


def statuses(http, ready, *calls):
    async def call_all():
        app = web.Application()
        add_common_routes(app, http, Probes(lambda: ready))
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
