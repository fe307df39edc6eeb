"""Collectives in one training step of the ranker on two processes, counted as they are dispatched."""

import os
from collections import Counter

import pyarrow as pa
import torch
import torch.multiprocessing
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from adloom.models.inputs.encoder import Encoder
from adloom.models.inputs.fields import SIDES, Field
from adloom.models.nn.ranker import RankerNetwork
from adloom.models.training.fitting import Fitter
from adloom.models.training.objectives import RankingObjective
from adloom.models.training.sharding import ProcessGroup, join_process_group
from adloom.offline.training.evaluation import workspace
from adloom.offline.training.shards import Shards
from adloom.schemas.settings.training import TrainingSettings
from adloom.streams.local.processes import free_port

PROCESSES = 2


class _Count(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.found = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d":
            size = max(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
            # What each process sends round a ring; an all-reduce goes round twice.
            rounds = 2 if "allreduce" in operation.name() else 1
            self.found.update(collectives=1, bytes=rounds * size * (PROCESSES - 1) // PROCESSES)
        return operation(*args, **(kwargs or {}))


def collectives(fields: list[Field], rows: pa.Table) -> dict[str, int]:
    """With the default settings and a full vocabulary, against sharding every parameter."""
    queue = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(_process, (free_port(), fields, rows, queue), PROCESSES)
    return queue.get()


def _process(rank: int, port: int, fields: list[Field], rows: pa.Table, queue) -> None:
    os.environ.update(
        RANK=str(rank), WORLD_SIZE=str(PROCESSES), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    settings = TrainingSettings()
    encoder = Encoder(fields, settings.max_ids, 1)
    batch = {name: part for side in SIDES for name, part in encoder.encode(rows, side).named(side).items()}
    batch |= {name: torch.zeros(len(rows)) for name in ("clicked", "converted")}
    batch["position"] = torch.ones(len(rows), dtype=torch.int64)
    figures = {}
    with join_process_group("cpu", 0), workspace() as folder:
        examples = Shards(folder / "rows")
        examples.add(batch, torch.ones(len(rows), dtype=torch.bool))
        for name, above in {"delegated": settings.shard_above, "all_sharded": 0}.items():
            group, ranker = (
                ProcessGroup("cpu", rank, PROCESSES, above),
                RankerNetwork(encoder, settings.ranker),
            )
            fitter = Fitter(ranker, RankingObjective(batch, 1), examples, settings.ranker, 0, group)
            fitter.learn(batch)
            with _Count() as count:
                fitter.learn(batch)
            figures |= {f"{name}_{what}_per_step": value for what, value in count.found.items()}
    if rank == 0:
        queue.put(figures)
