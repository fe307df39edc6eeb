"""Which model to go on from, and which old ones nothing needs."""

from contextlib import suppress
from itertools import pairwise

from adloom.models.interface import BASELINE
from adloom.schemas.errors import AdloomError
from adloom.storage.experiments import running_trials, versions_tried
from adloom.storage.models import Card, ModelStore
from adloom.storage.releases import Releases

ROLLBACKS = 3  # models before the live one that stay, however old


def cards_of(store: ModelStore) -> dict[str, Card]:
    """Oldest first, less the damaged."""
    cards = {}
    for version in store.versions():
        with suppress(AdloomError):
            cards[version] = store.card(version)
    return cards


def head(cards: dict[str, Card], live: str) -> Card | None:
    """The latest that has followed from the live model, or that model. Under the baseline, the newest."""
    if live == BASELINE:
        return next(reversed(cards.values()), None)
    return next(
        (card for card in reversed(cards.values()) if live in (card.version, card.origin.follows)), None
    )


def reason_to_hold(releases: Releases) -> str | None:
    """Why no model is released by itself now, if there is a reason."""
    if (latest := releases.latest("model")) and (
        latest.action == "rollback" or latest.body["version"] == BASELINE
    ):
        return "a model was rolled back; `adloom models release` lets releases go on"
    if names := [trial.name for trial in running_trials(releases) if trial.model and trial.share]:
        return f"it would change the control of experiment {names[0]}"
    return None


def unneeded(cards: dict[str, Card], releases: Releases, latest: str, since: int) -> list[str]:
    """Those made by following that were not live after `since`, and that no rollback or experiment names."""
    history = releases.history("model")
    needed = {latest, *versions_tried(releases), *releases.model_stack()[-ROLLBACKS - 1 :]}
    needed |= {one.body["version"] for one, following in pairwise(history) if following.timestamp >= since}
    return [version for version, card in cards.items() if card.origin.follows and version not in needed]
