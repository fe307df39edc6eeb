"""Intake's own copy of the catalogue, folded from the log."""

import threading
from collections.abc import Callable

import msgspec
import numpy as np
import pyarrow as pa
from confluent_kafka import KafkaException, Message
from numpy.typing import NDArray

from adloom.operators.early_stamps import EarlyStamps, Held
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tables.columns import Arrays, nested, unnested
from adloom.operators.tasks import run_now
from adloom.schemas.ad_copies import copied_bytes, copied_columns, without_bulk
from adloom.schemas.codecs.log import CATALOG, decode_batches
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.tables import conform
from adloom.storage.data_dir import Storage
from adloom.storage.history import History
from adloom.streams.intake.step import Interrupted
from adloom.streams.kafka.reader import Offsets, Partition, Reader
from adloom.streams.kafka.topics import Topics

# The last record of each transaction says how far the ads and campaigns topics have been logged.
_INPUTS_HEADER = "adloom.inputs"
_READ_LIMIT = 1024
_ROWS_A_RECORD = 8  # a record takes as long to fold as so many more rows
_FORMAT = 1
_WAIT_S = 0.005
_decode_inputs = msgspec.json.Decoder(list[tuple[Partition, int]]).decode


def inputs_header(offsets: Offsets) -> list[tuple[str, bytes]]:
    return [(_INPUTS_HEADER, msgspec.json.encode(list(offsets.items())))]


class _Progress(msgspec.Struct):
    """All of a checkpoint but its ads."""

    format: int
    attributes: dict[str, str]
    offset: int
    logged_at: int
    inputs: list[tuple[Partition, int]]
    widest_ad: int
    early_stamps: list[Held]


class CatalogCopy:
    """The ads as events copy them, following the log. Each thread uses it while holding `lock`."""

    def __init__(self, settings: Settings, stop: threading.Event) -> None:
        self.lock = threading.Lock()
        self.catalog = Catalog(settings.attributes)
        self.early_stamps = EarlyStamps()
        self.offset = 0
        self.logged_at = 0
        self.inputs: Offsets = {}
        self.widest_ad = 1  # an upper bound, in bytes
        self.work = 0  # done since the start, in rows
        self._stop = stop
        self._partition = (Topics.of(settings.kafka).log_catalog, 0)
        self._history = History(Storage(settings), settings.attributes)
        self._reader = Reader(settings.kafka, service=True)

    def close(self) -> None:
        self._reader.close()

    def snapshot(self) -> Arrays:
        progress = _Progress(
            _FORMAT,
            dict(self.catalog.attributes.ad),
            self.offset,
            self.logged_at,
            list(self.inputs.items()),
            self.widest_ad,
            self.early_stamps.held(),
        )
        encoded = np.frombuffer(msgspec.json.encode(progress), np.uint8)
        return {"progress": encoded, **nested("catalog", run_now(self.catalog.snapshot()))}

    def restore(self, arrays: Arrays) -> None:
        """Go on from a snapshot, before any reading. One that does not fit raises, and changes nothing."""
        held = msgspec.json.decode(arrays["progress"].tobytes(), type=_Progress)
        if (held.format, held.attributes) != (_FORMAT, self.catalog.attributes.ad):
            raise AdloomError("it was made for other attributes, or by another version.")
        if held.offset > self._end():
            raise AdloomError("it is ahead of the log.")
        catalog = Catalog(self.catalog.attributes)
        catalog.restore(unnested("catalog", arrays))
        self.catalog, self.early_stamps, self.widest_ad = (
            catalog,
            EarlyStamps(held.early_stamps),
            held.widest_ad,
        )
        self.offset, self.logged_at, self.inputs = held.offset, held.logged_at, dict(held.inputs)

    def advance(self) -> bool:
        """Fold some of what has arrived, without waiting. Says whether there was any."""
        with self.lock:
            if not self._reader.positions:
                self._assign()
            try:
                messages, offsets = self._reader.read(_READ_LIMIT, 0)
            except KafkaException:
                self._reader.unassign([self._partition])
                raise
            self._fold(messages)
            self.offset = offsets.get(self._partition, self.offset)
        return bool(offsets)

    def catch_up(self) -> None:
        """Fold all that the log holds now."""
        with self.lock:
            end = self._end()
        self._fold_until(lambda: self.offset >= end)

    def wait_for(self, inputs: Offsets) -> None:
        """Fold until the messages before these offsets of the input topics are in, or refused."""
        self._fold_until(lambda: all(self.inputs.get(key, 0) >= end for key, end in inputs.items()))

    def copied_bytes(self, ad_ids: pa.ChunkedArray) -> NDArray[np.int64]:
        """What joining each of these ads would add to an event."""
        with self.lock:
            slots, rows = np.unique(self.catalog.lookup(ad_ids), return_inverse=True)
            return copied_bytes(self.catalog.take(slots, copied_columns(self.catalog.schema)))[rows]

    def _end(self) -> int:
        return self._reader.ends([self._partition])[self._partition]

    def _fold_until(self, done: Callable[[], bool]) -> None:
        while not done():
            if self._stop.is_set():
                raise Interrupted
            if not self.advance():
                self._stop.wait(_WAIT_S)

    def _assign(self) -> None:
        """Read on from `offset`, through the archive where Kafka's copy was deleted."""
        if self.offset > (end := self._end()):
            raise AdloomError(
                f"{self._partition[0]} ends at {end}, but was read up to {self.offset}, so Kafka has lost "
                "records: restore them."
            )
        if self.offset < (first := self._reader.starts([self._partition])[self._partition]):
            for batch in self._history.read(CATALOG, self.offset, first):
                self._apply(batch.kind, batch.table)
            self.offset = first
        self._reader.assign({self._partition: self.offset})

    def _fold(self, messages: list[Message]) -> None:
        for kind, table in decode_batches(message.value() or b"" for message in messages):
            self._apply(kind, table)
        self.work += _ROWS_A_RECORD * len(messages)
        inputs = dict(self.inputs)  # other threads read it without the lock
        for message in messages:
            if header := dict(message.headers() or ()).get(_INPUTS_HEADER):
                inputs.update(_decode_inputs(header))
        self.inputs = inputs

    def _apply(self, kind: str, table: pa.Table) -> None:
        if not len(table):
            return
        self.early_stamps.amend(kind, table)
        self.logged_at, self.work = table["logged_at"][-1].as_py(), self.work + len(table)
        if kind == "ads":
            self.catalog.apply(ads := without_bulk(conform(table, self.catalog.schema)))
            self.widest_ad = max(self.widest_ad, int(copied_bytes(ads).max()))
