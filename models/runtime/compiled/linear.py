"""A tape's linear layer, which is nearly all of its work."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from adloom.kernels.jit import inlined
from adloom.kernels.llvm import (
    I64,
    Typed,
    address,
    advance,
    call,
    cpu_features,
    floats,
    intrinsic,
    read,
    repeat,
    shuffle,
    write,
)
from adloom.kernels.simd import equal, makers

LANES = 16
# A linear layer's outputs that are summed together: as many as the CPU's vector registers hold.
TOGETHER = 16 if "avx512f" in cpu_features() else 6

_, _load = makers(LANES)


@inlined
def linear(
    memory: Any, out: int, x: Any, weights: Any, outputs: int, floor: float, room: Any, is_one_row: bool
) -> None:
    """Each output adds its terms in the inputs' order, so a row gets the same bits in any company."""
    terms = room[: _list_not_zero(memory, x, room)]
    for first in range(0, outputs, TOGETHER):
        own = weights[first * (len(x) + 1) :]
        if is_one_row:
            _sum_one_row(memory, out + first * LANES, x, terms, own, floor)
        else:
            _sum_rows(memory, out + first * LANES, x, terms, own, floor)


@inlined
def _list_not_zero(memory: Any, x: Any, terms: Any) -> int:
    """Lists the inputs, less those that are 0 in every lane. A ReLU leaves many, and they change no sum."""
    count = 0
    for i in range(np.uint64(len(x))):
        terms[np.uint64(count)] = i
        count += equal(_load(memory, x[i]), 0) != (1 << LANES) - 1
    return count


def _summing(for_one_row: bool) -> Any:
    """`TOGETHER` outputs, summed in CPU registers. `weights` has their biases, then a line for each input.

    A vector is one output of every row. For one row it is every output, which takes far fewer operations.
    """
    vector = floats(TOGETHER if for_one_row else LANES)

    def typed(typing: Any, memory: Any, out: Any, x: Any, terms: Any, weights: Any, floor: Any) -> Typed:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            def spread(pointer: Any) -> Any:
                return repeat(builder, builder.load(pointer), vector.count)

            def line(number: Any) -> list[Any]:
                start = address(context, builder, weights, args[4], builder.mul(number, I64(TOGETHER)))
                if for_one_row:
                    return [read(builder, start, vector)]
                return [spread(advance(builder, start, i, vector.element)) for i in range(TOGETHER)]

            sums = [cgutils.alloca_once_value(builder, bias) for bias in line(I64(0))]
            with cgutils.for_range(
                builder, context.make_array(terms)(context, builder, args[3]).nitems
            ) as loop:
                term = builder.load(address(context, builder, terms, args[3], loop.index))
                place = builder.zext(builder.load(address(context, builder, x, args[2], term)), I64)
                register = address(context, builder, memory, args[0], place)
                value = spread(register) if for_one_row else read(builder, register, vector)
                for total, weight in zip(sums, line(builder.add(term, I64(1))), strict=True):
                    factors = value, weight, builder.load(total)
                    builder.store(call(builder, f"llvm.fmuladd.v{vector.count}f32", vector, *factors), total)
            least, totals = repeat(builder, args[5], vector.count), map(builder.load, sums)
            outputs = [builder.select(builder.fcmp_ordered("<", each, least), least, each) for each in totals]
            if for_one_row:
                outputs = [shuffle(builder, outputs[0], outputs[0], [i] * LANES) for i in range(TOGETHER)]
            first = address(context, builder, memory, args[0], args[1])
            for i, output in enumerate(outputs):
                write(builder, advance(builder, first, i, output.type), output)

        return types.void(memory, types.intp, x, terms, weights, types.float32), generate

    return intrinsic(typed)


_sum_rows, _sum_one_row = _summing(for_one_row=False), _summing(for_one_row=True)
