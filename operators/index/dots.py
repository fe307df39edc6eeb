"""The int8 dot products of 64 ads with 4 query rows: all that differs between the CPU kernels.

An ad is stored as whole cache lines, so a scan fetches only eligible ads. `pack` copies any 16 of them
into a quarter of a block, in the form that an instruction set wants. Every waiting request reuses the block.
The block's dtype selects the kernel.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from adloom.kernels.intrinsics import emit_prefetch
from adloom.kernels.llvm import (
    I8,
    I16,
    I32,
    I64,
    Typed,
    address,
    advance,
    call,
    cpu_features,
    intrinsic,
    read,
    repeat,
    shuffle,
    write,
)
from adloom.operators.index.layout import LINE, ROWS, WORD

PACKED = 16  # ads that are packed at a time: a 512-bit register has a dword for each

_Sums = list[list[Any]]  # by row and by quarter, the address of 16 int32

_QUARTERS = WORD // PACKED
_INTS, _FLOATS = ir.VectorType(I32, PACKED), ir.VectorType(ir.FloatType(), PACKED)


def transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose 16 x 16 dwords with the four rounds of shuffles that x86 has single instructions for."""
    quads = range(0, PACKED, 4)
    rounds = [
        (1, [[q + i for q in quads for i in (h, 16 + h, h + 1, 17 + h)] for h in (0, 2)]),
        (2, [[q + i for q in quads for i in (h, h + 1, 16 + h, 17 + h)] for h in (0, 2)]),
        (4, [[q + h + i for q in (0, 8, 16, 24) for i in range(4)] for h in (0, 4)]),
        (8, [[q + h + i for q in (0, 8, 16, 24) for i in range(4)] for h in (0, 4)]),
    ]
    for distance, orders in rounds:
        rows = [
            shuffle(builder, rows[i & ~distance], rows[i | distance], orders[bool(i & distance)])
            for i in range(PACKED)
        ]
    return [rows[i & 12 | (i & 1) << 1 | (i & 2) >> 1] for i in range(PACKED)]


class Portable:
    """The kernel for any CPU: widening multiplies and sums, which LLVM turns into SDOT on Arm."""

    name = "portable"
    needs: tuple[str, ...] = ()
    block_dtype: type = np.int8
    offset = 0  # added to each of an ad's codes by `pack`

    def arrange(self, weights: np.ndarray) -> np.ndarray:
        """Query rows in the order and width that `multiply` reads."""
        return weights

    def pack(self, builder: Any, ads: list[Any]) -> list[Any]:
        """One cache line of each of 16 ads, as the block holds them."""
        return ads

    def multiply(self, builder: Any, block: Any, dim: Any, rows: list[Any], sums: _Sums, ahead: Any) -> None:
        """Add each row's products with each quarter of the block to `sums`, and fetch 32 ads from `ahead`."""
        wide = ir.VectorType(I32, LINE)

        def widen(pointer: Any) -> Any:
            return builder.sext(read(builder, pointer, ir.VectorType(I8, LINE)), wide)

        _fetch_at_once(builder, ahead, dim)
        for quarter in range(_QUARTERS):
            with (
                cgutils.for_range_slice(builder, I64(0), dim, I64(LINE)) as (column, _),
                cgutils.for_range(builder, I64(PACKED)) as lane,
            ):
                lines = advance(
                    builder, _quarter(builder, block, dim, quarter, I8), builder.mul(column, I64(PACKED))
                )
                ad = widen(advance(builder, lines, lane.index, _INTS))
                for row, totals in zip(rows, sums, strict=True):
                    products = builder.mul(ad, widen(advance(builder, row, column)))
                    dot = call(builder, "llvm.vector.reduce.add.v64i32", I32, products)
                    total = advance(builder, totals[quarter], lane.index, I32)
                    builder.store(builder.add(builder.load(total), dot), total)


class Vnni(Portable):
    """The AVX-512 kernel. VPDPBUSD takes four codes of each of 16 ads, and wants them unsigned."""

    name = "avx512-vnni"
    needs = ("avx512f", "avx512vnni")
    block_dtype = np.uint8
    offset = 128

    def pack(self, builder: Any, ads: list[Any]) -> list[Any]:
        return [builder.xor(step, _INTS([0x80808080] * PACKED)) for step in transpose(builder, ads)]

    def multiply(self, builder: Any, block: Any, dim: Any, rows: list[Any], sums: _Sums, ahead: Any) -> None:
        # All 16 sums stay in registers, so 8 loads feed 16 products.
        quarters = [_quarter(builder, block, dim, quarter, I8) for quarter in range(_QUARTERS)]
        with cgutils.for_range(builder, builder.lshr(dim, I64(2))) as step:
            lines = advance(builder, ahead, builder.mul(step.index, I64(2 * LINE)))
            emit_prefetch(builder, lines)
            emit_prefetch(builder, advance(builder, lines, LINE))
            ads = [read(builder, advance(builder, quarter, step.index, _INTS), _INTS) for quarter in quarters]
            for row, totals in zip(rows, sums, strict=True):
                weights = repeat(builder, read(builder, advance(builder, row, step.index, I32), I32), PACKED)
                for codes, total in zip(ads, totals, strict=True):
                    builder.store(self._dot(builder, builder.load(total), codes, weights), total)

    @staticmethod
    def _dot(builder: Any, total: Any, ads: Any, weights: Any) -> Any:
        kind = ir.VectorType(I8, LINE) if binding.llvm_version_info[0] >= 22 else _INTS
        operands = (builder.bitcast(operand, kind) for operand in (ads, weights))
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", _INTS, total, *operands)


class Avx2(Portable):
    """The AVX2 kernel: VPMADDWD on codes widened to 16 bits, since the 8-bit VPMADDUBSW saturates."""

    name = "avx2"
    needs: tuple[str, ...] = ("avx2",)
    block_dtype: type = np.int16

    def arrange(self, weights: np.ndarray) -> np.ndarray:
        fours = weights.reshape(*weights.shape[:-1], -1, 4)
        return fours[..., [0, 2, 1, 3]].reshape(weights.shape).astype(np.int16, order="C")

    def pack(self, builder: Any, ads: list[Any]) -> list[Any]:
        shorts = ir.VectorType(I16, 2 * PACKED)
        byte = shorts([8] * 2 * PACKED)
        steps = []
        for step in transpose(builder, ads):
            pairs = builder.bitcast(step, shorts)
            steps += [builder.ashr(builder.shl(pairs, byte), byte), builder.ashr(pairs, byte)]
        return steps

    def multiply(self, builder: Any, block: Any, dim: Any, rows: list[Any], sums: _Sums, ahead: Any) -> None:
        half, shorts = ir.VectorType(I32, 8), ir.VectorType(I16, 16)
        _fetch_at_once(builder, ahead, dim)
        for quarter in range(_QUARTERS):  # one at a time, as its 8 sums take half of the registers
            steps = _quarter(builder, block, dim, quarter, I16)
            with cgutils.for_range(builder, builder.lshr(dim, I64(1))) as step:
                codes = advance(builder, steps, step.index, _INTS)
                halves = [read(builder, advance(builder, codes, side, half), shorts) for side in range(2)]
                for row, totals in zip(rows, sums, strict=True):
                    pair = read(builder, advance(builder, row, step.index, I32), I32)
                    weights = builder.bitcast(repeat(builder, pair, 8), shorts)
                    products = [call(builder, "llvm.x86.avx2.pmadd.wd", half, ads, weights) for ads in halves]
                    joined = shuffle(builder, products[0], products[1], list(range(PACKED)))
                    builder.store(builder.add(builder.load(totals[quarter]), joined), totals[quarter])


class Avx512(Avx2):
    """The same in 512-bit registers, for CPUs that lack VNNI. All 16 sums stay in registers."""

    name = "avx512"
    needs = ("avx512f", "avx512bw")
    block_dtype = np.uint16

    def multiply(self, builder: Any, block: Any, dim: Any, rows: list[Any], sums: _Sums, ahead: Any) -> None:
        shorts = ir.VectorType(I16, 2 * PACKED)
        quarters = [_quarter(builder, block, dim, quarter, I16) for quarter in range(_QUARTERS)]
        with cgutils.for_range(builder, builder.lshr(dim, I64(1))) as step:
            emit_prefetch(builder, advance(builder, ahead, builder.mul(step.index, I64(LINE))))
            ads = [
                read(builder, advance(builder, quarter, step.index, _INTS), shorts) for quarter in quarters
            ]
            for row, totals in zip(rows, sums, strict=True):
                pair = read(builder, advance(builder, row, step.index, I32), I32)
                weights = builder.bitcast(repeat(builder, pair, PACKED), shorts)
                for codes, total in zip(ads, totals, strict=True):
                    products = call(builder, "llvm.x86.avx512.pmaddw.d.512", _INTS, codes, weights)
                    builder.store(builder.add(builder.load(total), products), total)


def _fetch_at_once(builder: Any, ahead: Any, dim: Any) -> None:
    with cgutils.for_range_slice(builder, I64(0), builder.mul(dim, I64(WORD // 2)), I64(LINE)) as (offset, _):
        emit_prefetch(builder, advance(builder, ahead, offset))


def _quarter(builder: Any, block: Any, dim: Any, quarter: int, item: Any) -> Any:
    return advance(builder, block, builder.mul(dim, I64(quarter * PACKED)), item)


KERNELS = {kernel.name: kernel for kernel in (Vnni(), Avx512(), Avx2(), Portable())}  # fastest first


@cache
def supported_kernels() -> tuple[str, ...]:
    """The kernels that Numba can compile for this CPU, fastest first."""
    return tuple(name for name, kernel in KERNELS.items() if cpu_features().issuperset(kernel.needs))


def _kernel_for(block: Any) -> Portable:
    return next(
        kernel for kernel in KERNELS.values() if np.dtype(kernel.block_dtype).name == str(block.dtype)
    )


def _width(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    shape = context.make_array(array_type)(context, builder, array).shape
    return builder.extract_value(shape, array_type.ndim - 1)


@intrinsic
def pack(typing: Any, block: Any, lane: Any, codes: Any, first: Any, places: Any, at: Any) -> Typed:
    """Pack `codes[first + places[at : at + 16]]` at a lane of the block; with no places, the next 16."""
    kernel = _kernel_for(block)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        dim = _width(context, builder, codes, args[2])
        tile = address(context, builder, codes, args[2], builder.mul(args[3], dim))
        quarter = address(context, builder, block, args[0], builder.mul(args[1], dim))
        chosen = [I64(i) for i in range(PACKED)]
        if places != types.none:
            listed = address(context, builder, places, args[4], args[5])
            chosen = [builder.zext(read(builder, advance(builder, listed, i, I32), I32), I64) for i in chosen]

        def copy(column: Any, stride: Any) -> None:
            lines = advance(builder, tile, column)
            ads = [read(builder, advance(builder, lines, builder.mul(p, stride)), _INTS) for p in chosen]
            target = builder.gep(quarter, [builder.mul(column, I64(PACKED))])
            for index, step in enumerate(kernel.pack(builder, ads)):
                write(builder, advance(builder, target, index, _INTS), step)

        # With the usual width as a constant, the 16 addresses take no arithmetic and no registers.
        with builder.if_else(builder.icmp_signed("==", dim, I64(LINE)), likely=True) as (usual, wider):
            with usual:
                copy(I64(0), I64(LINE))
            with wider, cgutils.for_range_slice(builder, I64(0), dim, I64(LINE)) as (column, _):
                copy(column, dim)

    return types.void(block, types.intp, codes, types.intp, places, types.intp), generate


@intrinsic
def dots(
    typing: Any, out: Any, at: Any, block: Any, weights: Any, starts: Any, row: Any, ahead: Any
) -> Typed:
    """Write 4 x 64 floats from `out[at]`: the block's products with four rows, each added to its `starts`.

    Meanwhile it prefetches the codes of 32 ads from `ahead`, so that memory works while the core computes.
    """
    kernel = _kernel_for(block)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        dim = _width(context, builder, weights, args[3])
        builder.assume(builder.icmp_signed(">=", dim, I64(LINE)))
        rows, sums = [], []
        for number in (builder.add(args[5], I64(i)) for i in range(ROWS)):
            rows.append(address(context, builder, weights, args[3], builder.mul(number, dim)))
            start = repeat(builder, builder.load(address(context, builder, starts, args[4], number)), PACKED)
            sums.append([cgutils.alloca_once_value(builder, start) for _ in range(_QUARTERS)])
        kernel.multiply(builder, address(context, builder, block, args[2]), dim, rows, sums, args[6])
        target = address(context, builder, out, args[0], args[1])
        for index, total in enumerate(total for totals in sums for total in totals):
            write(
                builder,
                advance(builder, target, index, _FLOATS),
                builder.sitofp(builder.load(total), _FLOATS),
            )

    return types.void(out, types.intp, block, weights, starts, types.intp, ahead), generate
