"""A small project on the test broker, and ways to wait for its worker."""

import json
import time
import urllib.error
import urllib.request
import uuid
from contextlib import contextmanager

from prometheus_client.parser import text_string_to_metric_families

from adloom.offline.features.lifecycle import release_features
from adloom.schemas.settings import load_settings
from tests.kafka_fixtures import delete_topics

HEADER = """
from adloom.operators.features import ad, context, event, events, feature, user
clicks = events.where(event.type == "click")
"""


@contextmanager
def small_project(folder, brokers, **overrides):
    (folder / "adloom.toml").write_text(
        '[attributes.ad]\ncategory = "string"\n[attributes.context]\ncountry = "string"\n'
    )
    own = {"kafka.brokers": brokers, "kafka.prefix": f"test-{uuid.uuid4().hex[:8]}.", "kafka.partitions": 2}
    settings = load_settings(folder, own | overrides)
    release(settings, user_clicks="clicks.by(user.id).count()")
    try:
        yield settings
    finally:
        delete_topics(settings.kafka)


def release(settings, **expressions):
    lines = (f"feature({expression}, name={name!r})" for name, expression in expressions.items())
    settings.features_path.write_text(HEADER + "\n".join(lines))
    report = release_features(settings)
    assert report.ok, report
    return report.number


def eventually(probe, expected=True, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while (found := probe()) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert found == expected


def post(url, body, headers=None):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, headers or {}), timeout=60) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)


def rank(pipeline, **request):
    return post(f"{pipeline.url}/rank", request)[1]


def served(pipeline, **request):
    return [ad["ad_id"] for ad in rank(pipeline, **request)["ads"]]


def features_of(pipeline, user_id):
    ads = rank(pipeline, user_id=user_id, debug=True, slots=1)["ads"]
    return ads[0]["features"] if ads else None


def metric(pipeline, name, **labels):
    samples = (
        s for family in text_string_to_metric_families(pipeline.get("/metrics")) for s in family.samples
    )
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def clicks(user_id, count, **fields):
    return [{"type": "click", "user_id": user_id, "ad_id": "a", **fields} for _ in range(count)]
