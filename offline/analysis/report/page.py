"""The marketplace's figures as a page."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from adloom.offline.analysis.report.charts import Bar, Plot, range_axis, table, time_axis, value_axis
from adloom.offline.analysis.report.figures import Figures
from adloom.offline.analysis.report.layout import amount, minute, page, percent, ratio, section, short, tiles
from adloom.offline.analysis.report.money import Row
from adloom.offline.analysis.report.money_page import budgets, returns, revenue
from adloom.schemas.times import format_duration

_SHOWN_FEATURES = 40
_SHOWN_RELEASES = 20
_LARGE_DRIFT = 0.25
_NO_RESULTS = "No request was answered in this period."


def render(figures: Figures, name: str) -> str:
    owner, by_owner = (
        ("campaign", figures.by_campaign) if figures.by_campaign else ("advertiser", figures.by_advertiser)
    )
    parts = [
        _money_tiles(figures),
        revenue("Revenue", figures.money, figures.start, figures.end, figures.step),
        *budgets(figures.money.budgets),
        _traffic_tiles(figures.totals),
        _traffic(figures),
        _funnel(figures.funnel),
        _calibration(figures),
        *_curves(figures),
        _rates("position", figures.by_position, "The first ten positions."),
        _rates(owner, by_owner, "The ten with most impressions."),
        _latency(figures),
        _releases(figures.releases),
        *([_empty_queries(figures.empty_queries)] if figures.empty_queries else []),
        _features(figures),
    ]
    return page(name, "adloom report", figures.start, figures.end, parts)


def _money_tiles(figures: Figures) -> str:
    money, totals = figures.money.totals, figures.totals
    return tiles(
        {
            "Revenue": amount(money["billed_micros"]),
            **returns(money),
            "Fill rate": percent(totals["fill_rate"]),
            "Over budget": amount(money["charged_micros"] - money["billed_micros"]),
            "Explored": percent(ratio(totals["explored"], figures.funnel["returned"])),
        }
    )


def _traffic_tiles(totals: Row) -> str:
    return tiles(
        {
            "Requests": f"{totals['requests']:,}",
            "Failed": f"{totals['failed']:,}",
            "Latency p99": "-" if totals["p99_ms"] is None else f"{totals['p99_ms']:,.1f} ms",
            "Impressions": f"{totals['impressions']:,}",
            "Click rate": percent(totals["click_rate"]),
            "Converted": f"{totals['converted']:,}",
            "Dead letters": f"{totals['dead_letters']:,}",
        }
    )


def _timeline(title: str, figures: Figures, series: dict[str, str], width: int, counts: bool) -> str:
    rows, step = figures.traffic, figures.step
    x = time_axis(rows[0]["bucket"], rows[-1]["bucket"] + step, width // 85)
    y = value_axis(max(row[key] or 0 for row in rows for key in series.values()), short)
    plot = Plot(title, width, 190, x, y)
    for name, key in series.items():
        plot.line(name, [(row["bucket"] + step / 2, row[key]) for row in rows], partial_ends=counts)
    released = groupby(figures.releases, lambda release: release["timestamp"])
    plot.marks("release", {at: "; ".join(map(_release_text, releases)) for at, releases in released})
    return plot.html()


def _traffic(figures: Figures) -> str:
    chart = _timeline(
        "Traffic", figures, {key: key for key in ("impressions", "clicks", "requests")}, 1080, counts=True
    )
    totals, note = figures.totals, f"Counts per {format_duration(figures.step)}."
    if repeats := totals["impression_events"] - totals["impressions"]:
        note += f" Rates leave out {repeats:,} impressions that repeat a decision."
    if (lone := totals["click_events"] - totals["clicked"]) > 0:
        note += (
            f" Rates leave out {lone:,} clicks that repeat another, or match no impression of this period."
        )
    return section("Traffic", note, chart, "wide")


def _latency(figures: Figures) -> str:
    if figures.totals["p99_ms"] is None:
        return section("Latency", _NO_RESULTS)
    chart = _timeline("Latency", figures, {"median": "p50_ms", "p99": "p99_ms"}, 520, counts=False)
    return section("Latency", "Milliseconds from a request's arrival to its result.", chart)


def _funnel(stages: Row) -> str:
    counts = list(stages.values())
    if not max(counts):
        return section("Funnel", "No ad was eligible for a request in this period.")
    rows: list[Sequence[str | Bar]] = [
        (
            name,
            Bar(math.log1p(count) / math.log1p(max(counts))),
            f"{count:,}",
            percent(ratio(count, before)),
        )
        for (name, count), before in zip(stages.items(), [0, *counts], strict=False)
    ]
    note = (
        "Ads summed over requests, on a log scale. Only impressions that echo a decision_id count as shown."
    )
    return section("Funnel", note, table(["Stage", "", "Ads", "Of the stage before"], rows))


def _rates(key: str, groups: list[Row], note: str) -> str:
    if not groups:
        return section(f"Click rate by {key}", f"No impression in this period has a known {key}.")
    highest = max(group["click_rate"] for group in groups) or 1
    rows: list[Sequence[str | Bar]] = [
        (str(g["key"]), Bar(g["click_rate"] / highest), percent(g["click_rate"]), f"{g['impressions']:,}")
        for g in groups
    ]
    return section(f"Click rate by {key}", note, table([key.title(), "", "Click rate", "Impressions"], rows))


def _calibration(figures: Figures) -> str:
    bins = figures.calibration
    if not bins:
        return section("Calibration", "No impression in this period echoes a decision_id.")
    axis = value_axis(
        max(max(row["predicted"], _interval(row)[1]) for row in bins), lambda rate: f"{rate * 100:g}%"
    )
    plot = Plot("Calibration", 520, 190, axis, axis)
    plot.diagonal()
    for version, group in groupby(bins, lambda row: row["model_version"]):
        rows = list(group)
        predicted, observed = (
            sum(r[key] * r["impressions"] for r in rows) for key in ("predicted", "observed")
        )
        verdict = f"predicts {predicted / observed:.2f}x the clicks" if observed else "no clicks"
        plot.intervals(
            f"{version}: {verdict}", [(r["predicted"], r["observed"], *_interval(r)) for r in rows]
        )
    note = "Observed click rate (up) against predicted (across), with 95% intervals."
    if (share := figures.totals["open_share"]) >= 0.05:
        note += f" {share:.0%} of these impressions may still be clicked."
    return section("Calibration", note, plot.html())


def _curves(figures: Figures) -> Iterator[str]:
    for row in figures.curves:
        epochs, losses, title = (
            row["epochs"],
            row["losses"],
            f"Training the {row['model']} of {row['version']}",
        )
        plot = Plot(title, 520, 190, value_axis(epochs[-1], short), range_axis(min(losses), max(losses)))
        plot.line("validation loss", list(zip(epochs, losses, strict=True)))
        end = (
            "It was still improving at the limit of epochs." if row["cut_short"] else "It stopped improving."
        )
        yield section(title, f"By epoch. The best was {min(losses):.4f}. {end}", plot.html())


def _interval(row: Row) -> tuple[float, float]:
    """Wilson's 95% interval for the observed rate."""
    rate, spread = row["observed"], 1.96**2 / row["impressions"]
    centre, half = rate + spread / 2, math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    return (centre - half) / (1 + spread), (centre + half) / (1 + spread)


def _features(figures: Figures) -> str:
    if not figures.features:
        return section("Features", "No served values were logged in this period.", style="wide")
    rows: list[Sequence[str | Bar]] = [
        (
            feature.name,
            f"{feature.values:,}",
            percent(feature.null_rate),
            Bar(feature.null_rate),
            "too few values" if feature.drift is None else f"{feature.drift:.3f}",
            Bar((feature.drift or 0) / _LARGE_DRIFT, alarming=(feature.drift or 0) >= _LARGE_DRIFT),
        )
        for feature in figures.features[:_SHOWN_FEATURES]
    ]
    note = (
        f"{len(rows)} of {len(figures.features)} features, from values logged while serving. Drift is the "
        "population stability index between their earlier and later half; "
        f"its bar is full at {_LARGE_DRIFT}."
    )
    return section("Features", note, table(["Feature", "Values", "Null", "", "Drift", ""], rows), "wide")


def _empty_queries(queries: list[Row]) -> str:
    rows: list[Sequence[str | Bar]] = [
        (
            q["query"],
            Bar(q["empty"] / queries[0]["empty"]),
            *(f"{q[key]:,}" for key in ("empty", "unmatched", "requests")),
        )
        for q in queries
    ]
    note = "The commonest. Where some ad was eligible, the floor or auction.min_p_click kept it out."
    headers = ["Query", "", "With no ad", "With none eligible", "Requests"]
    return section("Queries with no ad", note, table(headers, rows), "wide")


def _releases(releases: list[Row]) -> str:
    if not releases:
        return section("Releases", "Nothing was released in this period.")
    rows = [(minute(each["timestamp"]), _release_text(each)) for each in releases[::-1][:_SHOWN_RELEASES]]
    return section("Releases", "Newest first.", table(["Time", "Change"], rows), "prose")


def _release_text(release: Row) -> str:
    names = [] if release["kind"] == "settings" else release["names"]
    listed = ", ".join(map(str, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    return f"{release['kind']} {release['action']} {release['number']}" + (f": {listed}" if listed else "")
