"""What the pipeline holds after the faults, against plain Python over what was sent."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from adloom.offline.analysis.sql import connect
from adloom.schemas.erasure.record import is_stand_in
from adloom.schemas.settings import Settings
from adloom.schemas.shards import Shard
from adloom.schemas.times import DAY_MS, UNIT_MS
from adloom.storage.archive import Archive
from adloom.storage.data_dir import Storage
from adloom.storage.snapshots import read_headers
from benchmarks.deployment import Deployment, Node
from benchmarks.faults.ledger import PlainLedger
from benchmarks.faults.traffic import MIN_CPC_MICROS, Fields, Traffic
from benchmarks.harness import note

_EVENT_FIELDS = ("event_id", "type", "user_id", "ad_id", "timestamp", "value")
_OWN_REQUEST = "audit"


class Audit:
    """`checked` counts what was compared, and `wrong` each kind of difference."""

    def __init__(self, settings: Settings, traffic: Traffic) -> None:
        self.checked: dict[str, int] = {"repeated_events": traffic.repeats}
        wrong = (
            "wrong_status",
            "wrong_features",
            "wrong_spend",
            "wrong_bills",
            "wrong_budgets",
            "not_erased",
        )
        self.wrong = dict.fromkeys(["lost", "doubled", "unanswered", *wrong], 0)
        self._settings, self._traffic = settings, traffic

    def run(self, deployment: Deployment) -> None:
        workers, ads = deployment.of("worker"), {ad["ad_id"] for ad in self._traffic.ads}
        with suppress(TimeoutError):  # what never comes is counted as lost
            deployment.wait("the archive", self._is_archived, timeout_s=90, every_s=1)
        self.check_budgets(workers)
        self._traffic.open_campaigns()
        deployment.wait("every ad", lambda: all(self._served(worker)[0] == ads for worker in workers), 60)
        for intake in deployment.of("intake"):
            deployment.stop(intake)
        self.check_requests()
        self.check_archive()
        self.check_spend(workers)
        self.check_features(workers)
        self.check_erasures()

    def check_requests(self) -> None:
        traffic = self._traffic
        results = [result for result in traffic.results.values() if result["request_id"] in traffic.requests]
        self.checked["requests"] = len(traffic.requests)
        self.checked["answered_again"] = len(results) - len(traffic.answers)
        self.checked["expired"] = sum(result["status"] == "expired" for result in results)
        self.checked["degraded"] = sum("degraded" in result for result in results)
        self._count("unanswered", list(traffic.requests.keys() - traffic.answers.keys()))
        allowed = {True: ("ok", "expired"), False: ("invalid",)}
        self._count(
            "wrong_status",
            [r for r in results if r["status"] not in allowed[traffic.requests[r["request_id"]]]],
        )

    def check_archive(self) -> None:
        for name, sent, held in self._archive():
            self.checked[name] = sent.total()
            self._count("lost", list((sent - held).elements()))
            self._count("doubled", list((held - sent).elements()))

    def check_spend(self, workers: list[Node]) -> None:
        """The `spend` view and each worker must agree to the micro with the prices in the results."""
        with connect(self._settings) as connection:
            view = connection.execute(
                "SELECT campaign_id, day, charged_micros, billed_micros FROM spend"
            ).fetchall()
        charged, billed = (ledger := PlainLedger(self._traffic)).days()
        self.checked |= ledger.free
        per_click = {ad["ad_id"] for ad in self._traffic.ads if ad["bid_type"] != "cpm"}
        shown = (
            ad
            for result in self._traffic.results.values()
            for ad in result["ads"]
            if ad["ad_id"] in per_click
        )
        self._count("wrong_spend", [ad for ad in shown if ad["price_micros"] < MIN_CPC_MICROS])
        self.checked |= {"charged_micros": charged.total(), "billed_micros": billed.total()}
        self._compare("wrong_spend", Counter({row[:2]: row[2] for row in view}), charged)
        self._compare("wrong_bills", Counter({row[:2]: row[3] for row in view}), billed)
        totals: Counter[str] = Counter()
        for (campaign, _), micros in charged.items():
            totals[campaign] += micros
        for worker in workers:
            self._compare("wrong_spend", Counter(worker.state()["spend"]), totals)

    def check_budgets(self, workers: list[Node]) -> None:
        """Each worker must serve just the campaigns that are active and have budget left."""
        ledger, ads = PlainLedger(self._traffic), self._traffic.ads
        for worker in workers:
            served, now = self._served(worker)
            expected = {ad["ad_id"] for ad in ads if ledger.is_open(ad["campaign_id"], now)}
            self.checked["stopped_ads"] = len({ad["ad_id"] for ad in ads} - expected)
            self._count("wrong_budgets", list(served ^ expected))

    def check_features(self, workers: list[Node]) -> None:
        """Asks each worker for every feature of every user and ad."""
        events = self._history() + self._traffic.counted_events()
        categories = {ad["ad_id"]: ad["attributes"]["category"] for ad in self._traffic.ads}
        ad_events = Counter(event.get("ad_id") for event in events)
        by_user = defaultdict(list)
        for event in events:
            by_user[event.get("user_id")].append(event)
        by_user.pop(None, None)

        self.checked["feature_values"] = 0
        for worker in workers:
            for user, own in by_user.items():
                result = _full_result(worker, {"user_id": user, "slots": len(categories), "debug": True})
                served = {ad["ad_id"]: ad["features"] for ad in result["ads"]}
                own = [] if user in self._traffic.erased else own
                for ad in categories:
                    expected = expected_features(own, ad, categories, ad_events, result["timestamp"])
                    found = served.get(ad, {})
                    self.checked["feature_values"] += len(expected)
                    self._count(
                        "wrong_features",
                        [
                            (user, ad, name, found.get(name), v)
                            for name, v in expected.items()
                            if not _same(found.get(name), v)
                        ],
                    )

    def check_erasures(self) -> None:
        """No row may name an erased user, and every snapshot must have been purged of them."""
        erased, storage = self._traffic.erased, Storage(self._settings)
        self.checked["erased_users"] = len(erased)
        with connect(self._settings) as connection:
            for view in ("events", "results", "retrievals"):
                users = connection.execute(f"SELECT user_id FROM {view}").fetchall()
                self._count("not_erased", [(view, user) for (user,) in users if user in erased])
        headers = read_headers(storage, Shard.all(self._settings.worker.shards))
        self._count("not_erased", [header for header in headers if header.erasures < len(erased)])

    def _compare(self, kind: str, held: Counter[Any], expected: Counter[Any]) -> None:
        self._count(
            kind, [(key, held[key], expected[key]) for key in held | expected if held[key] != expected[key]]
        )

    def _served(self, worker: Node) -> tuple[set[str], int]:
        """The ads that it would show, and when."""
        result = worker.rank({"request_id": _OWN_REQUEST, "slots": 100})
        return {ad["ad_id"] for ad in result["ads"]}, result["timestamp"]

    def _history(self) -> list[Fields]:
        return msgspec.json.Decoder().decode_lines(self._settings.path("events.jsonl").read_bytes())

    def _is_archived(self) -> bool:
        return all(held >= sent for _, sent, held in self._archive())

    def _archive(self) -> Iterator[tuple[str, Counter[Hashable], Counter[Hashable]]]:
        """Each dataset's rows as they were sent, and as the archive holds them."""
        traffic = self._traffic
        events = self._history() + list(traffic.events.values())
        datasets = {
            "events": (_EVENT_FIELDS, events),
            "dead_letters": (["value"], [{"value": value} for value in traffic.bad]),
            "results": (["request_id", "timestamp", "status"], traffic.results.values()),
        }
        with connect(self._settings) as connection:
            for name, (fields, rows) in datasets.items():
                found = connection.execute(f"SELECT {', '.join(fields)} FROM {name}").fetchall()
                held = (self._masked(row) for row in found if row[0] != _OWN_REQUEST)
                yield name, Counter(self._masked(map(row.get, fields)) for row in rows), Counter(held)
        logged = defaultdict(list)
        for kind, table in Archive(Storage(self._settings)).catalog():
            logged[kind] += table.to_pylist()
        sent, held = (
            Counter((ad["ad_id"], ad["timestamp"], ad["bid_micros"]) for ad in ads)
            for ads in (traffic.ads, logged["ads"])
        )
        yield "ads", sent, held
        yield (
            "campaigns",
            Counter((edit["campaign_id"], sent_at) for sent_at, edit in traffic.campaigns),
            Counter((row["campaign_id"], row["received_at"]) for row in logged["campaigns"]),
        )

    def _masked(self, row: Iterable[Any]) -> tuple[Any, ...]:
        """An erased user's rows have a stand-in or, from the erasure on, no user."""
        erased = self._traffic.erased
        return tuple(
            None if each in erased or (isinstance(each, str) and is_stand_in(each)) else each for each in row
        )

    def _count(self, kind: str, differences: list[Any]) -> None:
        if differences and self.wrong[kind] < 5:
            note(f"{kind}: {differences[:3]}")
        self.wrong[kind] += len(differences)


def _full_result(worker: Node, request: Fields) -> Fields:
    """On a busy machine, a worker may give up on the user's shard for a while."""
    deadline = time.monotonic() + 60
    while "degraded" in (result := worker.rank(request)) and time.monotonic() < deadline:
        time.sleep(1)
    return result


def expected_features(
    own: list[Fields], ad: str, categories: dict[str, str], ad_events: Counter[str], now: int
) -> dict[str, Any]:
    """The values in features.py for one ad and the user whose events are `own`."""
    hop = UNIT_MS["h"]
    day_start = (now - DAY_MS) // hop * hop
    clicks = [event for event in own if event["type"] == "click" and "ad_id" in event]
    newest = sorted(clicks, key=lambda click: (click["timestamp"], click["event_id"]), reverse=True)
    return {
        "user_events": len(own),
        "user_value_1d": float(
            sum(event.get("value", 0) for event in own if event["timestamp"] >= day_start)
        ),
        "recent_clicks": [click["ad_id"] for click in newest[:5]],
        "ad_events": ad_events[ad],
        "pair_clicks": sum(click["ad_id"] == ad for click in clicks),
        "user_category_events": sum(categories.get(event.get("ad_id")) == categories[ad] for event in own),
    }


def _same(found: Any, expected: Any) -> bool:
    if isinstance(expected, float) and found is not None:
        return math.isclose(found, expected, rel_tol=1e-12)
    return bool(found == expected)
