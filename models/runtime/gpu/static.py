"""The layers whose shapes depend on their data, in forms that a graph can record."""

import copy
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adloom.models.nn.layers import FieldPool, HistoryEmbedding

Network = TypeVar("Network", bound=nn.Module)


class StaticPool(nn.Module):
    """`FieldPool`, which here reads the unknown ids too and gives them no weight."""

    def __init__(self, pool: FieldPool) -> None:
        super().__init__()
        self.fields, owners = pool.fields, pool.field_of_column
        self._members_fw = (owners == torch.arange(pool.fields, device=owners.device).unsqueeze(1)).float()

    def forward(self, table: Tensor, ids_nw: Tensor) -> Tensor:
        if not self.fields:
            return table.new_zeros((len(ids_nw), 0, table.shape[1]))
        known_nfw = self._members_fw * (ids_nw != 0).unsqueeze(1)
        return known_nfw / known_nfw.sum(2, keepdim=True).clamp(min=1) @ F.embedding(ids_nw, table)

    def summed(self, table: Tensor, ids_nw: Tensor) -> Tensor:
        return self.forward(table, ids_nw).sum(1)


class StaticHistory(nn.Module):
    """`HistoryEmbedding`, which here embeds an ad as often as it is listed."""

    def __init__(self, history: HistoryEmbedding) -> None:
        super().__init__()
        self.pool_ad, self.pool_lists = StaticPool(history.pool_ad), StaticPool(history.pool_lists)
        self._recent = history.recent_columns

    def forward(self, table: Tensor, history_bw: Tensor, ads: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        items, recent = self.pool_ad.summed(table, ads), history_bw[:, self._recent]
        return F.embedding(recent, items), recent > 0, self.pool_lists(items, history_bw)


def static_copy(network: Network) -> Network:
    """The network with those layers replaced. It shares the weights."""
    shared: dict[int, object] = {id(each): each for each in (*network.parameters(), *network.buffers())}
    for module in network.modules():
        if isinstance(module, FieldPool):
            shared[id(module)] = StaticPool(module)
        elif isinstance(module, HistoryEmbedding):
            shared[id(module)] = StaticHistory(module)
    return copy.deepcopy(network, shared)
