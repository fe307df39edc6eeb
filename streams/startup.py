"""The checks that a process makes before it joins a deployment."""

import logging
import time
from contextlib import suppress

from adloom.schemas.codecs.log import LogIdentity
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.storage.archive import Archive
from adloom.storage.data_dir import Storage
from adloom.streams.kafka.config import consumer_config
from adloom.streams.kafka.topics import TopicAdmin, ensure_topics

OTHER_DATA_DIR = (
    "Other adloom processes use these topics with another data_dir: "
    "share their data_dir, or choose another kafka.prefix."
)

log = logging.getLogger(__name__)


def join_log(settings: Settings) -> LogIdentity:
    """Makes and checks the topics, and ties data_dir to their log."""
    identity, archive = ensure_topics(settings), Archive(Storage(settings))
    if archive.identity() is None:
        cluster = TopicAdmin(settings.kafka)
        # Processes that were just killed stay in their groups for a session.
        session_s = int(consumer_config(settings.kafka).get("session.timeout.ms", 45_000)) / 1000
        deadline = time.monotonic() + session_s + 2
        if has_other_data_dir(cluster, archive):
            log.warning("data_dir is new, but its topics are in use; waiting to see if they stay so.")
        while has_other_data_dir(cluster, archive):
            if time.monotonic() > deadline:
                raise AdloomError(OTHER_DATA_DIR)
            time.sleep(0.25)
    archive.adopt(identity)
    return identity


def has_other_data_dir(cluster: TopicAdmin, archive: Archive) -> bool:
    """A process marks its data_dir before it joins a group, so the groups are asked first."""
    return any(map(cluster.members, ("intake", "workers"))) and archive.identity() is None


def warn_of_foreign_topics(settings: Settings) -> None:
    """For a sender, which may have neither the deployment's data_dir nor the right to see its log."""
    if "://" in settings.data_dir:
        return
    cluster = TopicAdmin(settings.kafka)
    with suppress(AdloomError, OSError):
        archive, marker = Archive(Storage(settings)), [cluster.topics.log_identity]
        if archive.identity() is None and any(cluster.ends(cluster.describe(marker)).values()):
            log.warning(
                "The topics %s* were set up by a run with another data_dir. "
                "If that is another project, give this one its own kafka.prefix.",
                settings.kafka.prefix,
            )
