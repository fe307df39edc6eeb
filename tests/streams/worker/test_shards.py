"""Two shards as real processes."""

import signal
from contextlib import ExitStack

import numpy as np
import pytest
from typer.testing import CliRunner

from adloom.cli.main import app
from adloom.operators.tables.sorted_runs import key_of
from adloom.operators.tables.users import are_held
from adloom.schemas.attributes import Attributes
from adloom.schemas.requests import parse_request, user_of
from adloom.schemas.shards import Shard
from adloom.streams.client import Client
from adloom.streams.local.pipeline import Pipeline
from adloom.streams.status import check_status
from tests.streams.worker.project import clicks, eventually, features_of, metric, rank, served, small_project

USERS = [next(f"u{n}" for n in range(99) if shard.holds(f"u{n}")) for shard in Shard.all(2)]


def test_requests_and_events_agree_on_a_users_shard():
    users = [f"user-{number}" for number in range(3000)] + ["", "é", "7"]
    words = np.array(list(map(key_of, users)))
    for shard in (*Shard.all(3), *Shard.all(4)):
        held = are_held(words, shard)
        assert held.tolist() == list(map(shard.holds, users)) and abs(held.mean() * shard.of - 1) < 0.1
        for other in Shard.all(6):
            assert shard.overlaps(other) == (held & are_held(words, other)).any()


@pytest.mark.parametrize(
    "request_",
    [
        b'{"user_id": "u"}',
        b'{"user_id": 7, "personalize": true}',
        b'{"user_id": "u", "personalize": false}',
        b'{"user_id": "u", "personalize": null, "floor_micros": NaN}',
        b'\xef\xbb\xbf{"user\\u005fid": "\\u00e9"}',
        b'{"user_id": "a", "user_id": "b"}',
        b'{"user_id": [1]}',
        b'{"user_id": "\xff"}',
        b"[" * 9999,
        b"[1]",
        None,
    ],
)
def test_a_request_is_routed_by_the_user_that_it_is_answered_for(request_):
    assert user_of(request_) == parse_request(request_, "r", Attributes(), 10).user_id


@pytest.mark.parametrize(
    ("flags", "said"), [([], "--shard from 0 to 1"), (["--shard", "2"], "--shard: there is no shard 2")]
)
def test_a_worker_needs_a_shard_that_there_is(tmp_path, flags, said, monkeypatch):
    monkeypatch.setattr("adloom.streams.service.signal.signal", lambda *_: None)
    monkeypatch.setattr("adloom.streams.service._timestamp_logs", lambda *_: None)
    (tmp_path / "adloom.toml").write_text("[worker]\nshards = 2\n")
    (tmp_path / "features.py").write_text("")
    ran = CliRunner().invoke(app, ["-C", str(tmp_path), "run", "--port", "0", *flags])
    assert ran.exit_code and said in f"{ran.output} {ran.exception}"


def test_shards_serve_as_one_worker_cover_for_each_other_and_hand_over(tmp_path, real_kafka, capfd):
    def start(shards, shard, role="worker"):
        worker = settings.worker.model_copy(update={"shards": shards, "shard": shard})
        started = Pipeline(settings.model_copy(update={"worker": worker}), role).start(wait=False)
        stack.callback(started.kill)
        return started

    def shards_checks():
        return [check.state for check in check_status(settings).checks if check.name.startswith("shard")]

    def answered_ids():
        return [result["request_id"] for result in client.results(from_beginning=True, timeout=1)]

    own = {"worker.shards": 2, "rank_on": ["like"], "auction.key": "k" * 43}
    with (
        small_project(tmp_path, real_kafka, **own) as settings,
        Client(settings) as client,
        ExitStack() as stack,
    ):
        start(2, None, "intake")
        workers = [start(2, number) for number in range(2)]
        client.send_campaigns({"campaign_id": "c", "lifetime_budget_micros": 1})
        cap = {"frequency_cap": {"impressions": 1, "window": "1d"}}
        client.send_ads(
            [
                {"ad_id": "a"},
                {"ad_id": "capped"} | cap,
                {"ad_id": "paid", "campaign_id": "c", "bid_micros": 10**7},
            ]
        )
        client.send_events(
            [
                *clicks(USERS[0], 2),
                *clicks(USERS[1], 3),
                *clicks(USERS[0], 1, type="impression", ad_id="capped"),
            ]
        )
        for worker in workers:
            worker.wait_until_ready()
        for worker in workers:
            eventually(
                lambda w=worker: [features_of(w, each) for each in USERS],
                [{"user_clicks": 2}, {"user_clicks": 3}],
            )
            eventually(
                lambda w=worker: ["capped" in served(w, user_id=each) for each in USERS], [False, True]
            )
            assert metric(worker, "adloom_passed_requests_total", outcome="answered") > 0
        assert shards_checks() == ["ok", "ok"]

        # One shard's user spends the budget, and the other's are not shown the ad.
        winner = client.rank(user_id=USERS[0], slots=1)["ads"][0]
        assert winner["ad_id"] == "paid"
        client.send_events({"type": "click", "decision_id": winner["decision_id"]})
        eventually(lambda: sorted(served(workers[1], user_id=USERS[1])), ["a", "capped"])

        client.send_events([{"event_id": each, "type": "like", "user_id": each} for each in USERS])
        client.send_requests([{"request_id": f"nobody-{number}"} for number in range(20)] + [{"slots": "x"}])
        for user, count in zip(USERS, (3, 3), strict=True):
            result = client.rank(user_id=user, debug=True)
            assert result["ads"][0]["features"] == {"user_clicks": count} and "degraded" not in result
        # A request that was still on its way would be answered by the other shard, as degraded.
        sent = {*(f"event:{each}" for each in USERS), *(f"nobody-{n}" for n in range(20))}
        eventually(lambda: sent - set(answered_ids()), set())

        # A frozen worker leaves time to answer without it, and later does not serve what was given up.
        workers[1].process.send_signal(signal.SIGSTOP)
        frozen = rank(workers[0], request_id="frozen", user_id=USERS[1], timeout_ms=2000)
        workers[1].process.send_signal(signal.SIGCONT)
        assert frozen["status"] == "ok" and frozen["degraded"]
        eventually(lambda: features_of(workers[0], USERS[1]), {"user_clicks": 3})

        counted = metric(workers[0], "adloom_degraded_results_total")
        assert workers[1].stop() == 0
        for result in (
            rank(workers[0], user_id=USERS[1], debug=True),
            client.rank(user_id=USERS[1], debug=True),
        ):
            assert result["degraded"] and result["user_id"] == USERS[1]
            assert [(ad["ad_id"], ad["features"]) for ad in result["ads"]] == [("a", {"user_clicks": 0})]
        assert shards_checks() == ["ok", "failed"]
        assert any(each.detail.startswith("Shard 1 has no") for each in check_status(settings).checks)
        assert [metric(workers[0], "adloom_shard_workers", shard=each) for each in "01"] == [1, 0]
        assert metric(workers[0], "adloom_degraded_results_total") == counted + 2

        (back := start(2, 1)).wait_until_ready()
        assert not any("degraded" in client.rank(user_id=USERS[1]) for _ in range(8))
        assert features_of(workers[0], USERS[1]) == {"user_clicks": 3}

        assert back.stop() == workers[0].stop() == 0
        client.send_requests({"request_id": "meanwhile", "user_id": USERS[1]})
        (whole := start(1, None)).wait_until_ready()
        assert [features_of(whole, each) for each in USERS] == [{"user_clicks": 3}] * 2
        assert metric(whole, "adloom_events_folded_total") == 0
        answered = answered_ids()
        assert len(answered) == len(set(answered))
        assert {"meanwhile", "frozen", *sent} <= set(answered)

        # A worker under another number of shards waits for this one to leave, and keeps up with the log.
        late, said = start(2, 0), []
        eventually(lambda: said.append(capfd.readouterr().err) or "Waiting to serve" in "".join(said))
        client.send_events(clicks(USERS[0], 1))
        eventually(lambda: metric(late, "adloom_events_folded_total"), 1)
        assert not late.is_ready() and whole.stop() == 0
        late.wait_until_ready()
        assert features_of(late, USERS[0]) == {"user_clicks": 4}
