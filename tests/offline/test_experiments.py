"""Experiments on auction settings, from the command to the report, with no broker."""

import json
import random
from collections import Counter

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from adloom.cli.main import app
from adloom.offline import connect
from adloom.offline.analysis.explain import explain_request
from adloom.offline.experiments import (
    list_experiments,
    promote_experiment,
    release_shadow,
    release_share,
    report_experiment,
    start_experiment,
    stop_experiment,
)
from adloom.offline.training import release_model
from adloom.schemas.errors import AdloomError, UsageError
from adloom.schemas.messages import ReleaseNumbers
from adloom.schemas.settings import Settings
from adloom.storage.data_dir import Storage
from adloom.storage.experiments import load_arms, versions_tried
from adloom.storage.releases import Releases
from adloom.storage.shadow_scores import ScoreWriter
from adloom.streams import Replay
from adloom.streams.settings_warnings import settings_warnings
from tests.markets import HOUR, Market

FLOOR = {"auction.floor_micros": 20_000_000}  # 400,000 a click at the baseline's first 5%
USERS = [f"u{number}" for number in range(400)]


class Trying(Market):
    """A market that follows the releases of experiments, as a worker does."""

    def __init__(self, root, **auction):
        super().__init__(root=root, **auction)
        self.send("ads", {"ad_id": "a", "campaign_id": "c", "bid_micros": 10**9})

    def serve(self, users, **fields):
        storage = Storage(self.settings)
        number = len((releases := Releases(storage)).history("experiments"))
        self.state.use_arms(load_arms(storage, releases, number, "cpu"))
        first = len(self.results)
        results = self.rank_all(
            [{"user_id": user, "request_id": f"r{first + n}"} | fields for n, user in enumerate(users)]
        )
        for result in results:
            result.releases = ReleaseNumbers(experiments=number)
        return results


def treated(results, name):
    return {result.user_id for result in results if name in result.treatments}


@pytest.fixture
def market(tmp_path):
    return Trying(tmp_path)


@pytest.fixture
def settings(market):
    return market.settings


def test_users_keep_their_arm_as_the_share_grows_and_other_experiments_come_and_go(market, settings):
    assert {result.arm for result in market.serve(USERS)} == {None}
    start_experiment(settings, "floor", 0.2, FLOOR)
    results = market.serve([*USERS, None])
    few = treated(results, "floor")
    assert 55 < len(few) < 105 and None not in few
    for result in results:
        (ad,) = result.ads
        assert (result.arm, ad.price_micros) == (
            ("treatment", 400_000) if result.user_id in few else ("control", 0)
        )

    start_experiment(settings, "floor", 0.5)
    start_experiment(settings, "first", 0.5, {"auction.pricing": "first"})
    results = market.serve(USERS)
    many, others = treated(results, "floor"), treated(results, "first")
    assert few < many and 70 < len(many & others) < 130
    assert {r.ads[0].price_micros for r in results if r.user_id in others} == {10**9}
    stop_experiment(settings, "first")
    assert treated(market.serve(USERS), "floor") == many


def test_promoted_settings_hold_over_the_file_until_they_are_stopped(tmp_path):
    settings = Settings(root=tmp_path, auction={"key": "k" * 32, "floor_micros": 50_000})

    def price():
        player = Replay(settings, features={})
        player.send_ads({"ad_id": "a"})
        result = player.rank(user_id="u")
        assert "arm" not in result
        return result["ads"][0]["price_micros"]

    start_experiment(settings, "floor", 0.1, FLOOR)
    assert promote_experiment(settings).state == "promoted"
    assert price() == 400_000
    (warning,) = settings_warnings(settings)
    assert "auction.floor_micros is 20000000" in warning and "experiments stop floor" in warning
    agreeing = Settings(root=tmp_path, auction={"key": "k" * 32, "floor_micros": 20_000_000})
    assert not list(settings_warnings(agreeing))
    with pytest.raises(AdloomError, match="still hold"):
        start_experiment(settings, "floor", 0.1, FLOOR)
    assert stop_experiment(settings, "floor").state == "stopped"
    assert price() == 1000


def test_an_arms_least_price_and_repeat_window_are_charged_alike_by_workers_and_sql(market, settings):
    start_experiment(
        settings, "fair", 0.5, {"auction.min_cpc_micros": 70, "auction.repeat_click_window": "1h"}
    )
    expected = 0
    for visit in range(2):
        results = market.serve(USERS[:40], floor_micros=50)
        market.echo("click", *(result.ads[0] for result in results))
        expected += sum(r.ads[0].price_micros for r in results if r.arm == "control" or not visit)
        assert {r.ads[0].price_micros for r in results if r.arm == "treatment"} == {70}
        market.now += HOUR // 2
    assert market.charged() == {"c": expected}
    with connect(market.archive()) as sql:
        assert sql.sql("SELECT sum(charged_micros) FROM spend").fetchall() == [(expected,)]
        query = (
            "SELECT DISTINCT arm FROM charges JOIN decisions USING (decision_id) WHERE status = 'repeated'"
        )
        assert sql.sql(query).fetchall() == [("treatment",)]


def test_explain_reproduces_a_result_under_the_experiment_of_its_time(market, settings):
    start_experiment(settings, "floor", 0.5, {"auction.floor_micros": 10**12})
    by_arm = {result.arm: result for result in market.serve(USERS[:10])}
    stop_experiment(settings)
    market.archive()
    for arm, stage in (("control", "shown"), ("treatment", "below_floor")):
        found = explain_request(settings, by_arm[arm].request_id, "a")
        assert (found.arm, found.stage, found.reproduced) == (arm, stage, True)


def test_the_report_has_the_sums_of_one_phase_and_finds_a_real_difference(market, settings):
    market.send("campaigns", {"campaign_id": "c"})
    start_experiment(settings, "floor", 0.1, FLOOR)
    market.serve(USERS[:7])
    start_experiment(settings, "floor", 0.5)
    rng, sums = random.Random(0), Counter()
    results = market.serve([user for user in USERS for _ in range(rng.randint(1, 4))])
    market.echo("impression", *(result.ads[0] for result in market.serve([None, None])))
    market.serve(["tester"], test=True)
    for result in results:
        sums[result.arm, "requests"] += 1
    for type_, name in (("impression", "impressions"), ("click", "clicks"), ("conversion", "conversions")):
        results = [result for result in results if rng.random() < 0.6]
        market.echo(type_, *(result.ads[0] for result in results))
        for result in results:
            sums[result.arm, name] += 1
            sums[result.arm, "revenue_micros"] += result.ads[0].price_micros * (type_ == "click")
    market.results.append(replace(results[0]))  # delivered twice
    stop_experiment(settings)
    market.serve(USERS)
    market.archive()

    report = report_experiment(settings)
    assert {(arm, name): getattr(report.arms[arm], name) for arm, name in sums} == sums
    assert (report.phase, report.requests_without_user, report.split.ok, report.warnings) == (2, 2, True, [])
    assert sum(arm.users for arm in report.arms.values()) == len(USERS)
    assert [name for name, each in report.differences.items() if each.significant] == [
        "revenue_micros_per_request"
    ]
    assert "share budgets" in report.notes[0]
    assert sum(arm.requests for arm in report_experiment(settings, "floor", phase=1).arms.values()) == 7
    printed = CliRunner().invoke(app, ["-C", str(settings.root), "experiments", "report"]).output
    assert "higher" in printed and "share budgets" in printed


def test_the_report_warns_when_one_arm_loses_users(market, settings):
    start_experiment(settings, "floor", 0.5, FLOOR)
    assert "archived yet" in report_experiment(settings).warnings[0]
    results = market.serve(USERS)
    market.results = [result for n, result in enumerate(results) if result.arm == "control" or n % 2]
    report = report_experiment(market.archive())
    assert not report.split.ok and "not the one asked for" in report.warnings[0]


def test_a_shadows_report_compares_both_on_the_ads_that_it_scored(market, settings):
    release_shadow(settings, "baseline")
    assert "archived impression" in report_experiment(settings).warnings[0]
    results = market.serve(USERS[:30])
    market.echo("impression", *(result.ads[0] for result in results))
    market.echo("click", *(result.ads[0] for result in results[:4]))
    writer = ScoreWriter(Storage(settings))
    for n, result in enumerate(results[:20]):
        writer.write([(1, "baseline", result.request_id, result.timestamp, "a", 0.5 if n < 4 else 0.25, 0.0)])
    report = report_experiment(market.archive(), "baseline")
    assert (report.scored, report.clicks, len(Storage(settings).list("shadows"))) == (20, 4, 1)
    assert (report.shadow.auc, report.live.auc) == (1, 0.5)
    assert (report.shadow.calibration, report.live.calibration) == pytest.approx((6 / 4, 1 / 4))
    assert report.log_loss.difference == pytest.approx(report.shadow.log_loss - report.live.log_loss)
    assert report.log_loss.low < report.log_loss.difference < report.log_loss.high


def test_a_share_follows_a_shadow_and_a_release_ends_both(settings):
    release_shadow(settings, "baseline")
    release_share(settings, "baseline", 0.1, force=True)
    release_share(settings, "baseline", 0.2)
    release_model(settings, "baseline", force=True)
    assert sorted((each.name, each.state, each.share) for each in list_experiments(settings)) == [
        ("baseline", "promoted", 0.2),
        ("baseline-shadow", "stopped", None),
    ]
    assert versions_tried(Releases(Storage(settings))) == {"baseline"}


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ("start x --share 10 --set auction.pricing=first", UsageError, "at most 1"),
        ("start x --share nan --set auction.pricing=first", UsageError, "at most 1"),
        ("start x --share 0.1", UsageError, "say what the treatment changes"),
        ("start x --share 0.1 --set auction.pricing", UsageError, "SETTING=VALUE"),
        (
            "start x --share 0.1 --set auction.min_p_click=2",
            UsageError,
            "auction.min_p_click: input should be",
        ),
        ("start x --share 0.1 --set floor_micros=2", UsageError, "did you mean 'auction.floor_micros'"),
        ("start x --share 0.1 --set auction.void_window=1d", UsageError, "cannot differ between users"),
        ("start x --share 0.1 --set retrieval.k=5", UsageError, "cannot differ between users"),
        ("start v2 --share 0.1 --set auction.pricing=first", UsageError, "a model's name"),
        ("start a/b --share 0.1 --set auction.pricing=first", UsageError, "cannot be a name"),
        (
            "start x --share 0.1 --set auction.floor_micros=1",
            AdloomError,
            "floor is trying auction.floor_micros",
        ),
        ("start floor --share 0.1 --set auction.floor_micros=1", AdloomError, "another treatment"),
        ("stop flor", AdloomError, "did you mean 'floor'"),
        ("report floor --phase 2", UsageError, "no phase 2"),
    ],
)
def test_a_bad_command_changes_nothing(tmp_path, arguments, error, text):
    def run(line):
        return CliRunner().invoke(app, ["-C", str(tmp_path), "experiments", *line.split(), "--json"])

    started = json.loads(run("start floor --share 0.1 --set auction.floor_micros=500000").stdout)
    assert started["settings"] == {"auction.floor_micros": 500_000}
    raised = run(arguments).exception
    assert type(raised) is error and text in str(raised)
    assert json.loads(run("list").stdout) == {"experiments": [started]}
