"""One model's quantized vectors for the whole catalogue."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.kernels.hashing import hash_strings
from adloom.models.interface import Retriever
from adloom.operators.index.layout import TILE, Ads
from adloom.operators.index.quantize import finite, quantize
from adloom.operators.tables.columns import grown


class Embedded(NamedTuple):
    """Some ads as a model sees them. Their biases lack the bids' part."""

    ads: Ads
    bids: np.ndarray


def embed(model: Retriever, ads: pa.Table, bid_weight: float) -> Embedded:
    vectors, biases = model.embed_ads(ads)
    bids = bid_weight * np.log(_typical_ecpm(ads, model.mean_click_rate))
    return Embedded(Ads(*quantize(vectors), biases, hash_strings(ads["ad_id"]).view(np.int64)), bids)


class Embeddings:
    def __init__(self, model: Retriever) -> None:
        self.model = model
        self.ads = Ads.empty(model.dim)
        self.placed: Any = None  # `ads` where the kernel reads them
        self.stale: list[np.ndarray] = []  # slots written in the catalogue while this waits to be switched to
        self._bids = np.zeros(0, np.float32)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in (*self.ads, self._bids))

    def reserve(self, capacity: int) -> None:
        self.ads = Ads(*(grown(column, capacity, TILE) for column in self.ads))
        self._bids = grown(self._bids, capacity, TILE)

    def write(self, slots: np.ndarray, embedded: Embedded) -> None:
        for column, values in zip(self.ads, embedded.ads, strict=True):
            column[slots] = values
        self._bids[slots] = embedded.bids
        self.set_bias(slots, embedded.ads.biases)

    def set_bias(self, slots: np.ndarray, biases: np.ndarray) -> None:
        self.ads.biases[slots] = finite(biases) + self._bids[slots]


def _typical_ecpm(ads: pa.Table, click_rate: float) -> np.ndarray:
    """eCPM at the mean click rate, in units of currency and at least a micro."""
    bids = ads["bid_micros"].fill_null(0).to_numpy()
    per_thousand = pc.equal(ads["bid_type"], "cpm").fill_null(False).to_numpy()
    ecpm: np.ndarray = np.maximum(bids * np.where(per_thousand, 1.0, 1000 * click_rate), 1) / 1e6
    return ecpm
