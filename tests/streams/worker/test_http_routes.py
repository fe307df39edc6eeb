"""The routes for servers and for browsers. Every reply is held to the OpenAPI document."""

import http.client
import json
from urllib.parse import urlsplit

import jsonschema
import pytest
from openapi_spec_validator import validate

from adloom.offline import connect
from adloom.schemas.decisions import Decision, Signer, new_key
from adloom.schemas.errors import UsageError
from adloom.schemas.settings import Settings
from adloom.schemas.settings.worker import HttpSettings
from adloom.storage.clock import now_ms
from adloom.streams.local.broker import LocalBroker
from adloom.streams.local.pipeline import Pipeline
from adloom.streams.local.processes import free_port
from adloom.streams.worker.tracking import check_tracking
from tests.streams.worker.project import eventually, metric, small_project

KEY, SHOP = new_key(), "https://shop.example/p/b%C3%A4r%201?x=1&y=%2F"
OVERRIDES = {"auction.key": KEY, "auction.floor_micros": 1_000_000, "http.public_url": "https://ads.example/"}
TOKEN = {"Authorization": "Bearer secret"}
AD = {"ad_id": "bear", "campaign_id": "c", "landing_url": "https://shop.example/p/bär 1?x=1&y=%2F"}


class Api:
    def __init__(self, pipeline):
        self.address, self.document = urlsplit(pipeline.url).netloc, None
        self.document = self.call("GET", "/openapi.json")[1]

    def call(self, method, path, body=None, headers=TOKEN):
        connection = http.client.HTTPConnection(self.address, timeout=60)
        connection.request(
            method, path, body if isinstance(body, bytes | None) else json.dumps(body), headers
        )
        response = connection.getresponse()
        data, media_type = response.read(), response.headers.get_content_type()
        connection.close()
        data = json.loads(data) if media_type == "application/json" else data
        if self.document and method != "HEAD":
            template = path.rpartition("/")[0] + "/{decision_id}" if path.startswith("/t/") else path
            described = self.document["paths"][template][method.lower()]["responses"][str(response.status)]
            if (
                data
                and (schema := described["content"][media_type]["schema"])
                and not isinstance(data, bytes)
            ):
                jsonschema.validate(data, schema | {"components": self.document["components"]})
        return response.status, data, response.headers

    def ad(self, ad_id="bear", **request):
        found = []

        def is_served():
            found[:] = self.call("POST", "/rank", {"candidates": [ad_id], **request})[1]["ads"]
            return bool(found)

        eventually(is_served)
        return found[0]

    def visit(self, url, method="GET", **headers):
        return self.call(
            method, urlsplit(url).path, None, {k.replace("_", "-"): v for k, v in headers.items()}
        )


@pytest.fixture(scope="module")
def settings(tmp_path_factory, brokers):
    with small_project(tmp_path_factory.mktemp("http"), brokers, **OVERRIDES) as settings:
        yield settings


@pytest.fixture(scope="module")
def api(settings):
    pipeline = Pipeline(settings)
    guarded = HttpSettings(**pipeline._settings.http.model_dump() | {"token": "secret"})
    pipeline._settings = pipeline._settings.model_copy(update={"http": guarded})
    with pipeline:
        api = Api(pipeline)
        assert api.call("POST", "/ads", AD)[:2] == (202, {"accepted": 1})
        yield api


def events(settings, user_id):
    with connect(settings, live=True) as connection:
        query = (
            "SELECT type, ad_id, country, query, decision_status FROM events WHERE user_id = ? ORDER BY ALL"
        )
        return connection.execute(query, [user_id]).fetchall()


def test_the_document_is_valid_and_every_route_answers_as_it_says(api):
    validate(api.document)
    for path, operations in api.document["paths"].items():
        for method in operations.keys() - {"parameters"}:
            body = b"[]" if method == "post" else None
            without, with_token = (api.call(method.upper(), path, body, each)[0] for each in ({}, TOKEN))
            assert with_token != 401 and (without == 401) == ("security" not in operations[method]), path


def test_one_bad_message_sends_none(api, settings):
    good = {"type": "view", "user_id": "posted", "event_id": "e"}
    batch = [good, {"type": "view"}, 7, {"type": "click", "decision_id": "2.forged"}, good | {"timestamp": 1}]
    status, reply, _ = api.call("POST", "/events", batch)
    assert (status, [each["index"] for each in reply["errors"]]) == (400, [1, 2, 3, 4])
    assert api.call("POST", "/events", [good | {"type": "like"}] * 600)[:2] == (202, {"accepted": 600})
    eventually(lambda: [row[0] for row in events(settings, "posted")], ["like"])
    assert (
        "daily_budget_micros"
        in api.call("POST", "/campaigns", {"campaign_id": 1, "daily_budget": 5})[1]["error"]
    )


@pytest.mark.parametrize(
    ("body", "status"), [(b"", 400), (b'{"a": "\xff"}', 400), (b"[" * 10**5, 400), (b" " * (5 << 20), 413)],
    ids=["empty", "not UTF-8", "deep", "large"],
)  # fmt: skip
def test_a_bad_body_is_refused(api, body, status):
    assert api.call("POST", "/ads", body)[0] == status


def test_a_browser_is_counted_once_and_sent_to_the_product(api, settings):
    ad = api.ad(user_id="shopper", query="teddy", attributes={"country": "DE"})
    assert ad["click_url"] == f"https://ads.example/t/click/{ad['decision_id']}"
    for _ in range(2):
        status, _, headers = api.visit(ad["impression_url"])
        assert (status, headers["Content-Type"], headers["Cache-Control"]) == (200, "image/gif", "no-store")
        status, _, headers = api.visit(ad["click_url"])
        assert (status, headers["Location"], headers["Cache-Control"]) == (302, SHOP, "no-store")
    assert api.visit(ad["click_url"], "POST")[0] == 204
    logged = [(type_, "bear", "DE", "teddy", "valid") for type_ in ("click", "impression")]
    eventually(lambda: events(settings, "shopper"), logged)
    eventually(lambda: api.call("GET", "/state")[1]["spend"]["c"], ad["price_micros"])


def test_a_head_a_prefetch_and_a_forgery_count_nothing(api, settings):
    ad = api.ad(user_id="robot")
    assert api.visit(ad["click_url"], "HEAD")[0] == 302
    assert api.visit(ad["click_url"], Sec_Purpose="prefetch;prerender")[0] == 403
    assert api.visit(ad["impression_url"], Purpose="prefetch")[0] == 200
    unsigned = Signer().sign(Decision(now_ms(), "r", "robot", "bear", "c", 1, "cpc", 1))
    for forged in (unsigned, ad["decision_id"][:-4], "https:%2F%2Fevil.example"):
        assert api.visit(f"/t/click/{forged}")[0] == 404
    api.call("POST", "/events", {"type": "last", "user_id": "robot"})
    eventually(lambda: [row[0] for row in events(settings, "robot")], ["last"])


def test_an_expired_link_still_reaches_the_product(api, settings):
    def link(ad_id):
        return "/t/click/" + Signer([KEY]).sign(Decision(10**12, "r", "late", ad_id, "c", 1, "cpc", 1))

    api.ad()
    assert api.visit(link("bear"))[2]["Location"] == SHOP
    eventually(lambda: [row[-1] for row in events(settings, "late")], ["expired"])
    assert api.visit(link("deleted"))[0] == 410


def test_with_kafka_down_a_shopper_goes_on_and_the_click_is_charged_later(tmp_path, kafka_jars):
    broker = LocalBroker(tmp_path / "kafka", free_port())
    broker.start()
    try:
        with small_project(tmp_path, broker.address, **OVERRIDES) as settings, Pipeline(settings) as pipeline:
            api = Api(pipeline)
            assert api.call("POST", "/ads", AD, {"Sec-Fetch-Site": "cross-site"})[0] == 403
            api.call("POST", "/ads", AD)
            ad = api.ad()
            broker.kill()
            assert api.visit(ad["click_url"])[2]["Location"] == SHOP
            assert api.call("POST", "/events", {"type": "view", "user_id": "u"})[0] == 503
            assert metric(pipeline, "adloom_tracking_pending_events") == 1
            broker.start()
            eventually(lambda: api.call("GET", "/state")[1].get("spend"), {"c": ad["price_micros"]})
    finally:
        broker.kill()


@pytest.mark.parametrize(
    ("more", "error"),
    [
        ({}, "needs a signing key"),
        (
            {
                "auction": {"key": KEY},
                "intake": {"mapping": {"events": {"columns": {"type": {"value": "click"}}}}},
            },
            "mapping",
        ),
    ],
)
def test_settings_that_would_break_tracking_are_refused(tmp_path, more, error):
    with pytest.raises(UsageError, match=error):
        check_tracking(Settings(root=tmp_path, http={"public_url": "https://ads.example"}, **more))
