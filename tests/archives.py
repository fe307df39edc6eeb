"""Building a project's history by hand, with no broker."""

import pyarrow as pa

from adloom.operators.answers import Stamp
from adloom.operators.pipeline import answer
from adloom.schemas.settings import load_settings
from adloom.schemas.tables import CAMPAIGN_SCHEMA, ad_schema, event_schema
from adloom.storage.archive import Archive, with_place
from adloom.storage.data_dir import Storage
from adloom.storage.imports import Segments
from adloom.streams.playback.rebuild import checked_request

T = 1_767_268_800_000
MINUTE = 60_000

SETTINGS = """
[attributes.ad]
category = "string"
[attributes.context]
country = "string"
"""
HEAD = """from adloom.operators.features import ad, context, event, events, feature, user
clicks = events.where(event.type == "click")
"""


def write_features(folder, file="features.py", **bodies):
    text = "".join(f"@feature\ndef {name}():\n    return {body}\n" for name, body in bodies.items())
    (folder / file).write_text(HEAD + text)


def new_project(folder, toml="", **features):
    (folder / "adloom.toml").write_text(toml + SETTINGS)
    write_features(folder, **features)
    return load_settings(folder)


def click(timestamp, logged_at=None, user_id="u", ad_id="a", **fields):
    logged_at = timestamp if logged_at is None else logged_at
    times = {"timestamp": timestamp, "received_at": logged_at, "logged_at": logged_at}
    ids = {"event_id": f"{user_id}-{ad_id}-{timestamp}", "user_id": user_id, "ad_id": ad_id}
    return {"type": "click"} | ids | times | fields


def logged_ad(ad_id, logged_at, **fields):
    times = dict.fromkeys(["timestamp", "received_at", "logged_at"], logged_at)
    return {"ad_id": ad_id, "status": "active", "bid_micros": 1_000_000, "bid_type": "cpc"} | times | fields


def archive_events(settings, partition, events, per_file=1000):
    """One event at each offset, from 0."""
    for start in range(0, len(events), per_file):
        _write(
            settings,
            "events",
            partition,
            start,
            events[start : start + per_file],
            event_schema(settings.attributes),
        )


def archive_ads(settings, ads):
    _write(settings, "ads", 0, 0, ads, ad_schema(settings.attributes))
    none = with_place(CAMPAIGN_SCHEMA.empty_table(), 0, 0)
    Archive(Storage(settings)).write("campaigns", 0, 0, len(ads), none, T)


def import_rows(settings, kind, rows):
    segments = Segments(Storage(settings))
    schema = (event_schema if kind == "events" else ad_schema)(settings.attributes)
    table = pa.Table.from_pylist(rows, schema).sort_by("timestamp")
    return segments.add(len(segments.history()) + 1, kind, [table], []).number


def _write(settings, dataset, partition, start, rows, schema):
    end = start + len(rows)
    table = with_place(pa.Table.from_pylist(rows, schema), partition, list(range(start, end)))
    Archive(Storage(settings)).write(dataset, partition, start, end, table, T)


def answer_again(rebuilder, result):
    """What the rebuilt state answers to a past result's request."""
    state, stamp = rebuilder.state_at(result), Stamp(result.timestamp, result.positions, result.releases)
    return answer(state, [checked_request(result, state.settings)], stamp)[0].result
