"""Passing a request over HTTP to workers that fail, freeze or have another time."""

import asyncio
import threading
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from aiohttp import test_utils, web

from adloom.schemas.settings import Settings
from adloom.schemas.shards import Shard
from adloom.storage.clock import now_ms
from adloom.streams.kafka.shard_groups import Members
from adloom.streams.worker import peers, routes

OTHER, ANSWER = Shard(1, 2), (200, b"ok")


class Peer:
    """The routes of a worker of the other shard, over a server that answers at once."""

    peers, is_full = None, False

    def __init__(self, status="ok"):
        self.owner, self.status, self.jobs, self.thawed = self, status, [], asyncio.Event()
        self.thawed.set()

    def refusal(self, _):
        return None

    def submit(self, job):
        self.jobs.append(job)
        job.reply.set_result((self.status, self.status.encode()))

    def app(self):
        @web.middleware
        async def freeze(request, handler):
            await self.thawed.wait()
            return await handler(request)

        app = web.Application(middlewares=[freeze])
        app.add_routes(routes.worker_routes(Settings(worker={"shards": 2, "shard": 1}), lambda: self))
        return app


@asynccontextmanager
async def passing_to(*workers):
    async with AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(test_utils.TestServer(each.app())) for each in workers]
        passer = peers.Peers(Settings(worker={"shards": 2, "shard": 0}), threading.Event())
        stack.push_async_callback(passer.close)
        passer._members[1] = Members([f"http://127.0.0.1:{each.port}" for each in servers], 0)
        yield passer


@pytest.mark.parametrize("fault", ["error", "expired", "queue_full"])
def test_the_next_worker_is_tried_after_one_that_fails(fault, monkeypatch):
    monkeypatch.setattr(peers.random, "sample", lambda urls, _: urls)

    async def run():
        failing = Peer(fault)
        failing.is_full = fault == "queue_full"
        async with passing_to(failing, Peer()) as passer:
            assert await passer.ask(OTHER, b"{}", 30_000) == ANSWER
        async with passing_to(failing) as passer:
            assert await passer.ask(OTHER, b"{}", 30_000) is None

    asyncio.run(run())


@pytest.mark.parametrize("skew_ms", [0, 3_600_000, -3_600_000])
def test_a_worker_that_thaws_serves_nothing_that_was_given_up_whatever_its_clock(skew_ms, monkeypatch):
    monkeypatch.setattr(routes, "now_ms", lambda: now_ms() + skew_ms)
    monkeypatch.setattr(peers, "_SILENT_S", 60)

    async def run():
        async with passing_to(peer := Peer()) as passer:
            assert await passer.ask(OTHER, b"{}", 30_000) == ANSWER
            assert peer.jobs[0].wanted_until > peer.jobs[0].arrived_at
            peer.thawed.clear()
            assert await passer.ask(OTHER, b"{}", 20) is None
            await asyncio.sleep(0.01)
            peer.thawed.set()
            await asyncio.gather(*passer._calls)
            assert len(peer.jobs) == 1
            assert await passer.ask(OTHER, b"{}", 30_000) == ANSWER  # one hurried request shuns nobody

    asyncio.run(run())


def test_a_worker_that_stays_silent_is_left_alone(monkeypatch):
    monkeypatch.setattr(peers, "_SILENT_S", 0.05)

    async def run():
        async with passing_to(peer := Peer()) as passer:
            peer.thawed.clear()
            assert await passer.ask(OTHER, b"{}", 20) is None
            await asyncio.gather(*passer._calls)
            peer.thawed.set()
            assert await passer.ask(OTHER, b"{}", 30_000) is None

    asyncio.run(run())
