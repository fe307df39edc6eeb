"""Writing a gap in the archive again, from Kafka."""

import logging
import threading

from adloom.schemas.settings import Settings
from adloom.storage.archive import Archive
from adloom.storage.archive.archive import empty_rows
from adloom.storage.archive.gaps import Gap
from adloom.storage.archive.pending import Pending
from adloom.storage.clock import now_ms
from adloom.streams.kafka.archive_rows import datasets_by_topic, record_rows
from adloom.streams.kafka.reader import Reader
from adloom.streams.kafka.topics import Topics

_READ_LIMIT = 256
_FLUSH_BYTES = 64 << 20

log = logging.getLogger(__name__)


def refill(settings: Settings, archive: Archive, gap: Gap, stop: threading.Event) -> None:
    """Write as much of it as Kafka still has."""
    by_topic = datasets_by_topic(Topics.of(settings.kafka))
    topic = next(topic for topic, datasets in by_topic.items() if gap.dataset in datasets)
    key = topic, gap.partition
    with Reader(settings.kafka, {"auto.offset.reset": "error"}) as reader:
        start, end = max(gap.start, reader.starts([key])[key]), min(gap.end, reader.ends([key])[key])
        if start >= end:
            return
        pending = Pending(gap.dataset, gap.partition, start, empty_rows(gap.dataset, settings.attributes))
        reader.assign({key: start})
        for messages in reader.read_until({key: end}, _READ_LIMIT):
            if stop.is_set():
                return
            for dataset, table in record_rows(by_topic[topic], messages):
                if dataset == gap.dataset:
                    pending.add(table)
            if pending.nbytes >= _FLUSH_BYTES:
                list(pending.flush(archive, min(reader.positions[key], end), now_ms()))
        list(pending.flush(archive, end, now_ms()))
    log.warning(
        "Offsets %d to %d of %s, partition %d, were missing and are archived again.", start, end - 1, *gap[:2]
    )
