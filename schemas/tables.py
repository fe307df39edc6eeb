"""The Arrow schemas of the log and the archive. Every time is epoch milliseconds; money is micros."""

import json
from functools import cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from adloom.schemas.attributes import (
    AD_PREFIX,
    CANDIDATE_PREFIX,
    CONTEXT_PREFIX,
    Attributes,
    AttributeType,
    parse_type,
)

# What tells events apart. Systems give one id to an impression and its click, or to all the ads of a page.
IDENTITY = ["event_id", "type", "user_id", "ad_id", "received_at"]
MADE_ID_PREFIX = "auto-"  # of the event ids that intake makes

_TEXT, _INT = pa.string(), pa.int64()
_TIMES = [("timestamp", _INT), ("received_at", _INT), ("logged_at", _INT)]
_AD_IDS = [("ad_id", _TEXT), ("campaign_id", _TEXT), ("advertiser_id", _TEXT)]

# What intake made of an event's decision_id: all null where there is none.
DECISION_FIELDS = [
    pa.field("decision_status", _TEXT),
    pa.field("decision_time", _INT),
    pa.field("request_id", _TEXT),
    pa.field("decision_user_id", _TEXT),
    pa.field("decision_ad_id", _TEXT),
    pa.field("decision_campaign_id", _TEXT),
    pa.field("decision_position", pa.int32()),
    pa.field("bid_type", _TEXT),
    pa.field("price_micros", _INT),
]
_TERMS_FIELDS = [("pace_steps", pa.int16()), ("paced_ppm", pa.int32()), ("repeat_window_ms", _INT)]
_TEST = pa.scalar("test")


@cache
def event_schema(attributes: Attributes) -> pa.Schema:
    """An event, with its ad as the catalogue held it after `catalog_offset` batches."""
    return pa.schema(
        [
            ("event_id", _TEXT),
            ("type", _TEXT),
            ("user_id", _TEXT),
            *_AD_IDS,
            *_TIMES,
            ("position", pa.int32()),
            ("value", pa.float64()),
            ("decision_id", _TEXT),
            *DECISION_FIELDS,
            ("catalog_offset", _INT),
            ("known_ad", pa.bool_()),
            *attributes.ad_fields(),
            ("ad_extra", _TEXT),
            *attributes.context_fields(),
            ("context_extra", _TEXT),
            ("query", _TEXT),
            ("product_id", _TEXT),
            *_TERMS_FIELDS,
        ]
    )


def is_test(events: pa.Table) -> pa.ChunkedArray | None:
    """Which events come of test requests, or None if none does."""
    if events.schema.get_field_index("decision_status") < 0:
        return None
    if (statuses := events["decision_status"]).null_count == len(events):
        return None
    tests = pc.equal(statuses, _TEST)
    return tests.fill_null(False) if any(chunk.true_count for chunk in tests.chunks) else None


def without_tests(events: pa.Table) -> pa.Table:
    return events if (tests := is_test(events)) is None else events.filter(pc.invert(tests))


@cache
def ad_schema(attributes: Attributes) -> pa.Schema:
    """One version of an ad. `targeting` and the keywords are canonical JSON, or null where it has none."""
    return pa.schema(
        [
            *_AD_IDS,
            ("status", _TEXT),
            ("bid_micros", _INT),
            ("bid_type", _TEXT),
            ("starts_at", _INT),
            ("ends_at", _INT),
            ("targeting", _TEXT),
            ("cap_impressions", _INT),
            ("cap_window_ms", _INT),
            *_TIMES,
            *attributes.ad_fields(),
            ("ad_extra", _TEXT),
            ("product_id", _TEXT),
            ("landing_url", _TEXT),
            ("keywords", _TEXT),
            ("negative_keywords", _TEXT),
        ]
    )


@cache
def query_schema(attributes: Attributes) -> pa.Schema:
    """What features are asked about: a time, a user in a context, and an ad."""
    return pa.schema(
        [
            ("timestamp", _INT),
            ("user_id", _TEXT),
            ("query", _TEXT),
            *attributes.context_fields(),
            *_AD_IDS,
            ("product_id", _TEXT),
            *attributes.ad_fields(),
            *attributes.candidate_fields(),
        ]
    )


CAMPAIGN_SCHEMA = pa.schema(
    [
        ("campaign_id", _TEXT),
        ("status", _TEXT),
        ("daily_budget_micros", _INT),
        ("lifetime_budget_micros", _INT),
        ("timezone", _TEXT),
        *_TIMES,
        ("pacing", _TEXT),
    ]
)

POSITIONS_TYPE = pa.struct([("catalog", _INT), ("events", pa.list_(_INT)), ("imports", pa.list_(_INT))])

# `request` and each ad's `features` are JSON text.
RESULT_SCHEMA = pa.schema(
    [
        ("request_id", _TEXT),
        ("user_id", _TEXT),
        ("timestamp", _INT),
        ("status", _TEXT),
        ("error", _TEXT),
        ("model_version", _TEXT),
        ("releases", pa.struct([(kind, _INT) for kind in ("features", "model", "settings", "experiments")])),
        ("positions", POSITIONS_TYPE),
        ("request", _TEXT),
        ("counts", pa.struct([("indexed", _INT), ("eligible", _INT), ("retrieved", _INT)])),
        ("failed_features", pa.list_(_TEXT)),
        ("latency_ms", pa.float64()),
        (
            "ads",
            pa.list_(
                pa.struct(
                    [
                        ("rank", pa.int32()),
                        ("ad_id", _TEXT),
                        ("campaign_id", _TEXT),
                        ("decision_id", _TEXT),
                        ("retrieval_score", pa.float64()),
                        ("p_click", pa.float64()),
                        ("p_conversion", pa.float64()),
                        ("ecpm_micros", _INT),
                        ("price_micros", _INT),
                        ("features", _TEXT),
                        ("product_id", _TEXT),
                        ("relevance", pa.float64()),
                        ("explored", pa.bool_()),
                        ("propensity", pa.float64()),
                    ]
                )
            ),
        ),
        ("logged_at", _INT),
        ("warnings", pa.list_(_TEXT)),
        ("arm", _TEXT),
        ("treatments", pa.list_(_TEXT)),
        ("degraded", pa.bool_()),
    ]
)

RETRIEVAL_SCHEMA = pa.schema(
    [
        ("request_id", _TEXT),
        ("user_id", _TEXT),
        ("model_version", _TEXT),
        ("ads", pa.list_(pa.struct([("ad_id", _TEXT), ("score", pa.float64())]))),
        ("logged_at", _INT),
    ]
)

# The archive adds `partition`, `offset` and `row` for its own place, so the message's place has other names.
DEAD_LETTER_SCHEMA = pa.schema(
    [
        ("topic", _TEXT),
        ("source_partition", pa.int32()),
        ("source_offset", _INT),
        ("reason", _TEXT),
        ("key", pa.binary()),
        ("value", pa.binary()),
        ("logged_at", _INT),
    ]
)

_EXTRA = {AD_PREFIX: "ad_extra", CONTEXT_PREFIX: "context_extra", CANDIDATE_PREFIX: "candidate_extra"}


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table under `schema`, whatever attributes were declared when it was written.

    An attribute declared since is read from the row's JSON of undeclared ones. A value that does not fit
    today's type is null, as is any other missing column.
    """
    if table.schema.equals(schema, check_metadata=True):
        return table
    return pa.Table.from_arrays([_conformed(table, field) for field in schema], schema=schema)


def _conformed(table: pa.Table, field: pa.Field) -> pa.Array | pa.ChunkedArray:
    declared = (field.metadata or {}).get(b"type")
    if field.name in table.schema.names:
        held = table.schema.field(field.name)
        column = table[field.name]
        if declared is None or pa.types.is_null(held.type):
            return column.cast(field.type)
        if held.type == field.type and (held.metadata or {}).get(b"type", declared) == declared:
            return column
        type_ = parse_type(declared.decode())
        return pa.array([_or_null(type_, value) for value in column.to_pylist()], field.type)
    for prefix, extra in _EXTRA.items():
        if declared and field.name.startswith(prefix) and extra in table.schema.names:
            return _lifted(table[extra], field.name.removeprefix(prefix), parse_type(declared.decode()))
    return pa.nulls(len(table), field.type)


def _lifted(extra: pa.ChunkedArray, name: str, type_: AttributeType) -> pa.ChunkedArray:
    # Rows repeat the same few texts, so each is parsed once.
    texts = pc.unique(extra).drop_null()
    values = [_or_null(type_, json.loads(text).get(name)) for text in texts.to_pylist()]
    return pc.take(pa.array(values, type_.arrow), pc.index_in(extra, texts))


def _or_null(type_: AttributeType, value: Any) -> Any:
    try:
        return type_.check(value)
    except ValueError:
        return None
