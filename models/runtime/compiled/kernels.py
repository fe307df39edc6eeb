"""The kernel that runs a tape. Every number of a network is a register with a lane for each of 16 rows."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils

from adloom.kernels.jit import compiled, inlined
from adloom.kernels.llvm import (
    Typed,
    address,
    advance,
    call,
    cpu_features,
    floats,
    intrinsic,
    read,
    repeat,
    write,
)
from adloom.kernels.simd import exp, makers, maximum, minimum, sqrt, store, unless_nan

LANES = 16
# A linear layer's outputs that are summed together: as many as the CPU's vector registers hold.
TOGETHER = 16 if "avx512f" in cpu_features() else 6

LINEAR, RELU_LINEAR, PRODUCTS, ADD, MULTIPLY, LAYER_NORM, NORMALIZE, SOFTMAX, RAMP, MISSING = range(10)

_splat, _load = makers(LANES)
_at = np.uint64  # indices are cast to this so that Numba adds no test for negative ones


class Code(NamedTuple):
    """A step is (operation, output, left, right, weights, batches, lines, outputs, depth).

    Its operands are lists in `places` that start at `left` and `right`, as [batches, lines, depth] and
    [batches, outputs, depth]. It writes consecutive registers. A register is known by its place in memory.
    """

    request_steps: np.ndarray
    candidate_steps: np.ndarray
    request_inputs: np.ndarray
    candidate_inputs: np.ndarray
    outputs: np.ndarray
    places: np.ndarray
    weights: np.ndarray


@compiled
def run(code: Code, memory: Any, requests: Any, candidates: Any, results: Any) -> None:
    """One request serves every candidate, and its steps run once. More requests pair with one each."""
    for first in range(0, len(results), LANES):
        for side in range(0 if first == 0 or len(requests) > 1 else 1, 2):
            rows, inputs = (candidates, code.candidate_inputs) if side else (requests, code.request_inputs)
            for lane in range(LANES):
                row = _at(min(first + lane, len(rows) - 1))
                for column in range(_at(len(inputs))):
                    memory[_at(inputs[column] + lane)] = rows[row, column]
            for step in code.candidate_steps if side else code.request_steps:
                _step(step, code.places, code.weights, memory)
        for lane in range(min(LANES, len(results) - first)):
            for column in range(len(code.outputs)):
                results[first + lane, column] = memory[_at(code.outputs[column] + lane)]


@inlined
def _step(step: Any, places: Any, weights: Any, memory: Any) -> None:
    operation, out, left, right, at, batches, lines, outputs, depth = step
    for line in range(batches * lines):
        x = places[left + line * depth : left + (line + 1) * depth]
        if operation in (LINEAR, RELU_LINEAR):
            floor = 0.0 if operation == RELU_LINEAR else -np.inf
            for first in range(0, outputs, TOGETHER):
                _linear(memory, out + first * LANES, x, weights, at + first * (depth + 1), floor)
        elif operation == PRODUCTS:
            _products(memory, out, x, places[right + line // lines * outputs * depth :], outputs)
        elif operation in (ADD, MULTIPLY):
            for i in range(_at(depth)):
                a, b = _load(memory, x[i]), _load(memory, places[_at(right) + i])
                store(memory, out + np.int64(i) * LANES, a + b if operation == ADD else a * b)
        elif operation == LAYER_NORM:
            _layer_norm(memory, out, x, weights[at:])
        elif operation == NORMALIZE:
            length = maximum(sqrt(_squares(memory, x, _splat(0))), 1e-12)
            for i in range(depth):
                store(memory, out + i * LANES, _load(memory, x[i]) / length)
        elif operation == SOFTMAX:
            _softmax(memory, out, x)
        elif operation == RAMP:
            _ramp(memory, out, x, weights[at:])
        else:
            for i in range(depth):
                for lane in range(LANES):
                    memory[out + i * LANES + lane] = np.isnan(memory[x[i] + lane])
        out += outputs * LANES


@intrinsic
def _linear(typing: Any, memory: Any, out: Any, x: Any, weights: Any, at: Any, floor: Any) -> Typed:
    """`TOGETHER` outputs, kept in registers. From `at`, `weights` has their biases, then a line an input."""
    vector = floats(LANES)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        base = address(context, builder, memory, args[0])
        inputs = context.make_array(x)(context, builder, args[2])
        biases = address(context, builder, weights, args[3], args[4])

        def weight(line: Any, output: int) -> Any:
            return repeat(builder, builder.load(advance(builder, line, output, vector.element)), LANES)

        sums = [cgutils.alloca_once_value(builder, weight(biases, output)) for output in range(TOGETHER)]
        with cgutils.for_range(builder, inputs.nitems) as loop:
            place = builder.load(builder.gep(inputs.data, [loop.index]))
            value = read(builder, advance(builder, base, place, vector.element), vector)
            skipped = builder.mul(builder.add(loop.index, loop.index.type(1)), loop.index.type(TOGETHER))
            line = advance(builder, biases, skipped, vector.element)
            for output, total in enumerate(sums):
                terms = value, weight(line, output), builder.load(total)
                builder.store(call(builder, f"llvm.fmuladd.v{LANES}f32", vector, *terms), total)
        first, least = advance(builder, base, args[1], vector.element), repeat(builder, args[5], LANES)
        for output, total in enumerate(map(builder.load, sums)):
            total = builder.select(builder.fcmp_ordered("<", total, least), least, total)
            write(builder, advance(builder, first, output, vector), total)

    return types.void(memory, types.intp, x, weights, types.intp, types.float32), generate


@inlined
def _products(memory: Any, out: int, x: Any, others: Any, count: int) -> None:
    """The dot products of `x` with `count` vectors, four at a time, since a sum waits for its last term."""
    depth = _at(len(x))
    for first in range(0, count, 4):
        i, j, k, m = first, min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)
        a = b = c = d = _splat(0)
        for term in range(depth):
            value = _load(memory, x[term])
            a = a + value * _load(memory, others[_at(i) * depth + term])
            b = b + value * _load(memory, others[_at(j) * depth + term])
            c = c + value * _load(memory, others[_at(k) * depth + term])
            d = d + value * _load(memory, others[_at(m) * depth + term])
        for output, total in ((i, a), (j, b), (k, c), (m, d)):
            store(memory, out + output * LANES, total)


@inlined
def _squares(memory: Any, x: Any, centre: Any) -> Any:
    total = _splat(0)
    for place in x:
        apart = _load(memory, place) - centre
        total = total + apart * apart
    return total


@inlined
def _layer_norm(memory: Any, out: int, x: Any, weights: Any) -> None:
    """`weights` has epsilon, then a gain and a bias for each input."""
    total = _splat(0)
    for place in x:
        total = total + _load(memory, place)
    mean = total / len(x)
    scale = _splat(1) / sqrt(_squares(memory, x, mean) / len(x) + weights[0])
    for i in range(len(x)):
        gain, bias = weights[_at(2 * i + 1)], weights[_at(2 * i + 2)]
        store(memory, out + i * LANES, (_load(memory, x[i]) - mean) * scale * gain + bias)


@inlined
def _softmax(memory: Any, out: int, x: Any) -> None:
    top, total = _splat(-np.inf), _splat(0)
    for place in x:
        top = maximum(top, _load(memory, place))
    for i in range(len(x)):
        share = exp(_load(memory, x[i]) - top)
        store(memory, out + i * LANES, share)
        total = total + share
    for at in range(out, out + len(x) * LANES, LANES):
        store(memory, at, _load(memory, at) / total)


@inlined
def _ramp(memory: Any, out: int, x: Any, weights: Any) -> None:
    """`weights` has the lowest and the highest value, then an origin and a slope for each input."""
    for i in range(len(x)):
        origin, slope = weights[_at(2 * i + 2)], weights[_at(2 * i + 3)]
        value = unless_nan((_load(memory, x[i]) - origin) * slope, 0)
        store(memory, out + i * LANES, minimum(maximum(value, weights[0]), weights[1]))
