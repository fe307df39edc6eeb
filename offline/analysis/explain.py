"""Explaining a past request: find its result, rebuild the state that it saw, and judge one ad in it."""

import logging
from typing import Any

import msgspec
import pyarrow.compute as pc

from adloom.offline.analysis.verdicts import Stage, Verdict, judge
from adloom.operators.answers import Stamp
from adloom.operators.pipeline import answer
from adloom.schemas.erasure.record import is_stand_in
from adloom.schemas.errors import AdloomError, quoted
from adloom.schemas.mentions import digest_of
from adloom.schemas.messages import RankedAd, ReleaseNumbers, Result
from adloom.schemas.settings import Settings
from adloom.storage.archive import Archive
from adloom.storage.data_dir import Storage
from adloom.streams.playback.rebuild import Rebuilder, checked_request

log = logging.getLogger(__name__)

_MOST_REPEATS = 8  # that are compared

ERASED_USER = Verdict("erased", "the request's user was erased, so it cannot be answered again.", {})


class Explanation(msgspec.Struct):
    """Why one request did or did not show an ad.

    `reproduced` says whether the rebuilt state gave the served ads, scores and prices again.
    """

    request_id: str
    ad_id: str
    timestamp: int
    model_version: str
    releases: ReleaseNumbers
    reproduced: bool
    stage: Stage
    reason: str
    details: dict[str, Any]
    arm: str | None = None
    treatments: list[str] = []


def explain_request(settings: Settings, request_id: str, ad_id: str) -> Explanation:
    result = find_result(Archive(Storage(settings)), request_id)
    reproduced = True
    if is_stand_in(result.user_id):
        verdict = ERASED_USER
    elif result.status != "ok":
        reason = f"no ad was scored, as the request ended as {result.status}: {result.error}"
        verdict = Verdict("unanswered", reason, {"status": result.status})
    else:
        state = Rebuilder(settings).state_at(result)
        request = checked_request(result, state.settings)
        if request.error:
            raise AdloomError(f"request {quoted(request_id)} no longer reads as it did: {request.error}")
        verdict = judge(state, request, result.timestamp, ad_id)
        (again,) = answer(state, [request], Stamp(result.timestamp))
        reproduced = _priced(again.result.ads) == _priced(result.ads)
        if not reproduced:
            log.warning("The rebuilt result differs from the served one, so this explanation is approximate.")
    return Explanation(
        request_id,
        ad_id,
        result.timestamp,
        result.model_version,
        result.releases,
        reproduced,
        *verdict,
        result.arm,
        result.treatments,
    )


def find_result(archive: Archive, request_id: str) -> Result:
    """The result of the latest request with that id. Of one that was answered twice, it is the fuller."""
    places = [
        (row["timestamp"], partition, row["offset"])
        for partition in archive.ends("results")
        for table in archive.read("results", partition, columns=["request_id", "timestamp", "offset"])
        for row in table.filter(pc.field("request_id").isin([request_id, digest_of(request_id)])).to_pylist()
    ]
    if not places:
        raise AdloomError(
            f"the archive has no result for request {quoted(request_id)}; check the id, "
            "or give a running intake a few seconds to archive it."
        )
    results = [
        archived_result(next(archive.read("results", partition, offset, offset + 1)).to_pylist()[0])
        for _, partition, offset in sorted(places, reverse=True)[:_MOST_REPEATS]
    ]
    repeats = (each for each in results if each.request == results[0].request)
    result = min(repeats, key=lambda each: (each.status != "ok", each.degraded))
    if len(places) > 1:
        which = "the latest" if result is results[0] else "the one that a later repeat fell short of"
        log.warning("Request %s has %d results; this is %s.", quoted(request_id), len(places), which)
    return result


def archived_result(row: dict[str, Any]) -> Result:
    row["request"] = msgspec.json.decode(row["request"])
    row |= {name: row.get(name) or [] for name in ("failed_features", "warnings", "treatments")}
    row["degraded"] = bool(row.get("degraded"))
    row["releases"] = {kind: number or 0 for kind, number in row["releases"].items()}
    row["ads"] = [ad | {"features": None} for ad in row["ads"]]
    return msgspec.convert(row, Result)


def _priced(ads: list[RankedAd]) -> list[RankedAd]:
    """Less the features, and the decision ids and their addresses, since the key may have changed since."""
    unsigned = {"decision_id": "", "impression_url": None, "click_url": None, "features": None}
    return [msgspec.structs.replace(ad, **unsigned) for ad in ads]
