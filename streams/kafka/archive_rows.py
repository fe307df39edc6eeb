"""Kafka records as archive rows."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from confluent_kafka import Message

from adloom.schemas.codecs.log import decode_batch, schema_of
from adloom.schemas.messages import DeadLetter, Result, Retrieval
from adloom.storage.archive.archive import CATALOG_DATASETS, OUTPUT_SCHEMAS, with_place
from adloom.streams.kafka.topics import Topics

log = logging.getLogger(__name__)

_UNREADABLE = (msgspec.DecodeError, ValueError, OverflowError, RecursionError, pa.ArrowException)


class _Output(NamedTuple):
    """An output topic's decoder, and its row in the archive."""

    decoder: msgspec.json.Decoder[Any]
    row: Callable[[Any], dict[str, Any]]


def datasets_by_topic(topics: Topics) -> dict[str, tuple[str, ...]]:
    return {
        topics.log_events: ("events",),
        topics.log_catalog: CATALOG_DATASETS,
        **{topics.named(dataset): (dataset,) for dataset in _OUTPUTS},
    }


def record_rows(datasets: Sequence[str], messages: Sequence[Message]) -> Iterator[tuple[str, pa.Table]]:
    """(dataset, rows) for messages of one partition, in order. `datasets` are those of its topic."""
    if datasets[0] in _OUTPUTS:
        for table in _output_rows(datasets[0], messages):
            yield datasets[0], table
        return
    # A record of the catalogue often has one row, so neighbours with one schema become one table.
    is_catalog = datasets[0] in CATALOG_DATASETS
    for _, run in groupby(
        messages, lambda each: schema_of(each.value() or b"") if is_catalog else each.offset()
    ):
        kind, table = _placed(list(run))
        if len(table):
            yield kind, table


def _placed(records: list[Message]) -> tuple[str, pa.Table]:
    """The kind and the rows of records that share a schema, with their places."""
    kinds, tables = zip(*(decode_batch(record.value() or b"") for record in records), strict=True)
    partition, offsets = records[0].partition() or 0, [record.offset() or 0 for record in records]
    if len(records) == 1:
        return kinds[0], with_place(tables[0], partition, offsets[0])
    places = np.repeat(offsets, list(map(len, tables)))
    table = with_place(pa.concat_tables(tables).combine_chunks(), partition, places)
    rows = np.arange(len(table)) - places.searchsorted(places)
    return kinds[0], table.drop_columns("row").append_column("row", pa.array(rows, pa.int32()))


def _output_rows(dataset: str, messages: Sequence[Message]) -> Iterator[pa.Table]:
    if not messages:
        return
    output = _OUTPUTS[dataset]
    try:
        rows = [
            output.row(output.decoder.decode(message.value() or b"")) | {"logged_at": message.timestamp()[1]}
            for message in messages
        ]
        table = pa.Table.from_pylist(rows, OUTPUT_SCHEMAS[dataset])
    except _UNREADABLE as error:
        if len(messages) > 1:
            for message in messages:
                yield from _output_rows(dataset, [message])
        else:
            place = messages[0].topic(), messages[0].partition(), messages[0].offset()
            log.warning("%s, partition %s, offset %s is not adloom's and is not archived: %s", *place, error)
        return
    yield with_place(table, messages[0].partition() or 0, [message.offset() or 0 for message in messages])


def _result_row(result: Result) -> dict[str, Any]:
    row: dict[str, Any] = msgspec.to_builtins(result)
    row["request"] = msgspec.json.encode(result.request)
    for ad in row["ads"]:
        if "features" in ad:
            ad["features"] = msgspec.json.encode(ad["features"])
    return row


def _dead_letter_row(letter: DeadLetter) -> dict[str, Any]:
    return msgspec.structs.asdict(letter) | {
        "source_partition": letter.partition,
        "source_offset": letter.offset,
    }


_RESULTS = _Output(msgspec.json.Decoder(Result), _result_row)
_OUTPUTS = {
    "results": _RESULTS,
    "served_features": _RESULTS,
    "retrievals": _Output(msgspec.json.Decoder(Retrieval), msgspec.to_builtins),
    "dead_letters": _Output(msgspec.json.Decoder(DeadLetter), _dead_letter_row),
}
