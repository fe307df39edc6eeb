"""Every call that the shop makes to adloom. This is the file to copy."""

import logging
from typing import Any

import aiohttp

Json = dict[str, Any]

RANK_TIMEOUT_MS = 300  # the longest that ads may hold a page up
_FAILURES = (aiohttp.ClientError, TimeoutError)

log = logging.getLogger(__name__)


class Adloom:
    """A client with one pool of connections. Only `send` raises: a shop must sell while its ads are down."""

    def __init__(self, url: str, token: str | None = None) -> None:
        self._http = aiohttp.ClientSession(url, headers={"Authorization": f"Bearer {token}"} if token else {})

    async def close(self) -> None:
        await self._http.close()

    async def send(self, topic: str, messages: list[Json]) -> None:
        """Add or replace up to 10,000 `campaigns` or `ads`."""
        await self._call("POST", f"/{topic}", messages, timeout_s=15)

    async def rank(
        self, user_id: str, page: str, slots: int, *, query: str | None = None, where: Json | None = None
    ) -> list[Json]:
        """The ads for a page, best first. `where` is a filter on their attributes."""
        request = {
            "user_id": user_id,
            "slots": slots,
            "query": query,
            "filter": where,
            "attributes": {"page": page},
            "timeout_ms": RANK_TIMEOUT_MS,  # so that adloom drops work that nobody waits for
        }
        try:
            result = await self._call("POST", "/rank", request, timeout_s=RANK_TIMEOUT_MS / 1000)
        except _FAILURES as error:
            log.warning("No ads for this page: %s", _reason(error))
            return []
        for warning in result.get("warnings") or ():
            log.warning("adloom warns: %s", warning)
        return list(result["ads"])

    async def purchase(
        self, order_id: str, user_id: str, ad_id: str, value: float, decision_id: str | None
    ) -> None:
        """Report a sale. `decision_id` is that of the clicked ad, if one led to it."""
        event = {
            "type": "conversion",
            "event_id": order_id,  # an order that is sent twice counts once
            "user_id": user_id,
            "ad_id": ad_id,
            "decision_id": decision_id,
            "value": value,
        }
        try:
            await self._call("POST", "/events", event, timeout_s=1)
        except _FAILURES as error:
            log.warning("Order %s may not have been reported: %s", order_id, _reason(error))

    async def spend(self) -> dict[str, int] | None:
        """Each campaign's charges in micros, or None if adloom does not answer."""
        try:
            return dict((await self._call("GET", "/state", None, timeout_s=1))["spend"])
        except _FAILURES:
            return None

    async def _call(self, method: str, path: str, body: Json | list[Json] | None, timeout_s: float) -> Any:
        timeout = aiohttp.ClientTimeout(total=timeout_s)
        async with self._http.request(method, path, json=body, timeout=timeout) as reply:
            if not reply.ok:  # the body says why
                raise aiohttp.ClientError(f"{path} answered {reply.status}: {await reply.text()}")
            return await reply.json()


def _reason(error: Exception) -> str:
    return str(error) or "adloom did not answer in time"
