"""Putting a model live, and going back."""

import logging
import math
from itertools import islice
from typing import Any

import msgspec

from adloom.models.interface import BASELINE, Model
from adloom.offline.features.lifecycle import ReleaseReport, release_features
from adloom.offline.training.evaluation import HeldOut, held_out
from adloom.offline.training.rows import Progress, no_progress
from adloom.offline.training.scoring import CUTOFFS, Scores
from adloom.offline.training.wiring import OWN_PREFIX
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.storage.data_dir import Storage
from adloom.storage.definitions import project_definitions
from adloom.storage.experiments import promote_trials_of
from adloom.storage.models import ModelStore
from adloom.storage.releases import Release, Releases

log = logging.getLogger(__name__)

# Two seeds of one recipe differ by about this much, so less is not "worse".
ENTROPY_TOLERANCE = 0.002


def release_model(
    settings: Settings, version: str | None = None, force: bool = False, progress: Progress = no_progress
) -> Release:
    """Put a model (by default the newest) live. If it is live already, nothing changes.

    Unless forced, its features must be released, and it must beat chance and be no worse than the live model.
    """
    storage = Storage(settings)
    store, releases = ModelStore(storage), Releases(storage)
    version = version or store.newest()
    body, live = store.release_body(version), releases.latest("model")
    if live and live.body == body:
        promote_trials_of(releases, version)
        return live
    if not force:
        check_release(settings, version, progress)
    store.keep(version)
    return publish_model(releases, body, "release", after=live)


def check_release(settings: Settings, version: str, progress: Progress = no_progress) -> None:
    """Refuse a model that no user should get unless it is forced."""
    storage = Storage(settings)
    with ModelStore(storage).noticing_removal(version):
        check_inputs(settings, version)
        _require_fit(settings, version, Releases(storage).latest("model"), progress)


def check_inputs(settings: Settings, version: str) -> None:
    """Refuse a model that would not get the features and attributes that it was trained on."""
    storage = Storage(settings)
    store, releases = ModelStore(storage), Releases(storage)
    _require_released(store.release_body(version), releases, releases.latest("model"))
    _require_attributes(settings, version)


def release_with_features(
    settings: Settings, version: str, force: bool = False, progress: Progress = no_progress
) -> ReleaseReport:
    """Release the written features and a model that was trained on them. A refused model releases neither."""
    storage = Storage(settings)
    releases = Releases(storage)
    body, live = ModelStore(storage).release_body(version), releases.latest("model")
    if not force:
        _require_attributes(settings, version)
        _require_fit(settings, version, live, progress)
    if whole_features(settings) != {graph["name"]: graph["id"] for graph in _written(body)}:
        raise AdloomError(f"the features were edited after model {version} read them; train again.")
    features = release_features(settings)
    if not force and (errors := [change.error for change in features.features if change.error]):
        raise AdloomError(f"model {version} is not live, as a feature's release failed: {errors[0]}")
    publish_model(releases, body, "release", after=live)
    return features


def whole_features(settings: Settings) -> dict[str, str]:
    """The id of each written feature. Training goes on without a broken one, but a release must not."""
    definitions = project_definitions(settings)
    if errors := [each.error for each in definitions if each.error]:
        raise AdloomError(f"--release needs every feature to compile: {errors[0]}")
    return {each.name: each.graph.id for each in definitions if each.graph}


def rollback_model(settings: Settings) -> Release:
    """Go back to the model that was live before this one. Each further call goes one further back."""
    storage = Storage(settings)
    releases = Releases(storage)
    latest, (_, *before) = releases.latest("model"), islice(releases.rollback_versions(), 2)
    if not before:
        raise AdloomError(
            "the baseline is live and nothing came before it, so there is nothing to roll back. "
            "A model that has a share or is in shadow ends with `adloom experiments stop`."
        )
    try:
        body = ModelStore(storage).release_body(before[0])
    except AdloomError as error:
        raise AdloomError(
            f"{error} To go elsewhere now, run `adloom models release VERSION --force`; "
            "`baseline` is a version too."
        ) from None
    return publish_model(releases, body, "rollback", after=latest)


def publish_model(releases: Releases, body: dict[str, Any], action: str, after: Release | None) -> Release:
    def unchanged() -> None:
        if releases.latest("model") != after:
            raise AdloomError("another model was released meanwhile; see `adloom models list` and try again.")

    published = releases.publish("model", body, action, unchanged)
    promote_trials_of(releases, body["version"])  # afterwards, so that its users never lose it
    return published


def _written(body: dict[str, Any]) -> list[dict[str, Any]]:
    return [graph for graph in body.get("features", []) if not graph["name"].startswith(OWN_PREFIX)]


def _require_released(body: dict[str, Any], releases: Releases, live: Release | None) -> None:
    served = [*releases.features().values(), *(live.body.get("features", []) if live else [])]
    ids = {graph["id"] for graph in served}
    if missing := [graph["name"] for graph in _written(body) if graph["id"] not in ids]:
        names = ", ".join(missing[:5]) + (f" and {len(missing) - 5} more" if len(missing) > 5 else "")
        raise AdloomError(
            f"model {body['version']} needs features that are not released as it saw them ({names}); "
            "run `adloom features release`, or pass --force."
        )


def _require_attributes(settings: Settings, version: str) -> None:
    store = ModelStore(Storage(settings))
    if version != BASELINE and (mismatch := store.card(version).mismatch(settings.attributes)):
        raise AdloomError(f"{mismatch}; train again, or pass --force.")


def _require_fit(settings: Settings, version: str, release: Release | None, progress: Progress) -> None:
    """It beats chance, and is no worse than the model of `release`."""
    live = release.body["version"] if release else BASELINE
    store = ModelStore(Storage(settings))
    has_followed = BASELINE not in (live, version) and store.card(live).origin.follows is not None
    with held_out(settings, [version, live], progress) as (rows, models):
        new, old = map(rows.scores, models)
        # Following leaves few rows that the live model has not learnt.
        noise = entropy_noise(rows, new, *models) if has_followed else 0
    if fault := regression(new, old, noise):
        raise AdloomError(
            f"model {version} is worse than the live model {live} on the same held-out rows ({fault}); "
            "train another, or pass --force."
        )
    if has_followed and not (card := store.card(version)).origin.follows:
        log.warning(
            "Model %s has not learnt the newest rows, as %s has, and only %s clicks could compare them. "
            "`train --follow` will catch it up.",
            *(version, live, f"{new.retrieval.clicks:,}"),
        )
        new = msgspec.convert(card.report, Scores)
    if version != BASELINE and (figure := as_by_chance(new)):
        raise AdloomError(
            f"model {version} does no better than chance on the held-out rows ({figure}); "
            "collect more events or add features, or pass --force."
        )


def entropy_noise(rows: HeldOut, scores: Scores, model: Model, other: Model) -> float:
    """Two standard errors of the gap between their normalized entropies. `scores` are the first one's."""
    if not ((ranking := scores.ranking) and ranking.log_loss and ranking.normalized_entropy):
        return 0
    gaps = rows.click_losses(model) - rows.click_losses(other)
    return 2 * float(gaps.std()) / math.sqrt(len(gaps)) * ranking.normalized_entropy / ranking.log_loss


def as_by_chance(scores: Scores) -> str | None:
    """The figure that is within two standard errors of a random order's, unless one shows real skill."""
    if (ranking := scores.ranking) and ranking.auc is not None:
        error = math.sqrt((ranking.rows + 1) / (12 * ranking.positives * (ranking.rows - ranking.positives)))
        needed = 0.5 + 2 * error
        if ranking.auc > needed:
            return None
        return f"AUC {ranking.auc:.4f}, where {ranking.positives:,} clicks need over {needed:.4f}"
    retrieval, figure = scores.retrieval, None
    for k in (k for k in reversed(CUTOFFS) if k < retrieval.ads):
        recall, chance = retrieval.recall[str(k)], k / retrieval.ads
        if recall > (needed := chance + 2 * math.sqrt(chance * (1 - chance) / retrieval.clicks)):
            return None
        figure = f"recall@{k} {recall:.4f}, where {retrieval.clicks:,} clicks need over {needed:.4f}"
    return figure


def regression(new: Scores, old: Scores, noise: float = 0) -> str | None:
    """The figure in which `new` is worse by more than chance, if any. `noise` is in normalized entropy."""
    ours, theirs = (scores.ranking.normalized_entropy if scores.ranking else None for scores in (new, old))
    if theirs is not None and ours is None:
        return "it has no ranker"
    if ours is not None and theirs is not None and not ours <= theirs + ENTROPY_TOLERANCE + noise:
        return f"normalized entropy {ours:.4f} against {theirs:.4f}"
    for k in map(str, CUTOFFS):
        recall, live = new.retrieval.recall[k], old.retrieval.recall[k]
        error = math.sqrt((recall * (1 - recall) + live * (1 - live)) / new.retrieval.clicks)
        if recall < live - 2 * error:
            return f"recall@{k} {recall:.4f} against {live:.4f}"
    return None
