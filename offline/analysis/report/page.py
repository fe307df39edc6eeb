"""The figures as a page. It has no script and loads nothing."""

import math
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from itertools import groupby

from adloom.offline.analysis.report.charts import Bar, Plot, table, time_axis, value_axis
from adloom.offline.analysis.report.figures import Figures, Row
from adloom.schemas.times import format_duration, format_time

_SHOWN_FEATURES = 40
_SHOWN_RELEASES = 20
_LARGE_DRIFT = 0.25
_NO_RESULTS = "No request was answered in this period."

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{name}: adloom report</title>
<style>{style}</style>
<header><h1>{name}</h1><p>adloom report, {start} to {end} UTC</p></header>
<dl>{tiles}</dl>
<main>{sections}</main>
</html>
"""


def render(figures: Figures, name: str) -> str:
    owner, by_owner = (
        ("campaign", figures.by_campaign) if figures.by_campaign else ("advertiser", figures.by_advertiser)
    )
    sections = [
        _traffic(figures),
        _funnel(figures.funnel),
        _calibration(figures),
        _rates("position", figures.by_position, "The first ten positions."),
        _rates(owner, by_owner, "The ten with most impressions."),
        _latency(figures),
        _releases(figures.releases),
        *([_empty_queries(figures.empty_queries)] if figures.empty_queries else []),
        _features(figures),
    ]
    return _PAGE.format(
        name=escape(name),
        style=files("adloom.offline.analysis.report").joinpath("style.css").read_text(),
        start=_minute(figures.start),
        end=_minute(figures.end),
        tiles=_tiles(figures.totals),
        sections="\n".join(sections),
    )


def _section(title: str, note: str, body: str = "", style: str = "") -> str:
    return f'<section class="{style}"><h2>{escape(title)}</h2><p>{escape(note)}</p>{body}</section>'


def _tiles(totals: Row) -> str:
    tiles = {
        "Requests": f"{totals['requests']:,}",
        "Failed": f"{totals['failed']:,}",
        "Fill rate": _percent(totals["fill_rate"]),
        "Latency p99": "-" if totals["p99_ms"] is None else f"{totals['p99_ms']:,.1f} ms",
        "Impressions": f"{totals['impressions']:,}",
        "Click rate": _percent(totals["click_rate"]),
        "Converted": f"{totals['converted']:,}",
        "Dead letters": f"{totals['dead_letters']:,}",
    }
    return "".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in tiles.items())


def _timeline(title: str, figures: Figures, series: dict[str, str], width: int, counts: bool) -> str:
    rows, step = figures.traffic, figures.step
    x = time_axis(rows[0]["bucket"], rows[-1]["bucket"] + step, width // 85)
    y = value_axis(max(row[key] or 0 for row in rows for key in series.values()), _short)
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
    return _section("Traffic", note, chart, "wide")


def _latency(figures: Figures) -> str:
    if figures.totals["p99_ms"] is None:
        return _section("Latency", _NO_RESULTS)
    chart = _timeline("Latency", figures, {"median": "p50_ms", "p99": "p99_ms"}, 520, counts=False)
    return _section("Latency", "Milliseconds from a request's arrival to its result.", chart)


def _funnel(stages: Row) -> str:
    counts = list(stages.values())
    if not max(counts):
        return _section("Funnel", "No ad was eligible for a request in this period.")
    rows: list[Sequence[str | Bar]] = [
        (
            name,
            Bar(math.log1p(count) / math.log1p(max(counts))),
            f"{count:,}",
            _percent(_ratio(count, before)),
        )
        for (name, count), before in zip(stages.items(), [0, *counts], strict=False)
    ]
    note = (
        "Ads summed over requests, on a log scale. Only impressions that echo a decision_id count as shown."
    )
    return _section("Funnel", note, table(["Stage", "", "Ads", "Of the stage before"], rows))


def _rates(key: str, groups: list[Row], note: str) -> str:
    if not groups:
        return _section(f"Click rate by {key}", f"No impression in this period has a known {key}.")
    highest = max(group["click_rate"] for group in groups) or 1
    rows: list[Sequence[str | Bar]] = [
        (str(g["key"]), Bar(g["click_rate"] / highest), _percent(g["click_rate"]), f"{g['impressions']:,}")
        for g in groups
    ]
    return _section(f"Click rate by {key}", note, table([key.title(), "", "Click rate", "Impressions"], rows))


def _calibration(figures: Figures) -> str:
    bins = figures.calibration
    if not bins:
        return _section("Calibration", "No impression in this period echoes a decision_id.")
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
        ratio = f"predicts {predicted / observed:.2f}x the clicks" if observed else "no clicks"
        plot.intervals(f"{version}: {ratio}", [(r["predicted"], r["observed"], *_interval(r)) for r in rows])
    note = "Observed click rate (up) against predicted (across), with 95% intervals."
    if (share := figures.totals["open_share"]) >= 0.05:
        note += f" {share:.0%} of these impressions may still be clicked."
    return _section("Calibration", note, plot.html())


def _interval(row: Row) -> tuple[float, float]:
    """Wilson's 95% interval for the observed rate."""
    rate, spread = row["observed"], 1.96**2 / row["impressions"]
    centre, half = rate + spread / 2, math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    return (centre - half) / (1 + spread), (centre + half) / (1 + spread)


def _features(figures: Figures) -> str:
    if not figures.features:
        return _section("Features", "No served values were logged in this period.", style="wide")
    rows: list[Sequence[str | Bar]] = [
        (
            feature.name,
            f"{feature.values:,}",
            _percent(feature.null_rate),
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
    return _section("Features", note, table(["Feature", "Values", "Null", "", "Drift", ""], rows), "wide")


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
    return _section("Queries with no ad", note, table(headers, rows), "wide")


def _releases(releases: list[Row]) -> str:
    if not releases:
        return _section("Releases", "Nothing was released in this period.")
    rows = [(_minute(each["timestamp"]), _release_text(each)) for each in releases[::-1][:_SHOWN_RELEASES]]
    return _section("Releases", "Newest first.", table(["Time", "Change"], rows), "prose")


def _release_text(release: Row) -> str:
    names = [] if release["kind"] == "settings" else release["names"]
    listed = ", ".join(map(str, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    return f"{release['kind']} {release['action']} {release['number']}" + (f": {listed}" if listed else "")


def _minute(ms: int) -> str:
    return format_time(ms)[:16].replace("T", " ")


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.{2 if 0 < share < 0.1 else 1}%}"


def _short(number: float) -> str:
    size, suffix = next((each for each in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if number >= each[0]), (1, ""))
    return f"{number / size:g}{suffix}"
