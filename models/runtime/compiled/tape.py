"""A network written down as steps over registers.

A value is an array of registers, so NumPy reshapes, slices, joins and broadcasts it at no cost to a run.
A step that reads nothing of a candidate goes to the request's part, and so is shared at any depth.
"""

import math
import threading
from collections.abc import Callable

import numpy as np
import numpy.typing as npt
from torch import Tensor, nn

from adloom.models.interface import Floats
from adloom.models.runtime.compiled import kernels
from adloom.models.runtime.compiled.kernels import LANES, TOGETHER, Code

Registers = npt.NDArray[np.int64]


class CompiledTape:
    """A finished tape. A row's result has the same bits whatever the other rows are."""

    def __init__(self, code: Code, memory: Floats) -> None:
        self.code, self._memory, self._lock = code, memory, threading.Lock()

    def __call__(self, requests: Floats, candidates: Floats) -> Floats:
        """The outputs for each candidate, given one request or one for each."""
        code, rows = self.code, len(candidates)
        assert len(requests) in (1, rows)  # the kernel checks no bounds
        assert (requests.shape[1], candidates.shape[1]) == (
            len(code.request_inputs),
            len(code.candidate_inputs),
        )
        results = np.empty((rows, len(code.outputs)), np.float32)
        with self._lock:
            kernels.run(code, self._memory, requests, candidates, results)
        return results


class Tape:
    """Operations work on the last axis, as torch's do."""

    def __init__(self) -> None:
        self._of_candidate = np.zeros(0, np.bool_)  # for each register
        self._inputs: tuple[list[Registers], list[Registers]] = [], []
        self._steps: tuple[list[list[int]], list[list[int]]] = [], []
        self._constants: list[tuple[Registers, Floats]] = []
        self._places: list[Registers] = []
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
        spare = np.zeros((len(self._of_candidate) + 1) * LANES, np.float32)
        memory = spare[-spare.ctypes.data // spare.itemsize % LANES :]  # a register is one cache line
        for value, floats in self._constants:
            memory[value[..., None] * LANES + np.arange(LANES)] = floats[..., None]
        request_steps, candidate_steps = (np.array(steps, np.int64).reshape(-1, 9) for steps in self._steps)
        request_inputs, candidate_inputs = map(_places, self._inputs)
        code = Code(
            request_steps,
            candidate_steps,
            request_inputs,
            candidate_inputs,
            _places([outputs]),
            _places(self._places),
            np.concatenate(self._weights, axis=None, dtype=np.float32),
        )
        return CompiledTape(code, memory)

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
        first = len(self._of_candidate)
        out = self._registers((*x.shape[:-1], outputs or depth), of_candidate)
        left, at = (sum(part.size for part in pool) for pool in (self._places, self._weights))
        sizes = batches, math.prod(x.shape[:-1]) // batches, out.shape[-1], depth
        self._steps[of_candidate].append([operation, first * LANES, left, left + x.size, at, *sizes])
        self._places += operands
        if weights is not None:
            self._weights.append(weights)
        return out


def _floats(numbers: Tensor | float) -> Floats:
    return np.asarray(numbers.detach() if isinstance(numbers, Tensor) else numbers).astype(np.float32)


def _in_pairs(first: Tensor, second: Tensor | float) -> Floats:
    return np.stack(np.broadcast_arrays(_floats(first), _floats(second)), -1)


def _places(values: list[Registers]) -> npt.NDArray[np.uint32]:
    return np.asarray(np.concatenate([[], *values], axis=None) * LANES, np.uint32)
