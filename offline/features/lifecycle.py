"""The life of a feature: release, list, roll back and retire. Each name has a life of its own."""

import logging
from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct

from adloom.offline.features.trial import sample_history, try_features
from adloom.schemas.errors import AdloomError, UsageError, quoted, suggestion
from adloom.schemas.settings import Settings
from adloom.schemas.times import parse_duration
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.definitions import Definition, project_definitions
from adloom.storage.releases import FeatureVersion, GraphJson, Releases

log = logging.getLogger(__name__)

Action = Literal["new", "changed", "unchanged", "failed", "rolled back", "retired"]


class FeatureChange(Struct):
    """What a release did, or would do, to one feature."""

    name: str
    action: Action
    id: str | None = None
    error: str | None = None
    note: str | None = None


class ReleaseReport(Struct):
    """A release's number, and its change to each feature."""

    number: int | None  # of the release that was published, if anything changed
    features: list[FeatureChange]

    @property
    def ok(self) -> bool:
        return not any(change.error for change in self.features)


class ListedFeature(Struct):
    """A version that workers hold: live, kept warm for a rollback, or only for the model."""

    name: str
    id: str
    dtype: str
    status: Literal["live", "warm", "pinned"]
    release: int | None
    pinned_by: str | None
    warm_until: int | None = None


class _Overtaken(Exception):
    """The error for a release that another process got ahead of."""


def release_features(settings: Settings, names: Sequence[str] | None = None) -> ReleaseReport:
    """Publish the written features that compile, differ from the live ones and work on recent history.

    A live feature that is broken or missing in the files stays as it is: only `retire_features` removes one.
    """
    return _release(settings, Releases(Storage(settings)), names)


def release_first_features(settings: Settings) -> None:
    """Release the written features if none were ever released. Of two first runs, one does it."""
    releases = Releases(Storage(settings))

    def is_first() -> None:
        if releases.latest("features"):
            raise _Overtaken

    try:
        is_first()
        report = _release(settings, releases, None, is_first)
    except _Overtaken:
        _warn_of_unreleased(settings, releases)
        return
    for change in report.features:
        if change.error:
            log.warning("%s", change.error)
    if report.number:
        log.info("Released %d features.", sum(not change.error for change in report.features))


def list_features(settings: Settings) -> list[ListedFeature]:
    releases = Releases(Storage(settings))
    model, pinned = model_pins(releases)
    listed: dict[tuple[str, str], ListedFeature] = {}
    for graph in pinned:
        name, id_ = graph["name"], graph["id"]
        listed[name, id_] = ListedFeature(name, id_, graph["dtype"], "pinned", None, model)
    for name, versions in releases.feature_versions().items():
        for version in versions:
            id_, until = version.graph["id"], _warm_until(version, settings)
            held = listed.get((name, id_))
            pinned_by = held.pinned_by if held else None
            if version.replaced_at is None or until:
                status: Literal["live", "warm"] = "warm" if until else "live"
                listed[name, id_] = ListedFeature(
                    name, id_, version.graph["dtype"], status, version.release, pinned_by, until
                )
            elif held:
                held.release = version.release
    return sorted(listed.values(), key=lambda each: (each.name, each.status != "live", -(each.release or 0)))


def roll_back_features(settings: Settings, names: Sequence[str]) -> ReleaseReport:
    """Undo the last release or retirement of each name. Doing it again goes further back."""
    releases = Releases(Storage(settings))
    seen = releases.count("features")
    _require_known(names, list(releases.feature_versions()), "has never been released")
    earlier = {name: _earlier_version(releases, name) for name in names}
    held = {graph["id"] for graph in held_graphs(releases, settings)}

    def is_current() -> None:
        if releases.count("features") != seen:
            raise AdloomError("another release came first, so nothing was rolled back; see `features list`.")

    number = releases.publish("features", earlier, "rollback", is_current).number
    cold = "no longer warm, so workers backfill it first"
    changes = [
        FeatureChange(name, "rolled back", graph["id"], note=None if graph["id"] in held else cold)
        for name, graph in earlier.items()
    ]
    return ReleaseReport(number, changes)


def retire_features(settings: Settings, names: Sequence[str]) -> ReleaseReport:
    """Stop serving the names, all or none. Their state is freed once it has been kept warm for its time."""
    releases = Releases(Storage(settings))
    live = releases.features()
    _require_known(names, list(live), "is not live")

    def is_unpinned() -> None:
        model, pinned = model_pins(releases)
        for name in sorted({graph["name"] for graph in pinned}.intersection(names)):
            raise AdloomError(
                f"feature {name!r} is an input of the live model {model}, so it cannot be retired; "
                "first release a model that was trained without it."
            )

    body = dict.fromkeys(names)
    number = releases.publish("features", body, "retire", is_unpinned).number
    return ReleaseReport(number, [FeatureChange(name, "retired", live[name]["id"]) for name in body])


def chosen_definitions(settings: Settings, names: Sequence[str] | None) -> list[Definition]:
    """The written definitions with these names, or all of them."""
    definitions = project_definitions(settings)
    if not names:
        return definitions
    by_name = {definition.name: definition for definition in definitions}
    broken_file = next((each for each in definitions if not each.name.isidentifier()), None)
    if broken_file and (absent := [name for name in names if name not in by_name]):
        by_name |= {name: Definition(name, error=broken_file.error) for name in absent}
    _require_known(names, list(by_name), f"is not defined in {settings.features}")
    return [by_name[name] for name in dict.fromkeys(names)]


def _release(
    settings: Settings,
    releases: Releases,
    names: Sequence[str] | None,
    check: Callable[[], None] | None = None,
) -> ReleaseReport:
    definitions, live = chosen_definitions(settings, names), releases.features()
    changes = {definition.name: change_of(definition, live) for definition in definitions}
    graphs = [each.graph for each in definitions if each.graph and changes[each.name].action != "unchanged"]
    retired = releases.feature_versions().keys() - live.keys()
    results = try_features(settings, graphs, sample_history(settings)) if graphs else {}
    body = {}
    for graph in graphs:
        change = changes[graph.name]
        change.error, change.note = results[graph.name]
        if change.error:
            change.action = "failed"
        else:
            body[graph.name] = graph.to_json()
            if graph.name in retired:
                change.note = "was retired, and is back because it is still written"
    number = releases.publish("features", body, check=check).number if body else None
    return ReleaseReport(number, list(changes.values()))


def change_of(definition: Definition, live: dict[str, GraphJson]) -> FeatureChange:
    name, graph = definition.name, definition.graph
    if graph is None:
        return FeatureChange(name, "failed", error=definition.error)
    if name not in live:
        return FeatureChange(name, "new", graph.id)
    return FeatureChange(name, "unchanged" if live[name]["id"] == graph.id else "changed", graph.id)


def _warn_of_unreleased(settings: Settings, releases: Releases) -> None:
    if not settings.features_path.exists():  # a worker needs only the releases
        return
    live = releases.features()
    if any(change_of(each, live).action != "unchanged" for each in project_definitions(settings)):
        number = releases.count("features")
        log.warning("%s differs from release %d; run `adloom features release`.", settings.features, number)


def _earlier_version(releases: Releases, name: str) -> GraphJson:
    stack: list[GraphJson | None] = []
    for release in releases.history("features"):
        if name in release.body and release.action == "rollback":
            stack = _undone(stack)
        elif name in release.body:
            stack.append(release.body[name])
    for graph in _undone(stack)[-1:]:
        if graph:
            return graph
    raise AdloomError(f"feature {name!r} has no earlier version; remove it with `features retire {name}`.")


def _undone(stack: list[GraphJson | None]) -> list[GraphJson | None]:
    """Without the newest entry, and without a retirement that would then be the newest."""
    return stack[:-2] if stack[-2:-1] == [None] else stack[:-1]


def model_pins(releases: Releases) -> tuple[str | None, list[GraphJson]]:
    """The live model's version, and the feature versions that it was trained on."""
    model = releases.latest("model")
    return (model.body["version"], model.body.get("features", [])) if model else (None, [])


def held_graphs(releases: Releases, settings: Settings) -> list[GraphJson]:
    """The versions whose state running workers have."""
    versions = (version for held in releases.feature_versions().values() for version in held)
    kept = [v.graph for v in versions if v.replaced_at is None or _warm_until(v, settings)]
    return kept + model_pins(releases)[1]


def _warm_until(version: FeatureVersion, settings: Settings) -> int | None:
    if version.replaced_at is None:
        return None
    until = version.replaced_at + parse_duration(settings.feature_store.keep_warm)
    return until if until > now_ms() else None


def _require_known(names: Sequence[str], known: list[str], fault: str) -> None:
    for name in sorted(set(names).difference(known)):
        raise UsageError(f"feature {quoted(name)} {fault}{suggestion(name, known) or '; check the name.'}")
