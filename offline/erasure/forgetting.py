"""`adloom forget`: put users on the list, and then take everybody on it out of every stored file.

The list comes first, and from then on no reader uses them and no writer stores them. Each file is replaced
whole under its own name, so a run that is killed leaves nothing but the rest of its work.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from adloom.offline.erasure.receipt import ErasureReceipt
from adloom.offline.erasure.remnants import remnants
from adloom.offline.erasure.snapshots import scrub_snapshot
from adloom.offline.erasure.vocabularies import scrub_vocabulary
from adloom.offline.importing.refused import REFUSED, scrub_refused
from adloom.operators.baseline import Baseline
from adloom.operators.features.graph import Graph, ancestry
from adloom.operators.features.scopes import Scope, gives_user_ids, scope_of
from adloom.schemas.attributes import CONTEXT_PREFIX
from adloom.schemas.decisions import Signer
from adloom.schemas.erasure.users import new_erasure
from adloom.schemas.errors import AdloomError, UsageError, quoted
from adloom.schemas.messages import MAX_ID_LENGTH
from adloom.schemas.settings import Settings
from adloom.schemas.settings.load import SETTINGS_FILE
from adloom.schemas.words import source_of
from adloom.storage import shadow_scores
from adloom.storage.archive import DATASETS
from adloom.storage.archive.archive import CATALOG_DATASETS
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.definitions import written_features
from adloom.storage.erasures import ErasureList, note_finished
from adloom.storage.history import History
from adloom.storage.models import ModelStore
from adloom.storage.releases import Releases
from adloom.storage.snapshots import snapshot_paths

# progress(completed, total)
OnFile = Callable[[int, int], None]
_Work = tuple[str, str, Callable[[], bool]]  # a place, a path there, and what scrubs it

_IDLE_DRAFT_S = 5
_PASSES = 3

log = logging.getLogger(__name__)


def forget(
    settings: Settings, user_ids: Iterable[str | int] = (), progress: OnFile = lambda completed, total: None
) -> ErasureReceipt:
    """Erase the users, with or without a broker. With none, go over the files again for the list."""
    if isinstance(user_ids, str):
        raise UsageError("give the user ids as a list.")
    ids, now, storage = list(dict.fromkeys(map(_checked, user_ids))), now_ms(), Storage(settings)
    history = History(storage, settings.attributes, ErasureList(storage, Signer.from_settings(settings)))
    _check_project(settings, history)
    graphs, before = _known_features(settings, storage), history.erasures.read()
    if new := [id_ for id_ in ids if not (before and id_ in before)]:
        holders = {graph.name for graph in graphs if gives_user_ids(graph)}
        history.erasures.add(new_erasure(new, now, _counted_context(graphs), holders))
    if (erased := history.erasures.read()) is None:
        raise UsageError("nobody has been erased in this data_dir; give the ids of the users to forget.")
    history.erasures.delete_old_keys(now)

    drafts = storage.drafts()
    rewritten, problems = _scrub_all(partial(_files, settings, history, graphs, ids), progress)
    _delete_drafts(storage, drafts)
    if not problems:
        note_finished(storage, erased.count)
    erasures = [erased.erasure_of(id_) for id_ in ids] or erased.erasures
    remains = list(remnants(settings, history, graphs, erasures, now, has_ids=bool(ids)))
    return ErasureReceipt(now, storage.root, len(ids), len(ids) - len(new), rewritten, remains, problems)


def _checked(user_id: str | int) -> str:
    id_ = str(user_id)
    if not 0 < len(id_) <= MAX_ID_LENGTH or id_ != id_.encode(errors="replace").decode():
        raise UsageError(f"{quoted(id_)} is not a user id, which is text of 1 to {MAX_ID_LENGTH} characters.")
    return id_


def _check_project(settings: Settings, history: History) -> None:
    """A receipt from the wrong folder would pass for an erasure."""
    storage = history.storage
    if history.archive.identity() or any(map(storage.list, ("releases", "imports", "archive"))):
        return
    if not settings.path(SETTINGS_FILE).exists():
        raise UsageError(
            f"{storage.root} is empty and there is no {SETTINGS_FILE}; name the project with -C."
        )
    log.warning("%s is empty; check that it is the pipeline's data_dir.", storage.root)


def _known_features(settings: Settings, storage: Storage) -> list[Graph]:
    """Every feature that a snapshot or a result can have, or that is about to be released."""
    store, versions = ModelStore(storage), Releases(storage).feature_versions()
    stored = [each.graph for held in versions.values() for each in held]
    for version in store.versions():
        with suppress(AdloomError):  # a damaged model is reported with its file
            stored += store.card(version).config["features"]
    graphs = [Baseline().graph, *map(Graph.from_json, stored)]
    with suppress(AdloomError):  # no erasure waits for a features file to be mended
        graphs += written_features(settings)
    return list({(graph.name, graph.id): graph for graph in graphs}.values())


def _counted_context(graphs: Sequence[Graph]) -> set[str]:
    """The columns of context without which everybody's counts would change when they are folded again."""
    nodes = {node.id: node for graph in graphs for node in graph.nodes}
    shared = [
        id_ for id_, node in nodes.items() if node.op == "state" and scope_of(node, nodes) is not Scope.USER
    ]
    columns = {source_of(node.params[0]) for node in ancestry(shared, nodes) if node.op == "input"}
    return {name for name in columns if name.startswith(CONTEXT_PREFIX) or name == "query"}


def _files(settings: Settings, history: History, graphs: list[Graph], ids: list[str]) -> Iterator[_Work]:
    storage, archive, segments = history.storage, history.archive, history.segments
    # First, since any later run can do the rest, but this takes the ids themselves.
    for version in (store := ModelStore(storage)).versions():
        yield "model vocabularies", f"models/{version}", partial(scrub_vocabulary, store, version, ids)
    for dataset in (dataset for dataset in DATASETS if dataset not in CATALOG_DATASETS):
        for file in archive.all_files(dataset):
            yield dataset.replace("_", " "), file.path, partial(archive.scrub, file)
    for path in storage.list(shadow_scores.FOLDER):
        yield "shadow scores", path, partial(shadow_scores.scrub_scores, storage, path, history.erasures)
    for path in segments.event_files():
        yield "imports", path, partial(segments.scrub, path)
    for path in storage.list(REFUSED):
        yield "refused rows", path, partial(scrub_refused, storage, path, history.erasures)
    for path in snapshot_paths(storage):
        yield "snapshots", path, partial(scrub_snapshot, settings, history, graphs, path)
    for path in storage.list("checkpoints"):
        yield "training checkpoints", path, partial(_delete, storage, path)


def _scrub_all(files: Callable[[], Iterable[_Work]], progress: OnFile) -> tuple[dict[str, int], list[str]]:
    """Later passes take the files that came meanwhile, whose writer may have been killed before it looked."""
    rewritten, problems, done = dict[str, int](), list[str](), set[str]()
    for _ in range(_PASSES):
        works = [work for work in files() if work[1] not in done]
        total = len(done) + len(works)
        for place, path, scrub in works:
            try:
                rewritten[place] = rewritten.get(place, 0) + scrub()
            except AdloomError as error:
                problems.append(str(error))
            except OSError as error:
                problems.append(f"{path} in data_dir cannot be rewritten ({error}).")
            done.add(path)
            progress(len(done), total)
    return rewritten, problems


def _delete(storage: Storage, path: str) -> bool:
    storage.delete(path)
    return True


def _delete_drafts(storage: Storage, drafts: set[Path]) -> None:
    """Wait until those that were begun before the erasure are finished, or show that their writer is dead."""
    while drafts & storage.drafts():
        storage.delete_abandoned(_IDLE_DRAFT_S)
        time.sleep(0.1)
