"""Explaining an ad: the stages that dropped it over recent requests, and the bid that would have won half."""

from collections import Counter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.kernels.hashing import hash_strings
from adloom.offline.analysis.explain import ERASED_USER, archived_result
from adloom.offline.analysis.periods import parse_since
from adloom.offline.analysis.verdicts import ELIGIBLE_STAGES, STAGES, Stage, Verdict, judge
from adloom.schemas.erasure.record import is_stand_in
from adloom.schemas.errors import AdloomError, UsageError, quoted
from adloom.schemas.messages import Result
from adloom.schemas.settings import Settings
from adloom.storage.archive import Archive
from adloom.storage.data_dir import Storage
from adloom.streams.playback.rebuild import Rebuilder, checked_request, shard_for


class AdExplanation(msgspec.Struct):
    """What became of one ad in a sample of the requests that were answered from `since` to `until`."""

    ad_id: str
    since: int
    until: int
    requests: int
    sampled: int
    stages: dict[Stage, int]
    examples: dict[Stage, dict[str, str]]  # the newest request of each stage, with its reason
    eligible: int  # of those sampled
    bid_micros: int | None
    winning_bid_micros: int | None  # for half of the requests in which it was eligible


def explain_ad(settings: Settings, ad_id: str, since: str = "1d", sample: int = 1000) -> AdExplanation:
    """`since` is a time, or a duration back from the newest result."""
    if sample < 1:
        raise UsageError("--sample must be at least 1.")
    times, results = _recent(Archive(Storage(settings)), since, sample)
    rebuilder, verdicts = Rebuilder(settings), [ERASED_USER] * len(results)
    for place, result in sorted(enumerate(results), key=lambda each: shard_for(each[1], settings)):
        if not is_stand_in(result.user_id):
            state = rebuilder.state_at(result)
            request = checked_request(result, state.settings)
            if request.error:  # an earlier release was more lenient
                verdicts[place] = Verdict("unanswered", f"it no longer reads as it did: {request.error}", {})
            else:
                verdicts[place] = judge(state, request, result.timestamp, ad_id)
    counts = Counter(verdict.stage for verdict in verdicts)
    if set(counts) - {"erased", "unanswered"} == {"unknown"}:
        raise AdloomError(f"no worker held the ad {quoted(ad_id)} in those requests; check the id.")
    examples = {
        verdict.stage: {"request_id": result.request_id, "reason": verdict.reason}
        for result, verdict in zip(results, verdicts, strict=True)
    }
    eligible = [verdict.details for verdict in verdicts if verdict.stage in ELIGIBLE_STAGES]
    return AdExplanation(
        ad_id,
        int(times.min()),
        int(times.max()),
        len(times),
        len(results),
        {stage: counts[stage] for stage in STAGES if stage in counts},
        examples,
        len(eligible),
        eligible[-1]["bid_micros"] if eligible else None,
        _winning_half(eligible),
    )


def _winning_half(eligible: list[dict[str, Any]]) -> int | None:
    bids = sorted(bid for details in eligible if (bid := details["winning_bid_micros"]) is not None)
    half = -(-len(eligible) // 2)
    return bids[half - 1] if 0 < half <= len(bids) else None


def _recent(archive: Archive, since: str, sample: int) -> tuple[np.ndarray, list[Result]]:
    """The times of the period's results that were scored, and some of those in order, chosen by their ids."""
    start, span = parse_since(since)
    places: list[pa.Table] = []
    for partition in archive.ends("results"):
        for table in archive.read(
            "results", partition, columns=["request_id", "timestamp", "status", "offset"]
        ):
            table = table.filter((pc.field("status") == "ok") & (pc.field("timestamp") >= start))
            if len(table):
                start = max(start, pc.max(table["timestamp"]).as_py() + 1 - span)
                lots, partitions = hash_strings(table["request_id"]), np.full(len(table), partition)
                columns = {name: table[name] for name in ("timestamp", "offset")}
                places.append(pa.table({"lot": lots, "partition": partitions, **columns}))
    if not places:
        raise AdloomError("the archive has no answered request in that period; widen --since.")
    period = pa.concat_tables(places).filter(pc.field("timestamp") >= start)
    chosen = period.sort_by("lot")[:sample]
    results: list[Result] = []
    for partition in chosen["partition"].unique().to_pylist():
        offsets = chosen.filter(pc.field("partition") == partition)["offset"]
        for table in archive.read("results", partition, pc.min(offsets).as_py(), pc.max(offsets).as_py() + 1):
            results += map(
                archived_result, table.filter(pc.is_in(table["offset"], offsets.combine_chunks())).to_pylist()
            )
    return period["timestamp"].to_numpy(), sorted(results, key=lambda result: result.timestamp)
