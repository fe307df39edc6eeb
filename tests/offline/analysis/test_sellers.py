"""What sellers are told: `performance`, their own page, and `explain --ad`."""

import json
from datetime import date

import msgspec
import pytest
from typer.testing import CliRunner

from adloom.cli.main import app
from adloom.offline.analysis.explain import explain_request
from adloom.offline.analysis.explain_ad import explain_ad
from adloom.offline.analysis.report import write_report
from adloom.offline.analysis.sql import connect
from adloom.schemas.errors import AdloomError
from tests.markets import DAY, HOUR, MINUTE, Market, T
from tests.offline.analysis.report.test_report import HOSTILE, Page

SECRET = "rival-7"


@pytest.fixture(scope="module")
def traded(tmp_path_factory):
    """The seller has five clicks at 1.00 on a budget of 2.50, of which one is repeated and one voided."""
    market = Market(root=tmp_path_factory.mktemp("traded"), pricing="first", repeat_click_window="1h")
    terms = {"daily_budget_micros": 2_500_000, "timezone": "Pacific/Auckland"}
    market.send("campaigns", *({"campaign_id": name} | terms for name in ("own", "shared", SECRET)))
    owners = [
        ("a", HOSTILE, "own"),
        ("b", HOSTILE, "shared"),
        ("c", SECRET, "shared"),
        (SECRET, SECRET, SECRET),
    ]
    market.send(
        "ads", *({"ad_id": ad, "advertiser_id": seller, "campaign_id": name} for ad, seller, name in owners)
    )
    market.now += MINUTE
    shown = [
        market.rank(request_id=n, user_id=user, candidates=["a"]).ads[0] for n, user in enumerate("uuvwxy")
    ]
    market.echo("impression", *shown, shown[0])
    market.send("ads", {"ad_id": "a", "status": "deleted"})
    for ad in shown[:5]:
        market.now += MINUTE
        market.echo("click", ad)
    market.echo("conversion", shown[0], value=7.5)
    market.send(
        "events", *({"type": "conversion", "ad_id": "a", "user_id": user, "value": 2.5} for user in "vz")
    )
    market.click("c"), market.click(SECRET), market.click("b", test=True)
    market.now += 3 * DAY
    market.echo("void", shown[3])
    return market.archive()


def rows(settings, query):
    with connect(settings) as connection:
        return connection.sql(query).fetchall()


def test_performance_adds_up_to_spend_and_keeps_a_deleted_ads_owner(traded):
    assert rows(traded, "FROM performance WHERE ad_id IN ('a', 'b')") == [
        (date(2026, 1, 2), "a", "own", HOSTILE, 6, 5, 2, 10.0, 3_000_000, 2_500_000)
    ]
    sums = (
        "SELECT campaign_id, day, sum(charged_micros), sum(billed_micros) FROM {} GROUP BY ALL ORDER BY ALL"
    )
    assert rows(traded, sums.format("performance")) == rows(traded, sums.format("spend"))
    each = "SELECT status, billed_micros FROM charges WHERE ad_id = 'a' ORDER BY received_at"
    assert rows(traded, each) == [
        ("charged", 1_000_000), ("repeated", 0), ("charged", 1_000_000), ("voided", 0), ("charged", 500_000)
    ]  # fmt: skip


def test_a_click_is_its_campaigns_sellers_while_workers_have_not_heard_of_a_move(tmp_path):
    market = Market(root=tmp_path)
    market.send("ads", {"ad_id": "a", "advertiser_id": "alice", "campaign_id": "hers"})
    market.now += MINUTE
    (shown,) = market.rank(now=market.now + 1).ads
    market.send("ads", {"ad_id": "a", "advertiser_id": "bob", "campaign_id": "his"})
    market.echo("click", shown)
    assert rows(market.archive(), "SELECT campaign_id, advertiser_id FROM performance") == [("hers", "alice")]


def test_the_report_leads_with_money(traded, tmp_path):
    figures = write_report(traded, tmp_path / "report.html", until="2026-01-01T14:00:00Z")
    texts = [text for text in Page(tmp_path / "report.html").texts if text.strip()]
    first = texts.index("Revenue")
    assert texts[first : first + 6] == ["Revenue", "4.50", "Cost a click", "0.64", "Return on spend", "2.22x"]
    assert first < texts.index("Budgets against plan") < texts.index("Traffic")
    own = next(each for each in figures.money.budgets if each.campaign_id == "own")
    assert (own.day, own.charged[-1], own.planned[-1]) == (date(2026, 1, 2), 3_000_000, 2_500_000)


def test_a_sellers_page_has_nobody_elses_figures(traded, tmp_path):
    figures = write_report(
        traded, file := tmp_path / "seller.html", until="2026-01-01T14:00:00Z", advertiser=HOSTILE
    )
    assert figures.money.totals["billed_micros"] == 2_500_000
    assert [each.campaign_id for each in figures.money.budgets] == ["own"]
    for text in (file.read_text(), msgspec.json.encode(figures).decode()):
        assert SECRET not in text and "shared" not in text
    assert "script" not in Page(file).tags and HOSTILE in Page(file).texts
    with pytest.raises(AdloomError, match="no ad has had the advertiser_id"):
        write_report(traded, file, advertiser="' OR true --")


def test_an_ad_is_explained_over_recent_requests(tmp_path):
    market = Market(k=2, root=tmp_path, exploration={"share": 0.001})
    german = {"attribute": "country", "in": ["DE"]}
    rivals = [{"ad_id": f"r{n}", "bid_micros": n * 100_000} for n in range(1, 10)]
    market.send("ads", ad := {"ad_id": "a", "bid_micros": 250_000, "targeting": german}, *rivals)
    market.rank(request_id="old")
    market.now += 2 * DAY
    requests = [
        {"request_id": n, "slots": 1, "exclude": [f"r{each}" for each in range(n + 1, 10)]}
        for n in range(1, 10)
    ]
    market.rank_all([each | {"attributes": {"country": "DE"}} for each in requests] + [{"request_id": "fr"}])
    market.now += HOUR
    market.rank(request_id="last")

    found = explain_ad(settings := market.archive(), "a")
    assert found.stages == {"targeting": 2, "not_retrieved": 6, "outbid": 1, "shown": 2}
    assert (found.requests, found.eligible, found.since) == (11, 9, T + 2 * DAY)
    assert found.winning_bid_micros == pytest.approx(500_000, abs=10)
    assert explain_request(settings, "9", "a").reproduced
    assert explain_ad(settings, "a", "3d", sample=4).sampled == 4
    with pytest.raises(AdloomError, match="no worker held the ad"):
        explain_ad(settings, "unheard of")

    (tmp_path / "adloom.toml").write_text(
        'retrieval.k = 2\nattributes.context = {country = "string", age = "int"}'
    )
    run = CliRunner().invoke(app, ["-C", str(tmp_path), "explain", "--ad", "a", "--since", "1d", "--json"])
    assert json.loads(run.stdout)["stages"] == found.stages
    run = CliRunner().invoke(app, ["-C", str(tmp_path), "explain", "--ad", "a"])
    assert "would have won half of the 9" in run.stdout

    market.send("ads", ad | {"bid_micros": found.winning_bid_micros + 1})
    wins = [market.judge("a", attributes={"country": "DE"}, **each).stage == "shown" for each in requests]
    assert sum(wins) == 5


def test_a_request_that_no_longer_reads_is_not_judged_as_an_empty_one(tmp_path):
    market = Market(root=tmp_path)
    market.send("ads", {"ad_id": "a", "targeting": {"attribute": "country", "in": ["DE"]}})
    _, lenient = market.rank_all([{"request_id": n, "attributes": {"country": "DE"}} for n in (1, 2)])
    lenient.request["filter"] = "a field that an earlier release ignored"
    assert explain_ad(market.archive(), "a").stages == {"unanswered": 1, "shown": 1}
