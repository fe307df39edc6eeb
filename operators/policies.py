"""Policies: the steps between ranking and the auction."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from adloom.operators.batch import RequestBatch
from adloom.operators.market.auction import BARRED, Bids


class Policy(Protocol):
    """A change to the terms on which candidates enter the auction.

    It is a function of the state, the batch's time and each request alone, with any chance taken from a hash
    of the request's id, so that a replay decides alike.
    """

    def __call__(self, batch: RequestBatch, bids: Bids) -> Bids: ...


@dataclass(frozen=True)
class Floor:
    """The least eCPM that is shown. A request may name its own."""

    micros: int

    def __call__(self, batch: RequestBatch, bids: Bids) -> Bids:
        floors = [self.micros if each.floor_micros is None else each.floor_micros for each in batch.requests]
        return bids._replace(floors=np.array(floors, np.int64).repeat(batch.counts))


@dataclass(frozen=True)
class MinClickProbability:
    """An ad that is less likely to be clicked stays out of the auction, and so sets no price either."""

    least: float

    def __call__(self, batch: RequestBatch, bids: Bids) -> Bids:
        return bids._replace(floors=np.where(batch.p_click >= np.float32(self.least), bids.floors, BARRED))
