"""What an erasure leaves, for its receipt."""

from collections.abc import Callable, Collection, Iterator, Sequence

from adloom.offline.erasure.receipt import Remnant
from adloom.operators.features.erasure import MOST_GUESSES
from adloom.operators.features.graph import Graph, Node, ancestry
from adloom.operators.features.scopes import USER_ID
from adloom.schemas.attributes import CONTEXT_PREFIX
from adloom.schemas.decisions.keys import read_keys
from adloom.schemas.erasure.record import Erasure
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.times import format_duration
from adloom.storage.erasures import FOLDER, KEY_LIFETIME_MS
from adloom.storage.history import History
from adloom.storage.models import ModelStore
from adloom.streams.kafka.topics import TopicAdmin, Topics


def remnants(
    settings: Settings,
    history: History,
    graphs: Sequence[Graph],
    erasures: Collection[Erasure],
    now: int,
    has_ids: bool,
) -> Iterator[Remnant]:
    yield from _in_kafka(settings, now)
    kept = sorted({name.removeprefix(CONTEXT_PREFIX) for each in erasures for name in each.kept})
    yield Remnant(
        "archive and imports",
        "their events and results under a random stand-in for the user, with times, ads, values and prices, "
        "so that bills and ads' counts stay. Event and request ids stay unless they held the user's."
        + (f" Events keep {', '.join(kept)}, which features count for everybody." if kept else ""),
    )
    if (key_until := max(each.time for each in erasures) + KEY_LIFETIME_MS) > now:
        what = "the key that ties their ids to their stand-ins. Intake or `forget` then deletes it."
        yield Remnant(FOLDER, what, key_until)
    yield Remnant(FOLDER, "a hash of each id, which keeps them out. A guessed id can be tested against it.")
    if not read_keys(settings):
        yield Remnant(
            "dead letters and others' events",
            "their ids in decision ids, if the pipeline has a key: this run had none to open those.",
        )
    has_expired = history.retained_since() is not None
    if has_expired and (names := _by_user_and(graphs, lambda node: not node.reads_ad)):
        yield Remnant(
            "snapshots",
            f"in {', '.join(names)}, entries that no request can reach, under hashes of their id with a "
            "context that no kept event has, where a window reaches back to expired events.",
        )
    if has_expired and (names := _by_user_and(graphs, lambda node: True)):
        yield Remnant(
            "snapshots",
            f"in {', '.join(names)}, all their entries, hashed and beyond any request's reach, if a window "
            f"reaches back to expired events and the users erased together have over {MOST_GUESSES:,} "
            "possible keys there. The search is then left out, and `forget` or a worker logs a warning.",
        )
    if versions := ModelStore(history.storage).versions():
        yield Remnant(
            f"models {versions[0]} to {versions[-1]}" if versions[1:] else f"model {versions[0]}",
            "weights that may have learnt from their events, until you train with no warm start and delete "
            "the older models. Run `forget` again after a training that is under way now."
            + ("" if has_ids else " Vocabularies were not searched, which takes the ids themselves."),
        )
    yield Remnant(
        "elsewhere",
        "ads and campaigns that name them, backups and old versions of data_dir, the files that you "
        "imported, recorded or exported, processes' logs, and the temporary folders of killed commands.",
    )


def _in_kafka(settings: Settings, now: int) -> Iterator[Remnant]:
    topics = Topics.of(settings.kafka)
    of_no_user = topics.ads, topics.campaigns, *topics.permanent
    names = [name for name in topics.needed(settings.worker.shards) if name not in of_no_user]
    try:
        retentions = TopicAdmin(settings.kafka).retentions(dict.fromkeys([*names, topics.log_digests]))
    except AdloomError:
        retentions = None
    if not retentions:
        why = "could not be asked for" if retentions is None else "did not give"
        yield Remnant(f"Kafka: {', '.join(names)}", f"their messages, for a retention that Kafka {why}.")
        return
    for kept in dict.fromkeys(retentions.values()):
        where = "Kafka: " + ", ".join(name for name in retentions if retentions[name] == kept)
        if kept is None:
            yield Remnant(where, "their messages, with no time limit; set retention.ms.")
        else:
            what = f"their messages, for retention.ms ({format_duration(kept[0])}) after a segment is closed."
            yield Remnant(where, what, now + sum(kept))


def _by_user_and(graphs: Sequence[Graph], counts: Callable[[Node], bool]) -> list[str]:
    """The features whose key has the user, and another column that `counts`."""
    names = set()
    for graph in graphs:
        nodes = {node.id: node for node in graph.nodes}
        for state in (node for node in graph.nodes if node.op == "state"):
            sources = [node for node in ancestry(state.inputs[1:2], nodes) if node.op == "input"]
            if USER_ID in sources and sum(map(counts, sources)) > 1:
                names.add(graph.name)
    return sorted(names)
