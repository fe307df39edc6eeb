"""From hashes to embeddings: the part of a network that looks things up, and so is not on its tape."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from adloom.kernels.intrinsics import prefetch
from adloom.kernels.jit import compiled, inlined
from adloom.models.inputs.columns import Keys, Read
from adloom.models.inputs.encoder import Encoder
from adloom.models.interface import EmbeddingRows, Floats
from adloom.models.nn.layers import FieldPool, HistoryEmbedding

_at = np.uint64  # so that Numba adds no test for a negative index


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
        keys, self._known_ads = encoder.keys.numpy(), encoder.known_ads.numpy()
        bits = len(keys).bit_length()
        tops = np.arange(-(1 << bits - 1), (1 << bits - 1) + 1)
        starts = np.searchsorted(keys >> 64 - bits, tops).astype(np.int32)
        self._table = keys, encoder.rows.numpy(), starts, 64 - bits

    def encode(self, read: Read) -> Encoded:
        return Encoded(self.look_up(read.keys), read.floats)

    def encode_requests(self, own: Read, listed: Keys, ads: EmbeddingRows | None) -> EncodedRequests:
        """`ads` has the ids of no ad and of each listed one, as the catalogue has them. It is written."""
        if ads is None:
            ads = np.zeros((1 + listed.size, self._known_ads.shape[1]), np.int32)
        history = self.look_up(listed)
        _complete(ads, self._known_ads, history.ravel())
        return EncodedRequests(self.look_up(own.keys), own.floats, history, ads)

    def look_up(self, keys: Keys) -> EmbeddingRows:
        rows = np.zeros(keys.shape, np.int32)
        _look_up(*self._table, keys.ravel(), rows.ravel())
        return rows


class TapeInputs:
    """Makes a tape's matrix of inputs: each pool's tokens, the floats, and then any history's part."""

    def __init__(self, table: Tensor, *pools: FieldPool, history: HistoryEmbedding | None = None) -> None:
        self._table, self._widths = table.detach().numpy(), np.concatenate([pool.widths for pool in pools])
        dim = table.shape[1]
        self._tokens, self._after = len(self._widths) * dim, 0
        self._history: tuple[Any, Any, Any] | None = None
        if history is not None:
            self._history = history.pool_ad.widths, history.pool_lists.widths, history.recent
            self._after = history.slots * (dim + 1) + history.pool_lists.fields * dim

    def __call__(self, encoded: Encoded | EncodedRequests) -> Floats:
        ids, floats, *history = encoded
        start = self._tokens + floats.shape[1]
        inputs = np.zeros((len(ids), start + self._after), np.float32)
        _pool_all(self._table, ids, self._widths, floats, inputs)
        if self._history:
            (places, ads), table = history, self._table
            items = np.zeros((len(ads) + 1, table.shape[1]), np.float32)  # the last is working room
            _embed_history(table, places, ads, *self._history, items, inputs, start)
        return inputs


@compiled
def _look_up(keys: Any, rows: Any, starts: Any, shift: int, wanted: Any, found: Any) -> None:
    for i, key in enumerate(wanted):
        if key:
            top = (key >> shift) + len(starts) // 2
            for at in range(starts[top], starts[top + 1]):
                if keys[at] == key:
                    found[i] = rows[at]


@compiled
def _complete(ads: Any, known_ads: Any, history: Any) -> None:
    """Turn the listed ads' own ids into their rows of `ads`, or 0 for one of which nothing is known.

    An ad that the catalogue lacks is as training saw it.
    """
    for i, own in enumerate(history):
        ad = ads[i + 1]
        if own and not ad[0]:  # a known ad has its own id, unless the catalogue lacks it
            for column in range(len(ad)):
                ad[column] = known_ads[own, column]
        history[i] = (i + 1) * ad.any()


@compiled
def _pool_all(table: Any, ids: Any, widths: Any, floats: Any, inputs: Any) -> None:
    """`FieldPool`."""
    dim = table.shape[1]
    for id_ in ids.flat:
        prefetch(table, id_ * dim)
    for row in range(len(ids)):
        start = 0
        for field, width in enumerate(widths):
            _add_mean(table, ids[row, start : start + width], inputs[row, field * dim : (field + 1) * dim])
            start += width
        for column in range(floats.shape[1]):
            inputs[row, len(widths) * dim + column] = floats[row, column]


@compiled
def _embed_history(
    table: Any, places: Any, ads: Any, widths: Any, lists: Any, recent: Any, items: Any, inputs: Any, at: int
) -> None:
    """`HistoryEmbedding`: the newest ads, 1 for each that exists, and each list's mean."""
    dim, token = table.shape[1], items[-1]
    for ad in places.flat:
        start = 0
        for width in widths[: len(widths) if ad else 0]:
            token[:] = 0
            _add_mean(table, ads[ad, start : start + width], token)
            _add(token, items[ad])
            start += width
    for row in range(len(places)):
        own, start = inputs[row, at:], 0
        for slot, place in enumerate(recent):
            _add(items[places[row, place]], own[slot * dim :])
            own[len(recent) * dim + slot] = places[row, place] > 0
        for field, width in enumerate(lists):
            first = len(recent) * (dim + 1) + field * dim
            _add_mean(items, places[row, start : start + width], own[first : first + dim])
            start += width


@inlined
def _add_mean(table: Any, ids: Any, token: Any) -> None:
    """Make a token of zeros the mean of the known ids' rows."""
    count = 0
    for id_ in ids:
        if id_ > 0:
            _add(table[np.uint32(id_)], token)
            count += 1
    for i in range(_at(len(token) if count > 1 else 0)):
        token[i] /= np.float32(count)


@inlined
def _add(vector: Any, total: Any) -> None:
    for i in range(_at(len(vector))):
        total[i] += vector[i]
