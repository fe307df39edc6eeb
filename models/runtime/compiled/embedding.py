"""From hashes to embeddings: the part of a network that looks things up, and so is not on its tape."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from torch import Tensor

from adloom.kernels.jit import compiled
from adloom.models.inputs.columns import Read
from adloom.models.inputs.encoder import Encoder
from adloom.models.inputs.reader import RequestInputs
from adloom.models.interface import Floats
from adloom.models.nn.layers import HistoryEmbedding

EmbeddingRows = npt.NDArray[np.int32]


class Encoded(NamedTuple):
    ids: EmbeddingRows
    floats: Floats


class EncodedRequests(NamedTuple):
    ids: EmbeddingRows
    floats: Floats
    history: EmbeddingRows  # rows of `history_ads`
    history_ads: EmbeddingRows


class Vocabulary:
    """`Encoder`'s look-ups. Hashes are spread evenly, so their top bits say where among the keys to start."""

    def __init__(self, encoder: Encoder) -> None:
        self._keys, self._rows = encoder.keys.numpy(), encoder.rows.numpy()
        self._known_ads = encoder.known_ads.numpy()
        bits = len(self._keys).bit_length()
        self._shift = 64 - bits
        tops = np.arange(-(1 << bits - 1), (1 << bits - 1) + 1)
        self._starts = np.searchsorted(self._keys >> self._shift, tops).astype(np.int32)

    def encode(self, read: Read) -> Encoded:
        return Encoded(self.look_up(read.keys), read.floats)

    def encode_requests(self, requests: RequestInputs) -> EncodedRequests:
        ads, history = self.look_up(requests.ad_keys), requests.history.copy()
        _complete(ads, requests.undescribed, self._known_ads, history.ravel())
        return EncodedRequests(*self.encode(requests.own), history, ads)

    def look_up(self, keys: npt.NDArray[np.int64]) -> EmbeddingRows:
        rows = np.zeros(keys.shape, np.int32)
        _look_up(self._keys, self._rows, self._starts, self._shift, keys.ravel(), rows.ravel())
        return rows


def pool(widths: npt.NDArray[np.int64], table: Floats, ids: EmbeddingRows) -> Floats:
    """`FieldPool`, for fields of these widths: [rows, fields * d]."""
    tokens = np.zeros((len(ids), len(widths), table.shape[1]), np.float32)
    _pool(table, ids, widths, tokens)
    return tokens.reshape(len(ids), len(widths) * table.shape[1])


def embed_history(
    history: HistoryEmbedding, table: Floats, places: EmbeddingRows, ads: EmbeddingRows
) -> list[Floats]:
    """`HistoryEmbedding`: the newest ads, 1 for each that exists, and each list's mean."""
    items = pool(history.pool_ad.widths, table, ads).reshape(len(ads), -1, table.shape[1]).sum(1)
    recent = places.take(history.recent, 1)
    newest = items.take(recent, 0).reshape(len(places), -1)
    return [newest, (recent > 0).astype(np.float32), pool(history.pool_lists.widths, items, places)]


def table_of(embeddings: Tensor) -> Floats:
    return embeddings.detach().numpy()


@compiled
def _look_up(keys: Any, rows: Any, starts: Any, shift: int, wanted: Any, found: Any) -> None:
    for i, key in enumerate(wanted):
        if key:
            top = (key >> shift) + len(starts) // 2
            for at in range(starts[top], starts[top + 1]):
                if keys[at] == key:
                    found[i] = rows[at]


@compiled
def _complete(ads: Any, undescribed: Any, known_ads: Any, history: Any) -> None:
    """An undescribed ad is as training saw it. One of which nothing is known leaves its history."""
    for i, ad in enumerate(history):
        own, known = ads[ad, 0], False
        for column in range(ads.shape[1]):
            if undescribed[ad]:
                ads[ad, column] = known_ads[own, column]
            known |= ads[ad, column] != 0
        history[i] *= known


@compiled
def _pool(table: Any, ids: Any, widths: Any, tokens: Any) -> None:
    dim = np.uint64(table.shape[1])  # unsigned, so that Numba adds no test for negative indices
    for row in range(len(ids)):
        start = 0
        for field, width in enumerate(widths):
            count = 0
            for column in range(start, start + width):
                id_ = np.uint32(ids[row, column])
                if id_ > 0:
                    count += 1
                    for i in range(dim):
                        tokens[row, field, i] += table[id_, i]
            if count > 1:
                for i in range(dim):
                    tokens[row, field, i] /= np.float32(count)
            start += width
