"""Single CPU instructions that the scan needs and Numba does not offer."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from adloom.kernels.simd import I8, I32, I64, Typed, address, advance, call, intrinsic, read, repeat


def fetch(builder: Any, pointer: Any) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), advance(builder, pointer, 0), I32(0), I32(3), I32(1))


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
