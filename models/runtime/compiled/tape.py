"""A network written down as steps over registers.

A value is an array of registers, so NumPy reshapes, slices, joins and broadcasts it at no cost to a run.
A step that reads nothing of a candidate goes to the request's part, and so is shared at any depth.
"""

import math
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from torch import Tensor, nn

from adloom.models.interface import Counts, Floats
from adloom.models.runtime.compiled import kernels
from adloom.models.runtime.compiled.kernels import Code, Room
from adloom.models.runtime.compiled.linear import LANES, TOGETHER
from adloom.models.runtime.compiled.registers import Registers as Registers
from adloom.models.runtime.compiled.registers import allocate


class _Operation(NamedTuple):
    operation: int
    out: Registers
    operands: list[Registers]
    weights_at: int
    sizes: tuple[int, int, int, int]


class CompiledTape:
    """A finished tape. A row's result has the same bits whatever the other rows are."""

    def __init__(self, code: Code, constants: Floats) -> None:
        """`constants` has a number for each register, which it holds at the start."""
        self.code, self._constants, self._threads = code, constants, threading.local()

    def __call__(self, requests: Floats, candidates: Floats, counts: Counts) -> Floats:
        """The outputs for each candidate. The first `counts[0]` are the first request's, and so on."""
        return self._run(requests, candidates, np.add.accumulate(counts))

    def of_requests(self, requests: Floats) -> Floats:
        """The outputs for each request, of a network that has no candidates."""
        return self._run(requests, np.empty((len(requests), 0), np.float32), np.arange(1, len(requests) + 1))

    def _run(self, requests: Floats, candidates: Floats, ends: Counts) -> Floats:
        code = self.code
        # The kernel checks no bounds.
        assert requests.shape == (len(ends), len(code.request_inputs))
        assert candidates.shape == (ends[-1], len(code.candidate_inputs))
        results = np.empty((len(candidates), len(code.outputs)), np.float32)
        kernels.run(code, self._room(), requests, candidates, ends, results)
        return results

    def _room(self) -> Room:
        if not hasattr(self._threads, "room"):
            spare = np.empty((len(self._constants) + 1) * LANES, np.float32)
            start = -spare.ctypes.data // spare.itemsize % LANES  # a register is one cache line
            memory = spare[start : start + len(self._constants) * LANES]
            memory[:] = self._constants.repeat(LANES)
            deepest = np.concatenate([self.code.request_steps, self.code.candidate_steps])[:, -1].max()
            self._threads.room = Room(memory, np.empty(LANES, np.int32), np.empty(deepest, np.int64))
        room: Room = self._threads.room
        return room


class Tape:
    """Operations work on the last axis, as torch's do."""

    def __init__(self) -> None:
        self._of_candidate = np.zeros(0, np.bool_)  # for each register
        self._inputs: tuple[list[Registers], list[Registers]] = [], []
        self._steps: tuple[list[_Operation], list[_Operation]] = [], []
        self._constants: list[tuple[Registers, Floats]] = []
        self._weights: list[Floats] = []

    @classmethod
    def record(cls, network: Callable[["Tape"], Registers]) -> CompiledTape:
        """`network` declares its inputs in the order of their columns, and returns its outputs."""
        tape = cls()
        return tape._finish(network(tape))

    def input(self, *shape: int, of_candidate: bool = False) -> Registers:
        """The next columns of the requests' or the candidates' matrix."""
        value = self._registers(shape, of_candidate)
        self._inputs[of_candidate].append(value)
        return value

    def constant(self, numbers: Tensor | float) -> Registers:
        floats = _floats(numbers)
        value = self._registers(floats.shape, of_candidate=False)
        self._constants.append((value, floats))
        return value

    def linear(
        self, x: Registers, weight: Tensor, bias: Tensor | None = None, relu: bool = False
    ) -> Registers:
        outputs, depth = weight.shape
        padded = -(-outputs // TOGETHER) * TOGETHER
        lines = np.zeros((padded, 1 + depth), np.float32)
        lines[:outputs, 0], lines[:outputs, 1:] = _floats(0 if bias is None else bias), _floats(weight)
        packed = lines.reshape(-1, TOGETHER, 1 + depth).mT
        operation = kernels.RELU_LINEAR if relu else kernels.LINEAR
        return self._step(operation, x, weights=packed, outputs=padded)[..., :outputs]

    def products(self, x: Registers, y: Registers) -> Registers:
        """`x @ y.mT`, of two matrices or two equally long stacks of them."""
        return self._step(kernels.PRODUCTS, x, y, outputs=y.shape[-2], batches=math.prod(y.shape[:-2]))

    def add(self, x: Registers, *others: Registers) -> Registers:
        for other in others:
            x = self._elementwise(kernels.ADD, x, other)
        return x

    def multiply(self, x: Registers, y: Registers) -> Registers:
        return self._elementwise(kernels.MULTIPLY, x, y)

    def layer_norm(self, x: Registers, norm: nn.LayerNorm) -> Registers:
        weights = np.append(norm.eps, _in_pairs(norm.weight, 0 if norm.bias is None else norm.bias))
        return self._step(kernels.LAYER_NORM, x, weights=weights)

    def normalize(self, x: Registers) -> Registers:
        return self._step(kernels.NORMALIZE, x)

    def softmax(self, x: Registers) -> Registers:
        return self._step(kernels.SOFTMAX, x)

    def ramp(self, x: Registers, origin: Tensor, slope: Tensor, low: float, high: float) -> Registers:
        """`(x - origin) * slope`, clamped, and 0 in place of NaN."""
        x = np.broadcast_to(x, origin.shape)
        weights = np.append([low, high], _in_pairs(origin, slope))
        return self._step(kernels.RAMP, x.ravel(), weights=weights).reshape(x.shape)

    def missing(self, x: Registers) -> Registers:
        """1 for NaN, and 0 for a number."""
        return self._step(kernels.MISSING, x)

    def _finish(self, outputs: Registers) -> CompiledTape:
        constants = _flat([value for value, _ in self._constants])
        read = _flat([*(operand for step in self._steps[True] for operand in step.operands), outputs])
        shared = np.setdiff1d(read[~self._of_candidate[read]], constants)
        copies = self._registers(shared.shape, of_candidate=True)
        for_candidates = np.arange(len(self._of_candidate))
        for_candidates[shared] = copies
        outputs = for_candidates[outputs]
        sides = (
            self._steps[False],
            [
                step._replace(operands=[for_candidates[x] for x in step.operands])
                for step in self._steps[True]
            ],
        )
        # Inputs and steps in the order that they run, each as what it writes and what it reads.
        order = [
            each
            for inputs, steps in zip(self._inputs, sides, strict=True)
            for each in [*((x, []) for x in inputs), *((step.out, step.operands) for step in steps)]
        ]
        home = allocate(
            [(constants, []), (copies, []), *order], kept=_flat([constants, copies, shared, outputs])
        )

        def places(values: list[Registers]) -> npt.NDArray[np.uint32]:
            return np.asarray(home[_flat(values)] * LANES, np.uint32)

        operands: list[Registers] = []
        tables: tuple[list[list[int]], list[list[int]]] = [], []
        for table, steps in zip(tables, sides, strict=True):
            for operation, out, own, weights_at, sizes in steps:
                left, first = sum(x.size for x in operands), int(places([out])[0]) if out.size else 0
                table.append([operation, first, left, left + own[0].size, weights_at, *sizes])
                operands += own
        request_steps, candidate_steps = (np.array(table, np.int64).reshape(-1, 9) for table in tables)
        code = Code(
            request_steps,
            candidate_steps,
            places(self._inputs[False]),
            places(self._inputs[True]),
            np.stack([places([shared]), places([copies])], 1),
            places([outputs]),
            places(operands),
            np.concatenate(self._weights, axis=None, dtype=np.float32),
        )
        first_values = np.zeros(home.max() + 1, np.float32)
        for value, floats in self._constants:
            first_values[home[value]] = floats
        return CompiledTape(code, first_values)

    def _registers(self, shape: tuple[int, ...], of_candidate: bool) -> Registers:
        first, count = len(self._of_candidate), math.prod(shape)
        self._of_candidate = np.append(self._of_candidate, np.full(count, of_candidate))
        return np.arange(first, first + count).reshape(shape)

    def _elementwise(self, operation: int, x: Registers, y: Registers) -> Registers:
        x, y = np.broadcast_arrays(x, y)
        return self._step(operation, x.ravel(), y.ravel()).reshape(x.shape)

    def _step(
        self,
        operation: int,
        x: Registers,
        y: Registers | None = None,
        weights: Floats | None = None,
        outputs: int | None = None,
        batches: int = 1,
    ) -> Registers:
        operands, depth = [x] if y is None else [x, y], x.shape[-1]
        of_candidate = any(self._of_candidate[operand].any() for operand in operands)
        out = self._registers((*x.shape[:-1], outputs or depth), of_candidate)
        at = sum(part.size for part in self._weights)
        sizes = batches, math.prod(x.shape[:-1]) // batches, out.shape[-1], depth
        self._steps[of_candidate].append(_Operation(operation, out, operands, at, sizes))
        if weights is not None:
            self._weights.append(weights)
        return out


def _floats(numbers: Tensor | float) -> Floats:
    return np.asarray(numbers.detach() if isinstance(numbers, Tensor) else numbers).astype(np.float32)


def _in_pairs(first: Tensor, second: Tensor | float) -> Floats:
    return np.stack(np.broadcast_arrays(_floats(first), _floats(second)), -1)


def _flat(values: list[Registers]) -> Registers:
    return np.concatenate([np.zeros(0, np.int64), *values], axis=None)
