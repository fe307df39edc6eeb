"""How a program's sources are read from tables of one schema, with a single call for all common columns."""

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from adloom.operators.features.graph import Node
from adloom.operators.features.kernels import arrow
from adloom.operators.features.kernels.words import Words
from adloom.schemas.words import Analyzed

_KINDS = {
    (pa.bool_(), "bool"): arrow.BOOL,
    (pa.int32(), "int"): arrow.INT32,
    (pa.int64(), "int"): arrow.INT64,
    (pa.float32(), "float"): arrow.FLOAT32,
    (pa.float64(), "float"): arrow.FLOAT64,
    (pa.string(), "string"): arrow.STRING,
}
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ArrowSources:
    """The sources that `read` fills, and the `others`, which need a conversion or are of the wrong type."""

    def __init__(self, schema: pa.Schema, sources: Sequence[Node], slots: Mapping[str, int]) -> None:
        self.schema, self.others = schema, []
        common = []
        for node in sources:
            index = schema.get_field_index(node.params[0])
            kind = arrow.ABSENT if index < 0 else _kind(schema.field(index).type, node)
            if kind is None or Analyzed.named(node.params[0]):
                self.others.append(node)
            else:
                common.append((slots[node.id], index, kind))
        self._common = np.array(common, np.int64).reshape(-1, 3)

    def read(self, batch: pa.RecordBatch, frame: Words, first_row: int) -> bool:
        """False if the frame's arena is too small."""
        _, capsule = batch.__arrow_c_array__()
        at = _capsule_address(capsule, b"arrow_array")
        return arrow.read_batch(at, self._common, frame, first_row, np.empty(256, np.uint64))


def _kind(held: pa.DataType, node: Node) -> int | None:
    if node.op != "input":
        return None
    if node.dtype == "string[]" and pa.types.is_list(held) and held.value_type == pa.string():
        return arrow.STRINGS
    return _KINDS.get((held, node.dtype))
