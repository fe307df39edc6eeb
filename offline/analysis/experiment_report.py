"""What an experiment's arms did, or how well a shadow predicted, from the archive."""

from collections.abc import Iterator
from typing import Any

import duckdb
import numpy as np
from msgspec import Struct

from adloom.models.training.metrics import auc, log_loss, log_losses
from adloom.offline.analysis.intervals import Difference, Users, differences, ratio, split_p_value
from adloom.offline.analysis.sql import connect
from adloom.schemas.errors import UsageError
from adloom.schemas.settings import Settings
from adloom.storage.cursors import END
from adloom.storage.data_dir import Storage
from adloom.storage.experiments import Experiment, Phase, find_experiment
from adloom.storage.releases import Releases

_SPLIT_LEVEL = 0.001  # a report is read many times, and a false alarm throws its experiment away
_SHARED_BUDGETS = (
    "The arms share budgets: what one spends, the other cannot. Where budgets bind or are paced, a gain in "
    "revenue or clicks may be taken from the other arm, and not last once everybody has the treatment."
)
_SHOWN_ONLY = (
    "The shadow's ranker scored the ads that the live model chose. That says nothing of its retriever, or of "
    "the ads that it would choose; `adloom models release VERSION --share` does."
)

# A request that was answered twice counts once, with the outcomes of both of its results.
_ANSWERED = """
CREATE TEMP TABLE answered AS
SELECT request_id, user_id, coalesce(list_contains(treatments, $name), false) AS treated, releases,
    list_transform(ads, lambda ad: ad.decision_id) AS decision_ids
FROM results
WHERE status = 'ok' AND releases.experiments >= $first AND releases.experiments < $end
    AND (request ->> '$.test') IS DISTINCT FROM 'true'
"""
_USERS = """
WITH decided AS (SELECT DISTINCT user_id, treated, unnest(decision_ids) AS decision_id FROM answered),
shown AS (
    SELECT decided.user_id, treated, count(*) AS impressions, count_if(clicked) AS clicks,
        count_if(converted) AS conversions
    FROM decided JOIN impressions USING (decision_id) GROUP BY ALL
),
paid AS (
    SELECT decided.user_id, treated, sum(billed_micros) AS revenue_micros,
        sum(charged_micros) AS charged_micros
    FROM decided JOIN charges USING (decision_id) GROUP BY ALL
)
SELECT treated, coalesce(COLUMNS(* EXCLUDE (user_id, treated)), 0)::DOUBLE
FROM (
    FROM (
        SELECT user_id, treated, count(DISTINCT request_id) AS requests
        FROM answered WHERE user_id IS NOT NULL GROUP BY ALL
    )
    LEFT JOIN shown USING (user_id, treated) LEFT JOIN paid USING (user_id, treated)
)
"""
_BACKGROUND = """
SELECT count(DISTINCT request_id) FILTER (user_id IS NULL),
    count(DISTINCT releases.model), count(DISTINCT releases.settings)
FROM answered
"""
# Users are numbered. An ad of a request with no user stands alone with that request's others.
_SCORED = """
SELECT dense_rank() OVER (ORDER BY user_id, if(user_id IS NULL, request_id, NULL)) - 1 AS unit,
    clicked, shown.p_click AS live, scores.p_click::DOUBLE AS shadow, shown.model_version
FROM impressions AS shown JOIN (
    SELECT DISTINCT ON (request_id, timestamp, ad_id)
        request_id, timestamp AS decided_at, ad_id, p_click
    FROM shadow_scores WHERE release = $release
) AS scores USING (request_id, decided_at, ad_id)
"""
_SHOWN = "SELECT count(*) FROM impressions WHERE decided_at >= $since AND decided_at < $until"


class ArmTotals(Struct):
    """One arm's sums, and its figures. Revenue is what can be billed of what was charged."""

    users: int
    requests: int
    impressions: int
    clicks: int
    conversions: int
    revenue_micros: int
    charged_micros: int
    click_rate: float | None
    conversions_per_request: float | None
    revenue_micros_per_request: float | None


class UserSplit(Struct):
    """The share of the users that was asked for, and the share of those seen that had the treatment."""

    asked: float
    found: float | None
    p_value: float
    ok: bool


class ExperimentReport(Struct):
    """One phase of an experiment, counted from 1."""

    experiment: Experiment
    phase: int
    arms: dict[str, ArmTotals]
    differences: dict[str, Difference]
    split: UserSplit
    requests_without_user: int
    warnings: list[str]
    notes: list[str]


class Predictions(Struct):
    """One side's click probabilities. `calibration` is predicted over observed clicks."""

    models: list[str]
    log_loss: float | None = None
    auc: float | None = None
    calibration: float | None = None


class LossDifference(Struct):
    """The shadow's log loss minus the live model's, with its 95% interval. Below 0 is better."""

    difference: float | None = None
    low: float | None = None
    high: float | None = None


class ShadowReport(Struct):
    """A shadow and the live model, on the `scored` of the `impressions` of its time."""

    experiment: Experiment
    impressions: int
    scored: int
    clicks: int
    live: Predictions
    shadow: Predictions
    log_loss: LossDifference
    warnings: list[str]
    notes: list[str]


def report_experiment(
    settings: Settings, name: str | None = None, phase: int | None = None, live: bool = False
) -> ExperimentReport | ShadowReport:
    """A change of share begins a phase. By default the report is of the latest one that has requests.

    `live` adds what Kafka holds that is not archived yet.
    """
    experiment = find_experiment(Releases(Storage(settings)), name)
    if phase is not None and not 1 <= phase <= len(experiment.phases):
        raise UsageError(f"{experiment.name} has no phase {phase}; its last is {len(experiment.phases)}.")
    with connect(settings, live) as connection:
        if experiment.kind == "shadow":
            return _shadow_report(connection, experiment)
        phase = phase or _latest_phase(connection, experiment.phases)
        return _arms_report(connection, experiment, phase)


def _latest_phase(connection: duckdb.DuckDBPyConnection, phases: list[Phase]) -> int:
    query = "SELECT DISTINCT releases.experiments FROM results WHERE status = 'ok' AND arm IS NOT NULL"
    seen = [number for (number,) in connection.sql(query).fetchall()] if len(phases) > 1 else []
    used = (at for at, each in enumerate(phases, 1) if any(each.first <= n < (each.end or END) for n in seen))
    return max(used, default=len(phases))


def _arms_report(
    connection: duckdb.DuckDBPyConnection, experiment: Experiment, number: int
) -> ExperimentReport:
    phase = experiment.phases[number - 1]
    connection.execute(_ANSWERED, {"name": experiment.name, "first": phase.first, "end": phase.end or END})
    columns = {name: np.asarray(column) for name, column in connection.sql(_USERS).fetchnumpy().items()}
    treated = columns.pop("treated")
    control, treatment = (
        {name: sums[rows] for name, sums in columns.items()} for rows in (~treated, treated)
    )
    changes = differences(control, treatment)
    arms = {
        "control": _totals(control, "control", changes),
        "treatment": _totals(treatment, "treatment", changes),
    }
    asked = phase.share or 0
    p_value = split_p_value(arms["control"].users, arms["treatment"].users, asked)
    split = UserSplit(
        asked, float(treated.mean()) if len(treated) else None, p_value, p_value >= _SPLIT_LEVEL
    )
    ((anonymous, models, settings),) = connection.sql(_BACKGROUND).fetchall()
    report = ExperimentReport(experiment, number, arms, changes, split, anonymous, [], [_SHARED_BUDGETS])
    report.warnings += _warnings(report)
    report.notes += _notes(report, models, settings)
    return report


def _totals(users: Users, arm: str, changes: dict[str, Difference]) -> ArmTotals:
    sums: dict[str, Any] = {name: round(float(column.sum())) for name, column in users.items()}
    figures = {name: getattr(change, arm) for name, change in changes.items()}
    return ArmTotals(users=len(users["requests"]), **sums, **figures)


def _warnings(report: ExperimentReport) -> Iterator[str]:
    split, arms = report.split, report.arms.values()
    if split.found is None:
        yield "No request of a user under this experiment is archived yet."
        return
    if not split.ok:
        yield (
            f"The split is not the one asked for: {split.found:.1%} of {sum(arm.users for arm in arms):,} "
            f"users had the treatment, not {split.asked:.1%} (p = {split.p_value:.1g}). Do not trust these "
            "figures until you know why: look for requests that expired or failed in one arm, and for "
            "callers that drop or renew a user's id by what they were shown."
        )
    if not any(arm.impressions for arm in arms):
        yield "No impression names a decision of this experiment; send each with its decision_id."
    elif few := [name for name, change in report.differences.items() if change.too_few]:
        yield f"Too few users have an outcome for a verdict on {', '.join(few)}, or to trust an interval."


def _notes(report: ExperimentReport, models: int, settings: int) -> Iterator[str]:
    if len(phases := report.experiment.phases) > 1:
        yield (
            f"This is phase {report.phase} of {len(phases)}, each with its own share. Pooling them would "
            "confuse the treatment with the time; --phase picks another."
        )
    if models > 1:
        whose = "the control's" if report.experiment.model else "both arms'"
        yield f"The live model changed meanwhile, so {whose} figures are of {models} releases."
    if settings > 1:
        yield f"Workers ran with {settings} versions of adloom.toml's settings meanwhile."
    if report.requests_without_user:
        yield f"{report.requests_without_user:,} requests had no user, got the control and are left out."


def _shadow_report(connection: duckdb.DuckDBPyConnection, experiment: Experiment) -> ShadowReport:
    rows = connection.sql(_SCORED, params={"release": experiment.phases[0].first}).to_arrow_table()
    period = {"since": experiment.started_at, "until": experiment.ended_at or END}
    ((shown,),) = connection.execute(_SHOWN, period).fetchall()
    units, clicked, ours, theirs = (rows[name].to_numpy() for name in ("unit", "clicked", "shadow", "live"))
    live = _predictions(sorted(rows["model_version"].unique().to_pylist()), theirs, clicked)
    shadow = _predictions([experiment.model or ""], ours, clicked)
    change, warnings = LossDifference(), []
    gaps = log_losses(ours, clicked) - log_losses(theirs, clicked)
    if estimate := ratio(np.bincount(units, gaps), np.bincount(units)):
        change = LossDifference(estimate.value, *estimate.interval())
    if not len(rows):
        warnings.append("No ad that the shadow scored has an archived impression yet.")
    elif 2 * len(rows) < shown:
        warnings.append(
            f"The shadow scored only {len(rows) / shown:.0%} of the ads shown, and so mostly those of quiet "
            "times. It runs when a worker is idle: add workers for more."
        )
    counts = max(shown, len(rows)), len(rows), int(clicked.sum())
    return ShadowReport(experiment, *counts, live, shadow, change, warnings, [_SHOWN_ONLY])


def _predictions(models: list[str], p_click: np.ndarray, clicked: np.ndarray) -> Predictions:
    clicks = int(clicked.sum())
    return Predictions(
        models,
        log_loss(p_click, clicked) if len(clicked) else None,
        auc(p_click, clicked) if 0 < clicks < len(clicked) else None,
        float(p_click.sum()) / clicks if clicks else None,
    )
