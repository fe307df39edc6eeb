"""Noticing a client that has forgotten every broker, which only a new client mends.

A cluster whose brokers are all fenced, as a lone one is after a stall, lists none. librdkafka may then drop
its bootstrap servers too, and wait for ever with no error (github.com/confluentinc/librdkafka/issues/5301).
"""

from typing import Any

import msgspec

_REPORT_MS = 5000


class _Broker(msgspec.Struct):
    source: str


class _Statistics(msgspec.Struct):
    brokers: dict[str, _Broker]


class BrokerWatch:
    """Give one client `config`. Its reports pile up unless it is polled all the time."""

    def __init__(self) -> None:
        self._empty_reports = 0

    @property
    def config(self) -> dict[str, Any]:
        return {"statistics.interval.ms": _REPORT_MS, "stats_cb": self._note}

    @property
    def is_stranded(self) -> bool:
        """A sound client has no broker for a moment, as it goes back to the bootstrap servers."""
        return self._empty_reports > 1

    def _note(self, statistics: str) -> None:
        brokers = msgspec.json.decode(statistics, type=_Statistics).brokers.values()
        has_any = any(each.source in ("configured", "learned") for each in brokers)
        self._empty_reports = 0 if has_any else self._empty_reports + 1
