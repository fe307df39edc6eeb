"""Today's processes take over each release's topics and data_dir, as they would in an upgrade."""

import json
from collections import Counter

import pytest

from adloom.offline import connect
from adloom.streams import Client
from tests.compatibility import cluster
from tests.compatibility.product import adloom, running, wait_for
from tests.compatibility.stored import FOLDER, copy_project, differences, expected

ARCHIVED_LOG = ("archive/events", "archive/ads", "archive/campaigns")


@pytest.fixture
def kafka(release, real_kafka, kafka_settings, monkeypatch):
    """The release's topics under a fresh prefix, which every project of the test then uses."""
    kafka = kafka_settings.kafka
    monkeypatch.setenv("ADLOOM_KAFKA_BROKERS", kafka.brokers)
    monkeypatch.setenv("ADLOOM_KAFKA_PREFIX", kafka.prefix)
    cluster.restore(kafka.brokers, kafka.prefix, FOLDER / release / "kafka")
    return kafka


def test_log_records_decode_to_the_archived_rows(release, kafka, tmp_path):
    archived = copy_project(release, tmp_path / "archived")
    unarchived = copy_project(release, tmp_path / "unarchived", without=ARCHIVED_LOG)
    with connect(archived) as archive, connect(unarchived, live=True) as log:
        for view in ("events WHERE NOT imported", "ad_log", "campaign_log"):
            query = f"FROM {view} ORDER BY ALL"
            rows = archive.sql(query).to_arrow_table().to_pylist()
            assert rows and log.sql(query).to_arrow_table().to_pylist() == rows


def test_a_worker_folds_the_log_and_answers_as_recorded(release, kafka, tmp_path):
    project = copy_project(release, tmp_path / "project", without=("snapshots", *ARCHIVED_LOG))
    with running(worker=project) as (worker,):
        assert_answers_as_recorded(worker, expected(release)["worker"])


def test_a_pipeline_goes_on_from_the_snapshot(release, kafka, tmp_path):
    recorded = expected(release)
    project = copy_project(release, tmp_path / "project")
    # This worker finds the earlier events neither in Kafka nor in its archive: only the snapshot has them.
    bare = copy_project(release, tmp_path / "bare", without=["archive/events"])
    assert all(recorded["snapshot"]["events"])
    cluster.expire(kafka.brokers, f"{kafka.prefix}log.events", recorded["snapshot"]["events"])

    with running(intake=project, worker=bare) as (intake, worker), Client(project) as client:
        results = assert_answers_as_recorded(worker, recorded["worker"])
        assert_has_pinned_routes(release, intake=intake, worker=worker)
        assert_old_decisions_are_charged_once(project, client, worker, recorded)
        replayed = adloom(project, *recorded["commands"]["replay"][0]["arguments"])
        assert_decision_ids_mean_their_ads(project, client, results + replayed)


def assert_answers_as_recorded(worker, recorded):
    # A worker publishes a settings release when it has a setting that the last one lacks.
    def comparable(answer):
        return answer | {"releases": answer["releases"] | {"settings": None}}

    state = worker.state()
    assert differences(comparable(recorded["state"]), comparable(state)) == []
    assert state["spend"] == recorded["state"]["spend"]
    results = [worker.rank(request) for request in recorded["requests"]]
    assert differences([*map(comparable, recorded["results"])], [*map(comparable, results)])[:10] == []
    return results


def assert_has_pinned_routes(release, **servers):
    pinned = json.loads((FOLDER / release / "surface.json").read_text())
    routes = {key: facts["status"] for key, facts in pinned.items() if key.startswith("route > ")}
    found = {}
    for key in routes:
        _, role, route = key.split(" > ")
        found[key] = servers[role].call(*route.split())[0]
    assert routes and found == routes


def assert_old_decisions_are_charged_once(project, client, worker, recorded):
    charged, unclicked = recorded["clicks"]["charged"], recorded["clicks"]["unclicked"]
    spend = Counter(recorded["worker"]["state"]["spend"])
    for click in unclicked:
        spend[click["campaign_id"]] += click["price_micros"]
    assert charged and spend != recorded["worker"]["state"]["spend"]

    clicks = [click["event"] for click in charged + unclicked + unclicked]
    logged = log(project, client, "again", clicks)
    assert [row["decision_status"] for row in logged] == ["valid"] * len(clicks)
    # A request that waits for each partition's last record, so that a charge too many cannot come later.
    for partition, offset in {row["partition"]: row["offset"] for row in sorted(logged, key=place)}.items():
        assert client.rank(after={"partition": partition, "offset": offset})["status"] == "ok"
    assert worker.state()["spend"] == spend
    totals = adloom(project, "sql", "SELECT campaign_id, sum(charged_micros) AS sum FROM spend GROUP BY 1")
    assert {row["campaign_id"]: row["sum"] for row in totals} == spend


def assert_decision_ids_mean_their_ads(project, client, results):
    """The text of a new id may change, so intake is asked what it says."""
    shown = [(result, ad) for result in results for ad in result["ads"]]
    echoes = [{"type": "echo", "user_id": r["user_id"], "decision_id": ad["decision_id"]} for r, ad in shown]
    meanings = [
        {
            "decision_status": "valid",
            "request_id": result["request_id"],
            "decision_time": result["timestamp"],
            "decision_user_id": result["user_id"],
            "decision_campaign_id": ad["campaign_id"],
            "ad_id": ad["ad_id"],
            "position": ad["rank"],
            "price_micros": ad["price_micros"],
        }
        for result, ad in shown
    ]
    assert meanings and differences(meanings, log(project, client, "echo", echoes))[:10] == []


def log(project, client, label, events):
    """Sends the events, and gives their rows once the archive has them all."""
    client.send_events(event | {"event_id": f"{label}-{number:04}"} for number, event in enumerate(events))
    query = f"FROM events WHERE event_id LIKE '{label}-%' ORDER BY event_id"
    with connect(project) as db:
        wait_for("the events to be archived", lambda: len(db.sql(query).to_arrow_table()) >= len(events))
        return db.sql(query).to_arrow_table().to_pylist()


def place(row):
    return row["partition"], row["offset"]
