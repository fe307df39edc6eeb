"""Intake's own copy of the catalogue, folded from the log."""

import threading
from collections.abc import Callable

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from confluent_kafka import OFFSET_BEGINNING, Message

from adloom.operators.early_stamps import EarlyStamps
from adloom.operators.tables.catalog import Catalog
from adloom.schemas.codecs.log import decode_batch
from adloom.schemas.settings import Settings
from adloom.storage.archive.archive import regroup
from adloom.streams.intake.step import Interrupted
from adloom.streams.kafka.reader import (
    Offsets,
    Reader,
)
from adloom.streams.kafka.topics import Topics

# The last record of each transaction says how far the ads and campaigns topics have been logged.
_INPUTS_HEADER = "adloom.inputs"
_READ_LIMIT = 64
_WAIT_S = 0.005


def inputs_header(offsets: Offsets) -> list[tuple[str, bytes]]:
    return [(_INPUTS_HEADER, msgspec.json.encode(list(offsets.items())))]


class CatalogCopy:
    """A replica of the catalogue that follows the log. Two steps use it, each while holding `lock`."""

    def __init__(self, settings: Settings, stop: threading.Event) -> None:
        self.lock = threading.Lock()
        self.catalog = Catalog(settings.attributes)
        self.early_stamps = EarlyStamps()
        self.offset = 0
        self.logged_at = 0
        self.inputs: Offsets = {}
        self.widest_ad = 1  # an upper bound, in bytes
        self._stop = stop
        self._partition = (Topics.of(settings.kafka).log_catalog, 0)
        self._reader = Reader(settings.kafka, {"auto.offset.reset": "earliest"}, service=True)
        self._reader.assign({self._partition: OFFSET_BEGINNING})

    def close(self) -> None:
        self._reader.close()

    def advance(self) -> bool:
        """Fold some of what has arrived, without waiting. Says whether there was any."""
        with self.lock:
            messages, offsets = self._reader.read(_READ_LIMIT, 0)
            self._fold(messages)
            self.offset = offsets.get(self._partition, self.offset)
        return bool(offsets)

    def catch_up(self) -> None:
        """Fold all that the log holds now."""
        with self.lock:
            end = self._reader.ends([self._partition])[self._partition]
        self._fold_until(lambda: self.offset >= end)

    def wait_for(self, inputs: Offsets) -> None:
        """Fold until the messages before these offsets of the input topics are in, or refused."""
        self._fold_until(lambda: all(self.inputs.get(key, 0) >= end for key, end in inputs.items()))

    def _fold_until(self, done: Callable[[], bool]) -> None:
        while not done():
            if self._stop.is_set():
                raise Interrupted
            if not self.advance():
                self._stop.wait(_WAIT_S)

    def _fold(self, messages: list[Message]) -> None:
        batches = [decode_batch(message.value() or b"") for message in messages]
        for ads in regroup(table for kind, table in batches if kind == "ads" and len(table)):
            self.catalog.apply(ads)
            self.widest_ad = max(self.widest_ad, _widest_row(ads))
        for message, (kind, table) in zip(messages, batches, strict=True):
            if len(table):
                self.early_stamps.amend(kind, table)
                self.logged_at = table["logged_at"][0].as_py()
            if header := dict(message.headers() or ()).get(_INPUTS_HEADER):
                self.inputs = self.inputs | dict(
                    msgspec.json.decode(header, type=list[tuple[tuple[str, int], int]])
                )


def _widest_row(ads: pa.Table) -> int:
    width = 0
    for column in ads.drop_columns("targeting").columns:
        if pa.types.is_string(column.type):
            width += pc.max(pc.binary_length(column)).as_py() or 0
        elif pa.types.is_list(column.type):
            if pa.types.is_string(column.type.value_type):
                width += pc.max(pc.binary_length(pc.binary_join(column, ""))).as_py() or 0
            width += 4 * (pc.max(pc.list_value_length(column)).as_py() or 0)
    return width
