"""Between NumPy and Arrow by their buffers.

A request handles a few hundred rows with cold caches. There, each of Arrow's converters and compute
functions takes tens of microseconds to start, which is far more than its work.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Mask = NDArray[np.bool_]


def null_mask(array: pa.Array) -> Mask:
    """True at each null."""
    nulls, rows = array.null_count, len(array)
    if nulls in (0, rows):
        return np.full(rows, nulls > 0)
    first, skipped = divmod(array.offset, 8)
    bits = np.frombuffer(array.buffers()[0], np.uint8, offset=first)
    mask: Mask = np.unpackbits(bits, count=skipped + rows, bitorder="little")[skipped:] == 0
    return mask


def list_bounds(lists: pa.ListArray) -> NDArray[np.int32]:
    """List i is `lists.values[bounds[i] : bounds[i + 1]]`, unless it is null."""
    return np.frombuffer(lists.buffers()[1], np.int32, len(lists) + 1, 4 * lists.offset)


def number_array(type_: pa.DataType, values: NDArray[Any], valid: Mask) -> pa.Array:
    """The array shares `values`, which must be contiguous and of its type."""
    data = _bits(values) if values.dtype == np.bool_ else pa.py_buffer(values)
    return pa.Array.from_buffers(type_, len(values), [_bits(valid), data])


def string_array(bounds: NDArray[Any], text: NDArray[np.uint8], valid: pa.Buffer | None = None) -> pa.Array:
    if len(text) >= 2**31:
        raise OverflowError("the strings are too long for one Arrow array")
    buffers = [valid, pa.py_buffer(bounds.astype(np.int32)), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.string(), len(bounds) - 1, buffers)


def list_array(bounds: NDArray[Any], items: pa.Array, valid: Mask) -> pa.Array:
    buffers = [_bits(valid), pa.py_buffer(bounds.astype(np.int32))]
    return pa.Array.from_buffers(pa.list_(items.type), len(valid), buffers, children=[items])


def _bits(mask: Mask) -> pa.Buffer:
    return pa.py_buffer(np.packbits(mask, bitorder="little"))
