"""One pass over the training rows, in bounded memory, that yields the encoder."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import torch

from adloom.models.inputs.columns import ColumnReader, Keys, band_keys
from adloom.models.inputs.encoder import BINS, Encoder, Scaler
from adloom.models.inputs.fields import AD_IDS, SIDES, Field, longest_list, select
from adloom.schemas.rows import ArrowRows

MAX_WIDTH = {"id": 32, "history": 64, "number": 8}
MIN_COUNT = 2
SAMPLE_ROWS = 20_000
BANDS = 8
# An outlier is this many spreads from the median. Only a number's outer bins feel one, so it has more room.
_NUMBER_SPREADS, _VECTOR_SPREADS = 1000, 10


class FrequentKeys:
    """Counts keys exactly up to four times `limit` distinct ones; past that the rarest are forgotten."""

    def __init__(self, limit: int) -> None:
        self._room = 4 * limit
        self.keys: Keys = np.empty(0, np.int64)
        self.counts: Keys = np.empty(0, np.int64)

    def add(self, keys: Keys) -> None:
        new, counts = np.unique(keys[keys != 0], return_counts=True)
        self.keys, places = np.unique(np.concatenate([self.keys, new]), return_inverse=True)
        self.counts = np.bincount(places, np.concatenate([self.counts, counts])).astype(np.int64)
        if len(self.keys) > self._room:
            kept = np.argpartition(-self.counts, self._room // 2)[: self._room // 2]
            self.keys, self.counts = self.keys[kept], self.counts[kept]

    def most_frequent(self, limit: int, min_count: int) -> Keys:
        kept = np.argsort(-self.counts, kind="stable")[:limit]
        return self.keys[kept[self.counts[kept] >= min_count]]

    def take(self, limit: int, min_count: int) -> Keys:
        """`most_frequent`, which are then forgotten."""
        taken = self.most_frequent(limit, min_count)
        others = ~np.isin(self.keys, taken)
        self.keys, self.counts = self.keys[others], self.counts[others]
        return taken


class EncoderBuilder:
    """Finds the lists' widths, the `max_ids` most frequent ids, and the spread of every number."""

    def __init__(self, fields: Sequence[Field], max_ids: int, seed: int) -> None:
        self._fields = list(fields)
        self._max_ids = max_ids
        self._ads, self._others = FrequentKeys(max_ids), FrequentKeys(max_ids)
        self._random = np.random.default_rng(seed)
        self._sample: pa.Table | None = None
        self._lots = np.empty(0)

    def add(self, table: pa.Table) -> None:
        self._fields = [_widen(field, table) for field in self._fields]
        ids = [field for field in self._fields if field.has_ids]
        self._ads.add(ColumnReader([f for f in ids if f.namespace == AD_IDS]).read(table).keys)
        self._others.add(ColumnReader([f for f in ids if f.namespace != AD_IDS]).read(table).keys)
        self._draw(table.select([field.column for field in self._fields if not field.has_ids]))

    def encoder(self, scales_of: Encoder | None = None) -> Encoder:
        """The encoder, with `known_ads` still to fill. A warm start keeps the earlier widths and scales."""
        fields = scales_of.fields if scales_of else [*self._fields, *self._banded()]
        bands = [key for field in fields if field.edges for key in band_keys(field)]
        others = self._others.most_frequent(max(self._max_ids // 2 - len(bands), 0), MIN_COUNT)
        others = np.concatenate([np.array(bands, np.int64), others])
        encoder = Encoder.of(fields, self._ads.most_frequent(max(self._max_ids - len(others), 1), 1), others)
        for side in SIDES:
            scaler = encoder.scaler(side)
            if scales_of:
                scaler.load_state_dict(scales_of.scaler(side).state_dict())
            elif scaler.width:
                _fit_numbers(scaler, ColumnReader(select(fields, side, "number")).read(self._sample).floats)
                _fit_vectors(scaler, ColumnReader(select(fields, side, "vector")).read(self._sample).floats)
        return encoder

    def _banded(self) -> Iterator[Field]:
        """An id field for each number of an ad, since an ad in a history brings only its ids."""
        for field in select(self._fields, "ad", "number"):
            values = ColumnReader([field]).read(self._sample).floats[:, 0]
            if len(np.unique(values := values[np.isfinite(values)])) > 1:
                edges = np.quantile(values, np.arange(1, BANDS) / BANDS, method="nearest")
                edges = np.unique(np.maximum(edges, values[values > values.min()].min()))
                yield Field(
                    field.column, "ad", "id", 1, f"{field.column} band", field.dtype, tuple(edges.tolist())
                )

    def _draw(self, table: pa.Table) -> None:
        """Keep the rows with the lowest random lots: a uniform sample of all rows so far."""
        if not table.num_columns:
            return
        lots = np.concatenate([self._lots, self._random.random(table.num_rows)])
        rows = table if self._sample is None else pa.concat_tables([self._sample, table])
        kept = np.argsort(lots)[:SAMPLE_ROWS]
        self._sample, self._lots = rows.take(kept), lots[kept]


def _widen(field: Field, table: pa.Table) -> Field:
    if field.kind == "vector":
        return field
    width = min(max(field.width, longest_list(ArrowRows(table).column(field.column))), MAX_WIDTH[field.kind])
    return msgspec.structs.replace(field, width=width)


def _is_typical(values: npt.NDArray[np.float32], spreads: int) -> npt.NDArray[np.bool_]:
    """Finite, and no outlier. The spread leaves out values at the median, of which a sparse input is full."""
    is_finite: npt.NDArray[np.bool_] = np.isfinite(values)
    if not is_finite.any():
        return is_finite
    distances = np.abs(values.astype(np.float64) - np.quantile(values[is_finite], 0.5, method="lower"))
    away = distances[is_finite & (distances > 0)]
    return distances <= spreads * np.quantile(away, 0.9, method="lower") if len(away) else is_finite


def _fit_numbers(scaler: Scaler, sample: npt.NDArray[np.float32]) -> None:
    for index, values in enumerate(sample.T):
        distinct, counts = np.unique(values[_is_typical(values, _NUMBER_SPREADS)], return_counts=True)
        if len(distinct) < 2:
            continue
        # A value that most rows share, such as a count of 0, takes one knot and leaves the rest to others.
        spread = np.repeat(distinct, np.minimum(counts, len(values) // BINS + 1))
        knots = np.unique(np.quantile(spread, np.linspace(0, 1, BINS + 1), method="nearest"))
        scaler.left[index, : len(knots) - 1] = torch.from_numpy(knots[:-1])
        scaler.slope[index, : len(knots) - 1] = 1 / torch.from_numpy(knots).diff()
    scaler.centre = scaler.numbers(torch.from_numpy(sample)).mean(0)


def _fit_vectors(scaler: Scaler, sample: npt.NDArray[np.float32]) -> None:
    typical = sample.copy()
    for column in typical.T:
        column[~_is_typical(column, _VECTOR_SPREADS)] = np.nan
    values = torch.from_numpy(typical)
    scaler.vector_mean = values.nanmean(0).nan_to_num()
    variance = (values - scaler.vector_mean).square().nanmean(0)
    varies = variance.sqrt() > 1e-5 * scaler.vector_mean.abs()  # a constant's variance is rounding error
    scaler.vector_scale = (variance * scaler.vector_width).rsqrt().nan_to_num(0, 0) * varies
