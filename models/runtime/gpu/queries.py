"""Queries that stay on the device, so that the scan follows the towers with no wait."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from adloom.models.interface import ExpertQuery, Floats
from adloom.models.runtime.gpu.graphs import Download


@dataclass(frozen=True, eq=False)
class DeviceQuery:
    """An `ExpertQuery` as a row of a batch. Reading it on the host waits, unless a later result has come."""

    batch: Tensor  # [requests, 2E, d + 1]: the weights, and then the offset
    row: int
    copy: Download

    @property
    def weights(self) -> Floats:
        return self.copy.get()[self.row, :, :-1]

    @property
    def offsets(self) -> Floats:
        return self.copy.get()[self.row, :, -1]

    def __iter__(self) -> Iterator[Floats]:
        return iter((self.weights, self.offsets))


def device_queries(batch: Tensor) -> list[ExpertQuery]:
    copy = Download(batch)
    return cast(list[ExpertQuery], [DeviceQuery(batch, row, copy) for row in range(len(batch))])
