"""Stores what the installed adloom makes and answers, for every later release to be held to.

    python -m tests.compatibility.make_release NAME

writes releases/NAME from simulated traffic, on an Apache Kafka of its own:

    project/          settings, features, a signing key that is only for tests, and data_dir
    kafka/            every topic's records, and the consumer groups' offsets
    expected.json.gz  commands and requests with their answers, and decision ids to click
    surface.json      the commands, settings, messages, routes and Python names

Run it once, on the release's commit. A folder is never made again or edited.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from adloom.offline import connect
from adloom.offline.simulator import Simulator, messages
from adloom.streams import Client
from tests.compatibility import cluster, surface
from tests.compatibility.product import ADLOOM, adloom, running, wait_for
from tests.compatibility.stored import FOLDER

PREFIX = "adloom."
USERS, ADS, IMPORTED_IMPRESSIONS = 12, 30, 1_000
# A worker answers at today's date, so nothing that its answers rest on may ever run out.
FOR_EVER = "36500d"

SETTINGS = """\
[attributes]
ad = {{ category = "string", brand = "string", tags = "string[]", price = "float" }}
context = {{country = "string", device = "string", placement = "string", age = "int", segments = "string[]"}}

[kafka]
partitions = 2

[feature_store]
log_share = 1
keep_warm = "{for_ever}"

[retrieval]
k = 12

[auction]
pricing = "{pricing}"
floor_micros = 1000000
slots_per_advertiser = 2
decision_lifetime = "{for_ever}"
key_file = "test-key.txt"

[training]
max_ids = 100
retriever = {{ epochs = 3, batch_size = 64, dim = 8, experts = 2, history = 4, negatives = 8 }}

[training.ranker]
epochs = 3
batch_size = 64
dim = 4
tokens = 4
rank = 2
hidden = 8
request_hidden = 8
history = 4
"""

# The model's inputs, which do not depend on the time of a request.
FEATURES = """\
from adloom.operators import features as f

clicks = f.events.where(f.event.type == "click")
impressions = f.events.where(f.event.type == "impression")
sales = f.events.where(f.event.type == "conversion")

ad_clicks = clicks.by(f.ad.id).count("{for_ever}")
f.feature((ad_clicks + 1) / (impressions.by(f.ad.id).count() + {prior}), name="ad_ctr")
f.feature(clicks.by(f.user.id).last(f.ad.id, n=5), name="recent_clicks")
f.feature(clicks.by(f.user.id).last(f.ad.category), name="last_category")
f.feature(clicks.by(f.user.id, f.ad.tags).count().max(), name="best_tag_clicks")
f.feature(impressions.by(f.user.id).distinct(f.ad.brand), name="brands_seen")
f.feature(clicks.by(f.user.id).stddev(f.ad.price), name="price_spread")
f.feature(f.log1p(sales.by(f.user.id).sum(f.event.value)), name="user_sales")
f.feature(f.cross(f.context.country, f.ad.category, buckets=50), name="country_category")
f.feature(f.when(f.context.age >= 18, f.context.age.bucketize([25, 35, 50]), -1), name="age_band")
"""
TIMED_FEATURES = """\
f.feature(clicks.by(f.user.id).count("1h"), name="timed_clicks_1h")
f.feature(impressions.by(f.ad.category).mean(f.ad.price, "2d", hop="1h"), name="timed_price_2d")
f.feature(clicks.by(f.ad.id).decayed_sum(half_life="1d"), name="timed_decayed_clicks")
f.feature(clicks.by(f.user.id).time_since_last(), name="timed_since_click")
f.feature(f.hour("Europe/Berlin") + 24 * f.weekday(), name="timed_hour_of_week")
"""

# These outbid the simulated ads, so that each limit binds.
CAMPAIGNS = [
    {"campaign_id": "lifetime", "lifetime_budget_micros": 500_000},
    {"campaign_id": "daily", "daily_budget_micros": 300_000, "timezone": "Asia/Kolkata"},
    {"campaign_id": "paused", "status": "paused"},
]
OWN_ADS = [
    {"ad_id": "ad-100", "campaign_id": "lifetime", "bid_micros": 40_000_000},
    {"ad_id": "ad-101", "campaign_id": "daily", "bid_micros": 900_000_001, "bid_type": "cpm"},
    {
        "ad_id": "ad-102",
        "campaign_id": "capped",
        "bid_micros": 30_000_000,
        "frequency_cap": {"impressions": 2, "window": FOR_EVER},
    },
    {"ad_id": "ad-103", "campaign_id": "paused"},
    {"ad_id": "ad-104", "ends_at": "2020-01-01T00:00:00Z"},
]

# What differs from run to run, or may be put in other words. Decision ids are checked by what they mean.
UNSTABLE = ("decision_id", "latency_ms", "reason", "reproduced")


def main(name):
    folder = FOLDER / name
    if folder.exists():
        sys.exit(f"{folder} exists, and a stored release is never made again.")
    with tempfile.TemporaryDirectory() as scratch, broker(Path(scratch)) as brokers:
        os.environ["ADLOOM_KAFKA_BROKERS"] = brokers
        made = Path(scratch, "release")
        project = made / "project"
        project.mkdir(parents=True)
        expected, routes = live_through(Marketplace(project))
        cluster.save(brokers, PREFIX, made / "kafka")
        # An aborted transaction leaves a gap that cannot be put back, and now is the time to find out.
        cluster.restore(brokers, "trial.", made / "kafka")
        expected["commands"] = ask_offline(project, expected["worker"]["requests"])
        (made / "expected.json.gz").write_bytes(gzip.compress(json.dumps(expected).encode(), mtime=0))
        surface.write(surface.describe() | routes, made / "surface.json")
        shutil.copytree(made, folder, ignore=shutil.ignore_patterns("__pycache__"))


@contextmanager
def broker(scratch):
    (scratch / "adloom.toml").touch()
    with subprocess.Popen([ADLOOM, "broker", "--port", "0"], cwd=scratch, stdout=subprocess.PIPE) as process:
        try:
            yield process.stdout.readline().decode().strip()
        finally:
            process.terminate()


class Marketplace:
    """A project and its simulated users."""

    def __init__(self, project):
        self.project = project
        self.simulator = Simulator(users=USERS, ads=ADS, end=int(time.time() - 60) * 1000, capped=0)
        self.ads = messages(self.simulator.ads()) + OWN_ADS
        self.charged = []  # clicks on ads that pay for them

    def configure(self, pricing, prior, more_features=""):
        (self.project / "adloom.toml").write_text(SETTINGS.format(pricing=pricing, for_ever=FOR_EVER))
        features = FEATURES.format(prior=prior, for_ever=FOR_EVER) + more_features
        (self.project / "features.py").write_text(features)

    def import_history(self):
        history = messages(self.simulator.events(IMPORTED_IMPRESSIONS))
        for kind, rows in (("ads", messages(self.simulator.ads())), ("events", history)):
            write_lines(self.project / f"{kind}.jsonl", rows)
            adloom(self.project, "import", kind, f"{kind}.jsonl", "--strict")
            (self.project / f"{kind}.jsonl").unlink()

    @contextmanager
    def serving(self):
        with running(intake=self.project, worker=self.project) as servers, Client(self.project) as client:
            (self.intake, self.worker), self.client = servers, client
            yield
            time.sleep(3)  # for the last results to reach the archive

    def send(self, kind, rows):
        """Returns once the worker has stopped moving."""
        before = self.worker.state()["positions"]
        getattr(self.client, f"send_{kind}")(rows)
        wait_for(f"the {kind}", lambda: self.worker.state()["positions"] != before)
        time.sleep(2)

    def requests(self, label, users, **fields):
        return [self.simulator.request(u, request_id=f"{label}-{u}", slots=4, **fields) for u in users]

    def traffic(self, label, users):
        """Everyone clicks the first ad that pays for clicks, and reacts to the rest as simulated."""
        events = []
        for request in self.requests(label, users):
            result = self.client.rank(request)
            self.charged += self.clicks(result)[:1]
            events += [*self.simulator.react(result), self.charged[-1]["event"]]
        self.send("events", events)

    def clicks(self, result):
        cpm = {ad["ad_id"] for ad in self.ads if ad.get("bid_type") == "cpm"}
        return [
            {
                "event": {"type": "click", "user_id": result["user_id"], "decision_id": ad["decision_id"]},
                "campaign_id": ad["campaign_id"],
                "price_micros": ad["price_micros"],
            }
            for ad in result["ads"]
            if ad["ad_id"] not in cpm
        ]


def live_through(market):
    """Three runs of the pipeline. The snapshot kept is the second's, so the log goes on past it."""
    project, snapshots = market.project, market.project / "data/snapshots"
    (project / "test-key.txt").write_text("only-for-tests-" + "0" * 32 + "\n")
    market.configure("second", prior=10)
    market.import_history()
    adloom(project, "features", "release")
    with market.serving():
        market.send("campaigns", messages(market.simulator.campaigns()) + CAMPAIGNS)
        market.send("ads", market.ads)
        market.traffic("first", range(8))
        market.traffic("second", range(6))
        click = {"type": "click", "user_id": "user-1", "ad_id": "ad-1"}
        repeated = click | {"event_id": "repeated"}
        market.send("events", [repeated, repeated, click | {"decision_id": "forged"}, {"type": "click"}])
        # A daily budget would bind on one day and not on the next.
        market.send("campaigns", {"campaign_id": "daily", "timezone": "Asia/Kolkata"})

    adloom(project, "train", "--release", "--force")
    # A second price follows p_click, and so a trained model's would not be exact on another CPU.
    market.configure("first", prior=20, more_features=TIMED_FEATURES)
    adloom(project, "features", "release")
    with market.serving():
        market.traffic("third", range(4, 10))
        in_snapshot = market.worker.state()["positions"]
    kept = max(snapshots.rglob("*.npz"))
    content = kept.read_bytes()

    with market.serving():
        market.send(
            "ads", [{"ad_id": "ad-3", "status": "deleted"}, market.ads[4] | {"bid_micros": 2_500_000}]
        )
        market.traffic("fourth", range(7, 11))
        requests = market.requests("last", (0, 5, 8, 11), debug=True)
        results = [market.worker.rank(request) for request in requests]
        state, routes = market.worker.state(), surface.routes(market.intake, market.worker)
    shutil.rmtree(snapshots)
    kept.parent.mkdir(parents=True)
    kept.write_bytes(content)

    timed = {name for name in results[0]["ads"][0]["features"] if name.startswith("timed_")}
    worker = {
        "state": without(state, {"kernel"}),
        "requests": requests,
        "results": without(results, {*UNSTABLE, "timestamp", *timed}),
    }
    clicks = {"charged": market.charged, "unclicked": [c for r in results for c in market.clicks(r)]}
    return {"snapshot": in_snapshot, "worker": worker, "clicks": clicks}, routes


def ask_offline(project, requests):
    """Commands that need no broker, by subject, each with what it prints."""
    with connect(project) as db:
        views = [name for (name,) in db.sql("SHOW TABLES").fetchall()]
        # By name, so that a view may gain columns.
        columns = {view: ", ".join(f'"{name}"' for name in db.table(view).columns) for view in views}
        answered = dict(db.sql("SELECT request_id, timestamp FROM results").fetchall())
    start, end = answered["first-0"], max(answered.values()) + 1000

    times = (start - 3 * 86_400_000, start, answered["third-4"], end, end + 86_400_000)
    rows = [
        {"timestamp": at, "user_id": each["user_id"], "ad_id": ad, "attributes": each["attributes"]}
        for at in times
        for each, ad in zip(requests, ("ad-0", "ad-4", "ad-7", "ad-102"), strict=True)
    ]
    write_lines(project / "rows.jsonl", rows)
    click = {"type": "click", "user_id": requests[0]["user_id"], "ad_id": "ad-7"}
    lines = [*(("requests", r) for r in requests), ("events", click), ("requests", requests[0])]
    recording = [{"topic": t, "value": v, "arrived_at": end + n} for n, (t, v) in enumerate(lines)]
    write_lines(project / "recording.jsonl", recording)

    replay = ["replay", "recording.jsonl", "--from-history"]
    commands = {
        "features": [["features", "at", "rows.jsonl"], ["features", "verify"], ["features", "list"]],
        "models": [["models", "list"]],
        "explain": explanations(project),
        "sql": [["sql", f"SELECT {columns[view]} FROM {view} ORDER BY ALL"] for view in views],
        "replay": [replay, [*replay, "--model", "baseline"]],
    }
    return {
        subject: [
            {
                "arguments": each,
                "output": without(adloom(project, *each), () if subject == "sql" else UNSTABLE),
            }
            for each in of_subject
        ]
        for subject, of_subject in commands.items()
    }


def explanations(project):
    """One for each stage at which an ad ended: under the baseline, and before and after the snapshot."""
    chosen = {}
    for request in ("second-0", "third-4", "last-5"):
        for ad in [*(ad["ad_id"] for ad in OWN_ADS), *(f"ad-{number}" for number in range(ADS))]:
            found = adloom(project, "explain", request, ad)
            assert found["reproduced"], found
            chosen.setdefault((request, found["stage"]), ["explain", request, ad])
    assert {"shown", "outbid", "budget", "cap", "targeting"} <= {stage for _, stage in chosen}, chosen
    return list(chosen.values())


def without(value, names):
    if isinstance(value, dict):
        return {name: without(item, names) for name, item in value.items() if name not in names}
    return [without(item, names) for item in value] if isinstance(value, list) else value


def write_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
