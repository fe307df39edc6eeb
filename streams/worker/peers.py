"""The other shards, as one worker sees them: it passes them requests, and covers for those with no worker."""

import asyncio
import logging
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import aiohttp

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.shards import Shard
from adloom.schemas.times import parse_duration
from adloom.streams.kafka.shard_groups import Members, members_of_shards
from adloom.streams.kafka.topics import TopicAdmin
from adloom.streams.worker import metrics

SHARD_HEADER = "Adloom-Shard"  # on a request that was passed on: the shard that it is meant for
MISDIRECTED = 421

_LOOK_S = 1.0
_GRACE_S = 5.0  # from a worker's start, for shards that were started with it
_CONNECT_S, _MOST_WAIT_S, _SHUN_S = 1.0, 5.0, 5.0
_ANSWERS = (200, 400, 500, 503)

log = logging.getLogger(__name__)

# Answers a shard's requests from the topic until the event is set.
Cover = Callable[[Shard, threading.Event], None]


class Peers:
    """It lives on the event loop."""

    def __init__(self, settings: Settings, joined: threading.Event) -> None:
        self.is_known = False  # the others have had time to see this worker, and no longer cover for it
        self._settings, self._shard, self._joined = settings, settings.worker.own_shard, joined
        self._members = [Members([], 0)] * self._shard.of
        self._shunned: dict[str, float] = {}  # those that did not answer, and until when
        self._failing: set[str] = set()
        self._cluster: TopicAdmin | None = None
        token, wait_s = settings.http.token, parse_duration(settings.worker.deadline) / 1000 + _CONNECT_S
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {token.get_secret_value()}"} if token else None,
            timeout=aiohttp.ClientTimeout(total=min(wait_s, _MOST_WAIT_S), sock_connect=_CONNECT_S),
        )

    async def ask(self, shard: Shard, request: bytes) -> tuple[int, bytes] | None:
        """The status and body that one of the shard's workers answers with. None if none does."""
        urls, headers = self._members[shard.number].urls, {SHARD_HEADER: str(shard)}
        for url in random.sample(urls, len(urls)):
            if self._shunned.get(url, 0) > time.monotonic():
                continue
            try:
                async with self._session.post(
                    f"{url}/rank", data=request, headers=headers, allow_redirects=False
                ) as response:
                    if response.status in _ANSWERS:
                        self._failing.discard(url)
                        metrics.passed["answered"].inc()
                        return response.status, await response.read()
                    why = f"it answers {response.status}"
            except TimeoutError:
                why, self._shunned[url] = "it does not answer", time.monotonic() + _SHUN_S
            except aiohttp.ClientError as error:
                why = str(error)
            if url not in self._failing:
                self._failing.add(url)
                log.warning("The worker of %s at %s takes no requests from this one: %s", shard, url, why)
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
        await self._session.close()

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
