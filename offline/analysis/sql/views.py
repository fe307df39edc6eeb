"""The views. A message's own attributes go by their bare names; an event's ad's keep the prefix `ad__`."""

from collections.abc import Iterable, Mapping

import duckdb
import pyarrow as pa

from adloom.offline.analysis.outcomes import create_outcome_macros
from adloom.offline.analysis.performance import create_performance_view
from adloom.offline.analysis.spend import create_spend_views
from adloom.offline.analysis.sql.archive_files import PROTOCOL, dataset_schemas
from adloom.offline.duck import sql_name
from adloom.schemas.attributes import AD_PREFIX, CONTEXT_PREFIX, AttributeType, parse_type
from adloom.schemas.settings import Settings
from adloom.schemas.times import parse_duration

_EXTRA = {AD_PREFIX: "ad_extra", CONTEXT_PREFIX: "context_extra"}
# Fields that came after projects could have attributes of their names, which those keep.
_YIELDING = {"query", "filter", "product_id", "landing_url", "keywords", "negative_keywords"}
_YIELDING |= {"test", "explored", "propensity", "arm", "treatments"}
_WHOLE = "('BIGINT', 'UBIGINT')"
_NUMBER = "('BIGINT', 'UBIGINT', 'DOUBLE')"
# An attribute in JSON as its declared type, and null where it is of another: `tables.conform` in SQL.
_LIFTED = {
    "string": f"if(json_type({{0}}) = 'VARCHAR' OR json_type({{0}}) IN {_WHOLE}, {{0}} ->> '$', NULL)",
    "int": f"if(json_type({{0}}) IN {_NUMBER} AND try_cast({{0}} AS DOUBLE) % 1 = 0, "
    "try_cast({0} AS BIGINT), NULL)",
    "float": f"if(json_type({{0}}) IN {_NUMBER}, try_cast({{0}} AS DOUBLE), NULL)",
    "bool": "if(json_type({0}) = 'BOOLEAN', try_cast({0} AS BOOLEAN), NULL)",
    "string[]": "if(json_type({0}) = 'ARRAY', {0} ->> '$[*]', NULL)",
    "vector": "if(json_array_length({0}) = {1}, try_cast({0} AS FLOAT[]), NULL)",
}

# `stored.DATASET` has each dataset's rows. Each view below also gets `time`, from the column named with it.
_EVENTS = """
SELECT *, false AS imported FROM stored.events
UNION ALL BY NAME
SELECT events.* EXCLUDE (source) REPLACE (coalesce(events.product_id, ads.product_id) AS product_id),
    {ad_columns}, ads.ad_id IS NOT NULL AS known_ad, true AS imported
FROM stored.imported_events AS events
LEFT JOIN (
    SELECT *, lead(timestamp, 1, 9223372036854775807) OVER (PARTITION BY ad_id ORDER BY timestamp) AS until
    FROM stored.imported_ads
    QUALIFY status <> 'deleted'
) AS ads ON events.ad_id = ads.ad_id AND events.timestamp >= ads.timestamp AND events.timestamp < ads.until
"""
_AD_LOG = """
SELECT *, false AS imported FROM stored.ads
UNION ALL BY NAME SELECT * EXCLUDE (source), true AS imported FROM stored.imported_ads
"""
_LATEST = """
FROM {log} QUALIFY row_number() OVER (
    PARTITION BY {id} ORDER BY "offset" IS NULL, timestamp DESC, "offset" DESC, "row" DESC
) = 1 AND status <> 'deleted'
"""
_RESULTS = "SELECT * REPLACE (request::JSON AS request) FROM stored.results"
_REQUESTS = """
SELECT request_id, user_id, timestamp, status,
    try_cast(request -> 'slots' AS BIGINT) AS slots,
    try_cast(request -> 'floor_micros' AS BIGINT) AS floor_micros,
    CASE WHEN json_type(request, 'candidates') = 'ARRAY' THEN list_transform(
        json_extract(request, '$.candidates[*]'),
        lambda item: coalesce(json_extract_string(item, '$.ad_id'), json_extract_string(item, '$'))
    ) END AS candidates,
    CASE WHEN json_type(request, 'exclude') = 'ARRAY' THEN request ->> '$.exclude[*]' END AS "exclude",
    {attributes} request -> 'attributes' AS attributes,
    request ->> '$.query' AS query, request -> 'filter' AS "filter",
    coalesce((request ->> '$.test') = 'true', false) AS test, arm, treatments
FROM results
"""
_DECISIONS = """
SELECT request_id, user_id, timestamp, model_version, ad.* EXCLUDE (features), arm, treatments
FROM (SELECT *, unnest(ads) AS ad FROM stored.results)
"""
_SERVED_FEATURES = """
SELECT request_id, user_id, timestamp, model_version, releases, failed_features,
    ad.rank, ad.ad_id, ad.decision_id, ad.features::JSON AS features, arm, treatments
FROM (SELECT *, unnest(ads) AS ad FROM stored.served_features)
"""
_DEAD_LETTERS = """
SELECT topic, source_partition AS "partition", source_offset AS "offset", reason, key, value,
    try(decode(value)) AS text, logged_at
FROM stored.dead_letters
"""
_RELEASES = """
SELECT kind, number, timestamp, action,
    CASE WHEN kind = 'model' THEN [body ->> 'version']
        WHEN kind IN ('experiments', 'shadows') THEN [body ->> 'name'] ELSE json_keys(body) END AS names,
    body::JSON AS body
FROM stored.releases
"""
# `n` orders events as they arrived: imported ones first and by id, then live ones by place in the log.
_IMPRESSIONS = """
WITH numbered AS NOT MATERIALIZED (
    SELECT * REPLACE (adloom_decision(decision_id, decision_status) AS decision_id),
        (coalesce("partition", -1), coalesce("offset", 0), coalesce("row", 0), event_id) AS n
    FROM stored.all_events WHERE decision_status IS DISTINCT FROM 'test'
),
shown AS (FROM adloom_shown('numbered')),
clicks AS (
    SELECT impression AS n, min(timestamp) AS clicked_at
    FROM adloom_attributed('numbered', ['click'], 'shown', {click_window}) JOIN numbered USING (n) GROUP BY 1
),
clicked AS (FROM shown SEMI JOIN clicks USING (n)),
conversions AS (
    SELECT impression AS n, min(timestamp) AS converted_at, sum(value) AS conversion_value
    FROM adloom_attributed('numbered', adloom_conversion_types(), 'clicked', {conversion_window})
    JOIN numbered USING (n) GROUP BY 1
)
SELECT event_id, numbered.user_id, numbered.ad_id, campaign_id, advertiser_id, timestamp,
    coalesce(position, rank) AS position, numbered.decision_id,
    decided.* EXCLUDE (decision_id, explored, propensity, arm, treatments), bid_type,
    clicked_at IS NOT NULL AS clicked, clicked_at,
    converted_at IS NOT NULL AS converted, converted_at, conversion_value, {attributes} imported,
    query, numbered.product_id, explored, propensity, arm, treatments
FROM numbered
LEFT JOIN (SELECT n FROM shown) AS shown USING (n)
LEFT JOIN clicks USING (n)
LEFT JOIN conversions USING (n)
LEFT JOIN (
    SELECT DISTINCT ON (decision_id) decision_id, request_id, timestamp AS decided_at, model_version,
        rank, retrieval_score, p_click, p_conversion, ecpm_micros, price_micros, explored, propensity,
        arm, treatments
    FROM decisions ORDER BY timestamp
) AS decided ON decided.decision_id = numbered.decision_id
WHERE type = 'impression' AND (numbered.decision_id IS NULL OR shown.n IS NOT NULL)
"""


def create_views(connection: duckdb.DuckDBPyConnection, settings: Settings) -> None:
    connection.execute("CREATE SCHEMA stored")
    for dataset, schema in dataset_schemas(settings).items():
        connection.execute(f"CREATE VIEW stored.{dataset} AS {_stored(dataset, schema)}")
    attributes = settings.attributes
    ad_columns = [
        "campaign_id",
        "advertiser_id",
        "ad_extra",
        *(field.name for field in attributes.ad_fields()),
    ]
    events = _EVENTS.format(ad_columns=", ".join(f"ads.{sql_name(name)}" for name in ad_columns))
    connection.execute(f"CREATE VIEW stored.all_events AS {events}")
    create_outcome_macros(connection, settings.training)
    for name, (query, time_column, prefix) in _views(settings).items():
        columns = _shown_columns(connection.sql(query).columns, prefix)
        connection.execute(
            f"CREATE VIEW {name} AS SELECT {columns}, make_timestamp_ms({time_column}) AS time FROM ({query})"
        )
    create_spend_views(connection)
    create_performance_view(connection, settings.training)


def _views(settings: Settings) -> dict[str, tuple[str, str, str | None]]:
    """Each view's query, the column that has its time, and the prefix of its own attributes."""
    attributes, training = settings.attributes, settings.training
    impressions = _IMPRESSIONS.format(
        click_window=parse_duration(training.click_window),
        conversion_window=parse_duration(training.conversion_window),
        attributes="".join(
            f"{sql_name(f.name)}, " for f in attributes.ad_fields() + attributes.context_fields()
        ),
    )
    return {
        "events": ("FROM stored.all_events", "timestamp", CONTEXT_PREFIX),
        "ad_log": (_AD_LOG, "timestamp", AD_PREFIX),
        "ads": (_LATEST.format(log=f"({_AD_LOG})", id="ad_id"), "timestamp", AD_PREFIX),
        "campaign_log": ("FROM stored.campaigns", "timestamp", None),
        "campaigns": (_LATEST.format(log="stored.campaigns", id="campaign_id"), "timestamp", None),
        "results": (_RESULTS, "timestamp", None),
        "requests": (
            _REQUESTS.format(attributes=_asked(attributes.context_types)),
            "timestamp",
            CONTEXT_PREFIX,
        ),
        "retrievals": ("FROM stored.retrievals", "logged_at", None),
        "decisions": (_DECISIONS, "timestamp", None),
        "served_features": (_SERVED_FEATURES, "timestamp", None),
        "shadow_scores": ("FROM stored.shadow_scores", "timestamp", None),
        "dead_letters": (_DEAD_LETTERS, "logged_at", None),
        "releases": (_RELEASES, "timestamp", None),
        "impressions": (impressions, "timestamp", CONTEXT_PREFIX),
    }


def _stored(dataset: str, schema: pa.Schema) -> str:
    """Today's columns. An attribute declared after a row was written is read from the row's JSON."""
    columns = []
    for field in schema:
        column = sql_name(field.name)
        if field.metadata:
            prefix = AD_PREFIX if field.name.startswith(AD_PREFIX) else CONTEXT_PREFIX
            cell = f"({_EXTRA[prefix]} -> '$.{field.name.removeprefix(prefix)}')"
            lifted = _lifted(cell, parse_type(field.metadata[b"type"].decode()))
            column = f"coalesce({column}, {lifted}) AS {column}"
        columns.append(column)
    files = f"read_parquet('{PROTOCOL}://{dataset}/*', union_by_name = true, hive_partitioning = false"
    if dataset == "imported_ads":
        # Of two imports of one ad and time, the later holds; segments are listed in order.
        latest = "QUALIFY row_number() OVER (PARTITION BY ad_id, timestamp ORDER BY file_index DESC) = 1"
        return f"SELECT {', '.join(columns)} FROM {files}) {latest}"
    return f"SELECT {', '.join(columns)} FROM {files})"


def _lifted(cell: str, type_: AttributeType) -> str:
    return _LIFTED[type_.kind].format(cell, type_.size)


def _asked(types: Mapping[str, AttributeType]) -> str:
    cells = {name: _lifted(f"(request -> '$.attributes.{name}')", type_) for name, type_ in types.items()}
    return "".join(f"{cell} AS {sql_name(CONTEXT_PREFIX + name)}, " for name, cell in cells.items())


def _shown_columns(columns: Iterable[str], prefix: str | None) -> str:
    """The columns without `prefix`, except where the bare name is taken."""
    names = {column: column for column in columns}
    bare = {column: column.removeprefix(prefix) for column in names if prefix and column.startswith(prefix)}
    for name in _YIELDING & names.keys() & set(map(str.lower, bare.values())):
        names[name] = f"own_{name}"
    taken = {"time", *map(str.lower, names.values())}
    names |= {column: name for column, name in bare.items() if name.lower() not in taken}
    return ", ".join(f"{sql_name(column)} AS {sql_name(name)}" for column, name in names.items())
