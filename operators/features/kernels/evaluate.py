"""The interpreter of stateless nodes: one instruction at a time, over all the rows of a frame."""

import math
from typing import Any

import numpy as np

from adloom.kernels.intrinsics import pointer_to
from adloom.kernels.jit import compiled, inlined
from adloom.operators.features.kernels.frames import ARENA, ARENA_ROOM, ARENA_TOP, ROWS, column
from adloom.operators.features.kernels.layout import stamp_of
from adloom.operators.features.kernels.words import (
    HIGHEST,
    LIST_BITS,
    LIST_LENGTH,
    NULL,
    Pointer,
    Words,
    as_float,
    as_word,
    choose,
    count_below,
    mix,
    number,
    shift_right,
    words_at,
)

# An instruction. LISTS has a bit for each operand that is taken item by item.
OPERATION, TARGET, FIRST, SECOND, THIRD, LISTS = range(6)

OPERATIONS = [
    *("equal", "and", "or", "key", "when", "fill_null", "is_null"),
    *("not", "float", "bucket", "contains", "one_of", "bucketize", "overlap", "item", "index"),
    *("length", "any", "list_sum", "list_mean", "list_min", "list_max"),
    *("less", "less_equal", "add", "subtract", "multiply", "divide", "modulo", "power"),
    *("least", "greatest", "floor", "log1p", "reserve", "stamp"),
]
_EQUAL, _AND, _OR, _KEY, _WHEN, _FILL_NULL, _IS_NULL = range(7)
_NOT, _FLOAT, _BUCKET, _CONTAINS, _ONE_OF, _BUCKETIZE, _OVERLAP, _ITEM, _INDEX = range(7, 16)
_LENGTH, _ANY, _LIST_SUM, _LIST_MEAN, _LIST_MIN, _LIST_MAX = range(16, 22)
_LESS, _LESS_EQUAL, _ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _MODULO, _POWER = range(22, 30)
_LEAST, _GREATEST, _FLOOR, _LOG1P, _RESERVE, _STAMP = range(30, 36)


@compiled
def evaluate(instructions: Words, start: int, frame: Words) -> int:
    """Run the instructions from `start`. Returns the one that found the arena full, or their number."""
    arena = words_at(frame[ARENA])
    for index in range(start, len(instructions)):
        operation, lists = instructions[index, OPERATION], instructions[index, LISTS]
        target, step = column(frame, instructions[index, TARGET])
        first, first_step = column(frame, instructions[index, FIRST])
        second, second_step = column(frame, instructions[index, SECOND])
        third, third_step = column(frame, instructions[index, THIRD])
        rows = frame[ROWS] if step else 1
        if operation == _RESERVE:
            if not _reserve(frame, target, rows, first, first_step, lists):
                return index
            continue

        if (
            operation == _KEY
            and lists == 2
            and not first_step
            and step
            and _key_lists(frame, target, first, second)
        ):
            continue

        # Single values take one pass over the rows. Lists take one pass, over the items, for each row.
        for row in range(rows if lists else 1):
            out, length = target, rows
            a, b, c = (
                pointer_to(first, row * first_step),
                pointer_to(second, row * second_step),
                pointer_to(third, row * third_step),
            )
            steps = first_step, second_step, third_step
            if lists:
                length = _common_length(lists, a[0], b[0], c[0])
                if length < 0:
                    target[row] = NULL
                    continue
                top = frame[ARENA_TOP]
                if top + length > frame[ARENA_ROOM]:
                    return index
                out, target[row], frame[ARENA_TOP] = (
                    pointer_to(arena, top),
                    top << LIST_BITS | length,
                    top + length,
                )
                steps = lists & 1, lists >> 1 & 1, lists >> 2
                a = pointer_to(arena, a[0] >> LIST_BITS) if steps[0] else a
                b = pointer_to(arena, b[0] >> LIST_BITS) if steps[1] else b
                c = pointer_to(arena, c[0] >> LIST_BITS) if steps[2] else c
            # Filters, keys, stamps and rates are most instructions, so they have loops of their own.
            if operation == _KEY:
                _pairs(np.int64(_KEY), out, length, a, b, steps)
            elif operation == _EQUAL:
                _pairs(np.int64(_EQUAL), out, length, a, b, steps)
            elif operation == _ADD:
                _pairs(np.int64(_ADD), out, length, a, b, steps)
            elif operation == _SUBTRACT:
                _pairs(np.int64(_SUBTRACT), out, length, a, b, steps)
            elif operation == _MULTIPLY:
                _pairs(np.int64(_MULTIPLY), out, length, a, b, steps)
            elif operation == _DIVIDE:
                _pairs(np.int64(_DIVIDE), out, length, a, b, steps)
            elif operation == _FLOAT:  # a lone operand has a step, unless the length is 1
                for i in range(length):
                    out[i] = choose(a[i] == NULL, NULL, as_word(float(a[i])))
            elif operation == _STAMP:
                per_ms, unit = 1.0 / b[0], c[0]
                for i in range(length):
                    out[i] = stamp_of(a[i], per_ms, unit)
            else:
                for i in range(length):
                    out[i] = _apply(operation, a[i * steps[0]], b[i * steps[1]], c[i * steps[2]], arena)
    return len(instructions)


@inlined
def _pairs(operation: Any, out: Pointer, length: int, a: Pointer, b: Pointer, steps: Any) -> None:
    """An operation of two operands, in loops that are vectorised."""
    if steps[0] and steps[1]:
        for i in range(length):
            out[i] = _pair(operation, a[i], b[i])
    elif steps[0]:
        one = b[0]
        for i in range(length):
            out[i] = _pair(operation, a[i], one)
    else:
        one = a[0]
        for i in range(length):
            out[i] = _pair(operation, one, b[i])


@inlined
def _key_lists(frame: Words, target: Pointer, constant: Pointer, lists: Pointer) -> bool:
    """The keys of a column of lists in one pass, if all its items lie together and there is room."""
    start, end, items, top = HIGHEST, 0, 0, frame[ARENA_TOP]
    for row in range(frame[ROWS]):
        word = lists[row]
        first, length = word >> LIST_BITS, word & LIST_LENGTH
        start, end = min(start, choose(word == NULL, HIGHEST, first)), max(end, first + length)
        items += choose(word == NULL, 0, length)
    if end - start != items or top + items > frame[ARENA_ROOM]:
        return False
    arena = words_at(frame[ARENA])
    _pairs(np.int64(_KEY), pointer_to(arena, top), items, pointer_to(arena, start), constant, (1, 0, 0))
    for row in range(frame[ROWS]):
        target[row] = choose(lists[row] == NULL, NULL, lists[row] + (top - start << LIST_BITS))
    frame[ARENA_TOP] = top + items
    return True


@inlined
def _pair(operation: int, x: int, y: int) -> Any:
    if operation >= _ADD:  # a null is a NaN, so the result is null too
        return _arithmetic(operation, as_float(x), as_float(y))
    return choose((x == NULL) | (y == NULL), NULL, mix(x ^ y) if operation == _KEY else np.int64(x == y))


@inlined
def _reserve(frame: Words, target: Pointer, rows: int, size: Pointer, step: int, size_is_list: int) -> bool:
    """Make room for the lists that a read will fill, since a fold cannot be run again."""
    for row in range(rows):
        word, top = size[row * step], frame[ARENA_TOP]
        length = 0 if word == NULL else word & LIST_LENGTH if size_is_list else word
        if top + length > frame[ARENA_ROOM]:
            return False
        target[row], frame[ARENA_TOP] = top << LIST_BITS | length, top + length
    return True


@inlined
def _common_length(lists: int, a: int, b: int, c: int) -> int:
    """The length of the operands that are lists; -1 if one is null or they differ."""
    length = -1
    for word in (a, b, c):
        if lists & 1:
            if word == NULL or (length >= 0 and word & LIST_LENGTH != length):
                return -1
            length = word & LIST_LENGTH
        lists >>= 1
    return length


@inlined
def _apply(operation: int, a: int, b: int, c: int, arena: Pointer) -> Any:
    """One operation on words. Operands that it does not have repeat the first."""
    null = (a == NULL) | (b == NULL)
    if operation == _AND:
        return 0 if (a == 0) | (b == 0) else NULL if null else 1
    if operation == _OR:
        return 1 if (a == 1) | (b == 1) else NULL if null else 0
    if operation == _WHEN:
        return b if a == 1 else c
    if operation == _FILL_NULL:
        return b if a == NULL else a
    if operation == _IS_NULL:
        return np.int64(null)
    if null:
        return NULL
    if operation >= _LESS:
        return _arithmetic(operation, as_float(a), as_float(b))
    if operation == _NOT:
        return 1 - a
    if operation == _BUCKET:
        return shift_right(a, 1) % b
    if operation == _OVERLAP:
        return _overlap(arena, a, b)
    return _over_list(operation, a, pointer_to(arena, b >> LIST_BITS), b & LIST_LENGTH)


@inlined
def _arithmetic(operation: int, x: float, y: float) -> Any:
    if operation <= _LESS_EQUAL:
        return np.int64(x < y if operation == _LESS else x <= y)
    if operation == _ADD:
        result = x + y
    elif operation == _SUBTRACT:
        result = x - y
    elif operation == _MULTIPLY:
        result = x * y
    elif operation == _DIVIDE:
        result = x / y
    elif operation == _MODULO:
        result = x % y
    elif operation == _POWER:
        result = math.pow(x, y)
    elif operation == _LEAST:
        result = x if x < y else y
    elif operation == _GREATEST:
        result = x if x > y else y
    elif operation == _FLOOR:
        result = np.floor(x)
    else:
        result = math.log1p(x)
    return number(result)


@inlined
def _overlap(arena: Pointer, first: int, second: int) -> int:
    ours, theirs, count = pointer_to(arena, first >> LIST_BITS), pointer_to(arena, second >> LIST_BITS), 0
    for i in range(first & LIST_LENGTH):
        is_shared = False
        for j in range(second & LIST_LENGTH):
            is_shared |= theirs[j] == ours[i]
        for j in range(i if is_shared else 0):
            is_shared &= ours[j] != ours[i]
        count += is_shared and ours[i] != NULL
    return count


@inlined
def _over_list(operation: int, value: int, items: Pointer, length: int) -> Any:
    if operation == _LENGTH:
        return length
    if operation == _ITEM:
        place = as_float(value)
        is_held = -length <= place < length and place == np.floor(place)
        return items[np.int64(place) + length * (place < 0)] if is_held else NULL
    if operation == _INDEX:
        for at in range(length):
            if items[at] == value:
                return at
        return NULL
    if operation == _ONE_OF:
        at = count_below(items, 1, length, value)
        return np.int64(at < length and items[at] == value)
    if operation in (_CONTAINS, _ANY):
        wanted = value if operation == _CONTAINS else 1
        while length and items[length - 1] != wanted:
            length -= 1
        return np.int64(length > 0)

    count, result = 0, 0.0
    for i in range(length):
        item = as_float(items[i])
        if operation == _BUCKETIZE:
            count += item <= as_float(value)
        elif items[i] != NULL:
            if operation <= _LIST_MEAN:
                result += item
            elif count == 0 or (item < result) == (operation == _LIST_MIN):
                result = item
            count += 1
    if operation == _BUCKETIZE:
        return count
    if count == 0 and operation != _LIST_SUM:
        return NULL
    return number(result / count if operation == _LIST_MEAN else result)
