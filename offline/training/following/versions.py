"""Which model to go on from, and which old ones nothing needs."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from adloom.models.interface import BASELINE
from adloom.schemas.errors import AdloomError
from adloom.storage.experiments import running_trials, versions_tried
from adloom.storage.models import Card, ModelStore
from adloom.storage.releases import Release, Releases

ROLLBACKS = 3  # models before the live one that stay, however old


def cards_of(store: ModelStore) -> Iterator[Card]:
    """Newest first, less the damaged."""
    for version in reversed(store.versions()):
        with suppress(AdloomError):
            yield store.card(version)


def head(store: ModelStore, release: Release | None) -> Card | None:
    """The live model, or the latest to follow from it since its release. Under the baseline, the newest."""
    cards = cards_of(store)
    if release is None or (live := release.body["version"]) == BASELINE:
        return next(cards, None)
    heirs = (card for card in cards if card.origin.follows == live and card.trained_at >= release.timestamp)
    return next(heirs, None) or store.card(live)


def reason_to_hold(releases: Releases) -> str | None:
    """Why no model is released by itself now, if there is a reason."""
    if (latest := releases.latest("model")) and (
        latest.action == "rollback" or latest.body["version"] == BASELINE
    ):
        return "a model was rolled back; release a newer one by hand to let releases go on"
    if names := [trial.name for trial in running_trials(releases) if trial.model and trial.share]:
        return f"it would change the control of experiment {names[0]}"
    return None


def unneeded(store: ModelStore, releases: Releases, latest: str, since: int) -> list[str]:
    """Those that following made before `since`, that were not live after it, and that nothing else names."""
    needed = {latest, *versions_tried(releases), *islice(releases.rollback_versions(), ROLLBACKS + 1)}
    for release in releases.newest_first("model"):
        needed.add(release.body["version"])
        if release.timestamp < since:
            break
    old = (card for card in cards_of(store) if card.origin.follows and card.trained_at < since)
    return [card.version for card in old if card.version not in needed]
