"""Taking erased users out of feature state, with the history that editing alone cannot do without."""

from collections.abc import Callable

from adloom.operators.features.engine import FeatureEngine
from adloom.operators.features.erasure import GroupKeys, KeySearch
from adloom.operators.tasks import Task, elsewhere
from adloom.schemas.codecs.log import CATALOG
from adloom.schemas.erasure.users import ErasedUsers
from adloom.storage.history import History

# Folds into an empty engine just the events that the one being purged has, by the step in which it ends.
Refold = Callable[[FeatureEngine], Task[None]]


def purging(
    features: FeatureEngine,
    erased: ErasedUsers,
    clean_of: int,
    history: History,
    refold: Refold | None = None,
) -> Task[None]:
    """Purge state that is clean of so many erasures already. With no `refold`, a backfill must follow."""
    since = yield from elsewhere(history.retained_since)
    fresh, search = features.entangled(since, erased.words_after(clean_of))
    found = (yield from elsewhere(_search, search, history)) if search else {}
    if fresh and refold:
        yield from refold(fresh)
        features.take_over(fresh)
    elif fresh:
        features.drop_stores_of(fresh)
    yield from features.erasing(erased, found)


def _search(search: KeySearch, history: History) -> GroupKeys:
    search.see(history.segments.ads(history.attributes))
    for batch in history.read(CATALOG):
        if batch.kind == "ads":
            search.see(batch.table)
    for batch in history.events() if search.needs_events else ():
        search.see(batch.table)
    return search.found()
