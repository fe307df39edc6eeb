"""What the pipeline holds after the faults, against plain Python over what was sent."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from adloom.offline.analysis.sql import connect
from adloom.schemas.settings import Settings
from adloom.schemas.times import DAY_MS, UNIT_MS
from adloom.storage.archive import Archive
from adloom.storage.data_dir import Storage
from benchmarks.deployment import Deployment, Node
from benchmarks.faults.traffic import Fields, Traffic
from benchmarks.harness import note

_EVENT_FIELDS = ("event_id", "type", "user_id", "ad_id", "timestamp", "value")


class Audit:
    """`checked` counts what was compared, and `wrong` each kind of difference."""

    def __init__(self, settings: Settings, traffic: Traffic) -> None:
        self.checked: dict[str, int] = {"repeated_events": traffic.repeats}
        self.wrong = dict.fromkeys(
            ["lost", "doubled", "unanswered", "wrong_status", "wrong_features", "wrong_spend"], 0
        )
        self._settings, self._traffic = settings, traffic

    def run(self, deployment: Deployment) -> None:
        with suppress(TimeoutError):  # what never comes is counted as lost
            deployment.wait("the archive", self._is_archived, timeout_s=60, every_s=1)
        for intake in deployment.of("intake"):
            deployment.stop(intake)  # also keeps the results of `check_features` out of the archive
        self.check_requests()
        self.check_archive()
        self.check_spend(deployment.of("worker"))
        self.check_features(deployment.of("worker"))

    def check_requests(self) -> None:
        traffic = self._traffic
        results = [result for result in traffic.results.values() if result["request_id"] in traffic.requests]
        self.checked["requests"] = len(traffic.requests)
        self.checked["answered_again"] = len(results) - len(traffic.answers)
        self.checked["expired"] = sum(result["status"] == "expired" for result in results)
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
                "SELECT campaign_id, sum(charged_micros) FROM spend GROUP BY 1"
            ).fetchall()
        expected = self._expected_spend()
        self.checked["charged_micros"] = sum(expected.values())
        for charges in [dict(view), *(worker.state()["spend"] for worker in workers)]:
            held = Counter(charges)
            self._count(
                "wrong_spend", [(c, held[c], expected[c]) for c in held | expected if held[c] != expected[c]]
            )

    def check_features(self, workers: list[Node]) -> None:
        """Asks each worker for every feature of every user and ad."""
        events = self._history() + list(self._traffic.events.values())
        categories = {ad["ad_id"]: ad["attributes"]["category"] for ad in self._traffic.ads}
        ad_events = Counter(event.get("ad_id") for event in events)
        by_user = defaultdict(list)
        for event in events:
            by_user[event.get("user_id")].append(event)
        by_user.pop(None, None)

        self.checked["feature_values"] = 0
        for worker in workers:
            for user, own in by_user.items():
                result = worker.rank({"user_id": user, "slots": len(categories), "debug": True})
                served = {ad["ad_id"]: ad["features"] for ad in result["ads"]}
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

    def _expected_spend(self) -> Counter[str]:
        shown = {ad["decision_id"]: ad for result in self._traffic.results.values() for ad in result["ads"]}
        bid_types = {ad["ad_id"]: ad["bid_type"] for ad in self._traffic.ads}
        reactions = {
            (e["decision_id"], e["type"]) for e in self._traffic.events.values() if "decision_id" in e
        }
        thousandths: Counter[str] = Counter()
        for decision_id, type_ in reactions:
            ad = shown[decision_id]
            rate = {("cpc", "click"): 1000, ("cpm", "impression"): 1}.get((bid_types[ad["ad_id"]], type_), 0)
            thousandths[ad["campaign_id"]] += rate * ad["price_micros"]
        return Counter({campaign: total // 1000 for campaign, total in thousandths.items()})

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
                held = connection.execute(f"SELECT {', '.join(fields)} FROM {name}").fetchall()
                yield name, Counter(tuple(map(row.get, fields)) for row in rows), Counter(held)
        logged = (
            table for _, table in Archive(Storage(self._settings)).catalog() if "ad_id" in table.column_names
        )
        sent, held = (
            Counter((ad["ad_id"], ad["timestamp"], ad["bid_micros"]) for ad in ads)
            for ads in (traffic.ads, [ad for table in logged for ad in table.to_pylist()])
        )
        yield "ads", sent, held

    def _count(self, kind: str, differences: list[Any]) -> None:
        if differences and self.wrong[kind] < 5:
            note(f"{kind}: {differences[:3]}")
        self.wrong[kind] += len(differences)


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
