"""A model's raw inputs, with the ads in users' histories as the catalogue describes them."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from adloom.models.inputs.columns import ColumnReader, Keys, Read
from adloom.models.inputs.fields import SIDES, Field, FieldKind, Side, select, width_of
from adloom.models.interface import Requests
from adloom.schemas.rows import Rows

_NO_AD = np.zeros(1, np.int64)


class RequestInputs(NamedTuple):
    own: Read
    listed: Keys  # of the ads in the histories, [requests, places]
    described: Rows | None  # a row for no ad, and then one for each of those


class InputReader:
    def __init__(self, fields: Sequence[Field]) -> None:
        def of(side: Side) -> list[Field]:
            return [field for kind in get_args(FieldKind) for field in select(fields, side, kind)]

        lists = select(fields, "request", "history")
        self._sides = {side: ColumnReader(of(side)) for side in SIDES}
        self._candidates = ColumnReader([each for each in of("ad") if not each.has_ids] + of("pair"))
        # The model knows an ad by its key, and the catalogue by its plain hash.
        self._requests = ColumnReader([*of("request"), *(replace(field, namespace="") for field in lists)])
        self._ads = ColumnReader(select(fields, "ad", "id"))
        self._ids, self._listed = width_of(select(fields, "request", "id")), width_of(lists)

    def read(self, rows: Rows | pa.Table, side: Side) -> Read:
        """The keys of the id fields and then of the histories; the numbers and then the vectors."""
        return self._sides[side].read(rows)

    def ad_keys(self, ads: Rows | pa.Table) -> Keys:
        """The keys of the ads' id fields."""
        return self._ads.read(ads).keys

    def candidates(self, rows: Rows) -> Read:
        """The ads' side without its id fields, and then the pairs'."""
        return self._candidates.read(rows)

    def requests(self, requests: Requests) -> RequestInputs:
        (keys, floats), end = self._requests.read(requests.rows), self._ids + self._listed
        listed, described = keys[:, self._ids : end], None
        if requests.describe and np.count_nonzero(listed):
            described = requests.describe(np.concatenate((_NO_AD, keys[:, end:]), axis=None))
        return RequestInputs(Read(keys[:, : self._ids], floats), listed, described)
