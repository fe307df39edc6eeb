import pyarrow as pa
import pytest

from adloom.schemas.codecs import log
from adloom.schemas.errors import AdloomError
from adloom.schemas.tables import event_schema


def test_a_batch_keeps_its_kind_rows_and_declared_types(attributes):
    table = pa.Table.from_pylist([{"event_id": "e", "ad__tags": ["x"]}], event_schema(attributes))
    kind, decoded = log.decode_batch(log.encode_batch("events", table))
    assert kind == "events"
    assert decoded.equals(table, check_metadata=True)


def test_uneven_rows_are_cut_into_records_that_fit():
    table = pa.table({"text": ["x" * 400_000] * 5 + ["y"] * 5000})
    records = [record for _, record in log.encode_records("events", table)]
    assert max(map(len, records)) <= log.FULL_RECORD_BYTES
    assert pa.concat_tables(log.decode_batch(record)[1] for record in records) == table


def test_records_of_the_catalogue_are_small_enough_to_fold_between_requests():
    table = pa.table({"text": ["y"] * 2000 + ["x" * 100_000] + ["z" * 3000] * 300})
    parts = [log.decode_batch(record)[1] for _, record in log.encode_records("ads", table)]
    assert pa.concat_tables(parts) == table
    assert len(parts) < 80
    for part in parts:
        assert len(part) == 1 or (len(part) <= log.MAX_CATALOG_ROWS and part.nbytes <= log.MAX_CATALOG_BYTES)


def test_newer_and_foreign_records_are_refused(monkeypatch):
    table = pa.table({"a": [1]})
    unknown_kind = log.encode_batch("forget", table)
    with monkeypatch.context() as patch:
        patch.setattr(log, "FORMAT_VERSION", 2)
        newer = log.encode_batch("events", table)
    for record, words in [
        (unknown_kind, "upgrade"),
        (newer, "upgrade"),
        (b"{}", "not written"),
        (b"", "not written"),
    ]:
        with pytest.raises(AdloomError, match=words):
            log.decode_batch(record)


@pytest.mark.parametrize("times", [[5, 6, 7], [5, None, 7]])
def test_a_restamped_record_differs_only_in_its_time(times):
    table = pa.table({"event_id": ["a", None, "ccc"], "logged_at": times, "value": [1.5, None, 2.0]})
    record = log.encode_batch("events", table)
    kind, stamped = log.decode_batch(log.restamped(record, log.decode_batch(record)[1], 1_700_000_000_000))
    assert (kind, stamped.to_pydict()) == (
        "events",
        table.to_pydict() | {"logged_at": [1_700_000_000_000] * 3},
    )
