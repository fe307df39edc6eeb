"""The parts of a page that are about money, and the page of one advertiser."""

from collections.abc import Sequence
from html import escape

from adloom.offline.analysis.report.charts import Axis, Bar, Plot, table, time_axis, value_axis
from adloom.offline.analysis.report.figures import AdvertiserFigures
from adloom.offline.analysis.report.layout import amount, page, percent, ratio, section, short, tiles, times
from adloom.offline.analysis.report.money import MOST_ADS, Budget, Money, Row
from adloom.operators.market.days import QUARTER_MS, local_time
from adloom.schemas.times import format_duration

_CHARTED_BUDGETS, _LISTED = 6, MOST_ADS  # every table is as long as that of ads
_OFF_PLAN = 0.1  # of a budget


def render_advertiser(figures: AdvertiserFigures) -> str:
    money, totals = figures.money, figures.money.totals
    headline = {
        "Spend": amount(totals["billed_micros"]),
        "Impressions": f"{totals['impressions']:,}",
        "Clicks": f"{totals['clicks']:,}",
        "Click rate": percent(ratio(totals["clicks"], totals["impressions"])),
        "Conversions": f"{totals['conversions']:,}",
        **returns(totals),
    }
    parts = [
        tiles(headline),
        revenue("Spend", money, figures.start, figures.end, figures.step),
        *budgets(money.budgets),
        _breakdown("Days", "day", money.by_day[::-1], "Each campaign's own days, newest first."),
        _breakdown("Campaigns", "campaign_id", money.by_campaign, "By spend."),
        _breakdown("Ads", "ad_id", money.by_ad, f"By spend, up to {MOST_ADS}."),
    ]
    return page(figures.advertiser_id, "advertising report", figures.start, figures.end, parts)


def returns(totals: Row) -> dict[str, str]:
    return {
        "Cost a click": amount(ratio(totals["billed_micros"], totals["clicks"])),
        "Return on spend": times(ratio(totals["conversion_value"] * 1e6, totals["billed_micros"])),
    }


def revenue(title: str, money: Money, start: int, end: int, step: int) -> str:
    if not money.totals["charged_micros"]:
        return section(title, "Nothing was charged in this period.", style="wide")
    buckets, rows = range(start // step * step, end, step), {row["bucket"]: row for row in money.revenue}
    billed = {at: row["billed_micros"] / 1e6 for at, row in rows.items()}
    series = {"billed": billed}
    if money.totals["charged_micros"] > money.totals["billed_micros"]:
        series["over budget, and free"] = {
            at: row["charged_micros"] / 1e6 - billed[at] for at, row in rows.items()
        }
    y = value_axis(max(max(each.values()) for each in series.values()), short)
    plot = Plot(title, 1080, 190, time_axis(buckets[0], buckets[-1] + step, 12), y)
    for name, values in series.items():
        plot.line(name, [(at + step / 2, values.get(at, 0)) for at in buckets], partial_ends=True)
    return section(
        title, f"Per {format_duration(step)}, by the time that the ad was chosen.", plot.html(), "wide"
    )


def budgets(held: list[Budget]) -> list[str]:
    if not held:
        return []
    rows: list[Sequence[str | Bar]] = []
    for each in held[:_LISTED]:
        budget, charged, planned = (
            each.daily_budget_micros,
            each.charged[-1],
            each.planned[len(each.charged) - 1],
        )
        bar = Bar(charged / budget, abs(charged - planned) > _OFF_PLAN * budget, planned / budget)
        rows.append((each.campaign_id, each.pacing, bar, *map(amount, (charged, planned, budget))))
    note = (
        "The period's last day, largest budget first. The plan, marked on each bar, spends evenly over the "
        "expected traffic. Orange is a tenth of the budget off it."
    )
    note += f" {len(held) - _LISTED:,} more are in the JSON." if len(held) > _LISTED else ""
    charts = "".join(map(_budget_chart, held[:_CHARTED_BUDGETS]))
    listing = table(["Campaign", "Pacing", "", "Charged", "Plan so far", "Budget"], rows)
    body = f'<div class="multiples">{charts}</div><div class="long">{listing}</div>'
    return [section("Budgets against plan", note, body, "wide")]


def _budget_chart(budget: Budget) -> str:
    first, quarters = budget.start // QUARTER_MS, range(len(budget.planned))
    clocks = {at: local_time(first + at, budget.timezone) for at in quarters}
    ticks = {float(at): f"{time:%H:%M}" for at, time in clocks.items() if time.hour % 6 == time.minute == 0}
    y = value_axis(max(budget.planned[-1], budget.charged[-1]) / 1e6, short)
    plot = Plot(budget.campaign_id, 340, 140, Axis(0, quarters[-1], ticks), y)
    for name, curve in (("charged", budget.charged), ("plan", budget.planned)):
        plot.line(name, [(at, micros / 1e6) for at, micros in enumerate(curve)])
    caption = escape(f"{budget.campaign_id}, {budget.day} in {budget.timezone}")
    return f"<figure><figcaption>{caption}</figcaption>{plot.html()}</figure>"


def _breakdown(title: str, key: str, groups: list[Row], note: str) -> str:
    if not groups:
        return section(title, "No ad was shown in this period.", style="wide")
    most = max(group["billed_micros"] for group in groups) or 1
    rows: list[Sequence[str | Bar]] = [
        (
            str(group[key] or "(none)"),
            Bar(group["billed_micros"] / most),
            amount(group["billed_micros"]),
            *(f"{group[name]:,}" for name in ("impressions", "clicks", "conversions")),
            *returns(group).values(),
        )
        for group in groups[:_LISTED]
    ]
    columns = [title[:-1], "", "Spend", "Impressions", "Clicks", "Conversions", *returns(groups[0])]
    return section(title, note, f'<div class="long">{table(columns, rows)}</div>', "wide")
