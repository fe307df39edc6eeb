"""Single CPU instructions, and raw access to memory. Nothing here checks a bound."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from adloom.kernels.llvm import I8, I32, I64, Typed, address, advance, call, intrinsic, read, repeat, write


def instruction(signature: Any, emit: Callable[..., Any]) -> Any:
    """An intrinsic with one, two or three arguments of fixed types, whose LLVM code `emit` writes."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        result = emit(builder, *arguments)
        return context.get_dummy_value() if signature.return_type == types.void else result

    typed = signature, generate
    forms: list[Any] = [lambda _, a: typed, lambda _, a, b: typed, lambda _, a, b, c: typed]
    return intrinsic(forms[len(signature.args) - 1])


# Pointers


@intrinsic
def items_at(typing: Any, at: Any, dtype: Any) -> Typed:
    """A pointer to items of that NumPy type, from an address or from another pointer."""
    pointer, is_pointer = types.CPointer(dtype.instance_type), isinstance(at, types.CPointer)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return (builder.bitcast if is_pointer else builder.inttoptr)(args[0], context.get_value_type(pointer))

    return pointer(at if is_pointer else types.int64, dtype), generate


@intrinsic
def pointer_to(typing: Any, array: Any, index: Any) -> Typed:
    """A pointer to an item of a contiguous array, by flat index, or to one that many past a pointer."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return address(context, builder, array, *args)

    return types.CPointer(array.dtype)(array, types.intp), generate


@intrinsic
def load_word(typing: Any, data: Any, index: Any) -> Typed:
    """The eight bytes from any item of an array or a pointer."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return read(builder, address(context, builder, data, *args), I64)

    return types.uint64(data, types.int64), generate


@intrinsic
def store_word(typing: Any, data: Any, index: Any, word: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        write(builder, address(context, builder, data, *args[:2]), args[2])

    return types.void(data, types.int64, types.uint64), generate


def emit_prefetch(builder: Any, pointer: Any) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), advance(builder, pointer, 0), I32(0), I32(3), I32(1))


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Typed:
    """Start fetching the cache line that `pointer_to` names. Harmless at any address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, address(context, builder, array, *args))

    return types.void(array, types.intp), generate


@intrinsic
def fetch_add(typing: Any, counter: Any) -> Typed:
    """Atomically increment `counter[0]` and return its old value."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", address(context, builder, counter, args[0]), I64(1), "monotonic")

    return types.int64(counter), generate


# Bits

popcount = instruction(types.int64(types.uint64), lambda builder, bits: builder.ctpop(bits))
# The position of the lowest set bit, or 64.
lowest_bit = instruction(
    types.int64(types.uint64), lambda builder, bits: builder.cttz(bits, cgutils.false_bit)
)


@intrinsic
def bit_plane(typing: Any, array: Any, index: Any, bit: Any) -> Typed:
    """One bit of each of the 64 bytes from an index, as a word."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(I8, 64)
        wanted = repeat(builder, builder.shl(I8(1), builder.trunc(args[2], I8)), 64)
        chosen = builder.and_(read(builder, address(context, builder, array, *args[:2]), kind), wanted)
        return builder.bitcast(builder.icmp_unsigned("!=", chosen, kind(None)), I64)

    return types.uint64(array, types.intp, types.intp), generate
