"""The tracking addresses. Anyone can call them, so they trust the signed id and nothing else."""

import asyncio
import logging
from base64 import b64decode
from collections.abc import Callable
from functools import partial

import msgspec
from aiohttp import web
from xxhash import xxh3_128_hexdigest

from adloom.operators.tables.catalog import Catalog
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.decisions import Decision, Signer
from adloom.schemas.errors import UsageError
from adloom.schemas.settings import Settings
from adloom.schemas.urls import TRACKING_PATH
from adloom.storage.clock import now_ms
from adloom.streams.kafka.outbox import Delivery, Outbox
from adloom.streams.worker import metrics

TRACKED = ("impression", "click")
_PIXEL = b64decode("R0lGODlhAQABAIAAAAAAAAAAACH5BAEAAAAALAAAAAABAAEAAAICRAEAOw==")  # a transparent GIF
_HEADERS = {"Cache-Control": "no-store", "X-Robots-Tag": "noindex", "Access-Control-Allow-Origin": "*"}
_PURPOSES = ("Sec-Purpose", "Purpose", "X-Purpose", "X-Moz")
_WAIT_S = 0.25  # for Kafka to have the event. A shopper is kept no longer

log = logging.getLogger(__name__)


class TrackingRoutes:
    """While Kafka is down, events wait in memory and shoppers go on."""

    def __init__(self, settings: Settings, catalog: Callable[[], Catalog | None]) -> None:
        self._signer, self._catalog = Signer.from_settings(settings), catalog
        self._topic, self._outbox = settings.kafka.topic_name("events"), Outbox(settings.kafka, None)
        metrics.tracking_pending.set_function(lambda: len(self._outbox))

    @property
    def routes(self) -> list[web.RouteDef]:
        return [
            web.route(method, f"{TRACKING_PATH}/{type_}/{{decision_id:.*}}", partial(self._track, type_))
            for type_ in TRACKED
            for method in ("GET", "POST")  # GET brings HEAD, and POST is for `navigator.sendBeacon`
        ]

    async def close(self, timeout_s: float) -> None:
        await self._outbox.drain(timeout_s)
        if len(self._outbox):
            log.error("%d tracked events are lost, as Kafka did not take them in time.", len(self._outbox))

    async def _track(self, type_: str, http: web.Request) -> web.Response:
        decision_id = http.match_info["decision_id"]
        status, decision = self._signer.check(decision_id, now_ms())
        if decision is None or status == "unsigned":
            metrics.tracked.labels(type_, "forged").inc()
            return _text(404, "This link is not valid.")
        purpose = " ".join(http.headers.get(name, "") for name in _PURPOSES).lower()
        if is_real := http.method != "HEAD" and "prefetch" not in purpose and "preview" not in purpose:
            delivery = self._outbox.send(self._topic, _event(type_, decision_id), decision.user_id)
            delivery.add_done_callback(partial(_count, type_))
            await asyncio.wait([delivery], timeout=_WAIT_S)
        else:
            metrics.tracked.labels(type_, "not_counted").inc()
        if type_ == "impression":
            return web.Response(body=_PIXEL, content_type="image/gif", headers=_HEADERS)
        if not is_real and "prefetch" in purpose:
            # A browser would keep a redirect, and the shopper's own click would then never come here.
            return _text(403, "This link is not for prefetching.")
        return web.Response(status=204, headers=_HEADERS) if http.method == "POST" else self._onward(decision)

    def _onward(self, decision: Decision) -> web.Response:
        if (catalog := self._catalog()) is None:
            return _text(503, "Try this link again in a moment.")
        # A handler runs between two of the owner's steps.
        ad_id, url = (
            catalog.take(catalog.lookup([decision.ad_id]), ["ad_id", "landing_url"]).to_pylist()[0].values()
        )
        if ad_id is None:
            return _text(410, "This offer has ended.")
        return web.Response(status=302 if url else 204, headers=_HEADERS | ({"Location": url} if url else {}))


def check_tracking(settings: Settings) -> None:
    """Refuse settings under which the tracking addresses would log nothing, or the wrong thing."""
    if not settings.http.public_url:
        return
    if not Signer.from_settings(settings).has_key:
        raise UsageError(
            "http.public_url needs a signing key, or anyone could forge links; set ADLOOM_AUCTION_KEY."
        )
    decoder = Decoder(settings.attributes, settings.intake, compiled=False)
    read = decoder.decode("events", [_event(type_, "id") for type_ in TRACKED], now_ms()).table
    if (read["type"].to_pylist(), read["decision_id"].to_pylist()) != (list(TRACKED), ["id"] * len(TRACKED)):
        raise UsageError(
            "[intake.mapping.events] would change the events of the tracking addresses; "
            "give `type` and `decision_id` a `default` in place of a constant, or unset http.public_url."
        )


def _event(type_: str, decision_id: str) -> bytes:
    """Its id follows from the decision, so intake drops a second click or a reloaded page."""
    event_id = f"t-{xxh3_128_hexdigest(decision_id.encode())}"
    return msgspec.json.encode({"type": type_, "decision_id": decision_id, "event_id": event_id})


def _count(type_: str, delivery: Delivery) -> None:
    metrics.tracked.labels(type_, "lost" if delivery.result() else "logged").inc()


def _text(status: int, text: str) -> web.Response:
    return web.Response(status=status, text=text, headers=_HEADERS)
