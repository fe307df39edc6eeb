"""The int8 dot products of 16 ads with 4 query rows: all that differs between the CPU kernels.

An ad is stored as whole cache lines, so a scan fetches only eligible ads. `pack` copies any 16 of them
into a block in the form that an instruction set wants, and every waiting request then reuses that block.
The block's dtype selects the kernel.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from adloom.operators.index.lanes import (
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    WIDTH,
    Lanes,
    Typed,
    address,
    advance,
    call,
    read,
    read_places,
    repeat,
    shuffle,
    write,
)
from adloom.operators.index.layout import LINE, ROWS


def transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose 16 x 16 dwords with the four rounds of shuffles that x86 has single instructions for."""
    quads = range(0, WIDTH, 4)
    rounds = [
        (1, [[q + i for q in quads for i in (h, 16 + h, h + 1, 17 + h)] for h in (0, 2)]),
        (2, [[q + i for q in quads for i in (h, h + 1, 16 + h, 17 + h)] for h in (0, 2)]),
        (4, [[q + h + i for q in (0, 8, 16, 24) for i in range(4)] for h in (0, 4)]),
        (8, [[q + h + i for q in (0, 8, 16, 24) for i in range(4)] for h in (0, 4)]),
    ]
    for distance, orders in rounds:
        rows = [
            shuffle(builder, rows[i & ~distance], rows[i | distance], orders[bool(i & distance)])
            for i in range(WIDTH)
        ]
    return [rows[i & 12 | (i & 1) << 1 | (i & 2) >> 1] for i in range(WIDTH)]


class Portable:
    """Plain widening multiplies and sums, which LLVM turns into SDOT on Arm."""

    name = "portable"
    needs: tuple[str, ...] = ()
    block_dtype: type = np.int8
    offset = 0  # added to each of an ad's codes by `pack`

    def arrange(self, weights: np.ndarray) -> np.ndarray:
        """Query rows in the order and width that `multiply` reads."""
        return weights

    def pack(self, builder: Any, ads: list[Any]) -> list[Any]:
        return ads

    def multiply(self, builder: Any, block: Any, rows: list[Any]) -> list[Any]:
        """One cache line of each of 16 ads, times the same span of each row."""
        wide = ir.VectorType(I32, LINE)

        def widen(pointer: Any) -> Any:
            return builder.sext(read(builder, pointer, ir.VectorType(I8, LINE)), wide)

        sums = [cgutils.alloca_once(builder, INTS) for _ in rows]
        with cgutils.for_range(builder, I64(WIDTH)) as loop:
            ad = widen(advance(builder, block, loop.index, INTS))
            for row, total in zip(rows, sums, strict=True):
                dot = call(builder, "llvm.vector.reduce.add.v64i32", I32, builder.mul(ad, widen(row)))
                write(builder, advance(builder, total, loop.index, I32), dot)
        return [builder.load(total) for total in sums]


class Vnni(Portable):
    """VPDPBUSD: four codes of each of 16 ads an instruction. It wants the ads unsigned."""

    name = "avx512-vnni"
    needs = ("avx512f", "avx512vnni")
    block_dtype = np.uint8
    offset = 128

    def pack(self, builder: Any, ads: list[Any]) -> list[Any]:
        return [builder.xor(step, INTS([0x80808080] * WIDTH)) for step in transpose(builder, ads)]

    def multiply(self, builder: Any, block: Any, rows: list[Any]) -> list[Any]:
        # Two chains a row hide the instruction's latency.
        chains = [[INTS(None), INTS(None)] for _ in rows]
        for step in range(LINE // 4):
            ads = read(builder, advance(builder, block, step, INTS), INTS)
            for row, chain in zip(rows, chains, strict=True):
                weights = repeat(builder, read(builder, advance(builder, row, step, I32), I32))
                chain[step % 2] = self._dot(builder, chain[step % 2], ads, weights)
        return [builder.add(*chain) for chain in chains]

    @staticmethod
    def _dot(builder: Any, total: Any, ads: Any, weights: Any) -> Any:
        kind = ir.VectorType(I8, LINE) if binding.llvm_version_info[0] >= 22 else INTS
        operands = (builder.bitcast(operand, kind) for operand in (ads, weights))
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", INTS, total, *operands)


class Avx2(Portable):
    """VPMADDWD on codes widened to 16 bits, since the 8-bit VPMADDUBSW saturates."""

    name = "avx2"
    needs = ("avx2",)
    block_dtype = np.int16

    def arrange(self, weights: np.ndarray) -> np.ndarray:
        fours = weights.reshape(*weights.shape[:-1], -1, 4)
        return fours[..., [0, 2, 1, 3]].reshape(weights.shape).astype(np.int16, order="C")

    def pack(self, builder: Any, ads: list[Any]) -> list[Any]:
        shorts = ir.VectorType(I16, 2 * WIDTH)
        byte = shorts([8] * 2 * WIDTH)
        steps = []
        for step in transpose(builder, ads):
            pairs = builder.bitcast(step, shorts)
            steps += [builder.ashr(builder.shl(pairs, byte), byte), builder.ashr(pairs, byte)]
        return steps

    def multiply(self, builder: Any, block: Any, rows: list[Any]) -> list[Any]:
        half, shorts = ir.VectorType(I32, 8), ir.VectorType(I16, 16)
        sums = [[cgutils.alloca_once_value(builder, half(None)) for _ in range(2)] for _ in rows]
        with cgutils.for_range(builder, I64(LINE // 2)) as loop:
            step = advance(builder, block, loop.index, INTS)
            halves = [read(builder, advance(builder, step, side, half), shorts) for side in range(2)]
            for row, totals in zip(rows, sums, strict=True):
                pair = read(builder, advance(builder, row, loop.index, I32), I32)
                weights = builder.bitcast(repeat(builder, pair, 8), shorts)
                for ads, total in zip(halves, totals, strict=True):
                    products = call(builder, "llvm.x86.avx2.pmadd.wd", half, ads, weights)
                    builder.store(builder.add(builder.load(total), products), total)
        return [shuffle(builder, builder.load(a), builder.load(b), list(range(WIDTH))) for a, b in sums]


KERNELS = {kernel.name: kernel for kernel in (Vnni(), Avx2(), Portable())}  # fastest first


@cache
def supported_kernels() -> tuple[str, ...]:
    """The kernels that Numba can compile for this CPU, fastest first."""
    features = config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten() if config.ENABLE_AVX else ""
    present = set(features.split(","))
    return tuple(name for name, kernel in KERNELS.items() if all(f"+{f}" in present for f in kernel.needs))


def _kernel_for(block: Any) -> Portable:
    return next(
        kernel for kernel in KERNELS.values() if np.dtype(kernel.block_dtype).name == str(block.dtype)
    )


@intrinsic
def pack(typing: Any, block: Any, codes: Any, first: Any, places: Any, at: Any, dim: Any) -> Typed:
    """Fill `block` with the 16 ads `codes[first + places[at : at + 16]]`."""
    kernel = _kernel_for(block)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        dim = args[5]
        tile = address(context, builder, codes, args[1], builder.mul(args[2], dim))
        chosen = read_places(builder, address(context, builder, places, args[3], args[4]))
        with cgutils.for_range_slice(builder, I64(0), dim, I64(LINE)) as (column, _):
            lines = advance(builder, tile, column)
            ads = [read(builder, advance(builder, lines, builder.mul(p, dim)), INTS) for p in chosen]
            target = address(context, builder, block, args[0], builder.mul(column, I64(WIDTH)))
            for index, step in enumerate(kernel.pack(builder, ads)):
                write(builder, advance(builder, target, index, INTS), step)

    return types.void(block, codes, types.intp, places, types.intp, types.intp), generate


@intrinsic
def dots(typing: Any, block: Any, weights: Any, starts: Any, row: Any, dim: Any) -> Typed:
    """The block's dot products with four rows of `weights` from `row`, each added to its `starts`."""
    kernel = _kernel_for(block)
    four = types.UniTuple(Lanes, ROWS)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        dim = args[4]
        rows = [builder.add(args[3], I64(i)) for i in range(ROWS)]
        initial = [read(builder, address(context, builder, starts, args[2], r), I32) for r in rows]
        sums = [cgutils.alloca_once_value(builder, repeat(builder, start)) for start in initial]
        with cgutils.for_range_slice(builder, I64(0), dim, I64(LINE)) as (column, _):
            ads = address(context, builder, block, args[0], builder.mul(column, I64(WIDTH)))
            spans = [builder.add(builder.mul(r, dim), column) for r in rows]
            pointers = [address(context, builder, weights, args[1], span) for span in spans]
            for total, part in zip(sums, kernel.multiply(builder, ads, pointers), strict=True):
                builder.store(builder.add(builder.load(total), part), total)
        return context.make_tuple(builder, four, [builder.sitofp(builder.load(t), FLOATS) for t in sums])

    return four(block, weights, starts, types.intp, types.intp), generate
