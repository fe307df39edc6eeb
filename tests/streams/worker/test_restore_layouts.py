"""Which snapshots a worker starts from, when several numbers of shards have left some."""

import logging

from adloom.schemas.shards import WHOLE, Shard
from tests.streams.worker.test_resharding import project  # noqa: F401


def test_the_layout_that_is_furthest_on_is_restored_and_in_a_tie_the_workers_own(project, caplog):  # noqa: F811
    def restored(shard):
        caplog.clear()
        return project.start(shard), caplog.messages[0]

    caplog.set_level(logging.INFO, "adloom.streams.worker.restore")
    whole = project.start(WHOLE)
    for count in (1, 2, 3):
        project.pass_days()
        for shard in Shard.all(count):
            project.snapshot(project.start(shard))
    worker, said = restored(WHOLE)
    assert said.startswith("Restored snapshots/shards/0-of-3/")
    project.assert_like(project.follow(whole), [worker])

    project.snapshot(worker)
    assert restored(WHOLE)[1].startswith("Restored snapshots/recent/")
    assert restored(Shard(1, 3))[1].startswith("Restored snapshots/shards/1-of-3/")
