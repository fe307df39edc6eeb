"""Raw access to words, which are how every value is held.

Kernels reach memory through addresses, so one call can visit thousands of separately allocated stores.
The Python object that owns an array keeps it alive while its address is in use.
"""

import ctypes
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from adloom.kernels.intrinsics import instruction, items_at
from adloom.kernels.jit import inlined
from adloom.kernels.llvm import I64
from adloom.schemas.rows import LIST_BITS as LIST_BITS
from adloom.schemas.rows import LIST_LENGTH as LIST_LENGTH
from adloom.schemas.rows import NULL as NULL
from adloom.schemas.rows import Words as Words

Pointer = Any  # to words, inside compiled code

LOWEST, HIGHEST = -(2**63), 2**63 - 1

_NO_BYTES = ctypes.c_char * 0
_WORDS = types.CPointer(types.int64)


def address(array: Any) -> int:
    """Of a writable array. NumPy's own `ctypes.data` takes five times as long."""
    return ctypes.addressof(_NO_BYTES.from_buffer(array))


def _choose(builder: Any, condition: Any, first: Any, second: Any) -> Any:
    chosen = builder.select(condition, first, second)
    chosen.set_metadata("unpredictable", builder.module.add_metadata([]))  # or LLVM may make it a branch
    return chosen


as_float = instruction(
    types.float64(types.int64), lambda builder, word: builder.bitcast(word, ir.DoubleType())
)
as_word = instruction(types.int64(types.float64), lambda builder, number: builder.bitcast(number, I64))
shift_right = instruction(
    types.int64(types.int64, types.int64), lambda builder, word, bits: builder.lshr(word, bits)
)
choose = instruction(types.int64(types.boolean, types.int64, types.int64), _choose)
choose_pointer = instruction(_WORDS(types.boolean, _WORDS, _WORDS), _choose)
move = instruction(
    types.void(_WORDS, _WORDS, types.int64),
    lambda builder, target, source, words: cgutils.raw_memmove(builder, target, source, words, 8),
)


def _stack_words(_: Any, count: Any) -> Any:
    """Scratch of a constant size, which lasts until the compiled function returns."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    return _WORDS(count), lambda _, builder, *__: cgutils.alloca_once(builder, I64, count.literal_value)


stack_words = intrinsic(prefer_literal=True)(_stack_words)


@inlined
def words_at(address: int) -> Pointer:
    return items_at(address, np.int64)


@inlined
def number(value: float) -> int:
    """A float as a word. What JSON cannot hold is null, and -0.0 is 0.0, so equal numbers are equal words."""
    word: int = choose(abs(value) < np.inf, as_word(value + 0.0), NULL)
    return word


@inlined
def mix(word: int) -> int:
    """SplitMix64's step, a bijection of words. Stored keys and trained models depend on it."""
    bits = np.uint64(word) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ bits >> np.uint64(31))  # type: ignore[return-value]


@inlined
def count_below(items: Pointer, stride: int, length: int, bound: int) -> int:
    """How many of the ascending words, `stride` apart, are below the bound. It does not branch on them."""
    low = 0
    while length > 1:
        half = length >> 1
        low += half * (items[(low + half - 1) * stride] < bound)
        length -= half
    return low + (length == 1 and items[low * stride] < bound)
