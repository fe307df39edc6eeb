"""The other shards, as one worker sees them: it passes them requests, and covers for those with no worker."""

import asyncio
import logging
import math
import random
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import aiohttp

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.shards import Shard
from adloom.storage.clock import now_ms
from adloom.streams.kafka.shard_groups import Members, members_of_shards
from adloom.streams.kafka.topics import TopicAdmin
from adloom.streams.worker import metrics

SHARD_HEADER = "Adloom-Shard"  # on a request that was passed on: the shard that it is meant for
# A frozen worker cannot tell how long a request lay in its socket, so the request says when it is given up.
# That is on the receiver's clock, as its last response told it. Both are in milliseconds since the epoch.
DEADLINE_HEADER, CLOCK_HEADER = "Adloom-Deadline", "Adloom-Clock"
LATE, MISDIRECTED = 412, 421

_LOOK_S = 1.0
_GRACE_S = 5.0  # from a worker's start, for shards that were started with it
_CONNECT_S, _MOST_WAIT_S, _SILENT_S, _SHUN_S = 1.0, 5.0, 1.0, 5.0
# Of a request's time: for one worker, and for all. The rest is for answering it here.
_ONE_SHARE, _ALL_SHARE = 0.5, 0.75
_BEGIN_SHARE = 0.8  # of the wait for a worker, within which it has to begin
_ANSWERS, _FAILURES = (200, 400), (LATE, 500, 503)

log = logging.getLogger(__name__)

# Answers a shard's requests from the topic until the event is set.
Cover = Callable[[Shard, threading.Event], None]
Reply = tuple[int, bytes]  # the status and the body


def time_in(headers: Mapping[str, str], name: str) -> int | None:
    text = headers.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 19 else None


class Peers:
    """It lives on the event loop."""

    def __init__(self, settings: Settings, joined: threading.Event) -> None:
        self.is_known = False  # the others have had time to see this worker, and no longer cover for it
        self._settings, self._shard, self._joined = settings, settings.worker.own_shard, joined
        self._members = [Members([], 0)] * self._shard.of
        self._shunned: dict[str, float] = {}  # those that did not answer, and until when
        self._failing: set[str] = set()
        self._cluster: TopicAdmin | None = None
        self._ahead_ms: dict[str, int] = {}  # how far each one's clock is ahead of this one, at least
        self._calls: set[asyncio.Task[Reply | None]] = set()
        token = settings.http.token
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {token.get_secret_value()}"} if token else None,
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),
        )

    async def ask(self, shard: Shard, request: bytes, allowed_ms: float) -> Reply | None:
        """The answer of one of the shard's workers. None if none gives one in its part of the time."""
        budget_s = allowed_ms / 1000
        urls, end = self._members[shard.number].urls, time.monotonic() + _ALL_SHARE * budget_s
        for url in random.sample(urls, len(urls)):
            wait_s = min(_ONE_SHARE * budget_s, _MOST_WAIT_S, end - (now := time.monotonic()))
            if wait_s <= 0 or self._shunned.get(url, 0) > now:
                continue
            # The call outlasts the wait, so that a hurried request does not get a sound worker shunned.
            self._calls.add(call := asyncio.create_task(self._call(url, shard, request, wait_s)))
            call.add_done_callback(self._calls.discard)
            await asyncio.wait([call], timeout=wait_s)
            if call.done() and (reply := call.result()):
                metrics.passed["answered"].inc()
                return reply
        metrics.passed["unanswered"].inc()
        return None

    async def watch(self, cover: Cover, stop: threading.Event) -> None:
        """Follow the groups until `stop`, and `cover` each shard for as long as it has no worker."""
        loop, began, joined_at = asyncio.get_running_loop(), time.monotonic(), None
        covering: dict[Shard, tuple[threading.Event, asyncio.Future[None]]] = {}
        threads = ThreadPoolExecutor(self._shard.of, "fallback")
        try:
            while not stop.is_set():
                if await self._look(stop):
                    own, now = self._members[self._shard.number], time.monotonic()
                    joined_at = joined_at or (now if self._joined.is_set() else None)
                    self.is_known |= bool(joined_at and now - joined_at > 1.5 * _LOOK_S and not own.fallbacks)
                    for shard, members in zip(Shard.all(self._shard.of), self._members, strict=True):
                        if members.urls and shard in covering:
                            covering[shard][0].set()
                        elif (
                            not members.urls
                            and shard not in (self._shard, *covering)
                            and now > began + _GRACE_S
                        ):
                            log.warning(
                                "No worker holds %s, so its users are served without their state.", shard
                            )
                            done = threading.Event()
                            covering[shard] = done, loop.run_in_executor(threads, cover, shard, done)
                for shard in [shard for shard, (_, feed) in covering.items() if feed.done()]:
                    covering.pop(shard)[1].result()
                    log.info("A worker holds %s again.", shard)
                await asyncio.to_thread(stop.wait, _LOOK_S)
        finally:
            for done, _ in covering.values():
                done.set()
            await asyncio.gather(*(feed for _, feed in covering.values()))
            threads.shutdown()

    async def close(self) -> None:
        if self._calls:
            await asyncio.wait(self._calls)
        await self._session.close()

    async def _call(self, url: str, shard: Shard, request: bytes, wait_s: float) -> Reply | None:
        deadline = now_ms() + math.ceil(1000 * _BEGIN_SHARE * wait_s)
        try:
            async with asyncio.timeout(wait_s + _SILENT_S):
                status, body = await self._post(url, shard, request, deadline)
                if status == LATE and now_ms() < deadline:  # by its clock, which is known now
                    status, body = await self._post(url, shard, request, deadline)
        except TimeoutError:
            why, self._shunned[url] = "it does not answer", time.monotonic() + _SHUN_S
        except aiohttp.ClientError as error:
            why = str(error)
        else:
            if status in _ANSWERS:
                self._failing.discard(url)
                return status, body
            if status in _FAILURES:  # of this request, which that worker's own metrics count
                return None
            why = f"it answers {status}"
        if url not in self._failing:
            self._failing.add(url)
            log.warning("The worker of %s at %s takes no requests from this one: %s", shard, url, why)
        return None

    async def _post(self, url: str, shard: Shard, request: bytes, deadline: int) -> Reply:
        headers = {SHARD_HEADER: str(shard), DEADLINE_HEADER: str(deadline + self._ahead_ms.get(url, 0))}
        async with self._session.post(
            f"{url}/rank", data=request, headers=headers, allow_redirects=False
        ) as response:
            if (clock := time_in(response.headers, CLOCK_HEADER)) is not None:
                self._ahead_ms[url] = clock - now_ms()
            return response.status, await response.read()

    async def _look(self, stop: threading.Event) -> bool:
        """While Kafka does not answer, the workers that it last named are taken to be there."""
        looking = asyncio.ensure_future(asyncio.to_thread(self._list_members))
        while not (looking.done() or stop.is_set()):
            await asyncio.wait([looking], timeout=_LOOK_S)
        if looking.cancel():
            return False
        try:
            self._members = looking.result()
        except AdloomError as error:
            log.warning("The shards' workers cannot be listed: %s", error)
            return False
        for number, members in enumerate(self._members):
            metrics.shard_workers.labels(number).set(len(members.urls))
        return True

    def _list_members(self) -> list[Members]:
        """A client that has failed is not used again, since after an outage it may never answer."""
        cluster, self._cluster = self._cluster or TopicAdmin(self._settings.kafka), None
        members = members_of_shards(cluster, self._shard.of)
        self._cluster = cluster
        return members
