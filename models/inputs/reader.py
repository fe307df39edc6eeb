"""A model's raw inputs, with the ads in users' histories as the catalogue describes them."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from msgspec.structs import replace

from adloom.models.inputs.columns import ColumnReader, Keys, Read
from adloom.models.inputs.fields import SIDES, Field, FieldKind, Side, select, width_of
from adloom.models.interface import Requests
from adloom.schemas.rows import Rows


class RequestInputs(NamedTuple):
    own: Read
    history: npt.NDArray[np.int32]  # rows of the two below, whose row 0 is no ad
    ad_keys: Keys  # of each ad's id fields
    undescribed: npt.NDArray[np.bool_]  # the ads of which only the id is known


class InputReader:
    def __init__(self, fields: Sequence[Field]) -> None:
        def of(side: Side) -> list[Field]:
            return [field for kind in get_args(FieldKind) for field in select(fields, side, kind)]

        lists = select(fields, "request", "history")
        self._sides = {side: ColumnReader(of(side)) for side in SIDES}
        self._candidates = ColumnReader(of("ad") + of("pair"))
        # The model knows an ad by its key, and the catalogue by its plain hash.
        self._requests = ColumnReader([*of("request"), *(replace(field, namespace="") for field in lists)])
        self._ads = ColumnReader(select(fields, "ad", "id"))
        self._ids, self._listed = width_of(select(fields, "request", "id")), width_of(lists)

    def read(self, rows: Rows | pa.Table, side: Side) -> Read:
        """The keys of the id fields and then of the histories; the numbers and then the vectors."""
        return self._sides[side].read(rows)

    def candidates(self, rows: Rows) -> Read:
        """The ads' side, and then the pairs'."""
        return self._candidates.read(rows)

    def requests(self, requests: Requests) -> RequestInputs:
        (keys, floats), end = self._requests.read(requests.rows), self._ids + self._listed
        listed, fields = keys[:, self._ids : end], self._ads.fields
        if requests.describe and listed.any():
            ad_keys = self._ads.read(requests.describe(np.append(0, keys[:, end:]))).keys
        else:
            ad_keys = np.zeros((1 + listed.size, width_of(fields)), np.int64)
        undescribed = ad_keys[:, 0] == 0
        ad_keys[1:, 0] = listed.ravel()
        history = np.arange(1, len(ad_keys), dtype=np.int32).reshape(listed.shape)
        return RequestInputs(Read(keys[:, : self._ids], floats), history, ad_keys, undescribed)
