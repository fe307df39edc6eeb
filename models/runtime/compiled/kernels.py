"""The kernel that runs a tape. Every number of a network is a register with a lane for each of 16 rows."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from adloom.kernels.jit import compiled, inlined, outlined
from adloom.kernels.llvm import (
    I32,
    Typed,
    address,
    intrinsic,
    read,
)
from adloom.kernels.simd import exp, makers, maximum, minimum, sqrt, store, unless_nan
from adloom.models.runtime.compiled.linear import LANES, linear

LINEAR, RELU_LINEAR, PRODUCTS, ADD, MULTIPLY, LAYER_NORM, NORMALIZE, SOFTMAX, RAMP, MISSING = range(10)

_splat, _load = makers(LANES)
_at = np.uint64  # indices are cast to this so that Numba adds no test for negative ones


class Code(NamedTuple):
    """A step is (operation, output, left, right, weights, batches, lines, outputs, depth).

    Its operands are lists in `places` that start at `left` and `right`, as [batches, lines, depth] and
    [batches, outputs, depth]. It writes consecutive registers. A register is known by its place in memory.
    Candidates read their request from copies: `shared` has pairs of a register and its copy.
    """

    request_steps: np.ndarray
    candidate_steps: np.ndarray
    request_inputs: np.ndarray
    candidate_inputs: np.ndarray
    shared: np.ndarray
    outputs: np.ndarray
    places: np.ndarray
    weights: np.ndarray


class Room(NamedTuple):
    """What a run writes on its way. Each thread has its own."""

    memory: np.ndarray  # the registers
    owners: np.ndarray  # the lane of each lane's request
    terms: np.ndarray  # the inputs of a linear layer that count


@compiled
def run(code: Code, room: Room, requests: Any, candidates: Any, ends: Any, results: Any) -> None:
    """Request i has the candidates up to `ends[i]`. Its steps run once, in a lane beside other requests'."""
    memory, owners, row = room.memory, room.owners, 0
    for first in range(0, len(requests), LANES):
        last, owner = min(first + LANES, len(requests)) - 1, first
        _run_steps(code, code.request_steps, code.request_inputs, requests, first, last, room)
        owners[0] = -1
        while row < ends[last]:
            changed = False
            for lane in range(LANES):
                while owner < last and ends[owner] <= row + lane:
                    owner += 1
                changed |= owners[lane] != owner - first
                owners[lane] = owner - first
            for pair in range(len(code.shared) if changed else 0):
                store(memory, code.shared[pair, 1], _permute(_load(memory, code.shared[pair, 0]), owners))
            _run_steps(
                code, code.candidate_steps, code.candidate_inputs, candidates, row, ends[last] - 1, room
            )
            for lane in range(min(LANES, ends[last] - row)):
                for column in range(len(code.outputs)):
                    results[row, column] = memory[_at(code.outputs[column] + lane)]
                row += 1


@outlined
def _run_steps(code: Code, steps: Any, inputs: Any, rows: Any, first: int, last: int, room: Room) -> None:
    for lane in range(LANES):
        row = _at(min(first + lane, last))
        for column in range(_at(len(inputs))):
            room.memory[_at(inputs[column] + lane)] = rows[row, column]
    for step in steps:
        _step(step, code.places, code.weights, room, first == last)


@intrinsic
def _permute(typing: Any, value: Any, lanes: Any) -> Typed:
    """Lane i gets the value's lane `lanes[i]`. LLVM knows this pattern, and makes it one instruction."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = args[0]
        chosen = read(builder, address(context, builder, lanes, args[1]), ir.VectorType(I32, LANES))
        for lane in map(I32, range(LANES)):
            item = builder.extract_element(args[0], builder.extract_element(chosen, lane))
            result = builder.insert_element(result, item, lane)
        return result

    return value(value, lanes), generate


@inlined
def _step(step: Any, places: Any, weights: Any, room: Room, is_one_row: bool) -> None:
    memory = room.memory
    operation, out, left, right, at, batches, lines, outputs, depth = step
    for line in range(batches * lines):
        x = places[left + line * depth : left + (line + 1) * depth]
        if operation in (LINEAR, RELU_LINEAR):
            floor = 0.0 if operation == RELU_LINEAR else -np.inf
            linear(memory, out, x, weights[at:], outputs, floor, room.terms, is_one_row)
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
