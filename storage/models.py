"""Trained models in `data_dir`: `models/VERSION/` holds safetensors and a JSON card, and never changes.

A release has the card's checksum, and the card has the weights'. Torch is imported only to load a model.
"""

import hashlib
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import msgspec

from adloom.models.interface import BASELINE, Model
from adloom.schemas.attributes import AD_PREFIX, CANDIDATE_PREFIX, CONTEXT_PREFIX, Attributes
from adloom.schemas.errors import AdloomError, quoted
from adloom.schemas.words import source_of
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.records import decode_record
from adloom.storage.releases import Release

if TYPE_CHECKING:
    from adloom.models.runtime.joined import StoredModel

log = logging.getLogger(__name__)

FORMAT = 2

_VERSION = re.compile(r"v[1-9][0-9]{0,8}")


class Origin(msgspec.Struct, frozen=True):
    """How a model was made. A time split fits before `fitted_until` and tunes before `test_from`.

    The rest lets `train --follow` go on: the time up to which it saw labels, the rows of its first
    training, and its conversions' delays. One that it made `follows` the version that was live then.
    """

    settings: dict[str, Any]
    fitted_until: int | None
    test_from: int | None
    warm_start: str | None
    labelled_until: int | None = None
    rows: int = 0
    delays: list[float] = []
    follows: str | None = None

    @property
    def looked_at(self) -> int | None:
        """When the conversions that were still open were last learnt from, if ever."""
        return self.labelled_until if self.follows else None


class Card(msgspec.Struct, frozen=True):
    """A model card: what is stored beside a model's weights."""

    format: int
    version: str
    trained_at: int
    weights_sha256: str
    origin: Origin
    report: dict[str, Any]
    config: dict[str, Any] = msgspec.field(name="blueprint")  # its key in format 1

    def mismatch(self, attributes: Attributes) -> str | None:
        """Says which attributes the model can no longer read as it did in training, if any."""
        sections = [
            ("ad", AD_PREFIX, attributes.ad),
            ("context", CONTEXT_PREFIX, attributes.context),
            ("candidate", CANDIDATE_PREFIX, attributes.candidate),
        ]
        changes = [
            f"attributes.{section}.{name} as {field['dtype']}, "
            f"and it is now {declared.get(name, 'not declared')}"
            for section, prefix, declared in sections
            for field in self.config["fields"]
            if field["column"].startswith(prefix)
            and declared.get(name := source_of(field["column"]).removeprefix(prefix)) != field["dtype"]
        ]
        return (
            f"model {self.version} was trained with {'; with '.join(dict.fromkeys(changes))}"
            if changes
            else None
        )


class ModelStore:
    """The trained models, by version."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def versions(self) -> list[str]:
        """Oldest first. A model exists once its card does."""
        folders = (
            path.split("/")[1] for path in self._storage.list("models") if path.endswith("/model.json")
        )
        return sorted(filter(_VERSION.fullmatch, folders), key=lambda version: int(version[1:]))

    def newest(self) -> str:
        if not (versions := self.versions()):
            raise AdloomError("no model has been trained yet; run `adloom train`.")
        return versions[-1]

    def add(self, model: "StoredModel", origin: Origin, report: dict[str, Any]) -> str:
        """Store a model under the next free version, and return that."""
        from adloom.storage.model_files import packed

        config, weights = packed(model)
        first = max((int(version[1:]) for version in self.versions()), default=0) + 1
        names = (f"v{number}" for number in itertools.count(first))
        version = next(name for name in names if self._storage.create(_weights(name), weights))
        card = Card(FORMAT, version, now_ms(), _sha256(weights), origin, report, config)
        self._storage.write(_card(version), msgspec.json.encode(card))
        return version

    def remove(self, version: str) -> None:
        """Unless it is kept. The card goes first, and weights that a killed process left with none go too."""
        if not self._decide(version, b"removed"):
            return
        self._storage.delete(_card(version))
        whole = self.versions()
        for folder in {path.split("/")[1] for path in self._storage.list("models")}.difference(whole) | {
            version
        }:
            if _VERSION.fullmatch(folder) and int(folder[1:]) <= int(version[1:]):
                self._storage.delete_folder(f"models/{folder}")

    def keep(self, version: str) -> None:
        """Save a model from `remove` for good, or refuse if that came first. Call it before publishing."""
        if version == BASELINE:
            return
        with self.noticing_removal(version):
            if self.card(version).origin.follows and not self._decide(version, b"kept"):
                raise _removed(version)
            self.card(version)  # a removal that is complete leaves no decision behind

    @contextmanager
    def noticing_removal(self, version: str) -> Iterator[None]:
        """For work on a model that was there. If that fails because it has gone, the error says so."""
        try:
            yield
        except (AdloomError, OSError):
            if version == BASELINE or self._storage.exists(_card(version)):
                raise
            raise _removed(version) from None

    def card(self, version: str, checksum: str | None = None) -> Card:
        if not _VERSION.fullmatch(version) or not self._storage.exists(_card(version)):
            gone = " `train --follow` removes its own after training.follow.keep." if checksum else ""
            raise AdloomError(
                f"there is no model {quoted(version)} in data_dir; see `adloom models list`.{gone}"
            )
        return decode_record(_card(version), self._read(_card(version), checksum), Card, FORMAT)

    def load(self, version: str, device: str = "cpu", checksum: str | None = None) -> "StoredModel":
        from adloom.storage.model_files import unpacked

        card = self.card(version, checksum)
        weights = self._read(_weights(version), card.weights_sha256)
        try:
            return unpacked(version, card.config, weights, device)
        except (ValueError, KeyError) as error:
            raise _damaged(_card(version), quoted(error)) from None

    def warn_of_mismatch(self, version: str, attributes: Attributes) -> None:
        if version != BASELINE and (mismatch := self.card(version).mismatch(attributes)):
            log.warning("%s; its scores suffer until you train again.", mismatch)

    def release_body(self, version: str) -> dict[str, Any]:
        """What a release of this model records, once its files are known to be whole."""
        if version == BASELINE:
            return {"version": BASELINE}
        card = self.card(version)
        self._read(_weights(version), card.weights_sha256)
        checksum = _sha256(self._storage.read(_card(version)))
        features = card.config["features"]
        return {"version": version, "path": _card(version), "checksum": checksum, "features": features}

    def count_edits(self) -> int:
        return sum(_edit("", "") in path for path in self._storage.list("models"))

    def edit_weights(self, version: str, edit: Callable[[bytes], bytes | None]) -> bool:
        """Replace the weights by `edit` of them, if that gives any. Only erasure does.

        The card cannot change, so a file beside them first vouches for their new checksum.
        """
        path = _weights(version)
        if (weights := edit(self._read(path, self.card(version).weights_sha256))) is not None:
            self._storage.write(_edit(path, _sha256(weights)), b"\n")
            self._storage.write(path, weights)
        return weights is not None

    def _decide(self, version: str, fate: bytes) -> bool:
        """Whether this is the model's fate. Of a release and a removal that race, the first to write wins."""
        path = f"models/{version}/fate"
        return self._storage.create(path, fate) or self._storage.read(path) == fate

    def _read(self, path: str, checksum: str | None) -> bytes:
        try:
            data = self._storage.read(path)
        except FileNotFoundError:
            raise _damaged(path, "it is missing") from None
        if checksum not in (None, found := _sha256(data)) and not self._storage.exists(_edit(path, found)):
            raise _damaged(path, "its checksum is wrong")
        return data


def load_model(storage: Storage, release: Release | None, device: str = "cpu") -> Model:
    """The model that a release names, checked and ready to serve. With no release, the baseline."""
    if release is None or release.body["version"] == BASELINE:
        from adloom.operators.baseline import Baseline

        return Baseline()
    model = ModelStore(storage).load(release.body["version"], device, release.body["checksum"])
    model.warm()
    return model


def _card(version: str) -> str:
    return f"models/{version}/model.json"


def _weights(version: str) -> str:
    return f"models/{version}/weights.safetensors"


def _edit(path: str, checksum: str) -> str:
    return f"{path}.edited-{checksum}"


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _removed(version: str) -> AdloomError:
    return AdloomError(
        f"`train --follow` has just removed model {version}, which was older than training.follow.keep; "
        "nothing was released, so choose another from `adloom models list`."
    )


def _damaged(path: str, reason: str) -> AdloomError:
    return AdloomError(f"{path} in data_dir is damaged ({reason}); restore it from a backup, or train again.")
