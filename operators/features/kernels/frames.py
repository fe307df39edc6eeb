"""Frames: the words of one run of a program, and the moving of columns into and out of them.

A frame is one buffer: a header, then `SHARED` slots of one word each, the same for every row, then slots of
`ROWS` words. The items of its lists are in another, the arena.
"""

from adloom.kernels.intrinsics import pointer_to
from adloom.kernels.jit import compiled, inlined
from adloom.operators.features.kernels.words import (
    LIST_BITS,
    NULL,
    Pointer,
    Words,
    as_word,
    choose,
    move,
    words_at,
)

# The header. ARENA is an address.
SHARED, ROWS, ARENA, ARENA_TOP, ARENA_ROOM, FRAME_WORDS = range(6)


@inlined
def column(frame: Words, slot: int) -> tuple[Pointer, int]:
    """A slot's first word, and the step from one row to the next."""
    shared = frame[SHARED]
    start = slot if slot < shared else shared + (slot - shared) * frame[ROWS]
    return pointer_to(frame, FRAME_WORDS + start), 0 if slot < shared else 1


@compiled
def open_frame(frame: Words, rows: int, constants: Words, arena: Words, items: Words) -> None:
    """Write the header and the constants. The arena starts with `items`, which may be there already."""
    frame[SHARED], frame[ROWS] = len(constants), rows
    frame[ARENA], frame[ARENA_TOP], frame[ARENA_ROOM] = arena.ctypes.data, len(items), len(arena)
    move(pointer_to(frame, FRAME_WORDS), pointer_to(constants, 0), len(constants))
    if arena.ctypes.data != items.ctypes.data:
        move(pointer_to(arena, 0), pointer_to(items, 0), len(items))


@compiled
def put(frame: Words, slot: int, words: Words, items: Words, is_list: bool, to_float: bool) -> bool:
    """Fill a slot with a column. False if the arena is too small."""
    values = target = column(frame, slot)[0]
    count = frame[ROWS]
    move(target, pointer_to(words, 0), count)
    if is_list:
        if frame[ARENA_TOP] + len(items) > frame[ARENA_ROOM]:
            return False
        _shift_lists(target, count, frame[ARENA_TOP])
        count = len(items)
        values = _append(frame, pointer_to(items, 0), count)
    for i in range(count if to_float else 0):
        values[i] = choose(values[i] == NULL, NULL, as_word(float(values[i])))
    return True


@compiled
def spread(frame: Words, slots: Words, source: Words, its_slots: Words, lists: int, counts: Words) -> bool:
    """Fill these slots from the source's, `counts[i]` rows from row i. The first `lists` are lists.

    False if the arena is too small.
    """
    top, rows = frame[ARENA_TOP], 0
    for count in counts:
        rows += count if count >= 0 else frame[ROWS] + 1
    if len(counts) != source[ROWS] or rows != frame[ROWS]:
        raise ValueError("counts needs the number of each request's ads")
    if lists:
        if top + source[ARENA_TOP] > frame[ARENA_ROOM]:
            return False
        _append(frame, words_at(source[ARENA]), source[ARENA_TOP])
    for line, slot in enumerate(slots):
        target, (words, step) = column(frame, slot)[0], column(source, its_slots[line])
        for i, count in enumerate(counts):
            word = words[i * step]
            for row in range(count):
                target[row] = word
            target = pointer_to(target, count)
        if line < lists:
            _shift_lists(column(frame, slot)[0], rows, top)
    return True


@compiled
def gather(frame: Words, slots: Words, lines: Words) -> None:
    """Copy these slots, each as a line with a word for every row."""
    rows = frame[ROWS]
    for line, slot in enumerate(slots):
        target, (words, step) = pointer_to(lines, line * rows), column(frame, slot)
        if step and rows > 1:
            move(target, words, rows)
        else:
            for row in range(rows):
                target[row] = words[0]


@compiled
def select(frame: Words, condition: int, value: int, rows: Words, words: Words) -> int:
    """List the rows that meet a slot's condition and have a value, and those values. Returns their number."""
    (conditions, condition_step), (values, step), count = column(frame, condition), column(frame, value), 0
    for row in range(frame[ROWS]):
        rows[count], words[count] = row, values[row * step]
        count += (conditions[row * condition_step] == 1) & (values[row * step] != NULL)
    return count


@inlined
def _append(frame: Words, items: Pointer, count: int) -> Pointer:
    target = pointer_to(words_at(frame[ARENA]), frame[ARENA_TOP])
    move(target, items, count)
    frame[ARENA_TOP] += count
    return target


@inlined
def _shift_lists(lists: Pointer, count: int, by: int) -> None:
    for row in range(count):
        lists[row] = choose(lists[row] == NULL, NULL, lists[row] + (by << LIST_BITS))
