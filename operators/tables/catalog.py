"""The current version of every ad, in columns addressed by slot."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.kernels.hashing import as_strings
from adloom.operators.tables.columns import Arrays, Column, Texts, column_for, nested, unnested
from adloom.operators.tables.keys import Joined, KeyTable
from adloom.operators.tables.memory import growable, grown
from adloom.operators.tables.postings import InvertedLists
from adloom.operators.tasks import Task, elsewhere
from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import check_format
from adloom.schemas.rows import Rows, WordColumn, Words, to_words
from adloom.schemas.tables import ad_schema, conform
from adloom.schemas.targeting import Clause

EARLIEST = np.iinfo(np.int64).min

_FORMAT = 1
_BATCH = 16_384  # rows read at a time, so that no text column outgrows Arrow's 32-bit offsets


class CatalogChange(NamedTuple):
    """What one `apply` did."""

    slots: np.ndarray  # written, with the rows of `accepted` that are not deletions, in order
    removed: np.ndarray  # freed; none of them is in `slots`
    accepted: pa.Table  # the winning row of each ad, deletions included


class EncodedAds(NamedTuple):
    """A model's `encode_ads` of every ad. Slot s is at row s + 1."""

    key: object  # its `retriever_key`
    ids: np.ndarray


class _Inversion(NamedTuple):
    """The terms of a column of text."""

    source: str
    terms_of: Callable[[pa.Array], pa.Array]
    lists: InvertedLists


class Catalog:
    """The table of ads, in which the newest message of each wins."""

    def __init__(self, attributes: Attributes) -> None:
        self.attributes = attributes
        self.schema = ad_schema(attributes)
        self._names = tuple(self.schema.names)
        self.version = 0  # counts calls of `apply`
        self._schemas: dict[tuple[str, ...], pa.Schema] = {}  # of the few choices of columns that are taken
        self._ids = KeyTable()
        self._columns = {field.name: column_for(field) for field in self.schema if field.name != "ad_id"}
        self._inversions: list[_Inversion] = []  # which follow from the columns, and so are in no snapshot
        self._readable = dict(self._columns)  # with those
        # A deleted ad leaves its id and time, so that a late, older message cannot bring it back.
        self._deleted = KeyTable()
        self._deleted_at = np.zeros(1, np.int64)

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def capacity(self) -> int:
        """Every slot is below this."""
        return self._ids.capacity

    @property
    def nbytes(self) -> int:
        deleted = self._deleted.nbytes + self._deleted_at.nbytes
        return self._ids.nbytes + deleted + sum(column.nbytes for column in self._readable.values())

    @property
    def attribute_nbytes(self) -> int:
        """The part of `nbytes` that declared attributes take."""
        return sum(self._columns[field.name].nbytes for field in self.attributes.ad_fields())

    def apply(self, ads: pa.Table) -> CatalogChange:
        """Take in ad messages in order. One loses only to a newer timestamp for the same ad."""
        accepted = self._winners(conform(ads, self.schema))
        deletion = pc.equal(accepted["status"], "deleted").fill_null(False)
        written = accepted.filter(pc.invert(deletion)) if pc.any(deletion).as_py() else accepted
        slots, removed = self._ids.insert(written["ad_id"]), np.zeros(0, np.int64)
        self._deleted.remove(written["ad_id"])
        if written is not accepted:
            removed = self._delete(accepted.filter(deletion))
            written = pa.concat_tables([written, written.take(pa.nulls(len(removed), pa.int64()))])
        self._write(np.concatenate([slots, removed]), written)
        self.version += 1
        return CatalogChange(slots, removed, accepted)

    def lookup(self, ad_ids: pa.Array | pa.ChunkedArray | Sequence[str | None]) -> np.ndarray:
        """Each ad's slot, or -1."""
        return self._ids.lookup(pa.array(ad_ids, pa.string()) if isinstance(ad_ids, Sequence) else ad_ids)

    def slots(self) -> np.ndarray:
        return self._ids.slots()

    def take(self, slots: np.ndarray | Sequence[int], columns: Sequence[str] | None = None) -> pa.Table:
        """The ads in these slots, with a row of nulls for -1 or a free slot."""
        names, wanted = self._names if columns is None else tuple(columns), np.asarray(slots, np.int64)
        if len(wanted) > _BATCH:
            starts = range(0, len(wanted), _BATCH)
            return pa.concat_tables(self.take(wanted[start : start + _BATCH], names) for start in starts)
        if (schema := self._schemas.get(names)) is None:
            schema = self._schemas[names] = pa.schema([self.schema.field(name) for name in names])
        return pa.Table.from_arrays([self._read(name, wanted) for name in names], schema=schema)

    def rows(self, slots: np.ndarray, encoded: EncodedAds | None = None) -> "AdRows":
        return AdRows(self._ids, self._readable, slots, encoded)

    def describe(self, hashes: np.ndarray, encoded: EncodedAds | None = None) -> "AdRows":
        """The ads whose ids have these hashes."""
        return AdRows(self._ids, self._readable, self._ids.lookup_hashes(hashes), encoded)

    def table(self) -> pa.Table:
        return self.take(self.slots())

    def texts(self, name: str) -> Texts:
        """A text column as dictionary codes. Slot s is at row s + 1."""
        column = self._columns[name]
        assert isinstance(column, Texts)
        return column

    def meeting(self, name: str, test: Clause, slots: np.ndarray | None = None) -> np.ndarray:
        """Whether a column meets a leaf of a filter, in these slots or in all below `capacity`."""
        return self._columns[name].meeting(test, slice(1, self.capacity + 1) if slots is None else slots + 1)

    def inverted(self, name: str, source: str, terms_of: Callable[[pa.Array], pa.Array]) -> InvertedLists:
        """A column of the distinct terms of another's texts, which is kept up from now on."""
        if name not in self._readable:
            self._inversions.append(inversion := _Inversion(source, terms_of, InvertedLists()))
            self._readable[name] = inversion.lists
            rows = np.flatnonzero(self.texts(source).codes)
            for part in np.array_split(rows, len(rows) // _BATCH + 1):
                self._invert(inversion, part)
        lists = self._readable[name]
        assert isinstance(lists, InvertedLists)
        return lists

    def snapshot(self) -> Task[Arrays]:
        """Copies of the arrays. Until the task ends the catalogue may be read, and not changed."""
        return elsewhere(self._copies)

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Fill an empty catalogue, slot for slot. Attributes may have been declared since the snapshot."""
        check_format("The catalogue's snapshot", int(arrays["format"][0]), _FORMAT)
        self._ids = KeyTable.restore(unnested("ids", arrays))
        self._deleted = KeyTable.restore(unnested("deleted", arrays))
        self._deleted_at = growable(arrays["deleted_at"])
        declared = Attributes.model_validate_json(arrays["attributes"].tobytes())
        if declared.ad == self.attributes.ad:
            for name, column in self._columns.items():
                if held := unnested(name, arrays):
                    column.restore(held)
                else:  # a field that ads did not have then
                    column.write(
                        np.zeros(0, np.int64), pa.nulls(0, self.schema.field(name).type), self.capacity + 1
                    )
            return
        earlier = Catalog(declared)
        earlier.restore(arrays)
        for slots in np.array_split(self.slots(), len(self) // _BATCH + 1):
            self._write(slots, conform(earlier.take(slots), self.schema))

    def _copies(self) -> Arrays:
        arrays = {
            "format": np.array([_FORMAT]),
            "attributes": np.frombuffer(self.attributes.model_dump_json().encode(), np.uint8),
            "deleted_at": self._deleted_at.copy(),
            **nested("ids", self._ids.snapshot()),
            **nested("deleted", self._deleted.snapshot()),
        }
        for name, column in self._columns.items():
            arrays |= nested(name, column.snapshot())
        return arrays

    def _winners(self, ads: pa.Table) -> pa.Table:
        if ads["ad_id"].null_count:
            ads = ads.filter(ads["ad_id"].is_valid())
        ids, times = as_strings(ads["ad_id"]), _times(ads["timestamp"])
        groups = ids.dictionary_encode().indices.to_numpy()
        order = np.lexsort((times, groups))  # stable, so the later of two equal times comes last
        wins = np.zeros(len(ads), np.bool_)
        wins[order[np.diff(groups[order], append=-1) != 0]] = True
        wins &= times >= _times(self._read("timestamp", self._ids.lookup(ids)))
        graves = self._deleted.lookup(ids)
        wins &= (graves < 0) | (times >= self._deleted_at[graves])
        return ads if wins.all() else ads.filter(wins)

    def _delete(self, deletions: pa.Table) -> np.ndarray:
        graves = self._deleted.insert(deletions["ad_id"])
        self._deleted_at = grown(self._deleted_at, self._deleted.capacity)
        self._deleted_at[graves] = _times(deletions["timestamp"])
        freed = self._ids.remove(deletions["ad_id"])
        return freed[freed >= 0]

    def _write(self, slots: np.ndarray, ads: pa.Table) -> None:
        if not len(slots):
            return
        rows = slots + 1
        before = [self.texts(each.source).codes_or_null(rows) for each in self._inversions]
        for name, column in self._columns.items():
            column.write(rows, ads[name].combine_chunks(), self.capacity + 1)
        for inversion, codes in zip(self._inversions, before, strict=True):
            self._invert(inversion, rows[self.texts(inversion.source).codes[rows] != codes])

    def _invert(self, inversion: _Inversion, rows: np.ndarray) -> None:
        inversion.lists.reserve(self.capacity + 1)
        if len(rows):
            terms = inversion.terms_of(self._columns[inversion.source].take(rows))
            inversion.lists.write(rows, terms, self.capacity + 1)

    def _read(self, name: str, slots: np.ndarray) -> pa.Array:
        return self._ids.take(slots) if name == "ad_id" else self._columns[name].take(slots + 1)


class AdRows(Rows):
    """The ads in some slots, with nulls for -1. It reads the catalogue, so it is valid until that changes."""

    def __init__(
        self, ids: KeyTable, columns: Mapping[str, Column], slots: np.ndarray, encoded: EncodedAds | None
    ) -> None:
        self.slots = slots.astype(np.int64, copy=False)
        self._ids, self._columns, self._rows, self._encoded = ids, columns, self.slots + 1, encoded
        self._words: dict[tuple[str, int], WordColumn] = {}  # features, models and the auction share some
        self._codes: dict[str, Words] = {}

    def __len__(self) -> int:
        return len(self.slots)

    def column(self, name: str) -> pa.Array | None:
        if name == "ad_id":
            return self._ids.take(self.slots)
        return self._columns[name].take(self._rows) if name in self._columns else self._analyzed(name)

    def words(self, name: str, seed: int = 0) -> WordColumn | None:
        if (column := self._words.get((name, seed))) is None:
            if name == "ad_id":
                column = self._words[name, seed] = WordColumn("string", self._ids.hashes(self.slots, seed))
            elif name in self._columns:
                column = self._words[name, seed] = self._columns[name].words(self._rows, seed)
            elif (analyzed := self._analyzed(name)) is not None:
                column = self._words[name, seed] = to_words(analyzed, seed)
        return column

    def encoded_by(self, key: object) -> np.ndarray | None:
        encoded = self._encoded
        return encoded.ids.take(self._rows, 0) if encoded and encoded.key == key else None

    def joined_ids(self, rows: slice) -> Joined:
        return self._ids.joined(self.slots[rows])

    def texts(self, name: str, rows: Words) -> list[Any]:
        """Some rows of the ids or of a column of text, as Python's strings or None."""
        if name == "ad_id":
            return self._ids.texts(self.slots[rows])
        column = self._columns[name]
        assert isinstance(column, Texts)
        return column.dictionary.keys.texts(column.codes_at(self._rows[rows], -1))

    def held_words(self, name: str) -> Words:
        """The words of a column that every catalogue has."""
        column = self.words(name)
        assert column is not None
        return column.words

    def codes(self, name: str) -> Words:
        """A number for each distinct text of a column, and 0 for null."""
        if (codes := self._codes.get(name)) is None:
            column = self._columns[name]
            assert isinstance(column, Texts)
            codes = self._codes[name] = column.codes_at(self._rows)
        return codes


def _times(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    times: np.ndarray = column.fill_null(EARLIEST).to_numpy()
    return times
