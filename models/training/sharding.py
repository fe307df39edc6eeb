"""Training under torchrun: FSDP2 shards the large parameters, and the small ones are replicated.

A sharded parameter costs an all-gather and a reduce-scatter for its block at every step. All the small
ones together cost one all-reduce.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from adloom.models.nn.retriever import Expert
from adloom.models.nn.wukong import Block
from adloom.schemas.errors import AdloomError

T = TypeVar("T")

# The others wait for the first process while it prepares the rows.
_TIMEOUT = timedelta(hours=12)


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place among those that train together."""

    device: str = "cpu"
    rank: int = 0
    size: int = 1
    shard_above: int = 0

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """The first process's value, in every process."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def lead(self, work: Callable[[], T]) -> T:
        """Only the first process does the work. All get its result, or raise its error."""
        outcome: T | AdloomError | None = None
        if self.leads:
            try:
                outcome = work()
            except AdloomError as error:
                outcome = error
        outcome = self.broadcast(outcome)
        if isinstance(outcome, AdloomError):
            raise outcome
        return cast(T, outcome)

    def shard(self, network: nn.Module) -> None:
        """Shard, block by block, the parameters with more than `shard_above` elements."""
        if self.size == 1:
            return
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(torch.device(self.device).type, (self.size,))
        small = {parameter for parameter in network.parameters() if parameter.numel() <= self.shard_above}
        blocks = [module for module in network.modules() if isinstance(module, Block | Expert)]
        for unit in (*blocks, network):
            if any(parameter not in small for parameter in unit.parameters()):
                fully_shard(unit, mesh=mesh, ignored_params=small)

    def reduce_and_clip(self, parameters: Sequence[Tensor], max_norm: float, unclipped: Tensor) -> None:
        """Average the replicated gradients, which FSDP2 leaves alone, and clip those of `parameters`."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        shards = [local(gradient) for gradient in gradients if is_sharded(gradient)]
        replicas = [gradient for gradient in gradients if not is_sharded(gradient)]
        square = self._square_norm(shards)
        if self.size > 1:
            # The shards' norm rides along with the small gradients, and so costs no collective of its own.
            reduced = replicas + ([] if unclipped.grad is None or is_sharded(unclipped) else [unclipped.grad])
            flat = torch.cat([*(gradient.flatten() / self.size for gradient in reduced), square])
            dist.all_reduce(flat)
            *parts, square = flat.split([*(gradient.numel() for gradient in reduced), 1])
            for gradient, part in zip(reduced, parts, strict=True):
                gradient.copy_(part.view(gradient.shape))
        norm = (square + self._square_norm(replicas)).sqrt()
        if norm > max_norm:
            torch._foreach_mul_(shards + replicas, float(max_norm / norm))

    def _square_norm(self, tensors: list[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(tensors, foreach=True).square().reshape(1).to(self.device)


@contextmanager
def join_process_group(device: str, shard_above: int) -> Iterator[ProcessGroup]:
    """The process group that torchrun started, or a group of one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup(device)
        return
    if os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]) != os.environ["WORLD_SIZE"]:
        raise AdloomError("the processes share their rows through local files; run torchrun on one machine.")
    if device == "cuda":
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "nccl", timeout=_TIMEOUT)
    try:
        yield ProcessGroup(device, dist.get_rank(), dist.get_world_size(), shard_above)
    finally:
        dist.destroy_process_group()


def is_sharded(tensor: Tensor) -> bool:
    # Importing DTensor takes a second that a single process need not spend.
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """This process's part."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Tensor) -> Tensor:
    """All of it. Every process must ask at the same point."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def placed_like(target: Tensor, tensor: Tensor) -> Tensor:
    """A copy of a whole tensor, sharded if the target is."""
    if not is_sharded(target):
        return tensor.to(target.device, copy=True)
    from torch.distributed.tensor import DTensor, distribute_tensor

    assert isinstance(target, DTensor)
    return distribute_tensor(tensor.clone(), target.device_mesh, target.placements, src_data_rank=None)
