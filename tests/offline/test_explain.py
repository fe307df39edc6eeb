"""One run through Kafka with a feature release and a model release in it, explained afterwards."""

import json
import subprocess
import sys
import time
import uuid
from types import SimpleNamespace

import pytest

from adloom.offline.explain import explain_request
from adloom.offline.lifecycle import release_features
from adloom.offline.simulator import Simulator, make_project, messages
from adloom.offline.sql import connect
from adloom.offline.training import release_model, train
from adloom.schemas.errors import AdloomError
from adloom.streams.client import Client
from adloom.streams.clock import now_ms
from adloom.streams.pipeline import Pipeline
from tests.kafka_fixtures import delete_topics

EDIT = "\n\n@feature\ndef user_clicks_1d():\n    return clicks.by(user.id).count(window='1d')\n"
BUDGET = 1_000


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def query(settings, sql):
    with connect(settings) as connection:
        return connection.sql(sql).fetchall()


@pytest.fixture(scope="module")
def run(brokers, tmp_path_factory):
    sim = Simulator(users=100, ads=120, end=now_ms() - 1000)
    overrides = {
        "kafka.brokers": brokers,
        "kafka.prefix": f"test-{uuid.uuid4().hex[:8]}.",
        "kafka.partitions": 2,
        "training.retriever": {"epochs": 1},
        "training.ranker": {"epochs": 1},
    }
    settings = make_project(tmp_path_factory.mktemp("project"), sim, 4_000, overrides)
    version = train(settings).version
    release_features(settings)
    results, events = [], []
    with Pipeline(settings) as pipeline, Client(settings) as client:

        def serve():
            for _ in range(2):
                results.append(client.rank(sim.request(3, debug=True), timeout=120))
                events.extend(reactions := sim.react(results[-1]))
                client.send_events(reactions)

        client.send_ads(messages(sim.ads()))
        wait_for(lambda: pipeline.state()["ads"] == sim.ad_count)
        serve()
        release_model(settings, version, force=True)
        wait_for(lambda: pipeline.state()["model_version"] == version)
        serve()
        settings.features_path.write_text(settings.features_path.read_text().replace("n=20", "n=5") + EDIT)
        number = release_features(settings).number
        wait_for(lambda: pipeline.state()["releases"]["features"] == number)
        serve()

        # One advertiser's lone ad, with a budget that its first click overspends.
        client.send_campaigns({"campaign_id": "small", "lifetime_budget_micros": BUDGET})
        client.send_ads({"ad_id": "lone", "campaign_id": "small"})
        wait_for(lambda: pipeline.state()["ads"] == sim.ad_count + 1)
        (lone,) = client.rank(candidates=["lone"], floor_micros=2_000_000)["ads"]
        click = {"type": "click", "ad_id": "lone", "decision_id": lone["decision_id"]}
        events += [click, click | {"user_id": "elsewhere"}, click | {"decision_id": lone["decision_id"][:-1]}]
        client.send_events(events[-3:])
        wait_for(lambda: "small" in pipeline.state()["spend"])
        client.rank(request_id="spent", candidates=["lone"])
        client.rank(request_id="bad", slots=0)
        archived = "SELECT (SELECT count(*) FROM events WHERE decision_id IS NOT NULL), count(DISTINCT request_id) FROM requests"
        wait_for(lambda: query(settings, archived) == [(len(events), len(results) + 3)])
        spend = pipeline.state()["spend"]
    yield SimpleNamespace(settings=settings, results=results, lone=lone, spend=spend)
    delete_topics(settings.kafka)


def test_the_rebuilt_result_equals_the_served_one_across_releases(run):
    assert len({tuple(result["releases"].values()) for result in run.results}) == 3
    for result in run.results:
        ad = result["ads"][1]
        found = explain_request(run.settings, result["request_id"], ad["ad_id"])
        assert (found.reproduced, found.stage, found.model_version) == (
            True,
            "shown",
            result["model_version"],
        )
        for name in ("rank", "price_micros", "p_click", "retrieval_score"):
            assert found.details[name] == ad[name]
        assert found.details["features"].keys() == ad["features"].keys()
        for name, value in ad["features"].items():
            assert found.details["features"][name] == (
                pytest.approx(value) if isinstance(value, float) else value
            )
        assert sum(found.details["experts"].values()) == pytest.approx(1, abs=1e-4)


def test_an_ad_is_judged_as_of_the_request(run):
    assert explain_request(run.settings, run.results[0]["request_id"], "lone").stage == "unknown"
    spent = explain_request(run.settings, "spent", "lone")
    assert (spent.stage, spent.details["lifetime_charged_micros"]) == ("budget", run.lone["price_micros"])
    assert explain_request(run.settings, "bad", "lone").stage == "unanswered"
    with pytest.raises(AdloomError, match="no result for request 'never'"):
        explain_request(run.settings, "never", "lone")


def test_a_click_sent_twice_and_forged_once_is_charged_once_and_billed_up_to_the_budget(run):
    small = query(
        run.settings, "SELECT clicks, charged_micros, billed_micros FROM spend WHERE campaign_id = 'small'"
    )
    assert small == [(1, run.lone["price_micros"], BUDGET)]
    assert (
        dict(query(run.settings, "SELECT campaign_id, sum(charged_micros) FROM spend GROUP BY 1"))
        == run.spend
    )


def test_the_command_prints_text_or_json(run):
    result = run.results[0]
    command = [
        sys.executable,
        "-c",
        "from adloom.cli.main import main; main()",
        "-C",
        str(run.settings.root),
        "explain",
    ]
    command += [result["request_id"], result["ads"][0]["ad_id"]]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "shown at rank 1" in text and "recent_clicks" in text
    document = json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)
    assert document["details"]["price_micros"] == result["ads"][0]["price_micros"]
