"""The benchmark's fifty features written by hand in Python, one event at a time.

It does what a careful programmer would: windows share tiles, each event's tiles and keys are worked out once,
state is plain dicts, and an expired tile is dropped when its key next opens one. It never frees an idle key.
"""

import math
import statistics
from bisect import insort
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from benchmarks.features_workload import COUNTED, RATES

FIELDS = [
    *("event_id", "type", "timestamp", "user_id", "ad_id", "campaign_id", "advertiser_id"),
    *("position", "value", "ad__category", "ad__tags", "context__country"),
]
FIVE_MINUTES, HOUR, DAY = 300_000, 3_600_000, 86_400_000
WINDOWS = {"1h": (HOUR, FIVE_MINUTES), "1d": (DAY, HOUR), "7d": (7 * DAY, HOUR), "30d": (30 * DAY, DAY)}
_TILED = ("user_1h", "ad_1h", "user", "ad", "campaign", "advertiser", "user_category", "user_ad")


def _add(table: dict[Any, dict[int, Any]], key: Any, tile: int, keep: int, amount: float = 1) -> None:
    tiles = table.get(key)
    if tiles is None:
        table[key] = {tile: amount}
    elif tile in tiles:
        tiles[tile] += amount
    else:
        tiles[tile] = amount
        oldest = next(iter(tiles))
        if oldest < tile - keep:
            del tiles[oldest]


class PythonFeatures:
    def __init__(self) -> None:
        names = *_TILED, "country_category", "tag", "user_None", "ad_None", "user_since"
        self.counters: dict[str, dict[str, dict[Any, Any]]] = {
            kind: {name: {} for name in names} for kind in ("shown", "clicked")
        }
        self.other: dict[str, dict[Any, Any]] = defaultdict(dict)

    def fold(self, rows: Iterable[tuple[Any, ...]]) -> None:
        add, other = _add, self.other
        tables = {
            "impression": (*self.counters["shown"].values(),),
            "click": (*self.counters["clicked"].values(),),
        }
        categories, positions = other["categories"], other["positions"]
        for (
            id_,
            type_,
            time,
            user,
            ad,
            campaign,
            advertiser,
            position,
            value,
            category,
            tags,
            country,
        ) in rows:
            hour = time // HOUR
            if type_ == "conversion":
                self._conversion(user, ad, time, hour, value)
                continue
            u5, a5, u, a, c, adv, uc, ua, cc, by_tag, user_total, ad_total, latest = tables[type_]
            five, user_category = time // FIVE_MINUTES, (user, category)
            add(u5, user, five, 13)
            add(a5, ad, five, 13)
            add(u, user, hour, 169)
            add(a, ad, hour, 169)
            add(c, campaign, hour, 169)
            add(adv, advertiser, hour, 169)
            add(uc, user_category, hour, 169)
            add(ua, (user, ad), hour, 25)
            add(cc, (country, category), hour, 25)
            for tag in tags if len(tags) < 2 else set(tags):
                add(by_tag, tag, hour, 25)
            user_total[user] = user_total.get(user, 0) + 1
            ad_total[ad] = ad_total.get(ad, 0) + 1
            if time > latest.get(user, 0):
                latest[user] = time
            if type_ == "click":
                self._click(id_, user, ad, category, user_category, time, hour)
                continue
            add(positions, ad, hour, 25, position)
            seen = categories.get(user)
            if seen is None:
                categories[user] = {category: hour}
            elif hour > seen.get(category, 0):
                seen[category] = hour

    def _click(self, id_: str, user: str, ad: str, category: str, pair: Any, time: int, hour: int) -> None:
        other = self.other
        recent = other["recent"].setdefault(user, [])
        insort(recent, (time, id_, ad, category))
        if len(recent) > 50:
            del recent[0]
        total, at = other["interest"].get(pair, (0.0, time))
        newest = max(time, at)
        other["interest"][pair] = total * 2 ** ((at - newest) / DAY) + 2 ** ((time - newest) / DAY), newest
        clickers = other["clickers"].setdefault(ad, {})
        if hour > clickers.get(user, 0):
            clickers[user] = hour

    def _conversion(self, user: str, ad: str, time: int, hour: int, value: float) -> None:
        other = self.other
        other["orders"].setdefault(ad, []).append((hour, value))
        _add(other["spend"], user, time // DAY, 31, value)
        if value > other["largest"].get(user, -math.inf):
            other["largest"][user] = value

    def values(self, row: tuple[Any, ...], now: int) -> dict[str, Any]:
        """Every feature for the row's user and ad. Only the check of the benchmark calls it."""
        _, _, _, user, ad, campaign, advertiser, _, _, category, tags, country = row
        keys = {"user": user, "ad": ad, "campaign": campaign, "advertiser": advertiser}
        keys |= {
            "user_category": (user, category),
            "user_ad": (user, ad),
            "country_category": (country, category),
        }

        def first(window: str) -> int:
            return (now - WINDOWS[window][0]) // WINDOWS[window][1]

        def total(table: dict[Any, Any], key: Any, window: str) -> Any:
            return sum(amount for tile, amount in table.get(key, {}).items() if tile >= first(window))

        found: dict[str, Any] = {}
        for kind, tables in self.counters.items():
            found[f"tag_{kind}_1d"] = [total(tables["tag"], tag, "1d") for tag in tags]
            found[f"user_since_{kind}"] = (
                now - tables["user_since"][user] if user in tables["user_since"] else None
            )
            for name, key in keys.items():
                for window in COUNTED[name][1]:
                    table = tables.get(f"{name}_{window}", tables[name])
                    found[f"{name}_{kind}_{window}"] = (
                        total(table, key, window) if window else table.get(key, 0)
                    )
        for name, window in RATES:
            shown, clicked = found[f"{name}_shown_{window}"], found[f"{name}_clicked_{window}"]
            found[f"{name}_rate_{window}"] = (clicked + 1) / (shown + 20)

        other, shown = self.other, found["ad_shown_1d"]
        recent, interest = other["recent"].get(user, []), other["interest"].get((user, category))
        orders = [value for hour, value in other["orders"].get(ad, []) if hour >= first("7d")]
        return found | {
            "user_recent_ads": [click[2] for click in reversed(recent)],
            "user_last_category": recent[-1][3] if recent else None,
            "user_categories_1d": sum(
                hour >= first("1d") for hour in other["categories"].get(user, {}).values()
            ),
            "user_interest": interest and interest[0] * 2 ** ((interest[1] - now) / DAY),
            "ad_clickers_7d": sum(hour >= first("7d") for hour in other["clickers"].get(ad, {}).values()),
            "ad_position_1d": total(other["positions"], ad, "1d") / shown if shown else None,
            "ad_conversions_7d": len(orders),
            "ad_order_7d": statistics.fmean(orders) if orders else None,
            "ad_order_spread_7d": statistics.stdev(orders) if len(orders) > 1 else None,
            "user_spend_30d": total(other["spend"], user, "30d"),
            "user_largest_order": other["largest"].get(user),
        }
