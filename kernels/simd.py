"""A Numba type for floats in vector registers, one per ad, so that kernels read like scalar code.

Each operation is one LLVM vector instruction, which LLVM lowers for the CPU at hand. None is fused or
reordered, so every CPU computes the same bits. A number on the right of an operator counts in every lane.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model

from adloom.kernels.jit import inlined
from adloom.kernels.llvm import I32, I64, Typed, address, call, floats, intrinsic, read, repeat, write

# exp(x) is 2^n times a polynomial in the rest, by steps that round alike on every CPU and GPU.
LOG2_E = math.log2(math.e)
LEAST_EXPONENT = -60.0
ROUNDER = 1.5 * 2**23  # adding and then subtracting this rounds a float32 to a whole number
EXP2_TERMS = tuple(math.log(2) ** power / math.factorial(power) for power in range(6, -1, -1))


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(name=f"Lanes{width}")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, floats(lanes.width))


def makers(width: int) -> tuple[Any, Any]:
    """`splat(number)` and `load(array, flat index)`, which give lanes of this width."""

    @intrinsic
    def splat(typing: Any, value: Any) -> Typed:
        return Lanes(width)(types.float32), lambda context, builder, _, args: repeat(builder, args[0], width)

    @intrinsic
    def load(typing: Any, array: Any, index: Any) -> Typed:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return read(builder, address(context, builder, array, *args), floats(width))

        return Lanes(width)(array, types.intp), generate

    return splat, load


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        write(builder, address(context, builder, array, args[0], args[1]), args[2])

    return types.void(array, types.intp, value), generate


def _unary(emit: Callable[[Any, Any], Any]) -> Any:
    def typed(typing: Any, value: Any) -> Typed:
        return value(value), lambda context, builder, signature, args: emit(builder, *args)

    return intrinsic(typed)


def _binary(emit: Callable[[Any, Any, Any], Any], returns: Any = None) -> Any:
    def typed(typing: Any, left: Any, right: Any) -> Typed:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return emit(builder, args[0], args[1] if left == right else repeat(builder, args[1], left.width))

        return (returns or left)(left, right if left == right else types.float32), generate

    return intrinsic(typed)


def _comparison(symbol: str) -> Any:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(symbol, left, right), ir.IntType(left.type.count))
        return builder.zext(bits, I64)

    return _binary(emit, types.uint64)


def _operator(symbol: Callable[..., Any], instruction: str) -> None:
    operation = _binary(lambda builder, left, right: getattr(builder, instruction)(left, right))

    def typed(left, right):  # type: ignore[no-untyped-def]  # Numba compares it with the lambda's signature
        return (lambda left, right: operation(left, right)) if isinstance(left, Lanes) else None

    overload(symbol)(typed)


def _emit_power_of_two(builder: Any, exponent: Any) -> Any:
    """2 ** n for whole n from -126 to 127."""
    ints = ir.VectorType(I32, exponent.type.count)
    biased = builder.add(builder.fptosi(exponent, ints), ints([127] * ints.count))
    return builder.bitcast(builder.shl(biased, ints([23] * ints.count)), exponent.type)


_power_of_two = _unary(_emit_power_of_two)
sqrt = _unary(lambda builder, a: call(builder, f"llvm.sqrt.v{a.type.count}f32", a.type, a))

maximum = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
minimum = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
unless_nan = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered("==", a, a), a, b))

# Comparisons give one bit per lane.
at_least = _comparison(">=")
equal = _comparison("==")

_operator(operator.add, "fadd")
_operator(operator.sub, "fsub")
_operator(operator.mul, "fmul")
_operator(operator.truediv, "fdiv")


@inlined
def exp(x: Any) -> Any:
    """For x of at most 0, as in a softmax."""
    exponent = maximum(x * LOG2_E, LEAST_EXPONENT)
    whole = (exponent + ROUNDER) - ROUNDER
    result = (exponent - whole) * EXP2_TERMS[0] + EXP2_TERMS[1]
    for term in EXP2_TERMS[2:]:
        result = result * (exponent - whole) + term
    return result * _power_of_two(whole)
