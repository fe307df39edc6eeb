"""Verification of the feature values that workers served, against those computed again from the archive."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from adloom.offline.features.point_in_time import features_at
from adloom.offline.sorting import sorted_tables
from adloom.operators.features.graph import Graph
from adloom.operators.features.scopes import Scope, scopes
from adloom.schemas.attributes import CANDIDATE_PREFIX, CONTEXT_PREFIX, FEATURE_PREFIX
from adloom.schemas.erasure.record import NAMED_ERASED, is_stand_in
from adloom.schemas.errors import AdloomError
from adloom.schemas.mentions import STAND_IN
from adloom.schemas.messages import Positions, ReleaseNumbers
from adloom.schemas.requests import check_request
from adloom.schemas.settings import Settings
from adloom.schemas.tables import POSITIONS_TYPE, RESULT_SCHEMA, conform, query_schema
from adloom.storage.archive import Archive
from adloom.storage.cursors import END
from adloom.storage.data_dir import Storage
from adloom.storage.experiments import trials_at
from adloom.storage.positions import is_within
from adloom.storage.releases import Releases

# Partitions interleave differently in each fold, which moves the last bits of a float sum.
TOLERANCE = 1e-9

_SERVED_BATCH = 2048
_PURGE_MS = 3_600_000  # from an erasure until workers have folded again what holds user ids
_SERVED = pa.schema(
    {
        "positions": POSITIONS_TYPE,
        "request_id": pa.string(),
        "releases": RESULT_SCHEMA.field("releases").type,
        "failed": pa.list_(pa.string()),
        "served": pa.string(),
        "names_erased": pa.bool_(),  # the request had an erased user's id in its context
    }
)


class Mismatch(Struct):
    """A served value that differs from the one computed again."""

    request_id: str
    ad_id: str
    served: Any
    recomputed: Any


class FeatureCheck(Struct):
    """One feature's counts. `failed` values were served as null by a failed node, and are not compared.

    `erased` values differ since they were made of the id of a user who was erased later.
    """

    name: str
    checked: int = 0
    mismatches: int = 0
    failed: int = 0
    example: Mismatch | None = None
    erased: int = 0


class VerifyReport(Struct):
    """A verification's counts, in all and by feature."""

    requests: int = 0
    pending: int = 0  # requests that saw more of the log than is archived yet
    mismatches: int = 0
    features: list[FeatureCheck] = []
    erased: int = 0  # requests whose users were erased, with their values


def verify_features(
    settings: Settings, since: int = 0, progress: Callable[[int], None] | None = None
) -> VerifyReport:
    """Recompute every value logged since then, at the positions and with the versions that served it."""
    storage, report = Storage(settings), VerifyReport()
    archive, releases = Archive(storage), Releases(storage)
    _require_whole_log(archive)
    # The archive grows meanwhile, and both passes must read the same rows.
    ends = archive.ends("served_features")

    def served(columns: list[str] | None = None) -> Iterator[pa.Table]:
        for partition, end in ends.items():
            for table in archive.read("served_features", partition, end=end, columns=columns):
                yield table.filter(pc.field("timestamp") >= since)

    logged: dict[ReleaseNumbers, set[str]] = defaultdict(set)
    for table in served(["timestamp", "releases", "ads"]):
        first_ads = pc.list_slice(table["ads"], 0, 1).to_pylist()
        for numbers, ads in zip(table["releases"].to_pylist(), first_ads, strict=True):
            logged[_numbers(numbers)].update(*(msgspec.json.decode(ad["features"] or "{}") for ad in ads))
    named = {numbers: _named_graphs(releases, numbers, names) for numbers, names in logged.items()}
    graphs = {g.id: replace(g, name=g.id) for graphs in named.values() for g in graphs.values()}
    queries = _queries(settings, sorted_tables(served(), "timestamp"), archive.positions(), report)
    checks: dict[str, FeatureCheck] = {}
    erased = archive.erasures.read()
    erased_at = max(each.time for each in erased.erasures) + _PURGE_MS if erased else 0
    of_users = {id_ for id_, graph in graphs.items() if Scope.MIXED in scopes([graph]).values()}
    for table in features_at(settings, list(graphs.values()), queries, fill_ads=True):
        for row in table.to_pylist():
            _compare(
                row,
                named[_numbers(row["releases"])],
                checks,
                of_users if row["timestamp"] < erased_at else (),
            )
        if progress:
            progress(report.requests)
    report.features = [checks[name] for name in sorted(checks)]
    report.mismatches = sum(check.mismatches for check in report.features)
    return report


def agree(left: Any, right: Any) -> bool:
    """Whether two values of a feature are the same. JSON has null where a float is not finite."""
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(agree, left, right))
    left, right = (None if isinstance(v, float) and not math.isfinite(v) else v for v in (left, right))
    if isinstance(left, float) and isinstance(right, float):
        return math.isclose(left, right, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return bool(left == right)


def _require_whole_log(archive: Archive) -> None:
    for partition in archive.partitions("events"):
        if start := archive.files("events", partition)[0].start:
            raise AdloomError(
                f"events before offset {start} of partition {partition} have expired from the archive, so "
                "served values cannot be recomputed; verify needs a retention that keeps all events."
            )


def _numbers(releases: dict[str, int]) -> ReleaseNumbers:
    return ReleaseNumbers(
        releases["features"], releases["model"], experiments=releases.get("experiments") or 0
    )


def _named_graphs(releases: Releases, numbers: ReleaseNumbers, names: set[str]) -> dict[str, Graph]:
    """What each name meant to a worker with these releases. `NAME@ID` is any other version."""
    pinned = releases.get("model", numbers.model).body.get("features", []) if numbers.model else []
    for trial in trials_at(releases, "experiments", numbers.experiments).running:
        pinned = [*(trial.model or {}).get("features", []), *pinned]  # the live model's keep their names
    released = [each.graph for held in releases.feature_versions(numbers.features).values() for each in held]
    known = {f"{graph['name']}@{graph['id'][:8]}": graph for graph in (*released, *pinned)}
    known |= {graph["name"]: graph for graph in pinned} | releases.features(numbers.features)
    return {name: Graph.from_json(known[name]) for name in names & known.keys()}


def _queries(
    settings: Settings, results: Iterator[pa.Table], archived: Positions, report: VerifyReport
) -> Iterator[pa.Table]:
    """A query for each ad of each result."""
    schema = pa.schema([*query_schema(settings.attributes), *_SERVED])
    for table in results:
        for batch in conform(table, RESULT_SCHEMA).to_batches(_SERVED_BATCH):
            queries: list[dict[str, Any]] = []
            for result in batch.to_pylist():
                if is_stand_in(result["user_id"]):
                    report.erased += 1
                elif is_within(msgspec.convert(result["positions"], Positions), archived):
                    report.requests += 1
                    queries += _result_queries(result, settings)
                else:
                    report.pending += 1
            yield pa.Table.from_pylist(queries, schema)


def _result_queries(result: dict[str, Any], settings: Settings) -> Iterator[dict[str, Any]]:
    request = check_request(msgspec.json.decode(result["request"]), "", settings.attributes, END)
    query = {CONTEXT_PREFIX + name: value for name, value in request.attributes.items()}
    query |= {name: result[name] for name in ("timestamp", "user_id", "positions", "request_id", "releases")}
    query |= {"query": request.query, "failed": result["failed_features"] or []}
    query["user_id"] = None if result["degraded"] else result["user_id"]
    query["names_erased"] = NAMED_ERASED in (result["warnings"] or ())
    for ad in result["ads"]:
        said = (request.candidate_attributes or {}).get(ad["ad_id"], {})
        own = {CANDIDATE_PREFIX + name: value for name, value in said.items()}
        yield query | own | {"ad_id": ad["ad_id"], "served": ad["features"]}


def _compare(
    row: dict[str, Any], named: dict[str, Graph], checks: dict[str, FeatureCheck], of_erased: Container[str]
) -> None:
    for name, served in msgspec.json.decode(row["served"] or "{}").items():
        check = checks.get(name) or checks.setdefault(name, FeatureCheck(name))
        if name in row["failed"]:
            check.failed += 1
            continue
        check.checked += 1
        recomputed = row[FEATURE_PREFIX + named[name].id] if name in named else None
        if name in named and agree(served, recomputed):
            continue
        has_stand_in = STAND_IN in repr((served, recomputed))  # of an id in an attribute or an event's id
        if name in named and (named[name].id in of_erased or row["names_erased"] or has_stand_in):
            check.erased += 1
        else:
            check.mismatches += 1
            check.example = check.example or Mismatch(row["request_id"], row["ad_id"], served, recomputed)
