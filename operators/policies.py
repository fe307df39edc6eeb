"""Policies: the steps between ranking and the auction."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from adloom.operators.batch import RequestBatch
from adloom.operators.market.auction import BARRED, Bids, Ints
from adloom.operators.market.pacing import MULTIPLIERS, Pacer
from adloom.operators.tables.sorted_runs import key_of

_CPA = key_of("cpa")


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
class ConversionBids:
    """A bid for a conversion becomes one for a click."""

    default: float  # the probability of a conversion, where the model predicts none

    def __call__(self, batch: RequestBatch, bids: Bids) -> Bids:
        per_conversion = batch.ads.held_words("bid_type") == _CPA
        if not np.count_nonzero(per_conversion):
            return bids
        unknown = per_conversion & np.isnan(batch.p_conversion)
        batch.p_conversion = np.where(unknown, self.default, batch.p_conversion.astype(np.float64))
        return bids._replace(micros=scaled(bids.micros, np.where(per_conversion, batch.p_conversion, 1)))


@dataclass(frozen=True)
class Pacing:
    """A paced campaign bids less by its multiplier, and never more for a click than it has left."""

    pacer: Pacer

    def __call__(self, batch: RequestBatch, bids: Bids) -> Bids:
        if not self.pacer:
            return bids
        batch.paces = paces = self.pacer.paces(batch.ads.held_words("campaign_id"), batch.now)
        micros = scaled(bids.micros, MULTIPLIERS[paces.steps])
        np.minimum(micros, paces.left, out=micros, where=bids.per_click)
        return bids._replace(micros=micros, floors=np.where(paces.left, bids.floors, BARRED))


@dataclass(frozen=True)
class MinClickProbability:
    """An ad that is less likely to be clicked stays out of the auction, and so sets no price either."""

    least: float

    def __call__(self, batch: RequestBatch, bids: Bids) -> Bids:
        return bids._replace(floors=np.where(batch.p_click >= np.float32(self.least), bids.floors, BARRED))


def scaled(micros: Ints, factors: np.ndarray) -> Ints:
    """Rounded down, but for a double's own error. Every bid is exact as one."""
    return np.asarray(micros * factors + 1e-6, np.int64)
