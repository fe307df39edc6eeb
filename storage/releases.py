"""Releases: numbered, immutable JSON records in `data_dir`, one sequence for each kind.

They live beside the models, not in Kafka, so that a release needs no broker and never expires.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct

from adloom.models.interface import BASELINE
from adloom.schemas.settings import Settings
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.records import NumberedRecords

FORMAT = 1

ReleaseKind = Literal["features", "model", "settings", "experiments", "shadows"]
GraphJson = dict[str, Any]
# Every kernel and thread count gives the same bits, so those may differ between machines.
_AFFECTING: dict[str, Any] = {
    **dict.fromkeys(["attributes", "auction", "exploration", "search"], True),
    "retrieval": {"k", "bid_weight"},
}


class Release(Struct, frozen=True):
    """One change.

    features: `body` maps a name to its graph, or to null where it is retired; other names stay as they were.
    model:    `body` has `version`, and all that loading the model needs; "baseline" needs nothing.
    settings: `body` has the sections that affect a result.
    experiments, shadows: `body` is a `Trials`.
    """

    format: int
    kind: ReleaseKind
    number: int
    timestamp: int
    action: str
    body: dict[str, Any]


class FeatureVersion(Struct, frozen=True):
    """A graph that was released under a name, and the time when another replaced it."""

    graph: GraphJson
    release: int
    replaced_at: int | None = None


class Releases:
    """A project's releases of features, models, settings and experiments."""

    def __init__(self, storage: Storage) -> None:
        self._records: dict[ReleaseKind, NumberedRecords[Release]] = {
            kind: NumberedRecords(storage, f"releases/{kind}", Release, FORMAT)
            for kind in get_args(ReleaseKind)
        }

    def history(self, kind: ReleaseKind) -> list[Release]:
        """Every release of a kind, oldest first."""
        return self._records[kind].all()

    def count(self, kind: ReleaseKind) -> int:
        return self._records[kind].count()

    def latest(self, kind: ReleaseKind) -> Release | None:
        return next(self.newest_first(kind), None)

    def newest_first(self, kind: ReleaseKind) -> Iterator[Release]:
        """Read one at a time, since following makes a model's release every hour."""
        return (self.get(kind, number) for number in range(self.count(kind), 0, -1))

    def rollback_versions(self) -> Iterator[str]:
        """The live model, and then each that a rollback would go to, down to the baseline."""
        undone = 0
        for release in self.newest_first("model"):
            if release.action == "rollback":
                undone += 1
            elif undone:
                undone -= 1
            else:
                yield release.body["version"]
        yield BASELINE

    def get(self, kind: ReleaseKind, number: int) -> Release:
        return self._records[kind].get(number)

    def publish(
        self,
        kind: ReleaseKind,
        body: Mapping[str, Any],
        action: str = "release",
        check: Callable[[], None] | None = None,
    ) -> Release:
        """Append a release. `check` may refuse it, and runs again if another writer got in first."""
        while True:
            number = self.count(kind) + 1
            if check:
                check()
            release = Release(FORMAT, kind, number, now_ms(), action, dict(body))
            if self._records[kind].create(number, release):
                return release

    def feature_versions(self, number: int | None = None) -> dict[str, list[FeatureVersion]]:
        """Each name's versions up to a release, oldest first. A live one is last and was never replaced."""
        versions: dict[str, list[FeatureVersion]] = {}
        for release in self._features_up_to(number):
            for name, graph in release.body.items():
                held = versions.setdefault(name, [])
                if held and held[-1].replaced_at is None:
                    held[-1] = msgspec.structs.replace(held[-1], replaced_at=release.timestamp)
                if graph is not None:
                    held.append(FeatureVersion(graph, release.number))
        return versions

    def features(self, number: int | None = None) -> dict[str, GraphJson]:
        """The graph of each feature that is live after a release (by default, the latest)."""
        graphs: dict[str, GraphJson | None] = {}
        for release in self._features_up_to(number):
            graphs |= release.body
        return {name: graph for name, graph in graphs.items() if graph is not None}

    def record_settings(self, settings: Settings) -> int:
        """The number of the release that holds these settings, published now if it is not the latest."""
        body = settings.model_dump(mode="json", include=_AFFECTING)
        if latest := self.latest("settings"):
            with suppress(ValueError):  # a later adloom wrote it
                if (
                    self.settings_at(latest.number, settings).model_dump(mode="json", include=_AFFECTING)
                    == body
                ):
                    return latest.number
        return self.publish("settings", body).number

    def settings_at(self, number: int, settings: Settings) -> Settings:
        """`settings` with those that affect a result as they were. One that did not exist has its default."""
        if number == 0:
            return settings
        body, sections = self.get("settings", number).body, {}
        for name, recorded in settings.model_dump(include=_AFFECTING).items():
            section = getattr(settings, name)
            others = {key: value for key, value in section if key not in recorded}  # such as secrets
            sections[name] = type(section).model_validate(others | body.get(name, {}))
        return settings.model_copy(update=sections)

    def _features_up_to(self, number: int | None) -> Iterable[Release]:
        if number:
            self.get("features", number)
        return self.history("features")[:number]
