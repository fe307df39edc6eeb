"""A Numba type for 64 floats in vector registers, one per ad, so that kernels read like scalar code.

Each operation is one LLVM vector instruction, which LLVM lowers for the CPU at hand. None is fused or
reordered, so every CPU computes the same bits.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from adloom.operators.index.layout import WORD
from adloom.schemas.compiling import watching_its_package

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOATS = ir.VectorType(ir.FloatType(), WORD)

Typed = tuple[Any, Callable[..., Any]]  # what an intrinsic returns: a signature and a code generator

Function = TypeVar("Function", bound=Callable[..., Any])

intrinsic: Callable[[Callable[..., Typed]], Any] = extending.intrinsic

_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: Function) -> Function:
    """Compile a function that Python calls. It cannot allocate, and so counts no references."""
    return cast(Function, njit(cache=True, nogil=True, **_OPTIONS)(watching_its_package(function)))


def inlined(function: Function) -> Function:
    """Compile a function into its compiled callers."""
    return cast(Function, njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


class LanesType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="Lanes")


@register_model(LanesType)
class LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


Lanes = LanesType()


def call(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    kind = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def shuffle(builder: Any, left: Any, right: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(I32, len(order))(order))


def repeat(builder: Any, scalar: Any, count: int = WORD) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, count)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, first, first, [0] * count)


def advance(builder: Any, pointer: Any, count: Any, item: Any = I8) -> Any:
    """The address `count` items past `pointer`."""
    count = I64(count) if isinstance(count, int) else count
    return builder.gep(builder.bitcast(pointer, item.as_pointer()), [count])


def read(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def write(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def fetch(builder: Any, pointer: Any) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), advance(builder, pointer, 0), I32(0), I32(3), I32(1))


def address(context: Any, builder: Any, array_type: Any, array: Any, index: Any = 0) -> Any:
    """The address of a contiguous array's item, by flat index."""
    data = context.make_array(array_type)(context, builder, array).data
    return advance(builder, data, index, context.get_data_type(array_type.dtype))


@intrinsic
def splat(typing: Any, value: Any) -> Typed:
    return Lanes(types.float32), lambda context, builder, signature, args: repeat(builder, args[0])


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return read(builder, address(context, builder, array, *args), FLOATS)

    return Lanes(array, types.intp), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        write(builder, address(context, builder, array, args[0], args[1]), args[2])

    return types.void(array, types.intp, Lanes), generate


@intrinsic
def pointer_to(typing: Any, array: Any, index: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return advance(builder, address(context, builder, array, *args), 0)

    return types.voidptr(array, types.intp), generate


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Typed:
    """Start fetching the cache line at a flat index. Harmless past the array's end."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        fetch(builder, address(context, builder, array, *args))

    return types.void(array, types.intp), generate


@intrinsic
def fetch_add(typing: Any, counter: Any) -> Typed:
    """Atomically increment `counter[0]` and return its old value."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", address(context, builder, counter, args[0]), I64(1), "monotonic")

    return types.int64(counter), generate


@intrinsic
def popcount(typing: Any, bits: Any) -> Typed:
    return types.int64(types.uint64), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Typed:
    """The position of the lowest set bit, or 64."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.false_bit)

    return types.int64(types.uint64), generate


@intrinsic
def bit_plane(typing: Any, array: Any, index: Any, bit: Any) -> Typed:
    """One bit of each of the 64 bytes from an index, as a word."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(I8, 64)
        wanted = repeat(builder, builder.shl(I8(1), builder.trunc(args[2], I8)), 64)
        chosen = builder.and_(read(builder, address(context, builder, array, *args[:2]), kind), wanted)
        return builder.bitcast(builder.icmp_unsigned("!=", chosen, kind(None)), I64)

    return types.uint64(array, types.intp, types.intp), generate


@intrinsic
def power_of_two(typing: Any, exponent: Any) -> Typed:
    """2 ** n for whole n from -126 to 127."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ints = ir.VectorType(I32, WORD)
        biased = builder.add(builder.fptosi(args[0], ints), ints([127] * WORD))
        return builder.bitcast(builder.shl(biased, ints([23] * WORD)), FLOATS)

    return Lanes(Lanes), generate


def _binary(emit: Callable[[Any, Any, Any], Any], returns: Any = Lanes) -> Any:
    def typed(typing: Any, left: Any, right: Any) -> Typed:
        return returns(Lanes, Lanes), lambda context, builder, signature, args: emit(builder, *args)

    return intrinsic(typed)


def _comparison(symbol: str) -> Any:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        return builder.bitcast(builder.fcmp_ordered(symbol, left, right), I64)

    return _binary(emit, types.uint64)


def _operator(symbol: Callable[..., Any], instruction: str) -> None:
    operation = _binary(lambda builder, left, right: getattr(builder, instruction)(left, right))

    def typed(left, right):  # type: ignore[no-untyped-def]  # Numba compares it with the lambda's signature
        return (lambda left, right: operation(left, right)) if left == right == Lanes else None

    overload(symbol)(typed)


maximum = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
minimum = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))

# Comparisons give one bit per lane.
at_least = _comparison(">=")
equal = _comparison("==")

_operator(operator.add, "fadd")
_operator(operator.sub, "fsub")
_operator(operator.mul, "fmul")
_operator(operator.truediv, "fdiv")
